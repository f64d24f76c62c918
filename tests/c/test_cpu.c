/* What the CPU promises on every tier: the same bits for any threads and batch, and exact integer sums. */
#include "backend/device.h"
#include "base/arena.h"
#include "devices.h"

#include <math.h>

enum { ROWS = 83, COLUMNS = 1024, INPUTS = 141, OUTPUTS = INPUTS * ROWS };

static uint32_t next(uint32_t *seed) {
    *seed = *seed * 1664525 + 1013904223;
    return *seed >> 8;
}

/* Clearing these bits of every byte keeps each scale and float finite, wherever it lies. */
static nb_rows random_rows(nb_arena *arena, nb_type type, uint32_t seed) {
    size_t stride = nb_row_bytes(type, COLUMNS);
    uint8_t *bytes = nb_arena_array(arena, ROWS, stride);
    for (size_t i = 0; i < ROWS * stride; i++)
        bytes[i] = (uint8_t)(next(&seed) & (nb_is_float(type) ? 0xbf : 0xb7));
    for (size_t i = 0; type == NB_MXFP4 && i < ROWS * stride; i += sizeof(nb_block_mxfp4))
        bytes[i] = (uint8_t)(120 + bytes[i] % 4);
    return nb_plain_rows(type, ROWS, COLUMNS, bytes, stride);
}

/* Runs `count` inputs, `batch` at a time. */
static void run(const char *tier, uint32_t threads, const nb_rows *source, nb_product_op product,
                uint32_t count, uint32_t batch, float *output) {
    nb_device *device;
    assert_ok(nb_device_open(tier, threads, &device));
    nb_memory owned[2] = {0};
    nb_packed *matrix = &product.projections[0].matrix;
    *matrix = nb_packed_shape(source);
    assert_ok(nb_device_allocate(device, device->backend->packed_bytes(matrix), &owned[0]));
    matrix->data = owned[0].data;
    assert_ok(nb_device_pack(device, source, matrix));
    nb_op op = {NB_OP_LINEAR, .product = product};
    nb_program program = {.ops = &op, .count = 1};
    assert_ok(nb_device_allocate(device, nb_program_workspace_bytes(device, &program, batch), &owned[1]));
    program.workspace = owned[1].data;
    for (size_t first = 0; first < count; first += batch) {
        op.product.input.data = (const float *)product.input.data + first * COLUMNS;
        op.product.projections[0].output = output + first * source->rows;
        assert_ok(nb_device_run(device, &program, &(nb_step){.shape.tokens = NB_MIN(batch, count - first)}));
    }
    for (size_t i = 0; i < NB_COUNT(owned); i++)
        nb_device_deallocate(device, owned[i]);
    nb_device_close(device);
}

static nb_product_op product_of(const float *inputs, nb_precision precision) {
    return (nb_product_op){{inputs, NB_F32, .precision = precision}, .projection_count = 1, .alpha = 1};
}

static float *random_inputs(nb_arena *arena) {
    float *inputs = nb_arena_array(arena, (size_t)INPUTS * COLUMNS, sizeof *inputs);
    for (uint32_t i = 0, seed = 1; i < INPUTS * COLUMNS; i++)
        inputs[i] = ((float)next(&seed) * 0x1p-23F - 1) * (i % 5003 ? 1.0F : 300.0F);
    return inputs;
}

