/* Cases for DELTA, over several steps. A back end has its own order inside a state, so a state is judged by
 * the outputs of the tokens that go on from it. */
#include "../devices.h"
#include "cases.h"
#include "trial.h"

enum { MAX_STATES = 48, IDLE_SLOTS = 2, OTHER_LAYER_VALUES = 3 * NB_DEVICE_ALIGNMENT / sizeof(float) };
/* CUDA's prefill multiplies on tensor cores. */
#define TENSOR_CORE_TOLERANCE 3e-3

/* Tokens of one sequence. They are cut into full spans and a last one that may be short. A list of pieces is
 * in the order of the steps, and ends with one that has no tokens. */
typedef struct piece {
    uint32_t step;
    uint32_t state; /* from 1; pieces that share it in a step are neighbours */
    uint32_t tokens;
    uint32_t saved_state; /* gets a snapshot after the piece, unless it is 0 */
    bool restarts;        /* at position 0, on what the state's last owner left */
} piece;

/* clang-format off */
#define RUN(step, state, tokens) {step, state, tokens, 0, false}
#define SAVE(step, state, tokens, saved_state) {step, state, tokens, saved_state, false}
#define RESTART(step, state, tokens) {step, state, tokens, 0, true}
/* clang-format on */

/* Steps that end inside, at and past the ends of spans, with decoding in and between them. */
static const piece ragged[] = {RUN(0, 1, 37), RUN(0, 2, 1),     RUN(0, 3, 16), RUN(1, 3, 1),  RUN(1, 1, 1),
                               RUN(1, 2, 1),  RUN(2, 2, 2),     RUN(2, 1, 67), RUN(2, 4, 3),  RUN(3, 1, 1),
                               RUN(3, 4, 1),  RESTART(3, 3, 5), RUN(4, 3, 1),  RUN(4, 2, 17), {0}};
static const piece decoding[] = {RUN(0, 1, 1), RUN(1, 1, 1), RUN(1, 2, 1), RUN(2, 2, 1), RUN(2, 1, 1),
                                 RUN(3, 1, 1), RUN(3, 2, 1), RUN(3, 3, 1), RUN(4, 1, 1), RESTART(4, 2, 1),
                                 RUN(5, 1, 1), RUN(5, 2, 1), RUN(5, 3, 1), {0}};
static const piece short_spans[] = {RUN(0, 1, 1),  RUN(0, 1, 1), RUN(0, 1, 19), RUN(0, 1, 2),
                                    RUN(0, 1, 15), RUN(0, 2, 7), RUN(0, 2, 16), RUN(1, 1, 1),
                                    RUN(1, 1, 1),  RUN(2, 2, 1), RUN(2, 1, 3),  {0}};
/* Snapshots one and two tokens into a step hold past inputs from before it, or the zeros before position 0.
 * The last step continues a snapshot of a snapshot, which was saved over an older one. */
static const piece snapshots[] = {SAVE(0, 1, 1, 2),  SAVE(0, 1, 1, 3), SAVE(0, 1, 14, 4),
                                  SAVE(0, 1, 53, 5), RUN(0, 1, 2),     RUN(1, 2, 4),
                                  SAVE(1, 1, 1, 6),  SAVE(1, 1, 1, 7), RUN(1, 1, 1),
                                  RUN(1, 3, 18),     RUN(2, 4, 1),     RUN(2, 5, 1),
                                  RUN(2, 6, 1),      RUN(2, 7, 1),     RUN(2, 1, 1),
                                  RUN(3, 6, 3),      SAVE(3, 7, 2, 2), RUN(3, 7, 17),
                                  RUN(4, 2, 5),      RUN(4, 7, 1),     {0}};
static const piece prefill_then_decoding[] = {RUN(0, 1, 35), RUN(1, 1, 1), RUN(2, 1, 3), {0}};
static const piece long_sequence[] = {RUN(0, 1, 512), SAVE(1, 1, 256, 2), RUN(1, 1, 333),
                                      RUN(2, 1, 1),   RUN(2, 2, 1),       {0}};

