#include "format/safetensors.h"

#include "format/identify.h"
#include "format/json.h"
#include "names/checkpoint.h"

#include <dirent.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MAX_HEADER_BYTES = 32 << 20 };

static const struct {
    const char *name;
    uint32_t bits;
} dtypes[] = {
    {"F32", 32},    {"F16", 16},    {"BF16", 16},   {"F64", 64},        {"C64", 64},    {"BOOL", 8},
    {"I8", 8},      {"I16", 16},    {"I32", 32},    {"I64", 64},        {"U8", 8},      {"U16", 16},
    {"U32", 32},    {"U64", 64},    {"F8_E4M3", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2", 8}, {"F8_E5M2FNUZ", 8},
    {"F8_E8M0", 8}, {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"F4", 4},
};

static nb_status read_shape(yyjson_val *shape, nb_tensor *tensor) {
    if (!yyjson_is_arr(shape) || yyjson_arr_size(shape) > NB_MAX_RANK)
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s has no shape of at most %d dimensions", tensor->name,
                       NB_MAX_RANK);
    tensor->rank = (uint32_t)yyjson_arr_size(shape);
    for (uint32_t i = 0; i < tensor->rank; i++) {
        yyjson_val *size = yyjson_arr_get(shape, tensor->rank - 1 - i);
        if (!yyjson_is_uint(size))
            return NB_FAIL(NB_ERROR_FORMAT, "tensor %s has a dimension that is not a count", tensor->name);
        tensor->shape[i] = yyjson_get_uint(size);
    }
    return NB_OK;
}

static nb_status check_size(nb_text dtype, nb_tensor *tensor) {
    for (size_t i = 0; i < NB_COUNT(dtypes); i++) {
        if (!nb_text_is(dtype, dtypes[i].name))
            continue;
        tensor->type_name = dtypes[i].name;
        uint64_t values = nb_size_mul(tensor->shape[0], nb_tensor_row_count(tensor));
        if (nb_size_mul(values, dtypes[i].bits) == tensor->bytes * 8)
            return NB_OK;
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s has %" PRIu64 " bytes for %" PRIu64 " %s values",
                       tensor->name, tensor->bytes, values, dtype.data);
    }
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "tensor %s has the unknown type %s", tensor->name, dtype.data);
}

static nb_status add_tensor(nb_store *store, const char *name, yyjson_val *entry, nb_mapping data,
                            uint64_t *claimed) {
    nb_tensor tensor = {.name = nb_arena_string(&store->metadata.arena, name, strlen(name)), .shape = {1}};
    if (!tensor.name)
        return NB_ERROR_MEMORY;
    nb_text dtype = nb_json_string(nb_json_get(entry, "dtype"));
    yyjson_val *offsets = nb_json_get(entry, "data_offsets");
    yyjson_val *first = yyjson_arr_get(offsets, 0), *second = yyjson_arr_get(offsets, 1);
    uint64_t begin = yyjson_get_uint(first), end = yyjson_get_uint(second);
    if (!dtype.length || yyjson_arr_size(offsets) != 2 || !yyjson_is_uint(first) || !yyjson_is_uint(second) ||
        end < begin)
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s has no valid dtype and data_offsets", name);
    tensor.bytes = end - begin;
    NB_TRY(read_shape(nb_json_get(entry, "shape"), &tensor));
    NB_TRY(nb_tensor_place(&tensor, data, begin, claimed));
    NB_TRY(check_size(dtype, &tensor));
    static const nb_type floats[] = {NB_F32, NB_F16, NB_BF16};
    for (size_t i = 0; i < NB_COUNT(floats); i++)
        if (nb_text_is(dtype, nb_facts(floats[i]).name))
            NB_TRY(nb_tensor_set_rows(&tensor, floats[i], nb_row_bytes(floats[i], tensor.shape[0])));
    return nb_store_add(store, tensor);
}

/* The format forbids repeated keys, since readers would differ on which counts. Names become C strings. */
static nb_status check_keys(yyjson_val *object, nb_arena *scratch) {
    nb_json_member *members;
    size_t count;
    NB_TRY(nb_json_members(object, scratch, &members, &count));
    if (count != yyjson_obj_size(object))
        return NB_FAIL(NB_ERROR_FORMAT, "the header has a duplicate key");
    for (size_t i = 0; i < count; i++) {
        if (strlen(members[i].key.data) != members[i].key.length)
            return NB_FAIL(NB_ERROR_FORMAT, "a key of the header holds NUL");
        if (yyjson_obj_size(members[i].value))
            NB_TRY(check_keys(members[i].value, scratch));
    }
    return NB_OK;
}

static nb_status add_notes(nb_metadata *metadata, yyjson_val *notes) {
    yyjson_obj_iter keys = yyjson_obj_iter_with(notes);
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&keys));) {
        yyjson_val *note = yyjson_obj_iter_get_val(key);
        if (yyjson_is_str(note))
            NB_TRY(nb_metadata_add_text(metadata, yyjson_get_str(key), nb_json_string(note)));
    }
    return NB_OK;
}

