/* Attention for a block of query heads, a page at a time, with a running softmax.
 *
 *   keys of a page    [head size][32 tokens]   a lane is a token, so scores need no horizontal sum
 *   values of a page  [32 tokens][head size]   a lane is an output column
 *
 * A page stays in the L1 cache for the whole block, and each converted vector serves a team of up to eight
 * queries. Pages start at absolute positions and a masked key adds an exact zero, so a query's result does
 * not depend on its companions. Pages of codes take the same course, with cache_codes.h's products. */
#include "backend/cpu/simd/cache_codes.h"

#include <float.h>
#include <math.h>

enum { TEAM = REGISTERS / 4 };

/* A query's scores for a page, or a group of its values. */
typedef float factor_run[NB_PAGE_TOKENS];
static_assert((int)NB_PAGE_TOKENS == NB_GROUP, "both are read by one loop");

typedef struct page_job {
    const nb_attention_op *op;
    const nb_query_block *block;
    size_t padded;
    uint32_t first_key;
    const uint16_t *keys;
    const uint16_t *next_keys; /* to be fetched meanwhile */
    nb_softmax_sums *sums;
    floats totals[NB_BLOCK_QUERIES];
    union { /* [group][query] */
        factor_run queries[NB_BLOCK_VALUES / NB_GROUP];
        pair_run rounded_queries[NB_BLOCK_VALUES / NB_GROUP];
    };
    /* Codes are multiplied as they are stored, and their centre is taken away afterwards. */
    float query_steps[NB_BLOCK_QUERIES];
    float score_starts[NB_BLOCK_QUERIES];
    floats weight_sums[NB_BLOCK_QUERIES]; /* of weights times their values' scales */
} page_job;

/* sums[q][c] += sum over k of factors[q][k] * rows[k][c], for 2 * LANES columns. */
NB_INLINE void add_products(size_t team, floats (*sums)[2], factor_run *factors, const uint16_t *rows,
                            const uint16_t *later_rows, size_t row_stride, size_t row_count) {
    _Pragma("GCC unroll 2") for (size_t k = 0; k < row_count; k++) {
        __builtin_prefetch(later_rows + k * row_stride, 0, 2);
        floats left = load_halves(rows + k * row_stride), right = load_halves(rows + k * row_stride + LANES);
        UNROLL for (size_t q = 0; q < team; q++) {
            sums[q][0] = multiply_add(left, splat(factors[q][k]), sums[q][0]);
            sums[q][1] = multiply_add(right, splat(factors[q][k]), sums[q][1]);
        }
    }
}

/* Maps floats to integers of the same order, and back. */
NB_INLINE ints ordered(ints bits) {
    return bits ^ (ints)((words)(bits >> 31) >> 1);
}

/* The scores have yet to be scaled, so the cap is divided by the scale. */
static void cap_scores(const nb_attention_op *op, float *scores) {
    float cap = op->softcap / op->scale;
    UNROLL for (size_t j = 0; j < NB_PAGE_TOKENS; j += LANES) {
        floats score = load_floats(scores + j);
        floats decay = exponential((floats)((words)(score * (2 / cap)) | 0x80000000));
        store_floats(scores + j, choose(score < 0, splat(-cap), splat(cap)) * (1 - decay) / (1 + decay));
    }
}

