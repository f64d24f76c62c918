/* Weights in tiles (see tile.cuh) times 16 to 128 inputs at a time: batches and prefill.
 *
 * A warp takes 16 rows, and turns their codes into f16 weights in registers while the tensor cores work on
 * the group before. Weights are never expanded in memory. The block's warps share a ring of staged inputs,
 * and take turns to refill it. When there are too few blocks, several split the columns, and the last to
 * finish adds their sums in a fixed order. */
#include "backend/cuda/stage.cuh"

#include "backend/cuda/tensor_core.cuh"
#include "backend/cuda/tile_reader.cuh"

constexpr uint32_t FEW_WARPS = 8, MAX_WARPS = 16, MAX_INPUT_SLOTS = 6, MIN_SPLIT_TILES = 2;
/* Shared memory that leaves room for a block of decoding's attention, and that keeps memory busy. */
constexpr uint32_t BESIDE_ATTENTION = 200 << 10, ENOUGH_RING_BYTES = 80 << 10;
/* A slot is refilled once the warp whose turn it is has come this far past it: by then all have left it. */
constexpr uint32_t REFILL_LAG = 2;
/* Each row is scaled to have its bound here, so that weights of any size fit f16. */
constexpr int BOUND_EXPONENT = 14;
/* Codes are centred exactly, and come out as multiples of this. Then a scale's rounding has no bias. */
constexpr float CENTRED_UNIT = 0x1p-9F;

constexpr float E2M1_UNIT = 0x1p-14F;

/* The values of a grid, or of the nonlinear codebook, enter as 8-bit codes. */
NB_CONSTEXPR bool enters_as_bytes(nb_layout layout) {
    return nb_has_grid(layout) || nb_codebook_of(layout) == NB_CODEBOOK_NONLINEAR;
}

template <nb_layout LAYOUT> DEVICE_INLINE float centre() {
    return enters_as_bytes(LAYOUT) ? 128 : 1 << (nb_code_bits(LAYOUT) - 1);
}

struct many_launch : product_launch {
    staged_inputs staged;
    float4 *partial_sums;
    unsigned *arrivals;
    uint32_t ring_bytes; /* of each warp */
    uint32_t input_slots;
    uint32_t split_tiles;
    bool passes_first; /* the grid is (passes, rows, splits), not (rows, passes, splits) */
};

NB_INLINE uint32_t slot_chunks(uint32_t inputs) {
    return inputs < 64 ? 2 : 1;
}

NB_INLINE uint32_t slot_bytes(uint32_t inputs) {
    return slot_chunks(inputs) * inputs * CHUNK_UNITS * sizeof(uint4);
}

struct input_barriers {
    barrier landed[MAX_INPUT_SLOTS], left[MAX_INPUT_SLOTS];
};

template <uint32_t INPUTS> struct input_ring {
    uint8_t *memory;
    input_barriers &barriers;
    const uint8_t *source;
    uint32_t slots, count, warp;
    uint32_t begun = 0;
    ring_place head;

    __device__ __forceinline__ void fill(uint32_t slot, uint32_t index) {
        fetch(memory + slot * slot_bytes(INPUTS), source + (uint64_t)index * slot_bytes(INPUTS),
              slot_bytes(INPUTS), &barriers.landed[slot], cache_policy(false));
    }

    __device__ __forceinline__ uint32_t front() {
        barriers.landed[head.slot].wait(head.parity);
        return shared_address(memory) + head.slot * slot_bytes(INPUTS);
    }

    /* Called once the front slot's first group has been started, which ends all use of the slot before. */
    __device__ __forceinline__ void advance() {
        __syncwarp();
        if (begun && threadIdx.x % WARP == 0)
            barriers.left[(head.slot ? head.slot : slots) - 1].arrive();
        uint32_t old = begun++ - REFILL_LAG;
        if ((old & (blockDim.x / WARP - 1)) == warp && begun > REFILL_LAG && old + slots < count) {
            bool wraps = head.slot < REFILL_LAG;
            uint32_t slot = head.slot + (wraps ? slots : 0) - REFILL_LAG;
            barriers.left[slot].wait(head.parity ^ wraps);
            fill(slot, old + slots);
        }
        head.advance(slots);
    }
};

