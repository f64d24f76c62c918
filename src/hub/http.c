/* libcurl sends the token only to the host and port that it was first given. */
#include "hub/http.h"

#include "base/progress.h"
#include "hub/cache.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

/* Retries are counted since the last new byte. A hub that has never answered is more likely out of reach than
 * busy, and gets few. */
enum { MAX_RETRIES = 6, FEW_RETRIES = 2 };
static const double first_wait = 0.25; /* seconds; each next one is twice as long */
enum { MAX_WAITED_SECONDS = 300 /* the window of the hub's rate limits */, NOTED_WAIT_SECONDS = 10 };
enum { CONNECT_SECONDS = 10, STALL_SECONDS = 30, MAX_STALL_SECONDS = 3600 };
enum { HURRIED_SECONDS = 3, MAX_HURRIED_SECONDS = 10 };

/* ---- The link ---- */

/* Empty if there is none. It ends at a space or a line break, so it cannot add a header. */
static const char *find_token(hub_call *call) {
    static const char spaces[] = " \t\r\n";
    if (hub_is_on(call, "HF_HUB_DISABLE_IMPLICIT_TOKEN"))
        return "";
    const char *text = hub_setting(call, "HF_TOKEN");
    if (!text)
        text = hub_setting(call, "HUGGING_FACE_HUB_TOKEN");
    if (!text || !text[strspn(text, spaces)]) {
        const char *path = hub_setting(call, "HF_TOKEN_PATH");
        if (!path && hub_home(call))
            path = hub_text(call, "%s/token", hub_home(call));
        text = path ? hub_first_line(call, path) : "";
    }
    text += strspn(text, spaces);
    return hub_text(call, "%.*s", (int)strcspn(text, spaces), text);
}

static void start_curl(void) {
    curl_global_init(CURL_GLOBAL_DEFAULT); /* before version 7.84, two threads must not do this at once */
}

nb_status hub_open_link(hub_call *call, hub_link *link) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_curl);
    *link = (hub_link){.call = call, .curl = curl_easy_init(), .token = find_token(call)};
    return link->curl ? NB_OK : NB_FAIL(NB_ERROR_MEMORY, "libcurl cannot start");
}

void hub_close_link(hub_link *link) {
    curl_easy_cleanup(link->curl);
}

/* ---- One attempt ---- */

typedef struct attempt {
    hub_link *link;
    hub_request *request;
    bool has_body;
    nb_status status; /* of our own side */
} attempt;

static size_t take_header(char *data, size_t size, size_t count, void *user) {
    static const char *const names[HUB_HEADER_COUNT] = {
        "x-repo-commit:", "x-linked-etag:", "x-linked-size:", "x-error-code:",  "x-error-message:",
        "ratelimit:",     "retry-after:",   "etag:",          "content-length:"};
    hub_reply *reply = user;
    char line[sizeof reply->headers[0]];
    snprintf(line, sizeof line, "%.*s", (int)(size * count), data);
    if (hub_starts_with(line, "HTTP/")) /* these two describe one reply of a chain */
        reply->headers[HUB_TAG][0] = reply->headers[HUB_LENGTH][0] = '\0';
    for (int i = 0; i < HUB_HEADER_COUNT; i++) {
        size_t length = strlen(names[i]);
        if (strncasecmp(line, names[i], length) != 0 || reply->headers[i][0])
            continue;
        const char *value = line + length + strspn(line + length, " \t");
        value += hub_starts_with(value, "W/") ? 2 : 0;
        value += *value == '"';
        size_t end = strcspn(value, i == HUB_ERROR_MESSAGE || i == HUB_RATE_LIMIT ? "\r\n" : "\" \r\n");
        snprintf(reply->headers[i], sizeof reply->headers[i], "%.*s", (int)end, value);
    }
    return size * count;
}

static nb_status start_over(hub_request *request) {
    request->bytes = 0;
    if (request->memory)
        request->memory->length = 0;
    else if (ftruncate(request->descriptor, 0) != 0)
        return NB_FAIL_SYSTEM("cannot write %s", request->path);
    return NB_OK;
}

