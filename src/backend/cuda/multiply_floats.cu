/* F32, F16 and BF16 weights, in plain f32 arithmetic: a warp takes one row and up to 8 inputs. These are
 * for checking and for selected logits, so accuracy comes before prefill speed. */
#include "backend/cuda/product.cuh"

template <nb_type TYPE>
static __device__ __forceinline__ void load_weights(const uint8_t *from, float (&weights)[FLOAT_RUN]) {
    uint4 first = load_once(from), second = TYPE == NB_F32 ? load_once(from + sizeof first) : first;
#pragma unroll
    for (uint32_t i = 0; i < 4; i++) {
        uint32_t word = word_of(first, i);
        if (TYPE == NB_F32) {
            weights[i] = __uint_as_float(word);
            weights[i + 4] = __uint_as_float(word_of(second, i));
        } else {
            weights[2 * i] = TYPE == NB_F16 ? unpack_halves(word).x : __uint_as_float(word << 16);
            weights[2 * i + 1] = TYPE == NB_F16 ? unpack_halves(word).y : __uint_as_float(word & 0xffff0000);
        }
    }
}

template <nb_type TYPE> static __global__ void multiply_floats(const __grid_constant__ product_launch work) {
    let_next_kernel_start();
    await_inputs();
    uint32_t lane = threadIdx.x % WARP, unit = blockIdx.x * PRODUCT_WARPS + threadIdx.x / WARP;
    if (unit >= work.units)
        return;
    assignment mine = assign(work, unit, 1, true);
    if (!mine.inputs)
        return;
    const nb_packed &matrix = mine.projection->matrix;
    const uint8_t *row = float_row(matrix, (uint64_t)mine.expert * matrix.rows + mine.first_row);
    uint64_t input_stride = column_tiles(matrix.columns) * TILE_COLUMNS;
    float sums[FLOAT_INPUTS] = {};
#pragma unroll 2
    for (uint64_t column = lane * FLOAT_RUN; column < matrix.columns; column += WARP * FLOAT_RUN) {
        float w[FLOAT_RUN];
        load_weights<TYPE>(row + column * nb_facts(TYPE).block_bytes, w);
#pragma unroll
        for (uint32_t i = 0; i < FLOAT_INPUTS; i++) {
            if (i >= mine.inputs)
                break;
            const float4 *x =
                (const float4 *)(work.inputs.floats + input_row(work, mine, i) * input_stride + column);
            float4 a = x[0], b = x[1];
            sums[i] += w[0] * a.x + w[1] * a.y + w[2] * a.z + w[3] * a.w + w[4] * b.x + w[5] * b.y +
                       w[6] * b.z + w[7] * b.w;
        }
    }
    float own = 0;
#pragma unroll
    for (uint32_t i = 0; i < FLOAT_INPUTS; i++) {
        float sum = sum_lanes<WARP>(sums[i]);
        own = lane == i ? sum : own;
    }
    store_result(work, mine, unit, mine.first_row, lane, own, 1);
}

void nb_cuda_multiply_floats(nb_cuda *cuda, product_launch work) {
    for (uint32_t i = 0; !work.selected && i < work.op.projection_count; i++)
        work.units += work.op.projections[i].matrix.rows;
    nb_type type = work.op.projections[0].matrix.type;
    dim3 blocks(nb_ceil_div(work.units, PRODUCT_WARPS), work.passes);
    launch(cuda,
           type == NB_F32   ? multiply_floats<NB_F32>
           : type == NB_F16 ? multiply_floats<NB_F16>
                            : multiply_floats<NB_BF16>,
           blocks, PRODUCT_WARPS * WARP, work);
}
