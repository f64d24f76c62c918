/* The reference back end's table, and the loop over a program's operations. */
#include "backend/reference/reference.h"

#include "backend/backend.h"
#include "backend/host_memory.h"
#include "base/error.h"

#include <stdio.h>

static void run_row(const nb_op *op, const nb_step *step, uint64_t row, double *workspace) {
    switch (op->kind) {
    case NB_OP_LINEAR:
    case NB_OP_LOGITS: nb_reference_product(op, step, row, workspace); break;
    case NB_OP_NORM: nb_reference_norm(&op->norm, row, workspace); break;
    case NB_OP_ROUTE: nb_reference_route(&op->route, row); break;
    case NB_OP_EXPERTS: nb_reference_experts(&op->experts, row, workspace); break;
    case NB_OP_EXPAND: nb_reference_expand(&op->expand, row); break;
    case NB_OP_GATHER: nb_reference_gather(&op->gather, row); break;
    case NB_OP_EMBED: nb_reference_embed(&op->embed, step, row); break;
    case NB_OP_ANGLES: nb_reference_angles(&op->angles, step, row); break;
    case NB_OP_ROPE_STORE: nb_reference_rope_store(&op->attention, step, row); break;
    case NB_OP_ATTENTION: nb_reference_attention(&op->attention, step, row); break;
    case NB_OP_DELTA: nb_reference_delta(&op->delta, step, row, workspace); break;
    case NB_OP_PICK_ROWS: nb_reference_pick_rows(&op->pick, step, row); break;
    case NB_OP_TOP_K: nb_reference_top_k(&op->top, step, row); break;
    case NB_OP_LOGPROBS: nb_reference_logprobs(&op->logprobs, step, row); break;
    case NB_OP_SAMPLE: nb_reference_sample(&op->sample, step, row, workspace); break;
    }
}

static nb_status run(void *state, nb_program *program, const nb_step *step) {
    (void)state;
    for (const nb_op *op = program->ops; op < program->ops + program->count; op++)
        for (uint64_t row = 0; row < nb_op_rows(op, &step->shape); row++)
            run_row(op, step, row, program->workspace);
    return NB_OK;
}

/* Room for what one row is worked out from, as float64. */
static uint64_t workspace_bytes(const nb_op *op, uint32_t rows) {
    (void)rows;
    switch (op->kind) {
    case NB_OP_LINEAR:
    case NB_OP_LOGITS: return sizeof(double) * op->product.projections[0].matrix.columns;
    case NB_OP_EXPERTS:
        return sizeof(double) * op->experts.slots * op->experts.product.projections[0].matrix.columns;
    case NB_OP_NORM: return sizeof(double) * op->norm.width;
    case NB_OP_DELTA: return sizeof(double) * nb_delta_channels(&op->delta);
    case NB_OP_SAMPLE: return (sizeof(double) + sizeof(nb_candidate)) * op->sample.width;
    default: return 0;
    }
}

static nb_status open_reference(const char *variant, uint32_t threads, void **state, char *description) {
    (void)threads;
    NB_REQUIRE(!variant, "the reference device has no variant \"%s\"", variant);
    *state = NULL;
    snprintf(description, NB_DESCRIPTION_BYTES, "reference");
    return NB_OK;
}

static void close_reference(void *state) {
    (void)state;
}

static nb_status copy(void *state, void *to, const void *from, uint64_t bytes, bool to_host) {
    (void)state, (void)to_host;
    memcpy(to, from, bytes);
    return NB_OK;
}

static nb_status scan(void *state, const void *memory, uint64_t bytes) {
    (void)state, (void)memory, (void)bytes;
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "the reference device is not for timing");
}

const nb_backend nb_reference_backend = {
    .name = "reference",
    .uses_host_memory = true,
    .quantizes_cache = true,
    .open = open_reference,
    .close = close_reference,
    .allocate = nb_host_allocate,
    .free = nb_host_free,
    .copy = copy,
    .wait = nb_host_wait,
    .scan = scan,
    .supports = nb_layout_exists,
    .packed_bytes = nb_reference_packed_bytes,
    .pack = nb_reference_pack,
    .workspace_bytes = workspace_bytes,
    .run = run,
};
