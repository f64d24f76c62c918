/* Shares rotation and attention between threads. Keys are summed in stripes at absolute positions, and the
 * stripes are merged in order. That gives the same bits whether one thread does all of a block, as in
 * prefill, or each stripe goes to another, as when a few heads decode from a long context. */
#include "backend/cache_codes.h"
#include "backend/cpu/cpu.h"

#include <math.h>

enum { WORTHWHILE_TOKENS = 4, MAX_SPREAD_BLOCKS = 32, BLOCKS_PER_THREAD = 4 };

static void compute_angles(const void *context, uint64_t first, uint64_t end) {
    const nb_cpu_job *job = context;
    const nb_angles_op *op = &job->op->angles;
    for (uint64_t row = first; row < end; row++) {
        for (uint64_t pair = 0; pair < op->pairs; pair++) {
            float angle = (float)job->step->tokens[row].position * op->frequencies[pair];
            op->output[(row * op->pairs + pair) * 2] = cosf(angle) * nb_pair_magnitude(op, pair);
            op->output[(row * op->pairs + pair) * 2 + 1] = sinf(angle) * nb_pair_magnitude(op, pair);
        }
    }
}

void nb_cpu_angles(const nb_cpu_job *job) {
    nb_cpu_split(job->cpu, job->rows, WORTHWHILE_TOKENS, compute_angles, job);
}

typedef struct rotation_job {
    const nb_cpu_job *job;
    uint32_t first_slot; /* only tokens at these places in their pages */
    uint32_t end_slot;
} rotation_job;

/* One head after another: neighbouring tokens write to the same lines of keys. */
static void rotate_heads(const void *context, uint64_t first, uint64_t end) {
    const rotation_job *work = context;
    const nb_cpu_job *job = work->job;
    for (uint64_t item = first; item < end; item++) {
        nb_step_token token = job->step->tokens[item % job->rows];
        uint32_t slot = token.position % NB_PAGE_TOKENS;
        if (slot >= work->first_slot && slot < work->end_slot)
            job->cpu->tier->rotate_and_store(&job->op->attention, item % job->rows, token,
                                             (uint32_t)(item / job->rows));
    }
}

static void rotate_slots(const nb_cpu_job *job, uint32_t first_slot, uint32_t end_slot) {
    rotation_job work = {job, first_slot, end_slot};
    nb_cpu_split(job->cpu, (uint64_t)job->rows * job->op->attention.kv_heads,
                 NB_MIN(job->rows, NB_PAGE_TOKENS), rotate_heads, &work);
}

void nb_cpu_rope_store(const nb_cpu_job *job) {
    bool anchors_first = nb_writes_anchors_first(&job->op->attention, &job->step->shape);
    if (anchors_first)
        rotate_slots(job, 0, 1);
    rotate_slots(job, anchors_first, NB_PAGE_TOKENS);
}

typedef struct attention_job {
    const nb_cpu_job *job;
    const nb_attention_op *op;
    size_t block_queries;
    size_t span_blocks;
    uint32_t stripes;        /* that any query reaches */
    nb_softmax_sums *spread; /* [block][stripe], if the stripes are items of their own */
} attention_job;

/* Blocks go through one KV head at a time, which keeps its pages in the cache. False for an empty one. */
static bool find_block(const attention_job *work, size_t index, nb_query_block *block) {
    const nb_attention_op *op = work->op;
    const nb_step *step = work->job->step;
    size_t sharing = op->heads / op->kv_heads, first = index % work->span_blocks * work->block_queries;
    nb_span span = step->spans[index / work->span_blocks % step->shape.spans];
    if (first >= span.tokens * sharing)
        return false;
    block->pages = step->pages;
    block->page_table = span.page_tables[nb_pool_of(op)];
    block->kv_head = (uint32_t)(index / work->span_blocks / step->shape.spans);
    block->count = (uint32_t)NB_MIN(span.tokens * sharing - first, work->block_queries);
    for (size_t i = 0; i < block->count; i++) {
        size_t token = (first + i) / sharing, head = block->kv_head * sharing + (first + i) % sharing;
        block->positions[i] = span.first_position + (uint32_t)token;
        block->offsets[i] = ((span.first_token + token) * op->heads + head) * op->head_size;
    }
    return true;
}

