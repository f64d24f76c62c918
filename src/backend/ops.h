/* The operations that a back end runs. A model's forward pass is a flat list of them, and each public
 * kernel is a list of one. All pointers are device memory, and all shapes have been checked. */
#ifndef NB_BACKEND_OPS_H
#define NB_BACKEND_OPS_H

#include "quant/rows.h"

#include <float.h>
#include <math.h>

enum {
    NB_DEVICE_ALIGNMENT = 256,
    NB_PAGE_TOKENS = 32,
    NB_SPAN_TOKENS = 16,
    NB_MAX_HEAD_SIZE = 512,
    NB_MAX_SLOTS = 64,
    NB_MAX_ROUTED_EXPERTS = 1024,
    NB_MAX_PROJECTIONS = 4,
    NB_MAX_CANDIDATES = 128,
    NB_MAX_DELTA_HEAD_SIZE = 256,
    NB_DELTA_TAPS = 4,
};

/* KV pages come from two pools: one for layers that see the whole context, and one for those with a window,
 * whose old pages are given back. */
typedef enum nb_kv_pool { NB_POOL_FULL, NB_POOL_WINDOW, NB_POOLS } nb_kv_pool;

/* Weights of one layout, in the back end's own order. */
typedef struct nb_packed {
    nb_layout layout;
    uint32_t rows;
    uint32_t columns;
    uint32_t experts;
    void *data;
} nb_packed;

/* How coarsely a back end may round the inputs of quantized weights. */
typedef enum nb_precision {
    NB_16_BIT,
    NB_8_BIT_IF_CLOSE, /* but not for a row that this would move by more than the promised error */
    NB_8_BIT,
} nb_precision;

typedef struct nb_operand {
    const void *data;
    nb_type type;
    const float *norm; /* if set, each row is RMS-normalised and multiplied by this */
    float epsilon;
    nb_precision precision;
} nb_operand;

typedef struct nb_projection {
    nb_packed matrix;
    const float *bias; /* [experts][rows], or NULL */
    void *output;
} nb_projection;

typedef enum nb_activation {
    NB_NO_ACTIVATION,
    NB_SILU,
    NB_GELU,    /* in its tanh form */
    NB_CLAMPED, /* gate = min(gate, limit); gate * sigmoid(1.702 gate) * (clamp(up, limit) + 1) */
} nb_activation;

/* The first projection's output becomes activation(gate) * up, for the product that follows to read. `up`
 * is the second projection, whose output is scratch, or if there is none it is read from `ups`. */
typedef struct nb_glu {
    nb_activation activation;
    float limit;
    const float *ups;
    uint32_t up_stride;
} nb_glu;

#define NB_GELU_LINEAR 1.59576912F /* gelu(x) = x * sigmoid(x * (LINEAR + CUBIC x^2)) */
#define NB_GELU_CUBIC 0.0713548163F
#define NB_CLAMPED_SLOPE 1.702F

/* output = cap(alpha * (matrix . input) + bias), for each projection of one input. */
typedef struct nb_product_op {
    nb_operand input;
    nb_projection projections[NB_MAX_PROJECTIONS];
    uint32_t projection_count;
    nb_type output_type;
    float alpha;
    float softcap;
    bool accumulate; /* add to the output: the residual connection */
    bool in_place;   /* the matrix is not packed: see nb_backend's selects_in_place */
    nb_glu glu;
} nb_product_op;

/* A product, through the experts that each row is routed to. */
typedef struct nb_experts_op {
    nb_product_op product;
    uint32_t slots;
    const uint32_t *experts; /* [rows][slots] */
    const float *weights;    /* if set, the slots are weighted and summed, in order */
    bool input_per_slot;
} nb_experts_op;

typedef enum nb_gating {
    NB_SOFTMAX_OF_CHOSEN,
    NB_SOFTMAX_OF_ALL,
    NB_SIGMOID,
} nb_gating;

/* Chooses the largest logits, the lower index first among equals, and gives them weights. */
typedef struct nb_route_op {
    const float *logits; /* [rows][count] */
    uint32_t count;
    uint32_t slots;
    nb_gating gating;
    uint32_t *experts;
    float *weights;
    const float *scales; /* if set, [count]: each multiplies its expert's weight */
} nb_route_op;

/* output = (output * kept + norm(input) * weight) * scale, with the RMS norm over each `width` values. If
 * `kept` is 0, the output is not read. */
typedef struct nb_norm_op {
    const float *input;
    const float *weight;
    float epsilon;
    uint32_t width;
    uint32_t parts; /* runs of `width` in a row */
    float kept;
    float scale;
    float *output;
} nb_norm_op;

