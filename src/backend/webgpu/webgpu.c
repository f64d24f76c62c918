/* The WebGPU back end's table, and the loop over a program's operations. */
#include "backend/webgpu/gpu.h"

#include <stdio.h>
#include <stdlib.h>

/* What the shaders take for granted. */
static_assert(NB_GROUP == 32, "the planes of packed.wgsl");
static_assert(NB_PAGE_TOKENS == 32, "the slots of page.wgsl, rope.wgsl and attend.wgsl");
static_assert(sizeof(nb_step_token) == 16 && offsetof(nb_step_token, id) == 0 &&
                  offsetof(nb_step_token, position) == 4 && offsetof(nb_step_token, pages) == 8,
              "a token is one vec4u");
static_assert(NB_POOLS == 2, "a span's page tables are a vec2u in span.wgsl");
static_assert(sizeof(nb_candidate) == 8 && offsetof(nb_candidate, logit) == 4, "top.wgsl writes two words");
static_assert(sizeof(nb_sampling) == 40 && sizeof(nb_logit_edit) == 20, "sampling.wgsl reads them as words");
static_assert(NB_MAX_HEAD_SIZE <= 4 * NB_WEBGPU_THREADS,
              "a thread of merge.wgsl takes four values of a head");
static_assert(NB_MAX_CANDIDATES <= (int)NB_WEBGPU_THREADS && NB_MAX_SLOTS <= (int)NB_WEBGPU_THREADS,
              "a thread of top.wgsl holds each result");

enum { SHORTEST_LIST_SLOTS = 4, MAX_DOUBLINGS = 6 };

static void close_webgpu(void *state) {
    nb_webgpu *gpu = state;
    if (gpu->parameters.buffer && gpu->failure == NB_OK)
        nb_webgpu_wait(gpu);
    nb_webgpu_free_all(gpu);
    nb_webgpu_free_pipelines(gpu);
    nb_buffer_free(&gpu->pending);
    nb_buffer_free(&gpu->previous);
    if (gpu->readback)
        nb_wgpu.BufferRelease(gpu->readback);
    if (gpu->parameters.buffer)
        nb_wgpu.BufferRelease(gpu->parameters.buffer);
    if (gpu->queue)
        nb_wgpu.QueueRelease(gpu->queue);
    if (gpu->device && !gpu->lost)
        nb_wgpu.DeviceRelease(gpu->device);
    free(gpu);
}

/* WGSL lets an adapter flush f16 subnormals when it unpacks them, and when it converts to f16. Each has a
 * slower form that does not, so both are tried. */
static nb_status probe_subnormals(nb_webgpu *gpu) {
    uint16_t halves[NB_WEBGPU_THREADS][2];
    void *output;
    NB_TRY(nb_webgpu_allocate(gpu, sizeof halves, &output));
    nb_webgpu_launch launch = {{nb_wgsl_subnormals}, .workgroups = 1};
    nb_webgpu_add_output(gpu, &launch, NB_F16, output);
    NB_TRY(nb_webgpu_dispatch(gpu, &launch));
    NB_TRY(nb_webgpu_copy(gpu, halves, output, sizeof halves, true));
    nb_webgpu_free(gpu, output, sizeof halves);
    for (uint32_t code = 0; code < NB_WEBGPU_THREADS; code++) {
        gpu->slow_unpack |= nb_load_float(NB_F16, halves[code], 0) != (float)code;
        gpu->has_f16 &= halves[code][1] == code;
    }
    return NB_OK;
}

static nb_status start(nb_webgpu *gpu, const char *variant) {
    NB_TRY(nb_webgpu_connect(gpu, variant));
    NB_TRY(nb_webgpu_create_buffer(gpu, WGPUBufferUsage_Uniform | WGPUBufferUsage_CopyDst,
                                   sizeof gpu->parameters.slots, &gpu->parameters.buffer));
    NB_TRY(nb_webgpu_allocate(gpu, NB_WEBGPU_SLOT_BYTES, &gpu->placeholder));
    NB_TRY(nb_webgpu_allocate(gpu, sizeof gpu->lent.slots, &gpu->lent_memory));
    nb_webgpu_place place;
    NB_TRY(nb_webgpu_locate(gpu, gpu->lent_memory, 0, &place));
    gpu->lent.buffer = place.buffer;
    return probe_subnormals(gpu);
}

static nb_status open_webgpu(const char *variant, uint32_t threads, void **state, char *description) {
    (void)threads;
    nb_webgpu *gpu = calloc(1, sizeof *gpu);
    if (!gpu)
        return NB_FAIL_MEMORY();
    nb_status status = start(gpu, variant);
    if (status == NB_OK) {
        snprintf(description, NB_DESCRIPTION_BYTES, "webgpu:%u (%s%s%s%s%s)", gpu->number, gpu->card.name,
                 gpu->is_software ? ", software" : "", gpu->has_f16 ? ", f16" : "",
                 gpu->has_subgroups ? ", subgroups" : "", gpu->slow_unpack ? ", slow-unpack" : "");
        *state = gpu;
        return NB_OK;
    }
    nb_prefix_error("device webgpu is not available");
    close_webgpu(gpu);
    return status;
}

static uint64_t packed_bytes(const nb_packed *matrix) {
    (void)matrix;
    return NB_WEBGPU_MATRIX_BYTES;
}

