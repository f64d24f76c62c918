/* DELTA, a token at a time. A head's matrix is [key_size][value_size], and the past inputs are the last
 * NB_DELTA_TAPS tokens', oldest first. */
#include "backend/reference/reference.h"

static double silu(double x) {
    return x * nb_reference_sigmoid(x);
}

static double softplus(double x) {
    return fmax(x, 0) + log1p(exp(-fabs(x)));
}

/* Adds the token's inputs to the past ones, and gives each channel's activated convolution. */
static void convolve(const nb_delta_op *op, uint32_t state, uint64_t row, double *convolved) {
    size_t channels = nb_delta_channels(op);
    float *past = nb_delta_past_inputs(op, state);
    memmove(past, past + channels, (NB_DELTA_TAPS - 1) * channels * sizeof *past);
    memcpy(past + (NB_DELTA_TAPS - 1) * channels, op->inputs + row * channels, channels * sizeof *past);
    for (size_t channel = 0; channel < channels; channel++) {
        double sum = 0;
        for (size_t tap = 0; tap < NB_DELTA_TAPS; tap++)
            sum += (double)op->taps[tap * channels + channel] * past[tap * channels + channel];
        convolved[channel] = silu(sum);
    }
}

static void scale_to_length(double *vector, size_t size, double length) {
    double squares = NB_DELTA_LENGTH_EPSILON;
    for (size_t i = 0; i < size; i++)
        squares += vector[i] * vector[i];
    for (size_t i = 0; i < size; i++)
        vector[i] *= length / sqrt(squares);
}

/* A token's vectors for one value head. */
typedef struct head_inputs {
    const double *query;
    const double *key;
    const double *value;
    double decay;    /* what the matrix is multiplied by */
    double strength; /* how far the key's value is moved towards the new one */
} head_inputs;

/* Updates a head's matrix, and gives what the query then finds in it. */
static void apply_delta_rule(const nb_delta_op *op, float *matrix, head_inputs token, double *found) {
    for (size_t column = 0; column < op->value_size; column++) {
        double recalled = 0;
        for (size_t i = 0; i < op->key_size; i++)
            recalled += token.key[i] * token.decay * matrix[i * op->value_size + column];
        double delta = token.strength * (token.value[column] - recalled);

        found[column] = 0;
        for (size_t i = 0; i < op->key_size; i++) {
            float *entry = &matrix[i * op->value_size + column];
            *entry = (float)(token.decay * *entry + token.key[i] * delta);
            found[column] += token.query[i] * *entry;
        }
    }
}

static void run_head(const nb_delta_op *op, uint32_t state, uint64_t row, uint32_t key_head, uint32_t head,
                     const double *convolved) {
    size_t key_width = (size_t)op->key_heads * op->key_size;
    size_t key_start = (size_t)key_head * op->key_size;
    uint64_t index = row * op->value_heads + head;
    head_inputs token = {
        .query = convolved + key_start,
        .key = convolved + key_width + key_start,
        .value = convolved + 2 * key_width + (size_t)head * op->value_size,
        .decay = exp(op->decay_rates[head] * softplus((double)op->decays[index] + op->decay_biases[head])),
        .strength = nb_reference_sigmoid(op->strengths[index]),
    };
    double found[NB_MAX_DELTA_HEAD_SIZE];
    apply_delta_rule(op, nb_delta_matrix(op, state, head), token, found);

    double factor = nb_reference_inverse_rms(found, op->value_size, op->epsilon);
    const float *gates = op->gates + index * op->value_size;
    float *output = op->output + index * op->value_size;
    for (size_t i = 0; i < op->value_size; i++)
        output[i] = (float)(found[i] * factor * op->norm[i] * silu(gates[i]));
}

void nb_reference_delta(const nb_delta_op *op, const nb_step *step, uint64_t row, double *workspace) {
    const nb_span *span = nb_reference_span(step, row);
    float *state = nb_delta_matrix(op, span->state, 0);
    size_t state_bytes = nb_delta_state_values(op) * sizeof *state;
    if (step->tokens[row].position == 0)
        memset(state, 0, state_bytes);

    double *convolved = workspace;
    convolve(op, span->state, row, convolved);
    for (uint32_t key_head = 0; key_head < op->key_heads; key_head++) {
        double *query = convolved + (size_t)key_head * op->key_size;
        scale_to_length(query, op->key_size, 1 / sqrt(op->key_size));
        scale_to_length(query + (size_t)op->key_heads * op->key_size, op->key_size, 1);
        for (uint32_t head = key_head; head < op->value_heads; head += op->key_heads)
            run_head(op, span->state, row, key_head, head, convolved);
    }

    bool ends_span = row + 1 == span->first_token + span->tokens;
    if (ends_span && span->saved_state != span->state)
        memcpy(nb_delta_matrix(op, span->saved_state, 0), state, state_bytes);
}