typedef struct nb_expand_op {
    nb_rows source; /* one expert */
    bool ocp_scales;
    nb_type output_type;
    void *output;
} nb_expand_op;

typedef struct nb_gather_op {
    const uint8_t *table;
    uint32_t rows;
    uint32_t width;
    uint32_t flip; /* a value is (nibble ^ flip) - 8 */
    float scale;   /* used when there are no `scales` */
    const void *scales;
    nb_type scale_type;
    uint32_t scale_block;
    const uint32_t *ids;
    uint32_t first_column;
    uint32_t columns;
    nb_type output_type;
    void *output;
} nb_gather_op;

typedef struct nb_embed_op {
    nb_packed table;
    float scale;
    float *output;
} nb_embed_op;

/* The cosine and sine of each token's position times each frequency, once for all layers. */
typedef struct nb_angles_op {
    const float *frequencies;
    uint32_t pairs;
    float magnitude; /* multiplies both, but for a pair whose frequency is 0, which stays as it is */
    float *output;   /* [tokens][pairs][2] */
} nb_angles_op;

/* cache_codes.h defines the last two. */
typedef enum nb_cache_type { NB_CACHE_F16, NB_CACHE_Q8, NB_CACHE_Q4, NB_CACHE_TYPES } nb_cache_type;

/* A layer's part of a KV page is nb_page_head_bytes for each KV head: keys, then values. The order inside
 * those is the back end's own. */
typedef struct nb_attention_op {
    uint32_t heads;
    uint32_t kv_heads;
    uint32_t head_size;
    uint32_t window; /* keys that a token sees, itself included; 0 for all */
    float scale;
    float softcap;      /* a scaled score s becomes softcap * tanh(s / softcap); 0 for none */
    float query_growth; /* see nb_query_gain; 0 for none */
    uint32_t growth_period;
    const float *angles;
    float *queries;
    const float *keys; /* NULL for a layer that reads another's cache */
    const float *values;
    nb_cache_type cache_type;
    uint16_t *cache;      /* this layer's part of page 0 */
    uint64_t page_stride; /* in uint16_t, whatever the type */
    float *output;
    bool split_halves;       /* pair i of a head is values i and i + size / 2, not 2i and 2i + 1 */
    const float *query_norm; /* these two may be NULL */
    const float *key_norm;
    bool normalizes_values;
    float epsilon;
    const float *sinks; /* if set, a logit for each head that joins the softmax and adds no value */
    uint32_t *overflow; /* set to 1 if a head that the back end narrows is past f16's range; never cleared */
    const float *gates; /* if set, of the output's shape: that is multiplied by their sigmoids */
} nb_attention_op;

#define NB_DELTA_LENGTH_EPSILON 1e-6F /* added to the squared length of a query or a key */

/* A gated delta net. A token's inputs pass through a causal convolution, each channel by itself, and a SiLU.
 * Queries and keys are then scaled to length 1, and queries by key_size ^ -0.5 too. Value head h uses key
 * head h % key_heads, and keeps a matrix S of [key_size][value_size]:
 *
 *     S *= exp(decay_rate * softplus(decay + decay_bias))
 *     S += k (sigmoid(strength) * (v - k S))
 *     output = rms_norm(q S) * norm * silu(gate)
 *
 * A layer's part of a state is f32: each value head's S, at the padded sizes, and then NB_DELTA_TAPS rows of
 * past inputs. The order inside both is the back end's own. At position 0 a state counts as zeros, whatever
 * it holds. */
typedef struct nb_delta_op {
    uint32_t key_heads;
    uint32_t value_heads; /* a multiple of that */
    uint32_t key_size;
    uint32_t value_size;
    const float *inputs;       /* [tokens][channels]: all queries, then all keys, then all values */
    const float *gates;        /* [tokens][value_heads][value_size] */
    const float *decays;       /* [tokens][value_heads] */
    const float *strengths;    /* [tokens][value_heads] */
    const float *taps;         /* [NB_DELTA_TAPS][channels]; the last row is for the token itself */
    const float *decay_rates;  /* [value_heads], negative */
    const float *decay_biases; /* [value_heads] */
    const float *norm;         /* [value_size] */
    float epsilon;
    float *state;          /* this layer's part of state 0 */
    uint64_t state_stride; /* in values */
    float *output;         /* [tokens][value_heads][value_size] */
} nb_delta_op;

typedef enum nb_picked { NB_OUTPUT_ROWS, NB_ALL_ROWS } nb_picked;

