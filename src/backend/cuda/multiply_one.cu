/* Weights in tiles (see tile.cuh) times one input: the kernel that decoding spends its time in.
 *
 * Unless the matrix is too large for that, a launch has one block on each processor. The next launch sits
 * beside it, and fetches weights through the gap between the two. Each block norms and rounds the input for
 * itself, which saves a launch.
 *
 * Each group of the input becomes 16-bit integers, as a high and a low byte for the 8-bit mma. The B operand
 * is zero but for lane t's bytes in columns 2t and 2t + 1, so each lane gets the exact dot product of its own
 * group, and scales that. For F16 and BF16 weights the input stays f32, and so does the arithmetic. */
#include "backend/cuda/input_row.cuh"
#include "backend/cuda/product.cuh"
#include "backend/cuda/tile_reader.cuh"

#include <type_traits>

constexpr uint32_t WARP_BITS = 3, WARPS = 1 << WARP_BITS, MAX_BLOCK_TILES = WARPS * WARP / TILE_ROWS;

/* Left to itself the GPU puts two blocks of a launch on one processor, and none on another. So launches take
 * turns: one asks for over half of Hopper's shared memory, and the next for what fits just once beside that
 * and attention. */
constexpr uint32_t LARGER_SHARE = 114 << 10, SMALLER_SHARE = 84 << 10;
/* About how long the GPU takes to lay a launch out, once it may. Unless a kernel waits for its routes, the
 * next launch has had a start on that. */
constexpr uint32_t LAUNCH_NANOSECONDS = 2000;

struct staged_group {
    float factor;  /* what 1 stands for */
    float sums[3]; /* of the first 16 values, of the second, and of all */
};

struct staged_tile {
    uint2 bytes[4][8][2]; /* [run of 16][column of B] */
    alignas(16) staged_group groups[NB_GROUPS_PER_SUPER_BLOCK];
};

struct staged_slab {
    float4 values[SLAB_STEPS][4]; /* [step][group] */
};

/* TILE_COLUMNS of the input. */
template <bool FLOATS> using staged_columns = std::conditional_t<FLOATS, staged_slab[2], staged_tile>;

struct one_launch : product_launch {
    uint32_t pass_blocks;
    uint32_t tile_bytes[NB_MAX_PROJECTIONS], ring_tiles[NB_MAX_PROJECTIONS];
    uint32_t split_bits; /* log2 of the warps that share a row tile */
    uint32_t ring_bytes; /* of each warp */
};

