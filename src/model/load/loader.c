#include "model/load/loader.h"

#include "format/computed.h"

static nb_name tensor_name(int layer, const char *stem, const char *suffix) {
    return layer == NB_NO_LAYER ? nb_name_of("%s.%s", stem, suffix)
                                : nb_name_of("blk.%d.%s.%s", layer, stem, suffix);
}

const nb_tensor *nb_find_weight(const nb_loader *loader, int layer, const char *name) {
    nb_name full = tensor_name(layer, name, "weight");
    return nb_store_find(loader->store, full.text);
}

const nb_tensor *nb_find_bias(const nb_loader *loader, int layer, const char *name) {
    nb_name full = tensor_name(layer, name, "bias");
    return nb_store_find(loader->store, full.text);
}

static nb_status find_tensor(const nb_loader *loader, nb_name full, nb_packed shape,
                             const nb_tensor **result) {
    const nb_tensor *tensor = nb_store_find(loader->store, full.text);
    if (!tensor)
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s is missing", full.text);
    if (!tensor->supported)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "tensor %s has type %s; Nibble runs " NB_TYPE_NAMES, full.text,
                       tensor->type_name);
    const nb_rows *rows = &tensor->rows;
    if (rows->experts != shape.experts)
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s holds %u matrices, but the model's settings need %u",
                       full.text, rows->experts, shape.experts);
    if (rows->rows != shape.rows || rows->columns != shape.columns)
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s is %u x %u, but the model's settings need %u x %u",
                       full.text, rows->rows, rows->columns, shape.rows, shape.columns);
    *result = tensor;
    return NB_OK;
}

static void add_request(nb_loader *loader, nb_wanted wanted) {
    NB_STEP(loader, nb_buffer_append(&loader->requests, &wanted, sizeof wanted));
}

void nb_leave_tensor(nb_loader *loader, const nb_tensor *tensor) {
    add_request(loader, (nb_wanted){.tensor = tensor});
}

void nb_want_matrix(nb_loader *loader, int layer, const char *name, nb_packed shape, nb_packed *matrix) {
    const nb_tensor *tensor = NULL;
    NB_STEP(loader, find_tensor(loader, tensor_name(layer, name, "weight"), shape, &tensor));
    if (tensor)
        *matrix = nb_packed_shape(&tensor->rows);
    add_request(loader, (nb_wanted){.tensor = tensor, .part = tensor, .matrix = matrix});
}

static nb_status decode_tensor(const nb_tensor *tensor, float *values) {
    nb_reader reader = {0};
    nb_rows rows;
    nb_status status = nb_tensor_read(tensor, 0, nb_tensor_row_count(tensor), &reader, &rows);
    for (uint64_t row = 0; status == NB_OK && row < rows.rows; row++)
        nb_decode_row(&rows, row, values + row * rows.columns);
    nb_buffer_free(&reader.room);
    return status;
}

static float *want_values(nb_loader *loader, const nb_name *full, nb_packed shape, const float **vector) {
    const nb_tensor *tensor = NULL;
    if (full)
        NB_STEP(loader, find_tensor(loader, *full, shape, &tensor));
    uint64_t length = (uint64_t)shape.rows * shape.columns;
    float *values = loader->status == NB_OK ? nb_arena_array(&loader->arena, length, sizeof *values) : NULL;
    NB_STEP(loader, values ? NB_OK : NB_ERROR_MEMORY);
    if (values && tensor) {
        NB_STEP(loader, decode_tensor(tensor, values));
        nb_store_release(loader->store, tensor); /* now, as even a norm can keep megabytes resident */
    }
    if (vector)
        *vector = values;
    add_request(
        loader,
        (nb_wanted){.tensor = tensor, .vector = vector, .values = values, .length = vector ? length : 0});
    return values;
}

float *nb_want_vector(nb_loader *loader, int layer, const char *name, uint32_t length, const float **vector) {
    nb_name full = tensor_name(layer, name ? name : "", "weight");
    return want_values(loader, name ? &full : NULL, nb_shape(1, length), vector);
}

