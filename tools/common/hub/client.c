/* The hub's HTTP interface. libcurl sends the token only to the host and port that it was first given. */
#include "parts.h"

#include <ctype.h>
#include <curl/curl.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { ATTEMPTS = 8, CONNECT_SECONDS = 20, STALL_SECONDS = 60, ASK_SECONDS = 5 };

/* A large file's reply redirects to storage, and gives the file's own hash and size as "linked" ones. */
enum {
    COMMIT,
    LINKED_TAG,
    LINKED_SIZE,
    ERROR_CODE,
    ERROR_MESSAGE,
    RATE_LIMIT,
    RETRY_AFTER,
    TAG,
    LENGTH,
    HEADER_COUNT
};
static const char *const header_names[HEADER_COUNT] = {
    "x-repo-commit:", "x-linked-etag:", "x-linked-size:", "x-error-code:",  "x-error-message:",
    "ratelimit:",     "retry-after:",   "etag:",          "content-length:"};

typedef struct request {
    const char *url;
    const char *label; /* of the progress bar, if there is to be one */
    FILE *body;        /* NULL asks for the headers only */
    uint64_t bytes;    /* in `body` so far */
    uint64_t limit;
    long max_seconds; /* 0 for no limit */
    int write_error;  /* an errno, with EMSGSIZE for a body past the limit */
    CURLcode result;
    long status;
    char headers[HEADER_COUNT][256];
    char reason[CURL_ERROR_SIZE];
} request;

static const char *endpoint(void) {
    const char *url = hub_setting("HF_ENDPOINT");
    size_t length = url ? strlen(url) : 0;
    while (length && url[length - 1] == '/')
        length--;
    return length ? hub_text("%.*s", (int)length, url) : "https://huggingface.co";
}

/* Empty if there is none. It ends at a space or a line break, so it cannot add a header. */
static const char *token(void) {
    const char *text = hub_setting("HF_TOKEN");
    const char *path = hub_setting("HF_TOKEN_PATH");
    if (!path && hub_home())
        path = hub_text("%s/token", hub_home());
    if (!text)
        text = path ? hub_first_line(path) : "";
    text += strspn(text, " \t\r\n");
    return hub_text("%.*s", (int)strcspn(text, " \t\r\n"), text);
}

static const char *file_url(const hub_repository *repository, const char *name) {
    char *escaped = hub_text("%*s", (int)(3 * strlen(name)), "");
    char *end = escaped;
    for (const unsigned char *c = (const unsigned char *)name; *c; c++)
        end += snprintf(end, 4, isalnum(*c) || strchr("/-._~", *c) ? "%c" : "%%%02X", *c);
    return hub_text("%s/%s/resolve/%s/%s", endpoint(), repository->id,
                    *repository->commit ? repository->commit : "main", escaped);
}

static size_t take_header(char *data, size_t size, size_t count, void *user) {
    request *call = user;
    char line[256];
    snprintf(line, sizeof line, "%.*s", (int)(size * count), data);
    if (strncmp(line, "HTTP/", 5) == 0) /* these two describe one reply of a chain */
        call->headers[TAG][0] = call->headers[LENGTH][0] = '\0';
    for (int i = 0; i < HEADER_COUNT; i++) {
        size_t length = strlen(header_names[i]);
        if (strncasecmp(line, header_names[i], length) != 0 || call->headers[i][0])
            continue;
        const char *value = line + length + strspn(line + length, " \t");
        value += strncmp(value, "W/", 2) == 0 ? 2 : 0;
        value += *value == '"';
        size_t end = strcspn(value, i == ERROR_MESSAGE || i == RATE_LIMIT ? "\r\n" : "\" \r\n");
        snprintf(call->headers[i], sizeof call->headers[i], "%.*s", (int)end, value);
    }
    return size * count;
}

static size_t take_body(char *data, size_t size, size_t count, void *user) {
    request *call = user;
    size_t bytes = size * count;
    if (bytes > call->limit - call->bytes)
        call->write_error = EMSGSIZE;
    else if (fwrite(data, 1, bytes, call->body) != bytes)
        call->write_error = errno;
    if (call->write_error)
        return 0;
    call->bytes += bytes;
    if (call->label)
        show_progress(call->label, call->bytes, call->limit);
    return bytes;
}

