/* Quantized weights (see tile.cuh) times one input: the kernel that decoding spends its time in.
 *
 * A launch has about one block for each processor, in under half of its shared memory, so the next launch
 * sits beside it and fetches weights through the gap between the two. Each block norms and rounds the input
 * for itself, which saves a launch. The B operand's eight columns are a tile's eight groups, so a lane loads
 * its part of the input once a tile; of each group's mma, only that group's column is kept. Codes enter the
 * mma exactly and are scaled afterwards, so the only rounding is that of the input to f16. */
#include "backend/cuda/input_row.cuh"
#include "backend/cuda/product.cuh"
#include "backend/cuda/tile_reader.cuh"

constexpr uint32_t WARPS = 8, MOST_BLOCK_TILES = WARPS * WARP / TILE_ROWS;
/* Each group is scaled to have its largest value here, so inputs of any size keep their precision. */
constexpr int GROUP_EXPONENT = 14;

struct staged_tile {
    uint4 halves[WARP];
    float4 sums[4];    /* for each quarter: of its groups' first halves, then of their second */
    float2 factors[4]; /* undo the scaling, but for GROUP_EXPONENT */
};

struct one_launch : product_launch {
    uint32_t split_bits; /* log2 of the warps that share a row tile */
    uint32_t ring_bytes; /* of each warp */
};

DEVICE_INLINE void stage_tile(staged_tile &tile, float4 first, float4 second) {
    uint32_t lane = threadIdx.x % WARP;
    int exponent =
        exponent_of(max_lanes<4>(fmaxf(largest_of(first), largest_of(second))), GROUP_EXPONENT - 127);
    float scale = power_of_two(GROUP_EXPONENT - exponent), sums[2][4] = {};
    uint2 low = scaled_halves(first, scale), high = scaled_halves(second, scale);
    tile.halves[lane] = {low.x, low.y, high.x, high.y};
    constexpr uint32_t ONES = 0x10001; /* as codes */
    mma(sums[0], {ONES, ONES, ONES, ONES}, low.x, low.y);
    mma(sums[1], {ONES, ONES, ONES, ONES}, high.x, high.y);
    if (lane < 4)
        tile.sums[lane] = {sums[0][0], sums[0][1], sums[1][0], sums[1][1]};
    if (lane % 4 == 0)
        ((float *)tile.factors)[lane / 4] = power_of_two(exponent);
}

/* Returns this lane's part of the sum of squares. */
template <bool NORMED>
DEVICE_INLINE float stage_input(const value_row &input, const float *norm, staged_tile *staged,
                                uint32_t warp) {
    constexpr uint32_t BATCH = NORMED ? 2 : 4;
    value_row weights(norm, NB_F32, 0, input.columns);
    uint32_t tiles = column_tiles(input.columns),
             own = threadIdx.x % WARP / 4 * NB_GROUP + threadIdx.x % 4 * INPUT_RUN;
    float squares = 0;
    uint32_t first = warp;
    do {
        uint4 loaded[BATCH][2], loaded_weights[BATCH][2];
        auto column_of = [&](uint32_t i) {
            return (first + i / 2 * WARPS) * TILE_COLUMNS + own + i % 2 * 16;
        };
#pragma unroll
        for (uint32_t i = 0; NORMED && i < 2 * BATCH; i++)
            loaded_weights[i / 2][i % 2] = weights.load(column_of(i));
        if (first == warp)
            await_inputs();
#pragma unroll
        for (uint32_t i = 0; i < 2 * BATCH; i++)
            loaded[i / 2][i % 2] = input.load(column_of(i));
#pragma unroll
        for (uint32_t i = 0; i < BATCH; i++) {
            if (first + i * WARPS >= tiles)
                break;
            float4 x[2] = {input.values(loaded[i][0]), input.values(loaded[i][1])};
#pragma unroll
            for (uint32_t j = 0; NORMED && j < 2; j++) {
                squares += dot(x[j], x[j]);
                x[j] = times(x[j], weights.values(loaded_weights[i][j]));
            }
            stage_tile(staged[first + i * WARPS], x[0], x[1]);
        }
        first += BATCH * WARPS;
    } while (first < tiles);
    return squares;
}