static nb_status keep(attempt *now, const char *data, size_t bytes) {
    hub_request *request = now->request;
    if (!now->has_body) {
        now->has_body = true;
        curl_easy_getinfo(now->link->curl, CURLINFO_RESPONSE_CODE, &request->reply.status);
        if (request->reply.status != 206) /* the whole, whatever was asked for */
            NB_TRY(start_over(request));
    }
    request->reply.is_too_long = bytes > request->limit - request->bytes;
    bytes = NB_MIN(bytes, request->limit - request->bytes);
    NB_TRY(request->memory ? nb_buffer_append(request->memory, data, bytes)
                           : hub_write_all(request->descriptor, data, bytes, request->path));
    request->bytes += bytes;
    return NB_OK;
}

static size_t take_body(char *data, size_t size, size_t count, void *user) {
    attempt *now = user;
    now->status = keep(now, data, size * count);
    return now->status != NB_OK || now->request->reply.is_too_long ? 0 : size * count;
}

/* libcurl calls this at least once a second. */
static int report(void *user, curl_off_t to_get, curl_off_t got, curl_off_t to_send, curl_off_t sent) {
    (void)to_get, (void)got, (void)to_send, (void)sent;
    attempt *now = user;
    const hub_request *request = now->request;
    nb_progress progress = now->link->call->options.progress;
    if (now->status == NB_OK && request->want == HUB_REST)
        now->status =
            nb_report(progress, "downloading", request->done_before + request->bytes, request->total);
    else if (now->status == NB_OK)
        now->status = nb_report(progress, "waiting", 0, 1);
    return now->status != NB_OK;
}

static long seconds_from(hub_call *call, const char *variable, long usual, long max) {
    const char *text = hub_setting(call, variable);
    long seconds = text ? strtol(text, NULL, 10) : 0;
    return seconds > 0 ? NB_MIN(seconds, max) : usual;
}

static void set_times(const hub_link *link, const hub_request *request) {
    hub_call *call = link->call;
    curl_easy_setopt(link->curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(link->curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(link->curl, CURLOPT_LOW_SPEED_TIME,
                     seconds_from(call, "HF_HUB_DOWNLOAD_TIMEOUT", STALL_SECONDS, MAX_STALL_SECONDS));
    if (link->in_a_hurry && request->want != HUB_REST)
        curl_easy_setopt(link->curl, CURLOPT_TIMEOUT,
                         seconds_from(call, "HF_HUB_ETAG_TIMEOUT", HURRIED_SECONDS, MAX_HURRIED_SECONDS));
}

static const char *range_of(hub_call *call, const hub_request *request) {
    if (request->want == HUB_START)
        return hub_text(call, "%" PRIu64 "-%" PRIu64, request->bytes, request->limit - 1);
    return request->want == HUB_REST && request->bytes ? hub_text(call, "%" PRIu64 "-", request->bytes)
                                                       : NULL;
}

static nb_status set_options(attempt *now) {
    hub_link *link = now->link;
    hub_call *call = link->call;
    CURL *curl = link->curl;
    curl_easy_reset(curl); /* which keeps the connections */
    const struct {
        CURLoption option;
        const char *text;
    } texts[] = {
        {CURLOPT_URL, now->request->url},
        {CURLOPT_USERAGENT, hub_text(call, "nibble/%s", nb_version())},
        {CURLOPT_RANGE, range_of(call, now->request)},
        {CURLOPT_XOAUTH2_BEARER, *link->token ? link->token : NULL},
        {CURLOPT_CAINFO, hub_setting(call, "SSL_CERT_FILE")},
    };
    for (size_t i = 0; i < NB_COUNT(texts); i++)
        if (texts[i].text && curl_easy_setopt(curl, texts[i].option, texts[i].text) == CURLE_OUT_OF_MEMORY)
            return NB_FAIL_MEMORY();
    if (*link->token)
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set_times(link, now->request);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_NOBODY, (long)(now->request->want == HUB_HEADERS));
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 256L << 10);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, now->request->reply.reason);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, take_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, &now->request->reply);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, now);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, report);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, now);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    return call->out_of_memory ? NB_ERROR_MEMORY : NB_OK;
}

/* The hub's RateLimit header, as in `"api";r=0;t=55`, has the requests that remain and the seconds to wait.
 * libcurl reads Retry-After, which may be a date. */
