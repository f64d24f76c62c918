/* AVX-512 without VNNI, as on Skylake servers. */
#include "backend/cpu/x86/avx512.h"

NB_INLINE shorts multiply_byte_pairs(words codes, words inputs) {
    return (shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs);
}

NB_INLINE ints add_short_pairs(shorts pairs, shorts factors) {
    return (ints)_mm512_madd_epi16((__m512i)pairs, (__m512i)factors);
}

#include "backend/cpu/simd/kernels.h"

const nb_cpu_tier nb_tier_avx512 = {"avx512", false, TIER_KERNELS};
