/* The gated delta net. A run of rows takes three dispatches: the convolution and the final norm treat all
 * tokens at once, and the delta rule between them walks through each sequence. A run ends where a snapshot is
 * wanted, which is then a plain copy. A pool past the binding limit takes the three dispatches for each
 * window of its states that the run uses.
 *
 * So the dispatches depend on host_spans. That is safe, since queue.c uses the commands that it encoded ahead
 * only for the very same list. */
#include "backend/webgpu/gpu.h"

enum {
    /* lavapipe ends a shader's loops after 65,535 turns in all, and a token can take 40. */
    MAX_RUN_TOKENS = 512,
    TILE_COLUMNS = 32, /* of a workgroup of delta_rule.wgsl */
    THREAD_ENTRIES = 64,
};

static_assert(NB_MAX_DELTA_HEAD_SIZE <= 2 * NB_WEBGPU_THREADS,
              "a thread of delta_convolve.wgsl takes two values of a head");

/* The states that one binding holds this layer's part of. */
typedef struct state_window {
    uint64_t first;
    uint64_t states;
} state_window;

static const uint64_t NO_STATE = UINT64_MAX;

/* What delta.wgsl reads. `unit` is the floats in an element of the shader's `states`. */
#define DELTA_VALUES(run, op, window, unit)                                                                  \
    nb_wgsl_uint("first_token", (run)->first), nb_wgsl_uint("tokens", (run)->rows),                          \
        nb_wgsl_uint("sequences", (run)->step->shape.sequences),                                             \
        nb_wgsl_uint("first_state", (window).first), nb_wgsl_uint("window_states", (window).states),         \
        nb_wgsl_uint("state_stride", (op)->state_stride / (unit)),                                           \
        nb_wgsl_uint("past_inputs", nb_delta_past_inputs(op, 0) - (op)->state),                              \
        nb_wgsl_uint("key_heads", (op)->key_heads), nb_wgsl_uint("value_heads", (op)->value_heads),          \
        nb_wgsl_uint("key_size", (op)->key_size), nb_wgsl_uint("value_size", (op)->value_size),              \
        nb_wgsl_uint("padded_key_size", nb_padded_head_size((op)->key_size)),                                \
        nb_wgsl_uint("padded_value_size", nb_padded_head_size((op)->value_size)),                            \
        nb_wgsl_uint("channels", nb_delta_channels(op)),                                                     \
        nb_wgsl_uint("padded_channels", padded_channels(op))

static uint64_t padded_channels(const nb_delta_op *op) {
    return 2 * (uint64_t)op->key_heads * nb_padded_head_size(op->key_size) +
           (uint64_t)op->value_heads * nb_padded_head_size(op->value_size);
}

uint64_t nb_webgpu_delta_row_bytes(const nb_delta_op *op) {
    return padded_channels(op) * sizeof(float);
}

uint64_t nb_webgpu_delta_workspace(const nb_delta_op *op, uint32_t rows) {
    return NB_MIN(rows, MAX_RUN_TOKENS) * nb_webgpu_delta_row_bytes(op);
}

static uint64_t layer_state_bytes(const nb_delta_op *op) {
    return nb_delta_state_values(op) * sizeof(float);
}

static void *float_rows(const nb_webgpu_job *run, const float *array, uint64_t width) {
    return nb_webgpu_rows(run, array, width * sizeof *array);
}

/* ---- The three dispatches ---- */

static nb_status convolve(const nb_webgpu_job *run, state_window window) {
    const nb_delta_op *op = &run->op->delta;
    nb_webgpu_launch launch = {
        {nb_wgsl_delta_convolve, nb_wgsl_delta, nb_wgsl_span},
        .workgroups = (uint64_t)run->rows * (2 * op->key_heads + op->value_heads),
        .arrays = {{"spans", NB_WGSL_U32, run->step->spans},
                   {"first_spans", NB_WGSL_U32, run->step->first_spans},
                   {"states", NB_WGSL_F32, nb_delta_matrix(op, window.first, 0)},
                   {"heads", NB_WGSL_F32, run->workspace},
                   {"inputs", NB_WGSL_F32, float_rows(run, op->inputs, nb_delta_channels(op))},
                   {"taps", NB_WGSL_F32, op->taps}},
        .values = {DELTA_VALUES(run, op, window, 1), nb_wgsl_float("length_epsilon", NB_DELTA_LENGTH_EPSILON),
                   nb_wgsl_float("query_length", 1 / sqrtf((float)op->key_size))}};
    return nb_webgpu_dispatch(run->gpu, &launch);
}

