/* Cases for LINEAR, LOGITS and EXPERTS, with the parts that are fused into them. test_kernels.c has the bare
 * products on awkward shapes. */
#include "cases.h"
#include "trial.h"

enum { USUAL_ROWS = 45, USUAL_COLUMNS = 290, SELECTED = 37, IDLE_TOKENS = 2 };
/* Of the products. The limit and the soft cap then change some of them, and not all. */
#define USUAL_DEVIATION 1.5
#define LIMIT 2

/* A product's options. A field that is 0 means the usual. */
typedef struct product_case {
    const char *name;
    uint32_t rows;              /* of the first matrix */
    uint32_t columns;           /* of all matrices */
    uint32_t extra_projections; /* after the first */
    uint32_t last_rows;         /* if set, of the third and the fourth */
    bool floats_last;           /* those two are F32 and BF16 */
    bool mixes_types;           /* each matrix has another */
    bool norm;                  /* of the input */
    bool bias;                  /* for each matrix */
    bool accumulate;            /* into the output */
    bool exact_inputs;          /* asks for NB_16_BIT, as a router does */
    float alpha;
    float softcap;
    nb_activation activation; /* with no second matrix, `up` is given as an array */
    double deviation;         /* of the products */
    bool selects;             /* the step has selected ids */
    bool logprobs;            /* the step asks for them, so that LOGITS takes all rows after all */
    uint32_t experts;         /* for EXPERTS, as are the rest */
    uint32_t slots;
    bool weighted; /* the slots' results are summed */
    bool input_per_slot;
} product_case;

/* What a product is run on. */
typedef struct operands {
    nb_op_kind kind;
    uint32_t inputs; /* rows of the step */
    nb_type type;    /* of the first matrix */
} operands;

/* As docs/kernels.md promises. For F16 and BF16 weights, a GPU may round NB_8_BIT inputs to f16. */
static double tolerance_for(nb_layout layout, nb_precision precision) {
    if (!nb_holds_floats(layout))
        return precision == NB_16_BIT ? 1e-3 : 1e-2;
    return layout == NB_LAYOUT_F32 || precision == NB_16_BIT ? F32_TOLERANCE : 1e-3;
}

/* The errors of a gated activation's two factors add up. */
static double output_tolerance(const nb_product_op *op, size_t projection) {
    double own = tolerance_for(op->projections[projection].matrix.layout, op->input.precision);
    if (!op->glu.activation)
        return own;
    nb_layout up_layout = op->projections[op->projection_count - 1].matrix.layout;
    return own + tolerance_for(up_layout, op->input.precision);
}

static nb_operand make_input(trial *run, const product_case *given, nb_type type, uint64_t rows) {
    double deviation = given->deviation / (given->alpha * weight_deviation(type) * sqrt(given->columns));
    nb_operand input = {.type = NB_F32, .precision = given->exact_inputs ? NB_16_BIT : NB_8_BIT};
    double bound = given->norm ? 3 : deviation * sqrt(3);
    input.data = random_floats(run, rows * given->columns, -bound, bound);
    if (given->norm) {
        input.norm = random_floats(run, given->columns, 0.7 * deviation, 1.3 * deviation);
        input.epsilon = 0.5F; /* enough to show */
    }
    return input;
}

static nb_type type_of_projection(const product_case *given, nb_type first, size_t projection) {
    if (given->floats_last && projection >= 2)
        return projection == 2 ? NB_F32 : NB_BF16;
    if (!given->mixes_types || projection == 0)
        return first;
    if (projection == 3)
        return first == NB_Q5_K ? NB_Q4_0 : NB_Q5_K;
    if (projection == 2)
        return first == NB_F16 ? NB_Q8_0 : NB_F16;
    return first == NB_Q6_K ? NB_Q4_K : NB_Q6_K;
}

