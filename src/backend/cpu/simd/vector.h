/* The kernels in this folder are written once, on the compiler's vector types. A tier defines LANES and
 * REGISTERS, includes this file, defines the primitives declared here, and then includes kernels.h. */
#ifndef NB_BACKEND_CPU_SIMD_VECTOR_H
#define NB_BACKEND_CPU_SIMD_VECTOR_H

#include "backend/cpu/tier.h"

/* Stops the compiler from regrouping a sum, which would make a chain of it. */
#ifdef __x86_64__
#define KEEP_ORDER(value) __asm__ volatile("" : "+v"(value))
#else
#define KEEP_ORDER(value) (void)(value)
#endif

/* Stops the compiler from hoisting loads out of a loop or a branch, to where it has no registers for them. */
#define FORGET_MEMORY() __asm__ volatile("" ::: "memory")

enum { VECTOR_BYTES = LANES * 4, GROUP_VECTORS = NB_GROUP / LANES, STREAM_ALIGNMENT = 16 };

/* Set by a tier whose byte dot product takes signed codes. */
#ifndef SIGNED_CODES
#define SIGNED_CODES false
#endif

typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t ints __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t shorts __attribute__((vector_size(VECTOR_BYTES)));

NB_INLINE floats multiply_add(floats a, floats b, floats c);
/* These put one stored item in each lane. Nibbles come low one first. */
NB_INLINE floats load_halves(const void *from);
NB_INLINE words load_shorts(const void *from);
NB_INLINE words load_bytes(const void *from);
NB_INLINE words load_nibbles(const void *from);
/* The low byte of each lane. */
NB_INLINE void store_bytes(void *to, words values);
/* These narrow each lane to 16 bits. */
NB_INLINE words pack_halves(floats low, floats high);
NB_INLINE words pack_shorts(words low, words high);
/* A store that bypasses the caches, to a multiple of STREAM_ALIGNMENT. */
NB_INLINE void stream_words(void *to, words values);
/* Each byte, from 0 to 15, replaced by its entry in the table. */
NB_INLINE words look_up_bytes(const uint8_t table[16], words indices);
NB_INLINE words look_up_words(const uint32_t *table, words indices);
NB_INLINE ints larger_ints(ints a, ints b);
NB_INLINE int32_t largest_lane(ints values);
/* Of a comparison's result. */
NB_INLINE bool any_set(ints mask);
/* Adds to each lane the products of its two codes, which are under 256, and its two signed shorts. All lanes
 * of `factors` are the same. */
NB_INLINE ints add_short_dots(ints sums, shorts codes, words factors);
#ifdef HAS_BYTE_DOT
/* Adds to each lane the products of its four codes and the four bytes of one word of a group's inputs. */
NB_INLINE ints add_byte_dots(ints sums, words codes, const int8_t *inputs, size_t word);
#else
/* The same in two steps. Shorts are read as signed, and a pair's sum must fit one. */
NB_INLINE shorts multiply_byte_pairs(words codes, words inputs);
NB_INLINE ints add_short_pairs(shorts pairs, shorts factors);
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
    float quarters[4] = {0};
    UNROLL for (int i = 0; i < LANES; i++) {
        quarters[i % 4] += values[i];
    }
    return (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
}

NB_INLINE floats load_as_floats(nb_type type, const void *array, size_t index) {
    if (type == NB_F32)
        return load_floats((const float *)array + index);
    const uint16_t *from = (const uint16_t *)array + index;
    return type == NB_F16 ? load_halves(from) : (floats)(load_shorts(from) << 16);
}

/* With zeros past the end of the row. */
NB_INLINE void load_group(nb_type type, const void *row, uint32_t columns, size_t first, floats *values) {
    float padded[NB_GROUP];
    if (first + NB_GROUP > columns) {
        NO_UNROLL for (size_t j = 0; j < NB_GROUP; j++) {
            padded[j] = first + j < columns ? nb_load_float(type, row, first + j) : 0;
        }
        type = NB_F32;
        row = padded;
        first = 0;
    }
    UNROLL for (size_t i = 0; i < GROUP_VECTORS; i++) {
        values[i] = load_as_floats(type, row, first + i * LANES);
    }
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
