/* Extreme values and bad arguments, with expected values worked out by hand. */
#include "devices.h"

#include <math.h>

static void assert_close(double got, double want, double tolerance) {
    if (!(got == want || fabs(got - want) <= tolerance * fabs(want)))
        fail_msg("got %g, wanted %g", got, want);
}

/* One block with scale 1/16, minimum scale 1/4, and 1 for every group's scale and minimum: each weight is
 * code / 16 - 1 / 4. */
static nb_weights q4k_row(uint8_t block[144], int code) {
    static const uint8_t header[] = {0, 0x2c, 0, 0x34, 1, 1, 1, 1, 1, 1, 1, 1, 0x11, 0x11, 0x11, 0x11};
    memcpy(block, header, sizeof header);
    memset(block + sizeof header, code * 0x11, 128);
    return (nb_weights){sizeof(nb_weights), NB_Q4_K, 1, 256, .data = nb_host(block, 144)};
}

static void activations_of_any_size(void **state) {
    nb_device *device = open_or_skip(state);
    uint8_t block[144];
    nb_weights weights = q4k_row(block, 15);
    static const float sizes[] = {3000, 1e5F, 1e30F, 1e-30F, 0};
    for (size_t i = 0; i < 2 * sizeof sizes / sizeof *sizes; i++) {
        float x[256] = {0}, y = NAN;
        for (int k = 64; k < 96; k++)
            x[k] = sizes[i / 2];
        nb_product product = {sizeof product, 1, nb_host(x, sizeof x), .eight_bit = i % 2,
                              .output = nb_host(&y, sizeof y)};
        assert_ok(nb_q4k_matmul(device, &weights, 1, &product));
        assert_close(y, 32.0 * sizes[i / 2] * (15.0 / 16 - 0.25), 1e-3);
        x[3] = NAN;
        assert_ok(nb_q4k_matmul(device, &weights, 1, &product));
        assert_true(isnan(y));
    }
    nb_device_close(device);
}

/* The weight under the outlier is 0, so the result is all in the small values that it would round away. */
static void an_outlier_with_eight_bits(void **state) {
    nb_device *device = open_or_skip(state);
    uint8_t block[144];
    nb_weights weights = q4k_row(block, 15);
    block[16] = 0xf4;
    float x[3][256], y[2], calm[2];
    double exact = 0;
    for (int k = 0; k < 256; k++) {
        x[0][k] = k ? 0.9F : 250;
        x[1][k] = x[2][k] = 1 + sinf((float)k);
        exact += k ? x[0][k] * (15.0 / 16 - 0.25) : 0;
    }
    nb_product both = {sizeof both, 2, nb_host(x, sizeof x), .eight_bit = true,
                       .output = nb_host(y, sizeof y)};
    nb_product second = {sizeof second, 2, nb_host(x[1], 2 * sizeof x[1]), .eight_bit = true,
                         .output = nb_host(calm, sizeof calm)};
    assert_ok(nb_q4k_matmul(device, &weights, 1, &both));
    assert_ok(nb_q4k_matmul(device, &weights, 1, &second));
    assert_close(y[0], exact, 1e-2);
    assert_close(y[1], calm[1], 0); /* an outlier leaves its neighbour alone */
    nb_device_close(device);
}

