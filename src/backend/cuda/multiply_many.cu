/* Quantized weights (see tile.cuh) times 16 to 128 inputs at a time: batches and prefill.
 *
 * A warp takes 16 rows, and turns their codes into f16 weights in registers while the tensor cores work on
 * the group before. Weights are never expanded in memory. The block's warps share a ring of staged inputs,
 * and take turns to refill it. When there are too few blocks, several split the columns, and the last to
 * finish adds their sums in a fixed order. */
#include "backend/cuda/stage.cuh"
#include "backend/cuda/tensor_core.cuh"
#include "backend/cuda/tile_reader.cuh"

constexpr uint32_t FEW_WARPS = 8, MOST_WARPS = 16, MOST_INPUT_SLOTS = 6;
/* A slot is refilled once the warp whose turn it is has come this far past it: by then all have left it. */
constexpr uint32_t REFILL_LAG = 2;
/* Each row is scaled to have its bound here, so that weights of any size fit f16. */
constexpr int BOUND_EXPONENT = 14;
/* Codes are centred exactly, and come out as multiples of this. Then a scale's rounding has no bias. */
constexpr float CENTRED_UNIT = 0x1p-9F;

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
    barrier landed[MOST_INPUT_SLOTS], left[MOST_INPUT_SLOTS];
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

/* A lane's scales for its two rows and a quarter of a tile, as pairs of halves. */
template <nb_type TYPE> struct half_scales {
    using view = tile_view<TYPE>;
    uint32_t pairs[2][2]; /* two scales and their offsets, or four scales */

    static __device__ __forceinline__ float centre() {
        return 1 << (nb_facts(TYPE).code_bits - 1);
    }

    static __device__ __forceinline__ half_scales decode(view tile, const float (&row_factors)[2]) {
        half_scales result = {};
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            float scales[view::SCALES], offsets[view::SCALES];
            tile.decode_scales(half, row_factors[half], scales, offsets);
            result.pairs[half][0] = pack_halves(scales[0], scales[1]);
            if constexpr (view::SCALES == 4)
                result.pairs[half][1] = pack_halves(scales[2], scales[3]);
            else if (nb_has_minimums(TYPE))
                result.pairs[half][1] = pack_halves(fmaf(scales[0], centre(), offsets[0]) * CENTRED_UNIT,
                                                    fmaf(scales[1], centre(), offsets[1]) * CENTRED_UNIT);
        }
        return result;
    }

    __device__ __forceinline__ half_scales of_quarter(uint32_t quarter) const {
        half_scales result = {};
#pragma unroll
        for (uint32_t i = 0; i < (view::SCALES == 4 || nb_has_minimums(TYPE) ? 4 : 2); i++)
            result.pairs[i % 2][i / 2] = __shfl_sync(ALL_LANES, pairs[i % 2][i / 2], quarter, 4);
        return result;
    }

    /* `step` counts within the quarter. */
    __device__ __forceinline__ uint32_t weights(uint32_t operand, uint32_t step, uint32_t half) const {
        auto pick = [&](uint32_t index) {
            half2 pair = as_halves(pairs[half][index / 2]);
            return index % 2 ? __high2half2(pair) : __low2half2(pair);
        };
        half2 value = as_halves(operand), scale = pick(step * view::SCALES / 4);
        if (TYPE != NB_MXFP4)
            value =
                __hfma2(value, __float2half2_rn(CENTRED_UNIT / view::UNIT / (1 << view::code_shift(half))),
                        __float2half2_rn(-centre() * CENTRED_UNIT));
        value = nb_has_minimums(TYPE) ? __hfma2(value, scale, pick(2 + step / 2)) : __hmul2(value, scale);
        return reinterpret_cast<uint32_t &>(value);
    }
};

