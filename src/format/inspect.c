#include "format/gguf.h"
#include "format/identify.h"
#include "format/json.h"
#include "format/litert.h"
#include "format/safetensors.h"
#include "names/checkpoint.h"

#include <math.h>
#include <stdlib.h>
#include <utf8proc.h>

enum { LONGEST_WHOLE_ARRAY = 16, SAMPLE_ITEMS = 8 };

/* yyjson's calls do nothing with a NULL from a failed allocation, so failure is noted here, and checked once.
 */
typedef struct description {
    yyjson_mut_doc *json;
    bool out_of_memory;
} description;

static void *reallocate(void *context, void *memory, size_t old_bytes, size_t bytes) {
    (void)old_bytes;
    void *moved = realloc(memory, bytes);
    ((description *)context)->out_of_memory |= !moved;
    return moved;
}

static void *allocate(void *context, size_t bytes) {
    return reallocate(context, NULL, 0, bytes);
}

static void release(void *context, void *memory) {
    (void)context;
    free(memory);
}

static yyjson_mut_val *describe_text(description *out, nb_text text) {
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
    out->out_of_memory |= status != NB_OK;
    yyjson_mut_val *result = yyjson_mut_strncpy(out->json, valid.data, valid.length);
    nb_buffer_free(&valid);
    return result;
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

static yyjson_mut_val *describe_item(description *out, const nb_value *value, uint64_t index) {
    yyjson_mut_doc *json = out->json;
    if (value->type == NB_VALUE_STRING)
        return describe_text(out, ((const nb_text *)value->items)[index]);
    if (value->type == NB_VALUE_U64 || value->type == NB_VALUE_I64) {
        uint64_t bits;
        memcpy(&bits, (const char *)value->items + index * sizeof bits, sizeof bits);
        return value->type == NB_VALUE_U64 ? yyjson_mut_uint(json, bits)
                                           : yyjson_mut_sint(json, (int64_t)bits);
    }
    double number = nb_value_number(value, index);
    if (isnan(number))
        return yyjson_mut_str(json, "NaN");
    if (isinf(number))
        return yyjson_mut_str(json, number > 0 ? "Infinity" : "-Infinity");
    switch (value->type) {
    case NB_VALUE_BOOL: return yyjson_mut_bool(json, number != 0);
    case NB_VALUE_F32: return yyjson_mut_real(json, shortest_decimal((float)number));
    case NB_VALUE_F64: return yyjson_mut_real(json, number);
    default: return yyjson_mut_sint(json, (int64_t)number);
    }
}

static yyjson_mut_val *describe_value(description *out, const nb_value *value) {
    if (!value->is_array)
        return describe_item(out, value, 0);
    bool whole = value->count <= LONGEST_WHOLE_ARRAY;
    yyjson_mut_val *items = yyjson_mut_arr(out->json);
    for (uint64_t i = 0; i < (whole ? value->count : SAMPLE_ITEMS); i++)
        yyjson_mut_arr_append(items, describe_item(out, value, i));
    if (whole)
        return items;
    yyjson_mut_val *sample = yyjson_mut_obj(out->json);
    yyjson_mut_obj_add_uint(out->json, sample, "count", value->count);
    yyjson_mut_obj_add_val(out->json, sample, "first", items);
    return sample;
}

static yyjson_mut_val *describe_metadata(description *out, const nb_metadata *metadata) {
    yyjson_mut_val *object = yyjson_mut_obj(out->json);
    for (size_t i = 0; i < nb_metadata_count(metadata); i++) {
        const nb_value *value = nb_metadata_at(metadata, i);
        yyjson_mut_obj_add(object, describe_text(out, nb_text_of(value->key)), describe_value(out, value));
    }
    return object;
}

static yyjson_mut_val *describe_totals(description *out, const char *format, uint64_t parameters,
                                       uint64_t bytes) {
    yyjson_mut_val *root = yyjson_mut_obj(out->json);
    yyjson_mut_doc_set_root(out->json, root);
    yyjson_mut_obj_add_str(out->json, root, "format", format);
    yyjson_mut_obj_add_uint(out->json, root, "parameters", parameters);
    yyjson_mut_obj_add_uint(out->json, root, "bytes", bytes);
    return root;
}

/* Quantized checkpoints and compact INT4 tables keep their codes in one tensor, and their scales in others.
 */
static bool is_part(const nb_tensor *tensor, const char *type, const char *ending) {
    size_t length = strlen(tensor->name);
    return strcmp(tensor->type_name, type) == 0 && length >= strlen(ending) &&
           strcmp(tensor->name + length - strlen(ending), ending) == 0;
}

static bool holds_nibbles(const nb_tensor *tensor) {
    return is_part(tensor, "U8", "_proj_blocks") || is_part(tensor, "I8", "per_layer_token_embd.weight");
}

/* As AWQ, GPTQ, compressed-tensors and MLX pack their codes. */
static bool holds_words(const nb_tensor *tensor) {
    return is_part(tensor, "I32", ".qweight") || is_part(tensor, "I32", ".weight_packed") ||
           is_part(tensor, "U32", ".weight");
}

static bool holds_scales(const nb_tensor *tensor) {
    static const char *const endings[] = {"_proj_scales",  ".scales",       ".biases",
                                          ".qzeros",       "g_idx",         "_scale_inv",
                                          ".weight_scale", ".weight_shape", "_zero_point"};
    for (size_t i = 0; i < NB_COUNT(endings); i++)
        if (is_part(tensor, tensor->type_name, endings[i]))
            return true;
    return false;
}

/* The usual width of a checkpoint's codes. Single modules may have another. */
static uint64_t code_bits(yyjson_val *config) {
    yyjson_val *settings = nb_json_get(config, "quantization_config");
    yyjson_obj_iter schemes = yyjson_obj_iter_with(nb_json_get(settings, "config_groups"));
    yyjson_val *weights = nb_json_get(yyjson_obj_iter_get_val(yyjson_obj_iter_next(&schemes)), "weights");
    uint64_t bits =
        yyjson_get_uint(weights ? nb_json_get(weights, "num_bits") : nb_json_get(settings, "bits"));
    return bits ? bits : 4;
}

static uint64_t count_weights(const nb_tensor *tensor, uint64_t bits) {
    uint64_t values = tensor->shape[0] * nb_tensor_row_count(tensor);
    if (holds_scales(tensor))
        return 0;
    return holds_words(tensor) ? values * 32 / bits : holds_nibbles(tensor) ? values * 2 : values;
}

static yyjson_mut_val *describe_tensor(description *out, const nb_tensor *tensor) {
    yyjson_mut_doc *json = out->json;
    yyjson_mut_val *object = yyjson_mut_obj(json);
    yyjson_mut_obj_add_val(json, object, "name", describe_text(out, nb_text_of(tensor->name)));
    yyjson_mut_obj_add_strcpy(json, object, "type", tensor->type_name);
    yyjson_mut_val *shape = yyjson_mut_obj_add_arr(json, object, "shape");
    for (uint32_t i = tensor->rank; i-- > 0;)
        yyjson_mut_arr_add_uint(json, shape, tensor->shape[i]);
    yyjson_mut_obj_add_uint(json, object, "bytes", tensor->bytes);
    yyjson_mut_obj_add_bool(json, object, "supported",
                            tensor->supported || holds_nibbles(tensor) || holds_words(tensor) ||
                                holds_scales(tensor) || is_part(tensor, "F8_E4M3", ""));
    return object;
}

static void describe_store(description *out, const nb_store *store, const char *format, yyjson_val *config) {
    yyjson_mut_val *tensors = yyjson_mut_arr(out->json);
    uint64_t bits = code_bits(config);
    uint64_t parameters = 0;
    uint64_t bytes = 0;
    for (size_t i = 0; i < nb_store_count(store); i++) {
        const nb_tensor *tensor = nb_store_at(store, i);
        yyjson_mut_arr_append(tensors, describe_tensor(out, tensor));
        parameters += count_weights(tensor, bits);
        bytes += tensor->bytes;
    }
    yyjson_mut_val *root = describe_totals(out, format, parameters, bytes);
    yyjson_mut_obj_add_val(out->json, root, "metadata",
                           config ? yyjson_val_mut_copy(out->json, config)
                                  : describe_metadata(out, &store->metadata));
    yyjson_mut_obj_add_val(out->json, root, "tensors", tensors);
}

static yyjson_mut_val *describe_quantization(yyjson_mut_doc *json, const nb_litert_tensor *tensor) {
    static const char *const scalings[] = {[NB_SCALING_TENSOR] = "tensor",
                                           [NB_SCALING_ROW] = "row",
                                           [NB_SCALING_COLUMN] = "column",
                                           [NB_SCALING_BLOCK] = "block",
                                           [NB_SCALING_OTHER] = "other"};
    if (tensor->scaling == NB_SCALING_NONE)
        return yyjson_mut_null(json);
    yyjson_mut_val *object = yyjson_mut_obj(json);
    yyjson_mut_obj_add_str(json, object, "per", scalings[tensor->scaling]);
    yyjson_mut_obj_add_uint(json, object, "block", tensor->block);
    yyjson_mut_obj_add_str(json, object, "scale_type", nb_litert_type_name(tensor->scales.type));
    yyjson_mut_obj_add_uint(json, object, "scales", tensor->scales.count);
    yyjson_mut_obj_add_bool(json, object, "offset_binary", tensor->table.offset_binary);
    return object;
}

static yyjson_mut_val *describe_litert_tensor(description *out, const nb_litert_tensor *tensor) {
    yyjson_mut_doc *json = out->json;
    yyjson_mut_val *object = yyjson_mut_obj(json);
    const char *name = tensor->table_name ? tensor->table_name : tensor->name;
    yyjson_mut_obj_add_val(json, object, "name", describe_text(out, nb_text_of(name)));
    yyjson_mut_obj_add_str(json, object, "type", nb_litert_type_name(tensor->values.type));
    yyjson_mut_val *shape = yyjson_mut_obj_add_arr(json, object, "shape");
    for (uint32_t i = 0; i < tensor->values.rank; i++)
        yyjson_mut_arr_add_uint(json, shape, tensor->values.shape[i]);
    yyjson_mut_obj_add_uint(json, object, "bytes", tensor->values.data.bytes);
    yyjson_mut_obj_add_bool(json, object, "supported", tensor->table_name && !tensor->refusal);
    yyjson_mut_obj_add_uint(json, object, "section", tensor->section);
    yyjson_mut_obj_add_uint(json, object, "subgraph", tensor->subgraph);
    yyjson_mut_obj_add_val(json, object, "quantization", describe_quantization(json, tensor));
    if (tensor->refusal)
        yyjson_mut_obj_add_strcpy(json, object, "refusal", tensor->refusal);
    return object;
}

static yyjson_mut_val *describe_sections(yyjson_mut_doc *json, const nb_litert *file) {
    yyjson_mut_val *sections = yyjson_mut_arr(json);
    for (size_t i = 0; i < file->sections.length / sizeof(nb_litert_section); i++) {
        const nb_litert_section *section = (const nb_litert_section *)file->sections.data + i;
        yyjson_mut_val *object = yyjson_mut_arr_add_obj(json, sections);
        yyjson_mut_obj_add_strcpy(json, object, "type", section->type);
        yyjson_mut_obj_add_uint(json, object, "offset", section->offset);
        yyjson_mut_obj_add_uint(json, object, "bytes", section->bytes);
    }
    return sections;
}

static void describe_litert(description *out, const nb_litert *file) {
    yyjson_mut_val *tensors = yyjson_mut_arr(out->json);
    uint64_t parameters = 0, bytes = 0;
    for (size_t i = 0; i < nb_litert_tensor_count(file); i++) {
        const nb_litert_tensor *tensor = (const nb_litert_tensor *)file->tensors.data + i;
        yyjson_mut_arr_append(tensors, describe_litert_tensor(out, tensor));
        if (tensor->repeated || tensor->external)
            continue;
        parameters = nb_size_add(parameters, tensor->values.count);
        bytes += tensor->values.data.bytes;
    }
    yyjson_mut_val *root = describe_totals(out, file->is_bundle ? "litertlm" : "tflite", parameters, bytes);
    yyjson_mut_obj_add_val(out->json, root, "metadata", describe_metadata(out, &file->metadata));
    yyjson_mut_obj_add_val(out->json, root, "sections", describe_sections(out->json, file));
    yyjson_mut_obj_add_val(out->json, root, "tensors", tensors);
}

static nb_status describe_folder(description *out, const char *path, nb_store *store) {
    yyjson_doc *config;
    NB_TRY(nb_json_read(path, NB_CONFIG_FILE, false, &config));
    nb_status status = nb_safetensors_read_folder(path, store);
    if (status == NB_OK)
        describe_store(out, store, "checkpoint", yyjson_doc_get_root(config));
    yyjson_doc_free(config);
    return status;
}

static nb_status describe_file(description *out, const char *path, nb_store *store) {
    nb_mapping file;
    NB_TRY(nb_mapping_open(path, &file));
    nb_file_kind kind = nb_identify(file);
    nb_mapping_close(&file);
    if (kind == NB_FILE_TFLITE || kind == NB_FILE_LITERTLM) {
        nb_litert *litert;
        NB_TRY(nb_litert_open(path, &litert));
        describe_litert(out, litert);
        nb_litert_close(litert);
        return NB_OK;
    }
    bool is_safetensors = kind == NB_FILE_SAFETENSORS;
    NB_TRY(is_safetensors ? nb_safetensors_read(path, store) : nb_gguf_read(path, store));
    describe_store(out, store, is_safetensors ? "safetensors" : "gguf", NULL);
    return NB_OK;
}

nb_status nb_inspect(const char *path, char **json) {
    NB_REQUIRE(path && json, "path or json is NULL");
    *json = NULL;
    description out = {0};
    out.json = yyjson_mut_doc_new(&(yyjson_alc){allocate, reallocate, release, &out});
    if (!out.json)
        return NB_FAIL_MEMORY();
    nb_store store = {0};
    nb_status status = (nb_is_folder(path) ? describe_folder : describe_file)(&out, path, &store);
    if (status == NB_OK && !out.out_of_memory)
        *json = yyjson_mut_write(out.json, YYJSON_WRITE_INF_AND_NAN_AS_NULL, NULL);
    yyjson_mut_doc_free(out.json);
    nb_store_close(&store);
    return status == NB_OK && !*json ? NB_FAIL_MEMORY() : status;
}
