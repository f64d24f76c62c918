/* What the two AVX-512 tiers share: a whole panel in each vector. */
#define LANES 16
#define REGISTERS 32
#include "backend/cpu/simd/vector.h"

#include <immintrin.h>

NB_INLINE floats multiply_add(floats a, floats b, floats c) {
    return _mm512_fmadd_ps(a, b, c);
}

NB_INLINE floats load_halves(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

NB_INLINE words load_shorts(const void *from) {
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}

NB_INLINE words load_bytes(const void *from) {
    return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}

NB_INLINE words load_nibbles(const void *from) {
    words halves = (words)_mm512_mask_blend_epi32(0xff00, (__m512i)splat_word(from),
                                                  (__m512i)splat_word((const uint8_t *)from + 4));
    return halves >> (words){0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28} & 15;
}

NB_INLINE words join(__m256i low, __m256i high) {
    return (words)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

NB_INLINE words pack_halves(floats low, floats high) {
    return join(_mm512_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT),
                _mm512_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT));
}

NB_INLINE words pack_shorts(words low, words high) {
    return join(_mm512_cvtepi32_epi16((__m512i)low), _mm512_cvtepi32_epi16((__m512i)high));
}

NB_INLINE void stream_words(void *to, words values) {
    __m128i *quarters = to;
    _mm_stream_si128(quarters, _mm512_castsi512_si128((__m512i)values));
    _mm_stream_si128(quarters + 1, _mm512_extracti32x4_epi32((__m512i)values, 1));
    _mm_stream_si128(quarters + 2, _mm512_extracti32x4_epi32((__m512i)values, 2));
    _mm_stream_si128(quarters + 3, _mm512_extracti32x4_epi32((__m512i)values, 3));
}

NB_INLINE words look_up_bytes(const uint8_t table[16], words indices) {
    __m512i entries = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (words)_mm512_shuffle_epi8(entries, (__m512i)indices);
}

NB_INLINE void store_bytes(void *to, words values) {
    _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)values));
}

NB_INLINE words look_up_words(const uint32_t *table, words indices) {
    return (words)_mm512_i32gather_epi32((__m512i)indices, table, sizeof *table);
}

NB_INLINE ints larger_ints(ints a, ints b) {
    return (ints)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

NB_INLINE int32_t largest_lane(ints values) {
    return _mm512_reduce_max_epi32((__m512i)values);
}

NB_INLINE bool any_set(ints mask) {
    return _mm512_movepi32_mask((__m512i)mask);
}

NB_INLINE ints add_short_dots(ints sums, shorts codes, words factors) {
    return sums + (ints)_mm512_madd_epi16((__m512i)codes, (__m512i)factors);
}
