/* Cases for ROPE_STORE and ATTENTION, over several steps. A back end has its own order inside a KV page, and
 * may rotate the queries without storing them, so only the outputs and the overflow flag are compared. */
#include "../devices.h"
#include "cases.h"
#include "trial.h"

enum { MAX_STEPS = 6, SEQUENCES = 3, MAX_COMPANIONS = 40, HISTORY_STEP_TOKENS = 125 };
enum { MAX_SEQUENCES = SEQUENCES + MAX_COMPANIONS };
/* CUDA rounds queries and softmax weights to f16, and any back end may round a cached value the other way. */
#define TOLERANCE 3e-3

/* How many tokens each sequence has in each step. The first step with none ends it. */
typedef struct schedule {
    uint32_t tokens[MAX_STEPS][SEQUENCES];
} schedule;

/* Steps that end inside, at and past the ends of spans and pages, with decoding steps between them. */
static const schedule ragged = {{{37, 1, 16}, {1, 1, 1}, {30, 0, 15}, {1, 0, 1}}};
static const schedule decoding = {{{1}, {1, 1}, {1, 1}, {1, 1, 1}, {1, 0, 1}, {1, 1, 1}}};
static const schedule prefill_then_decoding = {{{17}, {1}, {1}}};

/* A layer's options, and the steps that it runs. */
typedef struct attention_case {
    const char *name;
    uint32_t heads;
    uint32_t kv_heads;
    uint32_t head_size;
    uint32_t window;
    bool split_halves;
    bool head_norms; /* of the queries and the keys */
    bool normalizes_values;
    bool keys_as_values;
    bool sinks;
    bool gates;
    float softcap;
    float query_growth;
    bool shared_cache;     /* a second layer reads this one's */
    bool equal_keys;       /* and equal values, so that nothing is lost to f16 */
    bool overflows;        /* one value does not fit f16 */
    uint32_t history;      /* tokens of the first sequence that come before the steps, and are not compared */
    const schedule *steps; /* NULL for `ragged` */
    uint32_t companions;   /* more sequences, with one token in each of the steps */
    uint32_t single_steps; /* the history's last tokens run one at a time */
    bool short_spans;      /* a span may end anywhere, as it does where a snapshot is taken */
    float value_size;      /* multiplies the values, if it is not 0 */
    float key_mean;        /* is added to the keys */
    nb_cache_type cache_type;
} attention_case;

/* A case while it runs. The arrays have a row for each token of all steps, in the order that they run. */
typedef struct scene {
    trial *run;
    const attention_case *given;
    nb_angles_op angles;
    nb_attention_op layers[2];       /* the second is for `shared_cache` */
    uint32_t rows_run;               /* by earlier steps */
    uint32_t lengths[MAX_SEQUENCES]; /* so far */
    uint32_t *pages[MAX_SEQUENCES];  /* each sequence's whole table */
    uint32_t page_count;             /* in the cache, whose last page belongs to no sequence */
} scene;

/* ---- Making the arrays ---- */

static const schedule *schedule_of(const attention_case *given) {
    return given->steps ? given->steps : &ragged;
}

static uint32_t step_count(const attention_case *given) {
    static const uint32_t empty[SEQUENCES] = {0};
    uint32_t steps = 0;
    while (steps < MAX_STEPS && memcmp(schedule_of(given)->tokens[steps], empty, sizeof empty) != 0)
        steps++;
    return steps;
}

static uint32_t tokens_in_step(const attention_case *given, uint32_t step, uint32_t sequence) {
    if (sequence < SEQUENCES)
        return schedule_of(given)->tokens[step][sequence];
    return sequence < SEQUENCES + given->companions;
}

static uint32_t final_length(const attention_case *given, uint32_t sequence) {
    uint32_t length = sequence == 0 ? given->history : 0;
    for (uint32_t step = 0; step < step_count(given); step++)
        length += tokens_in_step(given, step, sequence);
    return length;
}

static uint32_t pages_for(uint32_t tokens) {
    return (uint32_t)nb_ceil_div(tokens, NB_PAGE_TOKENS);
}

