/* Multiplies a warp's 16 rows, in registers, by N staged inputs in shared memory (see stage.cuh). On Hopper
 * four warps do it together with wgmma, which runs behind them; on other cards each does it with mma. */
#ifndef NB_BACKEND_CUDA_TENSOR_CORE_CUH
#define NB_BACKEND_CUDA_TENSOR_CORE_CUH

#include "backend/cuda/fetch.cuh"

/* A chunk's address in shared memory is a multiple of this. */
constexpr uint32_t CHUNK_ALIGNMENT = 1024;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define SUMS_8(j)                                                                                            \
    "+f"(c[j][0]), "+f"(c[j][1]), "+f"(c[j][2]), "+f"(c[j][3]), "+f"(c[j + 1][0]), "+f"(c[j + 1][1]),        \
        "+f"(c[j + 1][2]), "+f"(c[j + 1][3])
#define SUMS_16(j) SUMS_8(j), SUMS_8(j + 2)
#define SUMS_32(j) SUMS_16(j), SUMS_16(j + 4)
#define SUMS_64(j) SUMS_32(j), SUMS_32(j + 8)
#define NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64                                                                                             \
    NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"              \
             ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
/* c = a * b, plus c if ADDS. */
#define DEFINE_WGMMA(inputs, sums, operands)                                                                 \
    template <bool ADDS = true>                                                                              \
    DEVICE_INLINE void wgmma(float(&c)[inputs / 8][4], const uint32_t(&a)[4], uint64_t b) {                  \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #inputs "k16.f32.f16.f16 {" NAMES_##sums            \
                     "}, " operands ", 1, 1, 0;"                                                             \
                     : SUMS_##sums(0)                                                                        \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"((int)ADDS));                  \
    }
DEFINE_WGMMA(16, 8, "{%8, %9, %10, %11}, %12, %13")
DEFINE_WGMMA(32, 16, "{%16, %17, %18, %19}, %20, %21")
DEFINE_WGMMA(64, 32, "{%32, %33, %34, %35}, %36, %37")
DEFINE_WGMMA(128, 64, "{%64, %65, %66, %67}, %68, %69")

/* The same with `a` in shared memory too. */
template <bool ADDS> DEVICE_INLINE void wgmma(float (&c)[8][4], uint64_t a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" NAMES_32
                 "}, %32, %33, %34, 1, 1, 0, 0;"
                 : SUMS_32(0)
                 : "l"(a), "l"(b), "n"((int)ADDS));
}

/* These two enclose a group of wgmma. */
DEVICE_INLINE void start_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE_INLINE void commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Until only the last RUNNING groups may still run. `c` holds the results of the one before those. */
template <uint32_t RUNNING, uint32_t EIGHTS> DEVICE_INLINE void await_products(float (&c)[EIGHTS][4]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
#pragma unroll
    for (uint32_t i = 0; i < EIGHTS * 4; i++) /* keeps reads of the sums below the wait */
        asm volatile("" : "+f"(c[i / 4][i % 4])::"memory");
}

/* Starts the two steps of one of a chunk's two groups. On return, those of earlier calls have ended. */
template <uint32_t EIGHTS>
DEVICE_INLINE void multiply_group(float (&c)[EIGHTS][4], const uint32_t (&a)[2][4], uint32_t chunk,
                                  uint32_t group) {
    /* The descriptor: a 128-byte swizzle, 1,024 bytes from eight inputs to the next, and the address. */
    constexpr uint64_t LAYOUT = 1ULL << 62 | 64ULL << 32;
    uint32_t unit = (chunk & 0x3ffff) / 16 + group * 4;
    asm volatile("wgmma.fence.sync.aligned;" ::"r"(a[0][0]), "r"(a[0][1]), "r"(a[0][2]), "r"(a[0][3]),
                 "r"(a[1][0]), "r"(a[1][1]), "r"(a[1][2]), "r"(a[1][3])
                 : "memory"); /* naming the operands has them computed before it */
    wgmma(c, a[0], LAYOUT | unit);
    wgmma(c, a[1], LAYOUT | (unit + 2));
    asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 1;" ::: "memory");
}

template <uint32_t EIGHTS> DEVICE_INLINE void finish_groups(float (&c)[EIGHTS][4]) {
    await_products<0>(c);
}

#else

template <uint32_t EIGHTS>
DEVICE_INLINE void multiply_group(float (&c)[EIGHTS][4], const uint32_t (&a)[2][4], uint32_t chunk,
                                  uint32_t group) {
    uint32_t input = threadIdx.x % 8, unit = (group * 4 + threadIdx.x % WARP / 8) ^ input;
#pragma unroll
    for (uint32_t j = 0; j < EIGHTS; j++) {
        uint4 b;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(b.x), "=r"(b.y), "=r"(b.z), "=r"(b.w)
                     : "r"(chunk + ((j * 8 + input) * 8 + unit) * 16)
                     : "memory");
        mma(c[j], a[0], b.x, b.y);
        mma(c[j], a[1], b.z, b.w);
    }
}

template <uint32_t EIGHTS> DEVICE_INLINE void finish_groups(float (&)[EIGHTS][4]) {}

#endif
#endif