/* Adds this lane's quarter of its two rows. */
template <nb_type TYPE>
DEVICE_INLINE void add_tile(tile_view<TYPE> tile, const staged_tile &input, float (&sums)[2]) {
    constexpr uint32_t PER_GROUP = tile.SCALES / 2;
    uint32_t mine = threadIdx.x % 4;
    uint4 b = input.halves[threadIdx.x % WARP];
    float dots[2][tile.SCALES];
#pragma unroll
    for (uint32_t quarter = 0; quarter < 4; quarter++) {
        auto codes = tile.codes(quarter);
        float c[tile.SCALES][4] = {};
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) {
            uint32_t step = quarter * 4 + i;
            mma(c[i * PER_GROUP / 2],
                {codes.operand(step, 0), codes.operand(step, 1), codes.operand(step, 2),
                 codes.operand(step, 3)},
                i % 2 ? b.z : b.x, i % 2 ? b.w : b.y);
        }
#pragma unroll
        for (uint32_t i = 0; i < 2 * tile.SCALES; i++)
            if (quarter == 0 || quarter == mine)
                dots[i % 2][i / 2] = c[i / 2][i % 2 * 2 + i / 2 / PER_GROUP];
    }
    float4 halves = input.sums[mine];
    float2 factors = input.factors[mine];
    float input_sums[2][2] = {{halves.x, halves.z}, {halves.y, halves.w}};
#pragma unroll
    for (uint32_t half = 0; half < 2; half++) {
        float scales[tile.SCALES], offsets[tile.SCALES];
        tile.decode_scales(half, 1, scales, offsets);
#pragma unroll
        for (uint32_t i = 0; i < tile.SCALES; i++) {
            const float *group = input_sums[i / PER_GROUP];
            float part = dots[half][i] * (1.0F / (1 << tile.code_shift(half))) * scales[i];
            if (TYPE != NB_MXFP4)
                part = fmaf(offsets[i], PER_GROUP == 2 ? group[i % 2] : group[0] + group[1], part);
            sums[half] = fmaf(part, i / PER_GROUP ? factors.y : factors.x, sums[half]);
        }
    }
}

/* A warp's tiles: every n-th of a row, for every m-th row tile. */
struct tile_walk {
    const uint8_t *row; /* at the warp's first tile in it */
    uint64_t row_stride;
    uint32_t stride, row_count, per_row, in_row = 0;

    /* NULL at the end. */
    __device__ __forceinline__ const uint8_t *next() {
        if (!row_count)
            return nullptr;
        const uint8_t *tile = row + in_row * stride;
        if (++in_row == per_row) {
            in_row = 0;
            row += row_stride;
            row_count--;
        }
        return tile;
    }
};

/* Writes a row tile's sums to every WARPS-th place from `results` on. */
template <nb_type TYPE>
DEVICE_INLINE void multiply_rows(tile_ring &ring, tile_walk &ahead, uint32_t row_count,
                                 const staged_tile *input, uint32_t input_stride,
                                 float (*results)[TILE_ROWS]) {
#pragma unroll 1
    for (uint32_t row = 0; row < row_count; row++) {
        float sums[2] = {};
#pragma unroll 1
        for (uint32_t i = 0; i < ahead.per_row; i++) {
            add_tile<TYPE>({ring.front()}, input[i * input_stride], sums);
            ring.pop(ahead.next());
        }
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            float sum = sum_lanes<4>(sums[half]) * (1 / (tile_view<TYPE>::UNIT * (1 << GROUP_EXPONENT)));
            if (threadIdx.x % 4 == 0)
                results[row * WARPS][threadIdx.x % WARP / 4 + half * 8] = sum;
        }
    }
}

