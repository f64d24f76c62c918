#include "http.h"

#include "../cli/cli.h"
#include "json/guard.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { MOST_BODY_BYTES = 8 << 20, EVENT_BLOCK_BYTES = 4096 };
static const nb_json_limits json_limits = {.depth = 32, .values = 1 << 20};

typedef struct route {
    const char *method, *path;
    void (*serve)(exchange *request);
} route;

static const route routes[] = {
    {"POST", "/v1/chat/completions", chat_route},
    {"POST", "/v1/completions", completions_route},
    {"POST", "/v1/embeddings", embeddings_route},
    {"POST", "/v1/rerank", rerank_route},
    {"POST", "/v1/choose", choose_route},
    {"POST", "/tokenize", tokenize_route},
    {"GET", "/v1/models", models_route},
    {"GET", "/v1/models/", model_route}, /* and the model's name */
    {"GET", "/health", health_route},
    {"GET", "/metrics", metrics_route},
    {0},
};

typedef struct transfer {
    exchange request;
    server *host;
    struct MHD_Connection *connection;
    client *sender;
    const route *chosen; /* NULL if there is none, or for a browser's preflight */
    bool replying;

    /* The body; later, the events being sent. */
    FILE *incoming;
    char *bytes;
    size_t length, received, sent;
    bool streams_on;
} transfer;

/* ---- The head ---- */

static const char *header(const transfer *at, const char *name) {
    const char *value = MHD_lookup_connection_value(at->connection, MHD_HEADER_KIND, name);
    return value ? value : "";
}

/* The time depends on the length of the guess alone. */
static bool is_key(const char *guess, const char *key) {
    size_t length = strlen(guess), key_length = strlen(key);
    volatile unsigned difference = length != key_length;
    for (size_t i = 0; i < length; i++)
        difference |= (unsigned char)(guess[i] ^ key[i % key_length]);
    return difference == 0;
}

static bool is_authorized(const transfer *at) {
    static const char scheme[] = "Bearer ";
    const char *given = header(at, MHD_HTTP_HEADER_AUTHORIZATION);
    return !at->host->api_key || (strncasecmp(given, scheme, sizeof scheme - 1) == 0 &&
                                  is_key(given + sizeof scheme - 1, at->host->api_key));
}

/* A browser sends a plain POST from any page without asking first, and only hides the reply. */
static bool is_foreign(const server *host, const char *origin) {
    const char *allowed = host->cors_origin ? host->cors_origin : "";
    return *origin && strcmp(allowed, "*") != 0 && strcmp(allowed, origin) != 0;
}

static bool has_body(const route *entry) {
    return strcmp(entry->method, MHD_HTTP_METHOD_POST) == 0;
}

static bool takes(const route *entry, const char *method) {
    return strcmp(method, entry->method) == 0 ||
           (!has_body(entry) && strcmp(method, MHD_HTTP_METHOD_HEAD) == 0);
}

static const char *methods_of(const route *entry) {
    return has_body(entry) ? "POST" : "GET, HEAD";
}

static const route *find_route(const server *host, const char *path) {
    for (const route *entry = routes; entry->path; entry++) {
        size_t length = strlen(entry->path);
        if (strncmp(path, entry->path, length) == 0 &&
            strcmp(path + length, entry->serve == model_route ? host->model_name : "") == 0)
            return entry;
    }
    return NULL;
}

static void read_head(transfer *at, const char *method, const char *path) {
    exchange *request = &at->request;
    const server *host = at->host;
    const char *origin = header(at, MHD_HTTP_HEADER_ORIGIN);
    if (at->sender->crowded)
        refuse(request, MHD_HTTP_SERVICE_UNAVAILABLE, NULL, "there are more than %u connections",
               host->clients.most);
    if (is_foreign(host, origin))
        refuse(request, MHD_HTTP_FORBIDDEN, NULL, "pages from %.100s may not use this server; see --cors",
               origin);
    if (host->cors_origin && strcmp(method, MHD_HTTP_METHOD_OPTIONS) == 0)
        return;
    at->chosen = find_route(host, path);
    if (!(at->chosen && at->chosen->serve == health_route) && !is_authorized(at))
        refuse(request, MHD_HTTP_UNAUTHORIZED, NULL, "the API key is missing or wrong");
    else if (!at->chosen)
        refuse(request, MHD_HTTP_NOT_FOUND, NULL, "there is nothing at %.100s", path);
    else if (!takes(at->chosen, method))
        refuse(request, MHD_HTTP_METHOD_NOT_ALLOWED, NULL, "%s takes %s", at->chosen->path,
               methods_of(at->chosen));
}

/* ---- The body ---- */

static bool fits(transfer *at, uint64_t bytes) {
    return bytes <= MOST_BODY_BYTES || refuse(&at->request, MHD_HTTP_CONTENT_TOO_LARGE, NULL,
                                              "the body is longer than %d MiB", MOST_BODY_BYTES >> 20);
}

