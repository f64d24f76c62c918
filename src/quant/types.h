/* Facts about each weight type. They fold to constants where the type is one. */
#ifndef NB_QUANT_TYPES_H
#define NB_QUANT_TYPES_H

#include "nibble/kernels.h"
#include "quant/blocks.h"

typedef struct nb_type_facts {
    const char *name; /* NULL for a number that is no type of ours */
    uint32_t block_values;
    uint32_t block_bytes;
    uint32_t header_offset; /* where a block keeps its scales */
    uint32_t header_bytes;
    uint32_t code_bits; /* 0 for floats */
    uint32_t zero_code; /* the code that means 0, in a type without minimums */
} nb_type_facts;

NB_INLINE nb_type_facts nb_facts(nb_type type) {
#define FACTS(...)                                                                                           \
    {                                                                                                        \
        nb_type_facts facts = {__VA_ARGS__};                                                                 \
        return facts;                                                                                        \
    }
    switch (type) {
    case NB_F32: FACTS("F32", 1, 4, 0, 0, 0, 0)
    case NB_F16: FACTS("F16", 1, 2, 0, 0, 0, 0)
    case NB_BF16: FACTS("BF16", 1, 2, 0, 0, 0, 0)
    case NB_Q4_0: FACTS("Q4_0", 32, sizeof(nb_block_q4_0), 0, 2, 4, 8)
    case NB_Q4_1: FACTS("Q4_1", 32, sizeof(nb_block_q4_1), 0, 4, 4, 0)
    case NB_Q5_0: FACTS("Q5_0", 32, sizeof(nb_block_q5_0), 0, 2, 5, 16)
    case NB_Q8_0: FACTS("Q8_0", 32, sizeof(nb_block_q8_0), 0, 2, 8, 128)
    case NB_Q4_K: FACTS("Q4_K", 256, sizeof(nb_block_q4_k), 0, 16, 4, 0)
    case NB_Q5_K: FACTS("Q5_K", 256, sizeof(nb_block_q5_k), 0, 16, 5, 0)
    case NB_Q6_K: FACTS("Q6_K", 256, sizeof(nb_block_q6_k), offsetof(nb_block_q6_k, scales), 18, 6, 32)
    case NB_MXFP4: FACTS("MXFP4", 32, sizeof(nb_block_mxfp4), 0, 1, 4, 0)
    default: FACTS(NULL, 1, 0, 0, 0, 0, 0)
    }
#undef FACTS
}

/* For a switch that gives each type its own compiled copy of a generic function. */
#define NB_FOR_QUANTIZED_TYPES(CASE)                                                                         \
    CASE(NB_Q4_0)                                                                                            \
    CASE(NB_Q4_1) CASE(NB_Q5_0) CASE(NB_Q8_0) CASE(NB_Q4_K) CASE(NB_Q5_K) CASE(NB_Q6_K) CASE(NB_MXFP4)

NB_INLINE bool nb_is_float(nb_type type) {
    return type == NB_F32 || type == NB_F16 || type == NB_BF16;
}

NB_INLINE bool nb_has_minimums(nb_type type) {
    return type == NB_Q4_1 || type == NB_Q4_K || type == NB_Q5_K;
}

/* A row of whole blocks. */
NB_INLINE uint64_t nb_row_bytes(nb_type type, uint64_t columns) {
    return nb_ceil_div(columns, nb_facts(type).block_values) * nb_facts(type).block_bytes;
}

/* The bytes of a row that are read: a Q4_K tail block ends after the last 64-value chunk that it uses. */
NB_INLINE uint64_t nb_trimmed_row_bytes(nb_type type, uint64_t columns) {
    if (type != NB_Q4_K)
        return nb_row_bytes(type, columns);
    return nb_ceil_div(columns, NB_SUPER_BLOCK) * sizeof(nb_k_header) + nb_ceil_div(columns, 64) * 32;
}

/* Element `index` of an F32, F16 or BF16 array, at any alignment. */
NB_INLINE float nb_load_float(nb_type type, const void *array, uint64_t index) {
    const uint8_t *bytes = (const uint8_t *)array + index * nb_facts(type).block_bytes;
    if (type == NB_F32) {
        float value;
        memcpy(&value, bytes, sizeof value);
        return value;
    }
    return type == NB_F16 ? nb_read_half(bytes) : nb_bf16_to_float((uint16_t)(bytes[0] | bytes[1] << 8));
}

NB_INLINE void nb_store_float(nb_type type, void *array, uint64_t index, float value) {
    if (type == NB_F32)
        ((float *)array)[index] = value;
    else
        ((uint16_t *)array)[index] = type == NB_F16 ? nb_float_to_half(value) : nb_float_to_bf16(value);
}

#endif
