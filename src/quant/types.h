/* The weight types that files store. Each is one row of a table, which names its layout and says where a
 * stored block keeps each number. The facts fold to constants where the type is one. */
#ifndef NB_QUANT_TYPES_H
#define NB_QUANT_TYPES_H

#include "quant/grids.h"

/* Some bits of each of a block's codes, or of each of its scales. From byte `offset` on, a run of numbers
 * takes the lowest `bits` bits of as many bytes. The next run takes the bits above those, and so on until
 * the bytes are full:
 *
 *   bits 4, run 16   byte 0: numbers 0 and 16       byte 1: numbers 1 and 17       byte 16: 32 and 48
 *   bits 2, run 1    byte 0: numbers 0, 1, 2, 3     byte 1: numbers 4, 5, 6, 7
 *
 * `run` is a power of two other than 2, and `bits` is 1, 2, 4 or 8; or 0 for no field. */
typedef struct nb_bit_field {
    uint32_t offset;
    uint32_t bits;
    uint32_t run;
} nb_bit_field;

/* A number is its high field's bits above its low field's. It is unsigned, but a whole byte is in two's
 * complement, and is read as 128 more than it is. */
typedef struct nb_stored_numbers {
    nb_bit_field low;
    nb_bit_field high;
} nb_stored_numbers;

/* Numbers of up to 8 bits, of which each group has a few. All four fields count bits. */
typedef struct nb_group_field {
    uint32_t offset;
    uint32_t group_stride;
    uint32_t stride; /* within a group */
    uint32_t bits;
} nb_group_field;

typedef struct nb_stored_grid {
    nb_group_field low_indices;
    nb_group_field high_indices;
    nb_group_field signs; /* of eight weights; with seven bits, the eighth makes their number even */
    nb_group_field scales;
} nb_stored_grid;

typedef struct nb_type_facts {
    const char *name; /* NULL for a number that is no type of ours */
    uint32_t block_values;
    nb_layout layout;
    uint32_t block_bytes;
    uint32_t header_offset; /* of the layout's header, as it is; after any byte scales */
    nb_stored_numbers codes;
    nb_stored_numbers scales; /* the byte scales; the middle number means 0 */
    nb_stored_grid grid;      /* in place of those two, if the layout has one */
} nb_type_facts;

/* clang-format off */
#define NB_NONE {0, 0, 1}
#define NB_IN_HEADER {NB_NONE, NB_NONE}

#define NB_NO_GRID {{0, 0, 0, 0}, {0, 0, 0, 0}, {0, 0, 0, 0}, {0, 0, 0, 0}}
#define NB_NO_CODES {NB_NONE, NB_NONE}, {NB_NONE, NB_NONE}

/* The columns follow nb_type_facts: the type, its layout, a block's bytes, the header's offset, the codes and
 * the scales. Each of the last two is {low, high}, and each of those is {offset, bits, run}. */
#define NB_FOR_PLAIN_TYPES(ROW)                                                                              \
    ROW(Q2_K,   NB_LAYOUT_2_U4_MIN,      84,  80,  {{16, 2, 32}, NB_NONE},      {{0, 8, 16}, NB_NONE})       \
    ROW(Q3_K,   NB_LAYOUT_3_I8,          110, 108, {{32, 2, 32}, {0, 1, 32}},   {{96, 4, 8}, {104, 2, 4}})   \
    ROW(Q4_0,   NB_LAYOUT_4_F16,         18,  0,   {{2, 4, 16}, NB_NONE},       NB_IN_HEADER)                \
    ROW(Q4_1,   NB_LAYOUT_4_F16_MIN,     20,  0,   {{4, 4, 16}, NB_NONE},       NB_IN_HEADER)                \
    ROW(Q4_K,   NB_LAYOUT_4_U6_MIN,      144, 0,   {{16, 4, 32}, NB_NONE},      NB_IN_HEADER)                \
    ROW(Q5_0,   NB_LAYOUT_5_F16,         22,  0,   {{6, 4, 16}, {2, 1, 1}},     NB_IN_HEADER)                \
    ROW(Q5_1,   NB_LAYOUT_5_F16_MIN,     24,  0,   {{8, 4, 16}, {4, 1, 1}},     NB_IN_HEADER)                \
    ROW(Q5_K,   NB_LAYOUT_5_U6_MIN,      176, 0,   {{48, 4, 32}, {16, 1, 32}},  NB_IN_HEADER)                \
    ROW(Q6_K,   NB_LAYOUT_6_I8,          210, 208, {{0, 4, 64}, {128, 2, 32}},  {{192, 8, 16}, NB_NONE})     \
    ROW(Q8_0,   NB_LAYOUT_8_F16,         34,  0,   {{2, 8, 32}, NB_NONE},       NB_IN_HEADER)                \
    ROW(IQ4_NL, NB_LAYOUT_NONLINEAR_F16, 18,  0,   {{2, 4, 16}, NB_NONE},       NB_IN_HEADER)                \
    ROW(IQ4_XS, NB_LAYOUT_NONLINEAR_I8,  136, 0,   {{8, 4, 16}, NB_NONE},       {{4, 4, 1}, {2, 2, 1}})      \
    ROW(MXFP4,  NB_LAYOUT_E2M1_E8M0,     17,  0,   {{1, 4, 16}, NB_NONE},       NB_IN_HEADER)

