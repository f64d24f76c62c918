/* The SAMPLE operation, against chances worked out by a full sort in float64. */
#include "backend/device.h"
#include "backend/sample.h"
#include "devices.h"

#include <math.h>

typedef struct filters {
    float temperature;
    uint32_t top_k;
    float top_p, min_p;
} filters;

/* The arguments and results of one operation, on the host. */
typedef struct rows {
    uint32_t count, width;
    const float *logits;
    const nb_sampling *samplings;
    const nb_logit_edit *edits;
    size_t edit_count;
    nb_candidate *picks;
    float *log_totals;
    const uint32_t *masks;
    size_t mask_count;
} rows;

static nb_memory upload(nb_device *device, const void *host, uint64_t bytes) {
    nb_memory memory;
    assert_ok(nb_device_allocate(device, bytes + 4, &memory));
    assert_ok(nb_device_copy(device, memory, nb_host(host, host ? bytes : 0)));
    return memory;
}

static void run_sample(nb_device *device, const rows *given) {
    nb_step step = {.shape = {.tokens = given->count, .outputs = given->count}};
    for (uint32_t row = 0; row < given->count; row++)
        nb_shape_add_sampling(&step.shape, &given->samplings[row]);
    nb_op op = {.kind = NB_OP_SAMPLE, .outputs_only = true, .sample = {.width = given->width}};
    nb_program program = {.ops = &op, .count = 1};
    size_t pick_bytes = given->count * sizeof(nb_candidate), total_bytes = given->count * sizeof(float);
    nb_memory owned[] = {
        upload(device, given->logits, (size_t)given->count * given->width * sizeof(float)),
        upload(device, given->samplings, given->count * sizeof(nb_sampling)),
        upload(device, given->edits, given->edit_count * sizeof(nb_logit_edit)),
        upload(device, NULL, pick_bytes),
        upload(device, NULL, total_bytes),
        upload(device, NULL, nb_program_workspace_bytes(device, &program, given->count)),
        upload(device, given->masks, given->mask_count * nb_mask_words(given->width) * sizeof(uint32_t))};
    op.sample = (nb_sample_op){owned[0].data, given->width,  owned[1].data, owned[2].data,
                               owned[3].data, owned[4].data, owned[6].data};
    program.workspace = owned[5].data;
    assert_ok(nb_device_run(device, &program, &step));
    assert_ok(
        nb_device_copy(device, nb_host(given->picks, pick_bytes), nb_on_device(owned[3].data, pick_bytes)));
    if (given->log_totals)
        assert_ok(nb_device_copy(device, nb_host(given->log_totals, total_bytes),
                                 nb_on_device(owned[4].data, total_bytes)));
    for (size_t i = 0; i < NB_COUNT(owned); i++)
        nb_device_deallocate(device, owned[i]);
}

static nb_sampling sampling_of(filters given, uint32_t width, uint32_t seed) {
    return (nb_sampling){.top_k = given.top_k < width ? given.top_k : 0,
                         .top_p = given.top_p,
                         .log_min_p = fmaxf(logf(given.min_p), NB_BANNED / 4),
                         .inverse_temperature = 1 / given.temperature,
                         .seed = seed,
                         .given_token = -1};
}

/* ---- Draws ---- */

static int by_rank(const void *left, const void *right) {
    const nb_candidate *a = left, *b = right;
    return a->logit == b->logit ? a->token - b->token : a->logit < b->logit ? 1 : -1;
}

static void find_chances(const nb_candidate *ranked, uint32_t width, filters given, double *chances) {
    uint32_t top_k = given.top_k ? NB_MIN(given.top_k, width) : width;
    double total = 0, so_far = 0, kept = 0;
    for (size_t i = 0; i < top_k; i++)
        total += exp((double)ranked[i].logit - ranked[0].logit);
    for (size_t i = 0; i < width; i++) {
        double weight = exp((double)ranked[i].logit - ranked[0].logit);
        bool passes =
            i < top_k && weight >= given.min_p && (given.top_p == 1 || so_far < given.top_p * total);
        so_far += weight;
        kept += chances[ranked[i].token] = passes ? pow(weight, 1.0 / given.temperature) : 0;
    }
    for (size_t i = 0; i < width; i++)
        chances[i] /= kept;
}

