/* Every kernel, tier and back end against the reference, on awkward shapes. */
#include "backend/matrix.h"
#include "base/error.h"
#include "devices.h"
#include "harness.h"

#define EACH(item, list) for (size_t item = 0; (item) < sizeof(list) / sizeof *(list); (item)++)

static const nb_type all_types[] = {NB_Q4_K,   NB_Q5_K,    NB_Q6_K,   NB_Q8_0,   NB_Q5_0,    NB_Q4_0,
                                    NB_Q4_1,   NB_F16,     NB_MXFP4,  NB_BF16,   NB_F32,     NB_Q3_K,
                                    NB_IQ4_XS, NB_Q5_1,    NB_IQ4_NL, NB_Q2_K,   NB_IQ2_XXS, NB_IQ2_XS,
                                    NB_IQ2_S,  NB_IQ3_XXS, NB_IQ3_S,  NB_Q4_Z32, NB_Q4_Z128};
static const nb_type float_types[] = {NB_F32, NB_F16, NB_BF16};

static uint64_t variation;

/* Options that vary independently of each other from case to case, the same way in every run. */
static uint64_t vary(uint64_t choices) {
    variation = variation * 6364136223846793005U + 1442695040888963407U;
    return (variation >> 33) % choices;
}

static nb_device *start(void **state) {
    variation = 1;
    return open_or_skip(state);
}

static void expect_match(nb_device *device, kernel_case shape) {
    shape.seed = vary(1U << 30);
    case_result result;
    assert_ok(check_case(&shape, device, vary(2), &result));
    if (!(result.error <= result.allowed))
        fail_msg("error %g: type %d, %d x %d, count %d, seed %d", result.error, (int)shape.type,
                 (int)shape.rows, (int)shape.columns, (int)shape.count, (int)shape.seed);
}

static kernel_case product_case(nb_type type, uint64_t rows, uint64_t columns, uint64_t count) {
    kernel_case shape = {PRODUCT, type, rows, columns, .count = count};
    shape.input_type = float_types[vary(2)];
    shape.output_type = float_types[vary(2)];
    shape.eight_bit = vary(2);
    shape.row_slack = vary(2) * 7;
    shape.trimmed = type == NB_Q4_K && vary(2);
    shape.unpacked = type == NB_Q4_K && vary(2);
    shape.scales_apart = type == NB_MXFP4 && vary(2);
    return shape;
}

static void products(void **state) {
    nb_device *device = start(state);
    static const uint64_t shapes[][3] = {{131, 1, 2},   {97, 31, 1},   {64, 32, 3},   {47, 33, 9},
                                         {1, 255, 65},  {83, 256, 1},  {17, 257, 17}, {101, 576, 1},
                                         {33, 576, 33}, {15, 1153, 8}, {67, 2819, 1}, {35, 4608, 2},
                                         {19, 70, 131}, {5, 65, 600},  {4099, 320, 2}};
    EACH(type, all_types) {
        EACH(i, shapes) {
            for (int again = 0; again < (all_types[type] == NB_Q4_K ? 6 : 1); again++)
                expect_match(device, product_case(all_types[type], shapes[i][0], shapes[i][1], shapes[i][2]));
        }
    }
    nb_device_close(device);
}

/* Enough rows and inputs for a GPU's widest blocks, and a row too long for its shared memory. */
static void large_products(void **state) {
    nb_device *device = start(state);
    expect_match(device, product_case(NB_Q4_K, 4400, 70, 400));
    expect_match(device, product_case(NB_Q6_K, 17, 90000, 1));
    expect_match(device, product_case(NB_Q8_0, 70000, 64, 1));
    expect_match(device, (kernel_case){ROUTED, NB_MXFP4, 1500, 1100, .experts = 8, .count = 40, .picks = 2});
    static const nb_type types[] = {NB_Q3_K, NB_IQ4_XS, NB_Q5_1, NB_IQ4_NL, NB_IQ2_S, NB_Q4_Z128};
    EACH(type, types) {
        expect_match(device, product_case(types[type], 4400, 70, 400));
        expect_match(device, product_case(types[type], 17, 90000, 1));
    }
    nb_device_close(device);
}

static void routed_products(void **state) {
    nb_device *device = start(state);
    static const uint64_t shapes[][5] = {
        {77, 96, 1, 5, 4}, {16, 2880, 3, 3, 2}, {9, 45, 530, 7, 3}, {50, 288, 9, 1, 1}};
    static const nb_type types[] = {NB_MXFP4, NB_MXFP4,  NB_Q4_K, NB_Q6_K,  NB_F16,     NB_Q3_K,   NB_IQ4_XS,
                                    NB_Q5_1,  NB_IQ4_NL, NB_Q2_K, NB_IQ3_S, NB_IQ2_XXS, NB_Q4_Z128};
    EACH(type, types) {
        EACH(i, shapes) {
            for (int options = 0; options < 4; options++) {
                kernel_case shape = product_case(types[type], shapes[i][0], shapes[i][1], shapes[i][2]);
                shape.kernel = ROUTED;
                shape.unpacked = false;
                shape.experts = shapes[i][3];
                shape.picks = shapes[i][4];
                shape.weighted = options & 1;
                shape.input_per_slot = options & 2;
                expect_match(device, shape);
            }
        }
    }
    nb_device_close(device);
}