/* The bit of an f16 at which a half's codes enter. */
template <nb_layout LAYOUT> DEVICE_INLINE uint32_t entry_bit(uint32_t half) {
    if (nb_codebook_of(LAYOUT) == NB_CODEBOOK_E2M1)
        return 9;
    return nb_code_bits(LAYOUT) == 8 || enters_as_bytes(LAYOUT) ? 0 : 4 * half;
}

/* A row's two codes of a step as f16: columns 0 and 2, or 1 and 3. All but E2M1's are subnormals. */
template <nb_layout LAYOUT>
DEVICE_INLINE half2 step_codes(const code_run<LAYOUT> &codes, uint32_t step, uint32_t half, uint32_t column) {
    if constexpr (enters_as_bytes(LAYOUT)) {
        return as_halves(__byte_perm(biased_values(codes, step, half), 0, column ? 0x4341 : 0x4240));
    } else {
        code_field low = field_of(LAYOUT, step, half, column, 0);
        code_field high = field_of(LAYOUT, step, half, column, 1);
        uint32_t to = entry_bit<LAYOUT>(half);
        uint32_t high_to = nb_codebook_of(LAYOUT) == NB_CODEBOOK_E2M1 ? 15 : to + 4;
        return as_halves(codes.field(low, to, 0x10001) | codes.field(high, high_to, 0x10001));
    }
}

/* The weights of those two codes. */
template <nb_layout LAYOUT>
DEVICE_INLINE uint32_t step_weights(const code_run<LAYOUT> &codes, uint32_t step, uint32_t half,
                                    uint32_t column, half2 scales) {
    half2 value = step_codes(codes, step, half, column);
    if (nb_codebook_of(LAYOUT) != NB_CODEBOOK_E2M1)
        value = __hfma2(value, __float2half2_rn(CENTRED_UNIT * 0x1p24F / (1 << entry_bit<LAYOUT>(half))),
                        __float2half2_rn(-centre<LAYOUT>() * CENTRED_UNIT));
    if (nb_has_minimums(LAYOUT))
        value = __hfma2(value, __low2half2(scales), __high2half2(scales));
    else
        value = __hmul2(value, step / 4 % 2 ? __high2half2(scales) : __low2half2(scales));
    return reinterpret_cast<uint32_t &>(value);
}

/* The scale of one of a group's runs and its centre's value, or the scales of both runs. */
template <nb_layout LAYOUT> DEVICE_INLINE half2 half_scales(const group_scales &group, uint32_t run) {
    if (!nb_has_minimums(LAYOUT))
        return __floats2half2_rn(group.scales[0], group.scales[1]);
    float at_centre = fmaf(group.scales[run], centre<LAYOUT>(), group.offsets[run]);
    return __floats2half2_rn(group.scales[run], at_centre * CENTRED_UNIT);
}

/* `next` is the first tile that the ring has not asked for. */
template <nb_layout LAYOUT, uint32_t INPUTS>
DEVICE_INLINE void multiply_tiles(tile_ring &ring, const uint32_t *points, const uint8_t *next,
                                  uint32_t tiles, input_ring<INPUTS> &inputs, const float (&row_factors)[2],
                                  float (&sums)[INPUTS / 8][4]) {
#pragma unroll 1
    for (uint32_t left = tiles; left; left--, next += tile_bytes(LAYOUT)) {
        tile_view<LAYOUT> tile = {ring.front(), points};
        half2 scales[2][TILE_CHUNKS];
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            group_scales groups[2];
            tile.decode_scales(half, row_factors[half], groups);
#pragma unroll
            for (uint32_t quarter = 0; quarter < TILE_CHUNKS; quarter++)
                scales[half][quarter] = half_scales<LAYOUT>(groups[quarter / 2], quarter % 2);
        }
        uint32_t chunk = 0;
#pragma unroll
        for (uint32_t quarter = 0; quarter < TILE_CHUNKS; quarter++) {
            auto codes = tile.codes(quarter);

            bool starts_slot = quarter % slot_chunks(INPUTS) == 0;
            chunk = starts_slot ? inputs.front() : chunk + INPUTS * CHUNK_UNITS * sizeof(uint4);
#pragma unroll
            for (uint32_t group = 0; group < 2; group++) {
                uint32_t a[2][4];
#pragma unroll
                for (uint32_t i = 0; i < 8; i++)
                    a[i / 4][i % 4] = step_weights(codes, quarter * 4 + group * 2 + i / 4, i % 2, i / 2 % 2,
                                                   scales[i % 2][quarter]);
                multiply_group(sums, a, chunk, group);
                if (starts_slot && group == 0)
                    inputs.advance();
            }
        }
        if (left > ring.slots)
            ring.refill(next);
        ring.pop();
    }
    finish_groups(sums);
}

