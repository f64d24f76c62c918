#include "model/loader.h"

#include "base/error.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { NAME_BYTES = 128 };

typedef struct request {
    const nb_tensor *tensor; /* NULL for values that were computed */
    nb_packed *matrix;       /* or else: */
    const float **vector;
    const float *values;
    uint32_t length;
} request;

typedef struct name {
    char text[NAME_BYTES];
} name;

static name full_key(const nb_loader *loader, const char *key) {
    name result;
    snprintf(result.text, sizeof result.text, "%s.%s", loader->architecture, key);
    return result;
}

static name tensor_name(int layer, const char *stem, const char *suffix) {
    name result;
    if (layer == NB_NO_LAYER)
        snprintf(result.text, sizeof result.text, "%s.%s", stem, suffix);
    else
        snprintf(result.text, sizeof result.text, "blk.%d.%s.%s", layer, stem, suffix);
    return result;
}

#define STEP(loader, call) ((loader)->status = (loader)->status == NB_OK ? (call) : (loader)->status)

uint32_t nb_load_count(nb_loader *loader, const char *key, uint32_t fallback, uint32_t most) {
    name full = full_key(loader, key);
    uint32_t value = fallback;
    STEP(loader, nb_metadata_get_u32(&loader->store->metadata, full.text, &value));
    if (!value)
        STEP(loader, NB_FAIL(NB_ERROR_FORMAT, "%s is missing or 0", full.text));
    if (value > most)
        STEP(loader, NB_FAIL(NB_ERROR_LIMIT, "%s is %u, past the limit of %u", full.text, value, most));
    return loader->status == NB_OK ? value : 1;
}

float nb_load_positive(nb_loader *loader, const char *key, float fallback) {
    name full = full_key(loader, key);
    float value = fallback;
    STEP(loader, nb_metadata_get_f32(&loader->store->metadata, full.text, &value));
    if (value <= 0)
        STEP(loader, NB_FAIL(NB_ERROR_FORMAT, "%s is missing or not above 0", full.text));
    return value;
}

nb_text nb_load_text(nb_loader *loader, const char *key, const char *fallback) {
    name full = full_key(loader, key);
    nb_text value = nb_text_of(fallback);
    STEP(loader, nb_metadata_get_text(&loader->store->metadata, full.text, &value));
    return value;
}

void nb_load_only(nb_loader *loader, const char *key, uint32_t value) {
    name full = full_key(loader, key);
    uint32_t found = value;
    STEP(loader, nb_metadata_get_u32(&loader->store->metadata, full.text, &found));
    if (found != value)
        STEP(loader, NB_FAIL(NB_ERROR_UNSUPPORTED, "%s is %u; Nibble supports only %u here", full.text, found,
                             value));
}

const nb_tensor *nb_find_weight(const nb_loader *loader, const char *stem) {
    name full = tensor_name(NB_NO_LAYER, stem, "weight");
    return nb_store_find(loader->store, full.text);
}

static nb_status find_tensor(const nb_loader *loader, name full, uint32_t rows, uint32_t columns,
                             const nb_tensor **result) {
    const nb_tensor *tensor = nb_store_find(loader->store, full.text);
    if (!tensor)
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s is missing", full.text);
    if (!tensor->supported || tensor->rows.type == NB_MXFP4)
        return NB_FAIL(
            NB_ERROR_UNSUPPORTED,
            "tensor %s has type %s; Nibble runs Q4_K, Q5_K, Q6_K, Q8_0, Q5_0, Q4_0, Q4_1, F16, BF16 and F32",
            full.text, tensor->type_name);
    if (tensor->rows.rows != rows || tensor->rows.columns != columns || tensor->rows.experts != 1)
        return NB_FAIL(NB_ERROR_FORMAT,
                       "tensor %s is %" PRIu64 " x %u, but the model's settings need %u x %u", full.text,
                       (uint64_t)tensor->rows.rows * tensor->rows.experts, tensor->rows.columns, rows,
                       columns);
    *result = tensor;
    return NB_OK;
}

static void add_request(nb_loader *loader, request wanted) {
    STEP(loader, nb_buffer_append(&loader->requests, &wanted, sizeof wanted));
}

void nb_want_matrix(nb_loader *loader, int layer, const char *stem, uint32_t rows, uint32_t columns,
                    nb_packed *matrix) {
    const nb_tensor *tensor = NULL;
    STEP(loader, find_tensor(loader, tensor_name(layer, stem, "weight"), rows, columns, &tensor));
    if (tensor)
        *matrix = nb_packed_shape(&tensor->rows);
    add_request(loader, (request){.tensor = tensor, .matrix = matrix});
}

