/* The tensors of an attention layer. */
#include "model/families/family.h"

typedef enum projection { QUERIES, GATES, KEYS, VALUES } projection;

/* Where a projection's heads are stored. All of these count heads. */
typedef struct stored_heads {
    const char *name; /* of the tensor */
    uint32_t total;   /* in that */
    uint32_t first;
    uint32_t step;
    uint32_t count;
} stored_heads;

/* With a partial rotation, a stored head has the two halves that turn and then the values that do not. Back
 * ends pair the halves of a whole head, so each of those takes half of both kinds. Q and K are reordered
 * alike, which leaves their products as they were. */
static uint32_t stored_place(const nb_attention *attention, uint32_t place) {
    uint32_t pairs = attention->head_size / 2;
    uint32_t turning = attention->rotated_size / 2;
    uint32_t half = place / pairs;
    uint32_t pair = place % pairs;
    if (pair < turning)
        return half * turning + pair;
    return 2 * turning + half * (pairs - turning) + pair - turning;
}

static stored_heads find_heads(const nb_loader *loader, const nb_transformer *model, int index,
                               const nb_attention *attention, projection part, bool gated) {
    uint32_t query_step = gated ? 2 : 1;
    uint32_t queries = query_step * model->heads;
    uint32_t keys = attention->kv_heads;
    const stored_heads apart[] = {
        [QUERIES] = {"attn_q", queries, 0, query_step, model->heads},
        [GATES] = {"attn_q", queries, 1, query_step, model->heads},
        [KEYS] = {"attn_k", keys, 0, 1, keys},
        [VALUES] = {"attn_v", keys, 0, 1, keys},
    };
    const uint32_t fused_starts[] = {[KEYS] = queries, [VALUES] = queries + keys};
    stored_heads heads = apart[part];
    if (nb_find_weight(loader, index, "attn_qkv")) {
        heads.name = "attn_qkv";
        heads.total = queries + 2 * keys;
        heads.first += fused_starts[part];
    }
    return heads;
}

static void want_projection(nb_loader *loader, const nb_transformer *model, int index,
                            const nb_attention *attention, projection part, bool gated, nb_linear *linear) {
    stored_heads heads = find_heads(loader, model, index, attention, part, gated);
    uint32_t size = attention->head_size;
    nb_packed whole = nb_shape(heads.total * size, model->width);
    bool is_reordered = (part == QUERIES || part == KEYS) && attention->rotated_size < size;
    if (heads.count == heads.total && !is_reordered) {
        nb_want_linear(loader, index, heads.name, whole, linear);
        return;
    }
    uint32_t count = heads.count * size;
    uint32_t *rows = nb_row_range(loader, 0, count);
    for (uint32_t i = 0; rows && i < count; i++) {
        uint32_t head = heads.first + i / size * heads.step;
        rows[i] = head * size + (is_reordered ? stored_place(attention, i % size) : i % size);
    }
    nb_want_rows(loader, index, heads.name, whole, rows, count, linear);
}

static void want_queries(nb_loader *loader, const nb_transformer *model, int index, bool gated,
                         nb_mixer *mixer) {
    nb_attention *attention = &mixer->attention;
    nb_want_vector(loader, index, "attn_norm", model->width, &mixer->norm);
    want_projection(loader, model, index, attention, QUERIES, gated, &attention->query);
    nb_want_linear(loader, index, "attn_output", nb_shape(model->width, model->heads * attention->head_size),
                   &mixer->output);
}

void nb_want_queries(nb_loader *loader, const nb_transformer *model, int index, nb_mixer *mixer) {
    want_queries(loader, model, index, false, mixer);
}

void nb_want_keys(nb_loader *loader, const nb_transformer *model, int index, nb_attention *attention) {
    want_projection(loader, model, index, attention, KEYS, false, &attention->key);
}

void nb_want_values(nb_loader *loader, const nb_transformer *model, int index, nb_attention *attention) {
    want_projection(loader, model, index, attention, VALUES, false, &attention->value);
}

void nb_want_attention(nb_loader *loader, const nb_transformer *model, int index, nb_mixer *mixer) {
    nb_want_queries(loader, model, index, mixer);
    nb_want_keys(loader, model, index, &mixer->attention);
    nb_want_values(loader, model, index, &mixer->attention);
}

void nb_want_gated_attention(nb_loader *loader, const nb_transformer *model, int index, nb_mixer *mixer) {
    nb_attention *attention = &mixer->attention;
    want_queries(loader, model, index, true, mixer);
    want_projection(loader, model, index, attention, GATES, true, &attention->gate);
    want_projection(loader, model, index, attention, KEYS, true, &attention->key);
    want_projection(loader, model, index, attention, VALUES, true, &attention->value);
}

/* Its weights follow the rows of Q and K. */
static void want_head_norm(nb_loader *loader, int index, const char *name, const nb_attention *attention,
                           const float **norm) {
    uint32_t size = attention->head_size;
    float *weights = nb_want_vector(loader, index, name, size, norm);
    if (!weights || attention->rotated_size == size)
        return;
    float stored[NB_MAX_HEAD_SIZE];
    memcpy(stored, weights, size * sizeof *weights);
    for (uint32_t i = 0; i < size; i++)
        weights[i] = stored[stored_place(attention, i)];
}

void nb_want_head_norms(nb_loader *loader, int index, nb_attention *attention) {
    want_head_norm(loader, index, "attn_q_norm", attention, &attention->query_norm);
    if (nb_is_present(&attention->key))
        want_head_norm(loader, index, "attn_k_norm", attention, &attention->key_norm);
}