/* All but its outputs. */
static nb_product_op make_product(trial *run, const product_case *given, operands on) {
    uint64_t input_rows = (uint64_t)on.inputs * (given->input_per_slot ? given->slots : 1);
    nb_product_op op = {.input = make_input(run, given, on.type, input_rows),
                        .projection_count = 1 + given->extra_projections,
                        .output_type = NB_F32,
                        .alpha = given->alpha,
                        .softcap = given->softcap,
                        .accumulate = given->accumulate,
                        .glu = {.activation = given->activation, .limit = LIMIT}};
    for (uint32_t i = 0; i < op.projection_count; i++) {
        nb_packed shape = {.rows = given->activation ? given->rows : given->rows + 10 * i,
                           .columns = given->columns,
                           .experts = given->experts};
        if (given->last_rows && i >= 2)
            shape.rows = given->last_rows;
        op.projections[i].matrix = random_matrix(run, type_of_projection(given, on.type, i), shape);
        if (given->bias)
            op.projections[i].bias = random_floats(run, (uint64_t)shape.experts * shape.rows, -1, 1);
    }
    if (given->activation && op.projection_count == 1) {
        op.glu.up_stride = 3 * given->rows;
        op.glu.ups = random_floats(run, (uint64_t)on.inputs * op.glu.up_stride, -2, 2);
    }
    return op;
}

/* With `selected` above 0, that is their width. */
static void add_outputs(trial *run, nb_product_op *op, uint64_t rows, uint32_t selected) {
    static const char *const names[] = {"the first output", "the second output", "the third output",
                                        "the fourth output"};
    for (size_t i = 0; i < NB_COUNT(names) && i < op->projection_count; i++) {
        bool is_scratch = op->glu.activation && i == 1;
        output wanted = {.name = names[i],
                         .rows = rows,
                         .width = selected ? selected : op->projections[i].matrix.rows,
                         .ignored_rows = is_scratch ? rows : 0,
                         .tolerance = output_tolerance(op, i)};
        op->projections[i].output = new_output(run, wanted);
    }
}

/* With repeats, and with both ends of the matrix. */
static const uint32_t *make_selection(trial *run, uint32_t matrix_rows) {
    uint32_t ids[SELECTED] = {matrix_rows - 1, 0, 0};
    for (size_t i = 3; i < SELECTED; i++)
        ids[i] = random_below(run, matrix_rows);
    return upload(run, ids, sizeof ids);
}

static nb_experts_op make_experts(trial *run, const product_case *given, operands on) {
    nb_experts_op op = {.product = make_product(run, given, on),
                        .slots = given->slots,
                        .input_per_slot = given->input_per_slot};
    uint64_t routes = (uint64_t)on.inputs * given->slots;
    uint32_t *experts = host_array(run, routes, sizeof *experts);
    for (uint64_t route = 0; route < routes; route++) {
        /* A row's experts differ, as a router's do. */
        bool starts_row = route % given->slots == 0;
        experts[route] =
            starts_row ? random_below(run, given->experts) : (experts[route - 1] + 1) % given->experts;
    }
    op.experts = upload(run, experts, routes * sizeof *experts);
    if (given->weighted)
        op.weights = random_floats(run, routes, 0.2, 1);
    add_outputs(run, &op.product, given->weighted ? on.inputs : routes, 0);
    return op;
}

static product_case with_defaults(product_case given) {
    given.rows = given.rows ? given.rows : USUAL_ROWS;
    given.columns = given.columns ? given.columns : USUAL_COLUMNS;
    given.alpha = given.alpha ? given.alpha : 1;
    given.deviation = given.deviation ? given.deviation : USUAL_DEVIATION;
    given.experts = NB_MAX(given.experts, 1);
    given.slots = NB_MAX(given.slots, 1);
    return given;
}