static void expansions(void **state) {
    nb_device *device = start(state);
    static const uint64_t shapes[][3] = {{1, 32, 1}, {7, 96, 4}, {131, 2880, 2}, {1031, 160, 1}};
    EACH(type, float_types) {
        EACH(i, shapes) {
            for (int options = 0; options < 8; options++)
                expect_match(device,
                             (kernel_case){EXPAND, NB_MXFP4, shapes[i][0], shapes[i][1], shapes[i][2],
                                           .output_type = float_types[type], .scales_apart = options & 1,
                                           .ocp_scales = options & 2, .row_slack = options & 4 ? 3 : 0});
        }
    }
    nb_device_close(device);
}

static void gathers(void **state) {
    nb_device *device = start(state);
    /* Width, first column, columns left out at the end. */
    static const uint64_t ranges[][3] = {{1, 0, 0},        {101, 33, 4}, {101, 0, 0}, {256, 0, 0},
                                         {3840, 256, 512}, {1027, 8, 3}, {64, 63, 0}, {520, 1, 7}};
    static const uint64_t scale_blocks[] = {0, 1, 7, 32, 128, 5000};
    EACH(i, ranges) {
        EACH(block, scale_blocks) {
            for (int options = 0; options < 4; options++)
                expect_match(device,
                             (kernel_case){GATHER, .rows = 11, ranges[i][0], .count = 1 + vary(70),
                                           .input_type = float_types[vary(2)],
                                           .output_type = float_types[options & 1],
                                           .offset_binary = options & 2, .scale_block = scale_blocks[block],
                                           .first_column = ranges[i][1], .skipped_columns = ranges[i][2]});
        }
    }
    nb_device_close(device);
}

static void selections(void **state) {
    nb_device *device = start(state);
    static const uint64_t shapes[][4] = {
        {41, 300, 1, 37}, {1, 577, 40, 1}, {1000, 33, 3, 130}, {50, 2819, 9, 5}};
    EACH(type, all_types) {
        EACH(i, shapes) {
            for (int unpacked = 0; unpacked < 2; unpacked++) {
                nb_type weights = all_types[type];
                kernel_case shape = {SELECT,
                                     weights,
                                     shapes[i][0],
                                     shapes[i][1],
                                     .count = shapes[i][2],
                                     .picks = shapes[i][3],
                                     .unpacked = unpacked};
                shape.softcap = vary(2) ? 30 : 0;
                shape.transposed = (weights == NB_F16 || weights == NB_BF16 || weights == NB_F32) && vary(2);
                shape.scales_apart = weights == NB_MXFP4 && vary(2);
                expect_match(device, shape);
            }
        }
    }
    expect_match(device, (kernel_case){SELECT, NB_F16, 50, 4128, .count = 3, .picks = 5, .unpacked = true});
    nb_device_close(device);
}

/* A random matrix on the device, with the values that it stands for and inputs for it. */
enum { ROWS = 37, COLUMNS = 555, MAX_INPUTS = 30 };
typedef struct known_matrix {
    case_data data;
    nb_matrix *matrix;
    float values[ROWS][COLUMNS];
} known_matrix;

static void create_known(nb_device *device, nb_type type, known_matrix *known) {
    kernel_case shape = {PRODUCT, type, ROWS, COLUMNS, .count = MAX_INPUTS, .seed = vary(1U << 30)};
    assert_true(make_case_data(&shape, 1, &known->data));
    nb_weights weights = {sizeof weights, type, ROWS, COLUMNS, .data = known->data.buffers[WEIGHTS]};
    assert_ok(nb_matrix_create(device, &weights, &known->matrix));
    nb_rows rows = nb_plain_rows(type, ROWS, COLUMNS, weights.data.data, known->data.row_stride);
    for (size_t row = 0; row < ROWS; row++)
        nb_decode_row(&rows, row, known->values[row]);
}

static void free_known(known_matrix *known) {
    nb_matrix_free(known->matrix);
    free_case_data(&known->data);
}

static nb_status embed_rows(nb_call *call, const nb_matrix *table, nb_memory output) {
    nb_step_token tokens[ROWS] = {0};
    for (uint32_t row = 0; row < ROWS; row++)
        tokens[row].id = ROWS - 1 - row;
    nb_op op = {NB_OP_EMBED, .embed = {table->packed, .scale = 2}};
    nb_step step = {.shape.tokens = ROWS};
    NB_TRY(nb_call_input(call, nb_host(tokens, sizeof tokens), sizeof tokens, (const void **)&step.tokens));
    NB_TRY(nb_call_output(call, output, output.bytes, (void **)&op.embed.output));
    return nb_call_run(call, &op, &step);
}