/* Turns a page's scores into weights, and returns the factor for what was summed before. */
NB_INLINE float weigh_page(page_job *job, size_t query, float *scores) {
    uint32_t position = job->block->positions[query], oldest = nb_first_key(job->op, position);
    uint32_t first_key = job->first_key;
    if (job->op->softcap > 0)
        cap_scores(job->op, scores);
    if (first_key < oldest || first_key + NB_PAGE_TOKENS - 1 > position)
        for (uint32_t j = 0; j < NB_PAGE_TOKENS; j++)
            scores[j] = first_key + j < oldest || first_key + j > position ? -INFINITY : scores[j];
    float before = job->sums->largest[query], scale = job->op->scale, keep = 1;
    floats largest = splat(before);
    ints above = {0};
    UNROLL for (size_t j = 0; j < NB_PAGE_TOKENS; j += LANES) {
        above |= load_floats(scores + j) > largest;
    }
    if (any_set(above)) {
        ints top = ordered((ints)load_words(scores));
        UNROLL for (size_t j = LANES; j < NB_PAGE_TOKENS; j += LANES) {
            top = larger_ints(top, ordered((ints)load_words(scores + j)));
        }
        largest = (floats)ordered(largest_lane(top) + (ints){0});
        job->sums->largest[query] = largest[0];
        keep = exponential((before - largest) * scale)[0];
    }
    floats total = job->totals[query] * keep;
    UNROLL for (size_t j = 0; j < NB_PAGE_TOKENS; j += LANES) {
        floats weights = exponential((load_floats(scores + j) - largest) * scale);
        total += weights;
        store_floats(scores + j, weights);
    }
    job->totals[query] = total;
    return keep;
}

NB_INLINE void attend_team(page_job *job, size_t first, size_t team) {
    const nb_attention_op *op = job->op;
    uint32_t last = job->block->positions[first + team - 1];
    if (last < job->first_key)
        return;
    _Alignas(NB_LINE_BYTES) factor_run scores[TEAM];
    floats sums[TEAM][2];
    NO_UNROLL for (size_t j = 0; j < NB_PAGE_TOKENS; j += (size_t)2 * LANES) {
        UNROLL for (size_t q = 0; q < team; q++) {
            sums[q][0] = sums[q][1] = splat(0);
        }
        NO_UNROLL for (size_t group = 0; group < nb_group_count(op->head_size); group++) {
            size_t at = group * NB_GROUP * NB_PAGE_TOKENS + j;
            add_products(team, sums, job->queries + group * job->block->count + first, job->keys + at,
                         job->next_keys + at, NB_PAGE_TOKENS,
                         NB_MIN(op->head_size - group * NB_GROUP, NB_GROUP));
        }
        UNROLL for (size_t i = 0; i < 2 * team; i++) {
            store_floats(scores[i / 2] + j + i % 2 * LANES, sums[i / 2][i % 2]);
        }
    }
    float keep[TEAM];
    NO_UNROLL for (size_t q = 0; q < team; q++) {
        keep[q] = weigh_page(job, first + q, scores[q]);
    }
    size_t padded = job->padded, values = NB_PAGE_TOKENS * padded;
    for (size_t column = 0; column < op->head_size; column += (size_t)2 * LANES) {
        float *outputs = job->sums->values + first * padded + column;
        UNROLL for (size_t i = 0; i < 2 * team; i++) {
            sums[i / 2][i % 2] = load_floats(outputs + i / 2 * padded + i % 2 * LANES) * keep[i / 2];
        }
        add_products(team, sums, scores, job->keys + values + column, job->next_keys + values + column,
                     padded, NB_MIN(last + 1 - job->first_key, NB_PAGE_TOKENS));
        UNROLL for (size_t i = 0; i < 2 * team; i++) {
            store_floats(outputs + i / 2 * padded + i % 2 * LANES, sums[i / 2][i % 2]);
        }
    }
}