/* Returns the values, which the caller may still change, or NULL after a failure. */
static float *want_values(nb_loader *loader, const nb_tensor *tensor, uint32_t length, const float **vector) {
    float *values = loader->status == NB_OK ? nb_arena_array(&loader->arena, length, sizeof *values) : NULL;
    STEP(loader, values ? NB_OK : NB_ERROR_MEMORY);
    if (values && tensor)
        nb_decode_row(&tensor->rows, 0, values);
    add_request(loader, (request){.tensor = tensor, .vector = vector, .values = values, .length = length});
    return values;
}

static float *want_vector(nb_loader *loader, name full, uint32_t length, const float **vector) {
    const nb_tensor *tensor = NULL;
    STEP(loader, find_tensor(loader, full, 1, length, &tensor));
    return want_values(loader, tensor, length, vector);
}

void nb_want_vector(nb_loader *loader, int layer, const char *stem, uint32_t length, const float **vector) {
    want_vector(loader, tensor_name(layer, stem, "weight"), length, vector);
}

void nb_want_linear(nb_loader *loader, int layer, const char *stem, uint32_t rows, uint32_t columns,
                    nb_linear *linear) {
    nb_want_matrix(loader, layer, stem, rows, columns, &linear->weight);
    name bias = tensor_name(layer, stem, "bias");
    if (nb_store_find(loader->store, bias.text))
        want_vector(loader, bias, rows, &linear->bias);
}

static float linear_rope_factor(nb_loader *loader) {
    nb_text scaling = nb_load_text(loader, "rope.scaling.type", "linear");
    if (nb_text_is(scaling, "none"))
        return 1;
    if (!nb_text_is(scaling, "linear"))
        STEP(loader, NB_FAIL(NB_ERROR_UNSUPPORTED, "rope scaling \"%.*s\" is not supported",
                             (int)NB_MIN(scaling.length, NAME_BYTES), scaling.data));
    return nb_load_positive(loader, "rope.scaling.factor", nb_load_positive(loader, "rope.scale_linear", 1));
}

void nb_want_frequencies(nb_loader *loader, uint32_t head_size, const float **frequencies) {
    if (head_size % 2)
        STEP(loader, NB_FAIL(NB_ERROR_FORMAT, "the head size, %u, is odd", head_size));
    nb_load_only(loader, "rope.dimension_count", head_size);
    double base = nb_load_positive(loader, "rope.freq_base", 10000), factor = linear_rope_factor(loader);
    uint32_t pairs = head_size / 2;
    bool has_divisors = nb_find_weight(loader, "rope_freqs");
    float *values = has_divisors ? want_vector(loader, tensor_name(NB_NO_LAYER, "rope_freqs", "weight"),
                                               pairs, frequencies)
                                 : want_values(loader, NULL, pairs, frequencies);
    for (uint32_t pair = 0; values && pair < pairs; pair++)
        values[pair] = (float)(pow(base, -(double)pair / pairs) / factor / (has_divisors ? values[pair] : 1));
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

static uint64_t placed_bytes(const nb_device *device, const request *wanted) {
    uint64_t bytes =
        wanted->matrix ? device->backend->packed_bytes(wanted->matrix) : wanted->length * sizeof(float);
    return nb_round_up(bytes, NB_DEVICE_ALIGNMENT);
}

nb_status nb_loader_place(nb_loader *loader, nb_device *device, nb_progress progress, nb_memory *memory) {
    size_t count;
    const request *wanted = requests(loader, &count);
    uint64_t total = 0, done = 0;
    for (size_t i = 0; i < count; i++)
        total += placed_bytes(device, &wanted[i]);
    NB_TRY(nb_device_allocate(device, total, memory));
    for (size_t i = 0; i < count; i++) {
        void *place = (char *)memory->data + done;
        if (wanted[i].matrix) {
            wanted[i].matrix->data = place;
            NB_TRY(nb_device_pack(device, &wanted[i].tensor->rows, wanted[i].matrix));
        } else {
            uint64_t bytes = wanted[i].length * sizeof(float);
            *wanted[i].vector = place;
            NB_TRY(nb_device_copy(device, nb_on_device(place, bytes), nb_host(wanted[i].values, bytes)));
        }
        if (wanted[i].tensor)
            nb_store_release(loader->store, wanted[i].tensor);
        done += placed_bytes(device, &wanted[i]);
        if (progress.report && !progress.report(progress.user, "loading", done, total))
            return NB_FAIL(NB_ERROR_CANCELLED, "loading was cancelled");
    }
    return nb_device_wait(device);
}

void nb_loader_free(nb_loader *loader) {
    nb_buffer_free(&loader->requests);
    nb_arena_free(&loader->arena);
}
