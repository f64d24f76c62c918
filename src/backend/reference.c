/* The four kernels and top-k as plainly as they can be written, with float64 sums. The harness holds every
 * other back end to this one. It "packs" weights by decoding them to floats. */
#include "backend/backend.h"
#include "backend/host_memory.h"
#include "base/error.h"

#include <math.h>
#include <stdio.h>

static double dot(const nb_product_op *op, uint64_t input_row, uint64_t matrix_row) {
    const nb_packed *matrix = &op->projections[0].matrix;
    const float *weights = (const float *)matrix->data + matrix_row * matrix->columns;
    double sum = 0;
    for (uint64_t k = 0; k < matrix->columns; k++)
        sum += (double)nb_load_float(op->input.type, op->input.data, input_row * matrix->columns + k) *
               weights[k];
    return sum;
}

static void product(const nb_product_op *op, const nb_step *step, uint64_t row) {
    uint64_t width = step->shape.selected ? step->shape.selected : op->projections[0].matrix.rows;
    for (uint64_t n = 0; n < width; n++) {
        double value = op->alpha * dot(op, row, step->shape.selected ? step->selected[n] : n);
        if (op->softcap > 0)
            value = op->softcap * tanh(value / op->softcap);
        nb_store_float(op->output_type, op->projections[0].output, row * width + n, (float)value);
    }
}

static void experts(const nb_experts_op *op, uint64_t row) {
    const nb_product_op *product = &op->product;
    uint64_t width = product->projections[0].matrix.rows;
    void *output = product->projections[0].output;
    for (uint64_t n = 0; n < width; n++) {
        double sum = 0;
        for (uint64_t route = row * op->slots; route < (row + 1) * op->slots; route++) {
            double value = dot(product, op->input_per_slot ? route : row, op->experts[route] * width + n);
            if (op->weights)
                sum += op->weights[route] * value;
            else
                nb_store_float(product->output_type, output, route * width + n, (float)value);
        }
        if (op->weights)
            nb_store_float(product->output_type, output, row * width + n, (float)sum);
    }
}

static void expand(const nb_expand_op *op, uint64_t row) {
    for (uint64_t group = 0; group < op->source.columns / NB_GROUP; group++) {
        uint8_t codes[NB_GROUP];
        nb_group_codes(&op->source, row, group, codes);
        float scale = nb_mxfp4_scale(*nb_block_header(&op->source, row, group), op->ocp_scales);
        for (uint64_t j = 0; j < NB_GROUP; j++)
            nb_store_float(op->output_type, op->output, row * op->source.columns + group * NB_GROUP + j,
                           nb_mxfp4_value(codes[j]) * scale);
    }
}

static void gather(const nb_gather_op *op, uint64_t row) {
    uint32_t id = op->ids[row];
    for (uint32_t column = 0; column < op->columns; column++)
        nb_store_float(op->output_type, op->output, row * op->columns + column,
                       id < op->rows ? nb_gather_value(op, id, op->first_column + column) : 0);
}

static bool comes_before(const float *logits, int32_t a, int32_t b) {
    return nb_rank(logits[a]) == nb_rank(logits[b]) ? a < b : nb_rank(logits[a]) > nb_rank(logits[b]);
}

static void top_k(const nb_top_op *op, uint32_t count, uint64_t row) {
    const float *logits = op->logits + row * op->width;
    nb_candidate *list = op->output + row * count;
    for (uint32_t i = 0; i < count; i++) {
        int32_t best = -1;
        for (int32_t token = 0; token < (int32_t)op->width; token++)
            if ((i == 0 || comes_before(logits, list[i - 1].token, token)) &&
                (best < 0 || comes_before(logits, token, best)))
                best = token;
        list[i] = (nb_candidate){best, logits[best]};
    }
}

static nb_status run(void *state, nb_program *program, const nb_step *step) {
    (void)state;
    if (program->count != 1)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "the reference device runs the four kernels, not models");
    const nb_op *op = program->ops;
    for (uint64_t row = 0; row < nb_op_rows(op, &step->shape); row++) {
        switch (op->kind) {
        case NB_OP_LINEAR:
        case NB_OP_LOGITS: product(&op->product, step, row); break;
        case NB_OP_EXPERTS: experts(&op->experts, row); break;
        case NB_OP_EXPAND: expand(&op->expand, row); break;
        case NB_OP_GATHER: gather(&op->gather, row); break;
        case NB_OP_TOP_K: top_k(&op->top, step->shape.candidates, row); break;
        default:
            return NB_FAIL(NB_ERROR_UNSUPPORTED, "the reference device lacks operation %d", (int)op->kind);
        }
    }
    return NB_OK;
}

static uint64_t packed_bytes(const nb_packed *matrix) {
    return (uint64_t)matrix->experts * matrix->rows * matrix->columns * sizeof(float);
}

static nb_status pack(void *state, const nb_rows *source, const nb_packed *matrix) {
    (void)state;
    for (uint64_t row = 0; row < (uint64_t)matrix->experts * matrix->rows; row++)
        nb_decode_row(source, row, (float *)matrix->data + row * matrix->columns);
    return NB_OK;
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

static uint64_t workspace_bytes(const nb_op *op, uint32_t rows) {
    (void)op, (void)rows;
    return 0;
}

const nb_backend nb_reference_backend = {
    .name = "reference",
    .uses_host_memory = true,
    .open = open_reference,
    .close = close_reference,
    .allocate = nb_host_allocate,
    .free = nb_host_free,
    .copy = copy,
    .wait = nb_host_wait,
    .scan = scan,
    .supports = nb_layout_exists,
    .packed_bytes = packed_bytes,
    .pack = pack,
    .workspace_bytes = workspace_bytes,
    .run = run,
};
