/* The CPU's inner loops for one instruction set. None allocates or knows about threads. */
#ifndef NB_BACKEND_CPU_TIER_H
#define NB_BACKEND_CPU_TIER_H

#include "backend/cpu/panel.h"

enum { NB_QUERY_BLOCK = 4 };

/* 32 activations in 8 bits. For 16 bits, a second group holds what the first one rounded away. */
typedef struct nb_int8_group {
    int8_t codes[NB_GROUP];
    float scale;
    float sum; /* of the codes */
    float half_sums[2];
} nb_int8_group;

typedef struct nb_float_group {
    float values[NB_GROUP];
} nb_float_group;

typedef float nb_panel_sums[NB_PANEL_ROWS];

/* Query heads that share their keys and values. */
typedef struct nb_query_block {
    const uint32_t *pages;
    int64_t page_table;
    uint32_t kv_head;
    uint32_t positions[NB_QUERY_BLOCK]; /* not decreasing */
    float sinks[NB_QUERY_BLOCK];
    size_t offsets[NB_QUERY_BLOCK]; /* into the operation's queries and output */
} nb_query_block;

typedef struct nb_cpu_tier {
    const char *name;
    bool streams_quickly; /* large outputs are written faster past the caches */
    /* Normalises one input row, and writes its groups `stride` apart in each form that is not NULL. */
    void (*prepare)(const nb_operand *input, uint64_t row, uint32_t columns, size_t stride, size_t parts,
                    nb_int8_group *int8s, nb_float_group *floats);
    /* One panel times `count` inputs, which are stored [group][count]. */
    void (*multiply)(nb_type type, const uint8_t *panel, uint32_t groups, const void *inputs, uint32_t count,
                     nb_panel_sums *sums);
    /* Leaves the result in `gates`. */
    void (*activate)(const nb_glu *glu, nb_panel_sums *gates, nb_panel_sums *ups, uint32_t count);
    void (*attend)(const nb_attention_op *op, const nb_query_block *block);
    void (*expand)(const nb_expand_op *op, uint64_t first_row, uint64_t end_row, bool streaming);
    void (*gather)(const nb_gather_op *op, uint64_t first_row, uint64_t end_row, bool streaming);
    /* Reads `bytes`, a multiple of 4096, and returns something that depends on them. */
    uint32_t (*scan)(const uint8_t *memory, size_t bytes);
} nb_cpu_tier;

extern const nb_cpu_tier nb_tier_portable;
extern const nb_cpu_tier nb_tier_avx2;
extern const nb_cpu_tier nb_tier_avx512;
extern const nb_cpu_tier nb_tier_avx512vnni;

#endif