/* Gives the sequences their pages, in a random order. */
static void deal_pages(scene *state) {
    uint32_t count = 0;
    for (uint32_t sequence = 0; sequence < MAX_SEQUENCES; sequence++)
        count += pages_for(final_length(state->given, sequence));
    state->page_count = count + 1;
    uint32_t *shuffled = host_array(state->run, count, sizeof *shuffled);
    for (uint32_t page = 0; page < count; page++) {
        uint32_t place = random_below(state->run, page + 1);
        shuffled[page] = shuffled[place];
        shuffled[place] = page;
    }
    for (uint32_t sequence = 0; sequence < MAX_SEQUENCES; sequence++) {
        state->pages[sequence] = shuffled;
        shuffled += pages_for(final_length(state->given, sequence));
    }
}

static void add_queries_and_output(scene *state, nb_attention_op *layer, const char *name, uint64_t rows,
                                   uint64_t ignored_rows) {
    const attention_case *given = state->given;
    layer->queries = random_floats(state->run, rows * given->heads * given->head_size, -2, 2);
    if (given->gates)
        layer->gates = random_floats(state->run, rows * given->heads * given->head_size, -4, 4);
    layer->output =
        new_output(state->run, (output){.name = name,
                                        .rows = rows * given->heads,
                                        .width = given->head_size,
                                        .ignored_rows = ignored_rows * given->heads,
                                        .tolerance = given->equal_keys ? F32_TOLERANCE : TOLERANCE});
}

static void add_keys_and_values(scene *state, nb_attention_op *layer, uint64_t rows) {
    const attention_case *given = state->given;
    uint64_t count = rows * given->kv_heads * given->head_size;
    float *keys = host_floats(state->run, count, -2, 2);
    float *values = host_floats(state->run, count, -2, 2);
    for (uint64_t i = 0; given->equal_keys && i < count; i++) {
        keys[i] = 0;
        values[i] = 100;
    }
    for (uint64_t i = 0; i < count; i++) {
        keys[i] += given->key_mean;
        values[i] *= given->value_size ? given->value_size : 1;
    }
    if (given->overflows)
        values[count - 1] = -7e4F;
    layer->keys = upload(state->run, keys, count * sizeof *keys);
    layer->values = given->keys_as_values ? layer->keys : upload(state->run, values, count * sizeof *values);
}

/* A sequence that failed may have left any scale behind. A third of these are NaN. */
static uint16_t *stale_codes(trial *run, uint64_t count) {
    uint16_t *stale = host_array(run, count, sizeof *stale);
    for (uint64_t i = 0; i < count; i++)
        stale[i] = (uint16_t)(random_below(run, 3) ? random_below(run, UINT16_MAX) : UINT16_MAX);
    return upload(run, stale, count * sizeof *stale);
}

/* The layer's part of a page follows another layer's. Earlier sequences have left their values behind. */
static void add_cache(scene *state, nb_attention_op *layer) {
    layer->cache_type = state->given->cache_type;
    uint64_t head_values = nb_page_head_bytes(layer->cache_type, layer->head_size) / sizeof *layer->cache;
    layer->page_stride = (1 + layer->kv_heads) * head_values;
    uint64_t count = state->page_count * layer->page_stride;
    uint16_t *cache = (layer->cache_type == NB_CACHE_F16 ? random_halves : stale_codes)(state->run, count);
    layer->cache = cache ? cache + head_values : NULL;
}

static scene make_scene(trial *run, const attention_case *given, bool compares_history) {
    describe(run, "ATTENTION with %s, %u heads of %u on %u, and keys of %u bits", given->name, given->heads,
             given->head_size, given->kv_heads, nb_key_bits(given->cache_type));
    scene state = {.run = run, .given = given};
    deal_pages(&state);
    uint64_t rows = 0;
    for (uint32_t sequence = 0; sequence < MAX_SEQUENCES; sequence++)
        rows += final_length(given, sequence);
    uint64_t ignored_rows = compares_history ? 0 : given->history;
    if (given->overflows)
        ignored_rows = rows;

    state.angles = (nb_angles_op){.pairs = given->head_size / 2, .magnitude = 1};
    state.angles.frequencies = random_floats(run, state.angles.pairs, 0, 1);
    state.angles.output = random_floats(run, rows * given->head_size, -1, 1);

    nb_attention_op *layer = &state.layers[0];
    *layer = (nb_attention_op){.heads = given->heads,
                               .kv_heads = given->kv_heads,
                               .head_size = given->head_size,
                               .window = given->window,
                               .scale = 1 / sqrtf((float)given->head_size),
                               .angles = state.angles.output,
                               .split_halves = given->split_halves,
                               .normalizes_values = given->normalizes_values,
                               .epsilon = 0.3F};
    if (given->head_norms) {
        layer->query_norm = random_floats(run, given->head_size, 0.5, 1.5);
        layer->key_norm = random_floats(run, given->head_size, 0.5, 1.5);
    }
    layer->query_growth = given->query_growth;
    layer->growth_period = 7;
    layer->softcap = given->softcap;
    if (given->sinks)
        layer->sinks = random_floats(run, given->heads, -1, 3);
    layer->overflow = new_output(
        run, (output){.name = "the overflow flag", .rows = 1, .width = 1, .starts_as_zeros = true});
    add_keys_and_values(&state, layer, rows);
    add_cache(&state, layer);
    add_queries_and_output(&state, layer, "the output", rows, ignored_rows);
    if (given->shared_cache) {
        state.layers[1] = *layer;
        state.layers[1].keys = NULL;
        state.layers[1].key_norm = NULL;
        add_queries_and_output(&state, &state.layers[1], "the second layer's output", rows, ignored_rows);
    }
    return state;
}

