#include "format/metadata.h"

#include "base/error.h"
#include "base/numbers.h"

bool nb_text_is(nb_text text, const char *string) {
    return text.length == strlen(string) && (!text.length || memcmp(text.data, string, text.length) == 0);
}

bool nb_text_is_word_of(nb_text text, const char *words) {
    for (const char *word = words + 1; *word; word += strcspn(word, " ") + 1)
        if (strcspn(word, " ") == text.length && memcmp(word, text.data, text.length) == 0)
            return true;
    return false;
}

size_t nb_value_item_bytes(nb_value_type type) {
    static const uint8_t bytes[] = {1, 1, 2, 2, 4, 4, 4, 1, sizeof(nb_text), 0, 8, 8, 8};
    return (size_t)type < NB_COUNT(bytes) ? bytes[type] : 0;
}

double nb_value_number(const nb_value *value, uint64_t index) {
    union {
        int8_t i8;
        int16_t i16;
        int32_t i32;
        int64_t i64;
        uint64_t u64;
        float f32;
        double f64;
    } item = {.u64 = 0};
    size_t bytes = nb_value_item_bytes(value->type);
    memcpy(&item, (const char *)value->items + index * bytes, NB_MIN(bytes, sizeof item));
    switch (value->type) {
    case NB_VALUE_I8: return item.i8;
    case NB_VALUE_I16: return item.i16;
    case NB_VALUE_I32: return item.i32;
    case NB_VALUE_I64: return (double)item.i64;
    case NB_VALUE_F32: return item.f32;
    case NB_VALUE_F64: return item.f64;
    default: return (double)item.u64;
    }
}

size_t nb_metadata_count(const nb_metadata *metadata) {
    return metadata->values.length / sizeof(nb_value);
}

const nb_value *nb_metadata_at(const nb_metadata *metadata, size_t index) {
    return (const nb_value *)metadata->values.data + index;
}

const nb_value *nb_metadata_find(const nb_metadata *metadata, const char *key) {
    for (size_t i = nb_metadata_count(metadata); i-- > 0;)
        if (strcmp(nb_metadata_at(metadata, i)->key, key) == 0)
            return nb_metadata_at(metadata, i);
    return NULL;
}

static nb_status get_number(const nb_metadata *metadata, const char *key, double *result) {
    const nb_value *value = nb_metadata_find(metadata, key);
    if (value && (value->is_array || value->type == NB_VALUE_STRING))
        return NB_FAIL(NB_ERROR_FORMAT, "%s is not a single number", key);
    if (value)
        *result = nb_value_number(value, 0);
    return NB_OK;
}

nb_status nb_metadata_get_u32(const nb_metadata *metadata, const char *key, uint32_t *result) {
    double number = *result;
    NB_TRY(get_number(metadata, key, &number));
    if (!nb_is_u32(number))
        return NB_FAIL(NB_ERROR_FORMAT, "%s is not a whole number from 0 to %u", key, UINT32_MAX);
    *result = (uint32_t)number;
    return NB_OK;
}

nb_status nb_metadata_get_f32(const nb_metadata *metadata, const char *key, float *result) {
    double number = *result;
    NB_TRY(get_number(metadata, key, &number));
    if (!__builtin_isfinite((float)number))
        return NB_FAIL(NB_ERROR_FORMAT, "%s is not finite", key);
    *result = (float)number;
    return NB_OK;
}

nb_status nb_metadata_get_bool(const nb_metadata *metadata, const char *key, bool *result) {
    double number = *result;
    NB_TRY(get_number(metadata, key, &number));
    *result = number != 0;
    return NB_OK;
}

nb_status nb_metadata_get_text(const nb_metadata *metadata, const char *key, nb_text *result) {
    const nb_value *value = nb_metadata_find(metadata, key);
    if (value && (value->is_array || value->type != NB_VALUE_STRING))
        return NB_FAIL(NB_ERROR_FORMAT, "%s is not a string", key);
    if (value)
        *result = *(const nb_text *)value->items;
    return NB_OK;
}

nb_status nb_metadata_copy_text(const nb_metadata *metadata, const char *key, nb_arena *arena,
                                const char **result) {
    if (!nb_metadata_find(metadata, key))
        return NB_OK;
    nb_text text = {0};
    NB_TRY(nb_metadata_get_text(metadata, key, &text));
    *result = nb_arena_string(arena, text.data, text.length);
    return *result ? NB_OK : NB_ERROR_MEMORY;
}

nb_status nb_metadata_get_array(const nb_metadata *metadata, const char *key, nb_value_type type,
                                const nb_value **result) {
    const nb_value *value = nb_metadata_find(metadata, key);
    if (value && (!value->is_array || value->type != type))
        return NB_FAIL(NB_ERROR_FORMAT, "%s is not an array of the expected type", key);
    if (value)
        *result = value;
    return NB_OK;
}

nb_status nb_metadata_add(nb_metadata *metadata, nb_value value) {
    value.key = nb_arena_string(&metadata->arena, value.key, strlen(value.key));
    return value.key ? nb_buffer_append(&metadata->values, &value, sizeof value) : NB_ERROR_MEMORY;
}

static nb_status add_scalar(nb_metadata *metadata, const char *key, nb_value_type type, const void *item) {
    const char *copy = nb_arena_string(&metadata->arena, item, nb_value_item_bytes(type));
    return copy ? nb_metadata_add(metadata, (nb_value){key, type, false, 1, copy}) : NB_ERROR_MEMORY;
}

nb_status nb_metadata_add_u32(nb_metadata *metadata, const char *key, uint32_t value) {
    return add_scalar(metadata, key, NB_VALUE_U32, &value);
}

nb_status nb_metadata_add_f32(nb_metadata *metadata, const char *key, float value) {
    return add_scalar(metadata, key, NB_VALUE_F32, &value);
}

nb_status nb_metadata_add_bool(nb_metadata *metadata, const char *key, bool value) {
    return add_scalar(metadata, key, NB_VALUE_BOOL, &value);
}

nb_status nb_metadata_add_text(nb_metadata *metadata, const char *key, nb_text value) {
    value.data = nb_arena_string(&metadata->arena, value.data, value.length);
    return value.data ? add_scalar(metadata, key, NB_VALUE_STRING, &value) : NB_ERROR_MEMORY;
}

nb_value *nb_metadata_edit(nb_metadata *metadata, const char *key) {
    return (nb_value *)nb_metadata_find(metadata, key);
}

void nb_metadata_remove(nb_metadata *metadata, const char *key) {
    nb_value *values = (nb_value *)metadata->values.data;
    size_t kept = 0;
    for (size_t i = 0; i < nb_metadata_count(metadata); i++)
        if (strcmp(values[i].key, key) != 0)
            values[kept++] = values[i];
    metadata->values.length = kept * sizeof *values;
}

void nb_metadata_free(nb_metadata *metadata) {
    nb_buffer_free(&metadata->values);
    nb_arena_free(&metadata->arena);
}
