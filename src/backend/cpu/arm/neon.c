/* NEON with the dot-product instructions of Armv8.2: a quarter of a panel in each vector. */
#define LANES 4
#define REGISTERS 32
#define HAS_BYTE_DOT
#define SIGNED_CODES true
#include "backend/cpu/simd/vector.h"

#include <arm_neon.h>

NB_INLINE floats multiply_add(floats a, floats b, floats c) {
    return vfmaq_f32(c, a, b);
}

NB_INLINE uint16x4_t load_four_shorts(const void *from) {
    return vreinterpret_u16_u8(vld1_u8(from));
}

NB_INLINE floats load_halves(const void *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(load_four_shorts(from)));
}

NB_INLINE words load_shorts(const void *from) {
    return vmovl_u16(load_four_shorts(from));
}

NB_INLINE words load_bytes(const void *from) {
    return splat_word(from) >> (words){0, 8, 16, 24} & 255;
}

NB_INLINE words load_nibbles(const void *from) {
    uint16_t nibbles;
    memcpy(&nibbles, from, sizeof nibbles);
    return vdupq_n_u32(nibbles) >> (words){0, 4, 8, 12} & 15;
}

NB_INLINE void store_bytes(void *to, words values) {
    uint32_t bytes = ((words)vqtbl1q_u8((uint8x16_t)values, (uint8x16_t)vdupq_n_u32(0x0c080400)))[0];
    memcpy(to, &bytes, sizeof bytes);
}

NB_INLINE words pack_halves(floats low, floats high) {
    return (words)vcvt_high_f16_f32(vcvt_f16_f32(low), high);
}

NB_INLINE words pack_shorts(words low, words high) {
    return (words)vuzp1q_u16((uint16x8_t)low, (uint16x8_t)high);
}

/* Arm cores notice a run of whole lines being written, and bypass the caches by themselves. */
NB_INLINE void stream_words(void *to, words values) {
    store_floats(to, (floats)values);
}

NB_INLINE words look_up_bytes(const uint8_t table[16], words indices) {
    return (words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}

NB_INLINE words look_up_words(const uint32_t *table, words indices) {
    return (words){table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

NB_INLINE ints larger_ints(ints a, ints b) {
    return vmaxq_s32(a, b);
}

NB_INLINE int32_t largest_lane(ints values) {
    return vmaxvq_s32(values);
}

NB_INLINE bool any_set(ints mask) {
    return vmaxvq_u32((words)mask);
}

NB_INLINE ints add_short_dots(ints sums, shorts codes, words factors) {
    int16x4_t pair = vget_low_s16((int16x8_t)factors);
    sums = vmlal_lane_s16(sums, vmovn_s32((ints)codes), pair, 0);
    return vmlal_lane_s16(sums, vshrn_n_s32((ints)codes, 16), pair, 1);
}

/* The instruction picks its word from a register, so two loads serve a whole group. */
NB_INLINE ints add_byte_dots(ints sums, words codes, const int8_t *inputs, size_t word) {
    int8x16_t half = vld1q_s8(inputs + word / 4 * VECTOR_BYTES);
    switch (word % 4) {
    case 0: return vdotq_laneq_s32(sums, (int8x16_t)codes, half, 0);
    case 1: return vdotq_laneq_s32(sums, (int8x16_t)codes, half, 1);
    case 2: return vdotq_laneq_s32(sums, (int8x16_t)codes, half, 2);
    default: return vdotq_laneq_s32(sums, (int8x16_t)codes, half, 3);
    }
}

#include "backend/cpu/simd/kernels.h"

const nb_cpu_tier nb_tier_neon = {"neon", false, TIER_KERNELS};
