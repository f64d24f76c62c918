/* The reference back end, which all others are held to, against values that are worked out in another way.
 * The Python tests also compare its whole models with transformers. Its memory is the host's. */
#include "backend/cache_codes.h"
#include "backend/device.h"
#include "devices.h"

#include <math.h>

static void run(const nb_op *ops, size_t count, nb_step step) {
    nb_device *device;
    assert_ok(nb_device_open("reference", 1, &device));
    double workspace[64];
    nb_program program = {.ops = ops, .count = count, .workspace = workspace};
    assert_true(nb_program_workspace_bytes(device, &program, step.shape.tokens) <= sizeof workspace);
    assert_ok(nb_device_run(device, &program, &step));
    nb_device_close(device);
}

static void run_one_row(nb_op op) {
    run(&op, 1, (nb_step){.shape.tokens = 1});
}

static void assert_near(double got, double wanted, double tolerance) {
    if (!(fabs(got - wanted) <= tolerance))
        fail_msg("got %.9g, wanted %.9g", got, wanted);
}

#define assert_values(got, ...)                                                                              \
    do {                                                                                                     \
        const double wanted[] = {__VA_ARGS__};                                                               \
        for (size_t i = 0; i < NB_COUNT(wanted); i++)                                                        \
            assert_near((got)[i], wanted[i], 1e-6 * fabs(wanted[i]));                                        \
    } while (0)

/* The reference's packed matrices are plain floats. */
static nb_packed matrix_of(const float *weights, uint32_t experts, uint32_t rows, uint32_t columns) {
    return (nb_packed){.layout = NB_LAYOUT_F32,
                       .rows = rows,
                       .columns = columns,
                       .experts = experts,
                       .data = (void *)weights};
}

/* (1, 7) has a mean square of 25, and with an epsilon of 75 is divided by 10. */
static const float one_and_seven[] = {1, 7};
#define EPSILON 75

static void a_product_with_its_fused_parts(void **state) {
    (void)state;
    static const float norm[] = {20, 10}, weights[] = {1, 2, -3, 0}, bias[] = {1, -1};
    float output[] = {100, 200};
    nb_product_op product = {
        .input = {.data = one_and_seven, .type = NB_F32, .norm = norm, .epsilon = EPSILON},
        .projections = {{.matrix = matrix_of(weights, 1, 2, 2), .bias = bias, .output = output}},
        .projection_count = 1,
        .alpha = 0.5F,
        .accumulate = true};
    run_one_row((nb_op){.kind = NB_OP_LINEAR, .product = product});
    assert_values(output, 100 + (2 + 14) / 2.0 + 1, 200 - 6 / 2.0 - 1); /* the normed input is (2, 7) */
}

/* Each expected value is PyTorch's, in float64. */
static void gated_activations(void **state) {
    (void)state;
    static const float one = 1, gates[] = {1, -3, 3}, ups[] = {1, 4, -4};
    float output[3] = {0};
    float scratch[3];
    nb_op op = {.kind = NB_OP_LINEAR,
                .product = {.input = {.data = &one, .type = NB_F32},
                            .projections = {{.matrix = matrix_of(gates, 1, 3, 1), .output = output},
                                            {.matrix = matrix_of(ups, 1, 3, 1), .output = scratch}},
                            .alpha = 1}};
    for (op.product.projection_count = 1; op.product.projection_count <= 2; op.product.projection_count++) {
        op.product.glu = (nb_glu){.limit = 2, .ups = op.product.projection_count == 1 ? ups : NULL};
        op.product.glu.activation = NB_SILU;
        run_one_row(op);
        assert_values(output, 0.731058579, -0.569110478, -11.4308895);
        op.product.glu.activation = NB_GELU;
        run_one_row(op);
        assert_values(output, 0.841191991, -0.0145495683, -11.9854504);
        op.product.glu.activation = NB_CLAMPED;
        run_one_row(op);
        assert_values(output, 1.69159153, -0.0542139291, -1.93565862);
    }
}

static void weighted_experts(void **state) {
    (void)state;
    static const float weights[] = {10, 20, 30}, bias[] = {1, 2, 3}, shares[] = {0.25F, 0.5F};
    static const uint32_t experts[] = {2, 0};
    float output = 1000;
    nb_experts_op op = {
        .product = {.input = {.data = one_and_seven, .type = NB_F32},
                    .projections = {{.matrix = matrix_of(weights, 3, 1, 1), .bias = bias, .output = &output}},
                    .projection_count = 1,
                    .alpha = 1,
                    .accumulate = true},
        .slots = 2,
        .experts = experts,
        .weights = shares,
        .input_per_slot = true};
    run_one_row((nb_op){.kind = NB_OP_EXPERTS, .experts = op});
    assert_values(&output, 1000 + 0.25 * (30 + 3) + 0.5 * (70 + 1));
}

