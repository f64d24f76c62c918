/* How a warp reads weights: through a ring of tiles in shared memory that is its own, so that warps never
 * wait for each other, and the ring fills while the kernel before this one still runs. */
#ifndef NB_BACKEND_CUDA_TILE_READER_CUH
#define NB_BACKEND_CUDA_TILE_READER_CUH

#include "backend/cuda/fetch.cuh"
#include "backend/cuda/tile.cuh"
#include "quant/grid_points.h"

constexpr uint32_t MAX_RING_TILES = 8;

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

/* Calls `run` with the layout as a constant. Each test lies far from the last, and so costs a fetch of
 * instructions, as does a jump table. So a few layouts are tested in turn, the commonest first, and many are
 * found by halving. */
template <layout_set SET, typename Run> DEVICE_INLINE void with_tile_layout(nb_layout layout, Run run) {
    if constexpr (SET == FLOAT_LAYOUTS) {
        if (layout == NB_LAYOUT_BF16)
            return run(constant<NB_LAYOUT_BF16>());
        return run(constant<NB_LAYOUT_F16>());
    } else {
        constexpr nb_layout COMMONEST = NB_LAYOUT_4_U6_MIN;
        if (SET == USUAL_LAYOUTS && __builtin_expect(layout == COMMONEST, true))
            return run(constant<COMMONEST>());
        switch (layout) {
#define RUN(other, ...)                                                                                      \
    case other:                                                                                              \
        if constexpr (has_kernels(other) && is_in(SET, other) &&                                             \
                      (SET != USUAL_LAYOUTS || other != COMMONEST))                                          \
            return run(constant<other>());                                                                   \
        break;
            NB_FOR_QUANTIZED_LAYOUTS(RUN)
#undef RUN
        default: break;
        }
        __trap(); /* the back end has refused any other */
    }
}

/* tiles_across, for a kernel that knows its kind of weights. */
template <bool FLOATS> DEVICE_INLINE uint32_t tiles_of(uint32_t columns) {
    return FLOATS ? (columns + SLAB_COLUMNS - 1) / SLAB_COLUMNS : column_tiles(columns);
}

/* A team of whole warps copies a layout's grid, if it has one, to shared memory, where lookups at random are
 * several times quicker than in the L1 cache. The block must then synchronise. */
DEVICE_INLINE void stage_grid(nb_layout layout, uint32_t team_threads, uint32_t *points) {
    if (!nb_has_grid(layout))
        return;
    for (uint32_t i = threadIdx.x & (team_threads - 1); i < nb_grid_size(layout); i += team_threads)
        points[i] = in_weight_order(nb_grid_points[nb_first_point(layout) + i]);
}

DEVICE_INLINE uint32_t move_bits(uint32_t word, uint32_t from, uint32_t to) {
    return from > to ? word >> (from - to) : word << (to - from);
}

/* A lane's words for four steps, which are 16 values of each of its rows. With a grid, `low` has the first
 * row's steps and `other` the second's, each as four nibbles for biased_values. */
template <nb_layout LAYOUT> struct code_run {
    uint4 low, other;

    __device__ __forceinline__ uint32_t word(code_field field) const {
        bool in_other = nb_code_bits(LAYOUT) == 8 ? field.word / 4 % 2 : field.word >= 16;
        return word_of(in_other ? other : low, field.word % 4);
    }

    /* A field of one column, moved to bit `to`, and of each column that `repeat` has a bit for. */
    __device__ __forceinline__ uint32_t field(code_field place, uint32_t to, uint32_t repeat) const {
        return move_bits(word(place), place.shift, to) & (((1U << place.bits) - 1) << to) * repeat;
    }
};

/* The byte of `low` and `high` that each of the first four nibbles names. One with its top bit set gives that
 * byte's sign instead, and so 0 from a table whose entries are under 128. */
DEVICE_INLINE uint32_t look_up_bytes(uint32_t low, uint32_t high, uint32_t nibbles) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(nibbles));
    return bytes;
}

/* The magnitudes of four entries of the nonlinear codebook. Its first eight are the negative ones. */
DEVICE_INLINE uint32_t nonlinear_word(uint32_t first) {
    uint32_t word = 0;
#pragma unroll
    for (uint32_t i = 0; i < 4; i++)
        word |= abs(nb_nonlinear_value(first + i)) << 8 * i;
    return word;
}

/* One row's four codebook values of a step: the magnitudes of those of one sign, and zeros for the others.
 * E2M1's are doubled. */
template <nb_layout LAYOUT>
DEVICE_INLINE uint32_t magnitudes(const code_run<LAYOUT> &codes, uint32_t step, uint32_t half,
                                  bool negative) {
    uint32_t word = codes.word(field_of(LAYOUT, step, half, 0, 0));
    if constexpr (nb_codebook_of(LAYOUT) == NB_CODEBOOK_E2M1) {
        uint32_t nibbles = __byte_perm(word, 0, half ? 0x31 : 0x20) ^ (negative ? 0x8888 : 0);
        return look_up_bytes(0x03020100, 0x0c080604, nibbles);
    } else {
        uint32_t nibbles = (word ^ (negative ? 0 : 0x88888888)) >> 16 * half;
        uint32_t first = negative ? 0 : 8;
        return look_up_bytes(nonlinear_word(first), nonlinear_word(first + 4), nibbles);
    }
}

