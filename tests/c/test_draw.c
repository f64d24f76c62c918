/* Tokens drawn on the device, against chances worked out by a full sort in float64. */
#include "backend/device.h"
#include "backend/draw.h"
#include "devices.h"

#include <math.h>

enum { CANDIDATES = 2 };

typedef struct filters {
    float temperature, top_p, min_p;
} filters;

static int by_rank(const void *left, const void *right) {
    const nb_candidate *a = left, *b = right;
    return a->logit == b->logit ? a->token - b->token : a->logit < b->logit ? 1 : -1;
}

static void find_chances(const nb_candidate *ranked, uint32_t width, filters given, double *chances) {
    double total = 0, so_far = 0, kept = 0;
    for (size_t i = 0; i < width; i++)
        total += exp((double)ranked[i].logit - ranked[0].logit);
    for (size_t i = 0; i < width; i++) {
        double weight = exp((double)ranked[i].logit - ranked[0].logit);
        bool passes = weight >= given.min_p && (given.top_p == 1 || so_far < given.top_p * total);
        so_far += weight;
        kept += chances[ranked[i].token] = passes ? pow(weight, 1.0 / given.temperature) : 0;
    }
    for (size_t i = 0; i < width; i++)
        chances[i] /= kept;
}

static nb_memory upload(nb_device *device, const void *host, uint64_t bytes) {
    nb_memory memory;
    assert_ok(nb_device_allocate(device, bytes, &memory));
    assert_ok(nb_device_copy(device, memory, nb_host(host, bytes)));
    return memory;
}

static void run_draws(nb_device *device, const float *logits, uint32_t width, const nb_draw *draws,
                      uint32_t rows, nb_candidate *candidates) {
    size_t candidate_bytes = (size_t)rows * CANDIDATES * sizeof *candidates;
    nb_memory owned[] = {upload(device, logits, (size_t)rows * width * sizeof *logits),
                         upload(device, draws, rows * sizeof *draws),
                         upload(device, candidates, candidate_bytes)};
    nb_op op = {NB_OP_DRAW, true, .draw = {owned[0].data, width, owned[1].data, owned[2].data}};
    nb_step step = {.shape = {.outputs = rows, .candidates = CANDIDATES, .draws = 1}};
    assert_ok(nb_device_run(device, &(nb_program){.ops = &op, .count = 1}, &step));
    assert_ok(nb_device_copy(device, nb_host(candidates, candidate_bytes), owned[2]));
    for (size_t i = 0; i < NB_COUNT(owned); i++)
        nb_device_deallocate(device, owned[i]);
}

/* All rows have the same logits, with many ties. Row 0 asks for no draw, and row 1 is damaged. */
static void check_draws(nb_device *device, uint32_t width, uint32_t rows, filters given) {
    float *logits = test_malloc((size_t)rows * width * sizeof *logits);
    double *chances = test_malloc(width * sizeof *chances), *counts = test_calloc(width, sizeof *counts);
    nb_candidate *ranked = test_malloc(width * sizeof *ranked),
                 *got = test_calloc(rows, CANDIDATES * sizeof *got);
    nb_draw *draws = test_malloc(rows * sizeof *draws);
    unsigned short seed[3] = {(unsigned short)width};
    for (uint32_t i = 0; i < width; i++)
        ranked[i] = (nb_candidate){(int32_t)i, logits[i] = floorf((float)-log(erand48(seed)) * 6) / 4 - 100};
    qsort(ranked, width, sizeof *ranked, by_rank);
    find_chances(ranked, width, given, chances);
    for (size_t row = 0; row < rows; row++) {
        memmove(logits + row * width, logits, width * sizeof *logits);
        draws[row] = (nb_draw){row ? given.top_p : 0, fmaxf(logf(given.min_p), -FLT_MAX),
                               1 / given.temperature, (uint32_t)jrand48(seed)};
        got[row * CANDIDATES] = ranked[0];
    }
    got[CANDIDATES].logit = NAN;
    run_draws(device, logits, width, draws, rows, got);
    assert_true(got[0].token == ranked[0].token && isnan(got[CANDIDATES].logit));
    size_t unlike_the_host = 0;
    for (size_t row = 2; row < rows; row++) {
        nb_candidate drawn = got[row * CANDIDATES];
        assert_in_range(drawn.token, 0, width - 1);
        assert_true(chances[drawn.token] > 0 && drawn.logit == logits[drawn.token]);
        counts[drawn.token]++;
        unlike_the_host += drawn.token != nb_draw_token(logits, width, ranked[0], &draws[row]).token;
    }
    assert_true(unlike_the_host <= 1 + rows / 50); /* where rounding decides */
    double expected = 0, seen = 0;
    for (size_t i = 0; i < width; i++) { /* the Kolmogorov-Smirnov test, at about 1 in 100,000 */
        expected += chances[ranked[i].token];
        seen += counts[ranked[i].token] / (rows - 2);
        assert_true(fabs(seen - expected) <= 2.5 / sqrt(rows - 2));
    }
    void *owned[] = {logits, chances, counts, ranked, got, draws};
    for (size_t i = 0; i < NB_COUNT(owned); i++)
        test_free(owned[i]);
}

static const filters cases[] = {{1, 1, 0}, {3, 0.613F, 0},    {9, 1e-9F, 0},         {5, 1, 0.1F},
                                {1, 1, 1}, {1e-30F, 0.9F, 0}, {0.8F, 0.953F, 0.001F}};

static void draws_follow_the_definition(void **state) {
    nb_device *device = open_or_skip(state);
    for (size_t i = 0; i < NB_COUNT(cases); i++)
        check_draws(device, 300, strcmp(*state, "webgpu") == 0 ? 300 : 4000, cases[i]);
    nb_device_close(device);
}

static void rows_of_any_width(void **state) {
    static const uint32_t widths[] = {1, 2, 33, 1025, 151936};
    nb_device *device = open_or_skip(state);
    for (size_t i = 0; i < 2 * NB_COUNT(widths); i++)
        check_draws(device, widths[i / 2], 12, cases[i % 2]);
    nb_device_close(device);
}

int main(void) {
    const struct CMUnitTest tests[] = {ON_DEVICE(draws_follow_the_definition, "cpu"),
                                       ON_DEVICE(draws_follow_the_definition, "cuda"),
                                       ON_DEVICE(draws_follow_the_definition, "webgpu"),
                                       ON_DEVICE(rows_of_any_width, "cpu"),
                                       ON_DEVICE(rows_of_any_width, "cuda"),
                                       ON_DEVICE(rows_of_any_width, "webgpu")};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