static uint64_t workspace_bytes(const nb_op *op, uint32_t rows) {
    switch (op->kind) {
    case NB_OP_LINEAR:
    case NB_OP_LOGITS:
    case NB_OP_EXPERTS: return nb_webgpu_product_workspace(op, rows);
    case NB_OP_ATTENTION: return nb_webgpu_attention_workspace(&op->attention, rows);
    case NB_OP_DELTA: return nb_webgpu_delta_workspace(&op->delta, rows);
    case NB_OP_SAMPLE: return (uint64_t)rows * NB_MAX_CANDIDATES * sizeof(nb_candidate);
    default: return 0;
    }
}

typedef struct handler {
    nb_status (*run)(const nb_webgpu_job *job);
    uint64_t row_bytes; /* in the widest of the arrays that have a row for each of the operation's */
} handler;

static handler handler_of(const nb_op *op, const nb_step_shape *shape) {
    const uint64_t word = sizeof(float);
    switch (op->kind) {
    case NB_OP_LINEAR:
    case NB_OP_LOGITS:
    case NB_OP_EXPERTS:
        return (handler){nb_webgpu_product, nb_webgpu_product_row_bytes(op, nb_op_selected(op, shape))};
    case NB_OP_NORM: return (handler){nb_webgpu_norm, word * op->norm.parts * op->norm.width};
    case NB_OP_ROUTE: return (handler){nb_webgpu_route, word * op->route.count};
    case NB_OP_EXPAND:
        return (handler){nb_webgpu_expand,
                         NB_MAX(word * op->expand.source.columns, op->expand.source.row_stride)};
    case NB_OP_GATHER: return (handler){nb_webgpu_gather, word * op->gather.columns};
    case NB_OP_EMBED:
        return (handler){nb_webgpu_embed, word * op->embed.table.columns + sizeof(nb_step_token)};
    case NB_OP_ANGLES:
        return (handler){nb_webgpu_angles, word * 2 * op->angles.pairs + sizeof(nb_step_token)};
    case NB_OP_ROPE_STORE:
        return (handler){nb_webgpu_rope_store, nb_webgpu_attention_row_bytes(&op->attention)};
    case NB_OP_ATTENTION:
        return (handler){nb_webgpu_attention, nb_webgpu_attention_row_bytes(&op->attention)};
    case NB_OP_DELTA: return (handler){nb_webgpu_delta, nb_webgpu_delta_row_bytes(&op->delta)};
    case NB_OP_PICK_ROWS: return (handler){nb_webgpu_pick_rows, word * op->pick.input_stride};
    case NB_OP_TOP_K: return (handler){nb_webgpu_top_k, word * NB_MAX(op->top.width, 2 * shape->candidates)};
    case NB_OP_LOGPROBS:
        return (handler){nb_webgpu_logprobs, word * NB_MAX(op->logprobs.width, shape->selected)};
    case NB_OP_SAMPLE:
        return (handler){nb_webgpu_sample, word * NB_MAX(op->sample.width, 2 * NB_MAX_CANDIDATES)};
    }
    return (handler){0};
}

/* A model's step is submitted whole, with the reading of its result. The public kernels go in lists: short
 * ones after a wait, to start the GPU soon, and then longer ones, to share the cost of submitting. */
static nb_status submit_if_worthwhile(nb_webgpu *gpu) {
    if (gpu->parameters.used <= (uint32_t)SHORTEST_LIST_SLOTS << gpu->doublings)
        return NB_OK;
    gpu->doublings += gpu->doublings < MAX_DOUBLINGS;
    return nb_webgpu_submit(gpu, NULL);
}

static nb_status run(void *state, nb_program *program, const nb_step *step) {
    nb_webgpu *gpu = state;
    for (const nb_op *op = program->ops; op < program->ops + program->count; op++) {
        handler chosen = handler_of(op, &step->shape);
        if (!chosen.run)
            return NB_FAIL(NB_ERROR_UNSUPPORTED, "the webgpu device lacks operation %d", (int)op->kind);
        uint32_t rows = nb_op_rows(op, &step->shape), window;
        NB_TRY(nb_webgpu_window(gpu, chosen.row_bytes, &window));
        for (uint64_t first = 0; first < rows; first += window)
            NB_TRY(chosen.run(&(nb_webgpu_job){gpu, op, step, program->workspace, first,
                                               (uint32_t)NB_MIN(window, rows - first)}));
    }
    return program->repeats ? NB_OK : submit_if_worthwhile(gpu);
}

const nb_backend nb_webgpu_backend = {
    .name = "webgpu",
    .quantizes_cache = true,
    .selects_in_place = true,
    .automatic_variant = "hardware,visible",
    .open = open_webgpu,
    .close = close_webgpu,
    .allocate = nb_webgpu_allocate,
    .free = nb_webgpu_free,
    .free_memory = nb_webgpu_free_memory,
    .max_allocation = nb_webgpu_max_allocation,
    .copy = nb_webgpu_copy,
    .lend = nb_webgpu_lend,
    .wait = nb_webgpu_wait,
    .scan = nb_webgpu_scan,
    .supports = nb_webgpu_supports,
    .packed_bytes = packed_bytes,
    .piece_bytes = nb_webgpu_piece_bytes,
    .pieces_cost = nb_webgpu_buffer_cost,
    .reserve = nb_webgpu_reserve,
    .pack = nb_webgpu_pack,
    .workspace_bytes = workspace_bytes,
    .run = run,
};
