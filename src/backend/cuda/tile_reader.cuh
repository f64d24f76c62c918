/* How a warp reads weights: through a ring of tiles in shared memory that is its own, so that warps never
 * wait for each other, and the ring fills while the kernel before this one still runs. */
#ifndef NB_BACKEND_CUDA_TILE_READER_CUH
#define NB_BACKEND_CUDA_TILE_READER_CUH

#include "backend/cuda/fetch.cuh"
#include "backend/cuda/tile.cuh"

constexpr uint32_t MOST_RING_TILES = 8;

struct tile_ring {
    uint8_t *memory;
    barrier *landed;
    uint32_t bytes; /* of a tile */
    uint32_t slots;
    uint64_t policy;
    ring_place head;

    __device__ __forceinline__ tile_ring(uint8_t *memory, uint32_t memory_bytes, barrier *landed,
                                         uint32_t bytes, bool read_once)
        : memory(memory), landed(landed), bytes(bytes), slots(min(memory_bytes / bytes, MOST_RING_TILES)),
          policy(cache_policy(read_once)) {
        if (threadIdx.x % WARP < slots)
            landed[threadIdx.x % WARP].init(FETCH_ARRIVALS);
        __syncwarp();
    }

    __device__ __forceinline__ void fill(uint32_t slot, const uint8_t *tile) {
        fetch(memory + slot * bytes, tile, bytes, &landed[slot], policy);
    }

    __device__ __forceinline__ const uint8_t *front() {
        landed[head.slot].wait(head.parity);
        return memory + head.slot * bytes;
    }

    /* `next` takes the front tile's slot, unless it is NULL. */
    __device__ __forceinline__ void pop(const uint8_t *next) {
        __syncwarp();
        if (next)
            fill(head.slot, next);
        head.advance(slots);
    }
};

/* One instruction, which also picks the byte out of its word. */
template <typename Byte> DEVICE_INLINE float byte_value(uint32_t word) {
    float value;
    if ((Byte)-1 < (Byte)1)
        asm("cvt.rn.f32.s8 %0, %1;" : "=f"(value) : "r"(word));
    else
        asm("cvt.rn.f32.u8 %0, %1;" : "=f"(value) : "r"(word));
    return value;
}

/* A lane's view of a tile. Its rows are lane / 4 (half 0) and eight below that (half 1). The four lanes of a
 * row share the work of decoding its scales: each takes a quarter of the columns. */
template <nb_type TYPE> struct tile_view {
    static constexpr uint32_t SCALES = TYPE == NB_Q6_K ? 4 : 2; /* in a quarter of a row */
    /* An operand is its code times this, or an MXFP4 value times this. */
    static constexpr float UNIT = TYPE == NB_MXFP4 ? 0x1p-14F : 0x1p-24F;
    const uint8_t *tile;

    /* How far up the codes of a half lie in their f16. */
    static __device__ __forceinline__ uint32_t code_shift(uint32_t half) {
        return TYPE == NB_MXFP4 || TYPE == NB_Q8_0 ? 0 : 4 * half;
    }

    __device__ __forceinline__ uint4 plane(uint32_t index) const {
        return ((const uint4 *)(tile + index * PLANE_BYTES))[threadIdx.x % WARP];
    }

    /* The planes that the four steps of a quarter need. */
    struct quarter {
        uint4 low, other;

        __device__ __forceinline__ uint32_t field(uint32_t step, uint32_t reg, uint32_t high,
                                                  uint32_t to) const {
            code_field place = field_of(TYPE, step, reg, high);
            bool in_other = TYPE == NB_Q8_0 ? place.word / 4 % 2 : place.word >= 16;
            uint32_t word = word_of(in_other ? other : low, place.word % 4);
            word = place.shift > to ? word >> (place.shift - to) : word << (to - place.shift);
            return word & (((1U << place.bits) - 1) << to) * 0x10001;
        }

        /* Register `reg` of the A operand of one of the tile's 16 steps. */
        __device__ __forceinline__ uint32_t operand(uint32_t step, uint32_t reg) const {
            uint32_t shift = code_shift(reg % 2);
            return TYPE == NB_MXFP4 ? field(step, reg, 0, 9) | field(step, reg, 1, 15)
                                    : field(step, reg, 0, shift) | field(step, reg, 1, shift + 4);
        }
    };

    __device__ __forceinline__ quarter codes(uint32_t index) const {
        uint32_t extra = nb_facts(TYPE).code_bits - 4;
        if (TYPE == NB_Q8_0)
            return {plane(2 * index), plane(2 * index + 1)};
        return {plane(index), extra ? plane(4 + index * extra / 4) : uint4{}};
    }

    template <typename Value>
    __device__ __forceinline__ Value header(uint32_t half, uint32_t block, uint32_t index) const {
        return *(const Value *)(tile + header_place(TYPE, threadIdx.x % WARP / 4 + half * 8, block, index));
    }

    /* For this lane's quarter: a weight, times `factor`, is its scale times its code, plus its offset. */
    __device__ __forceinline__ void decode_scales(uint32_t half, float factor, float (&scales)[SCALES],
                                                  float (&offsets)[SCALES]) const {
        uint32_t mine = threadIdx.x % 4;
        if constexpr (TYPE == NB_Q4_K || TYPE == NB_Q5_K) {
            uint4 words = header<uint4>(half, 0, 0);
            float2 block = unpack_halves(words.x);
            uint32_t steps =
                mine < 2 ? words.y & 0x3f3f3f3f : (words.w & 0x0f0f0f0f) | (words.y >> 2 & 0x30303030);
            uint32_t minimums =
                mine < 2 ? words.z & 0x3f3f3f3f : (words.w >> 4 & 0x0f0f0f0f) | (words.z >> 2 & 0x30303030);
            uint32_t bytes = __byte_perm(steps, minimums, mine % 2 ? 0x7632 : 0x5410);
#pragma unroll
            for (uint32_t i = 0; i < SCALES; i++) {
                scales[i] = byte_value<uint8_t>(bytes >> 8 * i) * (block.x * factor);
                offsets[i] = byte_value<uint8_t>(bytes >> (16 + 8 * i)) * (-block.y * factor);
            }
        } else {
#pragma unroll
            for (uint32_t i = 0; i < SCALES; i++) {
                auto half_of = [&](uint32_t index) {
                    float2 pair = unpack_halves(header<uint32_t>(half, 2 * mine, index));
                    return (i ? pair.y : pair.x) * factor;
                };
                if constexpr (TYPE == NB_Q6_K) {
                    uint32_t bytes = header<uint32_t>(half, 2 * mine, 0); /* a block counts as two bytes */
                    scales[i] = byte_value<int8_t>(bytes >> 8 * i) *
                                (__half2float(header<__half>(half, 0, 16)) * factor);
                } else if constexpr (TYPE == NB_MXFP4) {
                    uint32_t exponent = header<uint16_t>(half, 2 * mine, 0) >> 8 * i & 255;
                    scales[i] = exponent == 255 ? 0 : __uint_as_float(exponent << 23) * factor;
                } else {
                    scales[i] = half_of(0);
                }
                offsets[i] = TYPE == NB_Q4_1 ? half_of(2) : -(float)nb_facts(TYPE).zero_code * scales[i];
            }
        }
    }
};

#endif