/* The step has more tokens than outputs, and the operation runs on the outputs. */
static void run_product(trial *run, product_case options, operands on) {
    product_case given = with_defaults(options);
    describe(run, "%s, %s, %u inputs", given.name, nb_facts(on.type).name, on.inputs);
    nb_step step = {.shape = {.tokens = on.inputs + IDLE_TOKENS, .outputs = on.inputs}};
    if (given.selects) {
        step.shape.selected = SELECTED;
        step.shape.logprobs = given.logprobs;
        step.selected = make_selection(run, given.rows);
    }
    nb_op op = {.kind = on.kind, .outputs_only = true};
    if (on.kind == NB_OP_EXPERTS) {
        op.experts = make_experts(run, &given, on);
    } else {
        bool takes_selected = on.kind == NB_OP_LOGITS && given.selects && !given.logprobs;
        op.product = make_product(run, &given, on);
        add_outputs(run, &op.product, on.inputs, takes_selected ? SELECTED : 0);
    }
    run_ops(run, &op, 1, &step);
}

/* ---- Each case is run in several ways, for which back ends have different kernels ---- */

static const uint32_t input_counts[] = {1, 5, 27};
enum { QUANTIZED, HALF_FLOAT, FULL_FLOAT, TYPE_CLASSES };
enum { WAYS = NB_COUNT(input_counts) * TYPE_CLASSES };

/* The types of a class take turns. */
static nb_type type_of_class(size_t type_class, size_t turn) {
    if (type_class == FULL_FLOAT)
        return NB_F32;
    if (type_class == HALF_FLOAT)
        return turn % 2 ? NB_F16 : NB_BF16;
    while (nb_is_float(weight_type(turn)))
        turn++;
    return weight_type(turn);
}

static void run_one_way(trial *run, nb_op_kind kind, const product_case *cases, size_t index) {
    size_t turn = index / TYPE_CLASSES;
    operands on = {.kind = kind,
                   .inputs = input_counts[turn % NB_COUNT(input_counts)],
                   .type = type_of_class(index % TYPE_CLASSES, turn)};
    run_product(run, cases[index / WAYS], on);
}

static const product_case linear_cases[] = {
    {"LINEAR with alpha, in a step that selects", .alpha = 0.3F, .selects = true},
    {"LINEAR to Q, K and V", .extra_projections = 2, .norm = true, .bias = true},
    {"LINEAR to three types", .extra_projections = 2, .mixes_types = true, .norm = true},
    {"LINEAR to four", .extra_projections = 3, .last_rows = 16, .norm = true},
    {"LINEAR to four types", .extra_projections = 3, .mixes_types = true, .norm = true, .bias = true},
    {"LINEAR to a delta net", .extra_projections = 3, .last_rows = 48, .floats_last = true, .norm = true},
    {"LINEAR to the residual", .accumulate = true, .columns = 256},
    {"LINEAR with a bias, to the residual", .accumulate = true, .bias = true, .alpha = 1.5F},
    {"LINEAR as a router", .rows = 32, .norm = true, .bias = true, .exact_inputs = true},
    {"LINEAR with SiLU", .extra_projections = 1, .activation = NB_SILU, .norm = true},
    {"LINEAR with SiLU of two types", .extra_projections = 1, .activation = NB_SILU, .mixes_types = true},
    {"LINEAR with GELU", .extra_projections = 1, .activation = NB_GELU, .bias = true, .alpha = 0.3F},
    {"LINEAR with GELU of large gates", .extra_projections = 1, .activation = NB_GELU, .deviation = 100},
    {"LINEAR with clamps", .extra_projections = 1, .activation = NB_CLAMPED, .norm = true, .bias = true},
    {"LINEAR with given ups", .activation = NB_GELU},
};

static void linear_case(trial *run, size_t index) {
    run_one_way(run, NB_OP_LINEAR, linear_cases, index);
}

void linear_products(void **state) {
    compare_with_reference(state, linear_case, NB_COUNT(linear_cases) * WAYS);
}