/* A row's f16 weights for two steps. BF16 is scaled into f16's range, which keeps every bit of a weight that
 * is over 2^-31 of its row's largest. */
template <nb_layout LAYOUT>
DEVICE_INLINE void run_weights(uint4 words, float factor, uint32_t half, uint32_t (&a)[2][4]) {
    float4 x[2];
    widen<LAYOUT>(words, x);
#pragma unroll
    for (uint32_t step = 0; step < 2; step++) {
        uint32_t first = word_of(words, 2 * step), second = word_of(words, 2 * step + 1);
        a[step][half] = LAYOUT == NB_LAYOUT_F16 ? __byte_perm(first, second, 0x5410)
                                                : pack_halves(x[step].x * factor, x[step].z * factor);
        a[step][half + 2] = LAYOUT == NB_LAYOUT_F16 ? __byte_perm(first, second, 0x7632)
                                                    : pack_halves(x[step].y * factor, x[step].w * factor);
    }
}

template <nb_layout LAYOUT, uint32_t INPUTS>
DEVICE_INLINE void multiply_float_tiles(tile_ring &ring, const uint8_t *next, uint32_t tiles,
                                        input_ring<INPUTS> &inputs, const float (&row_factors)[2],
                                        float (&sums)[INPUTS / 8][4]) {
#pragma unroll 1
    for (uint32_t left = tiles; left; left--, next += FLOAT_TILE_BYTES) {
        tile_view<LAYOUT> tile = {ring.front()};
        uint32_t chunk = 0;
#pragma unroll
        for (uint32_t run = 0; run < NB_GROUP / FLOAT_RUN; run++) {
            bool starts_slot = run % (2 * slot_chunks(INPUTS)) == 0;
            if (run % 2 == 0)
                chunk = starts_slot ? inputs.front() : chunk + INPUTS * CHUNK_UNITS * sizeof(uint4);
            uint32_t a[2][4];
            run_weights<LAYOUT>(tile.plane(2 * run), row_factors[0], 0, a);
            run_weights<LAYOUT>(tile.plane(2 * run + 1), row_factors[1], 1, a);
            multiply_group(sums, a, chunk, run % 2);
            if (starts_slot)
                inputs.advance();
        }
        if (slot_chunks(INPUTS) > 1) /* or ptxas would wait after every wgmma */
            finish_groups(sums);
        if (left > ring.slots)
            ring.refill(next);
        ring.pop();
    }
    finish_groups(sums);
}

/* The last block of the splits gets true, and the sums of all. */
template <uint32_t EIGHTS> DEVICE_INLINE bool add_splits(const many_launch &work, float (&sums)[EIGHTS][4]) {
    uint32_t team = blockIdx.y * gridDim.x + blockIdx.x;
    uint32_t threads = blockDim.x;
    float4 *parts = work.partial_sums + (uint64_t)team * gridDim.z * EIGHTS * threads + threadIdx.x;
#pragma unroll
    for (uint32_t j = 0; j < EIGHTS; j++)
        parts[(blockIdx.z * EIGHTS + j) * threads] = {sums[j][0], sums[j][1], sums[j][2], sums[j][3]};
    if (!is_last_to_arrive(work.arrivals + team, gridDim.z))
        return false;
#pragma unroll
    for (uint32_t i = 0; i < EIGHTS * 4; i++)
        sums[i / 4][i % 4] = 0;
#pragma unroll(EIGHTS <= 4 ? 4 : 1)
    for (uint32_t split = 0; split < gridDim.z; split++) {
#pragma unroll
        for (uint32_t j = 0; j < EIGHTS; j++) {
            float4 part = __ldcg(&parts[(split * EIGHTS + j) * threads]);
            sums[j][0] += part.x;
            sums[j][1] += part.y;
            sums[j][2] += part.z;
            sums[j][3] += part.w;
        }
    }
    return true;
}