/* `next` is the first tile that the ring has not asked for. */
template <nb_type TYPE, uint32_t INPUTS>
DEVICE_INLINE void multiply_tiles(tile_ring &ring, const uint8_t *next, uint32_t tiles,
                                  input_ring<INPUTS> &inputs, const float (&row_factors)[2],
                                  float (&sums)[INPUTS / 8][4]) {
#pragma unroll 1
    for (uint32_t left = tiles; left; left--, next += tile_bytes(TYPE)) {
        tile_view<TYPE> tile = {ring.front()};
        auto own_scales = half_scales<TYPE>::decode(tile, row_factors);
        uint32_t chunk = 0;
#pragma unroll
        for (uint32_t quarter = 0; quarter < TILE_CHUNKS; quarter++) {
            auto codes = tile.codes(quarter);
            auto scales = own_scales.of_quarter(quarter);
            bool starts_slot = quarter % slot_chunks(INPUTS) == 0;
            chunk = starts_slot ? inputs.front() : chunk + INPUTS * CHUNK_UNITS * sizeof(uint4);
#pragma unroll
            for (uint32_t group = 0; group < 2; group++) {
                uint32_t a[2][4];
#pragma unroll
                for (uint32_t i = 0; i < 8; i++) {
                    uint32_t step = group * 2 + i / 4;
                    a[i / 4][i % 4] = scales.weights(codes.operand(quarter * 4 + step, i % 4), step, i % 2);
                }
                multiply_group(sums, a, chunk, group);
                if (starts_slot && group == 0)
                    inputs.advance();
            }
        }
        ring.pop(left > ring.slots ? next : nullptr);
    }
    finish_groups(sums);
}