/* Here the last column has the low indices, the high ones, the signs and the scales. */
#define NB_FOR_GRID_TYPES(ROW)                                                                               \
    ROW(IQ2_XXS, NB_LAYOUT_GRID_8_256,  66,  0, NB_NO_CODES,                                                 \
        {{16, 64, 8, 8},  {0, 0, 0, 0},    {48, 64, 7, 7},  {76, 64, 0, 4}})                                 \
    ROW(IQ2_XS,  NB_LAYOUT_GRID_8_512,  74,  0, NB_NO_CODES,                                                 \
        {{16, 64, 16, 8}, {24, 64, 16, 1}, {25, 64, 16, 7}, {528, 8, 4, 4}})                                 \
    ROW(IQ2_S,   NB_LAYOUT_GRID_8_1024, 82,  0, NB_NO_CODES,                                                 \
        {{16, 32, 8, 8},  {528, 8, 2, 2},  {272, 32, 8, 8}, {592, 8, 4, 4}})                                 \
    ROW(IQ3_XXS, NB_LAYOUT_GRID_4_256,  98,  0, NB_NO_CODES,                                                 \
        {{16, 64, 8, 8},  {0, 0, 0, 0},    {528, 32, 7, 7}, {556, 32, 0, 4}})                                \
    ROW(IQ3_S,   NB_LAYOUT_GRID_4_512,  110, 0, NB_NO_CODES,                                                 \
        {{16, 64, 8, 8},  {528, 8, 1, 1},  {592, 32, 8, 8}, {848, 4, 0, 4}})

/* What checkpoints with zero points are repacked into. No GGUF file has these. */
#define NB_FOR_OWN_TYPES(ROW)                                                                                \
    ROW(Q4_Z32,  NB_LAYOUT_4_ZERO,       20,  0,   {{4, 4, 16}, NB_NONE},       NB_IN_HEADER)                \
    ROW(Q4_Z128, NB_LAYOUT_4_ZERO_128,   68,  0,   {{4, 4, 16}, NB_NONE},       NB_IN_HEADER)
/* clang-format on */

#define NB_FOR_QUANTIZED_TYPES(ROW) NB_FOR_PLAIN_TYPES(ROW) NB_FOR_GRID_TYPES(ROW) NB_FOR_OWN_TYPES(ROW)

/* The names of GGUF's types, for messages. */
#define NB_LISTED_TYPE(type, ...) #type ", "
#define NB_TYPE_NAMES NB_FOR_PLAIN_TYPES(NB_LISTED_TYPE) NB_FOR_GRID_TYPES(NB_LISTED_TYPE) "F16, BF16 and F32"

NB_INLINE nb_type_facts nb_facts(nb_type type) {
#define FACTS(name, layout, ...)                                                                             \
    {                                                                                                        \
        NB_CONSTANT nb_type_facts facts = {name, nb_block_values(layout), layout, __VA_ARGS__};              \
        return facts;                                                                                        \
    }
#define FLOATS(name, layout, bytes) FACTS(name, layout, bytes, 0, NB_NO_CODES, NB_NO_GRID)
#define GRID(type, ...)                                                                                      \
    case NB_##type:                                                                                          \
        FACTS(#type, __VA_ARGS__)
#define PLAIN(type, ...) GRID(type, __VA_ARGS__, NB_NO_GRID)
    switch (type) {
        NB_FOR_PLAIN_TYPES(PLAIN)
        NB_FOR_GRID_TYPES(GRID)
        NB_FOR_OWN_TYPES(PLAIN)
    case NB_F32: FLOATS("F32", NB_LAYOUT_F32, 4)
    case NB_F16: FLOATS("F16", NB_LAYOUT_F16, 2)
    case NB_BF16: FLOATS("BF16", NB_LAYOUT_BF16, 2)
    }
    FLOATS(NULL, NB_LAYOUT_F32, 0)
#undef PLAIN
#undef GRID
#undef FLOATS
#undef FACTS
}

NB_INLINE bool nb_is_gguf_type(nb_type type) {
    return type < NB_Q4_Z32;
}

NB_INLINE bool nb_is_float(nb_type type) {
    return type == NB_F32 || type == NB_F16 || type == NB_BF16;
}

/* Of an F32, F16 or BF16 value. */
NB_INLINE uint32_t nb_float_bytes(nb_type type) {
    return type == NB_F32 ? 4 : 2;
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
    const uint8_t *bytes = (const uint8_t *)array + index * nb_float_bytes(type);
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
