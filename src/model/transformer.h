/* A decoder-only transformer: its settings and weights. The one forward pass that runs it is in forward/.
 *
 * A layer is a mixer, which moves information between tokens, and then feed-forward branches, which treat
 * each token by itself. Enums name the kind of each. A family is which kinds and optional parts its layers
 * have.
 *
 * Pointers are device memory, but for `layers`. An optional vector is NULL when it is absent. */
#ifndef NB_MODEL_TRANSFORMER_H
#define NB_MODEL_TRANSFORMER_H

#include "backend/ops.h"

/* A matrix and its optional bias. */
typedef struct nb_linear {
    nb_packed weight;  /* has no rows when the layer lacks it */
    const float *bias; /* [experts][rows] */
    /* Optional, and never for experts: column j of `weight` multiplies input column input_order[j]. Matrices
     * that read one input and share this pointer are one launch. */
    const uint32_t *input_order;
} nb_linear;

static inline bool nb_is_present(const nb_linear *linear) {
    return linear->weight.rows != 0;
}

/* ---- Mixers ---- */

typedef enum nb_mixer_kind { NB_MIXER_ATTENTION, NB_MIXER_DELTA } nb_mixer_kind;

/* Causal attention with rotated heads, over a paged KV cache. */
typedef struct nb_attention {
    nb_kv_pool pool;         /* NB_POOL_WINDOW for a sliding layer */
    uint32_t kv_heads;       /* which the model's query heads share */
    uint32_t head_size;      /* of queries, keys and values alike */
    uint32_t rotated_size;   /* the values of a head that turn; the rest are paired up at a frequency of 0 */
    bool unrotated;          /* none turn in this layer */
    uint32_t kv_layer;       /* whose cache it reads: its own, unless it has no `key` */
    float scale;             /* of the scores */
    float softcap;           /* of the scaled scores; 0 for none */
    nb_linear query;         /* always present */
    nb_linear key;           /* absent in a layer that reads another's cache */
    nb_linear value;         /* without it, the keys serve as values too */
    nb_linear gate;          /* optional: the result is multiplied by its sigmoid */
    const float *query_norm; /* optional: [head_size] */
    const float *key_norm;   /* optional: [head_size] */
    const float *sinks;      /* optional: a logit for each head */
} nb_attention;

/* A gated delta net, which keeps a state of one size in place of a KV cache. See nb_delta_op. */
typedef struct nb_delta_net {
    uint32_t key_heads;        /* and query heads */
    uint32_t value_heads;      /* a multiple of that */
    uint32_t key_size;         /* of a head */
    uint32_t value_size;       /* likewise */
    nb_linear inputs;          /* to the queries, keys and values */
    nb_linear gate;            /* has a row for each value */
    nb_linear decay;           /* has a row for each value head */
    nb_linear strength;        /* likewise */
    const float *taps;         /* [NB_DELTA_TAPS][the rows of `inputs`] */
    const float *decay_rates;  /* [value_heads] */
    const float *decay_biases; /* [value_heads] */
    const float *head_norm;    /* [value_size] */
} nb_delta_net;

/* residual += post_norm(output(mix(norm(residual)))), where `kind` says what mixes. */
typedef struct nb_mixer {
    nb_mixer_kind kind;
    const float *norm; /* of its input */
    union {
        nb_attention attention;
        nb_delta_net delta;
    };
    nb_linear output;       /* back to the model's width */
    const float *post_norm; /* optional */
} nb_mixer;

/* ---- Feed-forward branches ---- */

typedef enum nb_branch_kind {
    NB_BRANCH_DENSE,  /* one gated MLP */
    NB_BRANCH_ROUTED, /* a weighted sum of the gated MLPs that a router chooses */
} nb_branch_kind;

/* How a routed branch chooses its experts. */
typedef struct nb_router {
    nb_linear logits;    /* has a row for each expert */
    uint32_t slots;      /* experts that a token goes through */
    nb_gating gating;    /* turns their logits into weights */
    const float *norm;   /* optional: of its input, in place of the branch's */
    const float *scales; /* optional: each multiplies its expert's weight */
} nb_router;

/* down(activation(gate(x)) * up(x)), where x is norm(residual). If routed, each matrix holds all experts. */
typedef struct nb_ffn_branch {
    nb_branch_kind kind;
    const float *norm;      /* of its input */
    nb_linear gate;         /* to the hidden width */
    nb_linear up;           /* to the hidden width */
    nb_linear down;         /* back to the model's width */
    nb_router router;       /* for NB_BRANCH_ROUTED */
    const float *post_norm; /* optional: of its own result, before the sum */
} nb_ffn_branch;