static bool perform(request *call) {
    CURL *curl = curl_easy_init();
    call->result = CURLE_FAILED_INIT;
    if (!curl)
        return false;
    const char *bearer = token();
    const char *certificates = hub_setting("SSL_CERT_FILE");
    if (*bearer) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, bearer);
    }
    if (certificates)
        curl_easy_setopt(curl, CURLOPT_CAINFO, certificates);
    curl_easy_setopt(curl, CURLOPT_URL, call->url);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, hub_text("nibble/%s", nb_version()));
    curl_easy_setopt(curl, CURLOPT_NOBODY, (long)!call->body);
    curl_easy_setopt(curl, CURLOPT_RESUME_FROM_LARGE, (curl_off_t)call->bytes);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, call->max_seconds);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)STALL_SECONDS);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, call->reason);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, take_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, call);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, call);
    call->result = curl_easy_perform(curl);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &call->status);
    curl_easy_cleanup(curl);
    return call->result == CURLE_OK;
}

/* The hub's RateLimit header, as in `"api";r=0;t=55`, has the requests that remain and the seconds to wait.
 */
static const char *when_to_retry(const request *call) {
    static const char spent[] = ";r=0;t=";
    const char *limit = strstr(call->headers[RATE_LIMIT], spent);
    unsigned long wait = strtoul(limit ? limit + strlen(spent) : call->headers[RETRY_AFTER], NULL, 10);
    return wait ? hub_text("in %lu seconds", wait) : "later";
}

/* `name` is NULL for a request about the repository as a whole. */
static bool explain(const request *call, const hub_repository *repository, const char *name) {
    const char *id = repository->id;
    const char *code = call->headers[ERROR_CODE];
    const char *message = call->headers[ERROR_MESSAGE];
    const char *advice = *token() ? "the token in use has no access" : "set HF_TOKEN";
    if (call->write_error == EMSGSIZE && !name)
        return fail("the file list of %s is larger than %d MiB", id, MAX_LIST_BYTES >> 20);
    if (call->write_error)
        return fail("cannot save %s of %s: %s", name ? name : "the file list", id,
                    strerror(call->write_error));
    if (call->result != CURLE_HTTP_RETURNED_ERROR)
        return fail("cannot %s %s for %s: %s", call->status ? "finish the download from" : "reach",
                    endpoint(), id, *call->reason ? call->reason : curl_easy_strerror(call->result));
    if (strcmp(code, "GatedRepo") == 0)
        return fail("%s is gated: accept its terms at %s/%s (%s)", id, endpoint(), id, advice);
    if (strcmp(message, "Invalid credentials in Authorization header") == 0)
        return fail("%s does not accept the token; it comes from HF_TOKEN, or else the saved one",
                    endpoint());
    if (call->status == 404 && name && strcmp(code, "RepoNotFound") != 0)
        return fail("%s has no file %s", id, name);
    if (call->status == 401 || call->status == 404)
        return fail("%s is not a local path, and was not found at %s (if it is private, %s)", id, endpoint(),
                    advice);
    if (call->status == 403)
        return fail("%s refused access to %s (%s)", endpoint(), id,
                    *message ? message : hub_text("if it is gated or private, %s", advice));
    if (call->status == 429)
        return fail("%s is limiting the rate of requests; try %s again %s%s", endpoint(), id,
                    when_to_retry(call), *token() ? "" : ", or set HF_TOKEN");
    return fail("%s answered with HTTP status %ld for %s%s%s", endpoint(), call->status, id,
                *message ? ": " : "", message);
}

static bool read_listing(const char *text, size_t length, hub_repository *repository, hub_names *files) {
    const char *excess;
    yyjson_doc *document = hub_parse_json((nb_text){text, length}, &excess);
    if (excess)
        return fail("the file list of %s %s", repository->id, excess);
    yyjson_val *listing = yyjson_doc_get_root(document), *siblings = nb_json_get(listing, "siblings"), *file;
    bool valid = yyjson_is_arr(siblings) &&
                 hub_copy_hash(yyjson_get_str(nb_json_get(listing, "sha")), repository->commit);
    files->names = allocated(calloc(yyjson_arr_size(siblings) + 1, sizeof *files->names));
    size_t index, count;
    yyjson_arr_foreach (siblings, index, count, file) {
        const char *name = yyjson_get_str(nb_json_get(file, "rfilename"));
        valid = valid && name;
        if (valid)
            files->names[files->count++] = hub_text("%s", name);
    }
    yyjson_doc_free(document);
    hub_sort_names(files);
    return valid || fail("%s sent no valid file list for %s", endpoint(), repository->id);
}