/* Where a grid's nibbles have their sign. With only three magnitudes, one table serves both signs. */
NB_CONSTEXPR uint32_t grid_sign_bit(nb_layout layout) {
    return nb_point_weights(layout) == 8 ? 2 : 3;
}

/* One row's four values of a step, as bytes that are 128 more. No magnitude is over 127, so no byte carries
 * or borrows. */
template <nb_layout LAYOUT>
DEVICE_INLINE uint32_t biased_values(const code_run<LAYOUT> &codes, uint32_t step, uint32_t half) {
    constexpr uint32_t BIAS = 0x80808080;
    if constexpr (nb_has_grid(LAYOUT)) {
        constexpr uint32_t LOW = (uint32_t)nb_grid_magnitudes(LAYOUT),
                           HIGH = nb_grid_magnitudes(LAYOUT) >> 32;
        uint32_t nibbles = word_of(half ? codes.other : codes.low, step % 4);
        if (grid_sign_bit(LAYOUT) == 2)
            return look_up_bytes(BIAS + LOW, BIAS - LOW, nibbles);
        return BIAS + look_up_bytes(LOW, HIGH, nibbles) - look_up_bytes(LOW, HIGH, nibbles ^ 0x8888);
    } else {
        return BIAS + magnitudes(codes, step, half, false) - magnitudes(codes, step, half, true);
    }
}

/* A weight is its scale times its code (or its codebook value), plus its offset. */
struct group_scales {
    float scales[2];  /* of the group's two runs of 16 */
    float offsets[2]; /* for a layout with minimums; the others' is that of their zero code */
};

/* The word of plane 3 that three-bit codes keep in these words of planes 0, 1 and 2. */
DEVICE_INLINE uint32_t gather_top_bits(uint32_t a, uint32_t b, uint32_t c) {
    return (a >> 3 & 0x11111111) | (b >> 2 & 0x22222222) | (c >> 1 & 0x44444444);
}

/* The masked bits of two bytes, times `factor`. As f16 subnormals they convert quicker than integers. */
DEVICE_INLINE float2 byte_fields(uint32_t bytes, uint32_t mask, float factor) {
    float2 pair = unpack_halves(__byte_perm(bytes, 0, 0x4140) & mask * 0x10001);
    return {pair.x * (factor * 0x1p24F), pair.y * (factor * 0x1p24F)};
}