enum { NB_MAX_BRANCHES = 2 };

/* residual += post_norm(the sum of the branches). All branches read the same residual. */
typedef struct nb_feed_forward {
    nb_ffn_branch branches[NB_MAX_BRANCHES]; /* in the order that they are summed */
    uint32_t branch_count;                   /* at least 1 */
    const float *post_norm;                  /* optional */
} nb_feed_forward;

static inline const nb_ffn_branch *nb_last_branch(const nb_feed_forward *feed_forward) {
    return &feed_forward->branches[feed_forward->branch_count - 1];
}

/* ---- Layers ---- */

/* residual += post_norm(output(activation(gate(residual)) * the layer's slice of the token's embeddings)). */
typedef struct nb_layer_embedding {
    nb_linear gate;         /* to the slice's width */
    nb_linear output;       /* back to the model's width */
    const float *post_norm; /* present whenever the others are */
} nb_layer_embedding;

/* The parts run in this order, and each adds to the residual stream. */
typedef struct nb_layer {
    nb_mixer mixer;
    nb_feed_forward feed_forward;
    nb_layer_embedding embedding; /* only if the model has a layer_embedding_width */
    float output_scale;           /* of the whole stream, applied by the layer's last post-norm */
} nb_layer;

/* There is a rotation for the layers of each KV pool, and one that turns nothing. */
enum { NB_NO_ROTATION = NB_POOLS, NB_ROTATIONS };

/* A rotary embedding. */
typedef struct nb_rotation {
    const float *frequencies;      /* [pairs], in radians for each position */
    const float *long_frequencies; /* optional: those of a session whose context is past `short_context` */
    uint32_t pairs;                /* 0 if no layer uses it */
    float magnitude;               /* multiplies the cosines and sines of the pairs that turn */
} nb_rotation;

/* What a model makes of its last state. */
typedef enum nb_head {
    NB_HEAD_VOCABULARY,
    NB_HEAD_YES_NO, /* a reranker's two logits */
    NB_HEAD_NONE,   /* the state itself, before the last norm; every model can give it */
} nb_head;

enum { NB_HEAD_OPS = 4 }; /* the last of the forward pass */

/* A whole model, as a family file describes it. */
typedef struct nb_transformer {
    uint32_t vocabulary;                  /* rows of the embedding */
    uint32_t width;                       /* of the residual stream */
    uint32_t heads;                       /* of queries, in each attention layer */
    uint32_t layer_count;                 /* of `layers` */
    uint32_t trained_context;             /* in tokens */
    uint32_t short_context;               /* LongRoPE's original context; otherwise 0 */
    uint32_t window;                      /* keys that a token sees in a sliding layer */
    float epsilon;                        /* of every RMS norm */
    float query_growth;                   /* Llama 4's scaling of the queries: see nb_attention_op */
    uint32_t growth_period;               /* likewise */
    nb_glu glu;                           /* the activation of every branch */
    bool split_halves;                    /* how a head's values pair up: see nb_attention_op */
    bool normalizes_values;               /* attention's values get an RMS norm with no weights */
    nb_rotation rotations[NB_ROTATIONS];  /* see NB_NO_ROTATION */
    nb_packed embedding;                  /* [vocabulary][width] */
    float embedding_scale;                /* multiplies a token's row of that */
    uint32_t layer_embedding_width;       /* of one layer's slice; 0 without per-layer embeddings */
    nb_linear layer_embedding_projection; /* from the token's embedding to all layers' slices */
    const float *layer_embedding_norm;    /* of each such slice */
    nb_layer *layers;                     /* in host memory */
    const float *output_norm;             /* before the head */
    nb_packed output;                     /* has no rows when it is tied to the embedding */
    float logit_scale;                    /* multiplies the logits */
    float softcap;                        /* of the logits; 0 for none */
    nb_head head;                         /* what `output` gives */
} nb_transformer;

/* Some consecutive layers. */
typedef struct nb_layers {
    uint32_t first;
    uint32_t end;
} nb_layers;

static inline nb_layers nb_all_layers(const nb_transformer *model) {
    return (nb_layers){0, model->layer_count};
}

static inline uint32_t nb_head_width(const nb_transformer *model, nb_head head) {
    switch (head) {
    case NB_HEAD_VOCABULARY: return model->vocabulary;
    case NB_HEAD_YES_NO: return 2;
    default: return model->width;
    }
}

/* GGUF's numbers for "pooling_type". */
enum { NB_POOLING_NONE, NB_POOLING_MEAN, NB_POOLING_CLS, NB_POOLING_LAST, NB_POOLING_RANK };

#endif