static nb_status add_entries(nb_store *store, yyjson_val *header, nb_mapping data) {
    nb_arena scratch = {0};
    nb_status status = check_keys(header, &scratch);
    nb_arena_free(&scratch);
    NB_TRY(status);
    uint64_t claimed = 0;
    yyjson_obj_iter keys = yyjson_obj_iter_with(header);
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&keys));) {
        yyjson_val *entry = yyjson_obj_iter_get_val(key);
        NB_TRY(yyjson_equals_str(key, "__metadata__")
                   ? add_notes(&store->metadata, entry)
                   : add_tensor(store, yyjson_get_str(key), entry, data, &claimed));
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
    yyjson_doc *header;
    NB_TRY(nb_json_parse("the header", (nb_text){(const char *)text, length}, &header));
    nb_mapping data = {.data = text + length, .bytes = rest - length};
    nb_status status = add_entries(store, yyjson_doc_get_root(header), data);
    yyjson_doc_free(header);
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

static nb_status add_file_in(const char *folder, const char *name, nb_store *store) {
    const char *path = nb_arena_format(&store->metadata.arena, "%s/%s", folder, name);
    return path ? add_file(path, store) : NB_ERROR_MEMORY;
}

static int compare_shards(const void *a, const void *b) {
    return strcmp(nb_json_string(((const nb_json_member *)a)->value).data,
                  nb_json_string(((const nb_json_member *)b)->value).data);
}

static nb_status add_shards(const char *folder, yyjson_val *weight_map, nb_arena *scratch, nb_store *store) {
    nb_json_member *tensors;
    size_t count;
    NB_TRY(nb_json_members(weight_map, scratch, &tensors, &count));
    if (!count)
        return NB_FAIL(NB_ERROR_FORMAT, "%s/" NB_WEIGHTS_INDEX_FILE " has no weight_map", folder);
    qsort(tensors, count, sizeof *tensors, compare_shards);
    for (size_t i = 0; i < count; i++) {
        nb_text file = nb_json_string(tensors[i].value);
        if (!file.length || strcspn(file.data, "/") != file.length)
            return NB_FAIL(NB_ERROR_FORMAT,
                           "%s/" NB_WEIGHTS_INDEX_FILE " does not put tensor %s in a file of that folder",
                           folder, tensors[i].key.data);
        if (i > 0 && yyjson_equals_str(tensors[i - 1].value, file.data))
            continue;
        NB_TRY(add_file_in(folder, file.data, store));
    }
    return NB_OK;
}

static bool names_any_file(const char *folder, yyjson_val *weight_map) {
    yyjson_obj_iter each = yyjson_obj_iter_with(weight_map);
    for (yyjson_val *tensor; (tensor = yyjson_obj_iter_next(&each));) {
        const char *file = nb_json_string(yyjson_obj_iter_get_val(tensor)).data;
        char path[PATH_MAX];
        if (snprintf(path, sizeof path, "%s/%s", folder, file) < PATH_MAX && access(path, F_OK) == 0)
            return true;
    }
    return false;
}

static int is_unindexed(const struct dirent *file) {
    return nb_is_unindexed_weights(file->d_name);
}

static nb_status add_unindexed(const char *folder, nb_store *store) {
    struct dirent **files;
    int count = scandir(folder, &files, is_unindexed, alphasort);
    if (count < 0)
        return NB_FAIL_SYSTEM("cannot list %s", folder);
    nb_status status = NB_OK;
    for (int i = 0; i < count; i++) {
        if (status == NB_OK)
            status = add_file_in(folder, files[i]->d_name, store);
        free(files[i]);
    }
    free(files);
    return status;
}

static nb_status refuse_folder(const char *folder, nb_arena *arena) {
    static const char *const pickles[] = {NB_PICKLE_FILE, NB_PICKLE_INDEX_FILE, "consolidated.00.pth"};
    for (size_t i = 0; i < NB_COUNT(pickles); i++) {
        const char *path = nb_arena_format(arena, "%s/%s", folder, pickles[i]);
        if (!path)
            return NB_ERROR_MEMORY;
        if (access(path, F_OK) == 0)
            return NB_FAIL(NB_ERROR_UNSUPPORTED,
                           "%s has its weights only as PyTorch pickles (%s); save them as safetensors",
                           folder, pickles[i]);
    }
    return NB_FAIL(NB_ERROR_IO, "%s has neither " NB_WEIGHTS_FILE " nor " NB_WEIGHTS_INDEX_FILE, folder);
}

/* `index` may be NULL. */
static nb_status add_files(const char *folder, yyjson_val *index, nb_arena *scratch, nb_store *store) {
    yyjson_val *weight_map = nb_json_get(index, "weight_map");
    if (!names_any_file(folder, weight_map))
        NB_TRY(add_unindexed(folder, store));
    if (!nb_store_file_count(store))
        NB_TRY(index ? add_shards(folder, weight_map, scratch, store) : refuse_folder(folder, scratch));
    return nb_in_file(folder, nb_store_index(store));
}

nb_status nb_safetensors_read_folder(const char *folder, nb_store *store) {
    const char *single = nb_arena_format(&store->metadata.arena, "%s/" NB_WEIGHTS_FILE, folder);
    if (!single)
        return NB_ERROR_MEMORY;
    if (access(single, F_OK) == 0)
        return nb_safetensors_read(single, store);
    yyjson_doc *index;
    NB_TRY(nb_json_read(folder, NB_WEIGHTS_INDEX_FILE, false, &index));
    nb_arena scratch = {0};
    nb_status status = add_files(folder, yyjson_doc_get_root(index), &scratch, store);
    nb_arena_free(&scratch);
    yyjson_doc_free(index);
    return status;
}
