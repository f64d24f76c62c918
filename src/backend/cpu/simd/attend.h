/* Attention for a block of query heads, a page at a time, with a running softmax.
 *
 *   keys of a page    [head size][32 tokens]   a lane is a token, so scores need no horizontal sum
 *   values of a page  [32 tokens][head size]   a lane is an output column
 *
 * A page stays in the L1 cache for the whole block, and each converted vector serves a team of up to eight
 * queries. Pages start at absolute positions and a masked key adds an exact zero, so a query's result does
 * not depend on its companions. */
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
    factor_run queries[NB_BLOCK_VALUES / NB_GROUP]; /* [group][query] */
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

__attribute__((noinline)) static void attend_page(page_job *job) {
    size_t first = 0;
    UNROLL for (size_t halvings = 0; TEAM >> halvings; halvings++) {
        for (size_t team = TEAM >> halvings; first + team <= job->block->count; first += team)
            attend_team(job, first, team);
    }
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
        for (size_t group = 0; group < nb_group_count(op->head_size); group++) {
            floats values[GROUP_VECTORS];
            load_group(NB_F32, op->queries + block->offsets[q], op->head_size, group * NB_GROUP, values);
            memcpy(job.queries[group * block->count + q], values, sizeof values);
        }
    }
    uint32_t first = nb_first_key(op, block->positions[0]) / NB_PAGE_TOKENS;
    uint32_t last = block->positions[block->count - 1] / NB_PAGE_TOKENS;
    for (uint32_t run = stripe * NB_STRIPE_PAGES; run <= last; run += NB_STRIPES * NB_STRIPE_PAGES) {
        for (uint32_t page = NB_MAX(run, first); page < run + NB_STRIPE_PAGES && page <= last; page++) {
            job.first_key = page * NB_PAGE_TOKENS;
            job.keys = nb_page_keys(op, block->pages[block->page_table + page], block->kv_head);
            job.next_keys =
                nb_page_keys(op, block->pages[block->page_table + NB_MIN(page + 1, last)], block->kv_head);
            attend_page(&job);
        }
    }
    for (size_t q = 0; q < block->count; q++)
        sums->totals[q] = sum_lanes(job.totals[q]);
}
