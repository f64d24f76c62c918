/* Cases for EMBED, ANGLES, NORM, ROUTE and PICK_ROWS. */
#include "cases.h"
#include "trial.h"

/* With few rows, WebGPU spreads each over many workgroups. */
static const uint32_t row_counts[] = {1, 19};

static float *float_output(trial *run, const char *name, uint64_t rows, uint64_t width) {
    return new_output(run, (output){.name = name, .rows = rows, .width = width, .tolerance = F32_TOLERANCE});
}

static void *exact_output(trial *run, const char *name, uint64_t rows, uint64_t width) {
    return new_output(run, (output){.name = name, .rows = rows, .width = width});
}

/* ---- EMBED ---- */

static void embed_case(trial *run, size_t index) {
    enum { VOCABULARY = 53, WIDTH = 290, TOKENS = 9 };
    nb_packed shape = {.rows = VOCABULARY, .columns = WIDTH, .experts = 1};
    describe(run, "EMBED, %s", nb_facts(weight_type(index)).name);
    nb_step_token tokens[TOKENS] = {{.id = 0}, {.id = VOCABULARY - 1}};
    for (size_t i = 2; i < TOKENS; i++)
        tokens[i].id = random_below(run, VOCABULARY);
    nb_step step = {.shape.tokens = TOKENS, .tokens = upload(run, tokens, sizeof tokens)};
    nb_op op = {.kind = NB_OP_EMBED, .embed.scale = 1.7F};
    op.embed.table = random_matrix(run, weight_type(index), shape);
    op.embed.output = float_output(run, "the output", TOKENS, WIDTH);
    run_ops(run, &op, 1, &step);
}

void embeddings(void **state) {
    compare_with_reference(state, embed_case, weight_type_count());
}

/* ---- ANGLES ---- */

static const nb_angles_op angle_cases[] = {
    {.pairs = 3, .magnitude = 1},
    {.pairs = 64, .magnitude = 1.3F},
    {.pairs = NB_MAX_HEAD_SIZE / 2, .magnitude = 0.8F},
};

static void angles_case(trial *run, size_t index) {
    static const nb_step_token tokens[] = {
        {.position = 0}, {.position = 1}, {.position = 4097}, {.position = 33}, {.position = 131071}};
    nb_op op = {.kind = NB_OP_ANGLES, .angles = angle_cases[index]};
    uint64_t pairs = op.angles.pairs;
    describe(run, "ANGLES, %u pairs", op.angles.pairs);
    nb_step step = {.shape.tokens = NB_COUNT(tokens), .tokens = upload(run, tokens, sizeof tokens)};
    float frequencies[NB_MAX_HEAD_SIZE / 2];
    for (size_t i = 0; i < pairs; i++) /* the last quarter of the pairs do not turn */
        frequencies[i] = i < pairs - pairs / 4 ? (float)(1 + random_below(run, 9999)) / 9999 : 0;
    op.angles.frequencies = upload(run, frequencies, pairs * sizeof *frequencies);
    op.angles.output = float_output(run, "the output", NB_COUNT(tokens), 2 * pairs);
    run_ops(run, &op, 1, &step);
}

void angles(void **state) {
    compare_with_reference(state, angles_case, NB_COUNT(angle_cases));
}

/* ---- NORM ---- */

static const nb_norm_op norm_cases[] = {
    {.width = 78, .parts = 1, .epsilon = 1e-6F, .kept = 1, .scale = 1},
    {.width = 22, .parts = 6, .epsilon = 0.3F, .kept = 4.7F, .scale = 0.7F},
    {.width = 256, .parts = 3, .epsilon = 1e-6F, .kept = 0, .scale = 1},
    {.width = 2819, .parts = 1, .epsilon = 0.3F, .kept = 1, .scale = 1.3F},
    {.width = 5376, .parts = 1, .epsilon = 1e-6F, .kept = 1, .scale = 1},
};

static void norm_case(trial *run, size_t index) {
    nb_op op = {.kind = NB_OP_NORM, .norm = norm_cases[index / NB_COUNT(row_counts)]};
    uint32_t rows = row_counts[index % NB_COUNT(row_counts)];
    uint64_t width = op.norm.width;
    describe(run, "NORM, %u rows of %u x %u", rows, op.norm.parts, op.norm.width);
    op.norm.input = random_floats(run, width * op.norm.parts * rows, -3, 3);
    op.norm.weight = random_floats(run, width, 0.5, 1.5);
    op.norm.output = float_output(run, "the output", (uint64_t)rows * op.norm.parts, width);
    run_ops(run, &op, 1, &(nb_step){.shape.tokens = rows});
}

