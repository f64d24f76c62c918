/* A decoder-only transformer: its settings and weights, and the one forward pass that runs it. A family is
 * which of the optional parts its layers have. */
#ifndef NB_MODEL_TRANSFORMER_H
#define NB_MODEL_TRANSFORMER_H

#include "backend/ops.h"

typedef struct nb_linear {
    nb_packed weight; /* has no rows when the layer lacks it */
    const float *bias;
} nb_linear;

typedef struct nb_mlp {
    nb_linear gate, up, down;
    nb_linear router; /* makes it a mixture of experts */
    uint32_t slots;
    nb_gating gating;
} nb_mlp;

typedef struct nb_layer {
    nb_kv_pool pool; /* NB_POOL_WINDOW for a sliding layer */
    uint32_t kv_heads;
    uint32_t head_size;
    uint32_t kv_layer; /* whose cache it reads: its own, unless it has no `key` */
    float attention_scale;
    const float *attention_norm;
    nb_linear query, key, value; /* without `value`, the keys serve as values too */
    const float *query_norm, *key_norm, *sinks;
    nb_linear attention_output;
    const float *post_attention_norm;

    const float *mlp_norm;
    nb_mlp mlp, shared_expert;
    const float *post_mlp_norm;

    nb_linear embedding_gate, embedding_output; /* for the layer's own slice of the token's embeddings */
    const float *post_embedding_norm;
    float output_scale; /* applied by the layer's last post-norm */
} nb_layer;

typedef struct nb_rotation {
    const float *frequencies;
    uint32_t pairs; /* 0 if no layer uses it */
    float magnitude;
} nb_rotation;

/* What a model makes of its last state. */
typedef enum nb_head {
    NB_HEAD_VOCABULARY,
    NB_HEAD_YES_NO, /* a reranker's two logits */
    NB_HEAD_NONE,   /* the state itself, before the last norm; every model can give it */
} nb_head;

enum { NB_HEAD_OPS = 4 }; /* the last of the forward pass */

/* Pointers are device memory, but for `layers`. Optional vectors are NULL when absent. */
typedef struct nb_transformer {
    uint32_t vocabulary;
    uint32_t width;
    uint32_t heads;
    uint32_t layer_count;
    uint32_t trained_context;
    uint32_t window;
    float epsilon;
    nb_glu glu;
    bool split_halves;
    bool normalizes_values;
    nb_rotation rotations[NB_POOLS];
    nb_packed embedding;
    float embedding_scale;
    uint32_t layer_embedding_width; /* 0 without per-layer embeddings */
    nb_linear layer_embedding_projection;
    const float *layer_embedding_norm;
    nb_layer *layers;
    const float *output_norm;
    nb_packed output; /* has no rows when it is tied to the embedding */
    float softcap;
    nb_head head;
} nb_transformer;

static inline uint32_t nb_head_width(const nb_transformer *model, nb_head head) {
    return head == NB_HEAD_VOCABULARY ? model->vocabulary : head == NB_HEAD_YES_NO ? 2 : model->width;
}

/* GGUF's numbers for "pooling_type". */
enum { NB_POOLING_NONE, NB_POOLING_MEAN, NB_POOLING_CLS, NB_POOLING_LAST, NB_POOLING_RANK };

/* Device memory for one step. */
typedef struct nb_activations {
    float *residual, *queries, *keys, *values, *attended, *gate, *up, *angles[NB_POOLS];
    float *branch; /* a result on its way to a norm, or the input of two mixtures */
    float *router_logits, *route_weights, *routes;
    float *layer_embeddings; /* each token's row of the table, put there by the caller */
    float *picked_residual, *picked_attended, *picked_embeddings;
    float *logits;
    nb_candidate *candidates;
    float *logprobs;
    const nb_draw *draws;
    uint32_t *overflow;
    uint16_t *caches[NB_POOLS];
} nb_activations;

/* Points all before `logits` into `memory`, and returns the bytes used. NULL only measures. */
uint64_t nb_place_activations(const nb_transformer *model, uint32_t tokens, void *memory,
                              nb_activations *activations);
uint64_t nb_kv_page_bytes(const nb_transformer *model, nb_kv_pool pool);
size_t nb_max_forward_ops(const nb_transformer *model);

typedef struct nb_forward {
    size_t count;
    /* Where the layers start that only read earlier layers' caches, or 0. The operations from there on need a
     * step whose tokens are all outputs. */
    size_t split;
} nb_forward;

nb_forward nb_write_forward_ops(const nb_transformer *model, const nb_activations *activations, nb_op *ops);

#endif
