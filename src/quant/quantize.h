/* Turns floats into blocks. The bytes are the same on every machine. */
#ifndef NB_QUANT_QUANTIZE_H
#define NB_QUANT_QUANTIZE_H

#include "base/pool.h"
#include "quant/rows.h"

/* Writes rows `first` to `first + count` of F32, F16 or BF16 weights as Q4_K, Q6_K or Q8_0, with
 * nb_trimmed_row_bytes for each. Fails for a weight that is not finite or that no block can hold. */
nb_status nb_quantize_rows(nb_pool *pool, const nb_rows *rows, uint64_t first, size_t count, nb_type type,
                           uint8_t *out);

/* One block from its first `count` values; the rest of `values` must be zeros. */
void nb_quantize_q4_k(const float *values, uint32_t count, nb_block_q4_k *block);
void nb_quantize_q6_k(const float *values, uint32_t count, nb_block_q6_k *block);

#endif