/* ---- Running steps ---- */

/* A step's arrays on the host. */
typedef struct step_plan {
    nb_step_shape shape;
    nb_step_token *tokens;
    nb_span *spans;
    uint32_t first_spans[MAX_SEQUENCES + 1];
    uint32_t *pages;     /* the sequences' tables; all that follows them is the page that has no owner */
    uint32_t pages_used; /* by those tables */
} step_plan;

/* Pages that have left the window are not in the table, and the other pool's entries lead to a wrong page. */
static void plan_tokens(scene *state, step_plan *plan, uint32_t sequence, uint32_t count) {
    nb_kv_pool pool = nb_pool_of(&state->layers[0]);
    nb_kv_pool other_pool = pool == NB_POOL_FULL ? NB_POOL_WINDOW : NB_POOL_FULL;
    const uint32_t *pages = state->pages[sequence];
    uint32_t first = state->lengths[sequence];
    uint32_t end = first + count;
    uint32_t first_page = nb_first_key(&state->layers[0], first) / NB_PAGE_TOKENS;

    nb_span span = {0};
    span.page_tables[pool] = (int32_t)plan->pages_used - (int32_t)first_page;
    span.page_tables[other_pool] = (int32_t)state->page_count;
    for (uint32_t page = first_page; page < pages_for(end); page++)
        plan->pages[plan->pages_used++] = pages[page];

    for (uint32_t position = first; position < end; position++) {
        if (position == first || position == span.first_position + span.tokens) {
            span.first_token = plan->shape.tokens;
            span.first_position = position;
            span.tokens = NB_MIN(end - position, NB_SPAN_TOKENS);
            if (state->given->short_spans && random_below(state->run, 3) == 0)
                span.tokens = 1 + random_below(state->run, span.tokens);
            plan->spans[plan->shape.spans++] = span;
            plan->shape.longest_span = NB_MAX(plan->shape.longest_span, span.tokens);
        }
        nb_step_token *token = &plan->tokens[plan->shape.tokens++];
        token->position = position;
        token->pages[pool] = pages[position / NB_PAGE_TOKENS];
        token->pages[other_pool] = state->page_count - 1;
    }
    plan->first_spans[++plan->shape.sequences] = plan->shape.spans;
    state->lengths[sequence] = end;
}

static nb_step make_step(scene *state, const uint32_t counts[MAX_SEQUENCES]) {
    trial *run = state->run;
    uint64_t tokens = 0;
    for (uint32_t sequence = 0; sequence < MAX_SEQUENCES; sequence++)
        tokens += counts[sequence];
    uint64_t table_length = (uint64_t)2 * state->page_count;
    step_plan plan = {.tokens = host_array(run, tokens, sizeof *plan.tokens),
                      .spans = host_array(run, tokens, sizeof *plan.spans),
                      .pages = host_array(run, table_length, sizeof *plan.pages)};
    for (uint64_t i = 0; i < table_length; i++)
        plan.pages[i] = state->page_count - 1;
    for (uint32_t sequence = 0; sequence < MAX_SEQUENCES; sequence++)
        if (counts[sequence])
            plan_tokens(state, &plan, sequence, counts[sequence]);
    if (plan.shape.tokens > plan.shape.sequences)
        plan.shape.longest_span = NB_MAX(plan.shape.longest_span, 2);
    return (nb_step){.shape = plan.shape,
                     .tokens = upload(run, plan.tokens, tokens * sizeof *plan.tokens),
                     .spans = upload(run, plan.spans, plan.shape.spans * sizeof *plan.spans),
                     .pages = upload(run, plan.pages, table_length * sizeof *plan.pages),
                     .host_spans = plan.spans,
                     .first_spans = upload(run, plan.first_spans, sizeof plan.first_spans)};
}

