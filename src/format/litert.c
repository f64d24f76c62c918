#include "format/litert.h"

#include "base/numbers.h"
#include "format/flatbuffer.h"
#include "format/identify.h"

#include <inttypes.h>
#include <stdio.h>

/* Slots and numbers of LiteRT's schema, version 3. */
enum { MODEL_VERSION, MODEL_OPERATOR_CODES, MODEL_SUBGRAPHS, MODEL_DESCRIPTION, MODEL_BUFFERS };
enum { SUBGRAPH_TENSORS = 0 };
enum { TENSOR_SHAPE, TENSOR_TYPE, TENSOR_BUFFER, TENSOR_NAME, TENSOR_QUANTIZATION };
enum { TENSOR_SPARSITY = 6, TENSOR_EXTERNAL_BUFFER = 10 };
enum { BUFFER_DATA, BUFFER_OFFSET, BUFFER_SIZE };
enum { QUANT_SCALES = 2, QUANT_ZERO_POINTS, QUANT_DETAILS_TYPE, QUANT_DETAILS, QUANT_DIMENSION };
enum { BLOCKS_SCALES, BLOCKS_ZERO_POINTS, BLOCKS_SIZE, BLOCKS_SHAPE };
enum { SCHEMA_VERSION = 3, DETAILS_BLOCKWISE = 2 };

/* Those of LiteRT-LM's header, version 1. */
enum { BUNDLE_SYSTEM, BUNDLE_SECTIONS };
enum { SECTION_ITEMS, SECTION_BEGIN, SECTION_END, SECTION_TYPE };
enum { PAIR_KEY, PAIR_TYPE, PAIR_VALUE };
enum { ONLY_SLOT = 0, BUNDLE_VERSION = 1, SECTION_MODEL = 3 };

typedef struct bundle_start {
    char magic[8];
    uint32_t version[3];
    uint32_t padding;
    uint64_t header_end;
} bundle_start;
_Static_assert(sizeof(bundle_start) == 32, "the header's FlatBuffer starts at byte 32");

enum {
    BUDGET_FLOOR = 1 << 20,
    BUDGET_PER_BYTE = 8, /* room for graphs that share their names and scales */
    RECORD_COST = 128,
    MAX_TEXT_BYTES = 64 << 20,
    MAX_SECTIONS = 4096,
    MAX_KEYS = 65536,
};

typedef struct model_reader {
    nb_litert *file;
    uint32_t section;
    const char *label; /* goes before the names of tensors, if not NULL */
    nb_flatbuffer flat;
    nb_flat_vector buffers;
    bool *buffer_is_used;
    uint32_t subgraph;
    nb_flat_vector tensors;
} model_reader;

const char *nb_litert_type_name(uint8_t type) {
    static const char *const names[] = {
        "FLOAT32",   "FLOAT16", "INT32",    "UINT8",      "INT64",  "STRING",        "BOOL",       "INT16",
        "COMPLEX64", "INT8",    "FLOAT64",  "COMPLEX128", "UINT64", "RESOURCE",      "VARIANT",    "UINT32",
        "UINT16",    "INT4",    "BFLOAT16", "INT2",       "UINT4",  "FLOAT8_E4M3FN", "FLOAT8_E5M2"};
    return type < NB_COUNT(names) ? names[type] : "unknown";
}

static const char *section_type_name(uint64_t type) {
    static const char *const names[] = {"NONE",
                                        "GenericBinaryData",
                                        "Deprecated",
                                        "TFLiteModel",
                                        "SP_Tokenizer",
                                        "LlmMetadataProto",
                                        "HF_Tokenizer_Zlib",
                                        "TFLiteWeights",
                                        "EmbeddingMetadataProto",
                                        "ExecutorMetadataProto",
                                        "TtsMetadataProto",
                                        "AsrMetadataProto"};
    return type < NB_COUNT(names) ? names[type] : "unknown";
}

nb_status nb_litert_spend(nb_litert *file, uint64_t bytes) {
    if (bytes > file->budget)
        return NB_FAIL(NB_ERROR_LIMIT, "shared offsets make the file describe over %d times its own size",
                       BUDGET_PER_BYTE);
    file->budget -= bytes;
    return NB_OK;
}