NB_INLINE void score_codes(page_job *job, nb_cache_type type, size_t first, size_t team, factor_run *scores) {
    coded_page page = coded_page_at(type, job->padded, job->keys);
    ptrdiff_t ahead = (job->next_keys - job->keys) / 2;
    uint32_t bits = nb_key_bits(type);
    NO_UNROLL for (size_t j = 0; j < NB_PAGE_TOKENS; j += (size_t)2 * LANES) {
        ints sums[TEAM][2];
        clear_sums(team, sums);
        NO_UNROLL for (size_t group = 0; group < job->padded / NB_GROUP; group++) {
            pair_run *queries = job->rounded_queries + group * job->block->count + first;
            const uint32_t *codes = page.keys + group * bits * NB_PAGE_TOKENS + j;
            if (bits == 8)
                add_byte_products(team, sums, queries, codes, NB_PAGE_TOKENS, ahead);
            else
                add_five_bit_products(team, sums, queries, codes, ahead);
        }
        floats left = load_halves(page.key_scales + j), right = load_halves(page.key_scales + j + LANES);
        UNROLL for (size_t q = 0; q < team; q++) {
            floats step = splat(job->query_steps[first + q]), start = splat(job->score_starts[first + q]);
            store_floats(scores[q] + j, multiply_add(to_floats(sums[q][0]), step, start) * left);
            store_floats(scores[q] + j + LANES, multiply_add(to_floats(sums[q][1]), step, start) * right);
        }
    }
    UNROLL for (size_t q = 0; q < team; q++) {
        floats anchor = splat(scores[q][0]);
        UNROLL for (size_t j = 0; j < NB_PAGE_TOKENS; j += LANES) {
            store_floats(scores[q] + j,
                         multiply_add(load_halves(page.shares + j), anchor, load_floats(scores[q] + j)));
        }
    }
}

/* Multiplies weights by their values' scales, and rounds them. Returns their step. */
NB_INLINE float round_weights(page_job *job, size_t query, const uint16_t *scales, float keep, float *weights,
                              pair_run rounded) {
    UNROLL for (size_t j = 0; j < NB_PAGE_TOKENS; j += LANES) {
        floats weight = load_floats(weights + j); /* a masked key's scale may be anything */
        store_floats(weights + j, choose(weight == 0, weight, weight * load_halves(scales + j)));
    }
    float step = short_step(weights, NB_PAGE_TOKENS);
    job->weight_sums[query] = job->weight_sums[query] * keep + round_to_shorts(weights, step, rounded) * step;
    return step;
}

NB_INLINE void attend_team_to_codes(page_job *job, nb_cache_type type, size_t first, size_t team) {
    if (job->block->positions[first + team - 1] < job->first_key)
        return;
    size_t padded = job->padded;
    coded_page page = coded_page_at(type, padded, job->keys);
    ptrdiff_t ahead = (job->next_keys - job->keys) / 2;
    __builtin_prefetch(page.key_scales + 2 * ahead, 0, 2);
    __builtin_prefetch(page.shares + 2 * ahead, 0, 2);
    __builtin_prefetch(page.value_scales + 2 * ahead, 0, 2);
    _Alignas(NB_LINE_BYTES) factor_run scores[TEAM];
    score_codes(job, type, first, team, scores);

    _Alignas(NB_LINE_BYTES) pair_run weights[TEAM];
    float keep[TEAM], steps[TEAM];
    NO_UNROLL for (size_t q = 0; q < team; q++) {
        keep[q] = weigh_page(job, first + q, scores[q]);
    }
    NO_UNROLL for (size_t q = 0; q < team; q++) {
        steps[q] = round_weights(job, first + q, page.value_scales, keep[q], scores[q], weights[q]);
    }

    float *outputs = job->sums->values + first * padded;
    for (size_t column = 0; column < padded; column += (size_t)2 * LANES) {
        ints sums[TEAM][2];
        clear_sums(team, sums);
        const uint32_t *codes = page.values + column * nb_value_bits(type);
        if (nb_value_bits(type) == 8)
            add_byte_products(team, sums, weights, codes, (size_t)2 * LANES, ahead);
        else
            add_nibble_products(team, sums, weights, codes, ahead);
        UNROLL for (size_t q = 0; q < team; q++) {
            float *left = outputs + q * padded + column, *right = left + LANES;
            floats step = splat(steps[q]), kept = splat(keep[q]);
            store_floats(left, multiply_add(load_floats(left), kept, to_floats(sums[q][0]) * step));
            store_floats(right, multiply_add(load_floats(right), kept, to_floats(sums[q][1]) * step));
        }
    }
}

NB_INLINE void attend_page(page_job *job, nb_cache_type type) {
    size_t first = 0;
    UNROLL for (size_t halvings = 0; TEAM >> halvings; halvings++) {
        for (size_t team = TEAM >> halvings; first + team <= job->block->count; first += team) {
            if (type == NB_CACHE_F16)
                attend_team(job, first, team);
            else
                attend_team_to_codes(job, type, first, team);
        }
    }
}