static nb_attention_op from_row(nb_attention_op layer, uint64_t row) {
    uint64_t query_values = row * layer.heads * layer.head_size;
    uint64_t key_values = row * layer.kv_heads * layer.head_size;
    layer.queries += query_values;
    layer.output += query_values;
    layer.values += key_values;
    if (layer.keys)
        layer.keys += key_values;
    if (layer.gates)
        layer.gates += query_values;
    return layer;
}

static void run_step(scene *state, const uint32_t counts[MAX_SEQUENCES], bool needs_output) {
    nb_step step = make_step(state, counts);
    nb_op ops[5] = {{.kind = NB_OP_ANGLES, .angles = state->angles}};
    size_t count = 1;
    for (size_t i = 0; i < (state->given->shared_cache ? 2 : 1); i++) {
        nb_attention_op layer = from_row(state->layers[i], state->rows_run);
        ops[count++] = (nb_op){.kind = NB_OP_ROPE_STORE, .attention = layer};
        /* The reference would take long over a history. Another back end may write its cache in ATTENTION. */
        if (needs_output || !is_on_reference(state->run))
            ops[count++] = (nb_op){.kind = NB_OP_ATTENTION, .attention = layer};
    }
    run_ops(state->run, ops, count, &step);
    state->rows_run += step.shape.tokens;
}

static void run_scene(trial *run, const attention_case *given, bool compares_history) {
    scene state = make_scene(run, given, compares_history);
    uint32_t counts[MAX_SEQUENCES] = {0};
    while (state.rows_run < given->history) {
        uint32_t left = given->history - state.rows_run;
        counts[0] = left > given->single_steps ? NB_MIN(left - given->single_steps, HISTORY_STEP_TOKENS) : 1;
        run_step(&state, counts, compares_history);
    }
    for (uint32_t step = 0; step < step_count(given); step++) {
        for (uint32_t sequence = 0; sequence < MAX_SEQUENCES; sequence++)
            counts[sequence] = tokens_in_step(given, step, sequence);
        run_step(&state, counts, true);
    }
}

/* ---- The cases. After the name come the heads, the KV heads and their size. ---- */

static const attention_case option_cases[] = {
    {"no options", 4, 2, 16, .steps = &ragged},
    {"split halves", 3, 1, 6, .split_halves = true},
    {"head norms", 2, 2, 24, .head_norms = true},
    {"head norms, split halves and normed values", 2, 1, 24, .head_norms = true, .split_halves = true,
     .normalizes_values = true},
    {"keys as values", 2, 1, 16, .keys_as_values = true, .head_norms = true, .normalizes_values = true},
    {"sinks", 4, 2, 16, .sinks = true},
    {"gates", 4, 2, 24, .gates = true, .head_norms = true, .split_halves = true},
    {"gates, token by token", 4, 2, 24, .gates = true, .sinks = true, .steps = &decoding},
    {"short spans", 4, 2, 16, .short_spans = true},
    {"short spans and a window", 3, 1, 32, .short_spans = true, .window = 20, .history = 70},
    {"a soft cap", 4, 2, 16, .softcap = 0.7F},
    {"a soft cap, token by token", 4, 2, 16, .softcap = 0.7F, .steps = &decoding},
    {"a soft cap, sinks and a window", 2, 1, 256, .softcap = 1.5F, .sinks = true, .window = 70,
     .history = 140},
    {"queries that grow", 4, 2, 16, .query_growth = 0.4F, .history = 40, .steps = &prefill_then_decoding},
    {"a window of 1", 2, 1, 16, .window = 1},
    {"a window of 4", 2, 1, 16, .window = 4},
    {"a window of 4, token by token", 2, 1, 16, .window = 4, .steps = &decoding},
    {"a window of a page, and sinks", 2, 1, 16, .window = NB_PAGE_TOKENS, .sinks = true},
    {"a window that has left pages behind", 3, 1, 32, .window = 70, .history = 140},
    {"a shared cache", 4, 2, 16, .shared_cache = true, .head_norms = true},
    {"a shared cache and a window", 2, 1, 16, .shared_cache = true, .window = 11, .split_halves = true},
    {"an overflow in prefill", 2, 1, 16, .overflows = true, .steps = &(const schedule){{{5}}}},
    {"an overflow in decoding", 2, 1, 16, .overflows = true, .steps = &decoding},
};

