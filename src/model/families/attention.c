/* The tensors of an attention layer. */
#include "model/families/family.h"

/* Q, K or V. */
typedef struct projection {
    const char *name;
    uint32_t heads;
    uint32_t first_head; /* in the fused tensor */
    bool is_rotated;
} projection;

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

static void want_projection(nb_loader *loader, const nb_transformer *model, int index,
                            const nb_attention *attention, projection part, nb_linear *linear) {
    uint32_t size = attention->head_size;
    uint32_t count = part.heads * size;
    bool is_fused = nb_find_weight(loader, index, "attn_qkv") != NULL;
    bool is_reordered = part.is_rotated && attention->rotated_size < size;
    if (!is_fused && !is_reordered) {
        nb_want_linear(loader, index, part.name, nb_shape(count, model->width), linear);
        return;
    }
    uint32_t *rows = nb_row_range(loader, is_fused ? part.first_head * size : 0, count);
    for (uint32_t i = 0; rows && is_reordered && i < count; i++)
        rows[i] = rows[i] - i % size + stored_place(attention, i % size);
    uint32_t stored_rows = is_fused ? (model->heads + 2 * attention->kv_heads) * size : count;
    nb_want_rows(loader, index, is_fused ? "attn_qkv" : part.name, nb_shape(stored_rows, model->width), rows,
                 count, linear);
}

void nb_want_queries(nb_loader *loader, const nb_transformer *model, int index, nb_mixer *mixer) {
    nb_attention *attention = &mixer->attention;
    projection queries = {"attn_q", model->heads, 0, true};
    nb_want_vector(loader, index, "attn_norm", model->width, &mixer->norm);
    want_projection(loader, model, index, attention, queries, &attention->query);
    nb_want_linear(loader, index, "attn_output", nb_shape(model->width, model->heads * attention->head_size),
                   &mixer->output);
}

void nb_want_keys(nb_loader *loader, const nb_transformer *model, int index, nb_attention *attention) {
    projection keys = {"attn_k", attention->kv_heads, model->heads, true};
    want_projection(loader, model, index, attention, keys, &attention->key);
}

void nb_want_values(nb_loader *loader, const nb_transformer *model, int index, nb_attention *attention) {
    projection values = {"attn_v", attention->kv_heads, model->heads + attention->kv_heads, false};
    want_projection(loader, model, index, attention, values, &attention->value);
}

void nb_want_attention(nb_loader *loader, const nb_transformer *model, int index, nb_mixer *mixer) {
    nb_want_queries(loader, model, index, mixer);
    nb_want_keys(loader, model, index, &mixer->attention);
    nb_want_values(loader, model, index, &mixer->attention);
}

void nb_want_head_norms(nb_loader *loader, int index, nb_attention *attention) {
    nb_want_vector(loader, index, "attn_q_norm", attention->head_size, &attention->query_norm);
    if (nb_is_present(&attention->key))
        nb_want_vector(loader, index, "attn_k_norm", attention->head_size, &attention->key_norm);
}
