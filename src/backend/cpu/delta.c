/* Shares a gated delta net between threads, in three rounds: the convolution of each span's heads, the
 * recurrence of each sequence's strips (see simd/delta.h), and the norm and gate of each result.
 *
 * A state's past inputs for position p are in row p % PAST_ROWS. The row after those has each strip's scale.
 */
#include "backend/cpu/cpu.h"

#include <math.h>

enum { PAST_ROWS = NB_DELTA_TAPS - 1, WORTHWHILE_VALUES = 2048 };

/* The workspace's arrays are [head][row], so that a strip reads its tokens as one stream. */
typedef struct delta_job {
    const nb_cpu_tier *tier;
    const nb_delta_op *op;
    const nb_step *step;
    size_t rows;
    size_t key_size; /* these two in whole groups */
    size_t value_size;
    size_t strips; /* of one sequence */
    float *queries;
    float *keys;
    float *values;
    nb_delta_factors *factors;
} delta_job;

/* x86 takes many times as long over subnormal numbers, which is what a decaying state turns into. They are
 * far too small to show in a result. Returns the mode to restore. */
static uint32_t flush_subnormals(void) {
#ifdef __x86_64__
    enum { FLUSH_RESULTS = 0x8000, FLUSH_OPERANDS = 0x40 };
    uint32_t mode = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(mode | FLUSH_RESULTS | FLUSH_OPERANDS);
    return mode;
#else
    return 0;
#endif
}

static void restore_mode(uint32_t mode) {
#ifdef __x86_64__
    __builtin_ia32_ldmxcsr(mode);
#else
    (void)mode;
#endif
}

static float *past_row(const nb_delta_op *op, uint32_t state, size_t row) {
    return nb_delta_past_inputs(op, state) + row * nb_delta_channels(op);
}

/* A token's inputs: from the step, if this span or an earlier one of its sequence has it, or from the state.
 */
static const float *inputs_at(const delta_job *work, const nb_span *span, uint32_t position) {
    while (position < span->first_position && span > work->step->spans && span[-1].state == span->state)
        span--;
    if (position < span->first_position)
        return past_row(work->op, span->state, position % PAST_ROWS);
    size_t row = span->first_token + (position - span->first_position);
    return work->op->inputs + row * nb_delta_channels(work->op);
}

/* ---- The convolution ---- */

static void compute_factors(const delta_job *work, const nb_span *span, size_t head) {
    const nb_delta_op *op = work->op;
    for (size_t row = span->first_token; row < span->first_token + span->tokens; row++) {
        size_t index = row * op->value_heads + head;
        float decay = op->decays[index] + op->decay_biases[head];
        float softplus = (decay > 0 ? decay : 0) + log1pf(expf(-fabsf(decay)));
        work->factors[head * work->rows + row] = (nb_delta_factors){
            .decay = expf(op->decay_rates[head] * softplus),
            .strength = 1 / (1 + expf(-op->strengths[index])),
        };
    }
}

/* Heads are numbered as their channels lie: all queries, then all keys, then all values. */
static void convolve_head(const delta_job *work, const nb_span *span, size_t head) {
    const nb_delta_op *op = work->op;
    size_t first_value_head = (size_t)2 * op->key_heads, channel;
    nb_convolution inputs = {.tap_stride = nb_delta_channels(op), .tokens = span->tokens};
    float *output;
    if (head < first_value_head) {
        channel = head * op->key_size;
        inputs.size = op->key_size;
        inputs.length = head < op->key_heads ? 1 / sqrtf((float)op->key_size) : 1;
        output = work->queries + (head * work->rows + span->first_token) * work->key_size;
    } else {
        size_t value_head = head - first_value_head;
        channel = first_value_head * op->key_size + value_head * op->value_size;
        inputs.size = op->value_size;
        output = work->values + (value_head * work->rows + span->first_token) * work->value_size;
        compute_factors(work, span, value_head);
    }
    inputs.taps = op->taps + channel;
    for (uint32_t i = 0; i < PAST_ROWS + span->tokens; i++)
        if (span->first_position + i >= PAST_ROWS)
            inputs.inputs[i] = inputs_at(work, span, span->first_position + i - PAST_ROWS) + channel;
    work->tier->convolve(&inputs, output);
}

static size_t convolved_heads(const nb_delta_op *op) {
    return (size_t)2 * op->key_heads + op->value_heads;
}

static void convolve_heads(const void *context, uint64_t first, uint64_t end) {
    const delta_job *work = context;
    size_t heads = convolved_heads(work->op);
    uint32_t mode = flush_subnormals();
    for (uint64_t item = first; item < end; item++)
        convolve_head(work, &work->step->spans[item / heads], item % heads);
    restore_mode(mode);
}

/* ---- The recurrence ---- */

static size_t strip_bytes(const delta_job *work) {
    return work->key_size * NB_GROUP * sizeof(float);
}

/* Strips are numbered through all heads, and lie one after another. */
static float *strip_of(const delta_job *work, uint32_t state, size_t strip) {
    return nb_delta_matrix(work->op, state, 0) + strip * work->key_size * NB_GROUP;
}

static float *scale_of(const delta_job *work, uint32_t state, size_t strip) {
    return past_row(work->op, state, PAST_ROWS) + strip;
}

/* Makes the span's saved state, which may be the sequence's own, what it is after the span. Each strip brings
 * an equal share of the past inputs. */
