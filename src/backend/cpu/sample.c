/* The SAMPLE operation. backend/sample.h gives the method. */
#include "backend/sample.h"
#include "backend/cpu/cpu.h"

enum { SEGMENTS = 256 };

/* A row that is drawn from without a sort. */
typedef struct urn {
    const float *logits;
    uint32_t width;
    float largest;
    float log_min_p;
    float inverse_temperature;
    nb_candidate bar; /* only likelier tokens can be drawn */
} urn;

static int32_t draw_from_list(const nb_candidate *list, const nb_sampling *sampling) {
    double total_mass = 0;
    for (uint32_t i = 0; i < sampling->top_k; i++)
        total_mass += expf(list[i].logit - list[0].logit);

    double running_weights[NB_MAX_CANDIDATES];
    double mass = 0, weight = 0;
    uint32_t kept = 0;
    for (; kept < sampling->top_k; kept++) {
        float lead = list[kept].logit - list[0].logit;
        bool within_top_p = sampling->top_p >= 1 || mass < sampling->top_p * total_mass;
        if (lead < sampling->log_min_p || !within_top_p)
            break;
        mass += expf(lead);
        weight += expf(lead * sampling->inverse_temperature);
        running_weights[kept] = weight;
    }
    for (uint32_t i = 0; i < kept; i++)
        if (running_weights[i] > weight * nb_list_fraction(sampling->seed))
            return list[i].token;
    return list[0].token;
}

static uint32_t count_likelier(const urn *from, nb_candidate bar) {
    uint32_t count = 0;
    for (int32_t token = 0; token < (int32_t)from->width; token++)
        count += nb_is_likelier((nb_candidate){token, from->logits[token]}, bar);
    return count;
}

/* A bar that exactly `top_k` tokens pass. Its logit is found first, and then among equals its token. */
static nb_candidate find_bar(const urn *from, uint32_t top_k) {
    uint32_t place = 0;
    for (uint32_t bit = 1U << 31; bit; bit >>= 1)
        if (count_likelier(from, (nb_candidate){INT32_MAX, nb_float_in_order(place | bit)}) > top_k)
            place |= bit;
    nb_candidate bar = {0, nb_float_in_order(place)};
    for (int32_t bit = 1 << 30; bit && count_likelier(from, bar) < top_k; bit >>= 1)
        if (count_likelier(from, (nb_candidate){bar.token | bit, bar.logit}) <= top_k)
            bar.token |= bit;
    return bar;
}

static double weight_of_range(const urn *from, uint32_t first, uint32_t end) {
    double total = 0;
    for (uint32_t token = first; token < end; token++) {
        nb_candidate own = {(int32_t)token, from->logits[token]};
        float lead = own.logit - from->largest;
        if (lead >= from->log_min_p && nb_is_likelier(own, from->bar))
            total += expf(lead * from->inverse_temperature);
    }
    return total;
}

/* The token at which the running sum of weights passes that fraction of them all. */
static nb_candidate find_token(const urn *from, float fraction) {
    uint32_t first = 0, end = from->width;
    double left = 0;
    while (end - first > 1) {
        uint32_t length = (uint32_t)nb_ceil_div(end - first, SEGMENTS), chosen = 0;
        double weights[SEGMENTS], total = 0;
        for (uint32_t i = 0; i < SEGMENTS; i++) {
            uint32_t start = first + i * length;
            weights[i] = weight_of_range(from, start, NB_MIN(start + length, end));
            total += weights[i];
        }
        if (end - first == from->width)
            left = total * fraction;
        /* If rounding leaves some over, the last segment with a weight is taken. */
        for (uint32_t i = 0; i < SEGMENTS && left >= 0; i++) {
            chosen = weights[i] > 0 ? i : chosen;
            left -= weights[i];
        }
        left += weights[chosen];
        first += chosen * length;
        end = NB_MIN(first + length, end);
    }
    return (nb_candidate){(int32_t)first, from->logits[first]};
}

/* Of the tokens that pass the bar, with no temperature and no min_p. */
static double mass_above_bar(urn from) {
    from.log_min_p = -INFINITY;
    from.inverse_temperature = 1;
    return weight_of_range(&from, 0, from.width);
}

static int32_t draw_from_row(const float *logits, uint32_t width, float largest,
                             const nb_sampling *sampling) {
    urn from = {logits, width, largest, sampling->log_min_p, sampling->inverse_temperature, {0, -INFINITY}};
    if (sampling->top_k)
        from.bar = find_bar(&from, sampling->top_k);
    double allowed = sampling->top_p < 1 ? sampling->top_p * mass_above_bar(from) : 0;
    for (uint32_t attempt = 0;; attempt++) {
        from.bar = find_token(&from, nb_attempt_fraction(sampling->seed, attempt));
        if (sampling->top_p >= 1 || mass_above_bar(from) < allowed)
            return from.bar.token;
    }
}

/* Most words allow all their tokens or none, and those need no look at each bit. */
static void apply_mask(float *logits, uint32_t width, const uint32_t *mask) {
    for (uint32_t first = 0; first < width; first += 32) {
        uint32_t word = mask[first / 32], end = NB_MIN(first + 32, width);
        for (uint32_t token = first; word == 0 && token < end; token++)
            logits[token] = nb_masked_logit(logits[token], false);
        for (uint32_t token = first; word != 0 && word != UINT32_MAX && token < end; token++)
            logits[token] = nb_masked_logit(logits[token], nb_mask_allows(mask, token));
    }
}

static void sample_row(const nb_cpu_job *job, uint64_t row) {
    static const nb_sampling greedy = NB_GREEDY_SAMPLING;
    const nb_sample_op *op = &job->op->sample;
    const nb_sampling *sampling = job->step->shape.draws ? &op->samplings[row] : &greedy;
    float *logits = op->logits + row * op->width;
    nb_logit_edit *edits = op->edits + sampling->first_edit;

    if (sampling->wants_log_total)
        op->log_totals[row] = (float)job->cpu->tier->log_sum_exp(logits, op->width);
    for (nb_logit_edit *edit = edits; edit < edits + sampling->edit_count; edit++) {
        edit->original = logits[edit->token];
        logits[edit->token] = nb_edited_logit(edit->original, edit);
    }
    if (sampling->mask)
        apply_mask(logits, op->width, nb_mask_of(op, sampling));

    nb_candidate list[NB_MAX_CANDIDATES] = {0};
    nb_cpu_top_of_row(logits, op->width, list, nb_listed_candidates(sampling));
    int32_t token;
    if (!isfinite(list[0].logit))
        token = list[0].token;
    else if (sampling->given_token >= 0)
        token = sampling->given_token;
    else if (nb_draws_from_list(sampling))
        token = draw_from_list(list, sampling);
    else
        token = draw_from_row(logits, op->width, list[0].logit, sampling);

    op->picks[row] = (nb_candidate){token, logits[token]};
    for (const nb_logit_edit *edit = edits; edit < edits + sampling->edit_count; edit++)
        if (edit->token == token)
            op->picks[row].logit = edit->original;
}

static void sample_rows(const void *job, uint64_t first, uint64_t end) {
    for (uint64_t row = first; row < end; row++)
        sample_row(job, row);
}

void nb_cpu_sample(const nb_cpu_job *job) {
    if (job->step->shape.sample_candidates)
        nb_cpu_split(job->cpu, job->rows, 1, sample_rows, job);
}
