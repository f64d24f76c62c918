/* Quantized weights (see tile.cuh) times up to 32 inputs, on tensor cores.
 *
 * A warp takes 16 rows and every n-th tile along them, with two tiles in flight in registers; up to 8
 * warps share the rows, and add their sums in a fixed order. Codes enter the mma exactly, and each
 * group's f32 result is scaled afterwards, so the only rounding is that of the inputs to f16. Inputs are
 * the B operand: eight cost the same as one. */
#include "backend/cuda/product.cuh"

/* One instruction, which also picks the byte out of its word. */
template <typename Byte> static __device__ __forceinline__ float byte_value(uint32_t word) {
    float value;
    if ((Byte)-1 < (Byte)1)
        asm("cvt.rn.f32.s8 %0, %1;" : "=f"(value) : "r"(word));
    else
        asm("cvt.rn.f32.u8 %0, %1;" : "=f"(value) : "r"(word));
    return value;
}

template <nb_type TYPE> struct loaded_tile {
    uint4 planes[8];  /* code_bits of them are used */
    uint4 headers[2]; /* for this lane's two rows */
    uint4 seconds[2];

    __device__ __forceinline__ void load(const uint8_t *tile, uint32_t lane) {
#pragma unroll
        for (uint32_t i = 0; i < nb_facts(TYPE).code_bits; i++)
            planes[i] = load_once(tile + i * PLANE_BYTES + lane * 16);
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            uint32_t row = lane / 4 + half * 8;
            if (TYPE == NB_MXFP4) {
                uint2 exponents = __ldg((const uint2 *)(tile + header_place(TYPE, row, 0, 0)));
                headers[half] = make_uint4(exponents.x, exponents.y, 0, 0);
            } else {
                headers[half] = load_once(tile + header_place(TYPE, row, 0, 0));
            }
            if (TYPE == NB_Q4_1)
                seconds[half] = load_once(tile + header_place(TYPE, row, 0, 2));
            if (TYPE == NB_Q6_K)
                seconds[half].x = __ldg((const uint16_t *)(tile + header_place(TYPE, row, 0, 16)));
        }
    }

    /* How far up the codes of the lower (0) or upper (1) eight rows lie in their f16. */
    static __device__ __forceinline__ uint32_t code_shift(uint32_t half) {
        return TYPE == NB_MXFP4 || TYPE == NB_Q8_0 ? 0 : 4 * half;
    }

    __device__ __forceinline__ uint32_t field(uint32_t step, uint32_t reg, uint32_t high, uint32_t to) const {
        code_field place = field_of(TYPE, step, reg, high);
        uint32_t word = word_of(planes[place.word / 4], place.word % 4);
        word = place.shift > to ? word >> (place.shift - to) : word << (to - place.shift);
        return word & (((1U << place.bits) - 1) << to) * 0x10001;
    }

    __device__ __forceinline__ void operand(uint32_t step, uint32_t (&a)[4]) const {
#pragma unroll
        for (uint32_t reg = 0; reg < 4; reg++) {
            uint32_t shift = code_shift(reg % 2);
            a[reg] = TYPE == NB_MXFP4 ? field(step, reg, 0, 9) | field(step, reg, 1, 15)
                                      : field(step, reg, 0, shift) | field(step, reg, 1, shift + 4);
            uint32_t zero = (nb_facts(TYPE).zero_code << shift) * 0x10001;
            if (zero) {
                half2 centred = __hsub2(reinterpret_cast<half2 &>(a[reg]), reinterpret_cast<half2 &>(zero));
                a[reg] = reinterpret_cast<uint32_t &>(centred);
            }
        }
    }

    static __device__ __forceinline__ float half_at(const uint4 &halves, uint32_t index) {
        float2 pair = unpack_halves(word_of(halves, index / 2));
        return index % 2 ? pair.y : pair.x;
    }

    /* A weight is tile_scale * step_scale * its operand, plus offset_scale * its group's offset. */
    __device__ __forceinline__ float tile_scale(uint32_t half) const {
        float unshift = 1.0F / (1 << code_shift(half));
        if (TYPE == NB_Q4_K || TYPE == NB_Q5_K)
            return half_at(headers[half], 0) * unshift;
        return TYPE == NB_Q6_K ? half_at(seconds[half], 0) * unshift : unshift;
    }

    __device__ __forceinline__ float step_scale(uint32_t half, uint32_t step) const {
        const uint4 &header = headers[half];
        uint32_t group = step / 2;
        if (TYPE == NB_Q4_K || TYPE == NB_Q5_K) {
            uint32_t bytes =
                group < 4 ? header.y & 0x3f3f3f3f : (header.w & 0x0f0f0f0f) | (header.y >> 2 & 0x30303030);
            return byte_value<uint8_t>(bytes >> group % 4 * 8);
        }
        if (TYPE == NB_Q6_K)
            return byte_value<int8_t>(word_of(header, step / 4) >> step % 4 * 8);
        if (TYPE == NB_MXFP4) {
            uint32_t exponent = word_of(header, group / 4) >> group % 4 * 8 & 255;
            return exponent == 255 ? 0 : __uint_as_float(exponent << 23);
        }
        return half_at(header, group);
    }

    __device__ __forceinline__ float offset_scale(uint32_t half) const {
        return TYPE == NB_Q4_1 ? CODE_UNIT : -half_at(headers[half], 1);
    }

    /* Two groups' offsets as halves: this lane's part of an A operand. */
    __device__ __forceinline__ uint32_t offsets(uint32_t half, uint32_t pair) const {
        if (TYPE == NB_Q4_1)
            return word_of(seconds[half], pair);
        const uint4 &header = headers[half];
        uint32_t bytes =
            pair < 2 ? header.z & 0x3f3f3f3f : (header.w >> 4 & 0x0f0f0f0f) | (header.z >> 2 & 0x30303030);
        return __byte_perm(bytes, 0, pair % 2 ? 0x4342 : 0x4140);
    }
};