/* The last block of the splits gets true, and the sums of all. */
template <uint32_t EIGHTS> DEVICE_INLINE bool add_splits(const many_launch &work, float (&sums)[EIGHTS][4]) {
    uint32_t team = blockIdx.y * gridDim.x + blockIdx.x;
    constexpr uint32_t THREADS = FEW_WARPS * WARP;
    float4 *parts = work.partial_sums + (uint64_t)team * gridDim.z * EIGHTS * THREADS + threadIdx.x;
#pragma unroll
    for (uint32_t j = 0; j < EIGHTS; j++)
        parts[(blockIdx.z * EIGHTS + j) * THREADS] = {sums[j][0], sums[j][1], sums[j][2], sums[j][3]};
    if (!is_last_to_arrive(work.arrivals + team, gridDim.z))
        return false;
#pragma unroll
    for (uint32_t i = 0; i < EIGHTS * 4; i++)
        sums[i / 4][i % 4] = 0;
#pragma unroll(EIGHTS <= 4 ? 4 : 1)
    for (uint32_t split = 0; split < gridDim.z; split++) {
#pragma unroll
        for (uint32_t j = 0; j < EIGHTS; j++) {
            float4 part = __ldcg(&parts[(split * EIGHTS + j) * THREADS]);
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

DEVICE_INLINE void write_results(const many_launch &work, uint32_t block, row_range rows,
                                 const input_pass &pass, const pass_input *inputs, const float *results) {
    uint32_t place = threadIdx.x & (work.block_rows - 1), row = rows.first + place;
    uint32_t choice = (block * work.block_rows + place) / TILE_ROWS;
    if (work.selected &&
        (choice >= work.selected_count || (row = work.selected[choice]) % TILE_ROWS != place % TILE_ROWS))
        return;
    row_writer writer(work, rows.projection, pass.expert, row, choice);
    if (!writer.has_row())
        return;
    uint32_t stride = result_stride(blockDim.x / WARP), up = work.paired ? work.block_rows : 0;
#pragma unroll 4
    for (uint32_t i = threadIdx.x / work.block_rows; i < pass.count; i += 2 << work.paired) {
        const float *sum = results + i * stride + place;
        writer.write(work, inputs[i].output_row, sum[0] * inputs[i].factor, sum[up] * inputs[i].factor);
    }
}

template <uint32_t INPUTS>
static __global__ void __launch_bounds__(MOST_WARPS *WARP, 1)
    multiply_many(const __grid_constant__ many_launch work) {
    extern __shared__ __align__(CHUNK_ALIGNMENT) uint8_t shared[];
    __shared__ barrier landed[MOST_WARPS][MOST_RING_TILES];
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
    uint32_t all_tiles = column_tiles(matrix.columns), first = blockIdx.z * work.split_tiles;
    uint32_t tiles = min(all_tiles - first, work.split_tiles), bytes = tile_bytes(matrix.type);

    tile_ring ring(shared + work.input_slots * slot_bytes(INPUTS) + warp * work.ring_bytes, work.ring_bytes,
                   landed[warp], bytes, work.passes == 1);
    const uint8_t *next = first_tile(matrix, row_tile) + (uint64_t)first * bytes;
    for (uint32_t slot = 0; slot < min(ring.slots, tiles); slot++, next += bytes)
        ring.fill(slot, next);
    float row_factors[2];
    for (uint32_t half = 0; half < 2; half++)
        row_factors[half] = power_of_two(
            BOUND_EXPONENT - exponent_of(row_bounds(matrix)[row_tile * TILE_ROWS + lane / 4 + half * 8],
                                         BOUND_EXPONENT - 126));
    if (threadIdx.x < work.input_slots) {
        barriers.landed[threadIdx.x].init(FETCH_ARRIVALS);
        barriers.left[threadIdx.x].init(warps);
    }
    __syncthreads();

    await_inputs();
    uint64_t first_chunk = ((uint64_t)pass_index * all_tiles + first) * TILE_CHUNKS;
    input_ring<INPUTS> inputs = {shared,
                                 barriers,
                                 (const uint8_t *)(work.staged.units + first_chunk * INPUTS * CHUNK_UNITS),
                                 work.input_slots,
                                 tiles * TILE_CHUNKS / slot_chunks(INPUTS),
                                 warp};
    if (warp < min(inputs.slots, inputs.count))
        inputs.fill(warp, warp);
    if (threadIdx.x < pass.count)
        pass_inputs[threadIdx.x] = {work.staged.factors[pass_index * INPUTS + threadIdx.x],
                                    output_row(work, pass, threadIdx.x)};

    float sums[INPUTS / 8][4] = {};
    switch (matrix.type) {
#define MULTIPLY(type)                                                                                       \
    case type: multiply_tiles<type>(ring, next, tiles, inputs, row_factors, sums); break;
        NB_FOR_QUANTIZED_TYPES(MULTIPLY)
#undef MULTIPLY
    default: break;
    }
    if (gridDim.z > 1 && !add_splits(work, sums))
        return;

    __syncthreads();
    float *results = (float *)shared,
          unit = matrix.type == NB_MXFP4 ? tile_view<NB_MXFP4>::UNIT : CENTRED_UNIT;
    float undo[2] = {1 / (row_factors[0] * unit), 1 / (row_factors[1] * unit)};
#pragma unroll
    for (uint32_t i = 0; i < INPUTS / 2; i++)
        results[(i / 4 * 8 + lane % 4 * 2 + i % 2) * result_stride(warps) + warp * TILE_ROWS + lane / 4 +
                i / 2 % 2 * 8] = sums[i / 4][i % 4] * undo[i / 2 % 2];
    __syncthreads();
    write_results(work, block, rows, pass, pass_inputs, results);
}

static uint64_t unit_bytes(uint64_t staged_rows, uint32_t columns) {
    return staged_rows * column_tiles(columns) * TILE_COLUMNS * sizeof(half);
}

static uint64_t partial_sum_bytes(uint32_t pass_inputs) {
    return (uint64_t)MOST_SPLIT_BLOCKS * FEW_WARPS * TILE_ROWS * pass_inputs * sizeof(float);
}

uint64_t nb_cuda_multiply_many_workspace(uint64_t staged_rows, uint32_t pass_inputs, uint32_t columns) {
    return partial_sum_bytes(pass_inputs) + unit_bytes(staged_rows, columns) + staged_rows * sizeof(float);
}

/* Returns the bytes used. Few inputs are bound by memory, and leave room for the next kernel's weights. */
static uint32_t divide_shared_memory(const nb_cuda *cuda, many_launch &work, uint32_t warps) {
    uint32_t tile = largest_tile_bytes(work.op), slot = slot_bytes(work.pass_inputs);
    bool few = work.pass_inputs <= TUNE("FEW_INPUTS", 64);
    uint32_t room = cuda->shared_bytes, half = room / 2 - STATIC_SHARED_BYTES,
             least = (work.pass_inputs == 16 ? MOST_INPUT_SLOTS : 4) * slot + 2 * warps * tile;
    room = few ? NB_MIN(NB_MAX(half, least), room) : room;
    work.input_slots = room < least ? REFILL_LAG + 1
                       : few        ? (work.pass_inputs == 16 ? MOST_INPUT_SLOTS : 4)
                             : NB_MIN((room - 2 * warps * tile) / slot, TUNE("SLOTS", MOST_INPUT_SLOTS));
    work.ring_bytes =
        NB_MIN((room - work.input_slots * slot) / warps / 16 * 16, (few ? work.split_tiles : 2) * tile);
    return NB_MAX(work.input_slots * slot + warps * work.ring_bytes,
                  work.pass_inputs * result_stride(warps) * sizeof(float));
}

void nb_cuda_multiply_many(nb_cuda *cuda, product_launch product, void *workspace) {
    many_launch work = {product};
    uint32_t columns = work.op.projections[0].matrix.columns, tiles = column_tiles(columns);
    work.partial_sums = (float4 *)workspace;
    work.arrivals = cuda->arrivals;
    work.staged.units = (uint4 *)((char *)workspace + partial_sum_bytes(work.pass_inputs));
    work.staged.factors =
        (float *)((char *)work.staged.units + unit_bytes((uint64_t)work.passes * work.pass_inputs, columns));
    nb_cuda_stage(cuda, work, work.staged);

    auto blocks_with = [&](uint32_t warps) { return divide_rows(work, warps * TILE_ROWS >> work.paired); };
    /* More rows in a block read the inputs less often. */
    bool wide = work.pass_inputs == 128 &&
                (uint64_t)blocks_with(MOST_WARPS) * work.passes > cuda->processors / 2 &&
                cuda->shared_bytes > 200 << 10 && TUNE("WIDE", 1);
    uint32_t warps = wide ? MOST_WARPS : FEW_WARPS, blocks = blocks_with(warps);
    uint64_t splits = wide ? 1
                           : NB_MIN(TUNE("SPLIT_BLOCKS", 0) + cuda->processors * 9 / 8, MOST_SPLIT_BLOCKS) /
                                 ((uint64_t)blocks * work.passes);
    if (work.pass_inputs == 128)
        splits = wide ? 1 : NB_MIN(cuda->processors, MOST_SPLIT_BLOCKS) / ((uint64_t)blocks * work.passes);
    work.split_tiles =
        work.keeps_order ? tiles : NB_MAX(nb_ceil_div(tiles, NB_MAX(splits, 1)), TUNE("SPLIT_TILES", 2));
    if (work.selected)
        blocks = nb_ceil_div(work.selected_count, warps);
    work.passes_first = !work.experts && blocks <= UINT16_MAX;
    dim3 grid(work.passes_first ? work.passes : blocks, work.passes_first ? blocks : work.passes,
              nb_ceil_div(tiles, work.split_tiles));
    uint32_t shared_bytes = divide_shared_memory(cuda, work, warps);
    launch(cuda,
           work.pass_inputs == 16   ? multiply_many<16>
           : work.pass_inputs == 32 ? multiply_many<32>
           : work.pass_inputs == 64 ? multiply_many<64>
                                    : multiply_many<128>,
           grid, {warps * WARP, shared_bytes}, work);
}