static void option_case(trial *run, size_t index) {
    run_scene(run, &option_cases[index], false);
}

void attention_options(void **state) {
    compare_with_reference(state, option_case, NB_COUNT(option_cases));
}

static const attention_case size_cases[] = {
    {"groups of three", 9, 3, 64, .sinks = true, .split_halves = true},
    {"padded heads", 5, 1, 80, .head_norms = true, .split_halves = true},
    {"groups of nineteen", 38, 2, 24, .sinks = true},
    {"two stripes of keys", 4, 1, 128, .history = 680, .steps = &prefill_then_decoding, .sinks = true},
    {"wide heads", 1, 1, 256, .history = 230, .window = 150, .head_norms = true, .normalizes_values = true},
    {"Qwen 3.5's heads", 6, 1, 256, .history = 540, .steps = &prefill_then_decoding, .gates = true,
     .short_spans = true},
    {"the widest heads", 2, 1, 512, .history = 180, .steps = &prefill_then_decoding, .shared_cache = true,
     .head_norms = true, .split_halves = true},
    {"many equal keys", 1, 1, 8, .history = 4180, .steps = &prefill_then_decoding, .equal_keys = true},
};

static void size_case(trial *run, size_t index) {
    run_scene(run, &size_cases[index], false);
}

void attention_sizes(void **state) {
    compare_with_reference(state, size_case, NB_COUNT(size_cases));
}

/* A GPU gives the long context more blocks than its companions, in prefill and in decoding. */
static const attention_case long_cases[] = {
    {"a long context", 16, 2, 64, .history = 1280, .companions = 40, .sinks = true},
    {"a long context", 18, 2, 128, .history = 1110, .companions = 20, .softcap = 2},
    {"a long context", 4, 2, 256, .history = 680, .companions = 33, .shared_cache = true},
    {"a long context with gates", 8, 1, 256, .history = 680, .companions = 20, .gates = true,
     .short_spans = true},
    {"a long context", 2, 1, 512, .history = 580, .companions = 30},
    {"a long window", 4, 4, 24, .history = 880, .companions = 20, .window = 600},
};

static void long_case(trial *run, size_t index) {
    attention_case given = long_cases[index];
    given.steps = &prefill_then_decoding;
    run_scene(run, &given, false);
}

void long_contexts(void **state) {
    compare_with_reference(state, long_case, NB_COUNT(long_cases));
}

void long_contexts_repeat_their_bits(void **state) {
    nb_device *device = open_or_skip(state);
    bool all_same = true;
    for (size_t index = 0; index < NB_COUNT(long_cases); index++)
        all_same &= have_same_bits(device, long_case, device, long_case, index);
    nb_device_close(device);
    assert_true(all_same);
}

static const schedule long_prompts = {{{290, 1, 130}, {3, 270, 1}}};

/* Steps large enough for Hopper's widest kernel. They would take the other devices too long. */
static const attention_case prompt_cases[] = {
    {"long prompts", 32, 8, 128, .history = 133, .head_norms = true, .split_halves = true},
    {"long prompts", 56, 8, 64, .history = 270, .sinks = true, .query_growth = 0.1F, .companions = 5},
    {"long prompts", 8, 4, 256, .history = 170, .softcap = 2, .window = 1024},
    {"long prompts", 24, 24, 80, .history = 700, .window = 530, .shared_cache = true},
    {"long prompts with gates", 16, 2, 256, .history = 170, .gates = true},
    {"long prompts in short spans", 32, 8, 128, .history = 170, .gates = true, .short_spans = true},
};

static void prompt_case(trial *run, size_t index) {
    attention_case given = prompt_cases[index];
    given.steps = &long_prompts;
    run_scene(run, &given, false);
}

void long_prompts_on_a_gpu(void **state) {
    compare_with_reference(state, prompt_case, NB_COUNT(prompt_cases));
}

/* Long enough for several stripes of keys, which decoding gives to different threads and prefill does not. */
static const attention_case stripe_cases[] = {
    {"three stripes", 3, 1, 16, .history = 1040, .steps = &prefill_then_decoding},
    {"three stripes and a window", 2, 2, 16, .history = 1040, .steps = &prefill_then_decoding, .window = 40},
};

