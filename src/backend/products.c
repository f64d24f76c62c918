/* The public kernels that multiply: each checks its arguments and runs one operation. */
#include "backend/matrix.h"
#include "base/error.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* Input rows in one run, which bounds the workspace. */
enum { ROWS_AT_ONCE = 512 };

static uint64_t array_bytes(nb_type type, uint64_t rows, uint64_t width) {
    return nb_size_mul(nb_size_mul(rows, width), nb_float_bytes(type));
}

static nb_status check_array(nb_memory memory, nb_type type, uint64_t rows, uint64_t width,
                             const char *name) {
    NB_REQUIRE(type == NB_F32 || type == NB_F16, "the type of %s must be F32 or F16", name);
    return nb_check_memory(memory, array_bytes(type, rows, width), nb_float_bytes(type), name);
}

/* `inputs` and `outputs` are the values that one input row takes and gives. */
static nb_status check_product(const nb_product *product, uint64_t inputs, uint64_t outputs) {
    NB_TRY(nb_check_extent(product->count, 0, "product.count"));
    NB_TRY(check_array(product->input, product->input_type, product->count, inputs, "the input"));
    return check_array(product->output, product->output_type, product->count, outputs, "the output");
}

/* Gives a checked host copy of the ids, to be freed whether or not this succeeds. */
static nb_status read_ids(nb_call *call, nb_memory memory, uint64_t count, uint32_t limit, const char *name,
                          uint32_t **ids) {
    NB_TRY(nb_check_memory(memory, count * sizeof **ids, sizeof **ids, name));
    *ids = calloc(count + 1, sizeof **ids);
    if (!*ids)
        return NB_FAIL_MEMORY();
    if (count)
        NB_TRY(nb_call_read(call, memory, count * sizeof **ids, *ids));
    for (uint64_t i = 0; i < count; i++)
        NB_REQUIRE((*ids)[i] < limit, "%s[%" PRIu64 "] is %u, but there are only %u", name, i, (*ids)[i],
                   limit);
    return NB_OK;
}

static nb_product_op product_op(const nb_packed *matrix, float alpha, const nb_product *product) {
    return (nb_product_op){.input = {.type = product->input_type,
                                     .precision = product->eight_bit ? NB_8_BIT_IF_CLOSE : NB_16_BIT},
                           .projections = {{.matrix = *matrix}},
                           .projection_count = 1,
                           .output_type = product->output_type,
                           .alpha = alpha};
}

static nb_status run_rows(nb_call *call, nb_op *op, nb_step step, const nb_product *product, uint64_t inputs,
                          uint64_t outputs) {
    if (!product->count)
        return NB_OK;
    uint64_t input_bytes = array_bytes(product->input_type, 1, inputs);
    uint64_t output_bytes = array_bytes(product->output_type, 1, outputs);
    const char *input;
    char *output;
    NB_TRY(nb_call_input(call, product->input, product->count * input_bytes, (const void **)&input));
    NB_TRY(nb_call_output(call, product->output, product->count * output_bytes, (void **)&output));
    for (uint64_t row = 0; row < product->count; row += ROWS_AT_ONCE) {
        step.shape.tokens = (uint32_t)NB_MIN(product->count - row, ROWS_AT_ONCE);
        op->product.input.data = input + row * input_bytes;
        op->product.projections[0].output = output + row * output_bytes;
        NB_TRY(nb_call_run(call, op, &step));
        if (op->kind == NB_OP_EXPERTS) {
            size_t routes = (size_t)step.shape.tokens * op->experts.slots;
            op->experts.experts += routes;
            op->experts.weights = op->experts.weights ? op->experts.weights + routes : NULL;
        }
    }
    return NB_OK;
}

static nb_status check_single(uint32_t experts) {
    NB_REQUIRE(experts == 1, "the weights hold %u experts; only the routed product takes more than one",
               experts);
    return NB_OK;
}

/* Takes either `weights`, which it packs once the rest has been checked, or a packed `matrix`. */
static nb_status multiply(nb_call *call, const nb_checked_weights *weights, nb_packed matrix, float alpha,
                          const nb_product *given) {
    nb_product product;
    NB_TRY(NB_READ_SIZED(product, given));
    NB_TRY(check_single(matrix.experts));
    NB_TRY(check_product(&product, matrix.columns, matrix.rows));
    if (weights)
        NB_TRY(nb_call_pack(call, *weights, &matrix));
    nb_op op = {.kind = NB_OP_LINEAR, .product = product_op(&matrix, alpha, &product)};
    return run_rows(call, &op, (nb_step){0}, &product, matrix.columns, matrix.rows);
}

nb_status nb_matmul(const nb_matrix *matrix, float alpha, const nb_product *product) {
    NB_REQUIRE(matrix, "matrix is NULL");
    nb_call call = nb_call_begin(matrix->device);
    return nb_call_end(&call, multiply(&call, NULL, matrix->packed, alpha, product));
}

nb_status nb_q4k_matmul(nb_device *device, const nb_weights *weights, float alpha,
                        const nb_product *product) {
    NB_REQUIRE(device, "device is NULL");
    nb_checked_weights checked;
    NB_TRY(nb_check_weights(weights, &checked));
    NB_REQUIRE(checked.rows.type == NB_Q4_K, "the weights are %s, not Q4_K",
               nb_facts(checked.rows.type).name);
    nb_call call = nb_call_begin(device);
    return nb_call_end(&call, multiply(&call, &checked, nb_packed_shape(&checked.rows), alpha, product));
}

