#include "fields.h"

#include <inttypes.h>
#include <stdarg.h>

section body_of(const exchange *request) {
    return (section){.object = request->body};
}

section item_section(const char *name, size_t index, yyjson_val *object) {
    section item = {.object = object, .field = name};
    snprintf(item.prefix, sizeof item.prefix, "%s[%zu].", name, index);
    return item;
}

void refuse_field(exchange *request, const section *in, const char *name, const char *format, ...) {
    if (is_refused(request))
        return;
    char fault[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault, sizeof fault, format, arguments);
    va_end(arguments);
    refuse(request, MHD_HTTP_BAD_REQUEST, in->field ? in->field : name, "%s%.100s %s", in->prefix, name,
           fault);
}

static bool is_listed(yyjson_val *key, const char *const *names) {
    while (*names && !yyjson_equals_str(key, *names))
        names++;
    return *names != NULL;
}

section read_section(exchange *request, const char *name, const char *const *known) {
    section inner = {.object = field_of(request, name), .field = name};
    snprintf(inner.prefix, sizeof inner.prefix, "%s.", name);
    if (inner.object && !yyjson_is_obj(inner.object))
        refuse(request, MHD_HTTP_BAD_REQUEST, name, "%s must be an object", name);
    yyjson_obj_iter keys = yyjson_obj_iter_with(inner.object);
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&keys));)
        if (!is_listed(key, known) && !yyjson_is_null(yyjson_obj_iter_get_val(key)))
            refuse_field(request, &inner, yyjson_get_str(key), "is not supported");
    return inner;
}

yyjson_val *field_in(exchange *request, const section *in, const char *name) {
    yyjson_val *found = NULL;
    size_t length = strlen(name);
    yyjson_obj_iter keys = yyjson_obj_iter_with(in->object);
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&keys));) {
        if (!yyjson_equals_strn(key, name, length))
            continue;
        yyjson_val *value = yyjson_obj_iter_get_val(key);
        /* Lists and objects count as different: comparing two objects takes quadratic time. */
        if (found && (yyjson_is_ctn(value) || !yyjson_equals(found, value)))
            refuse_field(request, in, name, "is given twice");
        found = value;
    }
    return yyjson_is_null(found) ? NULL : found;
}

bool read_flag_in(exchange *request, const section *in, const char *name, bool otherwise) {
    yyjson_val *value = field_in(request, in, name);
    if (value && !yyjson_is_bool(value))
        refuse_field(request, in, name, "must be true or false");
    return value ? yyjson_is_true(value) : otherwise;
}

nb_text read_text_in(exchange *request, const section *in, const char *name) {
    yyjson_val *value = field_in(request, in, name);
    if (!yyjson_is_str(value))
        refuse_field(request, in, name, value ? "must be a string" : "is missing");
    return nb_json_string(value);
}

yyjson_val *field_of(exchange *request, const char *name) {
    section body = body_of(request);
    return field_in(request, &body, name);
}

bool read_flag(exchange *request, const char *name, bool otherwise) {
    section body = body_of(request);
    return read_flag_in(request, &body, name, otherwise);
}

nb_text read_text(exchange *request, const char *name) {
    section body = body_of(request);
    return read_text_in(request, &body, name);
}

double read_real(exchange *request, const char *name, double otherwise, double min, double max) {
    yyjson_val *value = field_of(request, name);
    double number = yyjson_get_num(value);
    if (yyjson_is_num(value) && number >= min && number <= max)
        return number;
    if (value)
        refuse(request, MHD_HTTP_BAD_REQUEST, name, "%s must be a number from %g to %g", name, min, max);
    return otherwise;
}

int64_t read_whole(exchange *request, const char *name, int64_t otherwise, int64_t min, int64_t max) {
    yyjson_val *value = field_of(request, name);
    bool fits = yyjson_is_sint(value) || (yyjson_is_uint(value) && yyjson_get_uint(value) <= INT64_MAX);
    int64_t number = yyjson_get_sint(value);
    if (fits && number >= min && number <= max)
        return number;
    if (value)
        refuse(request, MHD_HTTP_BAD_REQUEST, name, "%s must be a whole number from %" PRId64 " to %" PRId64,
               name, min, max);
    return otherwise;
}

nb_text read_text_item(exchange *request, const char *name, size_t index, yyjson_val *item) {
    if (!yyjson_is_str(item))
        refuse(request, MHD_HTTP_BAD_REQUEST, name, "%s[%zu] must be a string", name, index);
    return nb_json_string(item);
}

size_t read_length(exchange *request, yyjson_val *list, const char *name, size_t max) {
    size_t length = yyjson_arr_size(list);
    if (length >= 1 && length <= max)
        return length;
    if (list)
        refuse(request, MHD_HTTP_BAD_REQUEST, name, "%s must be a list of 1 to %zu items", name, max);
    else
        refuse(request, MHD_HTTP_BAD_REQUEST, name, "%s is missing", name);
    return 0;
}