static const product_case logits_cases[] = {
    {"LOGITS", .rows = 83, .norm = true},
    {"LOGITS with a soft cap", .norm = true, .softcap = LIMIT},
    {"LOGITS of selected ids", .rows = 83, .norm = true, .selects = true, .softcap = LIMIT},
    {"LOGITS for logprobs", .norm = true, .selects = true, .logprobs = true},
};

static void logits_case(trial *run, size_t index) {
    run_one_way(run, NB_OP_LOGITS, logits_cases, index);
}

void logits(void **state) {
    compare_with_reference(state, logits_case, NB_COUNT(logits_cases) * WAYS);
}

static const product_case experts_cases[] = {
    {"EXPERTS with SiLU", .columns = 96, .experts = 16, .slots = 3, .extra_projections = 1,
     .activation = NB_SILU, .norm = true},
    {"EXPERTS with clamps", .columns = 96, .experts = 5, .slots = 2, .extra_projections = 1,
     .activation = NB_CLAMPED, .norm = true, .bias = true},
    {"EXPERTS to the residual", .experts = 5, .slots = 2, .input_per_slot = true, .weighted = true,
     .accumulate = true, .bias = true},
    {"EXPERTS summed", .columns = 96, .experts = 16, .slots = 3, .input_per_slot = true, .weighted = true},
    {"EXPERTS of one, shared", .input_per_slot = true, .weighted = true, .accumulate = true},
};

static void experts_case(trial *run, size_t index) {
    run_one_way(run, NB_OP_EXPERTS, experts_cases, index);
}

void expert_products(void **state) {
    compare_with_reference(state, experts_case, NB_COUNT(experts_cases) * WAYS);
}

/* ---- Sizes at which a GPU divides the work in other ways ---- */

static const struct {
    product_case options;
    operands on;
} large_cases[] = {
    {{"LINEAR in the widest blocks", .rows = 2200, .columns = 70, .extra_projections = 1,
      .activation = NB_SILU, .norm = true, .bias = true},
     {NB_OP_LINEAR, .inputs = 390, .type = NB_Q4_K}},
    {{"LINEAR with its columns split", .columns = 2900, .extra_projections = 1, .activation = NB_GELU,
      .norm = true},
     {NB_OP_LINEAR, .inputs = 40, .type = NB_Q6_K}},
    {{"LINEAR with its columns split, to the residual", .columns = 2900, .accumulate = true, .bias = true},
     {NB_OP_LINEAR, .inputs = 70, .type = NB_BF16}},
    {{"LINEAR with many tiles to a block", .rows = 2200, .columns = 600, .extra_projections = 2,
      .mixes_types = true, .norm = true, .bias = true},
     {NB_OP_LINEAR, .inputs = 1, .type = NB_Q4_K}},
    {{"LINEAR to a delta net", .rows = 2200, .columns = 512, .extra_projections = 3, .last_rows = 32,
      .mixes_types = true, .floats_last = true, .norm = true},
     {NB_OP_LINEAR, .inputs = 1, .type = NB_Q4_K}},
    {{"LINEAR to a delta net", .rows = 700, .columns = 256, .extra_projections = 3, .last_rows = 48,
      .mixes_types = true, .norm = true},
     {NB_OP_LINEAR, .inputs = 150, .type = NB_Q4_K}},
    {{"LINEAR of F32 in large tiles", .rows = 210, .columns = 301, .extra_projections = 1, .norm = true,
      .bias = true},
     {NB_OP_LINEAR, .inputs = 333, .type = NB_F32}},
    {{"EXPERTS with many routes to each", .columns = 96, .experts = 4, .slots = 2, .extra_projections = 1,
      .activation = NB_CLAMPED, .norm = true, .bias = true},
     {NB_OP_EXPERTS, .inputs = 300, .type = NB_MXFP4}},
};

static void large_case(trial *run, size_t index) {
    run_product(run, large_cases[index].options, large_cases[index].on);
}

void large_products(void **state) {
    compare_with_reference(state, large_case, NB_COUNT(large_cases));
}