/* The Kolmogorov-Smirnov test, at about 1 in 100,000. */
static void check_counts(const nb_candidate *ranked, const double *chances, const rows *drawn) {
    double *counts = test_calloc(drawn->width, sizeof *counts);
    for (size_t row = 0; row < drawn->count; row++) {
        nb_candidate pick = drawn->picks[row];
        assert_in_range(pick.token, 0, drawn->width - 1);
        assert_true(chances[pick.token] > 0 && pick.logit == drawn->logits[pick.token]);
        counts[pick.token]++;
    }
    double expected = 0, seen = 0;
    for (size_t i = 0; i < drawn->width; i++) {
        expected += chances[ranked[i].token];
        seen += counts[ranked[i].token] / drawn->count;
        assert_true(fabs(seen - expected) <= 2.5 / sqrt(drawn->count));
    }
    test_free(counts);
}

static void check_against_the_reference(const rows *drawn, bool on_gpu) {
    rows expected = *drawn;
    expected.count = NB_MIN(drawn->count, 100);
    expected.picks = test_calloc(expected.count, sizeof *expected.picks);
    nb_device *reference;
    assert_ok(nb_device_open("reference", 1, &reference));
    run_sample(reference, &expected);
    nb_device_close(reference);
    size_t differences = 0;
    for (size_t row = 0; row < expected.count; row++)
        differences += expected.picks[row].token != drawn->picks[row].token;
    assert_true(differences <= on_gpu); /* whose sums are f32 */
    test_free(expected.picks);
}

/* All rows have the same logits, with many ties, on both sides of 0. */
static void check_draws(nb_device *device, uint32_t width, uint32_t count, filters given) {
    float *logits = test_malloc((size_t)count * width * sizeof *logits);
    double *chances = test_malloc(width * sizeof *chances);
    nb_candidate *ranked = test_malloc(width * sizeof *ranked);
    nb_candidate *picks = test_calloc(count, sizeof *picks);
    nb_sampling *samplings = test_malloc(count * sizeof *samplings);
    unsigned short seed[3] = {(unsigned short)width};
    for (uint32_t i = 0; i < width; i++) {
        logits[i] = floorf((float)-log(erand48(seed)) * 6) / 4 - 0.75F;
        ranked[i] = (nb_candidate){(int32_t)i, logits[i]};
    }
    qsort(ranked, width, sizeof *ranked, by_rank);
    find_chances(ranked, width, given, chances);
    for (size_t row = 0; row < count; row++) {
        memmove(logits + row * width, logits, width * sizeof *logits);
        samplings[row] = sampling_of(given, width, (uint32_t)jrand48(seed));
    }
    rows drawn = {.count = count, .width = width, .logits = logits, .samplings = samplings, .picks = picks};
    run_sample(device, &drawn);
    check_counts(ranked, chances, &drawn);
    if (device->backend != &nb_reference_backend)
        check_against_the_reference(&drawn, nb_device_is_gpu(device));
    void *owned[] = {logits, chances, ranked, picks, samplings};
    for (size_t i = 0; i < NB_COUNT(owned); i++)
        test_free(owned[i]);
}

static const filters cases[] = {{1, 0, 1, 0},        {3, 0, 0.613F, 0},    {0.8F, 40, 0.953F, 0.05F},
                                {50, 200, 0.91F, 0}, {9, 0, 1e-9F, 0},     {5, 0, 1, 0.1F},
                                {1, 0, 1, 1},        {1e-30F, 0, 0.9F, 0}, {0.8F, 0, 0.953F, 0.001F},
                                {0.5F, 1, 1, 0},     {9, 7, 1, 0},         {50, 128, 1, 0},
                                {50, 129, 1, 0},     {50, 170, 1, 0},      {50, 299, 1, 0}};

static void draws_follow_the_definition(void **state) {
    bool on_host = strcmp(*state, "cpu") == 0 || strcmp(*state, "reference") == 0;
    uint32_t count = on_host ? 1500 : 100; /* software adapters and racecheck are slow */
    nb_device *device = open_or_skip(state);
    for (size_t i = 0; i < NB_COUNT(cases); i++)
        check_draws(device, 300, count, cases[i]);
    nb_device_close(device);
}

