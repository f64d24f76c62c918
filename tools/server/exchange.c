#include "exchange.h"

#include "common/common.h"

#include <stdarg.h>
#include <stdlib.h>
#include <utf8proc.h>

/* ---- Refusing ---- */

static bool set_refusal(exchange *request, unsigned status, const char *field, const char *code,
                        const char *message) {
    if (is_refused(request))
        return false;
    refusal *refused = &request->refused;
    refused->status = status;
    refused->code = code;
    snprintf(refused->field, sizeof refused->field, "%s", field ? field : "");
    snprintf(refused->message, sizeof refused->message, "%s", message);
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

bool refuse_for(exchange *request, nb_status status, const char *field, const char *message) {
    if (status == NB_ERROR_NO_POOLING)
        return refuse(request, MHD_HTTP_BAD_REQUEST, field, "%s (start the server with --pooling last)",
                      message);
    if (!is_refused(request) && may_hold_path(request, status, message)) {
        fail("%s", message);
        message = "a file of the model has changed or cannot be used; the server's log names it";
    }
    bool callers_fault = status == NB_ERROR_ARGUMENT || status == NB_ERROR_LIMIT ||
                         status == NB_ERROR_CONTEXT || status == NB_ERROR_UNSUPPORTED ||
                         status == NB_ERROR_CANCELLED;
    unsigned code = callers_fault               ? MHD_HTTP_BAD_REQUEST
                    : status == NB_ERROR_MEMORY ? MHD_HTTP_SERVICE_UNAVAILABLE
                                                : MHD_HTTP_INTERNAL_SERVER_ERROR;
    return set_refusal(request, code, field, status == NB_ERROR_CONTEXT ? "context_length_exceeded" : NULL,
                       message);
}

bool refuse_item(exchange *request, nb_status status, const char *field, size_t index, const char *cause) {
    char message[MESSAGE_BYTES];
    snprintf(message, sizeof message, "%s[%zu]: %s", field, index, cause);
    return refuse_for(request, status, field, message);
}

bool refuse_for_memory(exchange *request) {
    return refuse_for(request, NB_ERROR_MEMORY, NULL, "out of memory");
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

/* ---- Replying ---- */

static void *reallocate(void *request, void *memory, size_t old_bytes, size_t bytes) {
    (void)old_bytes;
    void *moved = realloc(memory, bytes);
    if (!moved)
        refuse_for_memory(request);
    return moved;
}

static void *allocate(void *request, size_t bytes) {
    return reallocate(request, NULL, 0, bytes);
}

static void release(void *request, void *memory) {
    (void)request;
    free(memory);
}

yyjson_mut_val *begin_reply(exchange *request) {
    request->reply = yyjson_mut_doc_new(&(yyjson_alc){allocate, reallocate, release, request});
    yyjson_mut_val *root = yyjson_mut_obj(request->reply);
    yyjson_mut_doc_set_root(request->reply, root);
    return root;
}

yyjson_mut_val *json_of_float(yyjson_mut_doc *json, float value) {
    char digits[32];
    snprintf(digits, sizeof digits, "%.9g", (double)value);
    return yyjson_mut_real(json, strtod(digits, NULL));
}

char *finish_reply(exchange *request, size_t *length) {
    if (!request->reply)
        refuse_for_memory(request);
    char *text = NULL;
    if (!is_refused(request)) {
        yyjson_write_err error;
        text = yyjson_mut_write_opts(request->reply, YYJSON_WRITE_INF_AND_NAN_AS_NULL,
                                     &(yyjson_alc){allocate, reallocate, release, request}, length, &error);
        if (!text)
            refuse(request, MHD_HTTP_INTERNAL_SERVER_ERROR, NULL, "cannot write the reply: %s", error.msg);
    }
    yyjson_mut_doc_free(request->reply);
    request->reply = NULL;
    return text;
}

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

/* A message may quote bytes of the request, or have been cut inside a character. */
static yyjson_mut_val *string_or_null(yyjson_mut_doc *json, const char *string) {
    return string && *string ? yyjson_mut_strn(json, string, utf8_prefix_length(text_of(string)))
                             : yyjson_mut_null(json);
}

nb_text write_refusal(const refusal *refused, char memory[REFUSAL_JSON_BYTES]) {
    yyjson_alc pool;
    yyjson_alc_pool_init(&pool, memory, REFUSAL_JSON_BYTES);
    yyjson_mut_doc *json = yyjson_mut_doc_new(&pool);
    yyjson_mut_val *root = yyjson_mut_obj(json);
    yyjson_mut_val *error = yyjson_mut_obj_add_obj(json, root, "error");
    bool is_servers = refused->status >= MHD_HTTP_INTERNAL_SERVER_ERROR;
    yyjson_mut_obj_add_val(json, error, "message", string_or_null(json, refused->message));
    yyjson_mut_obj_add_str(json, error, "type", is_servers ? "server_error" : "invalid_request_error");
    yyjson_mut_obj_add_val(json, error, "param", string_or_null(json, refused->field));
    yyjson_mut_obj_add_val(json, error, "code", string_or_null(json, refused->code));
    nb_text text = {0};
    text.data = yyjson_mut_val_write_opts(root, 0, &pool, &text.length, NULL);
    return text;
}
