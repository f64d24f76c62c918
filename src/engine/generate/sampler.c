#include "engine/generate/sampler.h"

#include "backend/draw.h"
#include "base/error.h"

typedef struct nb_weighed {
    int32_t token;
    float logit;
    float weight;
} candidate;

static bool penalises(const nb_generate_options *settings) {
    return settings->repeat_penalty != 0 && settings->repeat_penalty != 1;
}

/* A penalty may push all the recent tokens out of the top k. One below 1 could lift any token into it. */
static uint32_t deciding_logits(const nb_generate_options *settings, uint32_t vocabulary, uint64_t lowered) {
    uint64_t top_k = settings->temperature == 0 ? 1 : settings->top_k;
    uint64_t top = top_k + lowered + (penalises(settings) ? NB_PENALTY_WINDOW : 0);
    bool lifts = penalises(settings) && settings->repeat_penalty < 1;
    return !lifts && top <= NB_MIN(vocabulary, NB_MAX_CANDIDATES) ? (uint32_t)top : 0;
}

static bool draws_from_all(const nb_sampler *sampler) {
    uint32_t top_k = sampler->settings.top_k;
    return sampler->settings.temperature > 0 && (!top_k || top_k >= sampler->vocabulary);
}

nb_status nb_sampler_reset(nb_sampler *sampler, const nb_generate_options *settings) {
    NB_REQUIRE(isfinite(settings->temperature) && settings->temperature >= 0,
               "temperature must be 0 or more");
    NB_REQUIRE(settings->top_p >= 0 && settings->top_p <= 1, "top_p must be from 0 to 1");
    NB_REQUIRE(settings->min_p >= 0 && settings->min_p <= 1, "min_p must be from 0 to 1");
    NB_REQUIRE(isfinite(settings->repeat_penalty) && settings->repeat_penalty >= 0,
               "repeat_penalty must be 0 or more");
    *sampler = (nb_sampler){.settings = *settings,
                            .vocabulary = sampler->vocabulary,
                            .candidates = sampler->candidates,
                            .random = settings->seed};
    nb_sampler_expect_lowered(sampler, 0);
    return NB_OK;
}

nb_status nb_sampler_init(nb_sampler *sampler, const nb_generate_options *settings, uint32_t vocabulary,
                          nb_arena *arena) {
    sampler->vocabulary = vocabulary;
    sampler->candidates = nb_arena_array(arena, vocabulary, sizeof(candidate));
    return sampler->candidates ? nb_sampler_reset(sampler, settings) : NB_ERROR_MEMORY;
}

void nb_sampler_expect_lowered(nb_sampler *sampler, uint32_t count) {
    bool from_all = draws_from_all(sampler);
    sampler->device_draws = from_all && !count && !penalises(&sampler->settings);
    sampler->top =
        from_all ? sampler->device_draws : deciding_logits(&sampler->settings, sampler->vocabulary, count);
}

void nb_sampler_note(nb_sampler *sampler, int32_t token) {
    sampler->recent[sampler->seen++ % NB_PENALTY_WINDOW] = token;
}

/* The first logit from `at` on that is above `bar` or not finite. Few are, so whole runs are tested at
 * once, in a loop that vectorises. */
static size_t next_above(const float *logits, size_t at, size_t count, float bar) {
    enum { RUN = 64 };
    while (at < count) {
        if (at % RUN == 0 && at + RUN <= count && !nb_any_outranks(logits + at, RUN, bar))
            at += RUN;
        else if (nb_any_outranks(logits + at, 1, bar))
            break;
        else
            at++;
    }
    return at;
}

static nb_status check_finite(float logit) {
    if (!isfinite(logit))
        return NB_FAIL(NB_ERROR_FORMAT,
                       "the model gave a logit that is not finite; are its weights damaged?");
    return NB_OK;
}

