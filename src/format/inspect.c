#include "format/gguf.h"
#include "format/identify.h"
#include "format/jansson_file.h"
#include "format/litert.h"
#include "format/safetensors.h"

#include <math.h>
#include <stdlib.h>
#include <utf8proc.h>

enum { LONGEST_WHOLE_ARRAY = 16, SAMPLE_ITEMS = 8 };

/* These return NULL when memory runs out. Jansson passes that on, through the calls that take the value. */

static json_t *describe_text(nb_text text) {
    nb_buffer valid = {0};
    nb_status status = nb_buffer_reserve(&valid, text.length);
    for (size_t at = 0; status == NB_OK && at < text.length;) {
        utf8proc_int32_t character;
        utf8proc_ssize_t bytes = utf8proc_iterate((const uint8_t *)text.data + at,
                                                  (utf8proc_ssize_t)(text.length - at), &character);
        status = bytes > 0 ? nb_buffer_append(&valid, text.data + at, (size_t)bytes)
                           : nb_buffer_append(&valid, "\xef\xbf\xbd", 3);
        at += bytes > 0 ? (size_t)bytes : 1;
    }
    json_t *result = status == NB_OK ? json_stringn(valid.data, valid.length) : NULL;
    nb_buffer_free(&valid);
    return result;
}

static json_t *describe_count(uint64_t count) {
    return count <= INT64_MAX ? json_integer((json_int_t)count) : json_real((double)count);
}

/* 1e-5 rather than 9.99999974738e-6. The text is written and read in one locale, whichever it is. */
static double shortest_decimal(float value) {
    char text[32];
    for (int digits = 6; digits <= 9; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, value);
        if (strtof(text, NULL) == value)
            break;
    }
    return strtod(text, NULL);
}

