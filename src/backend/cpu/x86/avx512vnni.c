/* AVX-512 with VNNI: 64 multiply-adds an instruction. */
#define HAS_BYTE_DOT
#include "backend/cpu/x86/avx512.h"

NB_INLINE ints add_byte_dots(ints sums, words codes, const int8_t *inputs, size_t word) {
    return (ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)splat_word(inputs + 4 * word));
}

#include "backend/cpu/simd/kernels.h"

const nb_cpu_tier nb_tier_avx512vnni = {"avx512vnni", true, TIER_KERNELS};
