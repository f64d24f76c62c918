/* The metadata and tensors of one or more mapped files. Every tensor lies whole inside its file. */
#ifndef NB_FORMAT_STORE_H
#define NB_FORMAT_STORE_H

#include "format/metadata.h"
#include "quant/rows.h"

enum { NB_MAX_RANK = 4 };

typedef struct nb_tensor {
    const char *name;
    const char *type_name;
    bool supported; /* false for a type that Nibble cannot compute with; `rows` is then not set */
    uint32_t rank;
    uint64_t shape[NB_MAX_RANK]; /* the row length first */
    const uint8_t *data;
    uint64_t bytes;
    nb_rows rows; /* a vector is one row */
} nb_tensor;

/* A zeroed nb_store is empty and ready. */
typedef struct nb_store {
    nb_metadata metadata;
    nb_buffer tensors;  /* of nb_tensor */
    nb_buffer mappings; /* of nb_mapping */
} nb_store;

size_t nb_store_count(const nb_store *store);
const nb_tensor *nb_store_at(const nb_store *store, size_t index);
/* NULL if absent. */
const nb_tensor *nb_store_find(const nb_store *store, const char *name);
/* Takes a tensor that has been copied out of resident memory. */
void nb_store_release(const nb_store *store, const nb_tensor *tensor);
void nb_store_close(nb_store *store);

#endif
