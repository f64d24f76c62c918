/* EMBED, NORM, ROUTE and PICK_ROWS. */
#include "backend/reference/reference.h"

void nb_reference_embed(const nb_embed_op *op, const nb_step *step, uint64_t row) {
    const float *embedding = nb_reference_weights(&op->table, 0, step->tokens[row].id);
    float *output = op->output + row * op->table.columns;
    for (size_t i = 0; i < op->table.columns; i++)
        output[i] = embedding[i] * op->scale;
}

double nb_reference_sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

double nb_reference_inverse_rms(const double *values, size_t count, double epsilon) {
    double squares = 0;
    for (size_t i = 0; i < count; i++)
        squares += values[i] * values[i];
    return 1 / sqrt(squares / (double)count + epsilon);
}

void nb_reference_norm(const nb_norm_op *op, uint64_t row, double *workspace) {
    double *input = workspace;
    for (size_t part = 0; part < op->parts; part++) {
        uint64_t first = (row * op->parts + part) * op->width;
        for (size_t i = 0; i < op->width; i++)
            input[i] = op->input[first + i];
        double factor = nb_reference_inverse_rms(input, op->width, op->epsilon);
        float *output = op->output + first;
        for (size_t i = 0; i < op->width; i++) {
            double kept = op->kept == 0 ? 0 : (double)output[i] * op->kept;
            double normed = input[i] * factor * op->weight[i];
            output[i] = (float)((kept + normed) * op->scale);
        }
    }
}

/* The expert with the largest logit among those not yet chosen; the first of equals. */
static uint32_t best_remaining(const float *logits, uint32_t count, const bool *chosen) {
    uint32_t best = 0;
    while (chosen[best])
        best++;
    for (uint32_t expert = best; expert < count; expert++)
        if (!chosen[expert] && logits[expert] > logits[best])
            best = expert;
    return best;
}

void nb_reference_route(const nb_route_op *op, uint64_t row) {
    const float *logits = op->logits + row * op->count;
    uint32_t *experts = op->experts + row * op->slots;
    float *weights = op->weights + row * op->slots;

    bool chosen[NB_MAX_ROUTED_EXPERTS] = {0};
    for (size_t slot = 0; slot < op->slots; slot++) {
        experts[slot] = best_remaining(logits, op->count, chosen);
        chosen[experts[slot]] = true;
    }

    double max_logit = logits[experts[0]];
    double total = 0;
    for (size_t expert = 0; expert < op->count; expert++)
        if (chosen[expert] || op->gating == NB_SOFTMAX_OF_ALL)
            total += exp(logits[expert] - max_logit);

    for (size_t slot = 0; slot < op->slots; slot++) {
        double logit = logits[experts[slot]];
        double weight =
            op->gating == NB_SIGMOID ? nb_reference_sigmoid(logit) : exp(logit - max_logit) / total;
        weights[slot] = (float)(weight * (op->scales ? op->scales[experts[slot]] : 1));
    }
}

void nb_reference_pick_rows(const nb_pick_op *op, const nb_step *step, uint64_t row) {
    uint64_t source = op->picked == NB_OUTPUT_ROWS ? step->output_rows[row] : row;
    for (size_t i = 0; i < op->width; i++)
        op->output[row * op->width + i] =
            op->input[source * op->input_stride + (op->columns ? op->columns[i] : i)];
}