/* Pays for a text that will be kept or shown. */
static nb_status spend_on_text(nb_litert *file, uint64_t bytes) {
    if (file->metadata.arena.bytes + bytes > MAX_TEXT_BYTES)
        return NB_FAIL(NB_ERROR_LIMIT, "names and metadata pass the limit of %d MiB", MAX_TEXT_BYTES >> 20);
    return nb_litert_spend(file, bytes);
}

static nb_text text_in(nb_flat_table table, uint32_t slot) {
    nb_mapping bytes = nb_flat_items(table, slot, 1).items;
    return (nb_text){(const char *)bytes.data, bytes.bytes};
}

/* "label/text", or the text alone. It ends at a NUL. */
static nb_status join(nb_litert *file, const char *label, nb_text text, const char **result) {
    size_t start = label ? strlen(label) + 1 : 0;
    NB_TRY(spend_on_text(file, start + text.length));
    char *joined = nb_arena_array(&file->metadata.arena, start + text.length + 1, 1);
    if (!joined)
        return NB_ERROR_MEMORY;
    if (label)
        *stpcpy(joined, label) = '/';
    if (text.length)
        memcpy(joined + start, text.data, text.length);
    *result = joined;
    return NB_OK;
}

static nb_status cut_out(nb_mapping whole, uint64_t offset, uint64_t bytes, nb_mapping *part) {
    if (nb_size_add(offset, bytes) > whole.bytes)
        return NB_FAIL(NB_ERROR_FORMAT,
                       "the file is damaged or cut short: %" PRIu64 " bytes at %" PRIu64
                       " pass the end at %zu",
                       bytes, offset, whole.bytes);
    *part = (nb_mapping){whole.data + offset, bytes};
    return NB_OK;
}

/* ---- Models ---- */

static nb_status read_buffer(model_reader *reader, uint64_t index, nb_mapping *data) {
    if (index >= reader->buffers.count)
        return NB_FAIL(NB_ERROR_FORMAT, "there is no buffer %" PRIu64, index);
    nb_flat_table buffer = nb_flat_child_at(reader->buffers, (uint32_t)index);
    uint64_t offset = nb_flat_scalar(buffer, BUFFER_OFFSET, 8),
             bytes = nb_flat_scalar(buffer, BUFFER_SIZE, 8);
    *data = nb_flat_items(buffer, BUFFER_DATA, 1).items;
    NB_TRY(nb_flat_check(&reader->flat));
    /* Writers leave an offset of 1 as a placeholder. */
    return offset > 1 ? cut_out(reader->flat.region, offset, bytes, data) : NB_OK;
}

static nb_status read_shape(nb_flat_vector shape, nb_litert_array *array) {
    if (shape.count > NB_MAX_RANK)
        return NB_FAIL(NB_ERROR_LIMIT, "%u dimensions are past the limit of %d", shape.count, NB_MAX_RANK);
    memcpy(array->shape, shape.items.data, shape.items.bytes);
    array->rank = shape.count;
    array->count = 1;
    for (uint32_t i = 0; i < array->rank; i++) {
        if (array->shape[i] > INT32_MAX)
            return NB_FAIL(NB_ERROR_FORMAT, "a dimension is negative");
        array->count = nb_size_mul(array->count, array->shape[i]);
    }
    return NB_OK;
}

/* Buffer 0 stands for none. */
static nb_status read_data(model_reader *reader, nb_flat_table tensor, nb_mapping *data) {
    uint64_t buffer = nb_flat_scalar(tensor, TENSOR_BUFFER, 4);
    return buffer ? read_buffer(reader, buffer, data) : NB_OK;
}

static nb_status read_array(model_reader *reader, nb_flat_table tensor, nb_litert_array *array) {
    array->type = (uint8_t)nb_flat_scalar(tensor, TENSOR_TYPE, 1);
    NB_TRY(read_shape(nb_flat_items(tensor, TENSOR_SHAPE, 4), array));
    return read_data(reader, tensor, &array->data);
}

