/* AVX2 with FMA and F16C: half a panel in each vector. */
#define LANES 8
#define REGISTERS 16
#define PREFETCHES_ONCE /* on Zen 3, a second request only slows the stream */
#include "backend/cpu/simd/vector.h"

#include <immintrin.h>

NB_INLINE floats multiply_add(floats a, floats b, floats c) {
    return _mm256_fmadd_ps(a, b, c);
}

NB_INLINE floats load_halves(const void *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

NB_INLINE words load_shorts(const void *from) {
    return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

NB_INLINE words load_bytes(const void *from) {
    return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
}

NB_INLINE words load_nibbles(const void *from) {
    return splat_word(from) >> (words){0, 4, 8, 12, 16, 20, 24, 28} & 15;
}

NB_INLINE words pack_halves(floats low, floats high) {
    return (words)_mm256_set_m128i(_mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT),
                                   _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
}

NB_INLINE words pack_shorts(words low, words high) {
    return (words)_mm256_permute4x64_epi64(_mm256_packus_epi32((__m256i)low, (__m256i)high), 0xd8);
}

NB_INLINE void stream_words(void *to, words values) {
    _mm_stream_si128(to, _mm256_castsi256_si128((__m256i)values));
    _mm_stream_si128((__m128i *)to + 1, _mm256_extracti128_si256((__m256i)values, 1));
}

NB_INLINE words look_up_bytes(const uint8_t table[16], words indices) {
    __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (words)_mm256_shuffle_epi8(entries, (__m256i)indices);
}

NB_INLINE void store_bytes(void *to, words values) {
    __m256i bytes = _mm256_shuffle_epi8((__m256i)values, _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64(to,
                     _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1)));
}

NB_INLINE words look_up_words(const uint32_t *table, words indices) {
    return (words)_mm256_i32gather_epi32((const int *)table, (__m256i)indices, sizeof *table);
}

NB_INLINE ints larger_ints(ints a, ints b) {
    return (ints)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

NB_INLINE int32_t largest_lane(ints values) {
    values = larger_ints(values, (ints)_mm256_permute4x64_epi64((__m256i)values, 0x4e));
    values = larger_ints(values, (ints)_mm256_shuffle_epi32((__m256i)values, 0x4e));
    return larger_ints(values, (ints)_mm256_shuffle_epi32((__m256i)values, 0xb1))[0];
}

NB_INLINE bool any_set(ints mask) {
    return _mm256_movemask_ps((__m256)mask);
}

NB_INLINE ints add_short_dots(ints sums, shorts codes, words factors) {
    return sums + (ints)_mm256_madd_epi16((__m256i)codes, (__m256i)factors);
}

NB_INLINE shorts multiply_byte_pairs(words codes, words inputs) {
    return (shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
}

NB_INLINE ints add_short_pairs(shorts pairs, shorts factors) {
    return (ints)_mm256_madd_epi16((__m256i)pairs, (__m256i)factors);
}

#include "backend/cpu/simd/kernels.h"

const nb_cpu_tier nb_tier_avx2 = {"avx2", true, TIER_KERNELS};
