#include "http.h"

#include "server/request/fields.h"
#include "server/routes/routes.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/param.h>
#include <unistd.h>

enum { MAX_BODY_BYTES = 8 << 20, EVENT_BLOCK_BYTES = 4096 };
static const nb_json_bounds json_bounds = {.max_depth = 128, .max_values = 1 << 20};

typedef struct transfer {
    exchange request;
    server *host;
    struct MHD_Connection *connection;
    client *sender;
    const route *chosen; /* NULL if there is none, or for a browser's preflight */
    bool replying;

    growing_text incoming;
    size_t received;
    yyjson_doc *body;

    nb_text unsent; /* of the events that have been written */
    bool streams_on, has_ended;
    char refusal_json[REFUSAL_JSON_BYTES], last_event[EVENT_HEAD_BYTES + REFUSAL_JSON_BYTES];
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

/* Anthropic's clients send theirs in a header of its own. */
static bool has_allowed_key(transfer *at) {
    const char *keys[] = {bearer_token(header(at, MHD_HTTP_HEADER_AUTHORIZATION)), header(at, "x-api-key")};
    bool is_allowed = false;
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++) {
        digest key;
        if (!take_digest(text_of(keys[i]), &key))
            return refuse_for_memory(&at->request);
        is_allowed |= allows_key(&at->host->rules, &key);
    }
    return is_allowed;
}

static void refuse_path(exchange *request, const char *path) {
    char paths[MESSAGE_BYTES] = "";
    for (const route *entry = routes; entry->path; entry++)
        if (entry->serve != model_route)
            snprintf(paths + strlen(paths), sizeof paths - strlen(paths), "%s %s", *paths ? "," : "",
                     entry->path);
    int length = (int)utf8_prefix_length((nb_text){path, strnlen(path, 100)});
    refuse(request, MHD_HTTP_NOT_FOUND, NULL, "there is nothing at %.*s; the routes are%s", length, path,
           paths);
}

static void read_head(transfer *at, const char *method, const char *path) {
    exchange *request = &at->request;
    const server *host = at->host;
    const char *origin = header(at, MHD_HTTP_HEADER_ORIGIN), *name = header(at, MHD_HTTP_HEADER_HOST);
    const route *found = find_route(host, path);
    request->errors = found ? found->errors : &openai_errors;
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
    at->chosen = found;
    if (!digest_credentials(at, &request->scope.api_key))
        refuse_for_memory(request);
    bool is_open = at->chosen && at->chosen->serve == health_route;
    if (!is_open && !has_allowed_key(at))
        refuse(request, MHD_HTTP_UNAUTHORIZED, NULL, "the API key is missing or wrong");
    else if (!at->chosen)
        refuse_path(request, path);
    else if (!takes(at->chosen, method))
        refuse(request, MHD_HTTP_METHOD_NOT_ALLOWED, NULL, "%s takes %s", at->chosen->path,
               methods_of(at->chosen));
}

/* ---- The body ---- */

static bool fits(transfer *at, uint64_t bytes) {
    return bytes <= MAX_BODY_BYTES || refuse(&at->request, MHD_HTTP_CONTENT_TOO_LARGE, NULL,
                                             "the body is longer than %d MiB", MAX_BODY_BYTES >> 20);
}

static void drop_incoming(transfer *at) {
    deallocate(&at->request, at->incoming.data);
    at->incoming = (growing_text){0};
}

/* No reply can be sent in the middle of a body, so one that is refused is read on, but not for ever. */
static bool receive(transfer *at, const char *bytes, size_t count) {
    exchange *request = &at->request;
    at->received += count;
    if (!fits(at, at->received) || is_refused(request) ||
        !append_text(request, &at->incoming, (nb_text){bytes, count}))
        drop_incoming(at);
    return at->received <= 2 * (size_t)MAX_BODY_BYTES;
}

/* yyjson copies the text, and has an item for each key and value. A number past 64 bits keeps its digits,
 * since it may be a schema's. */
static nb_status parse_within_budget(transfer *at, nb_json_fault *fault) {
    exchange *request = &at->request;
    nb_text text = text_so_far(&at->incoming);
    size_t max_items = MIN(text.length / 2 + 1, 2 * json_bounds.max_values);
    if (!reserve_memory(request, text.length + max_items * sizeof(yyjson_val)))
        return NB_ERROR_MEMORY;
    nb_json_mend_surrogates(at->incoming.data, text.length);
    nb_status status = nb_json_read_text(text, YYJSON_READ_BIGNUM_AS_RAW, json_bounds, &at->body, fault);
    return_memory(request, (max_items - yyjson_doc_get_val_count(at->body)) * sizeof(yyjson_val));
    request->body = yyjson_doc_get_root(at->body);
    return status;
}

