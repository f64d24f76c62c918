/* GGUF's blocks as structs, for the types that we write. Every field is bytes, so a block may lie at any
 * address. */
#ifndef NB_QUANT_BLOCKS_H
#define NB_QUANT_BLOCKS_H

#include "base/numbers.h"

#include <assert.h>

enum { NB_GROUP = 32, NB_SUPER_BLOCK = 256, NB_GROUPS_PER_SUPER_BLOCK = 8 };

typedef uint8_t nb_half_bytes[2];

/* In the 32-value blocks, byte j of `codes` holds values j and j + 16. */
typedef struct nb_block_q4_0 {
    nb_half_bytes scale;
    uint8_t codes[16];
} nb_block_q4_0;

typedef struct nb_block_q4_1 {
    nb_half_bytes scale;
    nb_half_bytes offset;
    uint8_t codes[16];
} nb_block_q4_1;

typedef struct nb_block_q5_0 {
    nb_half_bytes scale;
    uint8_t high_bits[4];
    uint8_t codes[16];
} nb_block_q5_0;

typedef struct nb_block_q8_0 {
    nb_half_bytes scale;
    int8_t codes[32];
} nb_block_q8_0;

typedef struct nb_block_mxfp4 {
    uint8_t exponent;
    uint8_t codes[16];
} nb_block_mxfp4;

/* A value is scale * group scale * code - min_scale * group min, with 6 bits for each of those. */
typedef struct nb_k_header {
    nb_half_bytes scale;
    nb_half_bytes min_scale;
    uint8_t groups[12];
} nb_k_header;

/* A chunk of 32 bytes holds one group in its low nibbles and the next in its high ones. */
typedef struct nb_block_q4_k {
    nb_k_header header;
    uint8_t chunks[4][32];
} nb_block_q4_k;

typedef struct nb_block_q5_k {
    nb_k_header header;
    uint8_t high_bits[32];
    uint8_t chunks[4][32];
} nb_block_q5_k;

/* A value is scale * scales[k / 16] * (code - 32). */
typedef struct nb_block_q6_k {
    uint8_t low_bits[2][2][32];
    uint8_t high_bits[2][32];
    int8_t scales[16];
    nb_half_bytes scale;
} nb_block_q6_k;

static_assert(sizeof(nb_block_q4_0) == 18 && sizeof(nb_block_q4_1) == 20, "GGUF layout");
static_assert(sizeof(nb_block_q5_0) == 22 && sizeof(nb_block_q8_0) == 34, "GGUF layout");
static_assert(sizeof(nb_block_q4_k) == 144 && sizeof(nb_block_q5_k) == 176, "GGUF layout");
static_assert(sizeof(nb_block_q6_k) == 210 && sizeof(nb_block_mxfp4) == 17, "GGUF layout");

NB_INLINE float nb_read_half(const uint8_t *bytes) {
    return nb_half_to_float((uint16_t)(bytes[0] | bytes[1] << 8));
}

NB_INLINE int nb_k_group_scale(const nb_k_header *header, int group) {
    const uint8_t *bytes = header->groups;
    return group < 4 ? bytes[group] & 63 : (bytes[group + 4] & 15) | (bytes[group - 4] >> 6 << 4);
}

NB_INLINE int nb_k_group_min(const nb_k_header *header, int group) {
    const uint8_t *bytes = header->groups;
    return group < 4 ? bytes[group + 4] & 63 : (bytes[group + 4] >> 4) | (bytes[group] >> 6 << 4);
}

NB_INLINE float nb_mxfp4_value(unsigned code) {
    float magnitude = 0.5F * (float)(0xc8643210U >> (code & 7) * 4 & 15);
    return code & 8 ? -magnitude : magnitude;
}

NB_INLINE float nb_mxfp4_scale(unsigned exponent, int ocp) {
    if (exponent == 0)
        return ocp ? 0x1p-127F : 0.0F;
    if (exponent == 255)
        return nb_float_from_bits(ocp ? 0x7fc00000 : 0);
    return nb_float_from_bits(exponent << 23);
}

#endif
