#include "json/read.h"

#include <stdlib.h>
#include <string.h>

/* yyjson keeps all keys and values in one array, and reallocates only that. Refusing to grow it past what the
 * bounds allow stops a vast text early. */
typedef struct budget {
    size_t max_bytes;
    bool exceeded;
} budget;

static void *allocate(void *context, size_t bytes) {
    (void)context;
    return malloc(bytes);
}

static void *grow(void *context, void *array, size_t old_bytes, size_t bytes) {
    budget *allowed = context;
    allowed->exceeded = old_bytes > allowed->max_bytes;
    return allowed->exceeded ? NULL : realloc(array, bytes);
}

static void release(void *context, void *memory) {
    (void)context;
    free(memory);
}

static bool is_within(yyjson_val *value, size_t depth_left, size_t *values_left) {
    if (*values_left == 0)
        return false;
    --*values_left;
    if (!yyjson_is_ctn(value))
        return true;
    if (depth_left == 0)
        return false;
    yyjson_arr_iter items = yyjson_arr_iter_with(value);
    for (yyjson_val *item; (item = yyjson_arr_iter_next(&items));)
        if (!is_within(item, depth_left - 1, values_left))
            return false;
    yyjson_obj_iter keys = yyjson_obj_iter_with(value);
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&keys));)
        if (!is_within(yyjson_obj_iter_get_val(key), depth_left - 1, values_left))
            return false;
    return true;
}

static nb_status explain(nb_text text, yyjson_read_err error, nb_json_fault *fault) {
    if (error.code == YYJSON_READ_ERROR_MEMORY_ALLOCATION)
        return NB_ERROR_MEMORY;
    bool empty = !text.length || error.code == YYJSON_READ_ERROR_EMPTY_CONTENT;
    *fault = (nb_json_fault){.cause = empty ? "it is empty" : error.msg, .line = 1};
    for (size_t i = 0; i < error.pos && i < text.length; i++)
        fault->line += text.data[i] == '\n';
    return NB_ERROR_FORMAT;
}

nb_status nb_json_read_text(nb_text text, yyjson_read_flag flags, nb_json_bounds bounds,
                            yyjson_doc **document, nb_json_fault *fault) {
    if (text.length >= 3 && memcmp(text.data, "\xef\xbb\xbf", 3) == 0)
        text = (nb_text){text.data + 3, text.length - 3};
    size_t keys_and_values = 2 * bounds.max_values;
    budget allowed = {.max_bytes = sizeof(yyjson_doc) + (keys_and_values + 4) * sizeof(yyjson_val)};
    yyjson_alc allocator = {allocate, grow, release, &allowed};
    yyjson_read_err error;
    *document = yyjson_read_opts((char *)text.data, text.length, flags, &allocator, &error);
    if (!*document)
        return allowed.exceeded ? NB_ERROR_LIMIT : explain(text, error, fault);
    if (is_within(yyjson_doc_get_root(*document), bounds.max_depth, &bounds.max_values))
        return NB_OK;
    yyjson_doc_free(*document);
    *document = NULL;
    return NB_ERROR_LIMIT;
}

yyjson_val *nb_json_get(yyjson_val *object, const char *key) {
    yyjson_val *found = NULL;
    size_t length = strlen(key);
    yyjson_obj_iter keys = yyjson_obj_iter_with(object);
    for (yyjson_val *each; (each = yyjson_obj_iter_next(&keys));)
        if (yyjson_equals_strn(each, key, length))
            found = yyjson_obj_iter_get_val(each);
    return found;
}
