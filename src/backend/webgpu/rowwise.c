/* The light operations, which treat each row by itself. */
#include "backend/webgpu/gpu.h"

/* With fewer rows than this, a norm spreads each over many workgroups. */
enum { MANY_ROWS = 16 };

nb_status nb_webgpu_normalize(nb_webgpu *gpu, const nb_norm_op *op, nb_type input_type, uint64_t rows,
                              uint32_t padded_width) {
    uint32_t slab = rows < MANY_ROWS ? NB_WEBGPU_THREADS : padded_width;
    nb_webgpu_launch launch = {
        {nb_wgsl_norm},
        nb_facts(input_type).layout,
        .workgroups = rows * nb_ceil_div(padded_width, slab),
        .arrays = {{"input", NB_WGSL_HALVES, op->input},
                   {"weight", NB_WGSL_F32, op->weight},
                   {"output", NB_WGSL_F32, op->output}},
        .values = {nb_wgsl_uint("width", op->width), nb_wgsl_uint("padded_width", padded_width),
                   nb_wgsl_uint("slab", slab), nb_wgsl_float("epsilon", op->epsilon),
                   nb_wgsl_float("kept", op->kept), nb_wgsl_float("scale", op->scale)}};
    return nb_webgpu_dispatch(gpu, &launch);
}

nb_status nb_webgpu_norm(const nb_webgpu_job *job) {
    nb_norm_op op = job->op->norm;
    op.input += job->first * op.parts * op.width;
    op.output += job->first * op.parts * op.width;
    return nb_webgpu_normalize(job->gpu, &op, NB_F32, (uint64_t)job->rows * op.parts, op.width);
}

nb_status nb_webgpu_pick_rows(const nb_webgpu_job *job) {
    nb_pick_op op = job->op->pick;
    op.output += job->first * op.width;
    if (op.picked == NB_OUTPUT_ROWS)
        return nb_webgpu_copy_rows(job->gpu, &op, job->rows, job->step->output_rows + job->first,
                                   job->step->shape.tokens);
    op.input += job->first * op.input_stride;
    return nb_webgpu_copy_rows(job->gpu, &op, job->rows, NULL, job->rows);
}

/* Without `weights`, `experts` takes candidates: pairs of an index and its logit. */
static nb_status find_top(const nb_webgpu_job *job, const nb_route_op *op) {
    nb_webgpu_launch launch = {
        {nb_wgsl_top},
        .constant = nb_wgsl_uint("ROUTES", op->weights != NULL),
        .workgroups = job->rows,
        .arrays = {{"logits", NB_WGSL_U32, op->logits + job->first * op->count},
                   {"output", NB_WGSL_U32, op->experts + job->first * op->slots * (op->weights ? 1 : 2)},
                   {"shares", NB_WGSL_F32, nb_webgpu_rows(job, op->weights, op->slots * sizeof(float))},
                   {"scales", NB_WGSL_F32, op->scales}},
        .values = {nb_wgsl_uint("width", op->count), nb_wgsl_uint("count", op->slots),
                   nb_wgsl_uint("softmax_of_all", op->gating == NB_SOFTMAX_OF_ALL),
                   nb_wgsl_uint("sigmoid", op->gating == NB_SIGMOID)}};
    return nb_webgpu_dispatch(job->gpu, &launch);
}

nb_status nb_webgpu_top_k(const nb_webgpu_job *job) {
    const nb_top_op *op = &job->op->top;
    nb_route_op top = {op->logits, op->width, job->step->shape.candidates, .experts = (uint32_t *)op->output};
    return top.slots ? find_top(job, &top) : NB_OK;
}

nb_status nb_webgpu_logprobs(const nb_webgpu_job *job) {
    const nb_logprobs_op *op = &job->op->logprobs;
    uint32_t count = job->step->shape.selected;
    if (!job->step->shape.logprobs)
        return NB_OK;
    nb_webgpu_launch launch = {{nb_wgsl_logprobs, nb_wgsl_log_total},
                               .workgroups = job->rows,
                               .arrays = {{"logits", NB_WGSL_U32, op->logits + job->first * op->width},
                                          {"selected", NB_WGSL_U32, job->step->selected},
                                          {"output", NB_WGSL_U32, op->output + job->first * count}},
                               .values = {nb_wgsl_uint("width", op->width), nb_wgsl_uint("count", count)}};
    return nb_webgpu_dispatch(job->gpu, &launch);
}

static nb_status prepare_rows(const nb_webgpu_job *job) {
    const nb_sample_op *op = &job->op->sample;
    nb_webgpu_launch launch = {{nb_wgsl_prepare_rows, nb_wgsl_sampling, nb_wgsl_log_total},
                               .workgroups = job->rows,
                               .arrays = {{"logits", NB_WGSL_U32, op->logits + job->first * op->width},
                                          {"samplings", NB_WGSL_U32, op->samplings + job->first},
                                          {"edits", NB_WGSL_U32, op->edits},
                                          {"masks", NB_WGSL_U32, op->masks},
                                          {"log_totals", NB_WGSL_U32, op->log_totals + job->first}},
                               .values = {nb_wgsl_uint("width", op->width)}};
    return nb_webgpu_dispatch(job->gpu, &launch);
}