bool hub_list(hub_repository *repository, hub_names *files) {
    char *text = NULL;
    size_t length = 0;
    request call = {.url = hub_text("%s/api/models/%s/revision/main", endpoint(), repository->id),
                    .body = open_memstream(&text, &length),
                    .limit = MAX_LIST_BYTES};
    if (!call.body)
        return fail("out of memory");
    bool done = perform(&call) || explain(&call, repository, NULL);
    fclose(call.body);
    done = done && read_listing(text, length, repository, files);
    free(text);
    return done;
}

hub_answer hub_ask(const hub_repository *repository, const char *name) {
    request call = {.url = file_url(repository, name), .max_seconds = ASK_SECONDS};
    if (perform(&call) || call.headers[LINKED_SIZE][0])
        return HUB_PRESENT;
    const char *code = call.headers[ERROR_CODE];
    return call.status == 404 && (!*code || strcmp(code, "EntryNotFound") == 0) ? HUB_ABSENT : HUB_NO_ANSWER;
}

bool hub_describe(const hub_repository *repository, hub_file *file) {
    request call = {.url = file_url(repository, file->name)};
    bool answered = perform(&call);
    bool linked_size = call.headers[LINKED_SIZE][0];
    /* Storage may refuse to give headers alone, but by then the hub has said all that we need. */
    if (!answered && !linked_size)
        return explain(&call, repository, file->name);
    const char *size = call.headers[linked_size ? LINKED_SIZE : LENGTH];
    char *end;
    file->bytes = strtoull(size, &end, 10);
    if (!isdigit((unsigned char)*size) || *end ||
        !hub_copy_hash(call.headers[call.headers[LINKED_TAG][0] ? LINKED_TAG : TAG], file->blob) ||
        !hub_copy_hash(*repository->commit ? repository->commit : call.headers[COMMIT], file->commit))
        return fail("%s sent no valid size, hash and commit for %s of %s", endpoint(), file->name,
                    repository->id);
    return true;
}

static bool start_over(request *call) {
    call->bytes = 0;
    if (fflush(call->body) != 0 || ftruncate(fileno(call->body), 0) != 0)
        call->write_error = errno;
    return !call->write_error;
}

/* Tries again, a few times, if the last attempt got further. */
static bool transfer(request *call) {
    const request fresh = *call;
    if (call->bytes > call->limit && !start_over(call))
        return false;
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        uint64_t before = call->bytes;
        *call = fresh;
        call->bytes = before;
        if (before == call->limit || perform(call))
            return true;
        bool cannot_resume = before && (call->result == CURLE_RANGE_ERROR || call->status == 416);
        if (call->write_error || (cannot_resume ? !start_over(call) : call->bytes == before))
            break;
    }
    return false;
}

/* What a token fetches may be private, so only its owner may read it. An earlier run may have begun the file.
 */
static FILE *open_for_download(const char *path) {
    bool is_private = *token();
    int descriptor = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, is_private ? 0600 : 0666);
    if (descriptor < 0)
        return NULL;
    if (is_private)
        fchmod(descriptor, 0600); /* which a filesystem without modes refuses */
    return allocated(fdopen(descriptor, "a"));
}

bool hub_download(const hub_repository *repository, const hub_file *file, const char *path) {
    request call = {.url = file_url(repository, file->name),
                    .label = file->name,
                    .body = open_for_download(path),
                    .limit = file->bytes};
    if (!call.body)
        return fail("cannot write %s: %s", path, strerror(errno));
    struct stat facts;
    call.bytes = fstat(fileno(call.body), &facts) == 0 ? (uint64_t)facts.st_size : UINT64_MAX;
    bool done = transfer(&call);
    if (done && (fflush(call.body) != 0 || fsync(fileno(call.body)) != 0))
        call.write_error = errno;
    fclose(call.body);
    if (call.write_error == EMSGSIZE || (done && call.bytes != file->bytes)) {
        unlink(path);
        return fail("%s of %s did not come with the promised size, %llu bytes", file->name, repository->id,
                    (unsigned long long)file->bytes);
    }
    return (done && !call.write_error) || explain(&call, repository, file->name);
}
