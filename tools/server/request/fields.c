#include "fields.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>

section body_of(const exchange *request) {
    return (section){.object = request->body};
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

/* ---- Objects ---- */

int find_among(yyjson_val *value, const char *const *words) {
    for (int i = 0; words[i]; i++)
        if (yyjson_equals_strn(value, words[i], strlen(words[i])))
            return i;
    return -1;
}

void refuse_unknown_fields(exchange *request, const section *in, const char *const *known) {
    yyjson_obj_iter keys = yyjson_obj_iter_with(in->object);
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&keys));)
        if (find_among(key, known) < 0 && !yyjson_is_null(yyjson_obj_iter_get_val(key)))
            refuse_field(request, in, yyjson_get_str(key), "is not supported");
}

/* `place` is the name with any index. */
static section enter(exchange *request, const section *in, const char *name, const char *place,
                     yyjson_val *object) {
    section inner = {.object = yyjson_is_obj(object) ? object : NULL, .field = in->field ? in->field : name};
    snprintf(inner.prefix, sizeof inner.prefix, "%.60s%.34s.", in->prefix, place);
    if (object && !inner.object)
        refuse(request, MHD_HTTP_BAD_REQUEST, inner.field, "%s%s must be an object", in->prefix, place);
    return inner;
}

section read_section_in(exchange *request, const section *in, const char *name, const char *const *known) {
    section inner = enter(request, in, name, name, field_in(request, in, name));
    if (known)
        refuse_unknown_fields(request, &inner, known);
    return inner;
}

section read_item_in(exchange *request, const section *in, const char *name, size_t index, yyjson_val *item) {
    char place[MAX_FIELD_NAME_BYTES];
    snprintf(place, sizeof place, "%s[%zu]", name, index);
    return enter(request, in, name, place, item);
}

/* ---- An object's fields ---- */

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

int64_t read_whole_in(exchange *request, const section *in, const char *name, int64_t otherwise, int64_t min,
                      int64_t max) {
    yyjson_val *value = field_in(request, in, name);
    bool fits = yyjson_is_sint(value) || (yyjson_is_uint(value) && yyjson_get_uint(value) <= INT64_MAX);
    int64_t number = yyjson_get_sint(value);
    double real = yyjson_get_real(value);
    if (yyjson_is_real(value) && fabs(real) <= 0x1p53 &&
        real == floor(real)) { /* 40.0, as a slider gives it */
        fits = true;
        number = (int64_t)real;
    }
    if (fits && number >= min && number <= max)
        return number;
    if (value)
        refuse_field(request, in, name, "must be a whole number from %" PRId64 " to %" PRId64, min, max);
    return otherwise;
}

nb_text read_optional_text_in(exchange *request, const section *in, const char *name) {
    return field_in(request, in, name) ? read_text_in(request, in, name) : text_of("");
}

const char *read_name_in(exchange *request, const section *in, const char *name) {
    nb_text text = read_text_in(request, in, name);
    if (!text.length || strlen(text.data) != text.length)
        refuse_field(request, in, name, "may not be empty, or hold a NUL");
    return text.data;
}

int read_word_in(exchange *request, const section *in, const char *name, const char *const *words) {
    yyjson_val *value = field_in(request, in, name);
    int found = find_among(value, words);
    if (found >= 0 || !value)
        return found;
    char list[MESSAGE_BYTES / 2] = "";
    for (size_t i = 0, length = 0; words[i]; i++, length = strlen(list))
        snprintf(list + length, sizeof list - length, "%s%s",
                 !i             ? ""
                 : words[i + 1] ? ", "
                                : " or ",
                 words[i]);
    if (yyjson_is_str(value))
        refuse_field(request, in, name, "must be %s, not '%.40s'", list, yyjson_get_str(value));
    else
        refuse_field(request, in, name, "must be %s", list);
    return -1;
}

yyjson_val *read_list_in(exchange *request, const section *in, const char *name, size_t max) {
    yyjson_val *list = field_in(request, in, name);
    if (!list || (yyjson_is_arr(list) && yyjson_arr_size(list) <= max))
        return list;
    refuse_field(request, in, name, "must be a list of up to %zu items", max);
    return NULL;
}

item_walk walk_items(exchange *request, const section *in, const char *name, size_t max) {
    return (item_walk){request, in, name, .rest = yyjson_arr_iter_with(read_list_in(request, in, name, max))};
}

bool next_item(item_walk *walk) {
    walk->index = walk->rest.idx;
    yyjson_val *item = yyjson_arr_iter_next(&walk->rest);
    if (item)
        walk->item = read_item_in(walk->request, walk->in, walk->name, walk->index, item);
    return item && !is_refused(walk->request);
}

nb_text json_text(exchange *request, yyjson_val *value) {
    yyjson_alc allocator = json_allocator(request);
    nb_text roomy = {0}; /* yyjson takes six bytes for each of a string's */
    roomy.data = yyjson_val_write_opts(value, 0, &allocator, &roomy.length, NULL);
    nb_text text = keep_text(request, roomy);
    deallocate(request, (void *)roomy.data);
    return text;
}

nb_text read_json_in(exchange *request, const section *in, const char *name) {
    yyjson_val *object = read_section_in(request, in, name, NULL).object;
    return object ? json_text(request, object) : (nb_text){0};
}

/* ---- The body's fields ---- */

section read_section(exchange *request, const char *name, const char *const *known) {
    section body = body_of(request);
    return read_section_in(request, &body, name, known);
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
    section body = body_of(request);
    return read_whole_in(request, &body, name, otherwise, min, max);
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

/* ---- Token ids ---- */

const char foreign_ids_advice[] = "; these are another tokenizer's, so send text. In LangChain's "
                                  "OpenAIEmbeddings, set check_embedding_ctx_length=False";

int32_t *read_ids(exchange *request, const char *name, yyjson_val *list, size_t *count) {
    uint32_t vocabulary = nb_model_get_info(request->engine->model)->vocabulary;
    const char *advice = request->route == EMBED ? foreign_ids_advice : "";
    *count = yyjson_arr_size(list);
    int32_t *ids = allocate(request, *count, sizeof *ids);
    yyjson_arr_iter each = yyjson_arr_iter_with(list);
    for (size_t i = 0; i < *count && !is_refused(request); i++) {
        yyjson_val *id = yyjson_arr_iter_next(&each);
        if (!yyjson_is_int(id) || yyjson_get_uint(id) >= vocabulary)
            refuse(request, MHD_HTTP_BAD_REQUEST, name, "a token in %s must be a whole number from 0 to %u%s",
                   name, vocabulary - 1, yyjson_is_uint(id) ? advice : "");
        ids[i] = yyjson_get_int(id);
    }
    return ids;
}

nb_text text_of_ids(exchange *request, const int32_t *ids, size_t count, bool with_controls) {
    char *made = NULL;
    size_t length = 0;
    if (is_refused(request))
        return text_of("");
    passed(request, (with_controls ? nb_detokenize_special : nb_detokenize)(request->engine->tokenizer, ids,
                                                                            count, &made, &length));
    nb_text text = keep_text(request, (nb_text){made, length});
    nb_free(made);
    return text;
}
