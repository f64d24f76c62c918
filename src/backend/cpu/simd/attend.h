/* Attention for four query heads at once, a page at a time, with a running softmax.
 *
 *   keys of a page    [head size][32 tokens]   a lane is a token, so scores need no horizontal sum
 *   values of a page  [32 tokens][head size]   a lane is an output column
 *
 * Each converted vector serves four queries. Pages start at absolute positions and a masked key adds an
 * exact zero, so a query's result does not depend on its companions. */
#include <float.h>
#include <math.h>

typedef struct softmax_state {
    float largest;
    floats total;
    float output[NB_MAX_HEAD_SIZE];
} softmax_state;

/* out[q][c] = out[q][c] * keep[q] + sum over k of factors[q][k] * rows[k][c], for 2 * LANES columns. */
NB_INLINE void add_products(float *const *out, size_t column, const float *keep, const float *const *factors,
                            const uint16_t *rows, size_t row_stride, size_t row_count) {
    floats sums[NB_QUERY_BLOCK][2];
    UNROLL for (size_t q = 0; q < NB_QUERY_BLOCK; q++) {
        sums[q][0] = keep ? load_floats(out[q] + column) * keep[q] : splat(0);
        sums[q][1] = keep ? load_floats(out[q] + column + LANES) * keep[q] : splat(0);
    }
    for (size_t k = 0; k < row_count; k++) {
        floats left = load_halves(rows + k * row_stride + column);
        floats right = load_halves(rows + k * row_stride + column + LANES);
        UNROLL for (size_t q = 0; q < NB_QUERY_BLOCK; q++) {
            sums[q][0] = multiply_add(left, splat(factors[q][k]), sums[q][0]);
            sums[q][1] = multiply_add(right, splat(factors[q][k]), sums[q][1]);
        }
    }
    UNROLL for (size_t q = 0; q < NB_QUERY_BLOCK; q++) {
        store_floats(out[q] + column, sums[q][0]);
        store_floats(out[q] + column + LANES, sums[q][1]);
    }
}

/* Turns a page's scores into weights, and returns the factor for what was summed before. */
NB_INLINE float weigh_page(const nb_attention_op *op, uint32_t first_key, uint32_t position, float *scores,
                           softmax_state *state) {
    uint32_t oldest = nb_first_key(op, position);
    if (first_key < oldest || first_key + NB_PAGE_TOKENS - 1 > position)
        for (uint32_t j = 0; j < NB_PAGE_TOKENS; j++)
            scores[j] = first_key + j < oldest || first_key + j > position ? -INFINITY : scores[j];
    ints above = {0};
    UNROLL for (size_t j = 0; j < NB_PAGE_TOKENS; j += LANES) {
        above |= load_floats(scores + j) > state->largest;
    }
    int32_t any_above = 0;
    _Pragma("GCC unroll 1") for (int j = 0; j < LANES; j++) {
        any_above |= above[j];
    }
    float keep = 1;
    if (any_above) {
        float before = state->largest;
        for (size_t j = 0; j < NB_PAGE_TOKENS; j++)
            state->largest = NB_MAX(scores[j], state->largest);
        keep = exponential(splat((before - state->largest) * op->scale))[0];
        state->total *= keep;
    }
    UNROLL for (size_t j = 0; j < NB_PAGE_TOKENS; j += LANES) {
        floats weights = exponential((load_floats(scores + j) - state->largest) * op->scale);
        state->total += weights;
        store_floats(scores + j, weights);
    }
    return keep;
}

static void attend(const nb_attention_op *op, const nb_query_block *block) {
    size_t padded = nb_padded_head_size(op->head_size);
    softmax_state states[NB_QUERY_BLOCK];
    float page_scores[NB_QUERY_BLOCK][NB_PAGE_TOKENS], keep[NB_QUERY_BLOCK];
    float *scores[NB_QUERY_BLOCK], *outputs[NB_QUERY_BLOCK];
    const float *queries[NB_QUERY_BLOCK];
    for (size_t q = 0; q < NB_QUERY_BLOCK; q++) {
        states[q].largest = -FLT_MAX / 2;
        states[q].total = splat(0);
        outputs[q] = memset(states[q].output, 0, padded * sizeof(float));
        scores[q] = page_scores[q];
        queries[q] = op->queries + block->offsets[q];
    }
    uint32_t last = block->positions[NB_QUERY_BLOCK - 1];
    for (uint32_t page = nb_first_key(op, block->positions[0]) / NB_PAGE_TOKENS;
         page <= last / NB_PAGE_TOKENS; page++) {
        const uint16_t *keys = nb_page_keys(op, block->pages[block->page_table + page], block->kv_head);
        const uint16_t *values = keys + NB_PAGE_TOKENS * padded;
        uint32_t first_key = page * NB_PAGE_TOKENS;
        for (size_t j = 0; j < NB_PAGE_TOKENS; j += (size_t)2 * LANES)
            add_products(scores, j, NULL, queries, keys, NB_PAGE_TOKENS, op->head_size);
        for (size_t q = 0; q < NB_QUERY_BLOCK; q++)
            keep[q] = weigh_page(op, first_key, block->positions[q], scores[q], &states[q]);
        for (size_t column = 0; column < op->head_size; column += (size_t)2 * LANES)
            add_products(outputs, column, keep, (const float *const *)scores, values, padded,
                         NB_MIN(last + 1 - first_key, NB_PAGE_TOKENS));
    }
    for (size_t q = 0; q < NB_QUERY_BLOCK; q++) {
        float inverse =
            1 / (sum_lanes(states[q].total) + expf(block->sinks[q] - states[q].largest * op->scale));
        for (size_t column = 0; column < op->head_size; column++)
            op->output[block->offsets[q] + column] = states[q].output[column] * inverse;
    }
}