/* Reads the tensor whose number is in a slot, unless that is -1. */
static nb_status read_linked(model_reader *reader, nb_flat_table from, uint32_t slot,
                             nb_litert_array *array) {
    uint32_t index = (uint32_t)nb_flat_scalar(from, slot, 4);
    if (index == UINT32_MAX)
        return NB_OK;
    if (index >= reader->tensors.count)
        return NB_FAIL(NB_ERROR_FORMAT, "its blocks refer to tensor %u, which does not exist", index);
    return read_array(reader, nb_flat_child_at(reader->tensors, index), array);
}

static nb_status read_blocks(model_reader *reader, nb_flat_table details, nb_litert_tensor *tensor) {
    nb_litert_array block = {0};
    NB_TRY(read_shape(nb_flat_items(details, BLOCKS_SHAPE, 4), &block));
    tensor->block =
        block.rank ? block.shape[block.rank - 1] : (uint32_t)nb_flat_scalar(details, BLOCKS_SIZE, 4);
    tensor->scaling = !block.rank || block.count == tensor->block ? NB_SCALING_BLOCK : NB_SCALING_OTHER;
    NB_TRY(read_linked(reader, details, BLOCKS_SCALES, &tensor->scales));
    return read_linked(reader, details, BLOCKS_ZERO_POINTS, &tensor->zero_points);
}

static nb_litert_array as_array(nb_flat_vector vector, uint8_t type) {
    return (nb_litert_array){type, 1, {vector.count}, vector.count, vector.items};
}

static nb_status read_quantization(model_reader *reader, nb_flat_table from, nb_litert_tensor *tensor) {
    uint64_t details = nb_flat_scalar(from, QUANT_DETAILS_TYPE, 1);
    if (details == DETAILS_BLOCKWISE)
        return read_blocks(reader, nb_flat_child(from, QUANT_DETAILS), tensor);
    tensor->scales = as_array(nb_flat_items(from, QUANT_SCALES, 4), NB_LITERT_FLOAT32);
    tensor->zero_points = as_array(nb_flat_items(from, QUANT_ZERO_POINTS, 8), NB_LITERT_INT64);
    if (details)
        tensor->scaling = NB_SCALING_OTHER;
    else if (tensor->scales.count == 1)
        tensor->scaling = NB_SCALING_TENSOR;
    else if (tensor->scales.count)
        tensor->scaling = nb_flat_scalar(from, QUANT_DIMENSION, 4) ? NB_SCALING_COLUMN : NB_SCALING_ROW;
    return NB_OK;
}

static nb_status read_tensor(model_reader *reader, nb_flat_table from) {
    nb_litert *file = reader->file;
    nb_litert_tensor tensor = {.section = reader->section,
                               .subgraph = reader->subgraph,
                               .external = nb_flat_scalar(from, TENSOR_EXTERNAL_BUFFER, 4) != 0,
                               .sparse = nb_flat_child(from, TENSOR_SPARSITY).start != 0};
    NB_TRY(read_data(reader, from, &tensor.values.data));
    if (!tensor.values.data.bytes && !tensor.external)
        return NB_OK; /* the graph computes it */
    if (nb_litert_tensor_count(file) == NB_MAX_TENSORS)
        return NB_FAIL(NB_ERROR_LIMIT, "there are more than %d tensors", NB_MAX_TENSORS);
    NB_TRY(join(file, reader->label, text_in(from, TENSOR_NAME), &tensor.name));
    NB_TRY(read_array(reader, from, &tensor.values));
    NB_TRY(read_quantization(reader, nb_flat_child(from, TENSOR_QUANTIZATION), &tensor));
    if (tensor.values.data.bytes) {
        bool *is_used = &reader->buffer_is_used[nb_flat_scalar(from, TENSOR_BUFFER, 4)];
        tensor.repeated = *is_used;
        *is_used = true;
    }
    return nb_buffer_append(&file->tensors, &tensor, sizeof tensor);
}

