/* LINEAR, LOGITS and EXPERTS, with all that is fused into them. In order: the input's norm, the matrix,
 * alpha, the bias, the soft cap, the gated activation, the routes' weights, and the residual add. */
#include "backend/reference/reference.h"

/* Reads one row of the input, through its norm if it has one. */
static void read_input(const nb_product_op *op, uint64_t row, double *input) {
    size_t columns = op->projections[0].matrix.columns;
    for (size_t i = 0; i < columns; i++)
        input[i] = nb_load_float(op->input.type, op->input.data, row * columns + i);
    if (!op->input.norm)
        return;
    double factor = nb_reference_inverse_rms(input, columns, op->input.epsilon);
    for (size_t i = 0; i < columns; i++)
        input[i] *= factor * op->input.norm[i];
}

/* The input through one row of a projection's matrix. */
static double project(const nb_product_op *op, const nb_projection *projection, uint64_t expert,
                      uint64_t matrix_row, const double *input) {
    const nb_packed *matrix = &projection->matrix;
    const float *weights = nb_reference_weights(matrix, expert, matrix_row);
    double sum = 0;
    for (size_t i = 0; i < matrix->columns; i++)
        sum += weights[i] * input[i];
    double value = op->alpha * sum;
    if (projection->bias)
        value += projection->bias[expert * matrix->rows + matrix_row];
    if (op->softcap > 0)
        value = op->softcap * tanh(value / op->softcap);
    return value;
}

static double gelu(double x) {
    return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

/* Unlike fmin and fmax, this keeps a NaN. */
static double clamp(double x, double min, double max) {
    if (x < min)
        return min;
    return x > max ? max : x;
}

static double gated_activation(const nb_glu *glu, double gate, double up) {
    switch (glu->activation) {
    case NB_SILU: return gate * nb_reference_sigmoid(gate) * up;
    case NB_GELU: return gelu(gate) * up;
    case NB_CLAMPED:
        gate = clamp(gate, -INFINITY, glu->limit);
        up = clamp(up, -glu->limit, glu->limit);
        return gate * nb_reference_sigmoid(1.702 * gate) * (up + 1);
    case NB_NO_ACTIVATION: break;
    }
    return gate;
}

/* A gated activation makes one output of its two projections. */
static size_t output_count(const nb_product_op *op) {
    return op->glu.activation ? 1 : op->projection_count;
}

/* One value of a projection's output, for the step's `row`. */
static double output_value(const nb_product_op *op, const nb_projection *projection, uint64_t expert,
                           uint64_t matrix_row, const double *input, uint64_t row) {
    double value = project(op, projection, expert, matrix_row, input);
    if (!op->glu.activation)
        return value;
    double up = op->projection_count > 1 ? project(op, &op->projections[1], expert, matrix_row, input)
                                         : op->glu.ups[row * op->glu.up_stride + matrix_row];
    return gated_activation(&op->glu, value, up);
}

static void write_output(const nb_product_op *op, void *output, uint64_t index, double value) {
    if (op->accumulate)
        value += nb_load_float(op->output_type, output, index);
    nb_store_float(op->output_type, output, index, (float)value);
}

void nb_reference_product(const nb_op *op, const nb_step *step, uint64_t row, double *workspace) {
    const nb_product_op *product = &op->product;
    double *input = workspace;
    read_input(product, row, input);
    uint32_t selected = nb_op_selected(op, &step->shape);
    for (size_t i = 0; i < output_count(product); i++) {
        const nb_projection *projection = &product->projections[i];
        uint64_t width = selected ? selected : projection->matrix.rows;
        for (uint64_t column = 0; column < width; column++) {
            uint64_t matrix_row = selected ? step->selected[column] : column;
            double value = output_value(product, projection, 0, matrix_row, input, row);
            write_output(product, projection->output, row * width + column, value);
        }
    }
}

/* A route is one slot of one row. With weights a row has one output, and otherwise each route has. */
void nb_reference_experts(const nb_experts_op *op, uint64_t row, double *workspace) {
    const nb_product_op *product = &op->product;
    const nb_projection *projection = &product->projections[0];
    uint64_t columns = projection->matrix.columns;
    uint64_t width = projection->matrix.rows;
    uint64_t first_route = row * op->slots;

    double *inputs = workspace; /* [slots][columns] */
    for (size_t slot = 0; slot < op->slots; slot++)
        read_input(product, op->input_per_slot ? first_route + slot : row, inputs + slot * columns);

    for (uint64_t column = 0; column < width; column++) {
        double weighted_sum = 0;
        for (size_t slot = 0; slot < op->slots; slot++) {
            uint64_t route = first_route + slot;
            uint32_t expert = op->experts[route];
            double value = output_value(product, projection, expert, column, inputs + slot * columns, row);
            if (op->weights)
                weighted_sum += op->weights[route] * value;
            else
                write_output(product, projection->output, route * width + column, value);
        }
        if (op->weights)
            write_output(product, projection->output, row * width + column, weighted_sum);
    }
}