typedef enum decay_speed { USUAL_DECAYS, SLOW_DECAYS, FAST_DECAYS, MIXED_DECAYS } decay_speed;

/* The largest size of a head's decay rate, and the range of the tokens' decays. */
static const struct {
    double rate, min, max;
} decay_ranges[] = {
    [USUAL_DECAYS] = {1, -5, 0},
    [SLOW_DECAYS] = {0.01, -20, -5},
    [FAST_DECAYS] = {16, 1, 12},     /* two tokens' factors may be too small for f32 */
    [MIXED_DECAYS] = {1, -300, 100}, /* whose exponential overflows f32 */
};

/* A layer, its inputs, and the steps that it runs. */
typedef struct delta_case {
    const char *name;
    uint32_t key_heads;
    uint32_t value_heads;
    uint32_t key_size;
    uint32_t value_size;
    const piece *pieces;
    uint32_t companions; /* more sequences, with one token in each step */
    bool starts_as_nan;  /* the states do, and not as noise */
    decay_speed decays;
    bool repeats_keys; /* all tokens have nearly one key, and write it at nearly full strength */
    bool zero_keys;    /* in every other run of eight tokens */
    bool large_inputs; /* whose exponentials overflow f32 */
} delta_case;

/* A case while it runs. The arrays have a row for each token of all steps, in the order that they run. */
typedef struct scene {
    trial *run;
    const delta_case *given;
    nb_delta_op layer;
    uint32_t steps;
    uint32_t rows;
    uint32_t rows_run;    /* by earlier steps */
    uint32_t state_count; /* the companions' are the last */
    uint32_t slot_count;
    uint32_t slots[MAX_STATES];   /* of each state, and then those that no state has */
    uint32_t lengths[MAX_STATES]; /* so far */
} scene;

/* ---- Making the arrays ---- */

static const float *make_inputs(const scene *state) {
    const delta_case *given = state->given;
    size_t channels = nb_delta_channels(&state->layer);
    size_t key_width = (size_t)given->key_heads * given->key_size;
    double bound = given->large_inputs ? 100 : 2;
    float *inputs = host_floats(state->run, state->rows * channels, -bound, bound);
    const float *first_keys = inputs + key_width;
    for (size_t row = 1; row < state->rows; row++) {
        float *keys = inputs + row * channels + key_width;
        for (size_t i = 0; given->repeats_keys && i < key_width; i++)
            keys[i] = first_keys[i] + keys[i] / 100;
        if (given->zero_keys && row / 8 % 2)
            memset(keys, 0, key_width * sizeof *keys);
    }
    return upload(state->run, inputs, state->rows * channels * sizeof *inputs);
}

/* Gives the states their slots in a random order. Another layer's values lie around each slot's part. */
static void add_states(scene *state) {
    state->slot_count = state->state_count + IDLE_SLOTS;
    assert_true(state->slot_count <= MAX_STATES);
    for (uint32_t slot = 0; slot < state->slot_count; slot++) {
        uint32_t place = random_below(state->run, slot + 1);
        state->slots[slot] = state->slots[place];
        state->slots[place] = slot;
    }
    uint64_t own_values = nb_delta_state_values(&state->layer);
    uint64_t stride = OTHER_LAYER_VALUES + own_values;
    uint64_t count = state->slot_count * stride + OTHER_LAYER_VALUES;
    float *values = host_floats(state->run, count, -1, 1);
    for (size_t i = 0; state->given->starts_as_nan && i < state->state_count; i++)
        for (uint64_t j = 0; j < own_values; j++)
            values[OTHER_LAYER_VALUES + state->slots[i] * stride + j] = NAN;
    float *states = upload(state->run, values, count * sizeof *values);
    state->layer.state = states ? states + OTHER_LAYER_VALUES : NULL;
    state->layer.state_stride = stride;
}

static double tolerance_for(const scene *state) {
    bool on_cuda = strcmp(state->run->device->backend->name, "cuda") == 0;
    return on_cuda && state->given->pieces != decoding ? TENSOR_CORE_TOLERANCE : F32_TOLERANCE;
}

