/* Cuts a step's longest contexts into pieces, so that a few blocks do not walk them while the rest of the GPU
 * waits. A piece is at most one share of all the step's pages. So there are fewer than `shares` more pieces
 * than spans, and the spans that are split have fewer than twice `shares` between them. */
#include "backend/cuda/cuda.cuh"

#include <initializer_list>

static uint32_t pages_seen(const nb_span &span) {
    return nb_ceil_div(span.first_position + span.tokens, NB_PAGE_TOKENS);
}

static const nb_attention_op *first_full_attention(const nb_program *program) {
    for (const nb_op *op = program->ops; op < program->ops + program->count; op++)
        if (op->kind == NB_OP_ATTENTION && !op->attention.window)
            return &op->attention;
    return nullptr;
}

/* Split spans go first, and then later spans, which see more keys. */
static void list_pieces(const nb_step *step, uint64_t piece_pages, uint32_t max_splits,
                        context_piece *pieces) {
    uint32_t count = 0;
    for (bool wants_split : {true, false}) {
        for (uint32_t span = step->shape.spans; span--;) {
            uint32_t splits =
                NB_MIN(nb_ceil_div(pages_seen(step->host_spans[span]), piece_pages), max_splits);
            if ((splits > 1) != wants_split)
                continue;
            for (uint32_t split = 0; split < splits; split++)
                pieces[count + split] = {span, split, splits, count};
            count += splits;
        }
    }
}

nb_status nb_cuda_plan_contexts(nb_cuda *cuda, const nb_program *program, const nb_step *step,
                                context_plan *plan) {
    *plan = {};
    const nb_attention_op *op = first_full_attention(program);
    if (!op)
        return NB_OK;
    const nb_step_shape &shape = step->shape;
    split_room room =
        (shape.longest_span == 1 ? nb_cuda_decode_room : nb_cuda_prefill_room)(cuda, *op, shape);
    if (room.shares < 2 || shape.spans + room.shares > MAX_PIECES)
        return NB_OK;
    uint64_t total = 0, longest = 0;
    for (uint32_t span = 0; span < shape.spans; span++) {
        total += pages_seen(step->host_spans[span]);
        longest = NB_MAX(longest, pages_seen(step->host_spans[span]));
    }
    uint64_t piece_pages = NB_MAX(nb_ceil_div(total, room.shares), MIN_PIECE_PAGES);
    if (NB_MIN(nb_ceil_div(longest, piece_pages), room.max_splits) <= room.even_splits)
        return NB_OK;
    /* The same count however many are needed, so that a graph can be replayed. */
    *plan = {shape.spans + room.shares, room.teams};
    context_piece pieces[MAX_PIECES] = {};
    list_pieces(step, piece_pages, room.max_splits, pieces);
    return nb_cuda_check(cudaMemcpyAsync(cuda->pieces, pieces, plan->pieces * sizeof *pieces,
                                         cudaMemcpyHostToDevice, cuda->stream));
}

const context_piece *nb_cuda_pieces(const nb_cuda_job &job, const split_room &room) {
    bool planned = job.plan.pieces && job.plan.teams == room.teams && !job.op->attention.window;
    return planned ? job.cuda->pieces : nullptr;
}
