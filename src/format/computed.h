/* Tensors that no file holds as they are: repacked, dequantized, or merged with an adapter. Their rows are
 * computed when they are read, so a model is never in memory twice. */
#ifndef NB_FORMAT_COMPUTED_H
#define NB_FORMAT_COMPUTED_H

#include "base/pool.h"
#include "format/store.h"

/* The first member of a struct that holds whatever `compute` needs. */
struct nb_recipe {
    /* Writes `count` rows, which lie in one expert, one after another. Any thread may call it. */
    nb_status (*compute)(const nb_recipe *recipe, uint64_t first, uint32_t count, uint8_t *out);
    uint32_t rows; /* of each expert; nb_tensor_set_recipe sets it */
};

/* ---- Reading ---- */

/* A zeroed one works on the caller's thread. Free its `room`. */
typedef struct nb_reader {
    nb_pool *pool;
    nb_buffer room;
} nb_reader;

/* Gives all the rows of any supported tensor, or some of one expert's. They last until the next call. */
nb_status nb_tensor_read(const nb_tensor *tensor, uint64_t first, uint64_t count, nb_reader *reader,
                         nb_rows *rows);

/* ---- Making them. What these allocate is in `arena`, which must be the store's. ---- */

/* Makes a tensor that has its shape a computed one, which reads no file yet. */
nb_status nb_tensor_set_recipe(nb_tensor *tensor, nb_type type, nb_recipe *recipe);
/* Notes that a computed tensor is made from these, so that releasing it releases them. */
nb_status nb_tensor_add_sources(nb_tensor *tensor, const nb_tensor *sources, size_t count, nb_arena *arena);

/* Leaves `count` rows in each expert of any matrix: row i becomes what was row rows[i], which must exist. */
nb_status nb_tensor_select_rows(nb_tensor *tensor, const uint32_t *rows, uint32_t count, nb_arena *arena);
/* Matrices of one shape as the experts of one tensor. `experts` must be in the arena, and may be changed. */
nb_status nb_tensor_stack(nb_tensor *experts, uint32_t count, nb_arena *arena, nb_tensor *stack);
/* Replaces a tensor by its values as F32 or F16, with the columns in their own order. */
nb_status nb_tensor_expand(nb_tensor *tensor, nb_type type, nb_arena *arena);

/* Writes a row of F32, F16 or Q8_0. Fails for a value that is not finite in that type. */
nb_status nb_encode_row(nb_type type, const float *values, uint32_t count, uint8_t *out);

#endif