static scene make_scene(trial *run, const delta_case *given) {
    describe(run, "DELTA with %s, %u heads of %u x %u on %u", given->name, given->value_heads,
             given->key_size, given->value_size, given->key_heads);
    scene state = {.run = run, .given = given};
    for (const piece *each = given->pieces; each->tokens; each++) {
        state.steps = each->step + 1;
        state.rows += each->tokens;
        state.state_count = NB_MAX(state.state_count, NB_MAX(each->state, each->saved_state));
    }
    state.rows += state.steps * given->companions;
    state.state_count += given->companions;

    nb_delta_op *layer = &state.layer;
    *layer = (nb_delta_op){.key_heads = given->key_heads,
                           .value_heads = given->value_heads,
                           .key_size = given->key_size,
                           .value_size = given->value_size};
    /* Enough to show the queries' length, and to keep the norm from enlarging a result that cancelled out. */
    layer->epsilon = (given->large_inputs ? 25 : 0.01F) / (float)given->key_size;
    uint64_t heads = (uint64_t)state.rows * given->value_heads;
    double rate = decay_ranges[given->decays].rate;
    layer->inputs = make_inputs(&state);
    layer->gates = random_floats(run, heads * given->value_size, -3, given->large_inputs ? 100 : 3);
    layer->decays =
        random_floats(run, heads, decay_ranges[given->decays].min, decay_ranges[given->decays].max);
    layer->strengths = random_floats(run, heads, given->repeats_keys ? 3 : -3, 5);
    layer->taps = random_floats(run, (uint64_t)NB_DELTA_TAPS * nb_delta_channels(layer), -1, 1);
    layer->decay_rates = random_floats(run, given->value_heads, -rate, -rate / 4);
    layer->decay_biases = random_floats(run, given->value_heads, -1, 1);
    layer->norm = random_floats(run, given->value_size, 0.5, 1.5);
    output wanted = {
        .name = "the output", .rows = heads, .width = given->value_size, .tolerance = tolerance_for(&state)};
    layer->output = new_output(run, wanted);
    add_states(&state);
    return state;
}

/* ---- Running steps ---- */

/* A step's arrays on the host. */
typedef struct step_plan {
    nb_step_shape shape;
    nb_step_token *tokens;
    nb_span *spans;
    uint32_t *first_spans;
} step_plan;

static void plan_piece(scene *state, step_plan *plan, piece planned) {
    nb_step_shape *shape = &plan->shape;
    uint32_t slot = state->slots[planned.state - 1];
    uint32_t *length = &state->lengths[planned.state - 1];
    if (planned.restarts)
        *length = 0;
    if (!shape->spans || plan->spans[shape->spans - 1].state != slot)
        shape->sequences++;
    for (uint32_t i = 0; i < planned.tokens; i++) {
        if (i % NB_SPAN_TOKENS == 0)
            plan->spans[shape->spans++] = (nb_span){.first_token = shape->tokens,
                                                    .tokens = NB_MIN(planned.tokens - i, NB_SPAN_TOKENS),
                                                    .first_position = *length,
                                                    .state = slot,
                                                    .saved_state = slot};
        plan->tokens[shape->tokens++].position = (*length)++;
    }
    plan->first_spans[shape->sequences] = shape->spans;
    if (planned.saved_state) {
        plan->spans[shape->spans - 1].saved_state = state->slots[planned.saved_state - 1];
        state->lengths[planned.saved_state - 1] = *length;
    }
}

static nb_step make_step(scene *state, uint32_t step) {
    trial *run = state->run;
    step_plan plan = {.tokens = host_array(run, state->rows, sizeof *plan.tokens),
                      .spans = host_array(run, state->rows, sizeof *plan.spans),
                      .first_spans = host_array(run, MAX_STATES + 1, sizeof *plan.first_spans)};
    for (const piece *each = state->given->pieces; each->tokens; each++)
        if (each->step == step)
            plan_piece(state, &plan, *each);
    for (uint32_t i = 0; i < state->given->companions; i++)
        plan_piece(state, &plan, (piece){.state = state->state_count - i, .tokens = 1});
    nb_step_shape shape = plan.shape;
    shape.longest_span = shape.tokens == shape.sequences ? 1 : NB_SPAN_TOKENS;
    return (nb_step){.shape = shape,
                     .tokens = upload(run, plan.tokens, shape.tokens * sizeof *plan.tokens),
                     .spans = upload(run, plan.spans, shape.spans * sizeof *plan.spans),
                     .host_spans = plan.spans,
                     .first_spans = upload(run, plan.first_spans, (shape.sequences + 1) * sizeof(uint32_t))};
}

