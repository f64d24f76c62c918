/* The kernels in this folder are written once, on the compiler's vector types. A tier defines LANES,
 * includes this file, defines the primitives declared here, and then includes kernels.h. */
#ifndef NB_BACKEND_CPU_SIMD_VECTOR_H
#define NB_BACKEND_CPU_SIMD_VECTOR_H

#include "backend/cpu/tier.h"

#define UNROLL _Pragma("GCC unroll 16")

/* Stops the compiler from regrouping a sum, which would undo the interleaving of several. */
#ifdef __x86_64__
#define KEEP_ORDER(value) __asm__ volatile("" : "+v"(value))
#else
#define KEEP_ORDER(value) (void)(value)
#endif

enum { VECTOR_BYTES = LANES * 4, STREAM_ALIGNMENT = 16 };

typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t ints __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t shorts __attribute__((vector_size(VECTOR_BYTES)));

NB_INLINE floats multiply_add(floats a, floats b, floats c);
/* These put one stored item in each lane. Nibbles come low one first. */
NB_INLINE floats load_halves(const void *from);
NB_INLINE words load_shorts(const void *from);
NB_INLINE words load_bytes(const void *from);
NB_INLINE words load_nibbles(const void *from);
/* These narrow each lane to 16 bits. */
NB_INLINE words pack_halves(floats low, floats high);
NB_INLINE words pack_shorts(words low, words high);
/* A store that bypasses the caches, to a multiple of STREAM_ALIGNMENT. */
NB_INLINE void stream_words(void *to, words values);
/* Each byte, from 0 to 15, replaced by its entry in the table. */
NB_INLINE words look_up_bytes(const uint8_t table[16], words indices);
#ifdef HAS_BYTE_DOT
/* Adds to each lane the products of its four unsigned and four signed bytes. */
NB_INLINE ints add_byte_dots(ints sums, words unsigned_bytes, words signed_bytes);
#else
/* The same in two steps. The unsigned bytes are below 128. */
NB_INLINE shorts multiply_byte_pairs(words unsigned_bytes, words signed_bytes);
NB_INLINE ints add_short_pairs(shorts pairs);
#endif

NB_INLINE words load_words(const void *from) {
    words values;
    memcpy(&values, from, sizeof values);
    return values;
}

NB_INLINE floats load_floats(const void *from) {
    return (floats)load_words(from);
}

NB_INLINE void store_floats(void *to, floats values) {
    memcpy(to, &values, sizeof values);
}

NB_INLINE floats splat(float value) {
    return value - (floats){0};
}

NB_INLINE words splat_word(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word + (words){0};
}

NB_INLINE floats to_floats(ints values) {
    return __builtin_convertvector(values, floats);
}

NB_INLINE floats choose(ints mask, floats if_set, floats if_clear) {
    return (floats)(((ints)if_set & mask) | ((ints)if_clear & ~mask));
}

NB_INLINE float sum_lanes(floats values) {
    float sum = 0;
    for (int i = 0; i < LANES; i++)
        sum += values[i];
    return sum;
}

NB_INLINE floats load_as_floats(nb_type type, const void *array, size_t index) {
    if (type == NB_F32)
        return load_floats((const float *)array + index);
    const uint16_t *from = (const uint16_t *)array + index;
    return type == NB_F16 ? load_halves(from) : (floats)(load_shorts(from) << 16);
}

/* Adding this leaves the nearest integer in a float's low bits. */
static const float ROUNDER = 0x1.8p23F;

/* e^x to 3e-7 for x up to 88. Exactly 1 at 0, and 0 where the result would be subnormal. */
NB_INLINE floats exponential(floats x) {
    floats shifted = multiply_add(x, splat(1.44269504F), splat(ROUNDER));
    floats twos = shifted - ROUNDER;
    floats rest = multiply_add(twos, splat(2.12194440e-4F), multiply_add(twos, splat(-0.693359375F), x));
    static const float taylor[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    floats series = splat(1.0F / 720);
    UNROLL for (size_t i = 0; i < NB_COUNT(taylor); i++) {
        series = multiply_add(series, rest, splat(taylor[i]));
    }
    return choose(x < -87.0F, splat(0), series * (floats)(((words)shifted + 127) << 23));
}

#endif