static void read_object(transfer *at) {
    exchange *request = &at->request;
    nb_json_fault fault;
    nb_status status = parse_within_budget(at, &fault);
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

static void parse_body(transfer *at) {
    const char *encoding = header(at, MHD_HTTP_HEADER_CONTENT_ENCODING);
    if (*encoding && strcasecmp(encoding, "identity") != 0)
        refuse(&at->request, MHD_HTTP_UNSUPPORTED_MEDIA_TYPE, NULL,
               "the body has the Content-Encoding %.20s; send it uncompressed", encoding);
    if (!is_refused(&at->request) && at->chosen && has_body(at->chosen))
        read_object(at);
    drop_incoming(at);
}

/* ---- The reply ---- */

/* Time spent on the model is not the client's. Turning the limit off and on starts it afresh. */
static void restart_idle_clock(const transfer *at) {
    MHD_set_connection_option(at->connection, MHD_CONNECTION_OPTION_TIMEOUT, 0U);
    MHD_set_connection_option(at->connection, MHD_CONNECTION_OPTION_TIMEOUT,
                              (unsigned)at->host->clients.idle_seconds);
}

/* It is too late for a status. */
static nb_text write_last_event(transfer *at) {
    char head[EVENT_HEAD_BYTES];
    snprintf(at->last_event, sizeof at->last_event, "%s%s\n\n",
             write_event_head(at->request.errors->event_name, head).data,
             write_refusal(&at->request, at->refusal_json).data);
    return text_of(at->last_event);
}

/* Proxies and clients give up on a stream that is silent for long, as it is while it waits in the queue or
 * its prompt is read. So one that has nothing to say by `ping_time` gets a comment. */
static void write_more_events(transfer *at, double ping_time) {
    exchange *request = &at->request;
    if (!at->streams_on) {
        at->unsent = is_refused(request) ? write_last_event(at) : text_of("");
        at->has_ended = true;
        return;
    }
    request->text.length = 0;
    at->streams_on = request->next_events(request, (int)ceil(1000 * fmax(ping_time - seconds(), 0)));
    if (!request->text.length && at->streams_on && seconds() >= ping_time) {
        append_text(request, &request->text, text_of(": keep-alive\n\n"));
        request->ping(request);
    }
    at->unsent = text_so_far(&request->text);
    restart_idle_clock(at);
}

static ssize_t read_events(void *user, uint64_t position, char *block, size_t room) {
    (void)position;
    transfer *at = user;
    double ping_time = seconds() + at->host->ping_seconds;
    while (!at->unsent.length) {
        if (at->has_ended)
            return MHD_CONTENT_READER_END_OF_STREAM;
        write_more_events(at, ping_time);
    }
    size_t count = at->unsent.length < room ? at->unsent.length : room;
    memcpy(block, at->unsent.data, count);
    at->unsent = (nb_text){at->unsent.data + count, at->unsent.length - count};
    return (ssize_t)count;
}

static struct MHD_Response *create_response(transfer *at, const char **type) {
    exchange *request = &at->request;
    if (request->next_events) {
        *type = "text/event-stream";
        at->streams_on = true;
        return MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, EVENT_BLOCK_BYTES, read_events, at, NULL);
    }
    bool is_plain = request->text.length && !is_refused(request);
    *type = is_plain ? "text/plain; version=0.0.4" : "application/json";
    nb_text text = is_plain ? text_so_far(&request->text) : finish_reply(request);
    if (!text.data)
        text = write_refusal(request, at->refusal_json);
    return MHD_create_response_from_buffer(text.length, (void *)text.data, MHD_RESPMEM_PERSISTENT);
}

/* For when there is no memory even to refuse. */
static enum MHD_Result give_up(server *host, int socket) {
    turn_away(&host->clients, socket);
    return MHD_NO;
}

static enum MHD_Result respond(transfer *at) {
    const char *type, *origin = at->host->rules.cors_origin;
    struct MHD_Response *response = create_response(at, &type);
    if (!response)
        return give_up(at->host, at->sender->socket);
    unsigned status = is_refused(&at->request) ? at->request.refused.status : MHD_HTTP_OK;
    bool preflight = origin && !at->chosen && status == MHD_HTTP_OK;
    const char *const headers[][2] = {
        {MHD_HTTP_HEADER_CONTENT_TYPE, type},
        {MHD_HTTP_HEADER_CACHE_CONTROL, at->streams_on ? "no-cache" : NULL},
        {"X-Accel-Buffering", at->streams_on ? "no" : NULL}, /* or nginx holds events back */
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
    return result == MHD_YES ? result : give_up(at->host, at->sender->socket);
}

/* ---- libmicrohttpd's callbacks ---- */

static void run_route(exchange *request, const route *chosen) {
    request->route = chosen->kind;
    if (has_body(chosen))
        refuse_unsupported_fields(request);
    if (has_body(chosen) && !is_refused(request))
        read_cache_scope(request);
    start_metering(request);
    if (!is_refused(request))
        chosen->serve(request);
    stop_metering();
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

static int socket_of(struct MHD_Connection *connection) {
    return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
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
        return give_up(host, socket_of(connection));
    sender->has_asked = true;
    *at = (transfer){.request = {.engine = &host->engine,
                                 .model_name = host->model_name,
                                 .socket = sender->socket,
                                 .memory = {.budget = &host->budget}},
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
    yyjson_doc_free(at->body);
    free_request_memory(&at->request);
    expect_request(&at->host->clients, at->sender);
    at->host->replying -= at->replying;
    free(at);
    *state = NULL;
}

/* If libmicrohttpd cannot start a connection's thread, it closes the socket without a word. One that has had
 * a thread is shut down by now, and takes no more bytes. */
static void on_connection(void *user, struct MHD_Connection *connection, void **state,
                          enum MHD_ConnectionNotificationCode code) {
    if (code == MHD_CONNECTION_NOTIFY_STARTED) {
        *state = add_client(user, socket_of(connection));
        return;
    }
    client *gone = *state;
    if (!gone || !gone->has_asked)
        turn_away(user, socket_of(connection));
    if (gone)
        remove_client(user, gone);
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