static nb_delta_op from_row(nb_delta_op layer, uint64_t row) {
    uint64_t heads = row * layer.value_heads;
    layer.inputs += row * nb_delta_channels(&layer);
    layer.gates += heads * layer.value_size;
    layer.decays += heads;
    layer.strengths += heads;
    layer.output += heads * layer.value_size;
    return layer;
}

/* Copies what no step may have changed into outputs: the other layer's values, and the idle slots. */
static void show_neighbours(const scene *state) {
    const nb_delta_op *layer = &state->layer;
    output between = {.name = "the other layer", .rows = state->slot_count + 1, .width = OTHER_LAYER_VALUES};
    output idle = {.name = "the idle slots", .rows = IDLE_SLOTS, .width = nb_delta_state_values(layer)};
    nb_op ops[] = {{.kind = NB_OP_PICK_ROWS,
                    .pick = {.input = layer->state ? layer->state - OTHER_LAYER_VALUES : NULL,
                             .output = new_output(state->run, between),
                             .width = OTHER_LAYER_VALUES,
                             .input_stride = (uint32_t)layer->state_stride,
                             .picked = NB_ALL_ROWS}},
                   {.kind = NB_OP_PICK_ROWS,
                    .outputs_only = true,
                    .pick = {.input = layer->state,
                             .output = new_output(state->run, idle),
                             .width = (uint32_t)idle.width,
                             .input_stride = (uint32_t)layer->state_stride,
                             .picked = NB_OUTPUT_ROWS}}};
    const uint32_t *idle_slots = state->slots + state->state_count;
    nb_step step = {.shape = {.tokens = (uint32_t)between.rows, .outputs = IDLE_SLOTS},
                    .output_rows = upload(state->run, idle_slots, IDLE_SLOTS * sizeof *idle_slots)};
    run_ops(state->run, ops, NB_COUNT(ops), &step);
}

static void run_scene(trial *run, const delta_case *given) {
    scene state = make_scene(run, given);
    for (uint32_t index = 0; index < state.steps; index++) {
        nb_step step = make_step(&state, index);
        nb_op op = {.kind = NB_OP_DELTA, .delta = from_row(state.layer, state.rows_run)};
        run_ops(run, &op, 1, &step);
        state.rows_run += step.shape.tokens;
    }
    show_neighbours(&state);
}

/* ---- The cases. After the name come the key heads, the value heads, and the sizes of each. ---- */

static const delta_case step_cases[] = {
    {"ragged steps", 2, 4, 32, 32, ragged, .starts_as_nan = false},
    {"ragged steps from NaN", 2, 2, 16, 24, ragged, .starts_as_nan = true},
    {"decoding", 2, 4, 32, 32, decoding, .companions = 0},
    {"decoding from NaN", 1, 3, 20, 40, decoding, .starts_as_nan = true},
    {"many sequences decoding", 1, 2, 16, 16, decoding, .companions = 37},
    {"many sequences beside a prompt", 1, 2, 16, 16, prefill_then_decoding, .companions = 37},
    {"short spans", 2, 4, 32, 32, short_spans, .companions = 1},
    {"snapshots", 2, 4, 32, 32, snapshots, .decays = SLOW_DECAYS},
    {"snapshots over NaN", 1, 2, 20, 40, snapshots, .starts_as_nan = true},
    {"slow decays", 1, 2, 32, 32, ragged, .decays = SLOW_DECAYS},
    {"fast decays", 1, 4, 32, 32, ragged, .decays = FAST_DECAYS},
    {"fast decays in decoding", 1, 4, 32, 32, decoding, .decays = FAST_DECAYS},
    {"mixed decays", 1, 4, 32, 32, snapshots, .decays = MIXED_DECAYS},
    {"mixed decays in decoding", 1, 4, 32, 32, decoding, .decays = MIXED_DECAYS},
    {"repeated keys", 2, 2, 64, 32, ragged, .repeats_keys = true, .decays = SLOW_DECAYS},
    {"keys of zeros", 1, 2, 32, 32, ragged, .zero_keys = true},
    {"large inputs", 1, 2, 32, 32, ragged, .large_inputs = true},
};