/* Sums pass through shared memory, so that neighbouring threads write neighbouring outputs. */
NB_INLINE uint32_t result_stride(uint32_t warps) {
    return warps * TILE_ROWS + 4; /* padded against bank conflicts */
}

struct pass_input {
    float factor;
    uint32_t output_row;
};

DEVICE_INLINE row_writer own_writer(const many_launch &work, uint32_t block, row_range rows,
                                    uint32_t expert) {
    uint32_t place = threadIdx.x & (work.block_rows - 1), row = rows.first + place;
    uint32_t choice = (block * work.block_rows + place) / TILE_ROWS;
    if (work.selected &&
        (choice >= work.selected_count || (row = work.selected[choice]) % TILE_ROWS != place % TILE_ROWS))
        choice = UINT32_MAX;
    return row_writer(work, rows.projection, expert, row, choice);
}

DEVICE_INLINE void write_results(const many_launch &work, const row_writer &writer, uint32_t count,
                                 const pass_input *inputs, const float *results) {
    uint32_t row_bits = __ffs(work.block_rows) - 1, place = threadIdx.x & (work.block_rows - 1);
    uint32_t stride = result_stride(blockDim.x / WARP), up = work.paired ? work.block_rows : 0;
    with_ending(work, [&](auto ending) {
#pragma unroll 4
        for (uint32_t i = threadIdx.x >> row_bits; i < count; i += blockDim.x >> row_bits) {
            const float *sum = results + i * stride + place;
            writer.write(work, ending.value, inputs[i].output_row, sum[0] * inputs[i].factor,
                         sum[up] * inputs[i].factor);
        }
    });
}

/* What a row's weights are multiplied by on their way to f16. */
DEVICE_INLINE float row_factor(nb_layout layout, float bound) {
    bool has_f32_range = nb_scale_format_of(layout) == NB_SCALE_E8M0 || layout == NB_LAYOUT_BF16;
    int min_exponent = has_f32_range ? BOUND_EXPONENT - 126 : -24; /* no f16 scale is under that */
    return layout == NB_LAYOUT_F16 ? 1 : power_of_two(BOUND_EXPONENT - exponent_of(bound, min_exponent));
}

