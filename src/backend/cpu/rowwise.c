/* The light operations, which treat each row by itself. */
#include "backend/cpu/cpu.h"

#include <math.h>

enum { WORTHWHILE_VALUES = 8192 };

static void embed_rows(const void *context, uint64_t first, uint64_t end) {
    const nb_cpu_job *job = context;
    const nb_embed_op *op = &job->op->embed;
    for (uint64_t row = first; row < end; row++) {
        float *output = op->output + row * op->table.columns;
        nb_unpack_row(&op->table, job->step->tokens[row].id, output);
        for (size_t i = 0; i < op->table.columns; i++)
            output[i] *= op->scale;
    }
}

void nb_cpu_embed(const nb_cpu_job *job) {
    nb_cpu_split(job->cpu, job->rows, 1, embed_rows, job);
}

static void pick_rows(const void *context, uint64_t first, uint64_t end) {
    const nb_cpu_job *job = context;
    nb_pick_op op = job->op->pick;
    for (uint64_t row = first; row < end; row++) {
        uint64_t from = op.picked == NB_ALL_ROWS ? row : job->step->output_rows[row];
        const float *input = op.input + from * op.input_stride;
        float *output = op.output + row * op.width;
        if (op.columns)
            for (size_t i = 0; i < op.width; i++)
                output[i] = input[op.columns[i]];
        else
            memcpy(output, input, op.width * sizeof(float));
    }
}

void nb_cpu_pick_rows(const nb_cpu_job *job) {
    nb_cpu_split(job->cpu, job->rows, WORTHWHILE_VALUES / job->op->pick.width, pick_rows, job);
}

static void normalize_parts(const void *context, uint64_t first, uint64_t end) {
    const nb_cpu_job *job = context;
    nb_norm_op op = job->op->norm;
    for (uint64_t part = first; part < end; part++) {
        const float *input = op.input + part * op.width;
        float *output = op.output + part * op.width;
        float factor = job->cpu->tier->inverse_rms(NB_F32, input, op.width, op.epsilon);
        for (size_t i = 0; i < op.width; i++)
            output[i] =
                ((op.kept == 0 ? 0 : output[i] * op.kept) + input[i] * factor * op.weight[i]) * op.scale;
    }
}

void nb_cpu_norm(const nb_cpu_job *job) {
    const nb_norm_op *op = &job->op->norm;
    nb_cpu_split(job->cpu, (uint64_t)job->rows * op->parts, WORTHWHILE_VALUES / op->width, normalize_parts,
                 job);
}

/* In one pass, which keeps the best so far in order. Whatever the logits hold, even NaN, the experts are
 * distinct and exist. */
static void choose_experts(const nb_route_op *op, const float *logits, uint32_t *restrict experts) {
    for (uint32_t expert = 0; expert < op->count; expert++) {
        uint32_t slot = NB_MIN(expert, op->slots);
        for (; slot > 0 && logits[expert] > logits[experts[slot - 1]]; slot--)
            if (slot < op->slots)
                experts[slot] = experts[slot - 1];
        if (slot < op->slots)
            experts[slot] = expert;
    }
}

static void route_row(const nb_route_op *op, const float *logits, uint32_t *experts, float *weights) {
    choose_experts(op, logits, experts);
    bool sums_all = op->gating == NB_SOFTMAX_OF_ALL;
    float largest = logits[experts[0]], total = 0;
    for (uint32_t i = 0; i < (sums_all ? op->count : op->slots); i++)
        total += expf(logits[sums_all ? i : experts[i]] - largest);
    for (size_t slot = 0; slot < op->slots; slot++) {
        float logit = logits[experts[slot]];
        weights[slot] = op->gating == NB_SIGMOID ? 1 / (1 + expf(-logit)) : expf(logit - largest) / total;
        if (op->scales)
            weights[slot] *= op->scales[experts[slot]];
    }
}

static void route_rows(const void *context, uint64_t first, uint64_t end) {
    const nb_route_op *op = &((const nb_cpu_job *)context)->op->route;
    for (uint64_t row = first; row < end; row++)
        route_row(op, op->logits + row * op->count, op->experts + row * op->slots,
                  op->weights + row * op->slots);
}

void nb_cpu_route(const nb_cpu_job *job) {
    const nb_route_op *op = &job->op->route;
    nb_cpu_split(job->cpu, job->rows, WORTHWHILE_VALUES / op->count, route_rows, job);
}

static void logprobs_of_rows(const void *context, uint64_t first, uint64_t end) {
    const nb_cpu_job *job = context;
    const nb_logprobs_op *op = &job->op->logprobs;
    uint32_t count = job->step->shape.selected;
    for (uint64_t row = first; row < end; row++) {
        const float *logits = op->logits + row * op->width;
        double log_total = job->cpu->tier->log_sum_exp(logits, op->width);
        for (size_t i = 0; i < count; i++)
            op->output[row * count + i] = (float)(logits[job->step->selected[i]] - log_total);
    }
}

void nb_cpu_logprobs(const nb_cpu_job *job) {
    if (job->step->shape.logprobs)
        nb_cpu_split(job->cpu, job->rows, 1, logprobs_of_rows, job);
}