static json_t *describe_item(const nb_value *value, uint64_t index) {
    if (value->type == NB_VALUE_STRING)
        return describe_text(((const nb_text *)value->items)[index]);
    if (value->type == NB_VALUE_U64 || value->type == NB_VALUE_I64) {
        uint64_t bits;
        memcpy(&bits, (const char *)value->items + index * sizeof bits, sizeof bits);
        return value->type == NB_VALUE_U64 ? describe_count(bits) : json_integer((json_int_t)bits);
    }
    double number = nb_value_number(value, index);
    if (!isfinite(number))
        return json_string(isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity");
    switch (value->type) {
    case NB_VALUE_BOOL: return json_boolean(number != 0);
    case NB_VALUE_F32: return json_real(shortest_decimal((float)number));
    case NB_VALUE_F64: return json_real(number);
    default: return json_integer((json_int_t)number);
    }
}

static json_t *append(json_t *array, json_t *item) {
    if (json_array_append_new(array, item) == 0)
        return array;
    json_decref(array);
    return NULL;
}

static json_t *describe_value(const nb_value *value) {
    if (!value->is_array)
        return describe_item(value, 0);
    bool whole = value->count <= LONGEST_WHOLE_ARRAY;
    json_t *items = json_array();
    for (uint64_t i = 0; i < (whole ? value->count : SAMPLE_ITEMS); i++)
        items = append(items, describe_item(value, i));
    return whole ? items : json_pack("{s:o, s:o}", "count", describe_count(value->count), "first", items);
}

static json_t *describe_metadata(const nb_metadata *metadata) {
    json_t *object = json_object();
    for (size_t i = 0; object && i < nb_metadata_count(metadata); i++) {
        const nb_value *value = nb_metadata_at(metadata, i);
        json_t *key = describe_text(nb_text_of(value->key));
        if (json_object_set_new(object, json_string_value(key), describe_value(value)) != 0) {
            json_decref(object);
            object = NULL;
        }
        json_decref(key);
    }
    return object;
}

/* MXFP4 checkpoints and compact INT4 tables keep nibbles in a tensor of bytes, and their scales in another.
 */
static bool is_part(const nb_tensor *tensor, const char *type, const char *ending) {
    size_t length = strlen(tensor->name);
    return strcmp(tensor->type_name, type) == 0 && length >= strlen(ending) &&
           strcmp(tensor->name + length - strlen(ending), ending) == 0;
}

static bool holds_nibbles(const nb_tensor *tensor) {
    return is_part(tensor, "U8", "_proj_blocks") || is_part(tensor, "I8", "per_layer_token_embd.weight");
}

static bool holds_scales(const nb_tensor *tensor) {
    return is_part(tensor, "U8", "_proj_scales") || is_part(tensor, "F16", "per_layer_token_embd.scales");
}

static json_t *describe_tensor(const nb_tensor *tensor) {
    json_t *shape = json_array();
    for (uint32_t i = tensor->rank; i-- > 0;)
        shape = append(shape, describe_count(tensor->shape[i]));
    return json_pack("{s:o, s:s, s:o, s:o, s:b}", "name", describe_text(nb_text_of(tensor->name)), "type",
                     tensor->type_name, "shape", shape, "bytes", describe_count(tensor->bytes), "supported",
                     tensor->supported || holds_nibbles(tensor) || holds_scales(tensor));
}

static json_t *describe_store(const nb_store *store, const char *format, json_t *config) {
    json_t *tensors = json_array();
    uint64_t parameters = 0;
    uint64_t bytes = 0;
    for (size_t i = 0; i < nb_store_count(store); i++) {
        const nb_tensor *tensor = nb_store_at(store, i);
        tensors = append(tensors, describe_tensor(tensor));
        if (!holds_scales(tensor))
            parameters += tensor->shape[0] * nb_tensor_row_count(tensor) * (holds_nibbles(tensor) ? 2 : 1);
        bytes += tensor->bytes;
    }
    return json_pack("{s:s, s:o, s:o, s:o, s:o}", "format", format, "parameters", describe_count(parameters),
                     "bytes", describe_count(bytes), "metadata",
                     config ? json_incref(config) : describe_metadata(&store->metadata), "tensors", tensors);
}

static json_t *describe_quantization(const nb_litert_tensor *tensor) {
    static const char *const scalings[] = {[NB_SCALING_TENSOR] = "tensor",
                                           [NB_SCALING_ROW] = "row",
                                           [NB_SCALING_COLUMN] = "column",
                                           [NB_SCALING_BLOCK] = "block",
                                           [NB_SCALING_OTHER] = "other"};
    if (tensor->scaling == NB_SCALING_NONE)
        return json_null();
    return json_pack("{s:s, s:o, s:s, s:o, s:b}", "per", scalings[tensor->scaling], "block",
                     describe_count(tensor->block), "scale_type", nb_litert_type_name(tensor->scales.type),
                     "scales", describe_count(tensor->scales.count), "offset_binary",
                     tensor->table.offset_binary);
}

static json_t *describe_litert_tensor(const nb_litert_tensor *tensor) {
    json_t *refusal = json_string(tensor->refusal); /* "s*" would take a failed allocation for absence */
    if (tensor->refusal && !refusal)
        return NULL;
    json_t *shape = json_array();
    for (uint32_t i = 0; i < tensor->values.rank; i++)
        shape = append(shape, describe_count(tensor->values.shape[i]));
    const char *name = tensor->table_name ? tensor->table_name : tensor->name;
    return json_pack("{s:o, s:s, s:o, s:o, s:b, s:o, s:o, s:o, s:o*}", "name",
                     describe_text(nb_text_of(name)), "type", nb_litert_type_name(tensor->values.type),
                     "shape", shape, "bytes", describe_count(tensor->values.data.bytes), "supported",
                     tensor->table_name && !tensor->refusal, "section", describe_count(tensor->section),
                     "subgraph", describe_count(tensor->subgraph), "quantization",
                     describe_quantization(tensor), "refusal", refusal);
}

static json_t *describe_litert(const nb_litert *file) {
    json_t *sections = json_array(), *tensors = json_array();
    for (size_t i = 0; i < file->sections.length / sizeof(nb_litert_section); i++) {
        const nb_litert_section *section = (const nb_litert_section *)file->sections.data + i;
        sections = append(sections, json_pack("{s:s, s:o, s:o}", "type", section->type, "offset",
                                              describe_count(section->offset), "bytes",
                                              describe_count(section->bytes)));
    }
    uint64_t parameters = 0, bytes = 0;
    for (size_t i = 0; i < nb_litert_tensor_count(file); i++) {
        const nb_litert_tensor *tensor = (const nb_litert_tensor *)file->tensors.data + i;
        tensors = append(tensors, describe_litert_tensor(tensor));
        if (tensor->repeated || tensor->external)
            continue;
        parameters = nb_size_add(parameters, tensor->values.count);
        bytes += tensor->values.data.bytes;
    }
    return json_pack("{s:s, s:o, s:o, s:o, s:o, s:o}", "format", file->is_bundle ? "litertlm" : "tflite",
                     "parameters", describe_count(parameters), "bytes", describe_count(bytes), "metadata",
                     describe_metadata(&file->metadata), "sections", sections, "tensors", tensors);
}

static nb_status describe_folder(const char *path, nb_store *store, json_t **description) {
    json_t *config = NULL;
    NB_TRY(nb_jansson_read(path, "config.json", false, &config));
    nb_status status = nb_safetensors_read_folder(path, store);
    if (status == NB_OK)
        *description = describe_store(store, "checkpoint", config);
    json_decref(config);
    return status;
}

static nb_status describe_file(const char *path, nb_store *store, json_t **description) {
    nb_mapping file;
    NB_TRY(nb_mapping_open(path, &file));
    nb_file_kind kind = nb_identify(file);
    nb_mapping_close(&file);
    if (kind == NB_FILE_TFLITE || kind == NB_FILE_LITERTLM) {
        nb_litert *litert;
        NB_TRY(nb_litert_open(path, &litert));
        *description = describe_litert(litert);
        nb_litert_close(litert);
        return NB_OK;
    }
    bool is_safetensors = kind == NB_FILE_SAFETENSORS;
    NB_TRY(is_safetensors ? nb_safetensors_read(path, store) : nb_gguf_read(path, store));
    *description = describe_store(store, is_safetensors ? "safetensors" : "gguf", NULL);
    return NB_OK;
}

typedef struct dump {
    nb_buffer text;
    bool failed;
} dump;

/* Jansson goes on after a failure inside a key, so that must stick. */
static int collect(const char *text, size_t length, void *user) {
    dump *to = user;
    to->failed = to->failed || nb_buffer_append(&to->text, text, length) != NB_OK;
    return -to->failed;
}

nb_status nb_inspect(const char *path, char **json) {
    NB_REQUIRE(path && json, "path or json is NULL");
    *json = NULL;
    nb_store store = {0};
    json_t *description = NULL;
    nb_status status = (nb_is_folder(path) ? describe_folder : describe_file)(path, &store, &description);
    dump whole = {0};
    if (status == NB_OK && json_dump_callback(description, collect, &whole, JSON_REAL_PRECISION(15)) != 0)
        status = NB_FAIL_MEMORY();
    if (status == NB_OK)
        *json = whole.text.data;
    else
        nb_buffer_free(&whole.text);
    json_decref(description);
    nb_store_close(&store);
    return status;
}