static nb_status route(nb_call *call, const nb_packed *matrix, const nb_routing *routing,
                       const nb_product *product, uint32_t **ids) {
    NB_TRY(nb_check_range(routing->slots, 1, NB_MAX_SLOTS, "routing.slots"));
    uint64_t inputs = matrix->columns * (routing->input_per_slot ? routing->slots : 1);
    uint64_t outputs = matrix->rows * (routing->weights.data ? 1 : routing->slots);
    NB_TRY(check_product(product, inputs, outputs));
    uint64_t routes = product->count * routing->slots;
    if (routing->weights.data)
        NB_TRY(check_array(routing->weights, NB_F32, routes, 1, "routing.weights"));
    NB_TRY(read_ids(call, routing->experts, routes, matrix->experts, "experts", ids));

    nb_op op = {.kind = NB_OP_EXPERTS,
                .experts = {.product = product_op(matrix, 1, product),
                            .slots = (uint32_t)routing->slots,
                            .input_per_slot = routing->input_per_slot}};
    NB_TRY(nb_call_input(call, routing->experts, routes * sizeof **ids, (const void **)&op.experts.experts));
    NB_TRY(nb_call_input(call, routing->weights, routes * sizeof(float), (const void **)&op.experts.weights));
    return run_rows(call, &op, (nb_step){0}, product, inputs, outputs);
}

nb_status nb_routed_matmul(const nb_matrix *experts, const nb_routing *given_routing,
                           const nb_product *given_product) {
    NB_REQUIRE(experts, "experts is NULL");
    nb_routing routing;
    nb_product product;
    NB_TRY(NB_READ_SIZED(routing, given_routing));
    NB_TRY(NB_READ_SIZED(product, given_product));
    uint32_t *ids = NULL;
    nb_call call = nb_call_begin(experts->device);
    nb_status status = nb_call_end(&call, route(&call, &experts->packed, &routing, &product, &ids));
    free(ids);
    return status;
}

static bool can_select_in_place(const nb_backend *backend, const nb_checked_weights *weights) {
    const nb_rows *rows = &weights->rows;
    return backend->selects_in_place && weights->on_device && rows->type == NB_F16 &&
           rows->columns % NB_GROUP == 0 && (uintptr_t)rows->data % 16 == 0 &&
           rows->row_stride == nb_row_bytes(NB_F16, rows->columns);
}

/* Takes either `weights`, whose chosen rows it packs if it must, or a whole packed `matrix`. */
static nb_status select_logits(nb_call *call, nb_checked_weights *weights, nb_packed matrix,
                               const nb_selection *given, uint32_t **ids) {
    nb_selection selection;
    NB_TRY(NB_READ_SIZED(selection, given));
    NB_TRY(check_single(matrix.experts));
    NB_TRY(nb_check_extent(selection.hidden_count, 0, "selection.hidden_count"));
    NB_TRY(nb_check_extent(selection.id_count, 0, "selection.id_count"));
    NB_REQUIRE(isfinite(selection.softcap), "selection.softcap is not finite");
    uint64_t values =
        nb_size_add(selection.hidden_offset, nb_size_mul(selection.hidden_count, matrix.columns));
    NB_TRY(check_array(selection.hidden, NB_F32, values, 1, "hidden"));
    NB_TRY(check_array(selection.output, NB_F32, selection.hidden_count, selection.id_count, "the output"));
    NB_TRY(read_ids(call, selection.ids, selection.id_count, matrix.rows, "ids", ids));
    if (!selection.id_count || !selection.hidden_count)
        return NB_OK;

    nb_step step = {0};
    bool in_place = weights && can_select_in_place(call->device->backend, weights);
    if (weights && !in_place) {
        weights->rows.rows = (uint32_t)selection.id_count;
        weights->rows.order = *ids;
        NB_TRY(nb_call_pack(call, *weights, &matrix));
    } else {
        matrix.data = in_place ? (void *)weights->rows.data : matrix.data;
        step.shape.selected = (uint32_t)selection.id_count;
        NB_TRY(nb_call_input(call, selection.ids, selection.id_count * sizeof **ids,
                             (const void **)&step.selected));
    }
    nb_product product = {
        .count = selection.hidden_count, .input = selection.hidden, .output = selection.output};
    product.input.data = (float *)selection.hidden.data + selection.hidden_offset;
    nb_op op = {.kind = NB_OP_LOGITS, .product = product_op(&matrix, 1, &product)};
    op.product.softcap = selection.softcap;
    op.product.in_place = in_place;
    return run_rows(call, &op, step, &product, matrix.columns, selection.id_count);
}

static nb_status call_select_logits(nb_device *device, nb_checked_weights *weights, nb_packed matrix,
                                    const nb_selection *selection) {
    uint32_t *ids = NULL;
    nb_call call = nb_call_begin(device);
    nb_status status = nb_call_end(&call, select_logits(&call, weights, matrix, selection, &ids));
    free(ids);
    return status;
}

nb_status nb_selected_logits(nb_device *device, const nb_weights *weights, const nb_selection *selection) {
    NB_REQUIRE(device, "device is NULL");
    nb_checked_weights checked;
    NB_TRY(nb_check_weights(weights, &checked));
    return call_select_logits(device, &checked, nb_packed_shape(&checked.rows), selection);
}

nb_status nb_matrix_selected_logits(const nb_matrix *matrix, const nb_selection *selection) {
    NB_REQUIRE(matrix, "matrix is NULL");
    return call_select_logits(matrix->device, NULL, matrix->packed, selection);
}