template <uint32_t INPUTS, layout_set SET>
static __global__ void __launch_bounds__(MAX_WARPS *WARP, 1)
    multiply_many(const __grid_constant__ many_launch work) {
    constexpr bool FLOATS = SET == FLOAT_LAYOUTS;
    extern __shared__ __align__(CHUNK_ALIGNMENT) uint8_t shared[];
    __shared__ barrier landed[MAX_WARPS][MAX_RING_TILES];
    __shared__ input_barriers barriers;
    __shared__ pass_input pass_inputs[INPUTS];
    uint32_t block = work.passes_first ? blockIdx.y : blockIdx.x,
             pass_index = work.passes_first ? blockIdx.x : blockIdx.y;
    input_pass pass = begin_pass(work, pass_index);
    if (!pass.count)
        return;
    uint32_t warp = warp_index(), warps = blockDim.x / WARP, team = warps >> work.paired,
             lane = threadIdx.x % WARP;
    row_range rows = work.selected ? row_range{} : rows_of_block(work, block);
    const nb_packed &matrix = work.op.projections[rows.projection + (warp >= team)].matrix;
    /* A warp past the end repeats the last row tile, as the other three of its four need it. */
    uint32_t row_tile = work.selected
                            ? work.selected[min(block * warps + warp, work.selected_count - 1)] / TILE_ROWS
                            : min(rows.first / TILE_ROWS + (warp & (team - 1)), row_tiles(matrix.rows) - 1);
    row_tile += pass.expert * row_tiles(matrix.rows);
    uint32_t all_tiles = tiles_of<FLOATS>(matrix.columns), first = blockIdx.z * work.split_tiles;
    uint32_t tiles = min(all_tiles - first, work.split_tiles), bytes = tile_bytes(matrix.layout);

    tile_ring ring(shared + work.input_slots * slot_bytes(INPUTS) + warp * work.ring_bytes,
                   min(work.ring_bytes / bytes, MAX_RING_TILES), landed[warp], bytes, work.passes == 1);
    const uint8_t *next = first_tile(matrix, row_tile) + (uint64_t)first * bytes;
    for (uint32_t slot = 0; slot < min(ring.slots, tiles); slot++, next += bytes)
        ring.start(slot, next, work.passes == 1);
    if (threadIdx.x < work.input_slots) {
        barriers.landed[threadIdx.x].init(FETCH_ARRIVALS);
        barriers.left[threadIdx.x].init(warps);
    }
    uint32_t *points = (uint32_t *)(shared + work.grid_start) + (warp >= team) * work.grid_points;
    if (SET == QUANTIZED_LAYOUTS)
        stage_grid(matrix.layout, team * WARP, points);
    __syncthreads();

    const float *own_bounds = row_bounds(matrix) + row_tile * TILE_ROWS + lane / 4;
    float bounds[2] = {own_bounds[0], own_bounds[8]};
    row_writer writer = own_writer(work, block, rows, pass.expert);
    await_inputs();
    constexpr uint32_t CHUNKS = FLOATS ? SLAB_COLUMNS / CHUNK_COLUMNS : TILE_CHUNKS; /* of a tile */
    uint64_t first_chunk = (uint64_t)pass_index * column_tiles(matrix.columns) * TILE_CHUNKS + first * CHUNKS;
    input_ring<INPUTS> inputs = {shared,
                                 barriers,
                                 (const uint8_t *)(work.staged.units + first_chunk * INPUTS * CHUNK_UNITS),
                                 work.input_slots,
                                 tiles * CHUNKS / slot_chunks(INPUTS),
                                 warp};
    if (warp < min(inputs.slots, inputs.count))
        inputs.fill(warp, warp);
    if (threadIdx.x < pass.count)
        pass_inputs[threadIdx.x] = {work.staged.factors[pass_index * INPUTS + threadIdx.x],
                                    output_row(work, pass, threadIdx.x)};

    float row_factors[2] = {row_factor(matrix.layout, bounds[0]), row_factor(matrix.layout, bounds[1])};
    float sums[INPUTS / 8][4] = {};
    with_tile_layout<SET>(matrix.layout, [&](auto layout) {
        if constexpr (FLOATS)
            multiply_float_tiles<layout.value>(ring, next, tiles, inputs, row_factors, sums);
        else
            multiply_tiles<layout.value>(ring, points, next, tiles, inputs, row_factors, sums);
    });
    if (gridDim.z > 1 && !add_splits(work, sums))
        return;

    __syncthreads();
    float *results = (float *)shared;
    float unit = FLOATS ? 1 : nb_codebook_of(matrix.layout) == NB_CODEBOOK_E2M1 ? E2M1_UNIT : CENTRED_UNIT;
    float undo[2] = {__fdividef(1 / STAGED_GAIN, row_factors[0] * unit),
                     __fdividef(1 / STAGED_GAIN, row_factors[1] * unit)};
#pragma unroll
    for (uint32_t i = 0; i < INPUTS / 2; i++) {
        uint32_t input = i / 4 * 8 + lane % 4 * 2 + i % 2, half = i / 2 % 2;
        results[input * result_stride(warps) + warp * TILE_ROWS + lane / 4 + half * 8] =
            sums[i / 4][i % 4] * undo[half];
    }
    __syncthreads();
    if (writer.has_row())
        write_results(work, writer, pass.count, pass_inputs, results);
}

static uint64_t unit_bytes(uint64_t staged_rows, uint32_t columns) {
    return staged_rows * column_tiles(columns) * TILE_COLUMNS * sizeof(half);
}

