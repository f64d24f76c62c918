/* The metadata and tensors of one or more mapped files. Every tensor lies whole inside its file. */
#ifndef NB_FORMAT_STORE_H
#define NB_FORMAT_STORE_H

#include "base/mapping.h"
#include "format/metadata.h"
#include "quant/rows.h"

enum { NB_MAX_RANK = 8, NB_MAX_TENSORS = 1 << 18, NB_MAX_FILES = 4096 };

typedef struct nb_recipe nb_recipe;

typedef struct nb_tensor {
    const char *name;
    const char *type_name;
    bool supported; /* false for a type that Nibble cannot compute with; `rows` is then not set */
    uint32_t rank;
    uint64_t shape[NB_MAX_RANK]; /* the row length first; 1 from `rank` on */
    const uint8_t *data;
    uint64_t bytes;
    nb_rows rows; /* a vector is one row */
    /* If set, the tensor is a view into these runs of bytes, and only `rows` can read it. */
    const nb_mapping *runs;
    uint32_t run_count;
    /* If set, the rows are computed from the runs, and only nb_tensor_read gives them: see computed.h. */
    const nb_recipe *recipe;
    /* If set, column j of `rows` multiplies input input_order[j]. */
    const uint32_t *input_order;
} nb_tensor;

/* The bytes that a tensor is read from, whether or not it is a view. */
static inline uint32_t nb_tensor_run_count(const nb_tensor *tensor) {
    return tensor->run_count ? tensor->run_count : 1;
}

static inline nb_mapping nb_tensor_run(const nb_tensor *tensor, uint32_t index) {
    return tensor->run_count ? tensor->runs[index] : (nb_mapping){tensor->data, tensor->bytes};
}

/* A zeroed nb_store is empty and ready. */
typedef struct nb_store {
    nb_metadata metadata;
    nb_buffer tensors;         /* of nb_tensor */
    nb_buffer mappings;        /* of nb_mapping */
    const nb_tensor **by_name; /* sorted by nb_store_index */
    size_t indexed;
    const char *packing; /* the format's name, if a checkpoint has codes that must not be rounded again */
    uint32_t threads;    /* that may compute its tensors; 0 for all cores */
} nb_store;

size_t nb_store_count(const nb_store *store);
const nb_tensor *nb_store_at(const nb_store *store, size_t index);
/* NULL if absent. */
const nb_tensor *nb_store_find(const nb_store *store, const char *name);
/* One of the store's tensors, to be changed in all but its name. */
nb_tensor *nb_store_change(nb_store *store, const nb_tensor *tensor);
/* Takes a tensor that has been copied out of resident memory. */
void nb_store_release(const nb_store *store, const nb_tensor *tensor);
/* The same for part of one. */
void nb_store_release_bytes(const nb_store *store, const void *start, size_t bytes);
/* The tensors of a GGUF file's store replace those of `store`, which keeps its metadata. Close both. */
nb_status nb_store_take_tensors(nb_store *store, nb_store *from);
/* The files of `from` become the store's. Close both. */
nb_status nb_store_take_files(nb_store *store, nb_store *from);
/* Passes on the status of work that read the store, unless one of its files has changed meanwhile. */
nb_status nb_store_check(const nb_store *store, nb_status status);
size_t nb_store_file_count(const nb_store *store);
/* NULL for an empty file. */
const char *nb_store_path(const nb_store *store, size_t index);
/* The weights in the tensors that Nibble can compute with. */
uint64_t nb_store_parameters(const nb_store *store);
void nb_store_close(nb_store *store);

/* ---- For readers ---- */

/* The mapping lasts as long as the store. */
nb_status nb_store_map(nb_store *store, const char *path, nb_mapping *mapping);
/* The name must last as long as the store. Nothing is found until nb_store_index is called again. */
nb_status nb_store_add(nb_store *store, nb_tensor tensor);
/* Fails if two tensors have one name. */
nb_status nb_store_index(nb_store *store);

/* The product of the dimensions after the first; it saturates. */
uint64_t nb_tensor_row_count(const nb_tensor *tensor);
/* Makes a tensor that has its shape and data a supported one. */
nb_status nb_tensor_set_rows(nb_tensor *tensor, nb_type type, uint64_t row_stride);
/* Points a tensor that has its size at `offset` in `region`, if it fits there. `*claimed` adds up the
 * sizes, so that tensors laid over each other cannot make a small file a large model. */
nb_status nb_tensor_place(nb_tensor *tensor, nb_mapping region, uint64_t offset, uint64_t *claimed);

#endif