static void step_case(trial *run, size_t index) {
    run_scene(run, &step_cases[index]);
}

void delta_steps(void **state) {
    compare_with_reference(state, step_case, NB_COUNT(step_cases));
}

static const delta_case size_cases[] = {
    {"tiny heads", 3, 6, 8, 8, snapshots, .starts_as_nan = true},
    {"odd heads", 2, 2, 5, 3, ragged, .starts_as_nan = true},
    {"padded heads", 3, 3, 20, 20, ragged, .companions = 2},
    {"long keys", 1, 2, 64, 32, short_spans, .starts_as_nan = true},
    {"long values", 1, 1, 72, 136, prefill_then_decoding, .starts_as_nan = true},
    {"Qwen's heads", 2, 4, 128, 128, prefill_then_decoding, .companions = 1},
    {"Qwen's heads", 2, 6, 128, 128, decoding, .starts_as_nan = true},
    {"Qwen's heads", 1, 3, 128, 128, snapshots, .decays = SLOW_DECAYS},
    {"the widest heads", 1, 2, 256, 256, prefill_then_decoding, .starts_as_nan = true},
};

static void size_case(trial *run, size_t index) {
    run_scene(run, &size_cases[index]);
}

void delta_sizes(void **state) {
    compare_with_reference(state, size_case, NB_COUNT(size_cases));
}

static const delta_case long_cases[] = {
    {"a long sequence", 1, 2, 128, 128, long_sequence, .decays = SLOW_DECAYS},
    {"a long sequence", 2, 4, 32, 64, long_sequence, .decays = USUAL_DECAYS},
    {"a long sequence of one key", 1, 1, 128, 128, long_sequence, .repeats_keys = true,
     .decays = SLOW_DECAYS},
    {"a whole layer", 16, 48, 128, 128, prefill_then_decoding, .companions = 1},
};

static void long_case(trial *run, size_t index) {
    run_scene(run, &long_cases[index]);
}

void long_delta_sequences(void **state) {
    compare_with_reference(state, long_case, NB_COUNT(long_cases));
}

/* Both have the same tokens in the same order. */
static const piece whole[] = {RUN(0, 1, 90), RUN(0, 2, 1), RUN(0, 3, 40), {0}};
static const piece cut[] = {RUN(0, 1, 1),  RUN(1, 1, 1),  RUN(2, 1, 3),  RUN(2, 1, 37), RUN(3, 1, 1),
                            RUN(4, 1, 2),  RUN(5, 1, 44), RUN(6, 1, 1),  RUN(6, 2, 1),  RUN(6, 3, 1),
                            RUN(7, 3, 18), RUN(7, 3, 1),  RUN(7, 3, 19), RUN(8, 3, 1),  {0}};
static const delta_case cut_cases[] = {
    {"steps cut in two ways", 2, 4, 128, 128, .decays = USUAL_DECAYS},
    {"steps cut in two ways", 1, 3, 20, 40, .decays = FAST_DECAYS},
    {"steps cut in two ways", 2, 2, 64, 32, .decays = MIXED_DECAYS},
};

static void in_one_step(trial *run, size_t index) {
    delta_case given = cut_cases[index];
    given.pieces = whole;
    run_scene(run, &given);
}

static void in_many_steps(trial *run, size_t index) {
    delta_case given = cut_cases[index];
    given.pieces = cut;
    run_scene(run, &given);
}

void delta_has_the_same_bits_in_any_steps(void **state) {
    compare_with_one_thread(state, in_many_steps, in_one_step, NB_COUNT(cut_cases));
}