void norms(void **state) {
    compare_with_reference(state, norm_case, NB_COUNT(norm_cases) * NB_COUNT(row_counts));
}

/* ---- ROUTE ---- */

/* A router's size, and the logits that it is given. */
typedef struct router {
    uint32_t count; /* of experts */
    uint32_t slots; /* experts that a row chooses */
    float centre;   /* of the logits */
    bool has_ties;  /* the logits are whole numbers */
    bool has_scales;
} router;

static const router routers[] = {
    {.count = 1, .slots = 1},
    {.count = 5, .slots = 2},
    {.count = 5, .slots = 5, .centre = -8, .has_ties = true},
    {.count = 32, .slots = 4, .centre = 200}, /* whose exponential overflows f32 */
    {.count = 130, .slots = 8, .has_ties = true},
    {.count = 7, .slots = 3, .has_scales = true},
    {.count = 256, .slots = 8, .has_scales = true},
    {.count = NB_MAX_ROUTED_EXPERTS, .slots = NB_MAX_SLOTS},
};
static const nb_gating gatings[] = {NB_SOFTMAX_OF_CHOSEN, NB_SOFTMAX_OF_ALL, NB_SIGMOID};

static void route_case(trial *run, size_t index) {
    enum { ROWS = 7 };
    router given = routers[index / NB_COUNT(gatings)];
    nb_gating gating = gatings[index % NB_COUNT(gatings)];
    describe(run, "ROUTE, %u of %u experts, gating %d", given.slots, given.count, (int)gating);
    uint64_t count = (uint64_t)ROWS * given.count;
    float *values = host_floats(run, count, given.centre - 3, given.centre + 3);
    for (size_t i = 0; given.has_ties && i < count; i++)
        values[i] = floorf(values[i]);
    nb_op op = {.kind = NB_OP_ROUTE, .route = {.count = given.count, .slots = given.slots, .gating = gating}};
    op.route.logits = upload(run, values, count * sizeof *values);
    if (given.has_scales)
        op.route.scales = random_floats(run, given.count, 0.5, 2);
    op.route.experts = exact_output(run, "the experts", ROWS, given.slots);
    op.route.weights = float_output(run, "the weights", ROWS, given.slots);
    run_ops(run, &op, 1, &(nb_step){.shape.tokens = ROWS});
}

void routes(void **state) {
    compare_with_reference(state, route_case, NB_COUNT(routers) * NB_COUNT(gatings));
}

/* ---- PICK_ROWS ---- */

static const nb_pick_op pick_cases[] = {
    {.picked = NB_OUTPUT_ROWS, .width = 78, .input_stride = 78},
    {.picked = NB_OUTPUT_ROWS, .width = 1031, .input_stride = 1100},
    {.picked = NB_ALL_ROWS, .width = 1031, .input_stride = 1031},
    {.picked = NB_ALL_ROWS, .width = 1, .input_stride = 3},
};

/* The output has room for all tokens, so the rows that are not the operation's must stay as they were. */
static void pick_case(trial *run, size_t index) {
    enum { TOKENS = 19, MAX_WIDTH = 1031 };
    static const uint32_t output_rows[] = {0, 7, 8, TOKENS - 1};
    nb_op op = {.kind = NB_OP_PICK_ROWS, .pick = pick_cases[index / 2 % NB_COUNT(pick_cases)]};
    op.outputs_only = op.pick.picked == NB_OUTPUT_ROWS || index % 2;
    nb_step step = {.shape = {.tokens = TOKENS, .outputs = NB_COUNT(output_rows)},
                    .output_rows = upload(run, output_rows, sizeof output_rows)};
    if (op.pick.picked == NB_OUTPUT_ROWS && index % 2)
        step.shape.outputs = 0;
    describe(run, "PICK_ROWS, %u rows of %u", nb_op_rows(&op, &step.shape), op.pick.width);
    op.pick.input = random_floats(run, (uint64_t)TOKENS * op.pick.input_stride, -1, 1);
    if (index >= 2 * NB_COUNT(pick_cases)) {
        uint32_t columns[MAX_WIDTH];
        for (size_t i = 0; i < op.pick.width; i++)
            columns[i] = random_below(run, op.pick.input_stride);
        op.pick.columns = upload(run, columns, op.pick.width * sizeof *columns);
    }
    op.pick.output = exact_output(run, "the output", TOKENS, op.pick.width);
    run_ops(run, &op, 1, &step);
}

void picked_rows(void **state) {
    compare_with_reference(state, pick_case, 4 * NB_COUNT(pick_cases));
}