typedef struct nb_pick_op {
    const float *input;
    float *output;
    uint32_t width;
    uint32_t input_stride;
    nb_picked picked;
    const uint32_t *columns; /* if set, output column j is input column columns[j] */
} nb_pick_op;

typedef struct nb_candidate {
    int32_t token;
    float logit;
} nb_candidate;

/* Each row's logits of the highest nb_rank, descending, the lower token first among equals. A step's
 * `candidates` is at most `width`; when it is 0, as it is whenever ids are selected, nothing is done. */
typedef struct nb_top_op {
    const float *logits;
    uint32_t width;
    nb_candidate *output; /* [rows][shape.candidates] */
} nb_top_op;

/* Each row's selected logits, less the log of the sum of all its logits' exponentials. A NaN among them makes
 * the whole row NaN. Nothing is done unless the step asks for `logprobs`. */
typedef struct nb_logprobs_op {
    const float *logits;
    uint32_t width;
    float *output; /* [rows][shape.selected] */
} nb_logprobs_op;

/* The logit of a token that is masked out. It is finite, as any other is taken for damage. */
#define NB_BANNED (-FLT_MAX)

/* A change to one logit, before the filters see it. */
typedef struct nb_logit_edit {
    int32_t token;
    float bias;      /* added first; NB_BANNED masks the token out */
    float penalty;   /* then divides a positive logit, and multiplies any other */
    float deduction; /* is taken off last */
    float original;  /* room for a back end to keep the logit as it was */
} nb_logit_edit;

/* How one row's token is picked. The order is llama.cpp's, so that settings carry over: edits, the mask,
 * top_k, top_p, min_p, and the temperature last. */
typedef struct nb_sampling {
    uint32_t first_edit; /* among the operation's; no two of a row's name one token */
    uint32_t edit_count;
    uint32_t top_k;  /* under the row's width; 1 picks the likeliest, and 0 is no limit */
    float top_p;     /* 1 for no limit */
    float log_min_p; /* above NB_BANNED / 2 */
    float inverse_temperature;
    uint32_t seed;
    int32_t given_token; /* is picked whatever the logits, to get its logprob; or -1 */
    uint32_t wants_log_total;
    uint32_t mask; /* which of the operation's, counting from 1; or 0 for none */
} nb_sampling;

/* A mask has bit `token % 32` of word `token / 32` set for each token that may be picked. */
NB_INLINE uint32_t nb_mask_words(uint32_t width) {
    return (width + 31) / 32;
}

NB_INLINE bool nb_mask_allows(const uint32_t *mask, uint32_t token) {
    return mask[token / 32] >> token % 32 & 1;
}

/* Initialises one that picks the likeliest token. */
#define NB_GREEDY_SAMPLING                                                                                   \
    { .top_k = 1, .top_p = 1, .given_token = -1 }

/* Picks a token from each row, by the method of backend/sample.h. A pick has the token's logit from before
 * the edits. If any logit is not finite, the pick is such a one. Nothing is done unless the step has
 * `sample_candidates`. */
typedef struct nb_sample_op {
    float *logits; /* a back end may make the edits in place */
    uint32_t width;
    const nb_sampling *samplings; /* one for each row */
    nb_logit_edit *edits;
    nb_candidate *picks;
    float *log_totals; /* a row's log of the sum of exponentials before the edits, if it wants that */
    const uint32_t *masks;
} nb_sample_op;

typedef enum nb_op_kind {
    NB_OP_LINEAR,     /* product */
    NB_OP_LOGITS,     /* product: only the step's selected rows of the matrix, if nb_op_selected */
    NB_OP_NORM,       /* norm */
    NB_OP_ROUTE,      /* route */
    NB_OP_EXPERTS,    /* experts */
    NB_OP_EXPAND,     /* expand */
    NB_OP_GATHER,     /* gather */
    NB_OP_EMBED,      /* embed */
    NB_OP_ANGLES,     /* angles */
    NB_OP_ROPE_STORE, /* attention: normalises and rotates the heads, and writes the cache */
    NB_OP_ATTENTION,  /* attention: always follows the ROPE_STORE, and may do that one's work instead */
    NB_OP_DELTA,      /* delta */
    NB_OP_PICK_ROWS,  /* pick: copies rows */
    NB_OP_TOP_K,      /* top */
    NB_OP_LOGPROBS,   /* logprobs */
    NB_OP_SAMPLE,     /* sample */
} nb_op_kind;

