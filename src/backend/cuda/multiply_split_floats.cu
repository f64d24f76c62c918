/* What multiply_floats.cu computes, for more inputs: a router's product in a batch or a prompt, above all.
 *
 * Tensor cores keep 11 bits of an f32. So each value is split into those bits and the rest, and three
 * products of the parts come within a rounding of the f32 one. A block takes a small tile, as a router has
 * few rows, and its warps share out the columns. Lanes load their operands straight from memory. */
#include "backend/cuda/input_row.cuh"
#include "backend/cuda/product.cuh"

constexpr uint32_t STEP_COLUMNS = 4 * FLOAT_RUN, MMA_INPUTS = 8;

/* Small tiles are few, so more warps shorten their chain of loads. */
NB_CONSTEXPR uint32_t warps_for(uint32_t inputs) {
    return inputs == MMA_INPUTS ? 16 : 8;
}

/* A lane's run of one row. */
struct split_run {
    uint32_t high[FLOAT_RUN], low[FLOAT_RUN];

    __device__ __forceinline__ void set(const float4 (&run)[2]) {
        const float values[FLOAT_RUN] = {run[0].x, run[0].y, run[0].z, run[0].w,
                                         run[1].x, run[1].y, run[1].z, run[1].w};
#pragma unroll
        for (uint32_t i = 0; i < FLOAT_RUN; i++) {
            high[i] = __float_as_uint(values[i]) & 0xffffe000;
            low[i] = __float_as_uint(values[i] - __uint_as_float(high[i]));
        }
    }
};

/* c += a (16 x 8) * b (8 x 8), from two values of each of a lane's runs. */
DEVICE_INLINE void mma_tf32(float (&c)[4], const uint32_t *upper, const uint32_t *lower, const uint32_t *b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(b[0]), "r"(b[1]));
}

/* Tensor cores round towards zero, so the long sum is kept outside them. */
DEVICE_INLINE void add_step(float (&sums)[4], const split_run &upper, const split_run &lower,
                            const split_run &input) {
    float step[4] = {};
#pragma unroll
    for (uint32_t i = 0; i < FLOAT_RUN; i += 2) {
        mma_tf32(step, upper.low + i, lower.low + i, input.high + i);
        mma_tf32(step, upper.high + i, lower.high + i, input.low + i);
        mma_tf32(step, upper.high + i, lower.high + i, input.high + i);
    }
#pragma unroll
    for (uint32_t i = 0; i < 4; i++)
        sums[i] += step[i];
}