/* The grid is (rows, passes). Shared memory holds the rings, the staged input, and the warps' sums. */
static __global__ void __launch_bounds__(WARPS *WARP, 3)
    multiply_one(const __grid_constant__ one_launch work) {
    extern __shared__ uint4 shared[];
    __shared__ barrier landed[WARPS][MOST_RING_TILES];
    __shared__ float warp_squares[WARPS];
    input_pass pass = begin_pass(work, blockIdx.y);
    /* A selected row's whole tile is computed, so that it has the bits of the full result. */
    row_range rows = work.selected ? row_range{0, work.selected[blockIdx.x] / TILE_ROWS * TILE_ROWS}
                                   : rows_of_block(work, blockIdx.x);
    uint32_t warp = warp_index(), team = WARPS >> work.paired; /* the warps on one projection */
    const nb_packed &matrix = work.op.projections[rows.projection + (warp >= team)].matrix;
    uint32_t tiles = column_tiles(matrix.columns), bytes = tile_bytes(matrix.type);
    uint32_t split = 1 << work.split_bits, part = warp & (split - 1);
    uint32_t own_row = (warp & (team - 1)) >> work.split_bits, row_step = team >> work.split_bits;
    uint32_t block_tiles = row_tiles(min(work.block_rows, matrix.rows - rows.first));
    uint32_t row_count = (block_tiles + row_step - 1 - own_row) / row_step;
    tile_walk ahead = {
        first_tile(matrix, pass.expert * row_tiles(matrix.rows) + rows.first / TILE_ROWS + own_row) +
            part * bytes,
        (uint64_t)row_step * tiles * bytes, split * bytes, row_count,
        (tiles - part + split - 1) >> work.split_bits};
    tile_ring ring((uint8_t *)shared + warp * work.ring_bytes, work.ring_bytes, landed[warp], bytes, true);
    for (uint32_t slot = 0; slot < ring.slots && ahead.row_count; slot++)
        ring.fill(slot, ahead.next());

    uint32_t row = rows.first + threadIdx.x;
    bool writes = work.selected ? row == work.selected[blockIdx.x] : threadIdx.x < work.block_rows;
    row_writer writer(work, rows.projection, pass.expert, writes ? row : UINT32_MAX,
                      writes ? blockIdx.x : UINT32_MAX);
    uint32_t item = threadIdx.x / TILE_ROWS << work.split_bits;
    uint32_t first_result = item / team * WARPS + item % team;

    staged_tile *staged = (staged_tile *)((uint8_t *)shared + WARPS * work.ring_bytes);
    auto results = (float(*)[TILE_ROWS])(staged + tiles);
    const nb_operand &operand = work.op.input;
    value_row input(operand.data, operand.type, input_row(work, pass, 0), matrix.columns);
    float squares = operand.norm ? sum_lanes<WARP>(stage_input<true>(input, operand.norm, staged, warp))
                                 : stage_input<false>(input, nullptr, staged, warp);
    if (threadIdx.x % WARP == 0)
        warp_squares[warp] = squares;
    __syncthreads();

    switch (matrix.type) {
#define MULTIPLY(type)                                                                                       \
    case type: multiply_rows<type>(ring, ahead, row_count, staged + part, split, results + warp); break;
        NB_FOR_QUANTIZED_TYPES(MULTIPLY)
#undef MULTIPLY
    default: break;
    }
    float factor = norm_factor(operand, sum_lanes<WARPS>(warp_squares[threadIdx.x % WARPS]), matrix.columns);
    __syncthreads();
    if (!writer.has_row())
        return;
    float sum = 0, up_sum = 0;
#pragma unroll
    for (uint32_t i = 0; i < WARPS; i++) {
        sum += i < split ? results[first_result + i][threadIdx.x % TILE_ROWS] : 0;
        up_sum += i < split && work.paired ? results[first_result + team + i][threadIdx.x % TILE_ROWS] : 0;
    }
    writer.write(work, pass.first, sum * factor, up_sum * factor);
}

bool nb_cuda_multiply_one(nb_cuda *cuda, product_launch product) {
    one_launch work = {product};
    uint32_t tiles = column_tiles(work.op.projections[0].matrix.columns), team = WARPS >> work.paired;
    uint32_t most_tiles = TUNE("ONE_TILES", MOST_BLOCK_TILES) >> work.paired, block_tiles = 1, blocks;
    while ((blocks = divide_rows(work, block_tiles * TILE_ROWS)) * (uint64_t)work.passes > cuda->processors &&
           block_tiles < most_tiles)
        block_tiles++;

    auto rounds = [&](uint32_t bits) { return (uint32_t)nb_ceil_div(block_tiles << bits, team); };
    auto warp_tiles = [&](uint32_t bits) { return rounds(bits) * (uint32_t)nb_ceil_div(tiles, 1 << bits); };
    for (uint32_t bits = 1; 1U << bits <= NB_MIN(team, tiles); bits++)
        if (warp_tiles(bits) < warp_tiles(work.split_bits))
            work.split_bits = bits;
    if (work.selected) {
        work.block_rows = TILE_ROWS;
        blocks = work.selected_count;
    }

    uint32_t bytes = largest_tile_bytes(work.op);
    uint64_t fixed =
        (uint64_t)tiles * sizeof(staged_tile) + rounds(work.split_bits) * WARPS * TILE_ROWS * sizeof(float);
    if (fixed + 2 * WARPS * bytes > cuda->shared_bytes)
        return false;
    uint32_t half =
        TUNE("ONE_KB", 0) ? TUNE("ONE_KB", 0) << 10 : cuda->shared_bytes / 2 - STATIC_SHARED_BYTES;
    uint32_t room = half > fixed ? (half - fixed) / WARPS / 16 * 16 : 0;
    work.ring_bytes =
        NB_MIN(NB_MAX(room, 2 * bytes), NB_MIN(warp_tiles(work.split_bits), MOST_RING_TILES) * bytes);
    launch(cuda, multiply_one, dim3(blocks, work.passes),
           {WARPS * WARP, WARPS * work.ring_bytes + (uint32_t)fixed}, work);
    return true;
}