/* No reply can be sent in the middle of a body, so one that is refused is read on, but not for ever. */
static bool receive(transfer *at, const char *bytes, size_t count) {
    at->received += count;
    if (!fits(at, at->received) || at->request.refusal)
        return at->received <= 2 * (size_t)MOST_BODY_BYTES;
    if (!at->incoming)
        at->incoming = open_memstream(&at->bytes, &at->length);
    if (!at->incoming || fwrite(bytes, 1, count, at->incoming) != count)
        refuse_for_memory(&at->request);
    return true;
}

static void read_object(exchange *request, nb_text text) {
    json_error_t error;
    nb_status status = nb_json_load(text, JSON_ALLOW_NUL, json_limits, &request->body, &error);
    if (status == NB_ERROR_MEMORY)
        refuse_for_memory(request);
    else if (status == NB_ERROR_LIMIT)
        refuse(request, MHD_HTTP_BAD_REQUEST, NULL,
               "the body is nested more than %zu deep, or has more than %zu values", json_limits.depth,
               json_limits.values);
    else if (status != NB_OK)
        refuse(request, MHD_HTTP_BAD_REQUEST, NULL, "the body is not valid JSON: %s", error.text);
    else if (!json_is_object(request->body))
        refuse(request, MHD_HTTP_BAD_REQUEST, NULL, "the body must be a JSON object");
}

static void drop_bytes(transfer *at) {
    free(at->bytes);
    at->bytes = NULL;
    at->length = at->sent = 0;
}

static void parse_body(transfer *at) {
    exchange *request = &at->request;
    if (at->incoming && fclose(at->incoming) != 0)
        refuse_for_memory(request);
    at->incoming = NULL;
    if (!request->refusal && at->chosen && has_body(at->chosen))
        read_object(request, (nb_text){at->bytes, at->length});
    drop_bytes(at);
}

/* ---- The reply ---- */

/* Time spent on the model is not the client's. Turning the limit off and on starts it afresh. */
static void restart_idle_clock(const transfer *at) {
    MHD_set_connection_option(at->connection, MHD_CONNECTION_OPTION_TIMEOUT, 0U);
    MHD_set_connection_option(at->connection, MHD_CONNECTION_OPTION_TIMEOUT,
                              (unsigned)at->host->clients.idle_seconds);
}

static ssize_t read_events(void *user, uint64_t position, char *block, size_t room) {
    (void)position;
    transfer *at = user;
    while (at->sent == at->length) {
        if (!at->streams_on)
            return MHD_CONTENT_READER_END_OF_STREAM;
        drop_bytes(at);
        FILE *to = open_memstream(&at->bytes, &at->length);
        at->streams_on = to && at->request.next_events(&at->request, to);
        if (!to || (ferror(to) | fclose(to)))
            return MHD_CONTENT_READER_END_WITH_ERROR;
        restart_idle_clock(at);
    }
    size_t count = at->length - at->sent < room ? at->length - at->sent : room;
    memcpy(block, at->bytes + at->sent, count);
    at->sent += count;
    return (ssize_t)count;
}

static struct MHD_Response *create_response(transfer *at, const char **type) {
    exchange *request = &at->request;
    if (request->next_events) {
        *type = "text/event-stream";
        at->streams_on = true;
        return MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, EVENT_BLOCK_BYTES, read_events, at, NULL);
    }
    if (request->text && !request->refusal) {
        *type = "text/plain; version=0.0.4";
        return MHD_create_response_from_buffer(strlen(request->text), request->text, MHD_RESPMEM_PERSISTENT);
    }
    if (!request->reply)
        refuse_for_memory(request);
    *type = "application/json";
    FILE *to = open_memstream(&at->bytes, &at->length);
    if (!to)
        return NULL;
    bool written = write_json(to, request->reply);
    request->reply = NULL;
    if (fclose(to) != 0 || !written)
        return NULL;
    return MHD_create_response_from_buffer(at->length, at->bytes, MHD_RESPMEM_PERSISTENT);
}

