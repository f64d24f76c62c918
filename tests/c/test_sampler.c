#include "base/numbers.h"
#include "engine/generate/sampler.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { VOCABULARY = 300, DRAWS = 4000 };

typedef struct ranked {
    int token;
    double logit;
} ranked;

static int by_rank(const void *left, const void *right) {
    const ranked *a = left, *b = right;
    return a->logit == b->logit ? a->token - b->token : a->logit < b->logit ? 1 : -1;
}

/* The definition, by a full sort. */
static void expected_chances(const float *logits, const nb_generate_options *settings, double *chances) {
    ranked order[VOCABULARY];
    for (int i = 0; i < VOCABULARY; i++)
        order[i] = (ranked){i, logits[i]};
    qsort(order, VOCABULARY, sizeof *order, by_rank);
    size_t count = settings->top_k ? NB_MIN(settings->top_k, VOCABULARY) : VOCABULARY;
    double total = 0, so_far = 0, kept = 0;
    for (size_t i = 0; i < count; i++)
        total += exp(order[i].logit - order[0].logit);
    memset(chances, 0, VOCABULARY * sizeof *chances);
    for (size_t i = 0; i < count; i++) {
        double weight = exp(order[i].logit - order[0].logit);
        if (weight < settings->min_p || (settings->top_p > 0 && so_far >= settings->top_p * total))
            break;
        so_far += weight;
        kept += chances[order[i].token] = pow(weight, 1.0 / settings->temperature);
    }
    for (int i = 0; i < VOCABULARY; i++)
        chances[i] /= kept;
}

static void check_draws(float *logits, const nb_generate_options *settings) {
    nb_arena arena = {0};
    nb_sampler sampler;
    assert_int_equal(nb_sampler_init(&sampler, settings, VOCABULARY, &arena), NB_OK);
    double chances[VOCABULARY];
    int counts[VOCABULARY] = {0};
    expected_chances(logits, settings, chances);
    for (int i = 0; i < DRAWS; i++) {
        int32_t token;
        assert_int_equal(nb_sampler_pick(&sampler, logits, &token), NB_OK);
        assert_true(chances[token] > 0);
        counts[token]++;
    }
    for (int i = 0; i < VOCABULARY; i++)
        assert_true(fabs(counts[i] - DRAWS * chances[i]) <= 5 * sqrt(DRAWS * chances[i]) + 3);
    nb_arena_free(&arena);
}

static void draws_follow_the_definition(void **state) {
    (void)state;
    const nb_generate_options cases[] = {
        {.temperature = 1},
        {.temperature = 0.5F, .top_k = 1},
        {.temperature = 9, .top_k = 7},
        {.temperature = 2, .top_k = 200},
        {.temperature = 1, .top_k = UINT32_MAX, .top_p = 1},
        {.temperature = 3, .top_p = 0.613F},
        {.temperature = 1, .top_p = 1e-9F},
        {.temperature = 5, .min_p = 0.1F},
        {.temperature = 1, .min_p = 1},
        {.temperature = 0.8F, .top_k = 40, .top_p = 0.953F, .min_p = 0.05F},
    };
    unsigned short seed[3] = {1};
    for (size_t i = 0; i < NB_COUNT(cases); i++) {
        float spread[VOCABULARY], tied[VOCABULARY], rising[VOCABULARY], flat[VOCABULARY] = {0};
        for (int j = 0; j < VOCABULARY; j++) {
            spread[j] = (float)-log(erand48(seed)) * 1.5F;
            tied[j] = floorf(spread[j]);
            rising[j] = (float)j * 0.05F - 100;
        }
        check_draws(spread, &cases[i]);
        check_draws(tied, &cases[i]);
        check_draws(rising, &cases[i]);
        check_draws(flat, &cases[i]);
    }
}

