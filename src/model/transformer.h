/* A decoder-only transformer: its settings and weights, and the one forward pass that runs it. */
#ifndef NB_MODEL_TRANSFORMER_H
#define NB_MODEL_TRANSFORMER_H

#include "backend/ops.h"

typedef struct nb_linear {
    nb_packed weight;
    const float *bias; /* may be NULL */
} nb_linear;

typedef struct nb_layer {
    const float *attention_norm;
    nb_linear query, key, value, attention_output;
    uint32_t window; /* 0 for full attention */
    const float *mlp_norm;
    nb_linear gate, up, down;
} nb_layer;

/* Pointers are device memory, but for `layers`. */
typedef struct nb_transformer {
    uint32_t vocabulary;
    uint32_t width;
    uint32_t mlp_width;
    uint32_t heads;
    uint32_t kv_heads;
    uint32_t head_size;
    uint32_t layer_count;
    uint32_t trained_context;
    float epsilon;
    const float *frequencies; /* of rotation, one for each pair of a head */
    nb_packed embedding;
    nb_layer *layers;
    const float *output_norm;
    nb_packed output; /* no data when it is tied to the embedding */
} nb_transformer;

/* Device memory for one step. */
typedef struct nb_activations {
    float *residual, *queries, *keys, *values, *attended, *gate, *up, *angles;
    float *picked_residual, *picked_attended;
    float *logits;
    uint16_t *cache;
} nb_activations;

/* Points all but `logits` and `cache` into `memory`, and returns the bytes used. NULL only measures. */
uint64_t nb_place_activations(const nb_transformer *model, uint32_t tokens, void *memory,
                              nb_activations *activations);
uint64_t nb_kv_page_bytes(const nb_transformer *model);
size_t nb_most_forward_ops(const nb_transformer *model);
/* Returns how many it wrote. */
size_t nb_write_forward_ops(const nb_transformer *model, const nb_activations *activations, nb_op *ops);

#endif