typedef struct nb_op {
    nb_op_kind kind;
    bool outputs_only; /* runs on the step's outputs, not on all its tokens */
    union {
        nb_product_op product;
        nb_norm_op norm;
        nb_route_op route;
        nb_experts_op experts;
        nb_expand_op expand;
        nb_gather_op gather;
        nb_embed_op embed;
        nb_angles_op angles;
        nb_attention_op attention;
        nb_delta_op delta;
        nb_pick_op pick;
        nb_top_op top;
        nb_logprobs_op logprobs;
        nb_sample_op sample;
    };
} nb_op;

typedef struct nb_step_token {
    uint32_t id;
    uint32_t position;
    uint32_t pages[NB_POOLS];
} nb_step_token;

/* Up to NB_SPAN_TOKENS consecutive tokens of one sequence. A sequence's spans are together and in order, and
 * any of them may be short. */
typedef struct nb_span {
    uint32_t first_token;
    uint32_t tokens;
    uint32_t first_position;
    int32_t page_tables[NB_POOLS]; /* the sequence's page i is the step's pages[page_table + i] */
    uint32_t state;                /* the sequence's own, which the step changes in place */
    /* Gets a copy of that as it is after this span. It is `state` itself if none is wanted, as in a
     * sequence's last span. */
    uint32_t saved_state;
} nb_span;

typedef struct nb_step_shape {
    uint32_t tokens;
    uint32_t outputs;
    uint32_t spans;
    uint32_t sequences;
    uint32_t longest_span; /* or more; 1 only if each sequence has one token */
    uint32_t selected;
    uint32_t candidates;
    uint32_t sample_candidates; /* the largest of the rows' nb_listed_candidates; 0 for no sampling */

    /* These are 0 or 1, and not bools, since shapes are compared as bytes. */
    uint32_t logprobs;
    uint32_t prepares_rows; /* some row has edits or a mask, or wants its log total */
    uint32_t draws;         /* some row's pick is not simply its likeliest; else the samplings are not read */
} nb_step_shape;

/* What changes between runs. A program sees the same addresses in all steps of one shape, so a GPU can
 * replay the launches that it recorded for an earlier one. */
typedef struct nb_step {
    nb_step_shape shape;
    const nb_step_token *tokens;
    const nb_span *spans;
    const uint32_t *pages;
    const uint32_t *output_rows;
    const uint32_t *selected;
    const nb_span *host_spans;   /* a copy in host memory, for planning the work */
    const uint32_t *first_spans; /* of each sequence, and then the number of spans */
} nb_step;

NB_INLINE nb_packed nb_packed_shape(const nb_rows *rows) {
    nb_packed shape = {nb_facts(rows->type).layout, rows->rows, rows->columns, rows->experts, NULL};
    return shape;
}

NB_INLINE uint32_t nb_op_rows(const nb_op *op, const nb_step_shape *shape) {
    return op->outputs_only ? shape->outputs : shape->tokens;
}

/* How many rows of its matrix an operation selects; 0 if it takes all. */
NB_INLINE uint32_t nb_op_selected(const nb_op *op, const nb_step_shape *shape) {
    return op->kind == NB_OP_LOGITS && !shape->logprobs ? shape->selected : 0;
}

/* Workspace for the results of `rows` rows' routes, if they are to be summed. What follows stays aligned. */
NB_INLINE uint64_t nb_route_result_bytes(const nb_experts_op *op, uint64_t rows) {
    uint64_t results = op->weights ? rows * op->slots * op->product.projections[0].matrix.rows : 0;
    return nb_round_up(results * sizeof(float), NB_DEVICE_ALIGNMENT);
}

/* The product that gives each route's result: to `results` if they are then to be summed. */
NB_INLINE nb_product_op nb_route_product(const nb_experts_op *op, float *results) {
    nb_product_op product = op->product;
    if (op->weights) {
        product.projections[0].output = results;
        product.output_type = NB_F32;
        product.accumulate = false;
    }
    return product;
}

NB_INLINE void nb_sum_slots(const nb_experts_op *op, const float *results, uint64_t row, uint64_t column) {
    const nb_projection *projection = &op->product.projections[0];
    float sum = 0;
    for (uint64_t route = row * op->slots; route < (row + 1) * op->slots; route++)
        sum += op->weights[route] * results[route * projection->matrix.rows + column];
    uint64_t at = row * projection->matrix.rows + column;
    nb_store_float(op->product.output_type, projection->output, at,
                   op->product.accumulate ? ((float *)projection->output)[at] + sum : sum);
}

NB_INLINE uint32_t nb_padded_head_size(uint32_t head_size) {
    uint32_t padded = 32;
    while (padded < head_size)
        padded *= 2;
    return padded;
}

NB_INLINE nb_kv_pool nb_pool_of(const nb_attention_op *op) {
    return op->window ? NB_POOL_WINDOW : NB_POOL_FULL;
}