static void a_norm_and_its_residual(void **state) {
    (void)state;
    static const float weight[] = {20, 10};
    float output[] = {1, -1};
    nb_norm_op norm = {.input = one_and_seven,
                       .weight = weight,
                       .epsilon = EPSILON,
                       .width = 2,
                       .parts = 1,
                       .kept = 3,
                       .scale = 10,
                       .output = output};
    run_one_row((nb_op){.kind = NB_OP_NORM, .norm = norm});
    assert_values(output, (3 + 2) * 10, (-3 + 7) * 10);
}

static void gatings_and_ties(void **state) {
    (void)state;
    const float logits[] = {logf(1), logf(2), logf(5), logf(2)};
    uint32_t experts[2] = {0};
    float weights[2] = {0};
    nb_op op = {.kind = NB_OP_ROUTE,
                .route = {.logits = logits, .count = 4, .slots = 2, .experts = experts, .weights = weights}};
    op.route.gating = NB_SOFTMAX_OF_CHOSEN;
    run_one_row(op);
    assert_values(experts, 2, 1);
    assert_values(weights, 5.0 / 7, 2.0 / 7);
    op.route.gating = NB_SOFTMAX_OF_ALL;
    run_one_row(op);
    assert_values(weights, 5.0 / 10, 2.0 / 10);
    op.route.gating = NB_SIGMOID;
    run_one_row(op);
    assert_values(weights, 5.0 / 6, 2.0 / 3);
    op.route.scales = (const float[]){1, 3, 6, 1};
    run_one_row(op);
    assert_values(weights, 5, 2);
}

static double sigmoid(double x) {
    return (1 + tanh(x / 2)) / 2;
}

/* Makes a struct of floats uniform from -2 to 2. */
static void fill_with_noise(void *floats, size_t bytes) {
    unsigned short seed[3] = {1};
    for (size_t at = 0; at < bytes; at += sizeof(float)) {
        float noise = (float)(4 * erand48(seed) - 2);
        memcpy((char *)floats + at, &noise, sizeof noise);
    }
}

/* ---- Attention, by a formula with no cache and no rotated vector ---- */

enum { TOKENS = 40, HEADS = 4, KV_HEADS = 2, HEAD_SIZE = 6, PAGES = 2, PADDED_SIZE = 32 };

/* One sequence's inputs to a layer. */
typedef struct sequence {
    float queries[TOKENS][HEADS][HEAD_SIZE];
    float keys[TOKENS][KV_HEADS][HEAD_SIZE];
    float values[TOKENS][KV_HEADS][HEAD_SIZE];
    float frequencies[HEAD_SIZE / 2];
    float sinks[HEADS];
    float gates[TOKENS][HEADS][HEAD_SIZE];
} sequence;

/* Rotating both by their positions is rotating the query by the distance. */
static double score(const sequence *given, size_t token, size_t head, size_t key) {
    const float *q = given->queries[token][head];
    const float *k = given->keys[key][head / (HEADS / KV_HEADS)];
    double sum = 0;
    for (size_t i = 0; i < HEAD_SIZE; i += 2) {
        double angle = (double)(token - key) * given->frequencies[i / 2];
        sum += (q[i] * k[i] + q[i + 1] * k[i + 1]) * cos(angle);
        sum += (q[i] * k[i + 1] - q[i + 1] * k[i]) * sin(angle);
    }
    return sum / sqrt(HEAD_SIZE);
}

static double attended(const sequence *given, const nb_attention_op *op, size_t token, size_t head,
                       size_t column) {
    double total = op->sinks ? exp((double)given->sinks[head]) : 0;
    double sum = 0;
    for (size_t key = 0; key <= token; key++) {
        if (op->window && token - key >= op->window)
            continue;
        double weight = exp(score(given, token, head, key));
        total += weight;
        sum += weight * given->values[key][head / (HEADS / KV_HEADS)][column];
    }
    return sum / total * (op->gates ? sigmoid(given->gates[token][head][column]) : 1);
}

static double as_half(double value) {
    return nb_half_to_float(nb_float_to_half((float)value));
}

/* One entry of the transform of a q8 or q4 cache, from the closed form of Sylvester's matrix. */
static double transform(uint32_t row, uint32_t column) {
    return __builtin_parity(row & column) ? -nb_cache_sign(column) : nb_cache_sign(column);
}

