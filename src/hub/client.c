#include "hub/client.h"

#include "hub/json.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* For a URL. Letters, digits and `kept` stay as they are. */
static const char *escaped(hub_call *call, const char *text, const char *kept) {
    char *result = hub_array(call, 3 * strlen(text) + 1, 1);
    if (!result)
        return "";
    char *end = result;
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        bool is_letter = (*c >= 'a' && *c <= 'z') || (*c >= 'A' && *c <= 'Z'); /* in any locale */
        bool stays = is_letter || strchr("0123456789-._~", *c) || strchr(kept, *c);
        end += snprintf(end, 4, stays ? "%c" : "%%%02X", *c);
    }
    return result;
}

static const char *file_url(const hub_repository *repository, const char *name) {
    hub_call *call = repository->call;
    const char *revision = *repository->commit ? repository->commit : hub_revision(repository);
    return hub_text(call, "%s/%s/resolve/%s/%s%s", hub_endpoint_with_login(call), repository->name.id,
                    escaped(call, revision, ""), escaped(call, repository->name.folder, "/"),
                    escaped(call, name, "/"));
}

/* ---- Refusals ---- */

static const char *token_advice(const hub_link *link) {
    if (link->token_refused)
        return "the token was not accepted, and may have expired";
    if (*link->token)
        return "the token in use has no access";
    return hub_is_on(link->call, "HF_HUB_DISABLE_IMPLICIT_TOKEN")
               ? "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, so that a token is sent"
               : "set HF_TOKEN";
}

/* `name` is NULL for a request about the repository as a whole. */
static nb_status check_reply(const hub_remote *remote, const hub_reply *reply, const char *name) {
    if (reply->result == CURLE_OK)
        return NB_OK;
    hub_call *call = remote->link.call;
    const char *id = remote->repository.name.id;
    const char *hub = hub_endpoint(call);
    const char *code = reply->headers[HUB_ERROR_CODE];
    const char *message = reply->headers[HUB_ERROR_MESSAGE];
    const char *advice = token_advice(&remote->link);
    if (reply->result != CURLE_HTTP_RETURNED_ERROR)
        return NB_FAIL(NB_ERROR_IO, "cannot %s %s for %s: %s",
                       reply->status ? "finish the download from" : "reach", hub, id,
                       *reply->reason ? reply->reason : curl_easy_strerror(reply->result));
    if (strcmp(code, "GatedRepo") == 0)
        return NB_FAIL(NB_ERROR_IO, "%s is gated: accept its terms at %s/%s (%s)", id, hub, id, advice);
    if (strcmp(code, "RevisionNotFound") == 0)
        return NB_FAIL(NB_ERROR_ARGUMENT, "%s has no branch, tag or commit %s", id,
                       hub_revision(&remote->repository));
    if (strcmp(message, "Invalid credentials in Authorization header") == 0)
        return NB_FAIL(NB_ERROR_IO,
                       "%s does not accept the token; it comes from HF_TOKEN, or else the saved one", hub);
    if (reply->status == 404 && name && strcmp(code, "RepoNotFound") != 0)
        return NB_FAIL(NB_ERROR_ARGUMENT, "%s has no file %s", id, name);
    if (reply->status == 401 || reply->status == 404)
        return NB_FAIL(NB_ERROR_IO, "%s is not a local path, and was not found at %s (if it is private, %s)",
                       id, hub, advice);
    if (reply->status == 403)
        return NB_FAIL(NB_ERROR_IO, "%s refused access to %s (%s)", hub, id,
                       *message ? message : hub_text(call, "if it is gated or private, %s", advice));
    if (reply->status == 429)
        return NB_FAIL(NB_ERROR_IO, "%s is limiting the rate of requests; try %s again %s%s", hub, id,
                       reply->asked_wait > 0 ? hub_text(call, "in %.0f seconds", reply->asked_wait) : "later",
                       *remote->link.token ? "" : ", or set HF_TOKEN");
    return NB_FAIL(NB_ERROR_IO, "%s answered with HTTP status %ld for %s%s%s", hub, reply->status, id,
                   *message ? ": " : "", message);
}

/* ---- The list of files ---- */

static nb_status read_listing(yyjson_val *listing, hub_repository *repository, hub_names *files) {
    hub_call *call = repository->call;
    const char *folder = repository->name.folder;
    yyjson_val *siblings = nb_json_get(listing, "siblings"), *file;
    bool valid = yyjson_is_arr(siblings) &&
                 hub_copy_hash(yyjson_get_str(nb_json_get(listing, "sha")), repository->commit);
    size_t index, count;
    yyjson_arr_foreach (siblings, index, count, file) {
        const char *name = yyjson_get_str(nb_json_get(file, "rfilename"));
        valid = valid && name;
        if (valid && hub_starts_with(name, folder))
            hub_add_name(call, files, hub_text(call, "%s", name + strlen(folder)));
    }
    hub_sort_names(files);
    if (!valid)
        return NB_FAIL(NB_ERROR_IO, "%s sent no valid file list for %s", hub_endpoint(call),
                       repository->name.id);
    NB_REQUIRE(files->count || !*folder, "%s has no folder %s", repository->name.id, folder);
    return NB_OK;
}

