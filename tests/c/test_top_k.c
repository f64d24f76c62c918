/* The top-k operation against a sort. */
#include "backend/device.h"
#include "devices.h"

enum { ROWS = 7 };

static int by_rank(const void *left, const void *right) {
    const nb_candidate *a = left, *b = right;
    if (!isfinite(a->logit) != !isfinite(b->logit))
        return isfinite(a->logit) ? 1 : -1;
    if (!isfinite(a->logit) || a->logit == b->logit)
        return a->token - b->token;
    return a->logit < b->logit ? 1 : -1;
}

static float logit_of(size_t row, uint32_t token, uint32_t width, unsigned short *seed) {
    static const float damage[] = {NAN, -NAN, INFINITY, -INFINITY}, extremes[] = {FLT_MAX, -FLT_MAX, 1e-40F};
    float noise = (float)(erand48(seed) - 0.7) * 30;
    switch (row) {
    case 0: return noise;
    case 1: return floorf(noise);
    case 2: return (float)token * 0.01F - 2000;
    case 3: return token % 3 ? -0.0F : 0.0F;
    case 4: return nrand48(seed) % width < 5 || token + 1 == width ? damage[token % 4] : noise;
    case 5: return nrand48(seed) % width < 5 ? extremes[token % 3] : -fabsf(noise);
    default: return damage[token % 4];
    }
}

static void find_top(nb_device *device, const float *logits, uint32_t width, uint32_t count,
                     nb_candidate *found) {
    nb_memory input, output, workspace;
    assert_ok(nb_device_allocate(device, (size_t)ROWS * width * sizeof *logits, &input));
    assert_ok(nb_device_allocate(device, (size_t)ROWS * count * sizeof *found, &output));
    assert_ok(nb_device_copy(device, input, nb_host(logits, input.bytes)));
    nb_op op = {.kind = NB_OP_TOP_K, .outputs_only = true, .top = {input.data, width, output.data}};
    nb_program program = {.ops = &op, .count = 1};
    assert_ok(nb_device_allocate(device, nb_program_workspace_bytes(device, &program, ROWS), &workspace));
    program.workspace = workspace.data;
    nb_step step = {.shape = {.tokens = ROWS, .outputs = ROWS, .candidates = count}};
    assert_ok(nb_device_run(device, &program, &step));
    assert_ok(nb_device_copy(device, nb_host(found, output.bytes), output));
    nb_device_deallocate(device, input);
    nb_device_deallocate(device, output);
    nb_device_deallocate(device, workspace);
}

static void test_candidates_start_the_sorted_row(void **state) {
    static const uint32_t widths[] = {1, 53, 128, 129, 1031, 70001}, counts[] = {1, 2, 40, 53, 104, 128};
    static float logits[ROWS * 70001];
    static nb_candidate sorted[ROWS * 70001], found[ROWS * NB_MAX_CANDIDATES];
    nb_device *device = open_or_skip(state);
    unsigned short seed[3] = {1};
    for (const uint32_t *width = widths; width < widths + NB_COUNT(widths); width++) {
        for (size_t row = 0, at = 0; row < ROWS; row++) {
            for (uint32_t token = 0; token < *width; token++, at++)
                sorted[at] = (nb_candidate){(int32_t)token, logits[at] = logit_of(row, token, *width, seed)};
            qsort(sorted + row * *width, *width, sizeof *sorted, by_rank);
        }
        for (const uint32_t *count = counts; count < counts + NB_COUNT(counts) && *count <= *width; count++) {
            find_top(device, logits, *width, *count, found);
            for (size_t row = 0; row < ROWS; row++)
                assert_memory_equal(found + row * *count, sorted + row * *width, *count * sizeof *found);
        }
    }
    nb_device_close(device);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_DEVICE(test_candidates_start_the_sorted_row, "reference"),
        ON_DEVICE(test_candidates_start_the_sorted_row, "cpu"),
        ON_DEVICE(test_candidates_start_the_sorted_row, "cuda"),
        ON_DEVICE(test_candidates_start_the_sorted_row, "webgpu"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
