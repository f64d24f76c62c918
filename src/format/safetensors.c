#include "format/safetensors.h"

#include "format/identify.h"
#include "format/jansson_file.h"

#include <inttypes.h>
#include <unistd.h>

enum { MAX_HEADER_BYTES = 32 << 20 };

#define SINGLE_FILE "model.safetensors"
#define INDEX_FILE "model.safetensors.index.json"

static const struct {
    const char *name;
    uint32_t bits;
} dtypes[] = {
    {"F32", 32},    {"F16", 16},    {"BF16", 16},   {"F64", 64},        {"C64", 64},    {"BOOL", 8},
    {"I8", 8},      {"I16", 16},    {"I32", 32},    {"I64", 64},        {"U8", 8},      {"U16", 16},
    {"U32", 32},    {"U64", 64},    {"F8_E4M3", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2", 8}, {"F8_E5M2FNUZ", 8},
    {"F8_E8M0", 8}, {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"F4", 4},
};

static nb_status read_shape(const json_t *shape, nb_tensor *tensor) {
    if (!json_is_array(shape) || json_array_size(shape) > NB_MAX_RANK)
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s has no shape of at most %d dimensions", tensor->name,
                       NB_MAX_RANK);
    tensor->rank = (uint32_t)json_array_size(shape);
    for (uint32_t i = 0; i < tensor->rank; i++) {
        const json_t *size = json_array_get(shape, tensor->rank - 1 - i);
        if (!json_is_integer(size) || json_integer_value(size) < 0)
            return NB_FAIL(NB_ERROR_FORMAT, "tensor %s has a dimension that is not a count", tensor->name);
        tensor->shape[i] = (uint64_t)json_integer_value(size);
    }
    return NB_OK;
}

static nb_status check_size(const char *dtype, nb_tensor *tensor) {
    for (size_t i = 0; i < NB_COUNT(dtypes); i++) {
        if (strcmp(dtypes[i].name, dtype) != 0)
            continue;
        tensor->type_name = dtypes[i].name;
        uint64_t values = nb_size_mul(tensor->shape[0], nb_tensor_row_count(tensor));
        if (nb_size_mul(values, dtypes[i].bits) == tensor->bytes * 8)
            return NB_OK;
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s has %" PRIu64 " bytes for %" PRIu64 " %s values",
                       tensor->name, tensor->bytes, values, dtype);
    }
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "tensor %s has the unknown type %s", tensor->name, dtype);
}

static nb_status add_tensor(nb_store *store, const char *name, json_t *entry, nb_mapping data,
                            uint64_t *claimed) {
    nb_tensor tensor = {.name = nb_arena_string(&store->metadata.arena, name, strlen(name)), .shape = {1}};
    if (!tensor.name)
        return NB_ERROR_MEMORY;
    const char *dtype = json_string_value(json_object_get(entry, "dtype"));
    const json_t *offsets = json_object_get(entry, "data_offsets");
    const json_t *first = json_array_get(offsets, 0), *second = json_array_get(offsets, 1);
    json_int_t begin = json_integer_value(first), end = json_integer_value(second);
    if (!dtype || json_array_size(offsets) != 2 || !json_is_integer(first) || !json_is_integer(second) ||
        begin < 0 || end < begin)
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s has no valid dtype and data_offsets", name);
    tensor.bytes = (uint64_t)(end - begin);
    NB_TRY(read_shape(json_object_get(entry, "shape"), &tensor));
    NB_TRY(nb_tensor_place(&tensor, data, (uint64_t)begin, claimed));
    NB_TRY(check_size(dtype, &tensor));
    static const nb_type floats[] = {NB_F32, NB_F16, NB_BF16};
    for (size_t i = 0; i < NB_COUNT(floats); i++)
        if (strcmp(nb_facts(floats[i]).name, dtype) == 0)
            NB_TRY(nb_tensor_set_rows(&tensor, floats[i], nb_row_bytes(floats[i], tensor.shape[0])));
    return nb_store_add(store, tensor);
}

static nb_status add_notes(nb_metadata *metadata, json_t *notes) {
    const char *key;
    json_t *note;
    json_object_foreach (notes, key, note) {
        if (json_is_string(note))
            NB_TRY(nb_metadata_add_text(metadata, key, nb_text_of(json_string_value(note))));
    }
    return NB_OK;
}

