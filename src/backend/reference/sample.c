/* TOP_K, LOGPROBS and DRAW. */
#include "backend/draw.h"
#include "backend/reference/reference.h"

static bool comes_before(const float *logits, int32_t a, int32_t b) {
    float rank_a = nb_rank(logits[a]);
    float rank_b = nb_rank(logits[b]);
    return rank_a == rank_b ? a < b : rank_a > rank_b;
}

void nb_reference_top_k(const nb_top_op *op, const nb_step *step, uint64_t row) {
    const float *logits = op->logits + row * op->width;
    uint32_t count = step->shape.candidates;
    nb_candidate *list = op->output + row * count;
    for (uint32_t i = 0; i < count; i++) {
        int32_t best = -1;
        for (int32_t token = 0; token < (int32_t)op->width; token++) {
            bool is_listed = i > 0 && !comes_before(logits, list[i - 1].token, token);
            if (!is_listed && (best < 0 || comes_before(logits, token, best)))
                best = token;
        }
        list[i] = (nb_candidate){.token = best, .logit = logits[best]};
    }
}

void nb_reference_logprobs(const nb_logprobs_op *op, const nb_step *step, uint64_t row) {
    if (!step->shape.logprobs)
        return;
    const float *logits = op->logits + row * op->width;
    double max_logit = -INFINITY;
    for (size_t token = 0; token < op->width; token++)
        max_logit = NB_MAX(max_logit, logits[token]); /* fmax here crashes gcc 12 for Arm */
    double total = 0;
    for (size_t token = 0; token < op->width; token++)
        total += exp(logits[token] - max_logit);
    float *output = op->output + row * step->shape.selected;
    for (size_t i = 0; i < step->shape.selected; i++)
        output[i] = (float)(logits[step->selected[i]] - max_logit - log(total));
}

void nb_reference_draw(const nb_draw_op *op, const nb_step *step, uint64_t row) {
    if (!step->shape.draws)
        return;
    const nb_draw *draw = &op->draws[row];
    nb_candidate *best = op->candidates + row * step->shape.candidates;
    if (draw->top_p > 0 && isfinite(best->logit))
        *best = nb_draw_token(op->logits + row * op->width, op->width, *best, draw);
}