static double dot(const double *a, const double *b) {
    double sum = 0;
    for (size_t i = 0; i < PADDED_SIZE; i++)
        sum += a[i] * b[i];
    return sum;
}

/* Replaces a padded head by what such a cache keeps of it: the nearest of 2^bits levels in each direction of
 * the transform, at the length that leaves the product with the head itself unchanged. */
static void keep_codes(double *head, uint32_t bits) {
    double spread[PADDED_SIZE] = {0}, largest = 0;
    for (uint32_t row = 0; row < PADDED_SIZE; row++) {
        for (uint32_t i = 0; i < PADDED_SIZE; i++)
            spread[row] += transform(row, i) * head[i];
        largest = fmax(largest, fabs(spread[row]));
    }
    double kept[PADDED_SIZE] = {0}, count = 1U << bits;
    for (uint32_t row = 0; row < PADDED_SIZE; row++) {
        double nearest = INFINITY;
        for (uint32_t code = 0; code < 1U << bits; code++) {
            double level = (2 * code + 1 - count) / count;
            double wanted = spread[row] / largest;
            nearest = fabs(level - wanted) < fabs(nearest - wanted) ? level : nearest;
        }
        for (uint32_t i = 0; i < PADDED_SIZE; i++)
            kept[i] += transform(row, i) * 2 * nearest;
    }
    double scale = as_half(dot(head, head) / dot(kept, head));
    for (size_t i = 0; i < PADDED_SIZE; i++)
        head[i] = kept[i] * scale;
}

/* The same for a head's difference from its projection on `anchor`, which may be zeros. */
static void keep_head(float *head, uint32_t bits, const double *anchor, double *kept) {
    for (size_t i = 0; i < PADDED_SIZE; i++)
        kept[i] = i < HEAD_SIZE ? head[i] : 0;
    double length = dot(anchor, anchor);
    double share = length > 0 ? as_half(fmax(-2, fmin(dot(kept, anchor) / length, 2))) : 0;
    for (size_t i = 0; i < PADDED_SIZE; i++)
        kept[i] -= share * anchor[i];
    keep_codes(kept, bits);
    for (size_t i = 0; i < HEAD_SIZE; i++)
        head[i] = (float)(kept[i] + share * anchor[i]);
}

static void turn(const sequence *given, float *key, double position) {
    for (size_t i = 0; i < HEAD_SIZE; i += 2) {
        double angle = position * given->frequencies[i / 2], x = key[i], y = key[i + 1];
        key[i] = (float)(x * cos(angle) - y * sin(angle));
        key[i + 1] = (float)(x * sin(angle) + y * cos(angle));
    }
}

static void keep_codes_of_sequence(sequence *given, nb_cache_type type) {
    static const double zeros[PADDED_SIZE] = {0};
    for (size_t head = 0; head < KV_HEADS; head++) {
        double anchor[PADDED_SIZE] = {0}, other[PADDED_SIZE];
        for (size_t token = 0; token < TOKENS; token++) {
            float *key = given->keys[token][head];
            bool is_anchor = token % NB_PAGE_TOKENS == 0;
            turn(given, key, (double)token);
            keep_head(key, type == NB_CACHE_Q8 ? 8 : 5, is_anchor ? zeros : anchor,
                      is_anchor ? anchor : other);
            turn(given, key, -(double)token);
            keep_head(given->values[token][head], type == NB_CACHE_Q8 ? 8 : 4, zeros, other);
        }
    }
}