/* Errors in keys cost far more than errors in values, so q4 gives them a fifth bit. */
NB_INLINE uint32_t nb_key_bits(nb_cache_type type) {
    return type == NB_CACHE_Q4 ? 5 : type == NB_CACHE_Q8 ? 8 : 16;
}

NB_INLINE uint32_t nb_value_bits(nb_cache_type type) {
    return type == NB_CACHE_Q4 ? 4 : nb_key_bits(type);
}

/* One KV head's part of a page: a multiple of 64 bytes. */
NB_INLINE uint32_t nb_page_head_bytes(nb_cache_type type, uint32_t head_size) {
    uint32_t code_bytes = nb_padded_head_size(head_size) * (nb_key_bits(type) + nb_value_bits(type)) / 8;
    uint32_t factor_bytes = type == NB_CACHE_F16 ? 0 : 3 * sizeof(uint16_t); /* two scales and a share */
    return NB_PAGE_TOKENS * (code_bytes + factor_bytes);
}

/* One head's keys in a page. Its values follow. */
NB_INLINE uint16_t *nb_page_keys(const nb_attention_op *op, uint64_t page, uint32_t kv_head) {
    return op->cache + page * op->page_stride +
           (uint64_t)kv_head * (nb_page_head_bytes(op->cache_type, op->head_size) / sizeof(uint16_t));
}

NB_INLINE uint32_t nb_delta_channels(const nb_delta_op *op) {
    return 2 * op->key_heads * op->key_size + op->value_heads * op->value_size;
}

/* The room for one value head's matrix. */
NB_INLINE uint32_t nb_delta_matrix_values(const nb_delta_op *op) {
    return nb_padded_head_size(op->key_size) * nb_padded_head_size(op->value_size);
}

/* A layer's part of a state. What follows it stays aligned. */
NB_INLINE uint64_t nb_delta_state_values(const nb_delta_op *op) {
    uint64_t matrices = (uint64_t)op->value_heads * nb_delta_matrix_values(op);
    uint64_t past_inputs = (uint64_t)NB_DELTA_TAPS * nb_delta_channels(op);
    return matrices + nb_round_up(past_inputs, NB_DEVICE_ALIGNMENT / sizeof(float));
}

NB_INLINE float *nb_delta_matrix(const nb_delta_op *op, uint64_t state, uint32_t head) {
    return op->state + state * op->state_stride + (uint64_t)head * nb_delta_matrix_values(op);
}

NB_INLINE float *nb_delta_past_inputs(const nb_delta_op *op, uint64_t state) {
    return nb_delta_matrix(op, state, op->value_heads);
}

/* What the queries at a position are multiplied by, which keeps attention sharp over a long context. */
NB_INLINE float nb_query_gain(const nb_attention_op *op, uint32_t position) {
    if (op->query_growth == 0)
        return 1;
    uint32_t periods = position / op->growth_period;
    return 1 + op->query_growth * logf((float)periods + 1);
}

NB_INLINE float nb_pair_magnitude(const nb_angles_op *op, uint64_t pair) {
    return op->frequencies[pair] == 0 ? 1 : op->magnitude;
}

NB_INLINE uint32_t nb_first_key(const nb_attention_op *op, uint32_t position) {
    return op->window && position >= op->window ? position + 1 - op->window : 0;
}

/* Logits that are not finite rank first, so that top-k does not hide damage. */
NB_INLINE float nb_rank(float logit) {
    return fabsf(logit) <= FLT_MAX ? logit : INFINITY;
}

/* Whether any logit is above `bar` or not finite. It has no branch, so that a run of them vectorises. */
NB_INLINE bool nb_any_outranks(const float *logits, size_t count, float bar) {
    int found = 0;
    for (size_t i = 0; i < count; i++)
        found |= !(logits[i] <= bar) | (logits[i] < -FLT_MAX);
    return found;
}

NB_INLINE float nb_gather_scale(const nb_gather_op *op, uint64_t row, uint32_t column) {
    if (!op->scales)
        return op->scale;
    uint32_t blocks = (op->width + op->scale_block - 1) / op->scale_block;
    return nb_load_float(op->scale_type, op->scales, row * blocks + column / op->scale_block);
}

NB_INLINE float nb_gather_value(const nb_gather_op *op, uint64_t row, uint32_t column) {
    uint32_t nibble = op->table[row * ((op->width + 1) / 2) + column / 2] >> column % 2 * 4 & 15;
    return (float)((int)(nibble ^ op->flip) - 8) * nb_gather_scale(op, row, column);
}

#endif
