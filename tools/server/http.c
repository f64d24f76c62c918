#include "http.h"

#include "fields.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_BODY_BYTES = 8 << 20, EVENT_BLOCK_BYTES = 4096 };
static const nb_json_bounds json_bounds = {.max_depth = 32, .max_values = 1 << 20};

typedef struct route {
    const char *method, *path;
    void (*serve)(exchange *request);
    route_kind kind; /* 0 for one that takes no body */
} route;

static const route routes[] = {
    {"POST", "/v1/chat/completions", chat_route, CHAT},
    {"POST", "/v1/completions", completions_route, TEXT},
    {"POST", "/v1/embeddings", embeddings_route, EMBED},
    {"POST", "/v1/rerank", rerank_route, RERANK},
    {"POST", "/v1/choose", choose_route, CHOOSE},
    {"POST", "/tokenize", tokenize_route, TOKENIZE},
    {"GET", "/v1/models", models_route, 0},
    {"GET", "/v1/models/", model_route, 0}, /* and the model's name */
    {"GET", "/health", health_route, 0},
    {"GET", "/metrics", metrics_route, 0},
    {0},
};

typedef struct transfer {
    exchange request;
    server *host;
    struct MHD_Connection *connection;
    client *sender;
    const route *chosen; /* NULL if there is none, or for a browser's preflight */
    bool replying;

    yyjson_doc *body;
    char refusal_json[REFUSAL_JSON_BYTES];

    /* The body; later, the reply or the events being sent. */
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

/* A key that the server does not ask for still sets the cache's scope: a proxy may have checked it. */
static bool digest_credentials(const transfer *at, digest *all) {
    static const char *const names[] = {MHD_HTTP_HEADER_AUTHORIZATION, MHD_HTTP_HEADER_PROXY_AUTHORIZATION,
                                        "x-api-key", "api-key", "x-goog-api-key"};
    digest each[sizeof names / sizeof *names];
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (!take_digest(text_of(header(at, names[i])), &each[i]))
            return false;
    return take_digest((nb_text){(const char *)each, sizeof each}, all);
}

static void read_head(transfer *at, const char *method, const char *path) {
    exchange *request = &at->request;
    const server *host = at->host;
    const char *origin = header(at, MHD_HTTP_HEADER_ORIGIN), *name = header(at, MHD_HTTP_HEADER_HOST);
    if (at->sender->crowded)
        refuse(request, MHD_HTTP_SERVICE_UNAVAILABLE, NULL, "there are more than %u connections",
               host->clients.max_count);
    if (!allows_host(&host->rules, name))
        refuse(request, MHD_HTTP_FORBIDDEN, NULL,
               "a server with no API key does not answer to the Host %.100s; see --allow-host and --api-key",
               name);
    if (!allows_origin(&host->rules, origin))
        refuse(request, MHD_HTTP_FORBIDDEN, NULL, "pages from %.100s may not use this server; see --cors",
               origin);
    if (host->rules.cors_origin && strcmp(method, MHD_HTTP_METHOD_OPTIONS) == 0)
        return;
    at->chosen = find_route(host, path);
    digest key = {0};
    if (!take_digest(text_of(bearer_token(header(at, MHD_HTTP_HEADER_AUTHORIZATION))), &key) ||
        !digest_credentials(at, &request->scope.api_key))
        refuse_for_memory(request);
    bool is_open = at->chosen && at->chosen->serve == health_route;
    if (!is_open && !allows_key(&host->rules, &key))
        refuse(request, MHD_HTTP_UNAUTHORIZED, NULL, "the API key is missing or wrong");
    else if (!at->chosen)
        refuse(request, MHD_HTTP_NOT_FOUND, NULL, "there is nothing at %.100s", path);
    else if (!takes(at->chosen, method))
        refuse(request, MHD_HTTP_METHOD_NOT_ALLOWED, NULL, "%s takes %s", at->chosen->path,
               methods_of(at->chosen));
}

/* ---- The body ---- */

static bool fits(transfer *at, uint64_t bytes) {
    return bytes <= MAX_BODY_BYTES || refuse(&at->request, MHD_HTTP_CONTENT_TOO_LARGE, NULL,
                                             "the body is longer than %d MiB", MAX_BODY_BYTES >> 20);
}

/* No reply can be sent in the middle of a body, so one that is refused is read on, but not for ever. */
static bool receive(transfer *at, const char *bytes, size_t count) {
    at->received += count;
    if (!fits(at, at->received) || is_refused(&at->request))
        return at->received <= 2 * (size_t)MAX_BODY_BYTES;
    if (!at->incoming)
        at->incoming = open_memstream(&at->bytes, &at->length);
    if (!at->incoming || fwrite(bytes, 1, count, at->incoming) != count)
        refuse_for_memory(&at->request);
    return true;
}

static void read_object(transfer *at) {
    exchange *request = &at->request;
    nb_json_fault fault;
    nb_status status = nb_json_read_text((nb_text){at->bytes, at->length}, 0, json_bounds, &at->body, &fault);
    request->body = yyjson_doc_get_root(at->body);
    if (status == NB_ERROR_MEMORY)
        refuse_for_memory(request);
    else if (status == NB_ERROR_LIMIT)
        refuse(request, MHD_HTTP_BAD_REQUEST, NULL,
               "the body is nested more than %zu deep, or has more than %zu values", json_bounds.max_depth,
               json_bounds.max_values);
    else if (status != NB_OK)
        refuse(request, MHD_HTTP_BAD_REQUEST, NULL, "the body is not valid JSON: %s", fault.cause);
    else if (!yyjson_is_obj(request->body))
        refuse(request, MHD_HTTP_BAD_REQUEST, NULL, "the body must be a JSON object");
}

static void drop_bytes(transfer *at) {
    free(at->bytes);
    at->bytes = NULL;
    at->length = at->sent = 0;
}

/* With no memory for its last step, fclose frees the bytes and still reports success. */
static bool close_bytes(const transfer *at, FILE *stream) {
    bool failed = ferror(stream);
    return fclose(stream) == 0 && !failed && at->bytes;
}

static void parse_body(transfer *at) {
    exchange *request = &at->request;
    if (at->incoming && !close_bytes(at, at->incoming))
        refuse_for_memory(request);
    at->incoming = NULL;
    if (!is_refused(request) && at->chosen && has_body(at->chosen))
        read_object(at);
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
        if (!to || !close_bytes(at, to))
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
    if (request->text && !is_refused(request)) {
        *type = "text/plain; version=0.0.4";
        return MHD_create_response_from_buffer(strlen(request->text), request->text, MHD_RESPMEM_PERSISTENT);
    }
    *type = "application/json";
    at->bytes = finish_reply(request, &at->length);
    nb_text text =
        at->bytes ? (nb_text){at->bytes, at->length} : write_refusal(&request->refused, at->refusal_json);
    return MHD_create_response_from_buffer(text.length, (void *)text.data, MHD_RESPMEM_PERSISTENT);
}

static enum MHD_Result respond(transfer *at) {
    const char *type, *origin = at->host->rules.cors_origin;
    struct MHD_Response *response = create_response(at, &type);
    if (!response)
        return MHD_NO;
    unsigned status = is_refused(&at->request) ? at->request.refused.status : MHD_HTTP_OK;
    bool preflight = origin && !at->chosen && status == MHD_HTTP_OK;
    const char *const headers[][2] = {
        {MHD_HTTP_HEADER_CONTENT_TYPE, type},
        {MHD_HTTP_HEADER_CACHE_CONTROL, at->streams_on ? "no-cache" : NULL},
        {MHD_HTTP_HEADER_CONNECTION, at->sender->crowded || at->host->draining ? "close" : NULL},
        {MHD_HTTP_HEADER_WWW_AUTHENTICATE, status == MHD_HTTP_UNAUTHORIZED ? "Bearer" : NULL},
        {MHD_HTTP_HEADER_ALLOW,
         status == MHD_HTTP_METHOD_NOT_ALLOWED && at->chosen ? methods_of(at->chosen) : NULL},
        {MHD_HTTP_HEADER_RETRY_AFTER, status == MHD_HTTP_SERVICE_UNAVAILABLE ? "1" : NULL},
        {"Access-Control-Allow-Origin", origin},
        {"Access-Control-Allow-Headers", preflight ? "Authorization, *" : NULL},
    };
    enum MHD_Result result = MHD_YES;
    for (size_t i = 0; result == MHD_YES && i < sizeof headers / sizeof *headers; i++)
        if (headers[i][1])
            result = MHD_add_response_header(response, headers[i][0], headers[i][1]);
    at->host->engine.counts[REQUESTS]++;
    at->host->engine.counts[REFUSED] += status != MHD_HTTP_OK;
    if (result == MHD_YES)
        result = MHD_queue_response(at->connection, status, response);
    MHD_destroy_response(response);
    return result;
}

/* ---- libmicrohttpd's callbacks ---- */

static void run_route(exchange *request, const route *chosen) {
    request->route = chosen->kind;
    if (has_body(chosen))
        refuse_unsupported_fields(request);
    if (has_body(chosen) && !is_refused(request))
        read_cache_scope(request);
    if (!is_refused(request))
        chosen->serve(request);
}

static enum MHD_Result serve(transfer *at) {
    exchange *request = &at->request;
    at->sender->deadline = INFINITY;
    at->replying = true;
    at->host->replying++; /* before `draining` is read, so that stop_http misses no request */
    if (at->host->draining)
        refuse(request, MHD_HTTP_SERVICE_UNAVAILABLE, NULL, "the server is stopping");
    parse_body(at);
    if (!is_refused(request) && at->chosen)
        run_route(request, at->chosen);
    else if (!is_refused(request))
        begin_reply(request);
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
    yyjson_doc_free(at->body);
    yyjson_mut_doc_free(at->request.reply);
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
    pthread_mutex_init(&host->clients.lock, NULL);
    host->daemon = MHD_start_daemon(
        MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_THREAD_PER_CONNECTION | MHD_USE_ITC, 0, NULL, NULL, on_request,
        host, MHD_OPTION_LISTEN_SOCKET, socket, MHD_OPTION_CONNECTION_LIMIT,
        (unsigned)host->clients.max_count + SPARE_CONNECTIONS, MHD_OPTION_CONNECTION_TIMEOUT,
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
