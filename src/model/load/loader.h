/* A family file says which settings and tensors it wants; the loader checks them against the store, and lists
 * them for place.h. Until they are placed, a vector's pointer is to host memory. The first failure sticks, so
 * that a family file reads as a list. */
#ifndef NB_MODEL_LOAD_LOADER_H
#define NB_MODEL_LOAD_LOADER_H

#include "base/error.h"
#include "format/store.h"
#include "model/name.h"
#include "model/transformer.h"

typedef struct nb_wanted {
    const nb_tensor *tensor; /* NULL for values that were computed */
    const nb_tensor *part;   /* what `matrix` gets of it */
    nb_packed *matrix;       /* one of these three is where it goes, if it goes to the device */
    const float **vector;
    const uint32_t **input_order;
    const void *values; /* of a vector or an order, 4 bytes each */
    uint64_t length;
} nb_wanted;

typedef struct nb_loader {
    const nb_store *store;
    const char *architecture;
    nb_arena arena;
    nb_buffer requests; /* of nb_wanted */
    nb_status status;
} nb_loader;

static inline nb_wanted *nb_wanted_list(const nb_loader *loader, size_t *count) {
    *count = loader->requests.length / sizeof(nb_wanted);
    return (nb_wanted *)loader->requests.data;
}

/* Runs `call` unless something has failed already. */
#define NB_STEP(loader, call) ((loader)->status = (loader)->status == NB_OK ? (call) : (loader)->status)

/* ---- Settings (settings.c). Keys follow the architecture's name. ---- */

const nb_value *nb_find_setting(const nb_loader *loader, const char *key);
/* A number, or with a layer one item of an array. It may be 0. */
uint32_t nb_load_number(nb_loader *loader, int layer, const char *key, uint32_t fallback, uint32_t max);
/* The same, but above 0: a `fallback` of 0 makes the key required. Returns 1 after a failure. */
uint32_t nb_load_count(nb_loader *loader, int layer, const char *key, uint32_t fallback, uint32_t max);
float nb_load_real(nb_loader *loader, const char *key, float fallback);
float nb_load_positive(nb_loader *loader, const char *key, float fallback);
nb_text nb_load_text(nb_loader *loader, const char *key, const char *fallback);
/* Refuses the key unless it is absent or has the one value that we run. */
void nb_load_only(nb_loader *loader, const char *key, uint32_t value);

/* ---- Tensors (loader.c). Names are GGUF's, without "blk.N." and ".weight". ---- */

const nb_tensor *nb_find_weight(const nb_loader *loader, int layer, const char *name);
const nb_tensor *nb_find_bias(const nb_loader *loader, int layer, const char *name);
void nb_want_matrix(nb_loader *loader, int layer, const char *name, nb_packed shape, nb_packed *matrix);
/* Of a matrix of that shape, if it has one. */
void nb_want_bias(nb_loader *loader, int layer, const char *name, nb_packed shape, nb_linear *linear);
/* With its bias and its order of inputs, if it has them. */
void nb_want_linear(nb_loader *loader, int layer, const char *name, nb_packed shape, nb_linear *linear);
/* The same for some rows of a tensor that has the shape `whole`. In each expert, row i of the result and of
 * its bias is stored row rows[i]. */
void nb_want_rows(nb_loader *loader, int layer, const char *name, nb_packed whole, const uint32_t *rows,
                  uint32_t count, nb_linear *linear);
/* With a NULL name the values start as zeros; with a NULL `vector` they stay on the host. Returns the host's
 * copy, which the caller may still change, or NULL after a failure. */
float *nb_want_vector(nb_loader *loader, int layer, const char *name, uint32_t length, const float **vector);
/* The same for a layer's small tensor of any shape. Here `name` has its ending, if the tensor has one. */
float *nb_want_floats(nb_loader *loader, int layer, const char *name, nb_packed shape, const float **vector);
/* Counts a tensor, which may be NULL, as known, though it goes to no device. */
void nb_leave_tensor(nb_loader *loader, const nb_tensor *tensor);

static inline nb_packed nb_shape(uint32_t rows, uint32_t columns) {
    return (nb_packed){.rows = rows, .columns = columns, .experts = 1};
}

/* Fails if the store holds a tensor that nobody wanted. */
nb_status nb_loader_check(nb_loader *loader);
/* What a row of a wanted matrix takes in its file; 0 for a matrix that was not wanted. */
uint64_t nb_stored_row_bytes(const nb_loader *loader, const nb_packed *matrix);
void nb_loader_free(nb_loader *loader);

#endif
