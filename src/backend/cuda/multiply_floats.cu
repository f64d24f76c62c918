/* Float weights in plain f32 arithmetic, on up to 8 inputs at a time: all of F32, and F16 and BF16 where
 * accuracy comes before speed, as in routers and the public kernels. A warp takes a row; with few rows a
 * block does, as the time is then that of one warp's loads. */
#include "backend/cuda/input_row.cuh"
#include "backend/cuda/product.cuh"

constexpr uint32_t MAX_WARPS = 16, ROW_WARPS = 8;

/* The grid is (rows, passes). */
template <nb_layout LAYOUT>
static __global__ void __launch_bounds__(MAX_WARPS *WARP)
    multiply_floats(const __grid_constant__ product_launch work) {
    __shared__ float2 warp_sums[MAX_WARPS][FLOAT_INPUTS];
    input_pass pass = begin_pass(work, blockIdx.y);
    if (!pass.count)
        return;
    uint32_t lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, row_threads = blockDim.x / work.block_rows;
    uint32_t choice = blockIdx.x * work.block_rows + threadIdx.x / row_threads,
             part = threadIdx.x % row_threads;
    row_range rows = work.selected ? row_range{0, work.selected[min(choice, work.selected_count - 1)]}
                                   : rows_of_block(work, blockIdx.x);
    uint32_t row = rows.first + (work.selected ? 0 : threadIdx.x / row_threads);
    row_writer writer(work, rows.projection, pass.expert, row, choice);
    const nb_packed &matrix = work.op.projections[rows.projection].matrix;
    const nb_operand &operand = work.op.input;
    const uint8_t *weights = float_row(matrix, pass.expert, min(row, matrix.rows - 1));
    value_row norm(operand.norm, NB_F32, 0, matrix.columns);
    if (LAYOUT == NB_LAYOUT_F32 && part < WARP)
        prefetch_to_l2(weights, min(matrix.columns, MAX_WARPS * WARP * FLOAT_RUN) * nb_block_bytes(LAYOUT));
    if (LAYOUT != NB_LAYOUT_F32 && part * FLOAT_RUN < matrix.columns)
        prefetch_line_to_l2(weights + float_offset(LAYOUT, part * FLOAT_RUN));
    uint32_t input_rows[FLOAT_INPUTS];
#pragma unroll
    for (uint32_t i = 0; i < FLOAT_INPUTS; i++)
        input_rows[i] = i < pass.count ? input_row(work, pass, i) : 0;
    await_inputs();

    float sums[FLOAT_INPUTS] = {}, squares[FLOAT_INPUTS] = {};
    for (uint32_t column = part * FLOAT_RUN; column < matrix.columns; column += row_threads * FLOAT_RUN) {
        float4 w[2];
        load_weights<LAYOUT>(weights + float_offset(LAYOUT, column), w);
        if (operand.norm) {
            float4 scales[2];
            norm.load(scales, column);
            w[0] = times(w[0], scales[0]);
            w[1] = times(w[1], scales[1]);
        }
#pragma unroll
        for (uint32_t i = 0; i < FLOAT_INPUTS; i++) {
            if (i >= pass.count)
                break;
            float4 x[2];
            value_row(operand.data, operand.type, input_rows[i], matrix.columns).load(x, column);
            sums[i] += dot(w[0], x[0]) + dot(w[1], x[1]);
            squares[i] += dot(x[0], x[0]) + dot(x[1], x[1]);
        }
    }
#pragma unroll
    for (uint32_t i = 0; i < FLOAT_INPUTS; i++) {
        if (i >= pass.count)
            break;
        float2 both = {sum_lanes<WARP>(sums[i]), sum_lanes<WARP>(squares[i])};
        if (lane == 0)
            warp_sums[warp][i] = both;
    }
    __syncthreads();
    if (part >= pass.count || !writer.has_row())
        return;
    float2 total = {};
    for (uint32_t other = warp; other < warp + row_threads / WARP; other++)
        total = {total.x + warp_sums[other][part].x, total.y + warp_sums[other][part].y};
    writer.write(work, work.ends, output_row(work, pass, part),
                 total.x * norm_factor(operand, total.y, matrix.columns), 0);
}

void nb_cuda_multiply_floats(nb_cuda *cuda, product_launch work) {
    const nb_packed &matrix = work.op.projections[0].matrix;
    bool few_rows = (uint64_t)divide_rows(work, 1) * work.passes <= 2 * cuda->processors;
    uint32_t blocks = divide_rows(work, few_rows ? 1 : ROW_WARPS);
    uint32_t warps = few_rows ? NB_MIN(nb_ceil_div(matrix.columns, WARP * FLOAT_RUN), MAX_WARPS) : ROW_WARPS;
    launch(cuda,
           matrix.layout == NB_LAYOUT_F32   ? multiply_floats<NB_LAYOUT_F32>
           : matrix.layout == NB_LAYOUT_F16 ? multiply_floats<NB_LAYOUT_F16>
                                            : multiply_floats<NB_LAYOUT_BF16>,
           dim3(work.selected ? nb_ceil_div(work.selected_count, work.block_rows) : blocks, work.passes),
           warps * WARP, work);
}