/* An embedding reads every packed weight back, and must give its exact value. */
static void embeddings(void **state) {
    nb_device *device = start(state);
    static known_matrix table;
    static float output[ROWS][COLUMNS];
    EACH(type, all_types) {
        create_known(device, all_types[type], &table);
        nb_call call = nb_call_begin(device);
        assert_ok(nb_call_end(&call, embed_rows(&call, table.matrix, nb_host(output, sizeof output))));
        for (size_t i = 0; i < (size_t)ROWS * COLUMNS; i++) {
            size_t row = i / COLUMNS, column = i % COLUMNS;
            float got = output[ROWS - 1 - row][column], expected = 2 * table.values[row][column];
            if (got != expected)
                fail_msg("%s, row %zu, column %zu: %g, not %g", nb_facts(all_types[type]).name, row, column,
                         got, expected);
        }
        free_known(&table);
    }
    nb_device_close(device);
}

/* The outputs follow each other. */
static nb_status project_all(nb_call *call, const known_matrix *known, uint32_t count, float *outputs) {
    nb_op op = {NB_OP_LINEAR, .product = {.projection_count = NB_MAX_PROJECTIONS, .alpha = 1}};
    nb_memory input = known->data.buffers[INPUT];
    uint64_t bytes = sizeof(float) * NB_MAX_PROJECTIONS * count * ROWS;
    float *staged;
    NB_TRY(nb_call_input(call, input, input.bytes, &op.product.input.data));
    NB_TRY(nb_call_output(call, nb_host(outputs, bytes), bytes, (void **)&staged));
    for (size_t i = 0; i < NB_MAX_PROJECTIONS; i++)
        op.product.projections[i] =
            (nb_projection){known[i].matrix->packed, .output = staged + i * count * ROWS};
    return nb_call_run(call, &op, &(nb_step){.shape.tokens = count});
}

static double product_error(const known_matrix *known, const float *inputs, size_t count,
                            const float *output) {
    double errors = 0, squares = 0;
    for (size_t i = 0; i < count * ROWS; i++) {
        double exact = 0;
        for (size_t k = 0; k < COLUMNS; k++)
            exact += (double)known->values[i % ROWS][k] * inputs[i / ROWS * COLUMNS + k];
        errors += (output[i] - exact) * (output[i] - exact);
        squares += exact * exact;
    }
    return sqrt(errors / squares);
}

/* A layer's Q, K and V often differ in type, and a GPU takes them in one launch. */
static void mixed_products(void **state) {
    nb_device *device = start(state);
    static const nb_type mixes[][NB_MAX_PROJECTIONS] = {
        {NB_Q3_K, NB_Q8_0, NB_IQ4_XS, NB_Q4_K},   {NB_IQ4_NL, NB_Q5_1, NB_Q4_K, NB_Q8_0},
        {NB_MXFP4, NB_IQ4_XS, NB_Q6_K, NB_Q5_K},  {NB_IQ2_S, NB_IQ3_XXS, NB_Q2_K, NB_IQ2_XS},
        {NB_IQ2_XXS, NB_Q4_K, NB_IQ3_S, NB_Q3_K},
    };
    static const uint32_t counts[] = {1, MAX_INPUTS};
    static known_matrix known[NB_MAX_PROJECTIONS];
    float outputs[NB_MAX_PROJECTIONS * MAX_INPUTS * ROWS];
    EACH(mix, mixes) {
        EACH(i, known) {
            create_known(device, mixes[mix][i], &known[i]);
        }
        EACH(j, counts) {
            nb_call call = nb_call_begin(device);
            assert_ok(nb_call_end(&call, project_all(&call, known, counts[j], outputs)));
            EACH(i, known) {
                const float *inputs = known[0].data.buffers[INPUT].data;
                double error = product_error(&known[i], inputs, counts[j], outputs + i * counts[j] * ROWS);
                if (!(error <= 1e-3))
                    fail_msg("error %g: mix %zu, matrix %zu, count %u", error, mix, i, counts[j]);
            }
        }
        EACH(i, known) {
            free_known(&known[i]);
        }
    }
    nb_device_close(device);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EVERY_DEVICE(products),         ON_DEVICE(large_products, "cpu"),
        ON_DEVICE(large_products, "cuda"), ON_DEVICE(large_products, WEBGPU_HARDWARE),
        ON_EVERY_DEVICE(routed_products),  ON_EVERY_DEVICE(expansions),
        ON_EVERY_DEVICE(gathers),          ON_EVERY_DEVICE(selections),
        ON_EVERY_DEVICE(embeddings),       ON_EVERY_DEVICE(mixed_products)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
