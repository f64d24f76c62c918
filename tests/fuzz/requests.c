/* A request to the server: "METHOD PATH", lines of headers, an empty line and the body. This file takes the
 * place of libmicrohttpd, so there is no socket. The header "Room" gives the bytes of memory that the
 * request may have, so that any allocation may be the one that fails. */
#include "../../tools/server/http/http.h"
#include "support.h"

#include "base/numbers.h"

#include <stdarg.h>
#include <stdlib.h>
#include <strings.h>

enum { PART_BYTES = 100, MAX_STREAMED_BYTES = 16000, BUDGET_BYTES = 1 << 20 };

struct MHD_Daemon {
    MHD_AccessHandlerCallback on_request;
    MHD_RequestCompletedCallback on_done;
    MHD_NotifyConnectionCallback on_connection;
    void *request_user, *done_user, *connection_user;
};

struct MHD_Response {
    nb_text body;
    bool is_json;
    MHD_ContentReaderCallback read;
    void *user;
};

struct MHD_Connection {
    nb_text headers; /* each line ends in a NUL */
    union MHD_ConnectionInfo socket, context;
    unsigned status;
    struct MHD_Response response;
};

static struct MHD_Daemon library;
static struct MHD_Response created;

struct MHD_Daemon *MHD_start_daemon(unsigned flags, uint16_t port, MHD_AcceptPolicyCallback apc,
                                    void *apc_cls, MHD_AccessHandlerCallback dh, void *dh_cls, ...) {
    (void)flags, (void)port, (void)apc, (void)apc_cls;
    library = (struct MHD_Daemon){.on_request = dh, .request_user = dh_cls};
    va_list options;
    va_start(options, dh_cls);
    for (int name; (name = va_arg(options, int)) != MHD_OPTION_END;) {
        if (name == MHD_OPTION_NOTIFY_COMPLETED) {
            library.on_done = va_arg(options, MHD_RequestCompletedCallback);
            library.done_user = va_arg(options, void *);
        } else if (name == MHD_OPTION_NOTIFY_CONNECTION) {
            library.on_connection = va_arg(options, MHD_NotifyConnectionCallback);
            library.connection_user = va_arg(options, void *);
        } else {
            (void)va_arg(options, unsigned);
        }
    }
    va_end(options);
    return &library;
}

const char *MHD_lookup_connection_value(struct MHD_Connection *connection, enum MHD_ValueKind kind,
                                        const char *key) {
    (void)kind;
    nb_text headers = connection->headers;
    for (const char *line = headers.data; line < headers.data + headers.length; line += strlen(line) + 1)
        if (strncasecmp(line, key, strlen(key)) == 0 && strncmp(line + strlen(key), ": ", 2) == 0)
            return line + strlen(key) + 2;
    return NULL;
}

const union MHD_ConnectionInfo *MHD_get_connection_info(struct MHD_Connection *connection,
                                                        enum MHD_ConnectionInfoType info_type, ...) {
    return info_type == MHD_CONNECTION_INFO_CONNECTION_FD ? &connection->socket : &connection->context;
}

enum MHD_Result MHD_set_connection_option(struct MHD_Connection *connection,
                                          enum MHD_CONNECTION_OPTION option, ...) {
    (void)connection, (void)option;
    return MHD_YES;
}

struct MHD_Response *MHD_create_response_from_buffer(size_t size, void *buffer,
                                                     enum MHD_ResponseMemoryMode mode) {
    expect(mode == MHD_RESPMEM_PERSISTENT, "a body that the server keeps");
    created = (struct MHD_Response){.body = {buffer, size}};
    return &created;
}

struct MHD_Response *MHD_create_response_from_callback(uint64_t size, size_t block_size,
                                                       MHD_ContentReaderCallback crc, void *crc_cls,
                                                       MHD_ContentReaderFreeCallback crfc) {
    (void)size, (void)block_size, (void)crfc;
    created = (struct MHD_Response){.read = crc, .user = crc_cls};
    return &created;
}

enum MHD_Result MHD_add_response_header(struct MHD_Response *response, const char *header,
                                        const char *content) {
    expect(!strpbrk(header, "\r\n") && !strpbrk(content, "\r\n"), "a header of one line");
    response->is_json |= strcmp(content, "application/json") == 0;
    return MHD_YES;
}

enum MHD_Result MHD_queue_response(struct MHD_Connection *connection, unsigned status_code,
                                   struct MHD_Response *response) {
    connection->status = status_code;
    connection->response = *response;
    return MHD_YES;
}

void MHD_destroy_response(struct MHD_Response *response) {
    (void)response;
}

/* ---- The client ---- */