float *nb_want_floats(nb_loader *loader, int layer, const char *name, nb_packed shape, const float **vector) {
    nb_name full = nb_name_of("blk.%d.%s", layer, name);
    return want_values(loader, &full, shape, vector);
}

static void want_input_order(nb_loader *loader, const nb_tensor *weight, nb_linear *linear) {
    if (!weight || !weight->input_order)
        return;
    linear->input_order = weight->input_order;
    add_request(loader, (nb_wanted){.tensor = weight,
                                    .input_order = &linear->input_order,
                                    .values = weight->input_order,
                                    .length = weight->rows.columns});
}

void nb_want_bias(nb_loader *loader, int layer, const char *name, nb_packed shape, nb_linear *linear) {
    nb_name bias = tensor_name(layer, name, "bias");
    if (nb_find_bias(loader, layer, name))
        want_values(loader, &bias, nb_shape(shape.experts, shape.rows), &linear->bias);
}

void nb_want_linear(nb_loader *loader, int layer, const char *name, nb_packed shape, nb_linear *linear) {
    nb_want_matrix(loader, layer, name, shape, &linear->weight);
    want_input_order(loader, nb_find_weight(loader, layer, name), linear);
    nb_want_bias(loader, layer, name, shape, linear);
}

static nb_status select_rows(nb_loader *loader, const uint32_t *rows, uint32_t count, nb_wanted *wanted) {
    nb_tensor *part = nb_arena_array(&loader->arena, 1, sizeof *part);
    if (!part)
        return NB_ERROR_MEMORY;
    *part = *wanted->tensor;
    NB_TRY(nb_tensor_select_rows(part, rows, count, &loader->arena));
    wanted->part = part;
    *wanted->matrix = nb_packed_shape(&part->rows);
    return NB_OK;
}

void nb_want_rows(nb_loader *loader, int layer, const char *name, nb_packed whole, const uint32_t *rows,
                  uint32_t count, nb_linear *linear) {
    nb_wanted wanted = {.matrix = &linear->weight};
    NB_STEP(loader, find_tensor(loader, tensor_name(layer, name, "weight"), whole, &wanted.tensor));
    NB_STEP(loader, select_rows(loader, rows, count, &wanted));
    add_request(loader, wanted);
    want_input_order(loader, wanted.tensor, linear);

    nb_name bias = tensor_name(layer, name, "bias");
    if (!nb_find_bias(loader, layer, name))
        return;
    const float *all = want_values(loader, &bias, nb_shape(whole.experts, whole.rows), NULL);
    float *some = want_values(loader, NULL, nb_shape(whole.experts, count), &linear->bias);
    for (uint64_t expert = 0; all && some && expert < whole.experts; expert++)
        for (uint32_t i = 0; i < count; i++)
            some[expert * count + i] = all[expert * whole.rows + rows[i]];
}

nb_status nb_loader_check(nb_loader *loader) {
    NB_TRY(loader->status);
    size_t count, stored = nb_store_count(loader->store);
    const nb_wanted *wanted = nb_wanted_list(loader, &count);
    bool *used = nb_arena_array(&loader->arena, stored, sizeof *used);
    if (!used)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < count; i++)
        if (wanted[i].tensor)
            used[wanted[i].tensor - nb_store_at(loader->store, 0)] = true;
    for (size_t i = 0; i < stored; i++)
        if (!used[i])
            return NB_FAIL(NB_ERROR_UNSUPPORTED, "tensor %s is no part of a %s model as Nibble knows it",
                           nb_store_at(loader->store, i)->name, loader->architecture);
    return NB_OK;
}

uint64_t nb_stored_row_bytes(const nb_loader *loader, const nb_packed *matrix) {
    size_t count;
    const nb_wanted *wanted = nb_wanted_list(loader, &count);
    for (size_t i = 0; i < count; i++)
        if (wanted[i].matrix == matrix)
            return nb_trimmed_row_bytes(wanted[i].tensor->rows.type, matrix->columns);
    return 0;
}

void nb_loader_free(nb_loader *loader) {
    nb_buffer_free(&loader->requests);
    nb_arena_free(&loader->arena);
}
