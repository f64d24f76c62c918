#include "format/store.h"

#include "base/error.h"

#include <inttypes.h>
#include <stdlib.h>

size_t nb_store_count(const nb_store *store) {
    return store->tensors.length / sizeof(nb_tensor);
}

const nb_tensor *nb_store_at(const nb_store *store, size_t index) {
    return (const nb_tensor *)store->tensors.data + index;
}

nb_tensor *nb_store_change(nb_store *store, const nb_tensor *tensor) {
    return (nb_tensor *)store->tensors.data + (tensor - nb_store_at(store, 0));
}

size_t nb_store_file_count(const nb_store *store) {
    return store->mappings.length / sizeof(nb_mapping);
}

const char *nb_store_path(const nb_store *store, size_t index) {
    return nb_mapping_path(((const nb_mapping *)store->mappings.data)[index].data);
}

nb_status nb_store_check(const nb_store *store, nb_status status) {
    for (size_t i = 0; i < nb_store_file_count(store); i++)
        NB_TRY(nb_mapping_check(((const nb_mapping *)store->mappings.data)[i].data));
    return status;
}

static int compare_names(const void *a, const void *b) {
    return strcmp((*(const nb_tensor *const *)a)->name, (*(const nb_tensor *const *)b)->name);
}

const nb_tensor *nb_store_find(const nb_store *store, const char *name) {
    if (!store->indexed)
        return NULL;
    const nb_tensor *key = &(nb_tensor){.name = name};
    const nb_tensor **found = bsearch(&key, store->by_name, store->indexed, sizeof(void *), compare_names);
    return found ? *found : NULL;
}

void nb_store_release_bytes(const nb_store *store, const void *start, size_t bytes) {
    for (size_t i = 0; i < nb_store_file_count(store); i++)
        nb_mapping_release((const nb_mapping *)store->mappings.data + i, start, bytes);
}

void nb_store_release(const nb_store *store, const nb_tensor *tensor) {
    for (uint32_t i = 0; i < nb_tensor_run_count(tensor); i++)
        nb_store_release_bytes(store, nb_tensor_run(tensor, i).data, nb_tensor_run(tensor, i).bytes);
}

nb_status nb_store_take_tensors(nb_store *store, nb_store *from) {
    for (size_t i = 0; i < nb_store_count(from); i++) {
        nb_tensor *tensor = (nb_tensor *)from->tensors.data + i;
        tensor->name = nb_arena_string(&store->metadata.arena, tensor->name, strlen(tensor->name));
        if (!tensor->name)
            return NB_ERROR_MEMORY;
    }
    nb_store replaced = *store;
    *store = *from;
    store->metadata = replaced.metadata;
    replaced.metadata = from->metadata;
    *from = replaced;
    return NB_OK;
}

nb_status nb_store_take_files(nb_store *store, nb_store *from) {
    NB_TRY(nb_buffer_append(&store->mappings, from->mappings.data, from->mappings.length));
    nb_buffer_free(&from->mappings);
    return NB_OK;
}

uint64_t nb_store_parameters(const nb_store *store) {
    uint64_t parameters = 0;
    for (size_t i = 0; i < nb_store_count(store); i++) {
        const nb_rows *rows = &nb_store_at(store, i)->rows;
        parameters += (uint64_t)rows->experts * rows->rows * rows->columns;
    }
    return parameters;
}

void nb_store_close(nb_store *store) {
    for (size_t i = 0; i < nb_store_file_count(store); i++)
        nb_mapping_close((nb_mapping *)store->mappings.data + i);
    nb_buffer_free(&store->mappings);
    nb_buffer_free(&store->tensors);
    nb_metadata_free(&store->metadata);
    free(store->by_name);
    *store = (nb_store){0};
}

nb_status nb_store_map(nb_store *store, const char *path, nb_mapping *mapping) {
    if (nb_store_file_count(store) == NB_MAX_FILES)
        return NB_FAIL(NB_ERROR_LIMIT, "%s: a model may have at most %d files", path, NB_MAX_FILES);
    NB_TRY(nb_buffer_reserve(&store->mappings, sizeof *mapping));
    NB_TRY(nb_mapping_open(path, mapping));
    return nb_buffer_append(&store->mappings, mapping, sizeof *mapping);
}

nb_status nb_store_add(nb_store *store, nb_tensor tensor) {
    if (nb_store_count(store) == NB_MAX_TENSORS)
        return NB_FAIL(NB_ERROR_LIMIT, "a model may have at most %d tensors", NB_MAX_TENSORS);
    for (uint32_t i = tensor.rank; i < NB_MAX_RANK; i++)
        tensor.shape[i] = 1;
    store->indexed = 0;
    return nb_buffer_append(&store->tensors, &tensor, sizeof tensor);
}

nb_status nb_store_index(nb_store *store) {
    size_t count = nb_store_count(store);
    store->indexed = 0;
    free(store->by_name);
    store->by_name = calloc(count + 1, sizeof(void *));
    if (!store->by_name)
        return NB_FAIL_MEMORY();
    for (size_t i = 0; i < count; i++)
        store->by_name[i] = nb_store_at(store, i);
    qsort(store->by_name, count, sizeof(void *), compare_names);
    for (size_t i = 1; i < count; i++)
        if (compare_names(&store->by_name[i - 1], &store->by_name[i]) == 0)
            return NB_FAIL(NB_ERROR_FORMAT, "two tensors are named %s", store->by_name[i]->name);
    store->indexed = count;
    return NB_OK;
}

static uint64_t product_from(const nb_tensor *tensor, uint32_t first) {
    uint64_t product = 1;
    for (uint32_t i = first; i < tensor->rank; i++)
        product = nb_size_mul(product, tensor->shape[i]);
    return product;
}

uint64_t nb_tensor_row_count(const nb_tensor *tensor) {
    return product_from(tensor, 1);
}

nb_status nb_tensor_set_rows(nb_tensor *tensor, nb_type type, uint64_t row_stride) {
    uint64_t columns = tensor->rank > 0 ? tensor->shape[0] : 1;
    uint64_t rows = tensor->rank > 1 ? tensor->shape[1] : 1;
    uint64_t experts = product_from(tensor, 2);
    if ((columns | rows | experts) > UINT32_MAX)
        return NB_FAIL(NB_ERROR_LIMIT, "tensor %s has a dimension above %u", tensor->name, UINT32_MAX);
    tensor->rows = nb_plain_rows(type, (uint32_t)rows, (uint32_t)columns, tensor->data, row_stride);
    tensor->rows.experts = (uint32_t)experts;
    tensor->type_name = nb_facts(type).name;
    tensor->supported = true;
    return NB_OK;
}

nb_status nb_tensor_place(nb_tensor *tensor, nb_mapping region, uint64_t offset, uint64_t *claimed) {
    if (nb_size_add(offset, tensor->bytes) > region.bytes)
        return NB_FAIL(NB_ERROR_FORMAT,
                       "tensor %s (%" PRIu64 " bytes at offset %" PRIu64
                       ") ends past the file's %zu bytes of data; the file is cut short or damaged",
                       tensor->name, tensor->bytes, offset, region.bytes);
    *claimed += tensor->bytes;
    if (*claimed > region.bytes)
        return NB_FAIL(NB_ERROR_FORMAT, "tensors overlap: there is no room left for %s", tensor->name);
    tensor->data = region.data + offset;
    return NB_OK;
}
