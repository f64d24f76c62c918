/* ANGLES, ROPE_STORE and ATTENTION. */
#include "backend/reference/reference.h"

void nb_reference_angles(const nb_angles_op *op, const nb_step *step, uint64_t row) {
    float *output = op->output + row * op->pairs * 2;
    for (size_t pair = 0; pair < op->pairs; pair++) {
        /* Rounded to f32, as in transformers. At late positions that moves it by up to a hundredth. */
        double angle = (float)step->tokens[row].position * op->frequencies[pair];
        output[2 * pair] = (float)(cos(angle) * nb_pair_magnitude(op, pair));
        output[2 * pair + 1] = (float)(sin(angle) * nb_pair_magnitude(op, pair));
    }
}

/* ---- ROPE_STORE ---- */

static void read_head(const nb_attention_op *op, const float *values, double *head) {
    for (size_t i = 0; i < op->head_size; i++)
        head[i] = values[i];
}

/* `weights` may be NULL. */
static void normalize(const nb_attention_op *op, const float *weights, double *head) {
    double factor = nb_reference_inverse_rms(head, op->head_size, op->epsilon);
    for (size_t i = 0; i < op->head_size; i++)
        head[i] *= weights ? factor * weights[i] : factor;
}

static void rotate(const nb_attention_op *op, uint64_t row, double *head) {
    const float *angles = op->angles + row * op->head_size;
    size_t pairs = op->head_size / 2;
    for (size_t pair = 0; pair < pairs; pair++) {
        size_t first = op->split_halves ? pair : 2 * pair;
        size_t second = op->split_halves ? pair + pairs : 2 * pair + 1;
        double cosine = angles[2 * pair];
        double sine = angles[2 * pair + 1];
        double x = head[first];
        double y = head[second];
        head[first] = x * cosine - y * sine;
        head[second] = x * sine + y * cosine;
    }
}

static void rotate_query(const nb_attention_op *op, uint32_t position, uint64_t row, uint32_t head) {
    float *stored = op->queries + (row * op->heads + head) * op->head_size;
    double query[NB_MAX_HEAD_SIZE] = {0};
    read_head(op, stored, query);
    if (op->query_norm)
        normalize(op, op->query_norm, query);
    rotate(op, row, query);
    for (size_t i = 0; i < op->head_size; i++)
        stored[i] = (float)(query[i] * nb_query_gain(op, position));
}

static void store_key_and_value(const nb_attention_op *op, nb_step_token token, uint64_t row,
                                uint32_t kv_head) {
    uint64_t first = (row * op->kv_heads + kv_head) * op->head_size;
    uint32_t page = token.pages[nb_pool_of(op)];

    double key[NB_MAX_HEAD_SIZE] = {0};
    read_head(op, op->keys + first, key);
    if (op->key_norm)
        normalize(op, op->key_norm, key);
    rotate(op, row, key);
    nb_reference_write_head(op, (nb_cached_head){page, kv_head, token.position, false}, key);

    double value[NB_MAX_HEAD_SIZE] = {0};
    read_head(op, op->values + first, value);
    if (op->normalizes_values)
        normalize(op, NULL, value);
    nb_reference_write_head(op, (nb_cached_head){page, kv_head, token.position, true}, value);
}

void nb_reference_rope_store(const nb_attention_op *op, const nb_step *step, uint64_t row) {
    for (uint32_t head = 0; head < op->heads; head++)
        rotate_query(op, step->tokens[row].position, row, head);
    if (!op->keys)
        return;
    for (uint32_t kv_head = 0; kv_head < op->kv_heads; kv_head++)
        store_key_and_value(op, step->tokens[row], row, kv_head);
}

/* ---- ATTENTION ---- */

const nb_span *nb_reference_span(const nb_step *step, uint64_t row) {
    const nb_span *span = step->spans;
    while (row >= span->first_token + span->tokens)
        span++;
    return span;
}

/* The page that holds a position of the span's sequence. */
static uint32_t page_of(const nb_attention_op *op, const nb_step *step, const nb_span *span,
                        uint32_t position) {
    int64_t page_table = span->page_tables[nb_pool_of(op)];
    return step->pages[page_table + position / NB_PAGE_TOKENS];
}

static double score(const nb_attention_op *op, const double *query, nb_cached_head cached) {
    double key[NB_MAX_HEAD_SIZE];
    nb_reference_read_head(op, cached, key);
    double sum = 0;
    for (size_t i = 0, size = nb_reference_cached_size(op); i < size; i++)
        sum += query[i] * key[i];
    double score = sum * op->scale;
    return op->softcap > 0 ? op->softcap * tanh(score / op->softcap) : score;
}

/* The output is the mean of the values that the token sees, weighted by the softmax of their keys' scores. */
static void attend(const nb_attention_op *op, const nb_step *step, uint64_t row, uint32_t head) {
    double query[NB_MAX_HEAD_SIZE] = {0};
    read_head(op, op->queries + (row * op->heads + head) * op->head_size, query);
    nb_reference_to_cache_basis(op, query);
    float *output = op->output + (row * op->heads + head) * op->head_size;
    uint32_t kv_head = head / (op->heads / op->kv_heads);
    const nb_span *span = nb_reference_span(step, row);
    uint32_t last = step->tokens[row].position;
    uint32_t first = nb_first_key(op, last);
    double sink = op->sinks ? op->sinks[head] : -INFINITY;

    double max_score = sink;
    for (uint32_t position = first; position <= last; position++) {
        nb_cached_head key = {page_of(op, step, span, position), kv_head, position, false};
        max_score = fmax(max_score, score(op, query, key));
    }

    double total = exp(sink - max_score);
    double sums[NB_MAX_HEAD_SIZE] = {0};
    for (uint32_t position = first; position <= last; position++) {
        uint32_t page = page_of(op, step, span, position);
        double weight = exp(score(op, query, (nb_cached_head){page, kv_head, position, false}) - max_score);
        total += weight;
        double value[NB_MAX_HEAD_SIZE];
        nb_reference_read_head(op, (nb_cached_head){page, kv_head, position, true}, value);
        for (size_t i = 0, size = nb_reference_cached_size(op); i < size; i++)
            sums[i] += weight * value[i];
    }
    nb_reference_from_cache_basis(op, sums);

    const float *gates = op->gates ? op->gates + (row * op->heads + head) * op->head_size : NULL;
    for (size_t i = 0; i < op->head_size; i++)
        output[i] = (float)(sums[i] / total * (gates ? nb_reference_sigmoid(gates[i]) : 1));
}

void nb_reference_attention(const nb_attention_op *op, const nb_step *step, uint64_t row) {
    for (uint32_t head = 0; head < op->heads; head++)
        attend(op, step, row, head);
}