static enum MHD_Result respond(transfer *at) {
    const char *type, *origin = at->host->cors_origin;
    struct MHD_Response *response = create_response(at, &type);
    if (!response)
        return MHD_NO;
    unsigned refusal = at->request.refusal;
    bool preflight = origin && !at->chosen && !refusal;
    const char *const headers[][2] = {
        {MHD_HTTP_HEADER_CONTENT_TYPE, type},
        {MHD_HTTP_HEADER_CACHE_CONTROL, at->streams_on ? "no-cache" : NULL},
        {MHD_HTTP_HEADER_CONNECTION, at->sender->crowded || at->host->draining ? "close" : NULL},
        {MHD_HTTP_HEADER_WWW_AUTHENTICATE, refusal == MHD_HTTP_UNAUTHORIZED ? "Bearer" : NULL},
        {MHD_HTTP_HEADER_ALLOW,
         refusal == MHD_HTTP_METHOD_NOT_ALLOWED && at->chosen ? methods_of(at->chosen) : NULL},
        {MHD_HTTP_HEADER_RETRY_AFTER, refusal == MHD_HTTP_SERVICE_UNAVAILABLE ? "1" : NULL},
        {"Access-Control-Allow-Origin", origin},
        {"Access-Control-Allow-Headers", preflight ? "Authorization, *" : NULL},
    };
    enum MHD_Result result = MHD_YES;
    for (size_t i = 0; result == MHD_YES && i < sizeof headers / sizeof *headers; i++)
        if (headers[i][1])
            result = MHD_add_response_header(response, headers[i][0], headers[i][1]);
    at->host->engine.counts[REQUESTS]++;
    at->host->engine.counts[REFUSED] += refusal != 0;
    if (result == MHD_YES)
        result = MHD_queue_response(at->connection, refusal ? refusal : MHD_HTTP_OK, response);
    MHD_destroy_response(response);
    return result;
}

/* ---- libmicrohttpd's callbacks ---- */

static enum MHD_Result serve(transfer *at) {
    exchange *request = &at->request;
    at->sender->deadline = INFINITY;
    at->replying = true;
    at->host->replying++; /* before `draining` is read, so that stop_http misses no request */
    if (at->host->draining)
        refuse(request, MHD_HTTP_SERVICE_UNAVAILABLE, NULL, "the server is stopping");
    parse_body(at);
    if (!request->refusal && at->chosen)
        at->chosen->serve(request);
    else if (!request->refusal)
        request->reply = json_object();
    restart_idle_clock(at);
    return respond(at);
}

/* Called for the head, for each part of the body, and once more. */
static enum MHD_Result on_request(void *user, struct MHD_Connection *connection, const char *path,
                                  const char *method, const char *version, const char *bytes, size_t *count,
                                  void **state) {
    (void)version;
    transfer *at = *state;
    if (at && *count) {
        bool goes_on = receive(at, bytes, *count);
        *count = 0;
        return goes_on ? MHD_YES : MHD_NO;
    }
    if (at)
        return serve(at);
    server *host = user;
    client *sender = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    if (!sender || !(*state = at = malloc(sizeof *at)))
        return MHD_NO;
    *at = (transfer){
        .request = {.engine = &host->engine, .model_name = host->model_name, .socket = sender->socket},
        .host = host,
        .connection = connection,
        .sender = sender};
    read_head(at, method, path);
    return fits(at, strtoull(header(at, MHD_HTTP_HEADER_CONTENT_LENGTH), NULL, 10)) ? MHD_YES : respond(at);
}

static void on_request_done(void *user, struct MHD_Connection *connection, void **state,
                            enum MHD_RequestTerminationCode reason) {
    (void)user, (void)connection, (void)reason;
    transfer *at = *state;
    if (!at)
        return;
    if (at->request.state)
        at->request.release(at->request.state);
    if (at->incoming)
        fclose(at->incoming);
    json_decref(at->request.body);
    json_decref(at->request.reply);
    free(at->request.text);
    free(at->bytes);
    expect_request(&at->host->clients, at->sender);
    at->host->replying -= at->replying;
    free(at);
    *state = NULL;
}

static void on_connection(void *user, struct MHD_Connection *connection, void **state,
                          enum MHD_ConnectionNotificationCode code) {
    if (code == MHD_CONNECTION_NOTIFY_STARTED)
        *state = add_client(
            user, MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd);
    else if (*state)
        remove_client(user, *state);
}

bool start_http(server *host, int socket) {
    json_set_alloc_funcs(malloc, free); /* lack of memory fails a request, not the server */
    json_object_seed(0);                /* before any connection */
    pthread_mutex_init(&host->clients.lock, NULL);
    host->daemon = MHD_start_daemon(
        MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_THREAD_PER_CONNECTION | MHD_USE_ITC, 0, NULL, NULL, on_request,
        host, MHD_OPTION_LISTEN_SOCKET, socket, MHD_OPTION_CONNECTION_LIMIT,
        (unsigned)host->clients.most + SPARE_CONNECTIONS, MHD_OPTION_CONNECTION_TIMEOUT,
        (unsigned)host->clients.idle_seconds, MHD_OPTION_NOTIFY_COMPLETED, on_request_done, NULL,
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, &host->clients, MHD_OPTION_END);
    return host->daemon || fail("cannot start the HTTP server");
}

void stop_http(server *host) {
    host->draining = true;
    while (host->replying)
        usleep(10000);
    MHD_stop_daemon(host->daemon);
}