nb_status nb_likeliest(const float *logits, size_t count, int32_t *index) {
    float highest = -INFINITY;
    *index = 0;
    for (size_t i = 0; (i = next_above(logits, i, count, highest)) < count; i++) {
        NB_TRY(check_finite(logits[i]));
        highest = logits[i];
        *index = (int32_t)i;
    }
    return NB_OK;
}

double nb_log_total(const float *logits, size_t count, float highest) {
    double total = 0;
    for (size_t i = 0; i < count; i++)
        total += expf(logits[i] - highest);
    return highest + log(total);
}

/* An extreme penalty must not make a sound logit look like a damaged one. */
float nb_penalised(float logit, float penalty) {
    if (!isfinite(logit))
        return logit;
    return logit > 0 ? fminf(logit / penalty, FLT_MAX) : fmaxf(logit * penalty, -FLT_MAX);
}

/* How many of the recent tokens the penalty falls on. */
static size_t penalised_count(const nb_sampler *sampler) {
    return penalises(&sampler->settings) ? NB_MIN(sampler->seen, NB_PENALTY_WINDOW) : 0;
}

static void penalise_repeats(const nb_sampler *sampler, float *logits) {
    size_t count = penalised_count(sampler);
    float before[NB_PENALTY_WINDOW]; /* read first, so that a repeated token is penalised once */
    for (size_t i = 0; i < count; i++)
        before[i] = logits[sampler->recent[i]];
    for (size_t i = 0; i < count; i++)
        logits[sampler->recent[i]] = nb_penalised(before[i], sampler->settings.repeat_penalty);
}

static void swap(candidate *a, candidate *b) {
    candidate held = *a;
    *a = *b;
    *b = held;
}

static bool is_better(candidate a, candidate b) {
    return nb_is_likelier((nb_candidate){a.token, a.logit}, (nb_candidate){b.token, b.logit});
}

/* For short lists. */
static void sort(candidate *list, size_t count) {
    for (size_t i = 1; i < count; i++)
        for (size_t at = i; at > 0 && is_better(list[at], list[at - 1]); at--)
            swap(&list[at], &list[at - 1]);
}

/* Moves to the front the fewest best candidates whose weights reach `wanted`, the worst of them last,
 * and returns how many they are. It is quickselect by weight: linear, where a sort would not be. */
static size_t keep_best(candidate *list, size_t count, double wanted) {
    size_t first = 0, end = count;
    while (first < end) {
        swap(&list[first + (end - first) / 2], &list[end - 1]);
        candidate pivot = list[end - 1];
        size_t split = first;
        double better = 0;
        for (size_t i = first; i < end - 1; i++)
            if (is_better(list[i], pivot)) {
                better += list[i].weight;
                swap(&list[i], &list[split++]);
            }
        swap(&list[split], &list[end - 1]);
        if (split > first && better >= wanted) {
            end = split;
        } else {
            wanted -= better + pivot.weight;
            first = split + 1;
            if (wanted <= 0)
                break;
        }
    }
    return first;
}

/* Whenever twice `top_k` have gathered, the worse half goes and the bar rises, so that nearly every
 * logit costs one comparison. */
static size_t gather_top_k(const nb_sampler *sampler, const float *logits) {
    size_t vocabulary = sampler->vocabulary, count = 0;
    size_t top_k = sampler->settings.top_k;
    candidate *list = sampler->candidates;
    float bar = -INFINITY;
    for (size_t token = 0; (token = next_above(logits, token, vocabulary, bar)) < vocabulary; token++) {
        list[count++] = (candidate){(int32_t)token, logits[token], 1};
        if (count == 2 * top_k) {
            count = keep_best(list, count, (double)top_k);
            bar = list[count - 1].logit;
        }
    }
    return count > top_k ? keep_best(list, count, (double)top_k) : count;
}

/* Gives the best candidate weight 1, and returns the sum. */
static double weigh(candidate *list, size_t count, float highest, float temperature) {
    double total = 0;
    for (size_t i = 0; i < count; i++) {
        list[i].weight = expf((list[i].logit - highest) / temperature);
        total += list[i].weight;
    }
    return total;
}

