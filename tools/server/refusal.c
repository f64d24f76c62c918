#include "exchange.h"

#include "common/common.h"

#include <stdarg.h>
#include <utf8proc.h>

size_t utf8_prefix_length(nb_text text) {
    size_t length = 0;
    while (length < text.length) {
        utf8proc_ssize_t bytes = utf8proc_iterate((const utf8proc_uint8_t *)text.data + length,
                                                  (utf8proc_ssize_t)(text.length - length), &(int32_t){0});
        if (bytes < 0)
            break;
        length += (size_t)bytes;
    }
    return length;
}

/* ---- Refusing ---- */

/* A message may quote bytes of the request, or be cut inside a character. */
static void copy_valid_text(char *to, size_t room, const char *text) {
    snprintf(to, room, "%s", text);
    to[utf8_prefix_length(text_of(to))] = '\0';
}

static bool set_refusal(exchange *request, unsigned status, const char *field, const char *code,
                        const char *message) {
    if (is_refused(request))
        return false;
    refusal *refused = &request->refused;
    refused->status = status;
    refused->code = code;
    copy_valid_text(refused->field, sizeof refused->field, field ? field : "");
    copy_valid_text(refused->message, sizeof refused->message, message);
    return false;
}

bool refuse(exchange *request, unsigned status, const char *field, const char *format, ...) {
    if (is_refused(request))
        return false;
    char message[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return set_refusal(request, status, field, status == MHD_HTTP_UNAUTHORIZED ? "invalid_api_key" : NULL,
                       message);
}

/* The library names a file by its path: one that failed it, or the one that says how to embed. */
static bool may_hold_path(const exchange *request, nb_status status, const char *message) {
    bool is_about_files =
        status == NB_ERROR_IO || (status == NB_ERROR_UNSUPPORTED && request->route == EMBED);
    return is_about_files && strchr(message, '/');
}

/* Some clients know an overflow by its code, and others, such as litellm and LangChain, by these words. */
static bool refuse_overflow(exchange *request, const char *field, const char *cause) {
    char message[MESSAGE_BYTES];
    snprintf(message, sizeof message, "prompt is too long: %s", cause);
    return set_refusal(request, MHD_HTTP_BAD_REQUEST, field, "context_length_exceeded", message);
}

bool refuse_for(exchange *request, nb_status status, const char *field, const char *message) {
    if (status == NB_ERROR_NO_POOLING)
        return refuse(request, MHD_HTTP_BAD_REQUEST, field, "%s (start the server with --pooling last)",
                      message);
    if (!is_refused(request) && may_hold_path(request, status, message)) {
        fail("%s", message);
        message = "a file of the model has changed or cannot be used; the server's log names it";
    }
    if (status == NB_ERROR_CONTEXT)
        return refuse_overflow(request, field, message);
    bool callers_fault = status == NB_ERROR_ARGUMENT || status == NB_ERROR_LIMIT ||
                         status == NB_ERROR_UNSUPPORTED || status == NB_ERROR_CANCELLED;
    unsigned code = callers_fault               ? MHD_HTTP_BAD_REQUEST
                    : status == NB_ERROR_MEMORY ? MHD_HTTP_SERVICE_UNAVAILABLE
                                                : MHD_HTTP_INTERNAL_SERVER_ERROR;
    return set_refusal(request, code, field, NULL, message);
}

bool refuse_item(exchange *request, nb_status status, const char *field, size_t index, const char *cause) {
    char message[MESSAGE_BYTES];
    snprintf(message, sizeof message, "%s[%zu]: %s", field, index, cause);
    return refuse_for(request, status, field, message);
}

bool refuse_for_memory(exchange *request) {
    return refuse_for(request, NB_ERROR_MEMORY, NULL, "out of memory; try again");
}

bool passed(exchange *request, nb_status status) {
    return status == NB_OK || refuse_for(request, status, NULL, nb_error_message());
}

bool queue_job(exchange *request, job *work, size_t parts, bool eager) {
    if (is_refused(request))
        return false;
    const char *obstacle = begin_job(work, request->engine, request->socket, &request->scope, parts, eager);
    return !obstacle || refuse(request, MHD_HTTP_SERVICE_UNAVAILABLE, NULL, "%s; try again", obstacle);
}

/* ---- Writing ---- */

static void describe_as_openai(yyjson_mut_doc *json, yyjson_mut_val *root, const refusal *refused) {
    yyjson_mut_val *error = yyjson_mut_obj_add_obj(json, root, "error");
    bool is_servers = refused->status >= MHD_HTTP_INTERNAL_SERVER_ERROR;
    yyjson_mut_obj_add_str(json, error, "message", refused->message);
    yyjson_mut_obj_add_str(json, error, "type", is_servers ? "server_error" : "invalid_request_error");
    yyjson_mut_obj_add_val(json, error, "param", string_or_null(json, refused->field));
    yyjson_mut_obj_add_val(json, error, "code", string_or_null(json, refused->code));
}

const error_shape openai_errors = {.describe = describe_as_openai};

nb_text write_refusal(const exchange *request, char memory[REFUSAL_JSON_BYTES]) {
    yyjson_alc pool;
    yyjson_alc_pool_init(&pool, memory, REFUSAL_JSON_BYTES);
    yyjson_mut_doc *json = yyjson_mut_doc_new(&pool);
    yyjson_mut_val *root = yyjson_mut_obj(json);
    request->errors->describe(json, root, &request->refused);
    nb_text text = {0};
    text.data = yyjson_mut_val_write_opts(root, 0, &pool, &text.length, NULL);
    return text;
}