/* A lane has eight values in a row. */
DEVICE_INLINE void stage_tile(staged_tile &tile, float4 first, float4 second) {
    /* Adding this leaves the rounded value in the low bits, and 128 more, so that the low byte is signed. */
    constexpr float ROUNDER = 0x1.8p23F + 128;
    constexpr int TOP_BIT = 14;
    const float x[8] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
    float largest = 0;
#pragma unroll
    for (float value : x)
        largest = max_or_nan(largest, fabsf(value));
    largest = max_or_nan(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
    largest = max_or_nan(largest, __shfl_xor_sync(ALL_LANES, largest, 2));
    int exponent = exponent_of(largest * (1 + 0x1p-7F), TOP_BIT - 126) - TOP_BIT; /* room for that 128 */
    uint32_t bits[8], highs[2], lows[2], sum = 0 - 8 * __float_as_uint(ROUNDER);
#pragma unroll
    for (uint32_t i = 0; i < 8; i++)
        sum += bits[i] = __float_as_uint(fmaf(x[i], power_of_two(-exponent), ROUNDER));
#pragma unroll
    for (uint32_t i = 0; i < 2; i++) {
        uint32_t a = __byte_perm(bits[4 * i], bits[4 * i + 1], 0x5140),
                 b = __byte_perm(bits[4 * i + 2], bits[4 * i + 3], 0x5140);
        lows[i] = __byte_perm(a, b, 0x5410) ^ 0x80808080;
        highs[i] = __byte_perm(a, b, 0x7632);
    }
    uint32_t lane = threadIdx.x % WARP, group = lane / 4, run = group / 4 * 2 + lane % 4 / 2;
    tile.bytes[run][group % 4 * 2][lane % 2] = {highs[0], highs[1]};
    tile.bytes[run][group % 4 * 2 + 1][lane % 2] = {lows[0], lows[1]};
    float factor = largest < 0x1p126F ? power_of_two(exponent) : NAN;
    int32_t own = sum + __shfl_xor_sync(ALL_LANES, sum, 1), other = __shfl_xor_sync(ALL_LANES, own, 2);
    if (lane % 4 == 0)
        (float4 &)tile.groups[group] = {factor, own * factor, other * factor, (own + other) * factor};
}

DEVICE_INLINE void stage_tile(staged_slab (&slabs)[2], float4 first, float4 second) {
    uint32_t lane = threadIdx.x % WARP, group = lane / 4, step = lane % 4 * 2;
    slabs[group / 4].values[step][group % 4] = first;
    slabs[group / 4].values[step + 1][group % 4] = second;
}

/* Returns this lane's part of the sum of squares. */
template <bool NORMED, typename Staged>
DEVICE_INLINE float stage_input(const value_row &input, const float *norm, Staged *staged, uint32_t warp) {
    constexpr uint32_t BATCH = NORMED ? 2 : 4;
    value_row weights(norm, NB_F32, 0, input.columns);
    uint32_t tiles = column_tiles(input.columns), own = threadIdx.x % WARP * 2 * INPUT_RUN;
    float squares = 0;
    uint32_t first = warp;
    do {
        float4 x[2 * BATCH], scales[2 * BATCH];
        auto offset = [](uint32_t i) { return i / 2 * WARPS * TILE_COLUMNS + i % 2 * INPUT_RUN; };
        if (NORMED)
            weights.load(scales, first * TILE_COLUMNS + own, offset);
        if (first == warp)
            await_inputs();
        input.load(x, first * TILE_COLUMNS + own, offset);
#pragma unroll
        for (uint32_t i = 0; i < BATCH; i++) {
            if (first + i * WARPS >= tiles)
                break;
#pragma unroll
            for (uint32_t j = 2 * i; NORMED && j < 2 * i + 2; j++) {
                squares += dot(x[j], x[j]);
                x[j] = times(x[j], scales[j]);
            }
            stage_tile(staged[first + i * WARPS], x[2 * i], x[2 * i + 1]);
        }
        first += BATCH * WARPS;
    } while (first < tiles);
    return squares;
}

/* c += a (16 x 32, unsigned) * b (32 x 8, signed), with the lanes' rows and columns as in mma(). */
DEVICE_INLINE void mma_bytes(int32_t (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, "
        "%1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* A half's bytes are its codes, or codebook values, times 2 to this. */
template <nb_layout LAYOUT> DEVICE_INLINE uint32_t byte_shift(uint32_t half) {
    if (nb_codebook_of(LAYOUT) != NB_CODEBOOK_NONE)
        return nb_codebook_of(LAYOUT) == NB_CODEBOOK_E2M1 ? 1 : 0;
    return half * (4 - high_bits(LAYOUT));
}

/* One row's four codes of a step. A codebook of 16 values gives the magnitudes of one sign, and zeros for the
 * other. */
template <nb_layout LAYOUT>
DEVICE_INLINE uint32_t step_bytes(const code_run<LAYOUT> &codes, uint32_t step, uint32_t half,
                                  bool negative) {
    if constexpr (nb_has_grid(LAYOUT)) {
        return biased_values(codes, step, half);
    } else if constexpr (nb_codebook_of(LAYOUT) != NB_CODEBOOK_NONE) {
        return magnitudes(codes, step, half, negative);
    } else {
        code_field low = field_of(LAYOUT, step, half, 0, 0), high = field_of(LAYOUT, step, half, 0, 1);
        uint32_t to = byte_shift<LAYOUT>(half);
        return codes.field(low, to, 0x01010101) | codes.field(high, to + 4, 0x01010101);
    }
}

/* Adds this lane's two groups of its two rows. `b` stays zero in the lanes that load nothing to it. */
template <nb_layout LAYOUT>
DEVICE_INLINE void add_tile(tile_view<LAYOUT> tile, const staged_tile &input, uint4 (&b)[4],
                            float (&sums)[2]) {
    constexpr uint32_t PARTS = nb_has_half_scales(LAYOUT) ? 2 : 1; /* of a group, each with its scale */
    constexpr bool HAS_CODEBOOK = nb_codebook_of(LAYOUT) != NB_CODEBOOK_NONE && !nb_has_grid(LAYOUT);
    constexpr float ZERO = nb_has_grid(LAYOUT) ? 128 : nb_zero_code(LAYOUT);
    static_assert(PARTS == 1 || !HAS_CODEBOOK, "the negative values have one sum for the whole group");
    uint32_t own = threadIdx.x % 4, column = threadIdx.x % WARP / 4;
#pragma unroll
    for (uint32_t run = 0; run < 4; run++)
        if (column / 2 == own)
            b[run] = (const uint4 &)input.bytes[run][column];
    group_scales weights[2][2];
    tile.decode_scales(0, 1, weights[0]);
    tile.decode_scales(1, 1, weights[1]);
#pragma unroll
    for (uint32_t slab = 0; slab < 2; slab++) {
        int32_t dots[PARTS][4] = {}, negative_dots[4] = {};
#pragma unroll
        for (uint32_t step = slab * SLAB_STEPS; step < (slab + 1) * SLAB_STEPS; step += 2) {
            code_run<LAYOUT> codes = tile.codes(step / 4);
#pragma unroll
            for (uint32_t negative = 0; negative <= HAS_CODEBOOK; negative++) {
                uint32_t a[4];
#pragma unroll
                for (uint32_t i = 0; i < 4; i++)
                    a[i] = step_bytes(codes, step + i / 2, i % 2, negative);
                mma_bytes(negative ? negative_dots : dots[step / 4 % PARTS], a,
                          word_of(b[step / 4], step % 4), word_of(b[step / 4], step % 4 + 1));
            }
        }
        staged_group group;
        (float4 &)group = (const float4 &)input.groups[slab * 4 + own];
#pragma unroll
        for (uint32_t i = 0; i < 2 * PARTS; i++) {
            uint32_t half = i % 2, part = i / 2;
            int32_t dot = (dots[part][2 * half] - negative_dots[2 * half]) * 256 + dots[part][2 * half + 1] -
                          negative_dots[2 * half + 1];
            float value = dot * (group.factor * (1.0F / (1 << byte_shift<LAYOUT>(half)))),
                  sum = group.sums[PARTS == 2 ? part : 2];
            if (nb_has_minimums(LAYOUT))
                sums[half] = fmaf(weights[half][slab].offsets[part], sum, sums[half]);
            else if (!HAS_CODEBOOK)
                value = fmaf(sum, -ZERO, value);
            sums[half] = fmaf(weights[half][slab].scales[part], value, sums[half]);
        }
    }
}

template <nb_layout LAYOUT>
DEVICE_INLINE void add_tile(tile_view<LAYOUT> tile, const staged_slab &input, uint4 (&)[4],
                            float (&sums)[2]) {
#pragma unroll
    for (uint32_t plane = 0; plane < FLOAT_TILE_BYTES / PLANE_BYTES; plane++) {
        uint32_t step = plane / 2 * 2, own = threadIdx.x % 4;
        float4 weights[2];
        widen<LAYOUT>(tile.plane(plane), weights);
        sums[plane % 2] +=
            dot(weights[0], input.values[step][own]) + dot(weights[1], input.values[step + 1][own]);
    }
}

/* A warp's tiles: every n-th of a row, for every m-th row tile. */
struct tile_walk {
    const uint8_t *tile;
    uint32_t stride, row_end_stride, per_row, left, in_row = 0;

    __device__ __forceinline__ const uint8_t *next() {
        const uint8_t *current = tile;
        in_row = in_row + 1 == per_row ? 0 : in_row + 1;
        tile += in_row ? stride : row_end_stride;
        left--;
        return current;
    }
};

/* Writes a row tile's sums to every WARPS-th place from `results` on. */
template <nb_layout LAYOUT, typename Staged>
DEVICE_INLINE void multiply_rows(tile_ring &ring, const uint32_t *points, tile_walk &ahead,
                                 uint32_t row_count, const Staged *input, uint32_t input_stride,
                                 float (*results)[TILE_ROWS]) {
    uint4 b[4] = {};
#pragma unroll 1
    for (uint32_t row = 0; row < row_count; row++) {
        float sums[2] = {};
#pragma unroll 1
        for (uint32_t i = 0; i < ahead.per_row; i++) {
            add_tile<LAYOUT>({ring.front(), points}, input[i * input_stride], b, sums);
            if (ahead.left)
                ring.refill(ahead.next());
            ring.pop();
        }
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            float sum = sum_lanes<4>(sums[half]);
            if (threadIdx.x % 4 == 0)
                results[row * WARPS][threadIdx.x % WARP / 4 + half * 8] = sum;
        }
    }
}

/* Shared memory holds the rings, the staged input, the warps' sums, and any grids. */
template <layout_set SET>
static __global__ void __launch_bounds__(WARPS *WARP, 4)
    multiply_one(const __grid_constant__ one_launch work) {
    constexpr bool FLOATS = SET == FLOAT_LAYOUTS;
    extern __shared__ uint4 shared[];
    __shared__ barrier landed[WARPS][MAX_RING_TILES];
    __shared__ float warp_squares[WARPS];
    bool is_placeholder = blockIdx.x >= work.pass_blocks * work.passes;
    uint32_t route = work.passes > 1 && !is_placeholder ? blockIdx.x / work.pass_blocks : 0;
    uint32_t block = blockIdx.x - route * work.pass_blocks;
    input_pass pass = begin_pass(work, route);
    if (is_placeholder) { /* holds its processor until the next launch has been laid out */
        await_inputs();
        __nanosleep(work.awaits_routes ? LAUNCH_NANOSECONDS : LAUNCH_NANOSECONDS / 2);
        return;
    }
    /* A selected row's whole tile is computed, so that it has the bits of the full result. */
    row_range rows = work.selected ? row_range{0, work.selected[block] / TILE_ROWS * TILE_ROWS}
                                   : rows_of_block(work, block);
    uint32_t warp = warp_index(), team_bits = WARP_BITS - work.paired,
             team = 1 << team_bits; /* the warps on one projection */
    uint32_t projection = rows.projection + (warp >> team_bits);
    const nb_packed &matrix = work.op.projections[projection].matrix;
    uint32_t tiles = tiles_of<FLOATS>(matrix.columns), bytes = work.tile_bytes[projection];
    uint32_t split = 1 << work.split_bits, part = warp & (split - 1);
    uint32_t own_row = (warp & (team - 1)) >> work.split_bits, step_bits = team_bits - work.split_bits;
    uint32_t block_tiles = row_tiles(min(work.block_rows, matrix.rows - rows.first));
    uint32_t row_count = (block_tiles + (1 << step_bits) - 1 - own_row) >> step_bits;
    uint64_t first_tile =
        (uint64_t)(pass.expert * row_tiles(matrix.rows) + rows.first / TILE_ROWS + own_row) * tiles + part;
    uint32_t per_row = (tiles - part + split - 1) >> work.split_bits;
    tile_walk ahead = {(const uint8_t *)matrix.data + first_tile * bytes, split * bytes,
                       ((tiles << step_bits) - (per_row - 1) * split) * bytes, per_row, per_row * row_count};
    tile_ring ring((uint8_t *)shared + warp * work.ring_bytes, work.ring_tiles[projection], landed[warp],
                   bytes, true);
#pragma unroll 1
    for (uint32_t slot = 0; slot < ring.slots && ahead.left; slot++)
        ring.start(slot, ahead.next(), true);

    uint32_t *points =
        (uint32_t *)((uint8_t *)shared + work.grid_start) + (warp >> team_bits) * work.grid_points;
    if (SET == QUANTIZED_LAYOUTS)
        stage_grid(matrix.layout, team * WARP, points);

    uint32_t row = rows.first + threadIdx.x;
    bool writes = work.selected ? row == work.selected[block] : threadIdx.x < work.block_rows;
    row_writer writer(work, rows.projection, pass.expert, writes ? row : UINT32_MAX,
                      writes ? block : UINT32_MAX);

    auto staged = (staged_columns<FLOATS> *)((uint8_t *)shared + WARPS * work.ring_bytes);
    auto results = (float(*)[TILE_ROWS])(staged + column_tiles(matrix.columns));
    const nb_operand &operand = work.op.input;
    value_row input(operand.data, operand.type, work.routes_per_input > 1 ? input_row(work, pass, 0) : route,
                    matrix.columns);
    float squares = operand.norm ? sum_lanes<WARP>(stage_input<true>(input, operand.norm, staged, warp))
                                 : stage_input<false>(input, nullptr, staged, warp);
    if (threadIdx.x % WARP == 0)
        warp_squares[warp] = squares;
    __syncthreads();

    auto tile_inputs = (const std::remove_extent_t<staged_columns<FLOATS>> *)staged;
    with_tile_layout<SET>(matrix.layout, [&](auto layout) {
        multiply_rows<layout.value>(ring, points, ahead, row_count, tile_inputs + part, split,
                                    results + warp);
    });
    __syncthreads();
    if (!writer.has_row())
        return;
    uint32_t item = threadIdx.x / TILE_ROWS << work.split_bits;
    const float *own = &results[(item >> team_bits) * WARPS + (item & (team - 1))][threadIdx.x % TILE_ROWS];
    float sum = 0, up_sum = 0;
    squares = 0;
#pragma unroll
    for (uint32_t i = 0; i < WARPS; i++) {
        squares += warp_squares[i];
        sum += i < split ? own[i * TILE_ROWS] : 0;
        up_sum += i < WARPS / 2 && i < split && work.paired ? own[(WARPS / 2 + i) * TILE_ROWS] : 0;
    }
    float factor = norm_factor(operand, squares, matrix.columns);
    writer.write(work, work.ends, route, sum * factor, up_sum * factor);
}

bool nb_cuda_multiply_one(nb_cuda *cuda, product_launch product) {
    one_launch work = {product};
    const nb_packed &matrix = work.op.projections[0].matrix;
    bool floats = nb_holds_floats(matrix.layout);
    uint32_t tiles = tiles_across(matrix), team = WARPS >> work.paired;
    uint32_t max_tiles = MAX_BLOCK_TILES >> work.paired, block_tiles = 1;
    while (divide_rows(work, block_tiles * TILE_ROWS) * (uint64_t)work.passes > cuda->processors &&
           block_tiles < max_tiles)
        block_tiles++;

    auto rounds = [&](uint32_t bits) { return (uint32_t)nb_ceil_div(block_tiles << bits, team); };
    auto warp_tiles = [&](uint32_t bits) { return rounds(bits) * (uint32_t)nb_ceil_div(tiles, 1 << bits); };
    for (uint32_t bits = 1; 1U << bits <= NB_MIN(team, tiles); bits++)
        if (warp_tiles(bits) < warp_tiles(work.split_bits))
            work.split_bits = bits;
    work.pass_blocks = work.selected ? work.selected_count : divide_rows(work, block_tiles * TILE_ROWS);
    work.block_rows = work.selected ? TILE_ROWS : work.block_rows;

    uint64_t staged_bytes = column_tiles(matrix.columns) *
                            (floats ? sizeof(staged_columns<true>) : sizeof(staged_columns<false>));
    uint64_t fixed =
        staged_bytes + rounds(work.split_bits) * WARPS * TILE_ROWS * sizeof(float) + grid_bytes(work);
    uint64_t min_bytes = fixed + 2 * WARPS * largest_tile_bytes(work.op),
             blocks = (uint64_t)work.pass_blocks * work.passes;
    if (min_bytes > cuda->shared_bytes)
        return false;
    cuda->took_larger_share = !cuda->took_larger_share && blocks <= cuda->processors;
    uint32_t share = cuda->took_larger_share ? LARGER_SHARE : SMALLER_SHARE;
    uint32_t shared_bytes = NB_MAX(NB_MIN(share, cuda->shared_bytes), min_bytes);
    work.ring_bytes = (shared_bytes - fixed) / WARPS / 16 * 16;
    work.grid_start = shared_bytes - grid_bytes(work);
    for (uint32_t i = 0; i < work.op.projection_count; i++) {
        nb_layout layout = work.op.projections[i].matrix.layout;
        work.tile_bytes[i] = tile_bytes(layout);
        work.ring_tiles[i] = NB_MIN(work.ring_bytes / work.tile_bytes[i], MAX_RING_TILES);
    }
    auto kernel = floats                               ? multiply_one<FLOAT_LAYOUTS>
                  : are_all_in(USUAL_LAYOUTS, work.op) ? multiply_one<USUAL_LAYOUTS>
                  : are_all_in(LEAN_LAYOUTS, work.op)  ? multiply_one<LEAN_LAYOUTS>
                                                       : multiply_one<QUANTIZED_LAYOUTS>;
    launch(cuda, kernel, NB_MAX(blocks, cuda->processors), {WARPS * WARP, shared_bytes}, work);
    return true;
}