static void the_top_logits_give_the_same_picks_as_all(void **state) {
    (void)state;
    const struct {
        nb_generate_options settings;
        uint32_t top;
    } cases[] = {
        {{.top_k = 40}, 1},
        {{.repeat_penalty = 3}, 65},
        {{.temperature = 2, .top_k = 128}, 128},
        {{.temperature = 0.8F, .top_k = 40, .top_p = 0.95F, .min_p = 0.05F, .repeat_penalty = 1}, 40},
        {{.temperature = 3, .top_k = 64, .top_p = 0.9F, .repeat_penalty = 5}, 128},
        {{.temperature = 1, .top_k = 65, .repeat_penalty = 2}, 0},
        {{.repeat_penalty = 0.5F}, 0},
        {{.temperature = 1, .repeat_penalty = 2}, 0}};
    unsigned short seed[3] = {2};
    for (size_t i = 0; i < NB_COUNT(cases); i++) {
        nb_arena arena = {0};
        nb_sampler all, few;
        assert_int_equal(nb_sampler_init(&all, &cases[i].settings, VOCABULARY, &arena), NB_OK);
        assert_int_equal(nb_sampler_init(&few, &cases[i].settings, VOCABULARY, &arena), NB_OK);
        assert_int_equal(few.top, cases[i].top);
        for (int step = 0; few.top && step < 300; step++) {
            float logits[VOCABULARY], top[VOCABULARY];
            int32_t ids[VOCABULARY], expected, got;
            ranked order[VOCABULARY];
            for (int j = 0; j < VOCABULARY; j++) /* with ties, and the same tokens ahead each time */
                order[j] = (ranked){j, logits[j] = floorf((float)erand48(seed) * 8 - (float)j / 20) / 2};
            qsort(order, VOCABULARY, sizeof *order, by_rank);
            for (int j = 0; j < VOCABULARY; j++)
                top[j] = logits[ids[j] = order[j].token];
            assert_int_equal(nb_sampler_pick(&all, logits, &expected), NB_OK);
            assert_int_equal(nb_sampler_pick_among(&few, top, ids, &got), NB_OK);
            assert_int_equal(got, expected);
            top[0] = NAN;
            assert_int_equal(nb_sampler_pick_among(&few, top, ids, &got), NB_ERROR_FORMAT);
        }
        nb_arena_free(&arena);
    }
}

static int32_t pick_after(float first, float second, size_t repeats, size_t others) {
    nb_arena arena = {0};
    nb_sampler sampler;
    nb_generate_options settings = {.repeat_penalty = 2};
    assert_int_equal(nb_sampler_init(&sampler, &settings, 3, &arena), NB_OK);
    for (size_t i = 0; i < repeats + others; i++)
        nb_sampler_note(&sampler, i < repeats ? 0 : 2);
    int32_t token;
    assert_int_equal(nb_sampler_pick(&sampler, (float[]){first, second, -50}, &token), NB_OK);
    nb_arena_free(&arena);
    return token;
}

static void the_penalty_falls_once_on_recent_tokens(void **state) {
    (void)state;
    assert_int_equal(pick_after(10, 6, 1, 0), 1);
    assert_int_equal(pick_after(10, 4, 5, 0), 0);
    assert_int_equal(pick_after(-2, -3, 1, 0), 1);
    assert_int_equal(pick_after(10, 6, 1, 63), 1);
    assert_int_equal(pick_after(10, 6, 1, 64), 0);
    assert_int_equal(pick_after(-3e38F, -3, 1, 0), 1); /* twice that is no float */
}

static void bad_settings_and_logits_are_errors(void **state) {
    (void)state;
    const nb_generate_options cases[] = {{.temperature = -1}, {.temperature = NAN}, {.temperature = INFINITY},
                                         {.top_p = 1.5F},     {.min_p = NAN},       {.repeat_penalty = -1}};
    nb_arena arena = {0};
    nb_sampler sampler;
    for (size_t i = 0; i < NB_COUNT(cases); i++)
        assert_int_equal(nb_sampler_init(&sampler, &cases[i], 3, &arena), NB_ERROR_ARGUMENT);
    nb_arena_free(&arena);
    const float bad[] = {NAN, INFINITY, -INFINITY};
    for (size_t i = 0; i < NB_COUNT(bad) * VOCABULARY; i++) {
        float logits[VOCABULARY] = {1, 2};
        logits[i % VOCABULARY] = bad[i / VOCABULARY];
        int32_t token;
        assert_int_equal(nb_likeliest(logits, VOCABULARY, &token), NB_ERROR_FORMAT);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(draws_follow_the_definition),
        cmocka_unit_test(the_top_logits_give_the_same_picks_as_all),
        cmocka_unit_test(the_penalty_falls_once_on_recent_tokens),
        cmocka_unit_test(bad_settings_and_logits_are_errors),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
