#include "exchange.h"

#include "../cli/prompt.h"

#include <inttypes.h>
#include <stdarg.h>
#include <string.h>

static bool set_error(exchange *request, unsigned status, const char *field, const char *code,
                      const char *message) {
    if (request->refusal)
        return false;
    request->refusal = status;
    json_decref(request->reply);
    request->reply =
        json_pack("{s:{s:s, s:s, s:s?, s:s?}}", "error", "message",
                  is_utf8(message) ? message : MHD_get_reason_phrase_for(status), "type",
                  status < MHD_HTTP_INTERNAL_SERVER_ERROR ? "invalid_request_error" : "server_error", "param",
                  field, "code", code);
    return false;
}

bool refuse(exchange *request, unsigned status, const char *field, const char *format, ...) {
    char message[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return set_error(request, status, field, status == MHD_HTTP_UNAUTHORIZED ? "invalid_api_key" : NULL,
                     message);
}

bool refuse_for(exchange *request, nb_status status, const char *field, const char *message) {
    bool callers_fault = status == NB_ERROR_ARGUMENT || status == NB_ERROR_LIMIT ||
                         status == NB_ERROR_CONTEXT || status == NB_ERROR_UNSUPPORTED ||
                         status == NB_ERROR_CANCELLED;
    unsigned code = callers_fault               ? MHD_HTTP_BAD_REQUEST
                    : status == NB_ERROR_MEMORY ? MHD_HTTP_SERVICE_UNAVAILABLE
                                                : MHD_HTTP_INTERNAL_SERVER_ERROR;
    return set_error(request, code, field, status == NB_ERROR_CONTEXT ? "context_length_exceeded" : NULL,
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
    if (request->refusal)
        return false;
    const char *obstacle = begin_job(work, request->engine, request->socket, parts, eager);
    return !obstacle || refuse(request, MHD_HTTP_SERVICE_UNAVAILABLE, NULL, "%s; try again", obstacle);
}

json_t *field_of(const json_t *object, const char *name) {
    json_t *value = json_object_get(object, name);
    return json_is_null(value) ? NULL : value;
}

bool read_flag(exchange *request, const json_t *object, const char *name, bool otherwise) {
    const json_t *value = field_of(object, name);
    if (value && !json_is_boolean(value))
        refuse(request, MHD_HTTP_BAD_REQUEST, name, "%s must be true or false", name);
    return value ? json_is_true(value) : otherwise;
}

double read_real(exchange *request, const char *name, double otherwise, double least, double most) {
    const json_t *value = field_of(request->body, name);
    double number = json_number_value(value);
    if (json_is_number(value) && number >= least && number <= most)
        return number;
    if (value)
        refuse(request, MHD_HTTP_BAD_REQUEST, name, "%s must be a number from %g to %g", name, least, most);
    return otherwise;
}

int64_t read_whole(exchange *request, const char *name, int64_t otherwise, int64_t least, int64_t most) {
    const json_t *value = field_of(request->body, name);
    int64_t number = json_integer_value(value);
    if (json_is_integer(value) && number >= least && number <= most)
        return number;
    if (value)
        refuse(request, MHD_HTTP_BAD_REQUEST, name, "%s must be a whole number from %" PRId64 " to %" PRId64,
               name, least, most);
    return otherwise;
}

nb_text read_inner_text(exchange *request, const json_t *value, const char *name, const char *format, ...) {
    if (json_is_string(value))
        return (nb_text){json_string_value(value), json_string_length(value)};
    if (request->refusal)
        return text_of("");
    char place[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(place, sizeof place, format, arguments);
    va_end(arguments);
    refuse(request, MHD_HTTP_BAD_REQUEST, name, "%s %s", place, value ? "must be a string" : "is missing");
    return text_of("");
}

nb_text read_text(exchange *request, const char *name) {
    return read_inner_text(request, field_of(request->body, name), name, "%s", name);
}

nb_text read_text_item(exchange *request, const char *name, size_t index) {
    const json_t *item = json_array_get(field_of(request->body, name), index);
    return item ? read_inner_text(request, item, name, "%s[%zu]", name, index) : read_text(request, name);
}

size_t read_length(exchange *request, const json_t *list, const char *name, size_t most) {
    size_t length = json_array_size(list);
    if (length >= 1 && length <= most)
        return length;
    if (list)
        refuse(request, MHD_HTTP_BAD_REQUEST, name, "%s must be a list of 1 to %zu items", name, most);
    else
        refuse(request, MHD_HTTP_BAD_REQUEST, name, "%s is missing", name);
    return 0;
}

json_t *append(json_t *list, json_t *item) {
    if (json_array_append_new(list, item) == 0)
        return list;
    json_decref(list);
    return NULL;
}

json_t *with_member(json_t *object, const char *key, json_t *value) {
    if (json_object_set_new(object, key, value) == 0)
        return object;
    json_decref(object);
    return NULL;
}

bool write_json(FILE *to, json_t *value) {
    bool written = value && json_dumpf(value, to, JSON_COMPACT | JSON_REAL_PRECISION(9)) == 0;
    json_decref(value);
    return written;
}