static nb_status add_entries(nb_store *store, json_t *header, nb_mapping data) {
    uint64_t claimed = 0;
    const char *name;
    json_t *entry;
    json_object_foreach (header, name, entry) {
        NB_TRY(strcmp(name, "__metadata__") == 0 ? add_notes(&store->metadata, entry)
                                                 : add_tensor(store, name, entry, data, &claimed));
    }
    return NB_OK;
}

static nb_status read_header(nb_mapping file, nb_store *store) {
    uint64_t length;
    memcpy(&length, file.data, sizeof length);
    size_t rest = file.bytes - sizeof length;
    if (length > rest)
        return NB_FAIL(NB_ERROR_FORMAT, "the file ends inside its header; it is cut short or damaged");
    if (length > MAX_HEADER_BYTES)
        return NB_FAIL(NB_ERROR_LIMIT, "the header has %" PRIu64 " bytes; the limit is %d", length,
                       MAX_HEADER_BYTES);
    const uint8_t *text = file.data + sizeof length;
    json_t *header;
    NB_TRY(nb_jansson_parse("the header", (nb_text){(const char *)text, length}, JSON_REJECT_DUPLICATES,
                            &header));
    nb_status status = add_entries(store, header, (nb_mapping){text + length, rest - length});
    json_decref(header);
    return status;
}

static nb_status add_file(const char *path, nb_store *store) {
    nb_mapping file;
    NB_TRY(nb_store_map(store, path, &file));
    NB_TRY(nb_expect_kind(file, path, NB_FILE_SAFETENSORS));
    return nb_in_file(path, read_header(file, store));
}

nb_status nb_safetensors_read(const char *path, nb_store *store) {
    NB_TRY(add_file(path, store));
    return nb_store_index(store);
}

static nb_status add_shards(const char *folder, json_t *weight_map, json_t *seen, nb_store *store) {
    if (!json_object_size(weight_map))
        return NB_FAIL(NB_ERROR_FORMAT, "%s/" INDEX_FILE " has no weight_map", folder);
    const char *name;
    json_t *shard;
    json_object_foreach (weight_map, name, shard) {
        const char *file = json_string_value(shard);
        if (!file || strchr(file, '/'))
            return NB_FAIL(NB_ERROR_FORMAT,
                           "%s/" INDEX_FILE " does not put tensor %s in a file of that folder", folder, name);
        if (json_object_get(seen, file))
            continue;
        const char *path = nb_arena_format(&store->metadata.arena, "%s/%s", folder, file);
        if (!path || json_object_set_new(seen, file, json_true()) != 0)
            return NB_FAIL_MEMORY();
        NB_TRY(add_file(path, store));
    }
    NB_TRY(nb_in_file(folder, nb_store_index(store)));
    json_object_foreach (weight_map, name, shard) {
        if (!nb_store_find(store, name))
            return NB_FAIL(NB_ERROR_FORMAT, "%s/%s lacks tensor %s, which the index puts there", folder,
                           json_string_value(shard), name);
    }
    return NB_OK;
}

static nb_status refuse_folder(const char *folder, nb_arena *arena) {
    static const char *const pickles[] = {"pytorch_model.bin", "pytorch_model.bin.index.json",
                                          "consolidated.00.pth"};
    for (size_t i = 0; i < NB_COUNT(pickles); i++) {
        const char *path = nb_arena_format(arena, "%s/%s", folder, pickles[i]);
        if (!path)
            return NB_ERROR_MEMORY;
        if (access(path, F_OK) == 0)
            return NB_FAIL(NB_ERROR_UNSUPPORTED,
                           "%s has its weights only as PyTorch pickles (%s); save them as safetensors",
                           folder, pickles[i]);
    }
    return NB_FAIL(NB_ERROR_IO, "%s has neither " SINGLE_FILE " nor " INDEX_FILE, folder);
}

nb_status nb_safetensors_read_folder(const char *folder, nb_store *store) {
    const char *single = nb_arena_format(&store->metadata.arena, "%s/" SINGLE_FILE, folder);
    if (!single)
        return NB_ERROR_MEMORY;
    if (access(single, F_OK) == 0)
        return nb_safetensors_read(single, store);
    json_t *index = NULL;
    NB_TRY(nb_jansson_read(folder, INDEX_FILE, false, &index));
    if (!index)
        return refuse_folder(folder, &store->metadata.arena);
    json_t *seen = json_object();
    nb_status status =
        seen ? add_shards(folder, json_object_get(index, "weight_map"), seen, store) : NB_FAIL_MEMORY();
    json_decref(seen);
    json_decref(index);
    return status;
}