/* A lane's view of a tile in shared memory. */
template <nb_layout LAYOUT> struct tile_view {
    const uint8_t *tile;
    const uint32_t *points; /* of a grid, from stage_grid */

    __device__ __forceinline__ uint4 plane(uint32_t index) const {
        return ((const uint4 *)(tile + index * PLANE_BYTES))[threadIdx.x % WARP];
    }

    /* The header's bytes for a row's group, from the lowest on. */
    __device__ __forceinline__ uint32_t scale_bytes(uint32_t half, uint32_t group) const {
        uint32_t row = threadIdx.x % WARP / 4 + half * 8;
        if (nb_has_half_scales(LAYOUT))
            return *(const uint16_t *)(tile + byte_scale_place(LAYOUT, row, 2 * group));
        return tile[byte_scale_place(LAYOUT, row, group)];
    }

    /* The point that index i of a row's group names: see nb_grid_index. */
    __device__ __forceinline__ uint32_t point(uint32_t slab, uint32_t half, uint32_t i) const {
        constexpr uint32_t BITS = nb_high_index_bits(LAYOUT);
        uint32_t offset = move_bits(word_of(plane(1 + i / 4), slab * 2 + half), i % 4 * 8, 2) & 255 << 2;
        if (BITS) {
            uint32_t bytes = scale_bytes(half, slab * 4 + threadIdx.x % 4);
            offset |= move_bits(bytes, i * BITS / 4 * 8 + 4 + i * BITS % 4, 10) & ((1U << BITS) - 1) << 10;
        }
        return *(const uint32_t *)((const uint8_t *)points + offset);
    }

    __device__ __forceinline__ uint4 grid_steps(uint32_t run, uint32_t half) const {
        uint32_t slab = run / 2, steps[4];
#pragma unroll
        for (uint32_t i = 0; i < 2; i++) {
            uint32_t octet = run % 2 * 2 + i;
            uint32_t signs = move_bits(word_of(plane(0), slab * 2 + half), octet, grid_sign_bit(LAYOUT));
            uint32_t magnitudes =
                nb_point_weights(LAYOUT) == 8
                    ? point(slab, half, octet)
                    : __byte_perm(point(slab, half, 2 * octet), point(slab, half, 2 * octet + 1), 0x5410);
            steps[2 * i] = magnitudes | (signs & 0x11111111U << grid_sign_bit(LAYOUT));
            steps[2 * i + 1] = steps[2 * i] >> 16;
        }
        return {steps[0], steps[1], steps[2], steps[3]};
    }

    __device__ __forceinline__ code_run<LAYOUT> codes(uint32_t run) const {
        constexpr uint32_t EXTRA = high_bits(LAYOUT);
        if constexpr (nb_has_grid(LAYOUT))
            return {grid_steps(run, 0), grid_steps(run, 1)};
        else if (nb_code_bits(LAYOUT) == 2)
            return {plane(run / 2), uint4{}};
        else if (nb_code_bits(LAYOUT) == 8)
            return {plane(2 * run), plane(2 * run + 1)};
        else if (nb_code_bits(LAYOUT) == 3 && run == 3) {
            uint4 a = plane(0), b = plane(1), c = plane(2);
            return {{gather_top_bits(a.x, b.x, c.x), gather_top_bits(a.y, b.y, c.y),
                     gather_top_bits(a.z, b.z, c.z), gather_top_bits(a.w, b.w, c.w)},
                    uint4{}};
        } else {
            return {plane(run), EXTRA ? plane(4 + run * EXTRA / 4) : uint4{}};
        }
    }

    template <typename Value>
    __device__ __forceinline__ Value header(uint32_t half, uint32_t block, uint32_t index) const {
        return *(const Value *)(tile + header_place(LAYOUT, threadIdx.x % WARP / 4 + half * 8, block, index));
    }

    /* Of this lane's group in both slabs, times `factor`. */
    __device__ __forceinline__ void decode_scales(uint32_t half, float factor,
                                                  group_scales (&groups)[2]) const {
        uint32_t own = threadIdx.x % 4;
        if constexpr (nb_scale_format_of(LAYOUT) == NB_SCALE_U6) {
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
                float offset = pair.y * (block.y * (factor * -0x1p24F));
                groups[slab] = {{scale, scale}, {offset, offset}};
            }
        } else {
#pragma unroll
            for (uint32_t slab = 0; slab < 2; slab++)
                groups[slab] = plain_scales(half, slab * 4 + own, factor);
        }
    }

    __device__ __forceinline__ group_scales plain_scales(uint32_t half, uint32_t group, float factor) const {
        constexpr nb_scale_format FORMAT = nb_scale_format_of(LAYOUT);
        if constexpr (FORMAT == NB_SCALE_I8) {
            uint32_t row = threadIdx.x % WARP / 4 + half * 8;
            float block = __half2float(header<__half>(half, 0, nb_byte_scales(LAYOUT))) * factor;
            if constexpr (nb_has_half_scales(LAYOUT)) {
                char2 bytes = *(const char2 *)(tile + byte_scale_place(LAYOUT, row, 2 * group));
                return {{bytes.x * block, bytes.y * block}};
            } else {
                float scale = (int8_t)tile[byte_scale_place(LAYOUT, row, group)] * block;
                return {{scale, scale}};
            }
        } else if constexpr (FORMAT == NB_SCALE_ODD) {
            float block = __half2float(header<__half>(half, 0, nb_byte_scales(LAYOUT))) * factor;
            float2 odd = byte_fields(scale_bytes(half, group) << 1 | 0x101, 31, block * nb_grid_unit(LAYOUT));
            return {{odd.x, nb_has_half_scales(LAYOUT) ? odd.y : odd.x}};
        } else if constexpr (FORMAT == NB_SCALE_U4) {
            float2 block = unpack_halves(header<uint32_t>(half, 0, nb_byte_scales(LAYOUT)));
            float2 scales = byte_fields(scale_bytes(half, group), 15, block.x * factor);
            float2 offsets = byte_fields(scale_bytes(half, group), 15 << 4, block.y * (factor / -16));
            return {{scales.x, scales.y}, {offsets.x, offsets.y}};
        } else if constexpr (FORMAT == NB_SCALE_ZERO) {
            float2 pair =
                unpack_halves(header<uint32_t>(half, group * NB_GROUP / nb_block_values(LAYOUT), 0));
            float scale = pair.x * factor;
            return {{scale, scale}, {-scale * pair.y, -scale * pair.y}};
        } else if constexpr (FORMAT == NB_SCALE_E8M0) {
            uint32_t exponent = header<uint8_t>(half, group, 0);
            float scale = exponent == 255 ? 0 : __uint_as_float(exponent << 23) * factor;
            return {{scale, scale}};
        } else {
            static_assert(FORMAT == NB_SCALE_F16, "a scale format that has no reader");
            float scale = __half2float(header<__half>(half, group, 0)) * factor;
            float offset =
                nb_has_minimums(LAYOUT) ? __half2float(header<__half>(half, group, 2)) * factor : 0;
            return {{scale, scale}, {offset, offset}};
        }
    }
};

#endif