static nb_status apply_delta_rule(const nb_webgpu_job *run, state_window window) {
    const nb_delta_op *op = &run->op->delta;
    uint64_t tiles = nb_padded_head_size(op->value_size) / TILE_COLUMNS;
    nb_webgpu_launch launch = {
        {nb_wgsl_delta_rule, nb_wgsl_delta, nb_wgsl_span},
        .threads = nb_padded_head_size(op->key_size) * TILE_COLUMNS / THREAD_ENTRIES,
        .workgroups = tiles * op->value_heads * run->step->shape.sequences,
        .arrays = {{"spans", NB_WGSL_U32, run->step->spans},
                   {"first_spans", NB_WGSL_U32, run->step->first_spans},
                   {"states", NB_WGSL_VEC4F, nb_delta_matrix(op, window.first, 0)},
                   {"heads", NB_WGSL_VEC4F, run->workspace},
                   {"decays", NB_WGSL_F32, float_rows(run, op->decays, op->value_heads)},
                   {"strengths", NB_WGSL_F32, float_rows(run, op->strengths, op->value_heads)},
                   {"decay_rates", NB_WGSL_F32, op->decay_rates},
                   {"decay_biases", NB_WGSL_F32, op->decay_biases}},
        .values = {DELTA_VALUES(run, op, window, 4)}};
    return nb_webgpu_dispatch(run->gpu, &launch);
}

static nb_status finish(const nb_webgpu_job *run, state_window window) {
    const nb_delta_op *op = &run->op->delta;
    uint64_t output_width = (uint64_t)op->value_heads * op->value_size;
    nb_webgpu_launch launch = {
        {nb_wgsl_delta_finish, nb_wgsl_delta, nb_wgsl_span},
        .workgroups = (uint64_t)run->rows * op->value_heads,
        .arrays = {{"spans", NB_WGSL_U32, run->step->spans},
                   {"first_spans", NB_WGSL_U32, run->step->first_spans},
                   {"states", NB_WGSL_F32, nb_delta_matrix(op, window.first, 0)},
                   {"heads", NB_WGSL_F32, run->workspace},
                   {"inputs", NB_WGSL_F32, float_rows(run, op->inputs, nb_delta_channels(op))},
                   {"gates", NB_WGSL_F32, float_rows(run, op->gates, output_width)},
                   {"norm", NB_WGSL_F32, op->norm},
                   {"output", NB_WGSL_F32, float_rows(run, op->output, output_width)}},
        .values = {DELTA_VALUES(run, op, window, 1), nb_wgsl_float("epsilon", op->epsilon)}};
    return nb_webgpu_dispatch(run->gpu, &launch);
}

/* ---- Runs and windows ---- */

/* The spans that have rows in a run. */
typedef struct span_range {
    const nb_span *first;
    const nb_span *last;
} span_range;

static uint64_t end_of(const nb_span *span) {
    return (uint64_t)span->first_token + span->tokens;
}

static bool is_saved(const nb_span *span) {
    return span->saved_state != span->state;
}

/* From the span that holds `first_row`, to the first that is saved or reaches `end_row`. */
static span_range find_spans(const nb_span *from, uint64_t first_row, uint64_t end_row) {
    while (end_of(from) <= first_row)
        from++;
    const nb_span *last = from;
    while (end_of(last) < end_row && !is_saved(last))
        last++;
    return (span_range){from, last};
}

/* The lowest that the spans use, from `minimum` on; or NO_STATE. */
static uint64_t lowest_state(span_range spans, uint64_t minimum) {
    uint64_t lowest = NO_STATE;
    for (const nb_span *span = spans.first; span <= spans.last; span++)
        if (span->state >= minimum)
            lowest = NB_MIN(lowest, span->state);
    return lowest;
}

/* Windows start at multiples of their size, so that their bind groups serve every step. */
static nb_status run_each_window(const nb_webgpu_job *run, span_range spans) {
    const nb_delta_op *op = &run->op->delta;
    uint32_t states;
    NB_TRY(
        nb_webgpu_strided_window(run->gpu, layer_state_bytes(op), op->state_stride * sizeof(float), &states));
    for (uint64_t state = lowest_state(spans, 0); state != NO_STATE;) {
        state_window window = {state / states * states, states};
        NB_TRY(convolve(run, window));
        NB_TRY(apply_delta_rule(run, window));
        NB_TRY(finish(run, window));
        state = lowest_state(spans, window.first + states);
    }
    return NB_OK;
}

static nb_status save_state(nb_webgpu *gpu, const nb_delta_op *op, const nb_span *span) {
    return nb_webgpu_copy(gpu, nb_delta_matrix(op, span->saved_state, 0), nb_delta_matrix(op, span->state, 0),
                          layer_state_bytes(op), false);
}

nb_status nb_webgpu_delta(const nb_webgpu_job *job) {
    uint64_t job_end = job->first + job->rows;
    span_range spans = {.last = job->step->host_spans};
    for (nb_webgpu_job run = *job; run.first < job_end; run.first += run.rows) {
        uint64_t max_end = NB_MIN(job_end, run.first + MAX_RUN_TOKENS);
        spans = find_spans(spans.last, run.first, max_end);
        uint64_t end = NB_MIN(max_end, end_of(spans.last));
        run.rows = (uint32_t)(end - run.first);
        NB_TRY(run_each_window(&run, spans));
        if (is_saved(spans.last) && end == end_of(spans.last))
            NB_TRY(save_state(job->gpu, &job->op->delta, spans.last));
    }
    return NB_OK;
}