/* For each eight inputs, `rows` leads from `staged` to their tile, and `slots` to this lane's part of it. */
template <nb_type TYPE, int INPUT_TILES>
static __device__ __forceinline__ void
add_tile(const loaded_tile<TYPE> &tile, const staged_tile *staged, const uint32_t (&rows)[INPUT_TILES],
         const uint32_t (&slots)[INPUT_TILES], float (&sums)[INPUT_TILES][4]) {
    float scaled[INPUT_TILES][4] = {};
#pragma unroll
    for (uint32_t group = 0; group < NB_GROUPS_PER_SUPER_BLOCK; group++) {
        uint32_t a[2][4];
        tile.operand(2 * group, a[0]);
        tile.operand(2 * group + 1, a[1]);
#pragma unroll
        for (uint32_t i = 0; i < INPUT_TILES; i++) {
            uint4 b = staged[rows[i]].halves[group][slots[i]];
            float first[4] = {}, second[4] = {};
            mma(first, a[0], b.x, b.y);
            mma(TYPE == NB_Q6_K ? second : first, a[1], b.z, b.w);
#pragma unroll
            for (uint32_t c = 0; c < 4; c++) {
                scaled[i][c] = fmaf(first[c], tile.step_scale(c / 2, 2 * group), scaled[i][c]);
                if (TYPE == NB_Q6_K)
                    scaled[i][c] = fmaf(second[c], tile.step_scale(c / 2, 2 * group + 1), scaled[i][c]);
            }
        }
    }
#pragma unroll
    for (uint32_t i = 0; i < INPUT_TILES; i++) {
        float offsets[4] = {};
        if (nb_has_minimums(TYPE)) { /* all eight groups' offsets times their inputs' sums, in one mma */
            uint32_t low = tile.offsets(0, threadIdx.x % 4), high = tile.offsets(1, threadIdx.x % 4);
            uint2 b = staged[rows[i]].sums[slots[i]];
            mma(offsets, {low, high, low, high}, b.x, b.y);
        }
#pragma unroll
        for (uint32_t c = 0; c < 4; c++) {
            sums[i][c] = fmaf(scaled[i][c], tile.tile_scale(c / 2), sums[i][c]);
            if (nb_has_minimums(TYPE))
                sums[i][c] = fmaf(offsets[c], tile.offset_scale(c / 2), sums[i][c]);
        }
    }
}