static void rows_of_any_width(void **state) {
    static const uint32_t widths[] = {1, 2, 33, 1025, 151936};
    nb_device *device = open_or_skip(state);
    for (size_t i = 0; i < NB_COUNT(widths); i++)
        for (size_t kind = 0; kind < 4; kind++)
            check_draws(device, widths[i], 6, cases[kind]);
    nb_device_close(device);
}

/* ---- Edits, logprobs and damage ---- */

static void edits_decide_the_pick_but_not_its_logit(void **state) {
    enum { WIDTH = 3 };
    static const struct {
        float logits[WIDTH];
        nb_logit_edit edit;
        int32_t given_token, picked;
    } trials[] = {
        {{10, 6, -50}, {0, 0, 2, 0, 0}, -1, 1},
        {{10, 4, -50}, {0, 0, 2, 0, 0}, -1, 0},
        {{-2, -3, -50}, {0, 0, 2, 0, 0}, -1, 1},
        {{-3e38F, -3, -50}, {0, 0, 2, 0, 0}, -1, 1},
        {{3e38F, 1, 2}, {0, 0, 0.1F, 0, 0}, -1, 0},
        {{1, 5, 2}, {2, 3.5F, 1, 0, 0}, -1, 2},
        {{1, 5, 2}, {2, 9, 2, 0, 0}, -1, 2},
        {{1, 5, 2}, {2, 7, 2, 0, 0}, -1, 1},
        {{1, 5, 2}, {1, 0, 2, 0.4F, 0}, -1, 1},
        {{1, 5, 2}, {1, 0, 2, 0.6F, 0}, -1, 2},
        {{1, 90, 2}, {1, NB_BANNED, 0.5F, 0, 0}, -1, 2},
        {{1, 5, 2}, {0, NB_BANNED, 1, 0, 0}, 0, 0},
        {{1, NAN, 2}, {1, NB_BANNED, 1, 0, 0}, -1, 1},
        {{1, 5, -INFINITY}, {0, 0, 1, 0, 0}, 0, 2},
        {{INFINITY, 5, 2}, {0, 0, 2, 0, 0}, -1, 0},
    };
    enum { COUNT = NB_COUNT(trials) };
    float logits[COUNT][WIDTH], log_totals[COUNT] = {0};
    nb_logit_edit edits[COUNT];
    nb_sampling samplings[COUNT];
    nb_candidate picks[COUNT] = {0};
    for (uint32_t i = 0; i < COUNT; i++) {
        memcpy(logits[i], trials[i].logits, sizeof logits[i]);
        edits[i] = trials[i].edit;
        samplings[i] = (nb_sampling){.first_edit = i,
                                     .edit_count = 1,
                                     .top_k = 1,
                                     .top_p = 1,
                                     .given_token = trials[i].given_token,
                                     .wants_log_total = i < 3 || (i > 4 && i < 12)};
    }
    nb_device *device = open_or_skip(state);
    run_sample(device, &(rows){COUNT, WIDTH, *logits, samplings, edits, COUNT, picks, log_totals, NULL, 0});
    nb_device_close(device);
    for (size_t i = 0; i < COUNT; i++) {
        assert_int_equal(picks[i].token, trials[i].picked);
        assert_memory_equal(&picks[i].logit, &logits[i][trials[i].picked], sizeof(float));
        double total = exp((double)logits[i][0]) + exp((double)logits[i][1]) + exp((double)logits[i][2]);
        assert_true(!samplings[i].wants_log_total || fabs(log_totals[i] - log(total)) <= 1e-5);
    }
}

