/* Joins a step's spans into the wide ones of wide_attention.cu, if that kernel would be the quicker. It has
 * over twice the rate of prefill_attention.cu, but needs many full blocks, and splits no context. */
#include "backend/cuda/cuda.cuh"

#include <stdlib.h>

/* Rough costs on the H100, where a wide block takes 1 for each key. An overhead is a block's start and end.
 * The narrow kernel's cost for a key is for as many queries on a full GPU, or for a block that runs alone. */
constexpr double WIDE_OVERHEAD = 384, NARROW_OVERHEAD = 300, NARROW_KEY = 2.5, LONE_NARROW_KEY = 1.5;
/* With fewer, reading the keys is what takes the time. */
constexpr uint32_t MIN_NARROW_QUERIES = 32;
/* A shorter window is over too soon. */
constexpr uint32_t MIN_WINDOW = 512;

static bool suits(const nb_attention_op &op) {
    uint32_t size = nb_padded_head_size(op.head_size);
    bool has_kernel = size >= 64 && size <= 256 && op.scale > 0 && op.heads / op.kv_heads <= WIDE_QUERIES;
    return has_kernel && (!op.window || op.window >= MIN_WINDOW);
}

/* One that sees the whole context, if there is any. */
static const nb_attention_op *typical_attention(const nb_program *program) {
    const nb_attention_op *found = nullptr;
    for (const nb_op *op = program->ops; op < program->ops + program->count; op++)
        if (op->kind == NB_OP_ATTENTION && suits(op->attention) && (!found || found->window))
            found = &op->attention;
    return found;
}

static bool continues(const nb_span &span, const nb_span &next) {
    return next.first_position == span.first_position + span.tokens &&
           memcmp(span.page_tables, next.page_tables, sizeof span.page_tables) == 0;
}

/* Returns how many there are, or 0 if they are more than MAX_WIDE_SPANS. */
static uint32_t join_spans(const nb_step *step, uint32_t max_tokens, nb_span *joined) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < step->shape.spans; i++) {
        for (nb_span rest = step->host_spans[i]; rest.tokens;) {
            if (!count || joined[count - 1].tokens == max_tokens || !continues(joined[count - 1], rest)) {
                if (count == MAX_WIDE_SPANS)
                    return 0;
                joined[count] = rest;
                joined[count++].tokens = 0;
            }
            uint32_t tokens = NB_MIN(rest.tokens, max_tokens - joined[count - 1].tokens);
            joined[count - 1].tokens += tokens;
            rest.first_token += tokens;
            rest.first_position += tokens;
            rest.tokens -= tokens;
        }
    }
    return count;
}

/* A kernel takes as long as its longest block, or as all of them spread over the GPU. */
static bool is_quicker(const nb_cuda *cuda, const nb_attention_op &op, const nb_span *spans, uint32_t count) {
    double share = (double)op.kv_heads / cuda->processors;
    double wide = 0, narrow = 0, longest = 0;
    for (const nb_span *span = spans; span < spans + count; span++) {
        double keys = span->first_position + span->tokens - nb_first_key(&op, span->first_position);
        uint32_t queries = NB_MAX(span->tokens * (op.heads / op.kv_heads), MIN_NARROW_QUERIES);
        wide += (keys + WIDE_OVERHEAD) * share;
        narrow += (keys * NARROW_KEY + NARROW_OVERHEAD) * queries / WIDE_QUERIES * share;
        longest = NB_MAX(longest, keys);
    }
    double longest_piece = op.window ? longest : NB_MIN(longest, MIN_PIECE_PAGES * NB_PAGE_TOKENS);
    return NB_MAX(wide, longest + WIDE_OVERHEAD) <
           NB_MAX(narrow, longest_piece * LONE_NARROW_KEY + NARROW_OVERHEAD);
}

static int later_first(const void *first, const void *second) {
    uint32_t a = ((const nb_span *)first)->first_position, b = ((const nb_span *)second)->first_position;
    return (a < b) - (a > b);
}

nb_status nb_cuda_plan_wide_spans(nb_cuda *cuda, const nb_program *program, const nb_step *step,
                                  context_plan *plan) {
    const nb_attention_op *op =
        cuda->has_wide_attention && step->shape.longest_span > 1 ? typical_attention(program) : nullptr;
    if (!op)
        return NB_OK;
    nb_span spans[MAX_WIDE_SPANS];
    uint32_t sharing = op->heads / op->kv_heads, count = join_spans(step, WIDE_QUERIES / sharing, spans);
    if (!count || !is_quicker(cuda, *op, spans, count))
        return NB_OK;
    /* So that the shortest blocks fill the gaps at the end. */
    qsort(spans, count, sizeof *spans, later_first);
    plan->wide_spans = count;
    plan->wide_sharing = sharing;
    return nb_cuda_check(cudaMemcpyAsync(cuda->wide_spans, spans, count * sizeof *spans,
                                         cudaMemcpyHostToDevice, cuda->stream));
}

bool nb_cuda_attends_wide(const nb_cuda_job &job) {
    const nb_attention_op &op = job.op->attention;
    return job.plan.wide_spans && suits(op) && op.heads / op.kv_heads == job.plan.wide_sharing;
}
