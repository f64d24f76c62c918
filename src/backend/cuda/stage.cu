#include "backend/cuda/stage.cuh"

#include "backend/cuda/input_row.cuh"

constexpr uint32_t STEP_COLUMNS = 16, STEP_RUNS = STEP_COLUMNS / INPUT_RUN, MAX_STAGE_THREADS = 1024;

struct step_values {
    float4 runs[STEP_RUNS];

    /* Weighted by the norm. `squares` gets the squares from before that. */
    __device__ __forceinline__ step_values(const value_row &input, const float *norm, uint32_t column,
                                           float &squares) {
        float4 weights[STEP_RUNS];
        uint32_t first = column / SLAB_COLUMNS * SLAB_COLUMNS + column % SLAB_COLUMNS / STEP_RUNS;
        auto offset = [](uint32_t i) { return i * NB_GROUP; };
        input.load(runs, first, offset);
        if (!norm)
            return;
        value_row(norm, NB_F32, 0, input.columns).load(weights, first, offset);
#pragma unroll
        for (uint32_t i = 0; i < STEP_RUNS; i++) {
            squares += dot(runs[i], runs[i]);
            runs[i] = times(runs[i], weights[i]);
        }
    }

    __device__ __forceinline__ float largest() const {
        return fmaxf(fmaxf(largest_of(runs[0]), largest_of(runs[1])),
                     fmaxf(largest_of(runs[2]), largest_of(runs[3])));
    }
};

/* The grid is (inputs of a pass, passes). A thread keeps its first 16 values, and reads any others twice. */
static __global__ void __launch_bounds__(MAX_STAGE_THREADS)
    stage(const __grid_constant__ product_launch work, staged_inputs staged) {
    __shared__ float warp_squares[WARP], warp_largest[WARP];
    input_pass pass = begin_pass(work, blockIdx.y);
    await_inputs();
    if (blockIdx.x >= pass.count)
        return;
    const nb_operand &operand = work.op.input;
    uint32_t columns = work.op.projections[0].matrix.columns, padded = column_tiles(columns) * TILE_COLUMNS;
    uint32_t first = threadIdx.x * STEP_COLUMNS, stride = blockDim.x * STEP_COLUMNS,
             lane = threadIdx.x % WARP;
    value_row input(operand.data, operand.type, input_row(work, pass, blockIdx.x), columns);
    float squares = 0;
    step_values values(input, operand.norm, first, squares);
    float largest = values.largest();
    for (uint32_t column = first + stride; column < padded; column += stride)
        largest = fmaxf(largest, step_values(input, operand.norm, column, squares).largest());
    squares = sum_lanes<WARP>(squares);
    largest = max_lanes<WARP>(largest);
    if (lane == 0) {
        warp_squares[threadIdx.x / WARP] = squares;
        warp_largest[threadIdx.x / WARP] = largest;
    }
    __syncthreads();
    squares = sum_lanes<WARP>(lane < blockDim.x / WARP ? warp_squares[lane] : 0);
    largest = max_lanes<WARP>(lane < blockDim.x / WARP ? warp_largest[lane] : 0);
    int exponent = min(exponent_of(largest, -120) + 2, 126);
    if (threadIdx.x == 0)
        staged.factors[blockIdx.y * work.pass_inputs + blockIdx.x] =
            power_of_two(exponent) * norm_factor(operand, squares, columns);

    for (uint32_t column = first; column < padded; column += stride) {
        if (column != first)
            values = step_values(input, operand.norm, column, squares);
        uint2 halves[STEP_RUNS];
        float scale = power_of_two(-exponent) * STAGED_GAIN;
#pragma unroll
        for (uint32_t i = 0; i < STEP_RUNS; i++) {
            float4 x = values.runs[i];
            halves[i] = {pack_halves(x.x * scale, x.z * scale), pack_halves(x.y * scale, x.w * scale)};
        }
        uint64_t chunk = ((uint64_t)blockIdx.y * padded + column) / CHUNK_COLUMNS;
        uint4 *units = staged.units + (chunk * work.pass_inputs + blockIdx.x) * CHUNK_UNITS;
        uint32_t unit = (column / 8 ^ blockIdx.x) % CHUNK_UNITS;
        units[unit] = {halves[0].x, halves[1].x, halves[2].x, halves[3].x};
        units[unit ^ 1] = {halves[0].y, halves[1].y, halves[2].y, halves[3].y};
    }
}

void nb_cuda_stage(nb_cuda *cuda, const product_launch &work, const staged_inputs &staged) {
    uint64_t steps = column_tiles(work.op.projections[0].matrix.columns) * (TILE_COLUMNS / STEP_COLUMNS);
    launch(cuda, stage, dim3(NB_MIN(work.pass_inputs, work.inputs), work.passes),
           NB_MIN(nb_round_up(steps, WARP), MAX_STAGE_THREADS), work, staged);
}