/* A block lives for microseconds when decoding, so that case has a copy without the routing. */
template <nb_type TYPE, int INPUT_TILES, bool MAY_ROUTE = true>
static __global__ void __launch_bounds__(PRODUCT_WARPS *WARP, 2)
    multiply_tiles(const __grid_constant__ product_launch work) {
    constexpr uint32_t INPUTS = INPUT_TILES * MMA_INPUTS, FLIGHT = INPUT_TILES == 1 ? 2 : 1;
    __shared__ float partial[PRODUCT_WARPS][INPUTS][TILE_ROWS + 4];
    let_next_kernel_start();
    uint32_t lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    uint32_t split = 1 << work.split_bits, part = warp & (split - 1);
    uint32_t unit = (blockIdx.x * PRODUCT_WARPS + warp) >> work.split_bits;
    bool idle = unit >= work.units;
    assignment mine = assign(work, idle ? 0 : unit, TILE_ROWS, MAY_ROUTE);
    if (mine.routed && !mine.inputs)
        return;
    nb_packed matrix = mine.projection->matrix;
    matrix.type = TYPE;
    const uint8_t *tiles =
        first_tile(matrix, mine.expert * row_tiles(matrix.rows) + mine.first_row / TILE_ROWS);
    uint32_t count = idle ? 0 : column_tiles(matrix.columns);

    loaded_tile<TYPE> flight[FLIGHT];
#pragma unroll
    for (uint32_t i = 0; i < FLIGHT; i++)
        if (part + i * split < count)
            flight[i].load(tiles + (part + i * split) * tile_bytes(TYPE), lane);
    uint32_t rows[INPUT_TILES], slots[INPUT_TILES];
#pragma unroll
    for (uint32_t i = 0; i < INPUT_TILES; i++) { /* lanes past the last input repeat it, and are not stored */
        uint32_t input = input_row(work, mine, min(i * MMA_INPUTS + lane / 4, mine.inputs - 1));
        rows[i] = input / MMA_INPUTS * count;
        slots[i] = input % MMA_INPUTS * 4 + lane % 4;
    }
    await_inputs();

    if (part == 0 && !mine.routed) /* needed last, when nothing would hide the wait */
        asm volatile("prefetch.global.L1 [%0];" ::"l"(work.inputs.factors + mine.first));
    float sums[INPUT_TILES][4] = {};
    for (uint32_t first = part; first < count; first += FLIGHT * split) {
#pragma unroll
        for (uint32_t i = 0; i < FLIGHT; i++) {
            uint32_t at = first + i * split;
            if (at < count)
                add_tile(flight[i], work.inputs.tiles + at, rows, slots, sums);
            if (at + FLIGHT * split < count)
                flight[i].load(tiles + (uint64_t)(at + FLIGHT * split) * tile_bytes(TYPE), lane);
        }
    }

#pragma unroll
    for (uint32_t i = 0; i < INPUT_TILES; i++)
#pragma unroll
        for (uint32_t c = 0; c < 4; c++)
            partial[warp][i * MMA_INPUTS + lane % 4 * 2 + c % 2][lane / 4 + c / 2 * 8] = sums[i][c];
    __syncthreads();
    for (uint32_t item = part * WARP + lane; !idle && item < mine.inputs * TILE_ROWS; item += split * WARP) {
        uint32_t input = item / TILE_ROWS, row = item % TILE_ROWS;
        float sum = 0;
#pragma unroll
        for (uint32_t other = 0; other < PRODUCT_WARPS; other++)
            sum += other < split ? partial[warp - part + other][input][row] : 0;
        store_result(work, mine, unit, mine.first_row + row, input, sum,
                     TYPE == NB_MXFP4 ? 0x1p14F : 1 / CODE_UNIT);
    }
}

/* Few inputs are bound by memory, and want every warp to have only a couple of tiles. Many inputs are bound
 * by reading them, and want a block's warps on different rows, where they share those reads in L1. */
static uint32_t choose_split_bits(const nb_cuda *cuda, uint64_t warps_unsplit, uint32_t tiles,
                                  bool many_inputs) {
    uint64_t enough_warps = (uint64_t)cuda->processors * 2 * PRODUCT_WARPS;
    uint32_t bits = 0;
    while (1U << bits < NB_MIN(PRODUCT_WARPS, tiles) &&
           (warps_unsplit << bits < enough_warps || (!many_inputs && 2U << bits < tiles)))
        bits++;
    return bits;
}

template <nb_type TYPE>
static void launch_type(nb_cuda *cuda, const product_launch &work, uint32_t input_tiles, dim3 blocks) {
    launch(cuda,
           input_tiles == 1   ? (work.experts ? multiply_tiles<TYPE, 1> : multiply_tiles<TYPE, 1, false>)
           : input_tiles == 2 ? multiply_tiles<TYPE, 2>
                              : multiply_tiles<TYPE, MOST_INPUT_TILES>,
           blocks, PRODUCT_WARPS * WARP, work);
}

void nb_cuda_multiply_tiles(nb_cuda *cuda, product_launch work) {
    uint32_t all_tiles = 0;
    for (uint32_t i = 0; i < work.op.projection_count; i++)
        all_tiles += row_tiles(work.op.projections[i].matrix.rows);
    uint32_t input_tiles = nb_ceil_div(work.pass_inputs, MMA_INPUTS);
    const nb_packed &matrix = work.op.projections[0].matrix;
    work.split_bits = choose_split_bits(cuda, (uint64_t)all_tiles * work.passes, column_tiles(matrix.columns),
                                        work.passes > 1 && input_tiles > 1);
    work.units = work.selected ? work.units : all_tiles;
    dim3 blocks(nb_ceil_div(work.units, PRODUCT_WARPS >> work.split_bits), work.passes);
    switch (matrix.type) {
#define LAUNCH(type)                                                                                         \
    case type: launch_type<type>(cuda, work, input_tiles, blocks); break;
        NB_FOR_QUANTIZED_TYPES(LAUNCH)
#undef LAUNCH
    default: break;
    }
}