static void stripes_in_prefill(trial *run, size_t index) {
    run_scene(run, &stripe_cases[index], true);
}

static void stripes_in_decoding(trial *run, size_t index) {
    attention_case given = stripe_cases[index];
    given.single_steps = 70;
    run_scene(run, &given, true);
}

void decoding_has_the_bits_of_prefill(void **state) {
    compare_with_one_thread(state, stripes_in_decoding, stripes_in_prefill, NB_COUNT(stripe_cases));
}

/* ---- The q8 and q4 caches ---- */

enum { CODED_TYPES = NB_CACHE_TYPES - NB_CACHE_Q8 };

/* Each of a list's cases with each type. */
static attention_case coded(const attention_case *cases, size_t count, size_t index) {
    attention_case given = cases[index / CODED_TYPES % count];
    given.cache_type = (nb_cache_type)(NB_CACHE_Q8 + index % CODED_TYPES);
    return given;
}

static void coded_option_case(trial *run, size_t index) {
    attention_case given = coded(option_cases, NB_COUNT(option_cases), index);
    run_scene(run, &given, false);
}

void coded_cache_options(void **state) {
    compare_draws_with_reference(state, coded_option_case, CODED_TYPES * NB_COUNT(option_cases));
}

static const attention_case coded_size_cases[] = {
    {"groups of fifteen", 15, 1, 64, .history = 20, .sinks = true, .split_halves = true},
    {"padded heads", 2, 2, 80, .history = 50, .head_norms = true, .split_halves = true},
    {"two stripes of keys", 1, 1, 128, .history = 520, .gates = true},
    {"wide heads", 2, 1, 256, .history = 60, .window = 40, .head_norms = true, .normalizes_values = true},
    {"the widest heads", 9, 1, 512, .history = 20, .shared_cache = true},
    {"values at the end of f16's range", 2, 1, 32, .value_size = 32750},
    {"keys that are alike", 3, 1, 32, .history = 100, .window = 45, .key_mean = 2},
    {"small values", 2, 1, 32, .value_size = 1e-3F},
    {"equal keys", 1, 1, 64, .history = 70, .equal_keys = true},
};

static void coded_size_case(trial *run, size_t index) {
    attention_case given = coded(coded_size_cases, NB_COUNT(coded_size_cases), index);
    given.steps = &prefill_then_decoding;
    run_scene(run, &given, false);
}

void coded_cache_sizes(void **state) {
    compare_draws_with_reference(state, coded_size_case, CODED_TYPES * NB_COUNT(coded_size_cases));
}

/* All the options in a few short cases, for a software adapter. */
static const attention_case brief_coded_cases[] = {
    {"keys that are alike, a window, sinks, gates and a soft cap", 2, 1, 32, .history = 90, .window = 75,
     .key_mean = 2, .sinks = true, .gates = true, .softcap = 4, .steps = &prefill_then_decoding},
    {"a shared cache, norms and keys as values", 2, 2, 24, .shared_cache = true, .head_norms = true,
     .keys_as_values = true, .normalizes_values = true, .split_halves = true, .steps = &decoding},
    {"an overflow", 1, 1, 16, .overflows = true, .steps = &(const schedule){{{5}}}},
};

static void brief_coded_case(trial *run, size_t index) {
    attention_case given = coded(brief_coded_cases, NB_COUNT(brief_coded_cases), index);
    run_scene(run, &given, false);
}

void coded_caches_in_brief(void **state) {
    compare_draws_with_reference(state, brief_coded_case, CODED_TYPES * NB_COUNT(brief_coded_cases));
}

static void coded_stripes_in_prefill(trial *run, size_t index) {
    attention_case given = coded(stripe_cases, NB_COUNT(stripe_cases), index);
    run_scene(run, &given, true);
}

static void coded_stripes_in_decoding(trial *run, size_t index) {
    attention_case given = coded(stripe_cases, NB_COUNT(stripe_cases), index);
    given.single_steps = 70;
    run_scene(run, &given, true);
}

void coded_decoding_has_the_bits_of_prefill(void **state) {
    compare_with_one_thread(state, coded_stripes_in_decoding, coded_stripes_in_prefill,
                            CODED_TYPES * NB_COUNT(stripe_cases));
}
