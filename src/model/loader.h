/* A family file says which settings and tensors it wants; the loader checks them against the store, and
 * then places them all in one block of device memory. The first failure sticks, so that a family file
 * reads as a list. */
#ifndef NB_MODEL_LOADER_H
#define NB_MODEL_LOADER_H

#include "backend/device.h"
#include "format/store.h"
#include "model/transformer.h"

typedef struct nb_loader {
    const nb_store *store;
    const char *architecture;
    nb_arena arena;
    nb_buffer requests;
    nb_status status;
} nb_loader;

/* Keys follow the architecture's name. A `fallback` of 0 makes the key required. */
uint32_t nb_load_count(nb_loader *loader, const char *key, uint32_t fallback, uint32_t most);
float nb_load_positive(nb_loader *loader, const char *key, float fallback);
nb_text nb_load_text(nb_loader *loader, const char *key, const char *fallback);
/* Refuses the key unless it is absent or has the one value that we run. */
void nb_load_only(nb_loader *loader, const char *key, uint32_t value);

enum { NB_NO_LAYER = -1 };

/* Names are GGUF's, without "blk.N." and ".weight". */
const nb_tensor *nb_find_weight(const nb_loader *loader, const char *name);
void nb_want_matrix(nb_loader *loader, int layer, const char *name, uint32_t rows, uint32_t columns,
                    nb_packed *matrix);
void nb_want_linear(nb_loader *loader, int layer, const char *name, uint32_t rows, uint32_t columns,
                    nb_linear *linear);
void nb_want_vector(nb_loader *loader, int layer, const char *name, uint32_t length, const float **vector);
/* The rotation frequencies, from the rope settings and the rope_freqs tensor. */
void nb_want_frequencies(nb_loader *loader, uint32_t head_size, const float **frequencies);

/* Fails if the store holds a tensor that nobody wanted. */
nb_status nb_loader_check(nb_loader *loader);
nb_status nb_loader_place(nb_loader *loader, nb_device *device, nb_progress progress, nb_memory *memory);
void nb_loader_free(nb_loader *loader);

/* The families. Each allocates model->layers with calloc. */
void nb_describe_llama(nb_loader *loader, nb_transformer *model);

#endif