static void every_mxfp4_code_at_extreme_scales(void **state) {
    nb_device *device = open_or_skip(state);
    static const double values[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    static const uint8_t scales[] = {0, 1, 127, 254, 255};
    uint8_t blocks[5][16];
    for (int j = 0; j < 5 * 16; j++)
        blocks[j / 16][j % 16] = (uint8_t)(2 * j % 16 | (2 * j + 1) % 16 << 4);
    nb_weights weights = {
        sizeof weights, NB_MXFP4, 5, 32, nb_host(blocks, sizeof blocks), .scales = nb_host(scales, 5)};
    float output[5][32];
    for (int ocp = 0; ocp < 2; ocp++) {
        nb_expansion expansion = {sizeof expansion, .ocp_scales = ocp,
                                  .output = nb_host(output, sizeof output)};
        assert_ok(nb_mxfp4_expert(device, &weights, &expansion));
        for (int i = 0; i < 5 * 32; i++) {
            int scale = scales[i / 32];
            if (ocp && scale == 255)
                assert_true(isnan(output[i / 32][i % 32]));
            else
                assert_close(output[i / 32][i % 32],
                             !ocp && scale % 255 == 0 ? 0 : (float)ldexp(values[i % 16], scale - 127), 0);
        }
    }

    /* The fused product reads them the same way: input m picks out code m. The reference expands to f32
     * first, where the largest are infinite. */
    nb_matrix *matrix;
    assert_ok(nb_matrix_create(device, &weights, &matrix));
    float x[16][32] = {0}, y[16][5];
    uint32_t experts[16] = {0};
    for (int m = 0; m < 16; m++)
        x[m][m] = 0.25F;
    nb_routing routing = {sizeof routing, 1, .experts = nb_host(experts, sizeof experts)};
    nb_product product = {sizeof product, 16, nb_host(x, sizeof x), .output = nb_host(y, sizeof y)};
    assert_ok(nb_routed_matmul(matrix, &routing, &product));
    for (int i = 0; i < 16 * 5; i++) {
        double exact = scales[i % 5] % 255 ? ldexp(values[i / 5] / 4, scales[i % 5] - 127) : 0;
        /* WGSL lets any arithmetic flush a result below 2^-126, and has no way to forbid it. */
        bool flushed = strcmp(*state, "webgpu") == 0 && fabs(exact) < 0x1p-126 && y[i / 5][i % 5] == 0;
        if (!flushed && (scales[i % 5] != 254 || strcmp(*state, "reference") != 0))
            assert_close(y[i / 5][i % 5], exact, 1e-3);
    }
    /* With inputs that lift the results to 2^-126 or more, there is no such excuse. */
    for (int m = 0; m < 16; m++)
        x[m][m] = 2;
    assert_ok(nb_routed_matmul(matrix, &routing, &product));
    for (int m = 0; m < 16; m++)
        assert_close(y[m][1], ldexp(values[m], -125), 1e-3);
    nb_matrix_free(matrix);
    nb_device_close(device);
}

static void soft_cap(void **state) {
    nb_device *device = open_or_skip(state);
    float rows[] = {30, 7, 60}, hidden[] = {NAN, 1}, logits[2];
    uint32_t ids[] = {2, 0};
    nb_weights weights = {sizeof weights, NB_F32, 3, 1, .data = nb_host(rows, sizeof rows)};
    nb_selection selection = {sizeof selection,
                              nb_host(hidden, sizeof hidden),
                              1,
                              1,
                              nb_host(ids, sizeof ids),
                              2,
                              30,
                              nb_host(logits, sizeof logits)};
    assert_ok(nb_selected_logits(device, &weights, &selection));
    assert_close(logits[0], 30 * tanh(2), 1e-5);
    assert_close(logits[1], 30 * tanh(1), 1e-5);
    nb_device_close(device);
}

static float untouched[256];

static void assert_refused(nb_status status, nb_status expected, const char *cause) {
    assert_int_equal(status, expected);
    if (!strstr(nb_error_message(), cause))
        fail_msg("\"%s\" does not say \"%s\"", nb_error_message(), cause);
    for (size_t i = 0; i < sizeof untouched / sizeof *untouched; i++)
        assert_true(untouched[i] == 0);
}

#define REFUSES(change, call, cause) REFUSES_AS(NB_ERROR_ARGUMENT, change, call, cause)
#define REFUSES_AS(status, change, call, cause)                                                              \
    do {                                                                                                     \
        __typeof__(arguments) given = arguments;                                                             \
        given.change;                                                                                        \
        assert_refused(call, status, cause);                                                                 \
    } while (0)

static void bad_arguments_write_nothing(void **state) {
    nb_device *device = open_or_skip(state);
    uint8_t block[144];
    float x[256] = {1};
    uint32_t ids[] = {0, 1};
    nb_memory output = nb_host(untouched, sizeof untouched), input = nb_host(x, sizeof x),
              id_list = nb_host(ids, sizeof ids);
    struct {
        nb_weights weights, experts;
        nb_product product;
        nb_routing routing;
        nb_expansion expansion;
        nb_selection selection;
        nb_int4_table table;
        nb_gather gather;
    } arguments = {q4k_row(block, 9),
                   {sizeof(nb_weights), NB_MXFP4, 2, 32, nb_host(block, 68), .experts = 2},
                   {sizeof(nb_product), 1, input, .output = output},
                   {sizeof(nb_routing), 1, .experts = id_list},
                   {sizeof(nb_expansion), .output = output},
                   {sizeof(nb_selection), input, 0, 1, id_list, 1, 0, output},
                   {sizeof(nb_int4_table), 2, 9, .data = nb_host(block, 10)},
                   {sizeof(nb_gather), id_list, 0, 2, 0, 9, .output = output}};
#define PRODUCT nb_q4k_matmul(device, &given.weights, 1, &given.product)
    REFUSES(weights.data.bytes = 143, PRODUCT, "needs 144 bytes but has 143");
    REFUSES(weights.row_stride = 112, PRODUCT, "needs 144 bytes");
    REFUSES_AS(NB_ERROR_LIMIT, weights.rows = UINT64_MAX, PRODUCT, "weights.rows");
    REFUSES(weights.columns = 0, PRODUCT, "weights.columns");
    REFUSES(weights.size = 0, PRODUCT, "weights.size");
    REFUSES(weights.transposed = true, PRODUCT, "transposed");
    REFUSES(product.count = 2, PRODUCT, "the input needs 2048 bytes");
    REFUSES(product.output.bytes = 3, PRODUCT, "the output needs 4 bytes");
    REFUSES(product.input.data = NULL, PRODUCT, "the input is NULL");
    REFUSES(product.input_type = NB_Q8_0, PRODUCT, "F32 or F16");
#define EXPAND nb_mxfp4_expert(device, &given.experts, &given.expansion)
    REFUSES(expansion.expert = 2, EXPAND, "expert 2");
    REFUSES(experts.row_stride = UINT64_MAX / 2, EXPAND, "overflows");
    REFUSES(expansion.output.bytes = 255, EXPAND, "needs 256 bytes");
#define SELECT nb_selected_logits(device, &given.weights, &given.selection)
    REFUSES(selection.id_count = 2, SELECT, "ids[1] is 1");
    REFUSES(selection.hidden_offset = 1, SELECT, "hidden needs 1028 bytes");
    REFUSES(selection.hidden_offset = UINT64_MAX, SELECT, "overflows");
#define GATHER nb_int4_gather(device, &given.table, &given.gather)
    REFUSES(gather.first_column = 1, GATHER, "width of 9");
    REFUSES(gather.index_offset = 1, GATHER, "ids needs 12 bytes");
    REFUSES(table.rows = 3, GATHER, "table.data needs 15 bytes");
    REFUSES(table.scale_block = 4, GATHER, "table.scales needs 24 bytes");
    nb_matrix *matrix;
    assert_ok(nb_matrix_create(device, &arguments.weights, &matrix));
    REFUSES(routing.slots = 2, nb_routed_matmul(matrix, &given.routing, &given.product), "experts[1] is 1");
    REFUSES_AS(NB_ERROR_LIMIT, routing.slots = 65, nb_routed_matmul(matrix, &given.routing, &given.product),
               "from 1 to 64");
    nb_matrix_free(matrix);
    nb_device_close(device);
}

static void exhausted_memory_is_an_error(void **state) {
    nb_device *device = open_or_skip(state);
    nb_memory memory;
    assert_int_equal(nb_device_allocate(device, (uint64_t)1 << 50, &memory), NB_ERROR_MEMORY);
    if (strcmp(*state, "cuda") == 0)
        assert_non_null(strstr(nb_error_message(), "1125899907 MB are needed"));
    assert_ok(nb_device_allocate(device, 64, &memory));
    nb_device_deallocate(device, memory);
    nb_device_close(device);
}

#define ON_REFERENCE_TOO(test) ON_DEVICE(test, "reference"), ON_EVERY_DEVICE(test)

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_REFERENCE_TOO(activations_of_any_size),       ON_REFERENCE_TOO(every_mxfp4_code_at_extreme_scales),
        ON_REFERENCE_TOO(an_outlier_with_eight_bits),    ON_REFERENCE_TOO(soft_cap),
        ON_REFERENCE_TOO(bad_arguments_write_nothing),   ON_DEVICE(exhausted_memory_is_an_error, "cpu"),
        ON_DEVICE(exhausted_memory_is_an_error, "cuda"), ON_DEVICE(exhausted_memory_is_an_error, "webgpu")};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
