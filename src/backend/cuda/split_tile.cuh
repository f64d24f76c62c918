/* Products of 16 x 16 tiles on tensor cores, for values of any size that need more than f16's 11 bits. Each
 * is split into a bf16 and a bf16 of the rest, and three products of the parts keep about 16 bits. A warp
 * holds a tile in the same places whether it is a sum or an operand, so results go straight into the next
 * product. */
#ifndef NB_BACKEND_CUDA_SPLIT_TILE_CUH
#define NB_BACKEND_CUDA_SPLIT_TILE_CUH

#include "backend/cuda/fetch.cuh"

#include <cuda_bf16.h>

constexpr uint32_t TILE_SIDE = 16, LANE_VALUES = TILE_SIDE * TILE_SIDE / WARP;

/* Where a lane's value i lies in the tile. */
DEVICE_INLINE uint32_t row_in_tile(uint32_t i) {
    return threadIdx.x % WARP / 4 + i / 2 % 2 * 8;
}

DEVICE_INLINE uint32_t column_in_tile(uint32_t i) {
    return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
}

struct float_tile {
    float halves[2][4]; /* eight columns each, as mma() has its sums */

    __device__ __forceinline__ float &operator[](uint32_t i) {
        return halves[i / 4][i % 4];
    }

    __device__ __forceinline__ float operator[](uint32_t i) const {
        return halves[i / 4][i % 4];
    }
};

/* Each word has two of a float_tile's values, in order. */
struct split_tile {
    uint32_t high[4], low[4];
};

DEVICE_INLINE uint32_t pack_bf16(float first, float second) {
    __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<uint32_t &>(pair);
}

DEVICE_INLINE void split_pair(float first, float second, uint32_t &high, uint32_t &low) {
    high = pack_bf16(first, second);
    low = pack_bf16(first - __uint_as_float(high << 16), second - __uint_as_float(high & 0xffff0000));
}

DEVICE_INLINE split_tile split(const float_tile &tile) {
    split_tile parts;
#pragma unroll
    for (uint32_t i = 0; i < 4; i++)
        split_pair(tile[2 * i], tile[2 * i + 1], parts.high[i], parts.low[i]);
    return parts;
}

/* The row of a tile of bf16 in shared memory, and the word in that row, that a lane names to load_tile. */
template <bool TRANSPOSES> DEVICE_INLINE uint2 place_to_load() {
    uint32_t lane = threadIdx.x % WARP, odd_eight = lane / 8 % 2, second_half = lane / 16;
    if (TRANSPOSES)
        return {lane % 8 + odd_eight * 8, second_half * 4};
    return {lane % 8 + second_half * 8, odd_eight * 4};
}

/* The middle two words are crossed, so that those which mma takes as one operand arrive side by side. */
template <bool TRANSPOSES> DEVICE_INLINE void load_tile(uint32_t (&words)[4], const uint32_t *place) {
    if constexpr (TRANSPOSES)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[2]), "=r"(words[1]), "=r"(words[3])
                     : "r"(shared_address(place))
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[2]), "=r"(words[1]), "=r"(words[3])
                     : "r"(shared_address(place))
                     : "memory");
}

/* As mma(), for bf16. */
DEVICE_INLINE void mma_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* sums[i][j] += a's row i . b's row j */
DEVICE_INLINE void add_dots(float_tile &sums, const split_tile &a, const split_tile &b) {
#pragma unroll
    for (uint32_t half = 0; half < 2; half++) {
        mma_bf16(sums.halves[half], a.low, b.high[half], b.high[half + 2]);
        mma_bf16(sums.halves[half], a.high, b.low[half], b.low[half + 2]);
        mma_bf16(sums.halves[half], a.high, b.high[half], b.high[half + 2]);
    }
}

#endif
