/* The log probabilities of selected logits, against float64. */
#include "backend/device.h"
#include "devices.h"

#include <math.h>

enum { ROWS = 4, SELECTED = 5, DAMAGED_ROW = 3 };

static nb_memory upload(nb_device *device, const void *host, uint64_t bytes) {
    nb_memory memory;
    assert_ok(nb_device_allocate(device, bytes, &memory));
    assert_ok(nb_device_copy(device, memory, nb_host(host, bytes)));
    return memory;
}

/* Row 0 is flat, row 1 would overflow a plain sum, and row 2 would vanish from one. */
static void check_width(nb_device *device, uint32_t width) {
    static const float spreads[ROWS] = {1, 30, 8, 1}, centres[ROWS] = {0, 200, -200, 0};
    size_t count = (size_t)ROWS * width;
    float *logits = test_malloc(count * sizeof *logits), got[ROWS][SELECTED] = {0};
    uint32_t seed = width, selected[SELECTED] = {width - 1, 0, width / 2, 0, width / 3};
    for (size_t i = 0; i < count; i++) {
        seed = seed * 1664525 + 1013904223;
        logits[i] = (float)(seed >> 8) * 0x1p-24F * spreads[i / width] + centres[i / width];
    }
    logits[DAMAGED_ROW * width + width / 5] = NAN;
    nb_memory owned[] = {upload(device, logits, count * sizeof *logits),
                         upload(device, selected, sizeof selected), upload(device, got, sizeof got)};
    nb_op op = {NB_OP_LOGPROBS, true, .logprobs = {owned[0].data, width, owned[2].data}};
    nb_step step = {.shape = {.outputs = ROWS, .selected = SELECTED, .logprobs = 1},
                    .selected = owned[1].data};
    assert_ok(nb_device_run(device, &(nb_program){.ops = &op, .count = 1}, &step));
    assert_ok(nb_device_copy(device, nb_host(got, sizeof got), owned[2]));
    for (size_t row = 0; row < ROWS; row++) {
        double total = 0;
        for (size_t i = 0; i < width; i++)
            total += exp((double)logits[row * width + i]);
        for (size_t i = 0; i < SELECTED; i++) {
            double wanted = logits[row * width + selected[i]] - log(total);
            if (row == DAMAGED_ROW ? !isnan(got[row][i]) : !(fabs(got[row][i] - wanted) <= 1e-5))
                fail_msg("width %u, row %zu: %g for %g", width, row, got[row][i], wanted);
        }
    }
    for (size_t i = 0; i < NB_COUNT(owned); i++)
        nb_device_deallocate(device, owned[i]);
    test_free(logits);
}

static void rows_of_any_width(void **state) {
    static const uint32_t widths[] = {1, 2, 53, 1024, 8193, 151936};
    nb_device *device = open_or_skip(state);
    for (size_t i = 0; i < NB_COUNT(widths); i++)
        check_width(device, widths[i]);
    nb_device_close(device);
}

int main(void) {
    const struct CMUnitTest tests[] = {ON_EVERY_DEVICE(rows_of_any_width)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
