/* The CPU's inner loops for one instruction set. None allocates or knows about threads. */
#ifndef NB_BACKEND_CPU_TIER_H
#define NB_BACKEND_CPU_TIER_H

#include "backend/cpu/panel.h"

enum {
    NB_PAIR_ROWS = 2 * NB_PANEL_ROWS,
    NB_CENTRE = 32, /* the unpacked code that means 0 in a centred layout: see simd/unpack.h */
    NB_BLOCK_QUERIES = 32,
    NB_BLOCK_VALUES = 4096, /* a block's queries times their padded size, at most */
    NB_STRIPES = 8,
    NB_STRIPE_PAGES = 16,
};

typedef enum nb_group_part { NB_FIRST_HALF, NB_SECOND_HALF, NB_BOTH_HALVES, NB_GROUP_PARTS } nb_group_part;

/* 32 activations in 8 bits. For 16 bits, a second group holds what the first one rounded away. */
typedef struct nb_int8_group {
    int8_t codes[NB_GROUP];
    float scale;
    float sum; /* of the codes */
    uint32_t
        starts[NB_GROUP_PARTS]; /* a lane of a dot product starts from this, which takes NB_CENTRE away */
} nb_int8_group;

typedef struct nb_float_group {
    float values[NB_GROUP];
} nb_float_group;

/* Without a byte dot product, two neighbouring products are summed in 16 bits. Codes up to 240 overflow that
 * unless the two inputs sum to at most NB_MAX_PAIR_SUM. Rounding the inputs so makes their steps about a
 * fifth larger, and spares a second pass. */
enum { NB_MAX_PAIR_SUM = INT16_MAX / 240 };

NB_INLINE bool nb_needs_small_pairs(nb_layout layout) {
    return nb_codebook_of(layout) == NB_CODEBOOK_NONLINEAR;
}

/* Where an input row goes. Its groups lie `stride` apart, in each form that is not NULL. */
typedef struct nb_prepared_row {
    size_t stride;
    size_t parts;     /* nb_int8_group for each group */
    bool small_pairs; /* some matrix needs them */
    nb_int8_group *int8s;
    nb_float_group *floats;
} nb_prepared_row;

/* One input's results for two panels. */
typedef float nb_pair_sums[NB_PAIR_ROWS];

/* Query heads that share their keys and values. */
typedef struct nb_query_block {
    const uint32_t *pages;
    int64_t page_table;
    uint32_t kv_head;
    uint32_t count;
    uint32_t positions[NB_BLOCK_QUERIES]; /* not decreasing */
    size_t offsets[NB_BLOCK_QUERIES];     /* into the operation's queries and output */
} nb_query_block;

/* A block's softmax over some of its keys, before the division. */
typedef struct nb_softmax_sums {
    _Alignas(NB_LINE_BYTES) float largest[NB_BLOCK_QUERIES];
    float totals[NB_BLOCK_QUERIES];
    float values[NB_BLOCK_VALUES]; /* [query][padded head size] */
} nb_softmax_sums;

/* One head's channels of a span, before the convolution. */
typedef struct nb_convolution {
    const float *inputs[NB_DELTA_TAPS - 1 + NB_SPAN_TOKENS]; /* oldest first; NULL before position 0 */
    const float *taps;
    size_t tap_stride;
    uint32_t size;
    uint32_t tokens;
    float length; /* that each result is scaled to; 0 leaves it as it is */
} nb_convolution;

/* What a token does to one value head's matrix. */
typedef struct nb_delta_factors {
    float decay;
    float strength;
} nb_delta_factors;

/* Consecutive tokens for a strip: NB_GROUP columns of a head's matrix. See simd/delta.h. */
typedef struct nb_strip_run {
    float *strip;    /* [key_size][NB_GROUP] */
    float *scale;    /* multiplies all of those */
    size_t key_size; /* in whole groups */
    size_t tokens;
    const float *queries; /* [tokens][key_size] */
    const float *keys;
    const nb_delta_factors *factors;
    float *values; /* each token's are replaced by what its query finds */
    size_t value_stride;
} nb_strip_run;

typedef struct nb_cpu_tier {
    const char *name;
    bool streams_quickly; /* large outputs are written faster past the caches */
    float (*inverse_rms)(nb_type type, const void *values, uint32_t count, float epsilon);
    /* Normalises one input row, and writes it in the forms that `multiply` reads. */
    void (*prepare)(const nb_operand *input, uint64_t row, uint32_t columns, nb_prepared_row to);
    /* Two panels times `count` inputs, which are stored [group][count]. */
    void (*multiply)(nb_layout layout, const uint8_t *first_panel, const uint8_t *second_panel,
                     uint32_t groups, const void *inputs, uint32_t count, nb_pair_sums *sums);
    /* Leaves the result in `gates`. */
    void (*activate)(const nb_glu *glu, nb_pair_sums *gates, nb_pair_sums *ups, uint32_t count);
    /* Multiplies each value by the sigmoid of its gate. */
    void (*apply_gates)(float *values, const float *gates, uint32_t count);
    /* One token's KV head, with the query heads that share it. */
    void (*rotate_and_store)(const nb_attention_op *op, uint64_t row, nb_step_token token, uint32_t kv_head);
    /* Over the pages of one stripe: page p is in stripe p / NB_STRIPE_PAGES % NB_STRIPES. */
    void (*attend)(const nb_attention_op *op, const nb_query_block *block, uint32_t stripe,
                   nb_softmax_sums *sums);
    /* Writes whole groups for each token, with zeros past the head's end. */
    void (*convolve)(const nb_convolution *head, float *output);
    void (*apply_delta_rule)(const nb_strip_run *run);
    /* The log of the sum of their exponentials. */
    double (*log_sum_exp)(const float *values, uint32_t count);
    void (*expand)(const nb_expand_op *op, uint64_t first_row, uint64_t end_row, bool streaming);
    void (*gather)(const nb_gather_op *op, uint64_t first_row, uint64_t end_row, bool streaming);
    /* Reads `bytes`, a multiple of 4096, and returns something that depends on them. */
    uint32_t (*scan)(const uint8_t *memory, size_t bytes);
} nb_cpu_tier;

extern const nb_cpu_tier nb_tier_portable;
extern const nb_cpu_tier nb_tier_avx2;
extern const nb_cpu_tier nb_tier_avx512;
extern const nb_cpu_tier nb_tier_avx512vnni;
extern const nb_cpu_tier nb_tier_neon;

#endif
