/* A back end is this table. Its functions are called with the device's lock held. */
#ifndef NB_BACKEND_BACKEND_H
#define NB_BACKEND_BACKEND_H

#include "backend/ops.h"

enum { NB_DESCRIPTION_BYTES = 320, NB_MAX_LENT_BYTES = 256 };

typedef struct nb_program {
    const nb_op *ops;
    size_t count;
    void *workspace; /* the largest workspace_bytes of its operations */
    bool repeats;    /* it will run many times, so recording it pays */
    void *recording; /* the back end's own, freed by `forget` */
} nb_program;

typedef struct nb_backend {
    const char *name;
    bool uses_host_memory;
    /* For selected logits, a matrix's data may be the caller's own F16 rows: aligned, and of whole groups. */
    bool selects_in_place;
    const char *automatic_variant; /* what "auto" asks it for; may be NULL */
    /* `variant` is what followed the colon in the device's name, or NULL. */
    nb_status (*open)(const char *variant, uint32_t threads, void **state, char *description);
    void (*close)(void *state);

    nb_status (*allocate)(void *state, uint64_t bytes, void **memory); /* zeroed */
    void (*free)(void *state, void *memory, uint64_t bytes);
    /* These two may be NULL. The host's own limit is applied afterwards. */
    nb_status (*free_memory)(void *state, nb_free_memory *memory);
    uint64_t (*max_allocation)(const void *state);
    /* Host memory at either end is free for reuse on return. */
    nb_status (*copy)(void *state, void *to, const void *from, uint64_t bytes, bool to_host);
    /* May be NULL. Puts a copy of a few bytes where the device can read them until the call has run, which is
     * quicker than allocating and copying. */
    nb_status (*lend)(void *state, const void *from, uint64_t bytes, const void **address);
    nb_status (*wait)(void *state);
    /* Reads memory as fast as it can, to measure the bandwidth. */
    nb_status (*scan)(void *state, const void *memory, uint64_t bytes);

    /* The other functions only ever see matrices of a layout that this accepts. */
    bool (*supports)(nb_layout layout);
    uint64_t (*packed_bytes)(const nb_packed *matrix);
    /* A back end that keeps weights in pieces apart from matrix->data has these three, and others none.
     * `pieces_cost` is the memory taken by the pieces of all the matrices in one allocation, from their sum.
     * To share that memory, each matrix is reserved before any is packed; `left` is the piece_bytes of this
     * one and those after it. A matrix that is alone in its allocation need not be reserved. */
    uint64_t (*piece_bytes)(const void *state, const nb_packed *matrix);
    uint64_t (*pieces_cost)(uint64_t bytes);
    nb_status (*reserve)(void *state, const nb_packed *matrix, uint64_t left);
    /* Fills matrix->data, which starts as zeros. */
    nb_status (*pack)(void *state, const nb_rows *source, const nb_packed *matrix);

    /* Enough for any number of rows up to `rows`. */
    uint64_t (*workspace_bytes)(const nb_op *op, uint32_t rows);
    nb_status (*run)(void *state, nb_program *program, const nb_step *step);
    void (*forget)(void *state, nb_program *program); /* may be NULL */
    bool quantizes_cache;                             /* it has every nb_cache_type, and not only f16 */
} nb_backend;

extern const nb_backend nb_reference_backend;
extern const nb_backend nb_cpu_backend;
extern const nb_backend nb_cuda_backend;
extern const nb_backend nb_webgpu_backend;

#endif