static size_t apply_top_p_and_min_p(const nb_sampler *sampler, size_t count, float highest) {
    double top_p = sampler->settings.top_p == 0 ? 1 : sampler->settings.top_p;
    if (top_p == 1 && sampler->settings.min_p == 0)
        return count;
    candidate *list = sampler->candidates;
    double total = weigh(list, count, highest, 1);
    /* Candidates below the second bound weigh too little, even all together, to be within top_p. */
    double least = fmax(sampler->settings.min_p, (1 - top_p) * total / (double)count);
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (list[i].weight >= least)
            list[kept++] = list[i];
    return top_p < 1 ? keep_best(list, kept, top_p * total) : kept;
}

/* SplitMix64, as a number in [0, 1). */
static double next_random(uint64_t *state) {
    uint64_t bits = *state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return (double)((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

static nb_draw draw_with(const nb_generate_options *settings, double fraction) {
    return (nb_draw){.top_p = settings->top_p == 0 ? 1 : settings->top_p,
                     .log_min_p = fmaxf(logf(settings->min_p), -FLT_MAX),
                     .inverse_temperature = fminf(1 / settings->temperature, FLT_MAX),
                     .seed = (uint32_t)(fraction * 0x1p32)};
}

nb_draw nb_sampler_next_draw(const nb_sampler *sampler) {
    uint64_t random = sampler->random; /* the pick moves it on, so a step that fails changes nothing */
    return sampler->device_draws ? draw_with(&sampler->settings, next_random(&random)) : (nb_draw){0};
}

static int32_t draw(nb_sampler *sampler, size_t count, int32_t likeliest, float highest) {
    candidate *list = sampler->candidates;
    count = apply_top_p_and_min_p(sampler, count, highest);
    double total = weigh(list, count, highest, sampler->settings.temperature);
    double left = total * next_random(&sampler->random);
    for (size_t i = 0; i < count; i++) {
        left -= list[i].weight;
        if (left < 0)
            return list[i].token;
    }
    return likeliest;
}

nb_status nb_sampler_pick(nb_sampler *sampler, float *logits, int32_t *token) {
    penalise_repeats(sampler, logits);
    NB_TRY(nb_likeliest(logits, sampler->vocabulary, token));
    if (draws_from_all(sampler)) {
        nb_draw how = draw_with(&sampler->settings, next_random(&sampler->random));
        *token =
            nb_draw_token(logits, sampler->vocabulary, (nb_candidate){*token, logits[*token]}, &how).token;
    } else if (sampler->settings.temperature > 0) {
        size_t count = gather_top_k(sampler, logits);
        if (count <= NB_MAX_CANDIDATES) /* so that a seed draws the same token in both ways */
            sort(sampler->candidates, count);
        *token = draw(sampler, count, *token, logits[*token]);
    }
    nb_sampler_note(sampler, *token);
    return NB_OK;
}

nb_status nb_sampler_pick_among(nb_sampler *sampler, const float *logits, const int32_t *ids,
                                int32_t *token) {
    candidate *list = sampler->candidates;
    size_t recent = penalised_count(sampler);
    for (size_t i = 0; i < sampler->top; i++) {
        bool repeats = false;
        for (size_t j = 0; j < recent; j++)
            repeats |= sampler->recent[j] == ids[i];
        float logit = repeats ? nb_penalised(logits[i], sampler->settings.repeat_penalty) : logits[i];
        list[i] = (candidate){ids[i], logit, 1};
        NB_TRY(check_finite(list[i].logit));
    }
    sort(list, sampler->top);
    *token = list->token;
    if (sampler->device_draws)
        next_random(&sampler->random);
    else if (sampler->settings.temperature > 0)
        *token = draw(sampler, sampler->settings.top_k, list->token, list->logit);
    nb_sampler_note(sampler, *token);
    return NB_OK;
}