static uint64_t partial_sum_bytes(uint32_t pass_inputs) {
    return (uint64_t)MAX_SPLIT_BLOCKS * FEW_WARPS * TILE_ROWS * pass_inputs * sizeof(float);
}

uint64_t nb_cuda_multiply_many_workspace(uint64_t staged_rows, uint32_t pass_inputs, uint32_t columns) {
    return partial_sum_bytes(pass_inputs) + unit_bytes(staged_rows, columns) + staged_rows * sizeof(float);
}

/* Returns the bytes to ask for: most of a processor's, as two blocks on one would leave another idle. */
static uint32_t divide_shared_memory(const nb_cuda *cuda, many_launch &work, uint32_t warps) {
    uint32_t total = NB_MIN(cuda->shared_bytes, work.passes == 1 ? BESIDE_ATTENTION : UINT32_MAX);
    uint32_t room = total - grid_bytes(work);
    work.grid_start = room;
    uint32_t slot = slot_bytes(work.pass_inputs), weights = 2 * warps * largest_tile_bytes(work.op);
    work.input_slots = NB_MIN(NB_MAX((room - weights) / slot, REFILL_LAG + 1), MAX_INPUT_SLOTS);
    work.ring_bytes =
        NB_MIN(room - work.input_slots * slot, NB_MAX(weights, ENOUGH_RING_BYTES)) / warps / 16 * 16;
    return total;
}

template <layout_set SET> static auto kernel_for(uint32_t pass_inputs) {
    return pass_inputs == 16   ? multiply_many<16, SET>
           : pass_inputs == 32 ? multiply_many<32, SET>
           : pass_inputs == 64 ? multiply_many<64, SET>
                               : multiply_many<128, SET>;
}

void nb_cuda_multiply_many(nb_cuda *cuda, product_launch product, void *workspace) {
    many_launch work = {product};
    const nb_packed &matrix = work.op.projections[0].matrix;
    uint32_t columns = matrix.columns, tiles = tiles_across(matrix);
    work.partial_sums = (float4 *)workspace;
    work.arrivals = cuda->arrivals;
    work.staged.units = (uint4 *)((char *)workspace + partial_sum_bytes(work.pass_inputs));
    work.staged.factors =
        (float *)((char *)work.staged.units + unit_bytes((uint64_t)work.passes * work.pass_inputs, columns));
    nb_cuda_stage(cuda, work, work.staged);
    work.awaits_routes = false; /* that kernel has */

    auto blocks_with = [&](uint32_t warps) {
        return (uint64_t)divide_rows(work, warps * TILE_ROWS >> work.paired);
    };
    /* More rows in a block read the inputs less often. */
    bool wide =
        blocks_with(FEW_WARPS) * work.passes > cuda->processors && cuda->shared_bytes >= BESIDE_ATTENTION;
    uint32_t warps = wide ? MAX_WARPS : FEW_WARPS;
    uint64_t blocks = blocks_with(warps),
             splits = wide || work.keeps_order
                          ? 1
                          : NB_MIN(cuda->processors, MAX_SPLIT_BLOCKS) / (blocks * work.passes);
    work.split_tiles = NB_MAX(nb_ceil_div(tiles, NB_MAX(splits, 1)), MIN_SPLIT_TILES);
    if (work.selected)
        blocks = nb_ceil_div(work.selected_count, warps);
    /* Blocks that run together should share the larger of what they read. */
    work.passes_first = !work.experts && blocks <= UINT16_MAX;
    dim3 grid(work.passes_first ? work.passes : blocks, work.passes_first ? blocks : work.passes,
              nb_ceil_div(tiles, work.split_tiles));
    uint32_t shared_bytes = divide_shared_memory(cuda, work, warps);
    auto kernel = nb_holds_floats(matrix.layout)       ? kernel_for<FLOAT_LAYOUTS>(work.pass_inputs)
                  : are_all_in(USUAL_LAYOUTS, work.op) ? kernel_for<USUAL_LAYOUTS>(work.pass_inputs)
                                                       : kernel_for<QUANTIZED_LAYOUTS>(work.pass_inputs);
    launch(cuda, kernel, grid, {warps * WARP, shared_bytes}, work);
}