static nb_status read_subgraph(model_reader *reader, nb_flat_table subgraph) {
    reader->tensors = nb_flat_children(subgraph, SUBGRAPH_TENSORS);
    NB_TRY(nb_litert_spend(reader->file, (uint64_t)reader->tensors.count * RECORD_COST));
    for (uint32_t i = 0; i < reader->tensors.count; i++) {
        nb_flat_table tensor = nb_flat_child_at(reader->tensors, i);
        nb_status status = read_tensor(reader, tensor);
        if (status == NB_OK)
            status = nb_flat_check(&reader->flat);
        if (status != NB_OK) {
            nb_text name = text_in(tensor, TENSOR_NAME);
            nb_prefix_error("tensor %u \"%.*s\"", i, (int)NB_MIN(name.length, 200), name.data);
            return status;
        }
    }
    return NB_OK;
}

static nb_status read_model(nb_litert *file, nb_mapping region, uint32_t section, const char *label) {
    model_reader reader = {.file = file, .section = section, .label = label, .flat.region = region};
    nb_flat_table model = nb_flat_root(&reader.flat);
    nb_flat_vector codes = nb_flat_children(model, MODEL_OPERATOR_CODES);
    nb_flat_vector subgraphs = nb_flat_children(model, MODEL_SUBGRAPHS);
    reader.buffers = nb_flat_children(model, MODEL_BUFFERS);
    uint64_t version = nb_flat_scalar(model, MODEL_VERSION, 4);
    nb_text description = text_in(model, MODEL_DESCRIPTION);
    NB_TRY(nb_flat_check(&reader.flat));
    if (version != SCHEMA_VERSION)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "the model has version %" PRIu64 "; only %d is read", version,
                       SCHEMA_VERSION);
    if (!file->is_bundle) {
        NB_TRY(spend_on_text(file, description.length));
        NB_TRY(nb_metadata_add_text(&file->metadata, "description", description));
        NB_TRY(nb_metadata_add_u32(&file->metadata, "subgraphs", subgraphs.count));
    }
    NB_TRY(nb_litert_spend(file, codes.items.bytes + subgraphs.items.bytes + reader.buffers.items.bytes));
    reader.buffer_is_used = nb_arena_array(&file->metadata.arena, reader.buffers.count, sizeof(bool));
    if (!reader.buffer_is_used)
        return NB_ERROR_MEMORY;
    for (; reader.subgraph < subgraphs.count; reader.subgraph++)
        NB_TRY(read_subgraph(&reader, nb_flat_child_at(subgraphs, reader.subgraph)));
    /* One of these ends the file, so they show a cut even though they are not used. */
    for (uint32_t i = 0; i < codes.count; i++)
        nb_flat_child_at(codes, i);
    for (uint32_t i = 0; i < reader.buffers.count; i++)
        NB_TRY(read_buffer(&reader, i, &(nb_mapping){0}));
    return nb_flat_check(&reader.flat);
}

/* ---- Bundles ---- */

static nb_status read_pair(nb_litert *file, nb_flat_table pair, const char *label) {
    /* The header's union has GGUF's types in GGUF's order, from 1, but for arrays. */
    uint64_t tag = nb_flat_scalar(pair, PAIR_TYPE, 1);
    uint64_t type = tag <= NB_VALUE_ARRAY ? tag - 1 : tag;
    if (type > NB_VALUE_F64)
        return NB_OK;
    if (nb_metadata_count(&file->metadata) == MAX_KEYS)
        return NB_FAIL(NB_ERROR_LIMIT, "there are more than %d keys", MAX_KEYS);
    nb_flat_table holder = nb_flat_child(pair, PAIR_VALUE);
    const char *key;
    NB_TRY(join(file, label, text_in(pair, PAIR_KEY), &key));
    if (type == NB_VALUE_STRING) {
        nb_text text = text_in(holder, ONLY_SLOT);
        NB_TRY(spend_on_text(file, text.length));
        return nb_metadata_add_text(&file->metadata, key, text);
    }
    uint64_t *bits = nb_arena_array(&file->metadata.arena, 1, sizeof *bits);
    if (!bits)
        return NB_ERROR_MEMORY;
    *bits = nb_flat_scalar(holder, ONLY_SLOT, nb_value_item_bytes((nb_value_type)type));
    return nb_metadata_add(&file->metadata, (nb_value){key, (nb_value_type)type, false, 1, bits});
}

