/* Integer helpers and 16-bit floats, for C and CUDA alike. */
#ifndef NB_BASE_NUMBERS_H
#define NB_BASE_NUMBERS_H

#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define NB_INLINE static __host__ __device__ __forceinline__
#else
#define NB_INLINE static inline __attribute__((always_inline))
#endif

/* An inline function that CUDA's templates can also call as they are compiled; and a variable that such
 * functions fill in then, which spares CUDA's compiler minutes of inlining. */
#ifdef __cplusplus
#define NB_CONSTANT constexpr
#define NB_CONSTEXPR NB_INLINE constexpr
#else
#define NB_CONSTANT const
#define NB_CONSTEXPR NB_INLINE
#endif

#if defined(__CUDA_ARCH__)
#define NB_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__) || defined(NB_WITH_UBSAN) /* gcc will not unroll a loop that has UBSan's checks */
#define NB_UNROLL
#else
#define NB_UNROLL _Pragma("GCC unroll 32")
#endif

#define NB_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define NB_MIN(a, b) ((a) < (b) ? (a) : (b))
#define NB_MAX(a, b) ((a) > (b) ? (a) : (b))
#define NB_HALF_MAX 65504.0F

NB_INLINE uint64_t nb_ceil_div(uint64_t value, uint64_t step) {
    return value / step + (value % step != 0);
}

NB_INLINE uint64_t nb_round_up(uint64_t value, uint64_t step) {
    return nb_ceil_div(value, step) * step;
}

/* These saturate, so that a size which overflows fails the bounds check that follows. */
static inline uint64_t nb_size_mul(uint64_t a, uint64_t b) {
    uint64_t product;
    return __builtin_mul_overflow(a, b, &product) ? UINT64_MAX : product;
}

static inline uint64_t nb_size_add(uint64_t a, uint64_t b) {
    return a > UINT64_MAX - b ? UINT64_MAX : a + b;
}

NB_INLINE float nb_float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

NB_INLINE uint32_t nb_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

NB_INLINE float nb_half_to_float(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16;
    uint32_t magnitude = half & 0x7fffU;
    if (magnitude < 0x400)
        return nb_float_from_bits(sign | nb_float_bits((float)magnitude * 0x1p-24F));
    uint32_t rebias = magnitude >= 0x7c00 ? 224 : 112;
    return nb_float_from_bits(sign | ((magnitude << 13) + (rebias << 23)));
}

/* Rounds to nearest, ties to even. */
NB_INLINE uint16_t nb_float_to_half(float value) {
    uint32_t sign = nb_float_bits(value) >> 16 & 0x8000;
    uint32_t magnitude = nb_float_bits(value) & 0x7fffffff;
    if (magnitude >= 0x47800000)
        return (uint16_t)(sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00));
    if (magnitude < 0x38800000) /* floats near 0.5 are 2^-24 apart, as subnormal halves are */
        return (uint16_t)(sign | (nb_float_bits(nb_float_from_bits(magnitude) + 0.5F) & 0x7ff));
    return (uint16_t)(sign | (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

NB_INLINE float nb_bf16_to_float(uint16_t value) {
    return nb_float_from_bits((uint32_t)value << 16);
}

NB_INLINE uint16_t nb_float_to_bf16(float value) {
    uint32_t bits = nb_float_bits(value);
    if ((bits & 0x7fffffff) > 0x7f800000)
        return 0x7fc0;
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

#endif