static nb_status pick_tokens(const nb_webgpu_job *job, const nb_candidate *lists, uint32_t list_length) {
    const nb_sample_op *op = &job->op->sample;
    nb_webgpu_launch launch = {
        {nb_wgsl_pick_tokens, nb_wgsl_sampling},
        .workgroups = job->rows,
        .arrays = {{"logits", NB_WGSL_U32, op->logits + job->first * op->width},
                   {"samplings", NB_WGSL_U32, op->samplings + job->first},
                   {"edits", NB_WGSL_U32, op->edits},
                   {"lists", NB_WGSL_U32, lists + job->first * list_length},
                   {"picks", NB_WGSL_U32, op->picks + job->first}},
        .values = {nb_wgsl_uint("width", op->width), nb_wgsl_uint("list_length", list_length)}};
    return nb_webgpu_dispatch(job->gpu, &launch);
}

nb_status nb_webgpu_sample(const nb_webgpu_job *job) {
    const nb_sample_op *op = &job->op->sample;
    const nb_step_shape *shape = &job->step->shape;
    if (!shape->sample_candidates)
        return NB_OK;
    if (shape->prepares_rows)
        NB_TRY(prepare_rows(job));
    nb_candidate *lists = shape->draws ? job->workspace : op->picks;
    nb_route_op top = {op->logits, op->width, shape->sample_candidates, .experts = (uint32_t *)lists};
    NB_TRY(find_top(job, &top));
    return shape->draws ? pick_tokens(job, lists, shape->sample_candidates) : NB_OK;
}

nb_status nb_webgpu_route(const nb_webgpu_job *job) {
    return find_top(job, &job->op->route);
}

nb_status nb_webgpu_expand(const nb_webgpu_job *job) {
    const nb_expand_op *op = &job->op->expand;
    uint64_t columns = op->source.columns;
    nb_webgpu_launch launch = {
        {nb_wgsl_expand, nb_wgsl_stored},
        nb_facts(op->source.type).layout,
        op->source.type,
        .workgroups = nb_ceil_div(job->rows * columns, 4 * NB_WEBGPU_THREADS),
        .arrays = {{"data", NB_WGSL_BYTES, nb_webgpu_rows(job, op->source.data, op->source.row_stride)},
                   {"scales", NB_WGSL_BYTES, nb_webgpu_rows(job, op->source.scales, columns / NB_GROUP)}},
        .values = {nb_wgsl_uint("rows", job->rows), nb_wgsl_uint("groups", columns / NB_GROUP),
                   nb_wgsl_uint("row_stride", op->source.row_stride),
                   nb_wgsl_uint("ocp_scales", op->ocp_scales)}};
    nb_webgpu_add_output(job->gpu, &launch, op->output_type,
                         nb_webgpu_rows(job, op->output, nb_row_bytes(op->output_type, columns)));
    return nb_webgpu_dispatch(job->gpu, &launch);
}

nb_status nb_webgpu_gather(const nb_webgpu_job *job) {
    const nb_gather_op *op = &job->op->gather;
    uint64_t row_bytes = (op->width + 1) / 2,
             blocks = op->scales ? nb_ceil_div(op->width, op->scale_block) : 0;
    uint64_t scale_bytes = nb_row_bytes(op->scale_type, blocks);
    uint32_t window;
    NB_TRY(nb_webgpu_window(job->gpu, NB_MAX(row_bytes, scale_bytes), &window));
    void *output = nb_webgpu_rows(job, op->output, nb_row_bytes(op->output_type, op->columns));
    for (uint64_t first = 0; first < op->rows; first += window) {
        nb_webgpu_launch launch = {
            {nb_wgsl_gather, nb_wgsl_stored},
            nb_facts(op->scale_type).layout,
            .workgroups = job->rows * nb_ceil_div(op->columns, 8 * NB_WEBGPU_THREADS),
            .arrays = {{"data", NB_WGSL_BYTES, op->table + first * row_bytes},
                       {"scales", NB_WGSL_BYTES,
                        op->scales ? (const char *)op->scales + first * scale_bytes : NULL},
                       {"ids", NB_WGSL_U32, op->ids + job->first}},
            .values = {nb_wgsl_uint("rows", op->rows), nb_wgsl_uint("row_stride", row_bytes),
                       nb_wgsl_uint("first_row", first), nb_wgsl_uint("window_rows", window),
                       nb_wgsl_uint("first_column", op->first_column), nb_wgsl_uint("columns", op->columns),
                       nb_wgsl_uint("flip", op->flip), nb_wgsl_float("scale", op->scale),
                       nb_wgsl_uint("scale_block", op->scale_block), nb_wgsl_uint("groups", blocks)}};
        nb_webgpu_add_output_in_eights(job->gpu, &launch, op->output_type, output, op->columns);
        NB_TRY(nb_webgpu_dispatch(job->gpu, &launch));
    }
    return NB_OK;
}