static server host = {.engine = {.settings = {.size = sizeof(nb_session_options),
                                              .context = 128,
                                              .sequences = 3,
                                              .cache_tokens = 256,
                                              .batch = 16},
                                 .queue = 16},
                      .model_name = "tiny",
                      .rules = {.on_loopback = true, .cors_origin = "http://localhost"},
                      .clients = {.max_count = 1, .idle_seconds = 60},
                      .ping_seconds = 10,
                      .budget = {.max_bytes = BUDGET_BYTES}};

static void start(void) {
    nb_model *model;
    nb_model_options options = {
        .size = sizeof options, .device = "cpu", .threads = 1, .type = "keep", .pooling = "last"};
    expect(nb_model_open("model", &options, &model) == NB_OK, "the model that seeds.py wrote");
    host.engine.model = model;
    expect(add_key(&host.rules, text_of("key")) == DONE, "a key");
    expect(nb_batcher_create(model, &host.engine.settings, &host.engine.batcher) == NB_OK &&
               start_worker(&host.engine) && start_http(&host, -1),
           "a server");
}

static void expect_json(nb_text text, const char *what) {
    yyjson_doc *parsed = yyjson_read(text.data, text.length, 0);
    expect(parsed, what);
    yyjson_doc_free(parsed);
}

/* The last line may be cut. */
static void check_events(nb_text stream) {
    static const char field[] = "data: ";
    const char *end = stream.data + stream.length;
    for (const char *line = stream.data, *next; (next = memchr(line, '\n', (size_t)(end - line)));
         line = next + 1) {
        size_t length = (size_t)(next - line), start = sizeof field - 1;
        if (length > start && memcmp(line, field, start) == 0 && line[start] != '[')
            expect_json((nb_text){line + start, length - start}, "an event that is JSON");
    }
}

/* The client leaves in the middle of a long stream. */
static void read_reply(const struct MHD_Connection *connection, bool lacks_room) {
    const struct MHD_Response *response = &connection->response;
    unsigned status = connection->status;
    expect(status == MHD_HTTP_OK || status / 100 == 4 ||
               (lacks_room && status == MHD_HTTP_SERVICE_UNAVAILABLE),
           "a result or a refusal");
    if (response->is_json)
        expect_json(response->body, "a reply that is JSON");
    char stream[MAX_STREAMED_BYTES + PART_BYTES] = {0};
    size_t length = 0;
    ssize_t count = 0;
    for (; response->read && count >= 0 && length < MAX_STREAMED_BYTES; length += (size_t)NB_MAX(count, 0))
        count = response->read(response->user, length, stream + length, PART_BYTES);
    expect(count != MHD_CONTENT_READER_END_WITH_ERROR, "a stream that ends well");
    check_events((nb_text){stream, length});
}

static void send_request(struct MHD_Connection *connection, const char *method, const char *path,
                         nb_text body) {
    const char *room = MHD_lookup_connection_value(connection, MHD_HEADER_KIND, "Room");
    size_t taken_by_others = room ? BUDGET_BYTES : 0;
    host.budget.taken_bytes = taken_by_others;
    host.budget.uncounted_bytes = room ? strtoul(room, NULL, 10) : 0;
    void *state = NULL;
    for (size_t sent = 0, size = 0; !connection->status; size = NB_MIN(body.length - sent, PART_BYTES)) {
        expect(library.on_request(library.request_user, connection, path, method, MHD_HTTP_VERSION_1_1,
                                  body.data + sent, &(size_t){size}, &state) == MHD_YES,
               "a connection that stays open");
        sent += size;
    }
    read_reply(connection, room);
    library.on_done(library.done_user, connection, &state, MHD_REQUEST_TERMINATED_COMPLETED_OK);
    expect(!host.engine.counts[IN_FLIGHT] && !host.replying, "that nothing is left in flight");
    expect(host.budget.taken_bytes == taken_by_others, "that all memory is given back");
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!host.daemon)
        start();
    const char *text = (const char *)data, *gap = memmem(text, size, "\n\n", 2);
    char *head = gap ? strndup(text, (size_t)(gap - text)) : NULL;
    if (!head)
        return 0;
    struct MHD_Connection connection = {.headers = {head, strlen(head)}, .socket = {.connect_fd = -1}};
    for (char *rest = head; rest;)
        strsep(&rest, "\n");
    /* Only a server with no key looks at the Host. */
    host.rules.key_count = MHD_lookup_connection_value(&connection, MHD_HEADER_KIND, "Host") ? 0 : 1;
    char *path = head;
    strsep(&path, " ");
    void **context = &connection.context.socket_context;
    library.on_connection(library.connection_user, &connection, context, MHD_CONNECTION_NOTIFY_STARTED);
    send_request(&connection, head, path ? path : "", (nb_text){gap + 2, size - (size_t)(gap + 2 - text)});
    library.on_connection(library.connection_user, &connection, context, MHD_CONNECTION_NOTIFY_CLOSED);
    free(head);
    return 0;
}
