/* AVX-512 without VNNI, as on Skylake servers. */
#include "backend/cpu/x86/avx512.h"

NB_INLINE shorts multiply_byte_pairs(words unsigned_bytes, words signed_bytes) {
    return (shorts)_mm512_maddubs_epi16((__m512i)unsigned_bytes, (__m512i)signed_bytes);
}

NB_INLINE ints add_short_pairs(shorts pairs) {
    return (ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1));
}

#include "backend/cpu/simd/kernels.h"

const nb_cpu_tier nb_tier_avx512 = {"avx512", false, TIER_KERNELS};
