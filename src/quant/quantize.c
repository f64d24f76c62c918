#include "quant/quantize.h"

#include "base/error.h"
#include "quant/quantize_search.h"

#include <stdatomic.h>

/* Q4_K's lowest offset is 63 times the largest half. */
#define LARGEST_WEIGHT 4e6F

typedef struct job {
    const nb_rows *rows;
    uint64_t first;
    nb_type type;
    uint8_t *out;
    atomic_bool bad_weight;
} job;

static void quantize_q8_0(const float *values, nb_block_q8_0 *block) {
    float largest = 0;
    for (int j = 0; j < NB_GROUP; j++)
        largest = NB_MAX(fabsf(values[j]), largest);
    float inverse = nb_inverse(nb_store_half_above(largest / 127, block->scale));
    for (int j = 0; j < NB_GROUP; j++)
        block->codes[j] = (int8_t)nb_nearest(values[j] * inverse, -127, 127);
}

static bool load_block(const nb_rows *rows, uint64_t row, uint64_t column, uint32_t count, float *values) {
    nb_rows part = *rows;
    part.data += column * rows->column_stride;
    part.columns = count;
    nb_decode_row(&part, row, values);
    uint32_t good = 0;
    for (uint32_t j = 0; j < count; j++)
        good += fabsf(values[j]) <= LARGEST_WEIGHT;
    return good == count;
}

static void quantize_row(void *context, size_t index) {
    job *work = context;
    uint32_t columns = work->rows->columns;
    uint8_t *out = work->out + index * nb_trimmed_row_bytes(work->type, columns);
    for (uint64_t column = 0; column < columns; column += NB_SUPER_BLOCK) {
        uint32_t count = (uint32_t)NB_MIN(columns - column, NB_SUPER_BLOCK);
        float values[NB_SUPER_BLOCK] = {0};
        if (!load_block(work->rows, work->first + index, column, count, values)) {
            work->bad_weight = true;
            return;
        }
        union {
            nb_block_q4_k q4_k;
            nb_block_q6_k q6_k;
            nb_block_q8_0 q8_0[NB_GROUPS_PER_SUPER_BLOCK];
        } block;
        if (work->type == NB_Q4_K)
            nb_quantize_q4_k(values, count, &block.q4_k);
        else if (work->type == NB_Q6_K)
            nb_quantize_q6_k(values, count, &block.q6_k);
        else
            for (uint32_t first = 0; first < count; first += NB_GROUP)
                quantize_q8_0(values + first, &block.q8_0[first / NB_GROUP]);
        size_t bytes = nb_trimmed_row_bytes(work->type, count);
        memcpy(out, &block, bytes);
        out += bytes;
    }
}

nb_status nb_quantize_rows(nb_pool *pool, const nb_rows *rows, uint64_t first, size_t count, nb_type type,
                           uint8_t *out) {
    job work = {rows, first, type, out, false};
    nb_pool_run(pool, count, quantize_row, &work);
    if (work.bad_weight)
        return NB_FAIL(NB_ERROR_FORMAT, "a weight is NaN, infinite or beyond 4 million");
    return NB_OK;
}
