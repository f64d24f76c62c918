#include "model/load/loader.h"

#include "base/progress.h"
#include "format/computed.h"

typedef struct request {
    const nb_tensor *tensor; /* NULL for values that were computed */
    const nb_tensor *part;   /* what `matrix` gets of it */
    nb_packed *matrix;       /* one of these three is where it goes, if it goes to the device */
    const float **vector;
    const uint32_t **input_order;
    const void *values; /* of a vector or an order, 4 bytes each */
    uint64_t length;
} request;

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

static void add_request(nb_loader *loader, request wanted) {
    NB_STEP(loader, nb_buffer_append(&loader->requests, &wanted, sizeof wanted));
}

void nb_leave_tensor(nb_loader *loader, const nb_tensor *tensor) {
    add_request(loader, (request){.tensor = tensor});
}

void nb_want_matrix(nb_loader *loader, int layer, const char *name, nb_packed shape, nb_packed *matrix) {
    const nb_tensor *tensor = NULL;
    NB_STEP(loader, find_tensor(loader, tensor_name(layer, name, "weight"), shape, &tensor));
    if (tensor)
        *matrix = nb_packed_shape(&tensor->rows);
    add_request(loader, (request){.tensor = tensor, .part = tensor, .matrix = matrix});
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
    add_request(
        loader,
        (request){.tensor = tensor, .vector = vector, .values = values, .length = vector ? length : 0});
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
    if (weight && weight->input_order)
        add_request(loader, (request){.tensor = weight,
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

static nb_status select_rows(nb_loader *loader, const uint32_t *rows, uint32_t count, request *wanted) {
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
    request wanted = {.matrix = &linear->weight};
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

static request *requests(const nb_loader *loader, size_t *count) {
    *count = loader->requests.length / sizeof(request);
    return (request *)loader->requests.data;
}

nb_status nb_loader_check(nb_loader *loader) {
    NB_TRY(loader->status);
    size_t count, stored = nb_store_count(loader->store);
    const request *wanted = requests(loader, &count);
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
    const request *wanted = requests(loader, &count);
    for (size_t i = 0; i < count; i++)
        if (wanted[i].matrix == matrix)
            return nb_trimmed_row_bytes(wanted[i].tensor->rows.type, matrix->columns);
    return 0;
}

static nb_status check_layout(const nb_device *device, const request *wanted) {
    nb_status status = wanted->matrix ? nb_device_check_type(device, wanted->part->rows.type) : NB_OK;
    if (status != NB_OK)
        nb_prefix_error("tensor %s", wanted->tensor->name);
    return status;
}

static uint64_t placed_bytes(const nb_device *device, const request *wanted) {
    uint64_t bytes =
        wanted->matrix ? device->backend->packed_bytes(wanted->matrix) : wanted->length * sizeof(float);
    return nb_round_up(bytes, NB_DEVICE_ALIGNMENT);
}

static nb_status place_matrix(const request *wanted, nb_device *device, nb_pool *pool, void *place) {
    nb_reader reader = {.pool = pool};
    nb_rows rows;
    wanted->matrix->data = place;
    nb_status status = nb_tensor_read(wanted->part, 0, nb_tensor_row_count(wanted->part), &reader, &rows);
    if (status == NB_OK)
        status = nb_device_pack(device, &rows, wanted->matrix);
    else
        nb_prefix_error("tensor %s", wanted->tensor->name);
    nb_buffer_free(&reader.room);
    return status;
}

/* Q, K and V are multiplied together only if their orders are one array, and so are gate and up. */
static const uint32_t *find_equal_order(const request *wanted, size_t index) {
    enum { NEARBY_REQUESTS = 20 }; /* each of attention's five matrices makes up to four */
    const request *own = &wanted[index];
    for (size_t i = index - NB_MIN(index, NEARBY_REQUESTS); i < index; i++)
        if (wanted[i].input_order && wanted[i].length == own->length &&
            memcmp(wanted[i].values, own->values, own->length * sizeof(uint32_t)) == 0)
            return *wanted[i].input_order;
    return NULL;
}

static nb_status place_request(const request *wanted, size_t index, nb_device *device, nb_pool *pool,
                               void *place) {
    const request *own = &wanted[index];
    if (own->matrix)
        return place_matrix(own, device, pool, place);
    uint64_t bytes = own->length * sizeof(float);
    if (own->vector) {
        *own->vector = place;
    } else {
        const uint32_t *equal = find_equal_order(wanted, index);
        *own->input_order = equal ? equal : place;
    }
    return nb_device_copy(device, nb_on_device(place, bytes), nb_host(own->values, bytes));
}

nb_status nb_loader_place(nb_loader *loader, nb_device *device, nb_progress progress, nb_memory *memory) {
    size_t count;
    const request *wanted = requests(loader, &count);
    uint64_t total = 0, done = 0;
    for (size_t i = 0; i < count; i++) {
        NB_TRY(check_layout(device, &wanted[i]));
        total += placed_bytes(device, &wanted[i]);
        if (wanted[i].matrix && wanted[i].part->recipe && !loader->pool)
            NB_TRY(nb_pool_create(loader->store->threads, &loader->pool));
    }
    NB_TRY(nb_device_allocate(device, total, memory));
    for (size_t i = 0; i < count; i++) {
        if (!wanted[i].matrix && !wanted[i].vector && !wanted[i].input_order)
            continue;
        NB_TRY(place_request(wanted, i, device, loader->pool, (char *)memory->data + done));
        if (wanted[i].tensor)
            nb_store_release(loader->store, wanted[i].tensor);
        done += placed_bytes(device, &wanted[i]);
        NB_TRY(nb_report(progress, "loading", done, total));
    }
    return nb_device_wait(device);
}

void nb_loader_free(nb_loader *loader) {
    nb_pool_free(loader->pool);
    nb_buffer_free(&loader->requests);
    nb_arena_free(&loader->arena);
}