nb_status hub_list_files(hub_remote *remote, hub_names *files) {
    hub_repository *repository = &remote->repository;
    hub_call *call = repository->call;
    const char *what = hub_text(call, "the file list of %s", repository->name.id);
    nb_buffer text = {0};
    hub_request request = {.url =
                               hub_text(call, "%s/api/models/%s/revision/%s", hub_endpoint_with_login(call),
                                        repository->name.id, escaped(call, hub_revision(repository), "")),
                           .want = HUB_DOCUMENT,
                           .memory = &text,
                           .limit = HUB_MAX_LIST_BYTES};
    yyjson_doc *document = NULL;
    nb_status status = hub_send(&remote->link, &request);
    if (status == NB_OK)
        status = request.reply.is_too_long ? hub_refuse_long_list(what)
                                           : check_reply(remote, &request.reply, NULL);
    if (status == NB_OK)
        status = hub_parse_json((nb_text){text.data, text.length}, what, &document);
    if (status == NB_OK)
        status = read_listing(yyjson_doc_get_root(document), repository, files);
    yyjson_doc_free(document);
    nb_buffer_free(&text);
    return status;
}

/* ---- Files ---- */

nb_status hub_describe(hub_remote *remote, const char *name, hub_file *file) {
    hub_repository *repository = &remote->repository;
    hub_request request = {.url = file_url(repository, name), .want = HUB_HEADERS};
    const hub_reply *reply = &request.reply;
    NB_TRY(hub_send(&remote->link, &request));
    NB_TRY(check_reply(remote, reply, name));
    const char *size = reply->headers[reply->headers[HUB_LINKED_SIZE][0] ? HUB_LINKED_SIZE : HUB_LENGTH];
    const char *tag = reply->headers[reply->headers[HUB_LINKED_TAG][0] ? HUB_LINKED_TAG : HUB_TAG];
    uint64_t bytes = strtoull(size, NULL, 10);
    *file = (hub_file){.name = name, .bytes = bytes, .total = bytes};
    if (!*size || size[strspn(size, "0123456789")] || !hub_copy_hash(tag, file->blob) ||
        !(*repository->commit || hub_copy_hash(reply->headers[HUB_COMMIT], repository->commit)))
        return NB_FAIL(NB_ERROR_IO, "%s sent no valid size, hash and commit for %s of %s",
                       hub_endpoint(repository->call), name, repository->name.id);
    remote->link.in_a_hurry = false; /* the hub serves files, so it is worth waiting for */
    return NB_OK;
}

nb_status hub_get_start(hub_remote *remote, const hub_file *file, uint64_t bytes, nb_buffer *start) {
    hub_request request = {.url = file_url(&remote->repository, file->name),
                           .want = HUB_START,
                           .memory = start,
                           .bytes = start->length,
                           .limit = bytes};
    NB_TRY(hub_send(&remote->link, &request));
    NB_TRY(check_reply(remote, &request.reply, file->name));
    return start->length == bytes ? NB_OK : NB_FAIL(NB_ERROR_IO, "%s is shorter than promised", file->name);
}

static nb_status complete(hub_remote *remote, const hub_file *file, hub_request *request) {
    struct stat facts;
    if (fstat(request->descriptor, &facts) != 0)
        return NB_FAIL_SYSTEM("cannot write %s", request->path);
    request->bytes = (uint64_t)facts.st_size <= file->bytes ? (uint64_t)facts.st_size : 0;
    if (!request->bytes && facts.st_size && ftruncate(request->descriptor, 0) != 0)
        return NB_FAIL_SYSTEM("cannot write %s", request->path);
    if (request->bytes < file->bytes)
        NB_TRY(hub_send(&remote->link, request));
    if (request->reply.is_too_long || (request->reply.result == CURLE_OK && request->bytes != file->bytes)) {
        request->bytes = 0;
        return NB_FAIL(NB_ERROR_FORMAT, "%s of %s did not come with the promised size, %" PRIu64 " bytes",
                       file->name, remote->repository.name.id, file->bytes);
    }
    NB_TRY(check_reply(remote, &request->reply, file->name));
    return fsync(request->descriptor) == 0 ? NB_OK : NB_FAIL_SYSTEM("cannot write %s", request->path);
}

nb_status hub_get_file(hub_remote *remote, const hub_file *file, const char *path) {
    /* What a token fetches may be private, so only its owner may read it. */
    bool is_private = *remote->link.token;
    int descriptor = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, is_private ? 0600 : 0666);
    if (descriptor < 0)
        return NB_FAIL_SYSTEM("cannot write %s", path);
    if (is_private)               /* an earlier run may have begun the file */
        fchmod(descriptor, 0600); /* which a filesystem without modes refuses */
    hub_request request = {.url = file_url(&remote->repository, file->name),
                           .want = HUB_REST,
                           .descriptor = descriptor,
                           .path = path,
                           .limit = file->bytes,
                           .done_before = file->done_before,
                           .total = file->total};
    nb_status status = complete(remote, file, &request);
    close(descriptor);
    if (status != NB_OK && !request.bytes) /* there is nothing to go on from */
        unlink(path);
    return status;
}