/* The grid is (rows, passes). Past the ends, the last row and the last input repeat. */
template <nb_layout LAYOUT, uint32_t ROWS, uint32_t INPUTS>
static __global__ void __launch_bounds__(warps_for(INPUTS) * WARP)
    multiply_split(const __grid_constant__ product_launch work) {
    constexpr uint32_t WARPS = warps_for(INPUTS);
    __shared__ float warp_sums[WARPS][INPUTS][ROWS + 4], warp_squares[WARPS][INPUTS];
    input_pass pass = begin_pass(work, blockIdx.y);
    uint32_t warp = warp_index(), own = threadIdx.x % WARP / 4, part = threadIdx.x % 4;
    row_range rows = rows_of_block(work, blockIdx.x);
    const nb_packed &matrix = work.op.projections[rows.projection].matrix;
    const nb_operand &operand = work.op.input;
    row_writer writer(work, rows.projection, 0, rows.first + threadIdx.x % ROWS, 0);
    await_inputs();

    float sums[ROWS / TILE_ROWS][INPUTS / MMA_INPUTS][4] = {}, squares[INPUTS / MMA_INPUTS] = {};
#pragma unroll 1
    for (uint32_t first = warp * STEP_COLUMNS; first < matrix.columns; first += WARPS * STEP_COLUMNS) {
        uint32_t column = first + part * FLOAT_RUN;
        float4 w[ROWS / 8][2] = {}, x[INPUTS / MMA_INPUTS][2], scales[2];
#pragma unroll
        for (uint32_t i = 0; i < ROWS / 8; i++) {
            const uint8_t *row = float_row(matrix, 0, min(rows.first + i * 8 + own, matrix.rows - 1));
            if (column < matrix.columns)
                load_weights<LAYOUT>(row + float_offset(LAYOUT, column), w[i]);
        }
#pragma unroll
        for (uint32_t i = 0; i < INPUTS / MMA_INPUTS; i++) {
            uint32_t input = pass.first + min(i * MMA_INPUTS + own, pass.count - 1);
            value_row(operand.data, operand.type, input, matrix.columns).load(x[i], column);
        }
        if (operand.norm)
            value_row(operand.norm, NB_F32, 0, matrix.columns).load(scales, column);
        split_run weights[ROWS / 8];
#pragma unroll
        for (uint32_t i = 0; i < ROWS / 8; i++)
            weights[i].set(w[i]);
#pragma unroll
        for (uint32_t i = 0; i < INPUTS / MMA_INPUTS; i++) {
            if (operand.norm) {
                squares[i] += dot(x[i][0], x[i][0]) + dot(x[i][1], x[i][1]);
                x[i][0] = times(x[i][0], scales[0]);
                x[i][1] = times(x[i][1], scales[1]);
            }
            split_run input;
            input.set(x[i]);
#pragma unroll
            for (uint32_t tile = 0; tile < ROWS / TILE_ROWS; tile++)
                add_step(sums[tile][i], weights[2 * tile], weights[2 * tile + 1], input);
        }
    }

#pragma unroll
    for (uint32_t i = 0; i < INPUTS / MMA_INPUTS; i++) {
        float total = sum_lanes<4>(squares[i]);
        if (part == 0)
            warp_squares[warp][i * MMA_INPUTS + own] = total;
#pragma unroll
        for (uint32_t j = 0; j < ROWS / 4; j++)
            warp_sums[warp][i * MMA_INPUTS + part * 2 + j % 2][j / 2 * 8 + own] = sums[j / 4][i][j % 4];
    }
    __syncthreads();
    for (uint32_t input = threadIdx.x / ROWS; input < pass.count && writer.has_row();
         input += WARPS * WARP / ROWS) {
        float sum = 0, total = 0;
#pragma unroll
        for (uint32_t i = 0; i < WARPS; i++) {
            sum += warp_sums[i][input][threadIdx.x % ROWS];
            total += warp_squares[i][input];
        }
        writer.write(work, work.ends, pass.first + input, sum * norm_factor(operand, total, matrix.columns),
                     0);
    }
}

template <uint32_t ROWS, uint32_t INPUTS> static void launch_tiles(nb_cuda *cuda, product_launch work) {
    nb_layout layout = work.op.projections[0].matrix.layout;
    work.pass_inputs = INPUTS;
    work.passes = nb_ceil_div(work.inputs, INPUTS);
    uint32_t blocks = divide_rows(work, ROWS);
    launch(cuda,
           layout == NB_LAYOUT_F32   ? multiply_split<NB_LAYOUT_F32, ROWS, INPUTS>
           : layout == NB_LAYOUT_F16 ? multiply_split<NB_LAYOUT_F16, ROWS, INPUTS>
                                     : multiply_split<NB_LAYOUT_BF16, ROWS, INPUTS>,
           dim3(blocks, work.passes), warps_for(INPUTS) * WARP, work);
}

/* Larger tiles read less, once there are enough of them for half the processors. */
void nb_cuda_multiply_split_floats(nb_cuda *cuda, product_launch work) {
    constexpr uint32_t LARGE = 32;
    if (2 * divide_rows(work, LARGE) * nb_ceil_div(work.inputs, LARGE) >= cuda->processors)
        launch_tiles<LARGE, LARGE>(cuda, work);
    else
        launch_tiles<TILE_ROWS, MMA_INPUTS>(cuda, work);
}
