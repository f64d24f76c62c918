/* Asks libnibble about a model before its weights are here. The preview is a temporary folder that looks like
 * the finished snapshot: links to the files that have arrived, and for each of the others a sparse file of
 * the right size, which holds only its header. So the check is the loader's own.
 *
 * Only NB_ERROR_UNSUPPORTED refuses. Another failure may come from the missing values, or from this machine's
 * temporary folder, and a false refusal is worse than a late one. */
#include "hub/fetch.h"
#include "hub/header.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { FIRST_BYTES = 1 << 16, MAX_HEADER_BYTES = 128 << 20 };

static nb_status verdict(nb_status status) {
    bool counts = status == NB_ERROR_UNSUPPORTED || status == NB_ERROR_CANCELLED || status == NB_ERROR_MEMORY;
    return counts ? status : NB_OK;
}

static const char *path_in(hub_call *call, const char *folder, const char *entry) {
    return hub_text(call, "%s%s%s", folder, *entry ? "/" : "", entry);
}

/* The message names the repository, since the folder means nothing to a user. */
static nb_status check_folder(const hub_repository *repository, const char *folder, const char *entry) {
    hub_call *call = repository->call;
    const char *path = path_in(call, folder, entry);
    if (call->out_of_memory)
        return NB_ERROR_MEMORY;
    bool for_text = call->options.purpose == NB_FOR_TEXT;
    nb_status status = nb_check_model(path, for_text);
    if (status == NB_ERROR_FORMAT && for_text) { /* as when GPTQ's orders read as zeros */
        nb_tokenizer *tokenizer;
        status = nb_tokenizer_open(path, &tokenizer);
        nb_tokenizer_close(tokenizer);
    }
    if (status != NB_ERROR_UNSUPPORTED)
        return verdict(status);
    const char *done = "", *rest = hub_text(call, "%s", nb_error_message());
    for (const char *place; (place = strstr(rest, folder)); rest = place + strlen(folder))
        done = hub_text(call, "%s%.*s%s", done, (int)(place - rest), rest, repository->name.id);
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "%s%s", done, rest);
}

nb_status hub_check_snapshot(const hub_repository *repository, const char *entry) {
    return check_folder(repository, hub_snapshot_path(repository, ""), entry);
}

static nb_status get_header(hub_remote *remote, const hub_file *file, nb_buffer *start) {
    for (uint64_t needed;
         (needed = hub_header_bytes((nb_text){start->data, start->length})) > start->length;) {
        if (needed > NB_MIN(file->bytes, MAX_HEADER_BYTES))
            return NB_FAIL(NB_ERROR_FORMAT, "%s has no header that we can fetch", file->name);
        uint64_t bytes = NB_MAX(needed, NB_MAX(2 * start->length, FIRST_BYTES));
        NB_TRY(hub_get_start(remote, file, NB_MIN(bytes, file->bytes), start));
    }
    return NB_OK;
}

static nb_status write_sparse(const char *path, const nb_buffer *start, uint64_t bytes) {
    int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (descriptor < 0)
        return NB_FAIL_SYSTEM("cannot write %s", path);
    nb_status status = hub_write_all(descriptor, start->data, start->length, path);
    if (status == NB_OK && ftruncate(descriptor, (off_t)bytes) != 0)
        status = NB_FAIL_SYSTEM("cannot write %s", path);
    close(descriptor);
    return status;
}

static nb_status add_header(hub_remote *remote, const hub_file *file, const char *folder) {
    hub_call *call = remote->link.call;
    const char *path = hub_text(call, "%s/%s", folder, file->name);
    NB_TRY(hub_make_parents(call, path));
    nb_buffer start = {0};
    nb_status status = get_header(remote, file, &start);
    if (status == NB_OK)
        status = write_sparse(path, &start, file->bytes);
    nb_buffer_free(&start);
    return status;
}

static nb_status add_links(const hub_repository *repository, const char *folder) {
    hub_call *call = repository->call;
    hub_names cached = hub_cached_files(repository);
    for (size_t i = 0; i < cached.count; i++) {
        const char *link = hub_text(call, "%s/%s", folder, cached.names[i]);
        const char *target = hub_real_path(call, hub_snapshot_path(repository, cached.names[i]));
        NB_TRY(hub_make_parents(call, link));
        if (symlink(target, link) != 0 && !hub_exists(link))
            return NB_FAIL_SYSTEM("cannot write %s", link);
    }
    return NB_OK;
}

static nb_status check_in(const char *folder, hub_remote *remote, const hub_file *files, size_t count,
                          const char *entry) {
    for (size_t i = 0; i < count; i++)
        NB_TRY(add_header(remote, &files[i], folder));
    NB_TRY(add_links(&remote->repository, folder));
    NB_TRY(check_folder(&remote->repository, folder, entry));
    hub_call *call = remote->link.call;
    const nb_download_options *options = &call->options;
    if (options->on_preview && !options->on_preview(options->progress.user, path_in(call, folder, entry)))
        return NB_FAIL(NB_ERROR_CANCELLED, "the download was cancelled");
    return NB_OK;
}

nb_status hub_check_preview(hub_remote *remote, const hub_file *files, size_t count, const char *entry) {
    hub_call *call = remote->link.call;
    const char *temporary = hub_setting(call, "TMPDIR");
    char *folder = hub_text(call, "%s/nibble-XXXXXX", temporary ? temporary : P_tmpdir);
    if (!mkdtemp(folder))
        return NB_OK;
    nb_status status = check_in(folder, remote, files, count, entry);
    hub_call cleaning = {0}; /* which works even if the first has run out of memory */
    NB_TRY(verdict(hub_end_call(&cleaning, hub_delete(&cleaning, folder, &(uint64_t){0}))));
    return verdict(status);
}