static void save_strip(const delta_job *work, const nb_span *span, size_t strip) {
    if (span->saved_state != span->state) {
        memcpy(strip_of(work, span->saved_state, strip), strip_of(work, span->state, strip),
               strip_bytes(work));
        *scale_of(work, span->saved_state, strip) = *scale_of(work, span->state, strip);
    }
    size_t channels = nb_delta_channels(work->op);
    size_t first = channels * strip / work->strips, end = channels * (strip + 1) / work->strips;
    uint32_t length = span->first_position + span->tokens;
    for (uint32_t position = length - NB_MIN(length, PAST_ROWS); position < length; position++) {
        float *to = past_row(work->op, span->saved_state, position % PAST_ROWS);
        const float *from = inputs_at(work, span, position);
        if (from != to)
            memcpy(to + first, from + first, (end - first) * sizeof *to);
    }
}

static void run_tokens(const delta_job *work, uint32_t state, size_t strip, size_t first_row,
                       size_t end_row) {
    size_t head_strips = work->value_size / NB_GROUP, head = strip / head_strips;
    size_t key_start = (head % work->op->key_heads * work->rows + first_row) * work->key_size;
    size_t head_row = head * work->rows + first_row;
    nb_strip_run run = {
        .strip = strip_of(work, state, strip),
        .scale = scale_of(work, state, strip),
        .key_size = work->key_size,
        .tokens = end_row - first_row,
        .queries = work->queries + key_start,
        .keys = work->keys + key_start,
        .factors = work->factors + head_row,
        .values = work->values + head_row * work->value_size + strip % head_strips * NB_GROUP,
        .value_stride = work->value_size,
    };
    work->tier->apply_delta_rule(&run);
}

/* A run of tokens ends only where the state is saved. */
static void run_strip(const delta_job *work, size_t sequence, size_t strip) {
    const nb_span *span = work->step->spans + work->step->first_spans[sequence];
    const nb_span *end = work->step->spans + work->step->first_spans[sequence + 1];
    if (span->first_position == 0) {
        memset(strip_of(work, span->state, strip), 0, strip_bytes(work));
        *scale_of(work, span->state, strip) = 1;
    }
    for (size_t first_row = span->first_token; span < end; span++) {
        if (span->saved_state == span->state && span + 1 < end)
            continue;
        size_t end_row = span->first_token + span->tokens;
        run_tokens(work, span->state, strip, first_row, end_row);
        save_strip(work, span, strip);
        first_row = end_row;
    }
}

/* An item is one strip of every sequence, so that items are equal however long the sequences are. */
static void run_strips(const void *context, uint64_t first, uint64_t end) {
    const delta_job *work = context;
    size_t sequences = work->step->shape.sequences;
    uint32_t mode = flush_subnormals();
    for (size_t sequence = 0; sequence < sequences; sequence++)
        for (uint64_t strip = first; strip < end; strip++)
            run_strip(work, sequence, strip);
    restore_mode(mode);
}

/* ---- The norm and the gate ---- */

static void finish_heads(const void *context, uint64_t first, uint64_t end) {
    const delta_job *work = context;
    const nb_delta_op *op = work->op;
    for (uint64_t item = first; item < end; item++) {
        size_t row = item / op->value_heads, head = item % op->value_heads;
        const float *found = work->values + (head * work->rows + row) * work->value_size;
        const float *gates = op->gates + item * op->value_size;
        float *restrict output = op->output + item * op->value_size;
        float factor = work->tier->inverse_rms(NB_F32, found, op->value_size, op->epsilon);
        for (size_t i = 0; i < op->value_size; i++)
            output[i] = found[i] * factor * op->norm[i] * gates[i];
        work->tier->apply_gates(output, gates, op->value_size);
    }
}

uint64_t nb_cpu_delta_workspace(const nb_delta_op *op, uint64_t rows) {
    uint64_t key_bytes = nb_round_up(op->key_size, NB_GROUP) * sizeof(float);
    uint64_t value_bytes = nb_round_up(op->value_size, NB_GROUP) * sizeof(float) + sizeof(nb_delta_factors);
    return rows * (2 * key_bytes * op->key_heads + value_bytes * op->value_heads);
}

void nb_cpu_delta(const nb_cpu_job *job) {
    const nb_delta_op *op = &job->op->delta;
    delta_job work = {.tier = job->cpu->tier, .op = op, .step = job->step, .rows = job->rows};
    work.key_size = nb_round_up(op->key_size, NB_GROUP);
    work.value_size = nb_round_up(op->value_size, NB_GROUP);
    work.strips = op->value_heads * work.value_size / NB_GROUP;
    work.queries = job->workspace;
    work.keys = work.queries + op->key_heads * work.rows * work.key_size;
    work.values = work.keys + op->key_heads * work.rows * work.key_size;
    work.factors = (nb_delta_factors *)(work.values + op->value_heads * work.rows * work.value_size);

    uint64_t min_heads = WORTHWHILE_VALUES / work.value_size;
    nb_cpu_split(job->cpu, job->step->shape.spans * convolved_heads(op), min_heads / NB_DELTA_TAPS,
                 convolve_heads, &work);
    nb_cpu_split(job->cpu, work.strips, 1, run_strips, &work);
    nb_cpu_split(job->cpu, work.rows * op->value_heads, min_heads, finish_heads, &work);
}
