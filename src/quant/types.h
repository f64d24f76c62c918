/* The weight types that files store. Each is one row of a table, which names its layout and says where a
 * stored block keeps each number. The facts fold to constants where the type is one. */
#ifndef NB_QUANT_TYPES_H
#define NB_QUANT_TYPES_H

#include "quant/layouts.h"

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

typedef struct nb_type_facts {
    const char *name; /* NULL for a number that is no type of ours */
    uint32_t block_values;
    nb_layout layout;
    uint32_t block_bytes;
    uint32_t header_offset; /* of the layout's header, as it is; for NB_SCALE_I8, of its f16 alone */
    nb_stored_numbers codes;
    nb_stored_numbers scales; /* for NB_SCALE_I8; the middle number means 0 */
} nb_type_facts;

/* clang-format off */
#define NB_NONE {0, 0, 1}
#define NB_IN_HEADER {NB_NONE, NB_NONE}

/* The columns follow nb_type_facts: the type, its layout, a block's bytes, the header's offset, the codes and
 * the scales. Each of the last two is {low, high}, and each of those is {offset, bits, run}. */
#define NB_FOR_QUANTIZED_TYPES(ROW)                                                                          \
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
/* clang-format on */

/* Every type's name, for messages. */
#define NB_LISTED_TYPE(type, ...) #type ", "
#define NB_TYPE_NAMES NB_FOR_QUANTIZED_TYPES(NB_LISTED_TYPE) "F16, BF16 and F32"

NB_INLINE nb_type_facts nb_facts(nb_type type) {
#define FACTS(name, layout, ...)                                                                             \
    {                                                                                                        \
        nb_type_facts facts = {name, nb_block_values(layout), layout, __VA_ARGS__};                          \
        return facts;                                                                                        \
    }
#define FLOATS(name, layout, bytes) FACTS(name, layout, bytes, 0, {NB_NONE, NB_NONE}, NB_IN_HEADER)
#define ROW(type, ...)                                                                                       \
    case NB_##type: FACTS(#type, __VA_ARGS__)
    switch (type) {
        NB_FOR_QUANTIZED_TYPES(ROW)
    case NB_F32: FLOATS("F32", NB_LAYOUT_F32, 4)
    case NB_F16: FLOATS("F16", NB_LAYOUT_F16, 2)
    case NB_BF16: FLOATS("BF16", NB_LAYOUT_BF16, 2)
    }
    FLOATS(NULL, NB_LAYOUT_F32, 0)
#undef ROW
#undef FLOATS
#undef FACTS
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
