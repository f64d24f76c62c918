/* The tier that runs anywhere: 128-bit vectors in the compiler's own terms, with no intrinsics. */
#define LANES 4
#define REGISTERS 16
#include "backend/cpu/simd/vector.h"

NB_INLINE floats multiply_add(floats a, floats b, floats c) {
    return a * b + c;
}

NB_INLINE words load_shorts(const void *from) {
    uint16_t items[LANES];
    memcpy(items, from, sizeof items);
    return (words){items[0], items[1], items[2], items[3]};
}

NB_INLINE floats load_halves(const void *from) {
    words halves = load_shorts(from);
    ints magnitude = (ints)(halves & 0x7fff);
    ints normal = (magnitude << 13) + (112 << 23) + ((magnitude >= 0x7c00) & 112 << 23);
    floats value = choose(magnitude < 0x400, to_floats(magnitude) * 0x1p-24F, (floats)normal);
    return (floats)((words)value | (halves & 0x8000) << 16);
}

NB_INLINE words load_bytes(const void *from) {
    const uint8_t *bytes = from;
    return (words){bytes[0], bytes[1], bytes[2], bytes[3]};
}

NB_INLINE words load_nibbles(const void *from) {
    const uint8_t *bytes = from;
    return (words){bytes[0], bytes[0] >> 4, bytes[1], bytes[1] >> 4} & 15;
}

NB_INLINE words pack_shorts(words low, words high) {
    return (words){low[0], low[2], high[0], high[2]} | (words){low[1], low[3], high[1], high[3]} << 16;
}

NB_INLINE words pack_halves(floats low, floats high) {
    uint16_t halves[2 * LANES];
    for (int i = 0; i < 2 * LANES; i++)
        halves[i] = nb_float_to_half(i < LANES ? low[i] : high[i - LANES]);
    return load_words(halves);
}

NB_INLINE void stream_words(void *to, words values) {
    store_floats(to, (floats)values);
}

/* Out of line, as hundreds of copies of this loop would take long to compile. */
__attribute__((noinline)) static words look_up_each_byte(const uint8_t table[16], words indices) {
    uint8_t bytes[VECTOR_BYTES];
    memcpy(bytes, &indices, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = table[bytes[i]];
    return load_words(bytes);
}

NB_INLINE words look_up_bytes(const uint8_t table[16], words indices) {
    return look_up_each_byte(table, indices);
}

NB_INLINE void store_bytes(void *to, words values) {
    for (int i = 0; i < LANES; i++)
        ((uint8_t *)to)[i] = (uint8_t)values[i];
}

NB_INLINE words look_up_words(const uint32_t *table, words indices) {
    return (words){table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

NB_INLINE ints larger_ints(ints a, ints b) {
    return (ints)choose(a > b, (floats)a, (floats)b);
}

NB_INLINE int32_t largest_lane(ints values) {
    values = larger_ints(values, (ints){values[2], values[3]});
    return NB_MAX(values[0], values[1]);
}

NB_INLINE bool any_set(ints mask) {
    return mask[0] | mask[1] | mask[2] | mask[3];
}

typedef int16_t signed_shorts __attribute__((vector_size(VECTOR_BYTES)));

/* Floats hold these products and their sum exactly, and multiply quickly on any processor. */
NB_INLINE ints add_short_dots(ints sums, shorts codes, words factors) {
    floats even = to_floats((ints)codes & 0xffff) * to_floats((ints)(factors << 16) >> 16);
    floats odd = to_floats((ints)codes >> 16) * to_floats((ints)factors >> 16);
    return sums + __builtin_convertvector(even + odd, ints);
}

NB_INLINE shorts multiply_byte_pairs(words codes, words inputs) {
    signed_shorts even = (signed_shorts)(inputs << 8) >> 8, odd = (signed_shorts)inputs >> 8;
    return ((shorts)codes & 255) * (shorts)even + ((shorts)codes >> 8) * (shorts)odd;
}

/* Both factors of a lane are always the same. */
NB_INLINE ints add_short_pairs(shorts pairs, shorts factors) {
    return (((ints)((words)pairs << 16) >> 16) + ((ints)pairs >> 16)) * ((ints)factors >> 16);
}

#include "backend/cpu/simd/kernels.h"

const nb_cpu_tier nb_tier_portable = {"portable", false, TIER_KERNELS};