static void same_bits_for_any_threads_and_batch(void **state) {
    nb_device_close(open_or_skip(state));
    static const nb_type types[] = {NB_Q4_K,   NB_Q6_K, NB_Q8_0,   NB_MXFP4,   NB_Q5_K,   NB_Q5_0,
                                    NB_Q4_0,   NB_Q4_1, NB_F16,    NB_Q3_K,    NB_IQ4_XS, NB_Q5_1,
                                    NB_IQ4_NL, NB_Q2_K, NB_IQ2_XS, NB_IQ3_XXS, NB_IQ3_S,  NB_Q4_Z128};
    static const nb_precision precisions[] = {NB_8_BIT, NB_8_BIT_IF_CLOSE, NB_8_BIT, NB_16_BIT};
    static const uint32_t batches[] = {1, 6}; /* with the whole, these leave every remainder by 4 */
    static float whole[OUTPUTS], pieces[OUTPUTS];
    nb_arena arena = {0};
    float *inputs = random_inputs(&arena);
    for (uint32_t i = 0; i < NB_COUNT(types); i++) {
        nb_rows source = random_rows(&arena, types[i], i);
        nb_product_op product = product_of(inputs, precisions[i % NB_COUNT(precisions)]);
        product.input.norm = i % 2 ? NULL : inputs;
        run(*state, 3, &source, product, INPUTS, INPUTS, whole);
        for (size_t j = 0; j < OUTPUTS; j++)
            assert_true(isfinite(whole[j]) && whole[j] != 0);
        for (uint32_t j = 0; j < NB_COUNT(batches); j++) {
            run(*state, j + 1, &source, product, INPUTS, batches[j], pieces);
            assert_memory_equal(whole, pieces, sizeof whole);
        }
    }
    nb_arena_free(&arena);
}

static void set_scales(nb_type_facts facts, uint8_t *block) {
    uint32_t byte_scales = nb_byte_scales(facts.layout);
    int fill = nb_scale_format_of(facts.layout) == NB_SCALE_E8M0 ? 127 : 0x3b;
    memset(block + facts.header_offset, fill, nb_header_bytes(facts.layout) - byte_scales);
    memset(block + facts.scales.low.offset, fill, byte_scales * facts.scales.low.bits / 8);
}

/* Equal codes times inputs at full scale come closest to overflowing a kernel's 16-bit sums. */
static void extreme_codes_and_inputs(void **state) {
    nb_device_close(open_or_skip(state));
    static const nb_type types[] = {NB_Q4_K, NB_Q5_K,   NB_Q6_K,    NB_Q8_0,   NB_Q5_0,   NB_Q4_0,
                                    NB_Q4_1, NB_MXFP4,  NB_Q3_K,    NB_IQ4_XS, NB_Q5_1,   NB_IQ4_NL,
                                    NB_Q2_K, NB_IQ2_XS, NB_IQ3_XXS, NB_IQ3_S,  NB_Q4_Z128};
    static const uint8_t fills[] = {0x00, 0xff, 0x77, 0x7f, 0x80};
    static const int signs[][4] = {{1, 1, 1, 1}, {-1, -1, -1, -1}, {1, 1, -1, -1}, {-1, -1, 1, 0}};
    float inputs[NB_COUNT(signs)][COLUMNS], weights[COLUMNS], output[NB_COUNT(signs)];
    for (size_t row = 0; row < NB_COUNT(signs); row++)
        for (size_t k = 0; k < COLUMNS; k++)
            inputs[row][k] = 127.0F * (float)signs[row][k % 4];
    for (size_t i = 0; i < NB_COUNT(types) * NB_COUNT(fills); i++) {
        nb_type type = types[i / NB_COUNT(fills)];
        nb_type_facts facts = nb_facts(type);
        uint8_t bytes[2 * COLUMNS];
        memset(bytes, fills[i % NB_COUNT(fills)], sizeof bytes);
        for (size_t block = 0; block < COLUMNS / facts.block_values; block++)
            set_scales(facts, bytes + block * facts.block_bytes);
        nb_rows source = nb_plain_rows(type, 1, COLUMNS, bytes, sizeof bytes);
        nb_decode_row(&source, 0, weights);
        run(*state, 1, &source, product_of((float *)inputs, NB_8_BIT), NB_COUNT(signs), NB_COUNT(signs),
            output);
        for (size_t row = 0; row < NB_COUNT(signs); row++) {
            double exact = 0, size = 0;
            for (size_t k = 0; k < COLUMNS; k++) {
                exact += (double)weights[k] * inputs[row][k];
                size += fabs((double)weights[k] * inputs[row][k]);
            }
            if (!(fabs(output[row] - exact) <= 1e-5 * size))
                fail_msg("%s, case %zu, input %zu: %g, not %g", facts.name, i, row, output[row], exact);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {ON_EVERY_TIER(same_bits_for_any_threads_and_batch),
                                       ON_EVERY_TIER(extreme_codes_and_inputs)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
