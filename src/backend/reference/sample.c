/* TOP_K, LOGPROBS and SAMPLE. */
#include "backend/sample.h"
#include "backend/reference/reference.h"

#include <stdlib.h>

static bool comes_before(nb_candidate a, nb_candidate b) {
    float rank_a = nb_rank(a.logit);
    float rank_b = nb_rank(b.logit);
    return rank_a == rank_b ? a.token < b.token : rank_a > rank_b;
}

static double log_total(const float *logits, size_t width) {
    double max_logit = -INFINITY;
    for (size_t token = 0; token < width; token++)
        max_logit = NB_MAX(max_logit, logits[token]); /* fmax here crashes gcc 12 for Arm */
    double total = 0;
    for (size_t token = 0; token < width; token++)
        total += exp(logits[token] - max_logit);
    return max_logit + log(total);
}

void nb_reference_top_k(const nb_top_op *op, const nb_step *step, uint64_t row) {
    const float *logits = op->logits + row * op->width;
    uint32_t count = step->shape.candidates;
    nb_candidate *list = op->output + row * count;
    for (uint32_t i = 0; i < count; i++) {
        nb_candidate best = {.token = -1};
        for (int32_t token = 0; token < (int32_t)op->width; token++) {
            nb_candidate own = {.token = token, .logit = logits[token]};
            bool is_listed = i > 0 && !comes_before(list[i - 1], own);
            if (!is_listed && (best.token < 0 || comes_before(own, best)))
                best = own;
        }
        list[i] = best;
    }
}

void nb_reference_logprobs(const nb_logprobs_op *op, const nb_step *step, uint64_t row) {
    if (!step->shape.logprobs)
        return;
    const float *logits = op->logits + row * op->width;
    double total = log_total(logits, op->width);
    float *output = op->output + row * step->shape.selected;
    for (size_t i = 0; i < step->shape.selected; i++)
        output[i] = (float)(logits[step->selected[i]] - total);
}

static int by_rank(const void *a, const void *b) {
    return comes_before(*(const nb_candidate *)a, *(const nb_candidate *)b) ? -1 : 1;
}

/* How many of the first `count` ranked tokens top_p keeps. */
static size_t count_within_top_p(const nb_candidate *ranked, size_t count, float top_p) {
    double total = 0;
    for (size_t i = 0; i < count; i++)
        total += exp((double)ranked[i].logit - ranked[0].logit);
    size_t kept = 0;
    for (double mass = 0; kept < count && (top_p == 1 || mass < top_p * total); kept++)
        mass += exp((double)ranked[kept].logit - ranked[0].logit);
    return kept;
}

/* With min_p and the temperature. */
static double weight_of(const nb_candidate *ranked, size_t place, const nb_sampling *sampling) {
    double lead = (double)ranked[place].logit - ranked[0].logit;
    return lead >= sampling->log_min_p ? exp(lead * sampling->inverse_temperature) : 0;
}

/* Where the running sum of the weights passes that fraction of them all. */
static size_t find_place(const double *weights, size_t count, float fraction) {
    double total = 0;
    for (size_t i = 0; i < count; i++)
        total += weights[i];
    size_t place = 0;
    double sum = weights[0];
    while (sum <= total * fraction)
        sum += weights[++place];
    return place;
}

static int32_t draw(const nb_candidate *ranked, size_t width, const nb_sampling *sampling, double *weights) {
    size_t eligible = sampling->top_k ? sampling->top_k : width;
    size_t kept = count_within_top_p(ranked, eligible, sampling->top_p);
    if (nb_draws_from_list(sampling)) {
        for (size_t i = 0; i < kept; i++)
            weights[i] = weight_of(ranked, i, sampling);
        return ranked[find_place(weights, kept, nb_list_fraction(sampling->seed))].token;
    }
    for (uint32_t attempt = 0;; attempt++) {
        for (size_t i = 0; i < width; i++)
            weights[ranked[i].token] = i < eligible ? weight_of(ranked, i, sampling) : 0;
        int32_t token = (int32_t)find_place(weights, width, nb_attempt_fraction(sampling->seed, attempt));
        size_t rank = 0;
        while (ranked[rank].token != token)
            rank++;
        if (rank < kept)
            return token;
        eligible = rank;
    }
}

void nb_reference_sample(const nb_sample_op *op, const nb_step *step, uint64_t row, double *workspace) {
    static const nb_sampling greedy = NB_GREEDY_SAMPLING;
    if (!step->shape.sample_candidates)
        return;
    const nb_sampling *sampling = step->shape.draws ? &op->samplings[row] : &greedy;
    const float *logits = op->logits + row * op->width;
    if (sampling->wants_log_total)
        op->log_totals[row] = (float)log_total(logits, op->width);

    nb_candidate *ranked = (nb_candidate *)(workspace + op->width);
    for (int32_t token = 0; token < (int32_t)op->width; token++)
        ranked[token] = (nb_candidate){.token = token, .logit = logits[token]};
    for (size_t i = 0; i < sampling->edit_count; i++) {
        const nb_logit_edit *edit = &op->edits[sampling->first_edit + i];
        ranked[edit->token].logit = nb_edited_logit(logits[edit->token], edit);
    }
    for (uint32_t token = 0; sampling->mask && token < op->width; token++)
        ranked[token].logit =
            nb_masked_logit(ranked[token].logit, nb_mask_allows(nb_mask_of(op, sampling), token));
    qsort(ranked, op->width, sizeof *ranked, by_rank);

    int32_t token = ranked[0].token;
    if (isfinite(ranked[0].logit))
        token =
            sampling->given_token >= 0 ? sampling->given_token : draw(ranked, op->width, sampling, workspace);
    op->picks[row] = (nb_candidate){.token = token, .logit = logits[token]};
}