static void check_attention(nb_cache_type type, uint32_t window, bool has_sinks, bool has_gates) {
    static const uint32_t pages[PAGES] = {1, 0};
    static sequence given, rotated;
    fill_with_noise(&given, sizeof given);
    rotated = given;

    nb_step_token tokens[TOKENS];
    for (uint32_t i = 0; i < TOKENS; i++) {
        uint32_t page = pages[i / NB_PAGE_TOKENS];
        tokens[i] = (nb_step_token){.position = i, .pages = {page, page}};
    }
    static const nb_span spans[] = {{.first_token = 0, .tokens = 16, .first_position = 0},
                                    {.first_token = 16, .tokens = 16, .first_position = 16},
                                    {.first_token = 32, .tokens = 8, .first_position = 32}};
    nb_step step = {.shape = {.tokens = TOKENS, .spans = NB_COUNT(spans), .longest_span = NB_SPAN_TOKENS},
                    .tokens = tokens,
                    .spans = spans,
                    .pages = pages};

    static uint16_t cache[PAGES][KV_HEADS * 2 * NB_PAGE_TOKENS * PADDED_SIZE];
    float angles[TOKENS * HEAD_SIZE], output[TOKENS][HEADS][HEAD_SIZE];
    uint32_t overflow = 0;
    nb_angles_op rotation = {
        .frequencies = given.frequencies, .pairs = HEAD_SIZE / 2, .magnitude = 1, .output = angles};
    nb_attention_op op = {.heads = HEADS,
                          .kv_heads = KV_HEADS,
                          .head_size = HEAD_SIZE,
                          .window = window,
                          .scale = 1 / sqrtf(HEAD_SIZE),
                          .angles = angles,
                          .queries = (float *)rotated.queries,
                          .keys = (float *)given.keys,
                          .values = (float *)given.values,
                          .cache_type = type,
                          .cache = (uint16_t *)cache,
                          .page_stride = KV_HEADS * nb_page_head_bytes(type, HEAD_SIZE) / sizeof(uint16_t),
                          .output = (float *)output,
                          .sinks = has_sinks ? given.sinks : NULL,
                          .overflow = &overflow,
                          .gates = has_gates ? (float *)given.gates : NULL};
    nb_op ops[] = {{.kind = NB_OP_ANGLES, .angles = rotation},
                   {.kind = NB_OP_ROPE_STORE, .attention = op},
                   {.kind = NB_OP_ATTENTION, .attention = op}};
    run(ops, NB_COUNT(ops), step);

    assert_int_equal(overflow, 0);
    if (type != NB_CACHE_F16)
        keep_codes_of_sequence(&given, type);
    double tolerance = type == NB_CACHE_F16 ? 2e-3 : 1e-5; /* only f16's rounding is not in the formula */
    for (size_t token = 0; token < TOKENS; token++)
        for (size_t head = 0; head < HEADS; head++)
            for (size_t i = 0; i < HEAD_SIZE; i++)
                assert_near(output[token][head][i], attended(&given, &op, token, head, i), tolerance);
}

static void attention_with_windows_sinks_and_gates(void **state) {
    (void)state;
    for (nb_cache_type type = 0; type < NB_CACHE_TYPES; type++) {
        check_attention(type, 0, false, false);
        check_attention(type, 4, false, true);
        check_attention(type, 35, true, false);
    }
}

/* ---- The gated delta net, by a formula with no matrix and no state ---- */

enum { DELTA_TOKENS = 12, KEY_HEADS = 2, VALUE_HEADS = 4, KEY_SIZE = 3, VALUE_SIZE = 5 };
enum { KEY_WIDTH = KEY_HEADS * KEY_SIZE, CHANNELS = 2 * KEY_WIDTH + VALUE_HEADS * VALUE_SIZE };
#define DELTA_EPSILON 0.01F

/* A layer's weights, and one sequence's inputs to it. */
typedef struct delta_net {
    float taps[NB_DELTA_TAPS][CHANNELS];
    float decay_rates[VALUE_HEADS];
    float decay_biases[VALUE_HEADS];
    float norm[VALUE_SIZE];
    float inputs[DELTA_TOKENS][CHANNELS];
    float gates[DELTA_TOKENS][VALUE_HEADS][VALUE_SIZE];
    float decays[DELTA_TOKENS][VALUE_HEADS];
    float strengths[DELTA_TOKENS][VALUE_HEADS];
} delta_net;

static double convolved(const delta_net *net, size_t token, size_t channel) {
    double sum = 0;
    for (size_t age = 0; age < NB_DELTA_TAPS && age <= token; age++)
        sum += (double)net->taps[NB_DELTA_TAPS - 1 - age][channel] * net->inputs[token - age][channel];
    return sum * sigmoid(sum);
}

/* What a token's query or key, which starts at `channel`, sees of the write of a token no later than it: the
 * cosine with that one's key, times the decays since. */
static double overlap(const delta_net *net, size_t head, size_t token, size_t channel, size_t writer) {
    double product = 0, squares = NB_DELTA_LENGTH_EPSILON, key_squares = NB_DELTA_LENGTH_EPSILON;
    for (size_t i = 0; i < KEY_SIZE; i++) {
        double own = convolved(net, token, channel + i);
        double key = convolved(net, writer, KEY_WIDTH + head % KEY_HEADS * KEY_SIZE + i);
        product += own * key;
        squares += own * own;
        key_squares += key * key;
    }
    for (size_t since = writer + 1; since <= token; since++)
        product *=
            pow(1 + exp((double)net->decays[since][head] + net->decay_biases[head]), net->decay_rates[head]);
    return product / sqrt(squares * key_squares);
}

