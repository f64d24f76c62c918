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

    __device__ __forceinline__ tile_ring(uint8_t *memory, uint32_t slots, barrier *landed, uint32_t bytes,
                                         bool read_once)
        : memory(memory), landed(landed), bytes(bytes), slots(slots), policy(cache_policy(read_once)) {
        if (threadIdx.x % WARP < slots)
            landed[threadIdx.x % WARP].init(FETCH_ARRIVALS);
        __syncwarp();
    }

    __device__ __forceinline__ void fill(uint32_t slot, const uint8_t *tile) {
        fetch(memory + slot * bytes, tile, bytes, &landed[slot], policy);
    }

    /* For a slot's first tile. Asking for all at once would delay the loads of the kernel that is running. */
    __device__ __forceinline__ void start(uint32_t slot, const uint8_t *tile, bool one_by_one) {
        if (OVERLAPS && slot && one_by_one)
            landed[slot - 1].wait(0);
        fill(slot, tile);
    }

    __device__ __forceinline__ const uint8_t *front() {
        landed[head.slot].wait(head.parity);
        return memory + head.slot * bytes;
    }

    /* Gives the front tile's slot to another. */
    __device__ __forceinline__ void refill(const uint8_t *tile) {
        __syncwarp();
        fill(head.slot, tile);
    }

    __device__ __forceinline__ void pop() {
        head.advance(slots);
    }
};

/* Calls `run` with the type as a constant. The commonest is tested first, as a jump table costs a load. */
template <typename Run> DEVICE_INLINE void with_quantized_type(nb_type type, Run run) {
    if (__builtin_expect(type == NB_Q4_K, true))
        return run(constant<NB_Q4_K>());
#define RUN(other)                                                                                           \
    if constexpr (other != NB_Q4_K)                                                                          \
        if (type == other)                                                                                   \
            return run(constant<other>());
    NB_FOR_QUANTIZED_TYPES(RUN)
#undef RUN
}

/* Kernels are compiled apart for F16 and BF16, so that those cost the quantized types no registers. */
template <bool FLOATS, typename Run> DEVICE_INLINE void with_tile_type(nb_type type, Run run) {
    if constexpr (!FLOATS)
        with_quantized_type(type, run);
    else if (type == NB_BF16)
        run(constant<NB_BF16>());
    else
        run(constant<NB_F16>());
}

/* tiles_across, for a kernel that knows its kind of weights. */
template <bool FLOATS> DEVICE_INLINE uint32_t tiles_of(uint32_t columns) {
    return FLOATS ? (columns + SLAB_COLUMNS - 1) / SLAB_COLUMNS : column_tiles(columns);
}

DEVICE_INLINE uint32_t move_bits(uint32_t word, uint32_t from, uint32_t to) {
    return from > to ? word >> (from - to) : word << (to - from);
}

/* A lane's words for four steps, which are 16 values of each of its rows. */
template <nb_type TYPE> struct code_run {
    uint4 low, other;

    __device__ __forceinline__ uint32_t word(code_field field) const {
        bool in_other = TYPE == NB_Q8_0 ? field.word / 4 % 2 : field.word >= 16;
        return word_of(in_other ? other : low, field.word % 4);
    }

    /* A field of one column, moved to bit `to`, and of each column that `repeat` has a bit for. */
    __device__ __forceinline__ uint32_t field(code_field place, uint32_t to, uint32_t repeat) const {
        return move_bits(word(place), place.shift, to) & (((1U << place.bits) - 1) << to) * repeat;
    }
};

/* A weight is its scale times its code (or its MXFP4 value), plus its offset. */
struct group_scales {
    float scales[2]; /* of the group's two runs of 16, which differ only in Q6_K */
    float offset;    /* for a type with minimums; the others' is that of their zero code */
};

/* A lane's view of a tile in shared memory. */
template <nb_type TYPE> struct tile_view {
    const uint8_t *tile;

    __device__ __forceinline__ uint4 plane(uint32_t index) const {
        return ((const uint4 *)(tile + index * PLANE_BYTES))[threadIdx.x % WARP];
    }

    __device__ __forceinline__ code_run<TYPE> codes(uint32_t run) const {
        uint32_t extra = nb_facts(TYPE).code_bits - 4;
        if (TYPE == NB_Q8_0)
            return {plane(2 * run), plane(2 * run + 1)};
        return {plane(run), extra ? plane(4 + run * extra / 4) : uint4{}};
    }

    template <typename Value>
    __device__ __forceinline__ Value header(uint32_t half, uint32_t block, uint32_t index) const {
        return *(const Value *)(tile + header_place(TYPE, threadIdx.x % WARP / 4 + half * 8, block, index));
    }

    /* Of this lane's group in both slabs, times `factor`. */
    __device__ __forceinline__ void decode_scales(uint32_t half, float factor,
                                                  group_scales (&groups)[2]) const {
        uint32_t own = threadIdx.x % 4;
        if constexpr (TYPE == NB_Q4_K || TYPE == NB_Q5_K) {
            /* A scale and a minimum side by side, as f16 subnormals: those convert quicker than integers. */
            uint4 words = header<uint4>(half, 0, 0);
            uint32_t pick = own * 0x0101 + 0x0400, bytes = __byte_perm(words.y, words.z, pick);
            uint32_t nibbles = __byte_perm(words.w, words.w >> 4, pick);
            uint32_t pairs[2] = {bytes & 0x003f003f, (nibbles & 0x000f000f) | (bytes >> 2 & 0x00300030)};
            float2 block = unpack_halves(words.x);
#pragma unroll
            for (uint32_t slab = 0; slab < 2; slab++) {
                float2 pair = unpack_halves(pairs[slab]);
                float scale = pair.x * (block.x * (factor * 0x1p24F));
                groups[slab] = {{scale, scale}, pair.y * (block.y * (factor * -0x1p24F))};
            }
        } else {
#pragma unroll
            for (uint32_t slab = 0; slab < 2; slab++)
                groups[slab] = plain_scales(half, slab * 4 + own, factor);
        }
    }

    __device__ __forceinline__ group_scales plain_scales(uint32_t half, uint32_t group, float factor) const {
        if constexpr (TYPE == NB_Q6_K) { /* its header is laid out as two bytes for each group */
            float block = __half2float(header<__half>(half, 0, 16)) * factor;
            char2 bytes = header<char2>(half, group, 0);
            return {{bytes.x * block, bytes.y * block}};
        } else if constexpr (TYPE == NB_MXFP4) {
            uint32_t exponent = header<uint8_t>(half, group, 0);
            float scale = exponent == 255 ? 0 : __uint_as_float(exponent << 23) * factor;
            return {{scale, scale}};
        } else {
            float scale = __half2float(header<__half>(half, group, 0)) * factor;
            return {{scale, scale},
                    TYPE == NB_Q4_1 ? __half2float(header<__half>(half, group, 2)) * factor : 0};
        }
    }
};

#endif
