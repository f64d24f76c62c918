#include "model/forward/writer.h"

/* ---- Segments ---- */

nb_op *nb_write_op(nb_writer *list, nb_op_kind kind) {
    nb_forward *forward = list->forward;
    forward->segments[forward->segment_count - 1].count++;
    nb_op *op = &forward->ops[forward->count++];
    *op = (nb_op){.kind = kind, .outputs_only = list->outputs_only};
    return op;
}

/* The last segment, which is a new one if that had operations. */
static nb_segment *empty_segment(nb_writer *list) {
    nb_forward *forward = list->forward;
    if (!forward->segment_count || forward->segments[forward->segment_count - 1].count)
        forward->segments[forward->segment_count++] =
            (nb_segment){.side = list->side, .first = forward->count};
    return &forward->segments[forward->segment_count - 1];
}

void nb_enter_side(nb_writer *list, nb_side side) {
    if (side != list->side || !list->forward->segment_count)
        empty_segment(list)->side = side;
    list->side = side;
    list->model = list->setup.models[side];
    list->state = &list->setup.activations[side];
}

void nb_hand_over(nb_writer *list, nb_side to_side, const float *from, float *to, uint32_t width) {
    nb_segment *next = empty_segment(list);
    next->handovers[next->handover_count++] = (nb_handover){to_side, from, to, width, list->outputs_only};
}

/* ---- Operations ---- */

void nb_add_projection(nb_linear_draft *to, const nb_linear *linear, float *output) {
    if (!nb_is_present(linear))
        return;
    nb_projection projection = {.matrix = linear->weight, .bias = linear->bias, .output = output};
    to->orders[to->op.projection_count] = linear->input_order;
    to->op.projections[to->op.projection_count++] = projection;
}

nb_linear_draft nb_product_of(const nb_writer *list, const float *input, const float *norm,
                              const nb_linear *linear, float *output) {
    nb_operand operand = {
        .data = input,
        .type = NB_F32,
        .norm = norm,
        .epsilon = list->model->epsilon,
        .precision = NB_8_BIT,
    };
    nb_linear_draft result = {.op = {.input = operand, .output_type = NB_F32, .alpha = 1}};
    nb_add_projection(&result, linear, output);
    return result;
}

void nb_write_norm(nb_writer *list, const float *input, const float *norm, float kept, float scale,
                   float *output) {
    nb_write_op(list, NB_OP_NORM)->norm = (nb_norm_op){
        .input = input,
        .weight = norm,
        .epsilon = list->model->epsilon,
        .width = list->model->width,
        .parts = 1,
        .kept = kept,
        .scale = scale,
        .output = output,
    };
}

/* The norm's weights are in the input's own order, so it must come before the columns move. */
static void add_input_norm(nb_writer *list, nb_operand *input) {
    nb_write_norm(list, input->data, input->norm, 0, 1, list->state->normed);
    input->data = list->state->normed;
    input->norm = NULL;
}

/* `order` may be NULL. */
static void add_launch(nb_writer *list, nb_product_op op, const uint32_t *order) {
    if (order) {
        uint32_t width = op.projections[0].matrix.columns;
        nb_write_op(list, NB_OP_PICK_ROWS)->pick = (nb_pick_op){
            .input = op.input.data,
            .output = list->state->ordered,
            .width = width,
            .input_stride = width,
            .picked = NB_ALL_ROWS,
            .columns = order,
        };
        op.input.data = list->state->ordered;
    }
    nb_write_op(list, NB_OP_LINEAR)->product = op;
}

/* A launch for each matrix. The first goes last, since a gate needs its ups. */
static void add_separate_launches(nb_writer *list, const nb_linear_draft *whole) {
    for (uint32_t i = whole->op.projection_count; i-- > 0;) {
        nb_product_op op = whole->op;
        op.projections[0] = whole->op.projections[i];
        op.projection_count = 1;
        if (i > 0) {
            op.glu = (nb_glu){0};
        } else if (op.glu.activation) {
            op.glu.ups = whole->op.projections[1].output;
            op.glu.up_stride = whole->op.projections[1].matrix.rows;
        }
        add_launch(list, op, whole->orders[i]);
    }
}

void nb_write_linear(nb_writer *list, nb_linear_draft whole) {
    bool orders_differ = false;
    for (uint32_t i = 1; i < whole.op.projection_count; i++)
        orders_differ |= whole.orders[i] != whole.orders[0];
    if (whole.op.input.norm && (whole.orders[0] || orders_differ))
        add_input_norm(list, &whole.op.input);
    if (orders_differ)
        add_separate_launches(list, &whole);
    else
        add_launch(list, whole.op, whole.orders[0]);
}

float *nb_write_pick(nb_writer *list, const float *input, nb_picked picked, uint32_t width, float *output) {
    nb_write_op(list, NB_OP_PICK_ROWS)->pick = (nb_pick_op){
        .input = input,
        .output = output,
        .width = width,
        .input_stride = width,
        .picked = picked,
    };
    return output;
}