static nb_status read_pairs(nb_litert *file, nb_flat_vector pairs, const char *label) {
    NB_TRY(nb_litert_spend(file, (uint64_t)pairs.count * RECORD_COST));
    for (uint32_t i = 0; i < pairs.count; i++)
        NB_TRY(read_pair(file, nb_flat_child_at(pairs, i), label));
    return nb_flat_check(pairs.buffer);
}

static nb_status read_section(nb_litert *file, nb_flat_table from, uint32_t index) {
    uint64_t begin = nb_flat_scalar(from, SECTION_BEGIN, 8), end = nb_flat_scalar(from, SECTION_END, 8);
    uint64_t type = nb_flat_scalar(from, SECTION_TYPE, 1);
    char place[32];
    snprintf(place, sizeof place, "section%u", index);
    size_t first_key = nb_metadata_count(&file->metadata);
    NB_TRY(read_pairs(file, nb_flat_children(from, SECTION_ITEMS), place));
    if (end < begin)
        return NB_FAIL(NB_ERROR_FORMAT, "it ends before it begins");
    nb_mapping region;
    NB_TRY(cut_out(file->mapping, begin, end - begin, &region));
    nb_litert_section section = {section_type_name(type), begin, end - begin};
    NB_TRY(nb_buffer_append(&file->sections, &section, sizeof section));
    if (type != SECTION_MODEL)
        return NB_OK;
    if (nb_identify(region) != NB_FILE_TFLITE)
        return NB_FAIL(NB_ERROR_FORMAT, "it is not the .tflite model that the header says");
    const char *label = place;
    for (size_t i = first_key; i < nb_metadata_count(&file->metadata); i++) {
        const nb_value *item = nb_metadata_at(&file->metadata, i);
        if (item->type == NB_VALUE_STRING && strcmp(item->key + strlen(place), "/model_type") == 0)
            NB_TRY(join(file, NULL, *(const nb_text *)item->items, &label));
    }
    return read_model(file, region, index, label);
}

static nb_status read_bundle(nb_litert *file) {
    bundle_start start;
    nb_flatbuffer header = {0};
    NB_TRY(cut_out(file->mapping, 0, sizeof start, &header.region));
    memcpy(&start, header.region.data, sizeof start);
    char version[40];
    snprintf(version, sizeof version, "%u.%u.%u", start.version[0], start.version[1], start.version[2]);
    if (start.version[0] != BUNDLE_VERSION)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "the bundle has version %s; only %d.x is read", version,
                       BUNDLE_VERSION);
    NB_TRY(nb_metadata_add_text(&file->metadata, "version", nb_text_of(version)));
    NB_TRY(cut_out(file->mapping, sizeof start, start.header_end - sizeof start, &header.region));
    nb_flat_table root = nb_flat_root(&header);
    nb_flat_vector sections = nb_flat_children(nb_flat_child(root, BUNDLE_SECTIONS), ONLY_SLOT);
    NB_TRY(read_pairs(file, nb_flat_children(nb_flat_child(root, BUNDLE_SYSTEM), ONLY_SLOT), NULL));
    if (sections.count > MAX_SECTIONS)
        return NB_FAIL(NB_ERROR_LIMIT, "there are more than %d sections", MAX_SECTIONS);
    for (uint32_t i = 0; i < sections.count; i++) {
        nb_status status = read_section(file, nb_flat_child_at(sections, i), i);
        if (status != NB_OK) {
            nb_prefix_error("section %u", i);
            return status;
        }
    }
    return NB_OK;
}

nb_status nb_litert_read(nb_litert *file) {
    file->budget = nb_size_add(BUDGET_FLOOR, nb_size_mul(file->mapping.bytes, BUDGET_PER_BYTE));
    file->is_bundle = nb_identify(file->mapping) == NB_FILE_LITERTLM;
    return file->is_bundle ? read_bundle(file) : read_model(file, file->mapping, 0, NULL);
}