/* At a temperature that makes all the others alike, and by each way of drawing. */
static void banned_tokens_are_never_drawn(void **state) {
    enum { WIDTH = 2000, ALLOWED = 3, BANNED = WIDTH - ALLOWED, COUNT = 60 };
    static const uint32_t top_ks[] = {0, 40, 200};
    static float logits[COUNT][WIDTH];
    static nb_logit_edit edits[COUNT][BANNED];
    nb_sampling samplings[COUNT];
    nb_candidate picks[COUNT] = {0};
    unsigned short seed[3] = {5};
    for (uint32_t row = 0; row < COUNT; row++) {
        for (int32_t token = 0; token < BANNED; token++) {
            logits[row][token] = 9;
            edits[row][token] = (nb_logit_edit){token, NB_BANNED, 1, 0, 0};
        }
        samplings[row] = sampling_of((filters){3e38F, top_ks[row % 3], 1, 0}, WIDTH, (uint32_t)jrand48(seed));
        samplings[row].first_edit = row * BANNED;
        samplings[row].edit_count = BANNED;
    }
    nb_device *device = open_or_skip(state);
    run_sample(device, &(rows){COUNT, WIDTH, *logits, samplings, *edits, (size_t)COUNT * BANNED, picks, NULL,
                               NULL, 0});
    nb_device_close(device);
    unsigned seen[NB_COUNT(top_ks)] = {0};
    for (size_t row = 0; row < COUNT; row++) {
        assert_in_range(picks[row].token, BANNED, WIDTH - 1);
        seen[row % 3] |= 1U << (picks[row].token - BANNED);
    }
    for (size_t i = 0; i < NB_COUNT(seen); i++)
        assert_int_equal(seen[i], (1U << ALLOWED) - 1);
}

/* Each row has an edit too, of the token that would otherwise win. */
static void a_mask_picks_as_bans_do(void **state) {
    enum { WIDTH = 1999, WORDS = (WIDTH + 31) / 32, COUNT = 24, FAVOURITE = 70 };
    static const filters ways[] = {{1, 1, 1, 0}, {3e38F, 0, 1, 0}, {2, 40, 0.9F, 0}, {2, 200, 0.9F, 0.01F}};
    static float logits[COUNT][WIDTH];
    static nb_logit_edit bans[COUNT][WIDTH];
    static uint32_t masks[COUNT][WORDS];
    nb_logit_edit edits[COUNT];
    nb_sampling masked[COUNT], banned[COUNT];
    unsigned short seed[3] = {7};
    for (uint32_t row = 0; row < COUNT; row++) {
        uint32_t *mask = masks[COUNT - 1 - row];
        for (size_t word = 0; word < WORDS; word++) {
            uint32_t kinds[] = {0, (uint32_t)jrand48(seed), row % 3 ? UINT32_MAX : 0};
            mask[word] = kinds[nrand48(seed) % 3];
        }
        bool has_mask = row % 5;
        for (int32_t token = 0; token < WIDTH; token++) {
            logits[row][token] = (float)erand48(seed);
            bool is_allowed = !has_mask || nb_mask_allows(mask, (uint32_t)token);
            float bias = token == FAVOURITE ? 2 : 0;
            bans[row][token] =
                (nb_logit_edit){.token = token, .bias = is_allowed ? bias : NB_BANNED, .penalty = 1};
        }
        edits[row] = (nb_logit_edit){.token = FAVOURITE, .bias = 2, .penalty = 1};
        masked[row] = banned[row] = sampling_of(ways[row % 4], WIDTH, (uint32_t)jrand48(seed));
        masked[row].first_edit = row;
        masked[row].edit_count = 1;
        masked[row].mask = has_mask ? COUNT - row : 0;
        banned[row].first_edit = row * WIDTH;
        banned[row].edit_count = WIDTH;
    }
    logits[1][5] = NAN; /* which a mask must not hide */
    masks[COUNT - 2][0] = 0;
    nb_candidate picks[COUNT] = {0}, expected[COUNT] = {0};
    nb_device *device = open_or_skip(state);
    run_sample(device, &(rows){COUNT, WIDTH, *logits, masked, edits, COUNT, picks, NULL, *masks, COUNT});
    run_sample(device,
               &(rows){COUNT, WIDTH, *logits, banned, *bans, (size_t)COUNT * WIDTH, expected, NULL, NULL, 0});
    nb_device_close(device);
    assert_int_equal(picks[1].token, 5);
    assert_memory_equal(picks, expected, sizeof picks);
}

#define ON_EACH_BACK_END(test)                                                                               \
    ON_DEVICE(test, "reference"), ON_DEVICE(test, "cpu"), ON_DEVICE(test, "cuda"), ON_DEVICE(test, "webgpu")

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH_BACK_END(draws_follow_the_definition), ON_EACH_BACK_END(rows_of_any_width),
        ON_EACH_BACK_END(edits_decide_the_pick_but_not_its_logit),
        ON_EACH_BACK_END(banned_tokens_are_never_drawn), ON_EACH_BACK_END(a_mask_picks_as_bans_do)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