static void attend_f16_page(page_job *job) {
    attend_page(job, NB_CACHE_F16);
}

static void attend_q8_page(page_job *job) {
    attend_page(job, NB_CACHE_Q8);
}

static void attend_q4_page(page_job *job) {
    attend_page(job, NB_CACHE_Q4);
}

static void (*const page_kernels[NB_CACHE_TYPES])(page_job *) = {attend_f16_page, attend_q8_page,
                                                                 attend_q4_page};

static void copy_query(page_job *job, size_t q) {
    const nb_attention_op *op = job->op;
    for (size_t group = 0; group < nb_group_count(op->head_size); group++) {
        floats values[GROUP_VECTORS];
        load_group(NB_F32, op->queries + job->block->offsets[q], op->head_size, group * NB_GROUP, values);
        memcpy(job->queries[group * job->block->count + q], values, sizeof values);
    }
}

static void round_query(page_job *job, size_t q) {
    const nb_attention_op *op = job->op;
    float query[NB_MAX_HEAD_SIZE];
    to_cache_basis(op->queries + job->block->offsets[q], op->head_size, 1, query);
    float step = short_step(query, job->padded);
    floats sum = splat(0);
    for (size_t group = 0; group < job->padded / NB_GROUP; group++)
        sum += round_to_shorts(query + group * NB_GROUP, step,
                               job->rounded_queries[group * job->block->count + q]);
    job->query_steps[q] = step * nb_cache_unit(nb_key_bits(op->cache_type));
    job->score_starts[q] =
        -sum_lanes(sum) * nb_cache_centre(nb_key_bits(op->cache_type)) * job->query_steps[q];
    job->weight_sums[q] = splat(0);
}

/* Turns a weighted sum of codes into one of values. */
static void finish_codes(page_job *job, size_t q) {
    uint32_t bits = nb_value_bits(job->op->cache_type);
    float *sums = job->sums->values + q * job->padded;
    float centre = sum_lanes(job->weight_sums[q]) * nb_cache_centre(bits), unit = nb_cache_unit(bits);
    for (size_t i = 0; i < job->padded; i += LANES)
        store_floats(sums + i, (load_floats(sums + i) - centre) * unit);
    from_cache_basis(sums, (uint32_t)job->padded);
}

static void attend(const nb_attention_op *op, const nb_query_block *block, uint32_t stripe,
                   nb_softmax_sums *sums) {
    page_job job;
    job.op = op;
    job.block = block;
    job.padded = nb_padded_head_size(op->head_size);
    job.sums = sums;
    memset(sums->values, 0, block->count * job.padded * sizeof(float));
    for (size_t q = 0; q < block->count; q++) {
        sums->largest[q] = -FLT_MAX / 2;
        job.totals[q] = splat(0);
        if (op->cache_type == NB_CACHE_F16)
            copy_query(&job, q);
        else
            round_query(&job, q);
    }
    uint32_t first = nb_first_key(op, block->positions[0]) / NB_PAGE_TOKENS;
    uint32_t last = block->positions[block->count - 1] / NB_PAGE_TOKENS;
    for (uint32_t run = stripe * NB_STRIPE_PAGES; run <= last; run += NB_STRIPES * NB_STRIPE_PAGES) {
        for (uint32_t page = NB_MAX(run, first); page < run + NB_STRIPE_PAGES && page <= last; page++) {
            job.first_key = page * NB_PAGE_TOKENS;
            job.keys = nb_page_keys(op, block->pages[block->page_table + page], block->kv_head);
            job.next_keys =
                nb_page_keys(op, block->pages[block->page_table + NB_MIN(page + 1, last)], block->kv_head);
            page_kernels[op->cache_type](&job);
        }
    }
    for (size_t q = 0; q < block->count; q++) {
        sums->totals[q] = sum_lanes(job.totals[q]);
        if (op->cache_type != NB_CACHE_F16)
            finish_codes(&job, q);
    }
}