static double asked_wait(CURL *curl, const hub_reply *reply) {
    static const char spent[] = ";r=0;t=";
    const char *limit = strstr(reply->headers[HUB_RATE_LIMIT], spent);
    if (limit) /* 0 may stand for part of a second */
        return (double)NB_MAX(strtoul(limit + strlen(spent), NULL, 10), 1);
    curl_off_t seconds = 0;
    curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &seconds);
    return seconds > 0 || strcmp(reply->headers[HUB_RETRY_AFTER], "0") == 0 ? (double)seconds : -1;
}

static nb_status send_once(hub_link *link, hub_request *request) {
    hub_reply *reply = &request->reply;
    *reply = (hub_reply){0};
    attempt now = {.link = link, .request = request};
    NB_TRY(set_options(&now));
    reply->result = curl_easy_perform(link->curl);
    curl_easy_getinfo(link->curl, CURLINFO_RESPONSE_CODE, &reply->status);
    reply->asked_wait = asked_wait(link->curl, reply);
    curl_easy_reset(link->curl); /* so that it points to nothing of this attempt */
    link->has_answered |= reply->status != 0;
    bool has_start = request->want == HUB_START && request->bytes == request->limit;
    /* Storage may refuse to give headers alone, but by then the hub has said all that we need. */
    bool has_headers = request->want == HUB_HEADERS && reply->headers[HUB_LINKED_SIZE][0];
    if (has_start || has_headers)
        reply->result = CURLE_OK;
    return reply->result == CURLE_OUT_OF_MEMORY ? NB_FAIL_MEMORY() : now.status;
}

/* ---- Trying again ---- */

static bool may_pass(const hub_reply *reply) {
    switch (reply->result) {
    case CURLE_HTTP_RETURNED_ERROR:
        return reply->status == 408 || reply->status == 429 || (reply->status >= 500 && reply->status != 501);
    case CURLE_OK:
    case CURLE_WRITE_ERROR:
    case CURLE_URL_MALFORMAT:
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_TOO_MANY_REDIRECTS:
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE: return false;
    default: return true;
    }
}

/* The hub refuses an expired token even for a public model. */
static bool refuses_token(const hub_link *link, const hub_reply *reply) {
    bool from_storage = reply->headers[HUB_LINKED_SIZE][0];
    return *link->token && reply->status == 401 && !from_storage &&
           strcmp(reply->headers[HUB_ERROR_CODE], "GatedRepo") != 0;
}

static int allowed_retries(const hub_link *link, const hub_request *request) {
    if (link->in_a_hurry && request->want != HUB_REST)
        return 0;
    CURLcode result = request->reply.result;
    bool out_of_reach = result == CURLE_COULDNT_RESOLVE_HOST || result == CURLE_COULDNT_RESOLVE_PROXY ||
                        result == CURLE_COULDNT_CONNECT || result == CURLE_OPERATION_TIMEDOUT;
    return out_of_reach && !link->has_answered ? FEW_RETRIES : MAX_RETRIES;
}

nb_status hub_send(hub_link *link, hub_request *request) {
    const hub_reply *reply = &request->reply;
    uint64_t furthest = request->bytes;
    int retries = 0;
    double waited = 0;
    for (;;) {
        NB_TRY(send_once(link, request));
        if (refuses_token(link, reply)) {
            link->token = "";
            link->token_refused = true;
            continue;
        }
        if (request->want != HUB_DOCUMENT && request->bytes > furthest) {
            furthest = request->bytes;
            retries = 0;
            waited = 0;
        }
        bool cannot_resume = reply->status == 416 && request->bytes;
        double wait = reply->asked_wait >= 0 ? reply->asked_wait : first_wait * (1 << retries);
        waited += wait;
        if (!(may_pass(reply) || cannot_resume) || retries++ >= allowed_retries(link, request) ||
            waited > MAX_WAITED_SECONDS)
            return NB_OK;
        if (cannot_resume)
            NB_TRY(start_over(request));
        if (wait >= NOTED_WAIT_SECONDS)
            hub_note(link->call, hub_text(link->call, "the hub is busy; trying again in %.0f seconds", wait));
        NB_TRY(hub_wait(link->call, wait));
    }
}