/* Each token writes what its key does not yet recall of its value, and each query sums the writes. */
static void check_delta_head(const delta_net *net, size_t head, const float *output) {
    size_t query = head % KEY_HEADS * KEY_SIZE, key = KEY_WIDTH + query;
    double writes[DELTA_TOKENS][VALUE_SIZE];
    for (size_t token = 0; token < DELTA_TOKENS; token++) {
        double found[VALUE_SIZE] = {0}, mean_square = 0;
        for (size_t i = 0; i < VALUE_SIZE; i++) {
            double missing = convolved(net, token, head * VALUE_SIZE + i + (size_t)2 * KEY_WIDTH);
            for (size_t writer = 0; writer < token; writer++)
                missing -= overlap(net, head, token, key, writer) * writes[writer][i];
            writes[token][i] = missing * sigmoid(net->strengths[token][head]);
            for (size_t writer = 0; writer <= token; writer++)
                found[i] += overlap(net, head, token, query, writer) * writes[writer][i] / sqrt(KEY_SIZE);
            mean_square += found[i] * found[i] / VALUE_SIZE;
        }
        for (size_t i = 0; i < VALUE_SIZE; i++) {
            double gate = net->gates[token][head][i];
            double wanted =
                found[i] / sqrt(mean_square + DELTA_EPSILON) * net->norm[i] * gate * sigmoid(gate);
            assert_near(output[(token * VALUE_HEADS + head) * VALUE_SIZE + i], wanted, 2e-6);
        }
    }
}

/* State 1 runs all tokens and is saved to state 0 on the way, which then runs the rest again. */
static void a_delta_net_and_its_snapshot(void **state) {
    (void)state;
    enum { SAVED = 7, STATE_VALUES = 2 * VALUE_HEADS * PADDED_SIZE * PADDED_SIZE };
    static delta_net net;
    static float states[2][STATE_VALUES];
    fill_with_noise(&net, sizeof net);
    fill_with_noise(states, sizeof states);
    for (size_t head = 0; head < VALUE_HEADS; head++)
        net.decay_rates[head] = -fabsf(net.decay_rates[head]) / 4;
    nb_step_token tokens[DELTA_TOKENS];
    for (uint32_t i = 0; i < DELTA_TOKENS; i++)
        tokens[i] = (nb_step_token){.position = i};

    float output[DELTA_TOKENS][VALUE_HEADS][VALUE_SIZE];
    nb_op op = {.kind = NB_OP_DELTA,
                .delta = {.key_heads = KEY_HEADS,
                          .value_heads = VALUE_HEADS,
                          .key_size = KEY_SIZE,
                          .value_size = VALUE_SIZE,
                          .taps = (float *)net.taps,
                          .decay_rates = net.decay_rates,
                          .decay_biases = net.decay_biases,
                          .norm = net.norm,
                          .epsilon = DELTA_EPSILON,
                          .state = (float *)states,
                          .state_stride = STATE_VALUES}};
    static const nb_span whole[] = {{.tokens = SAVED, .state = 1, .saved_state = 0},
                                    {.first_token = SAVED,
                                     .tokens = DELTA_TOKENS - SAVED,
                                     .first_position = SAVED,
                                     .state = 1,
                                     .saved_state = 1}};
    static const nb_span rest = {.tokens = DELTA_TOKENS - SAVED, .first_position = SAVED};
    for (uint32_t first = 0; first <= SAVED; first += SAVED) {
        op.delta.inputs = net.inputs[first];
        op.delta.gates = (float *)net.gates[first];
        op.delta.decays = net.decays[first];
        op.delta.strengths = net.strengths[first];
        op.delta.output = memset(output[first], 0, (DELTA_TOKENS - first) * sizeof *output);
        run(&op, 1,
            (nb_step){.shape.tokens = DELTA_TOKENS - first,
                      .tokens = tokens + first,
                      .spans = first ? &rest : whole});
        for (size_t head = 0; head < VALUE_HEADS; head++)
            check_delta_head(&net, head, (float *)output);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_product_with_its_fused_parts),
                                       cmocka_unit_test(gated_activations),
                                       cmocka_unit_test(weighted_experts),
                                       cmocka_unit_test(a_norm_and_its_residual),
                                       cmocka_unit_test(gatings_and_ties),
                                       cmocka_unit_test(attention_with_windows_sinks_and_gates),
                                       cmocka_unit_test(a_delta_net_and_its_snapshot)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
