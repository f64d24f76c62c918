#include "engine/session/passes.h"

uint64_t nb_workspace_bytes(const nb_model *model, const nb_forward *forward, nb_side side, uint32_t batch) {
    uint64_t largest = 0;
    for (size_t i = 0; i < forward->segment_count; i++) {
        const nb_segment *segment = &forward->segments[i];
        nb_program program = {.ops = forward->ops + segment->first, .count = segment->count};
        uint64_t bytes = segment->side == side
                             ? nb_program_workspace_bytes(nb_side_device(model, side), &program, batch)
                             : 0;
        largest = NB_MAX(largest, bytes);
    }
    return largest;
}

/* ---- Cutting a list into stages ---- */

/* NULL for an operation that multiplies nothing. */
static nb_product_op *product_of(nb_op *op) {
    if (op->kind == NB_OP_EXPERTS)
        return &op->experts.product;
    return op->kind == NB_OP_LINEAR ? &op->product : NULL;
}

/* An operation's matrices are all on one side. */
static bool must_stream(const nb_model *model, nb_op *op) {
    const nb_product_op *product = product_of(op);
    return product && nb_absent_tensor(&model->loader, &product->projections[0].matrix);
}

/* One stage, but that each operation which streams has its own. */
static void add_stages(nb_pass *pass, const nb_model *model, nb_stage next, nb_op *ops, size_t count) {
    for (nb_op *op = ops; op < ops + count; op++) {
        bool streams = next.side == NB_MAIN && must_stream(model, op);
        if (next.program.count && (streams || next.streams)) {
            pass->stages[pass->count++] = next;
            next.handover_count = 0;
            next.program.count = 0;
        }
        if (next.program.count++ == 0)
            next.program.ops = op;
        next.streams = streams;
        next.program.repeats = !streams;
        pass->streams |= streams;
    }
    pass->stages[pass->count++] = next;
}

/* Handovers at either end are included. Where two passes meet they are made twice, which does no harm. */
nb_status nb_pass_create(nb_pass *pass, nb_arena *arena, const nb_model *model, const nb_forward *forward,
                         size_t first, size_t end, void *const workspaces[NB_SIDES]) {
    size_t max_stages = forward->segment_count + (model->placement.stream_tokens ? end - first : 0);
    *pass = (nb_pass){.stages = nb_arena_array(arena, max_stages, sizeof *pass->stages)};
    if (!pass->stages)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < forward->segment_count && forward->segments[i].first <= end; i++) {
        const nb_segment *segment = &forward->segments[i];
        size_t start = NB_MAX(segment->first, first), stop = NB_MIN(segment->first + segment->count, end);
        nb_stage stage = {.handovers = segment->handovers,
                          .handover_count = segment->first >= first ? segment->handover_count : 0,
                          .side = segment->side,
                          .program.workspace = workspaces[segment->side]};
        if (start < stop || stage.handover_count)
            add_stages(pass, model, stage, forward->ops + start, stop - start);
    }
    return NB_OK;
}

void nb_pass_free(nb_pass *pass, const nb_model *model) {
    for (size_t i = 0; i < pass->count; i++)
        nb_device_forget(nb_side_device(model, pass->stages[i].side), &pass->stages[i].program);
}

/* ---- Running ---- */

static nb_status hand_over(nb_device *main_device, const nb_handover *rows, const nb_step_shape *shape) {
    uint64_t count = rows->outputs_only ? shape->outputs : shape->tokens;
    uint64_t bytes = count * rows->width * sizeof(float);
    if (rows->to_side == NB_HOST)
        return nb_device_copy(main_device, nb_host(rows->to, bytes), nb_on_device(rows->from, bytes));
    return nb_device_copy(main_device, nb_on_device(rows->to, bytes), nb_host(rows->from, bytes));
}

/* The weights come from the model's file, since the host's own copy is in the CPU's order. */
static nb_status stream_matrix(const nb_model *model, nb_packed *matrix, nb_memory *memory) {
    const nb_tensor *tensor = nb_absent_tensor(&model->loader, matrix);
    NB_TRY(nb_device_allocate(model->device, model->device->backend->packed_bytes(matrix), memory));
    matrix->data = memory->data;
    return nb_device_pack(model->device, &tensor->rows, matrix);
}

static nb_status run_streamed(const nb_model *model, nb_program program, const nb_step *step) {
    nb_op op = *program.ops;
    nb_product_op *product = product_of(&op);
    nb_memory matrices[NB_MAX_PROJECTIONS] = {0};
    program.ops = &op;
    nb_status status = NB_OK;
    for (uint32_t i = 0; status == NB_OK && i < product->projection_count; i++)
        status = stream_matrix(model, &product->projections[i].matrix, &matrices[i]);
    if (status == NB_OK)
        status = nb_device_run(model->device, &program, step);
    if (status == NB_OK) /* the plan has room for one operation's weights at a time */
        status = nb_device_wait(model->device);
    for (uint32_t i = 0; i < product->projection_count; i++)
        nb_device_deallocate(model->device, matrices[i]);
    return status;
}

nb_status nb_pass_run(nb_pass *pass, const nb_model *model, const nb_step steps[NB_SIDES]) {
    for (nb_stage *stage = pass->stages; stage < pass->stages + pass->count; stage++) {
        const nb_step *step = &steps[stage->side];
        for (uint32_t i = 0; i < stage->handover_count; i++)
            NB_TRY(hand_over(model->device, &stage->handovers[i], &step->shape));
        if (stage->streams)
            NB_TRY(run_streamed(model, stage->program, step));
        else if (stage->program.count)
            NB_TRY(nb_device_run(nb_side_device(model, stage->side), &stage->program, step));
    }
    return pass->streams ? nb_store_check(&model->store, NB_OK) : NB_OK;
}