static uint32_t stripes_up_to(uint32_t position) {
    return NB_MIN(position / NB_PAGE_TOKENS / NB_STRIPE_PAGES + 1, NB_STRIPES);
}

/* A stripe in which a query sees no key leaves its sums exactly as they are. */
static void merge(const nb_attention_op *op, size_t queries, nb_softmax_sums *restrict sums,
                  const nb_softmax_sums *restrict stripe) {
    size_t padded = nb_padded_head_size(op->head_size);
    for (size_t q = 0; q < queries; q++) {
        if (stripe->totals[q] == 0)
            continue;
        float rise = (stripe->largest[q] - sums->largest[q]) * op->scale, decay = expf(-fabsf(rise));
        float kept = rise > 0 ? decay : 1, added = rise > 0 ? 1 : decay;
        sums->largest[q] = NB_MAX(sums->largest[q], stripe->largest[q]);
        sums->totals[q] = sums->totals[q] * kept + stripe->totals[q] * added;
        for (size_t i = q * padded; i < (q + 1) * padded; i++)
            sums->values[i] = sums->values[i] * kept + stripe->values[i] * added;
    }
}

static void divide(const nb_attention_op *op, const nb_query_block *block, const nb_softmax_sums *sums) {
    size_t size = op->head_size, padded = nb_padded_head_size(op->head_size);
    for (size_t q = 0; q < block->count; q++) {
        float total = sums->totals[q], *restrict output = op->output + block->offsets[q];
        if (op->sinks)
            total += expf(op->sinks[block->offsets[q] / size % op->heads] - sums->largest[q] * op->scale);
        float inverse = 1 / total;
        for (size_t i = 0; i < size; i++)
            output[i] = sums->values[q * padded + i] * inverse;
    }
}

static void attend_stripe(void *context, size_t item) {
    const attention_job *work = context;
    nb_query_block block = {0};
    if (find_block(work, item / work->stripes, &block))
        work->job->cpu->tier->attend(work->op, &block, (uint32_t)(item % work->stripes), &work->spread[item]);
}

static void finish_block(void *context, size_t index) {
    const attention_job *work = context;
    nb_query_block block = {0};
    if (!find_block(work, index, &block))
        return;
    nb_softmax_sums own[2], *sums = work->spread ? &work->spread[index * work->stripes] : own;
    uint32_t stripe = 0;
    do {
        nb_softmax_sums *part = sums + (work->spread ? stripe : stripe > 0);
        if (!work->spread)
            work->job->cpu->tier->attend(work->op, &block, stripe, part);
        if (stripe)
            merge(work->op, block.count, sums, part);
    } while (++stripe < stripes_up_to(block.positions[block.count - 1]));
    divide(work->op, &block, sums);
    for (size_t q = 0; work->op->gates && q < block.count; q++)
        work->job->cpu->tier->apply_gates(work->op->output + block.offsets[q],
                                          work->op->gates + block.offsets[q], work->op->head_size);
}

uint64_t nb_cpu_attention_workspace(void) {
    return sizeof(nb_softmax_sums) * MAX_SPREAD_BLOCKS * NB_STRIPES;
}

void nb_cpu_attention(const nb_cpu_job *job) {
    const nb_attention_op *op = &job->op->attention;
    const nb_step *step = job->step;
    attention_job work = {.job = job, .op = op};
    work.block_queries = NB_MIN(NB_BLOCK_VALUES / nb_padded_head_size(op->head_size), NB_BLOCK_QUERIES);
    work.span_blocks =
        nb_ceil_div((uint64_t)step->shape.longest_span * (op->heads / op->kv_heads), work.block_queries);
    for (const nb_span *span = step->spans; span < step->spans + step->shape.spans; span++)
        work.stripes = NB_MAX(work.stripes, stripes_up_to(span->first_position + span->tokens - 1));
    size_t blocks = work.span_blocks * step->shape.spans * op->kv_heads;
    if (work.stripes > 1 && blocks <= MAX_SPREAD_BLOCKS &&
        blocks < (size_t)BLOCKS_PER_THREAD * nb_pool_threads(job->cpu->pool)) {
        work.spread = job->workspace;
        nb_pool_run(job->cpu->pool, blocks * work.stripes, attend_stripe, &work);
    }
    nb_pool_run(job->cpu->pool, blocks, finish_block, &work);
}
