/* Turns input rows into what the products read: see staged_inputs. */
#include "backend/cuda/product.cuh"

constexpr uint32_t STAGE_RUN = 4, MOST_STAGE_THREADS = 1024;
/* A row's largest value is scaled to about 2^7: low enough that no weight's scale can overflow a sum. */
constexpr int LARGEST_EXPONENT = 7;

static __device__ __forceinline__ float4 load_run(const void *array, nb_type type, uint64_t row_start,
                                                  uint32_t column, uint32_t columns) {
    uint64_t at = row_start + column;
    if (type == NB_F32 && column + STAGE_RUN <= columns &&
        (uintptr_t)((const float *)array + at) % sizeof(float4) == 0)
        return *(const float4 *)((const float *)array + at);
    float values[STAGE_RUN];
    for (uint32_t i = 0; i < STAGE_RUN; i++)
        values[i] = column + i >= columns ? 0
                    : type == NB_F32      ? ((const float *)array)[at + i]
                                          : __half2float(((const half *)array)[at + i]);
    return make_float4(values[0], values[1], values[2], values[3]);
}

static __device__ __forceinline__ float activate(const nb_glu &glu, float gate, float up) {
    float slope = glu.activation == NB_GELU ? gate * gate * NB_GELU_CUBIC + NB_GELU_LINEAR : 1;
    if (glu.activation == NB_CLAMPED) {
        gate = gate > glu.limit ? glu.limit : gate;
        up = (fabsf(up) > glu.limit ? copysignf(glu.limit, up) : up) + 1;
        slope = NB_CLAMPED_SLOPE;
    }
    return __fdividef(gate, 1 + __expf(-gate * slope)) * up;
}

/* Four values of the input, weighted by the norm. `squares` gets their squares from before that. */
static __device__ __forceinline__ float4 input_run(const nb_operand &input, const nb_glu &glu,
                                                   uint32_t column, uint32_t columns, float &squares) {
    float4 x = load_run(input.data, input.type, (uint64_t)blockIdx.x * columns, column, columns);
    if (glu.activation) {
        float4 up = load_run(glu.ups, NB_F32, (uint64_t)blockIdx.x * glu.up_stride, column, columns);
        x = make_float4(activate(glu, x.x, up.x), activate(glu, x.y, up.y), activate(glu, x.z, up.z),
                        activate(glu, x.w, up.w));
    }
    squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
    if (!input.norm)
        return x;
    float4 norm = load_run(input.norm, NB_F32, 0, column, columns);
    return make_float4(x.x * norm.x, x.y * norm.y, x.z * norm.z, x.w * norm.w);
}

/* Eight neighbouring lanes have a group between them. */
static __device__ __forceinline__ void stage_halves(staged_tile &tile, uint32_t input, uint32_t column,
                                                    float4 x) {
    uint32_t group = column / NB_GROUP;
    uint2 halves = {pack_halves(x.x, x.y), pack_halves(x.z, x.w)};
    ((uint2 *)&tile.halves[group][input * 4 + column / STAGE_RUN % 4])[column / 16 % 2] = halves;
    float2 low = unpack_halves(halves.x), high = unpack_halves(halves.y);
    float sum = sum_lanes<NB_GROUP / STAGE_RUN>(low.x + low.y + high.x + high.y);
    if (column % NB_GROUP == 0) {
        half *sums = (half *)&tile.sums[input * 4 + group / 2] + group % 2, rounded = __float2half_rn(sum);
        sums[0] = rounded;
        sums[2] = __float2half_rn(sum - __half2float(rounded));
    }
}

/* A block for each row. With an activation, the input is the gate of the GLU before, which is finished here.
 */
static __global__ void __launch_bounds__(MOST_STAGE_THREADS)
    stage(nb_operand input, nb_glu glu, uint32_t columns, staged_inputs staged) {
    __shared__ float warp_squares[WARP], warp_largest[WARP];
    let_next_kernel_start();
    await_inputs();
    uint32_t padded = column_tiles(columns) * TILE_COLUMNS, first = threadIdx.x * STAGE_RUN;
    uint32_t stride = blockDim.x * STAGE_RUN, lane = threadIdx.x % WARP, row = blockIdx.x;
    float squares = 0, largest = 0;
    float4 kept = {};
#pragma unroll 2
    for (uint32_t column = first; column < padded; column += stride) {
        float4 x = input_run(input, glu, column, columns, squares);
        largest = fmaxf(fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))), largest);
        kept = column == first ? x : kept;
    }
    squares = sum_lanes<WARP>(squares);
    largest = max_lanes<WARP>(largest);
    if (lane == 0) {
        warp_squares[threadIdx.x / WARP] = squares;
        warp_largest[threadIdx.x / WARP] = largest;
    }
    __syncthreads();
    squares = sum_lanes<WARP>(lane < blockDim.x / WARP ? warp_squares[lane] : 0);
    largest = max_lanes<WARP>(lane < blockDim.x / WARP ? warp_largest[lane] : 0);
    int exponent = max((__float_as_int(largest) >> 23) - 127 - LARGEST_EXPONENT, -126);
    float scale = __int_as_float((127 - exponent) << 23);
    if (threadIdx.x == 0)
        staged.factors[row] = __int_as_float((127 + exponent) << 23) *
                              (input.norm ? rsqrtf(squares / columns + input.epsilon) : 1);

#pragma unroll 2
    for (uint32_t column = first; column < padded; column += stride) {
        float4 x = column == first ? kept : input_run(input, glu, column, columns, squares);
        x = make_float4(x.x * scale, x.y * scale, x.z * scale, x.w * scale);
        if (staged.floats)
            *(float4 *)(staged.floats + (uint64_t)row * padded + column) = x;
        if (staged.tiles)
            stage_halves(
                staged.tiles[(uint64_t)(row / MMA_INPUTS) * column_tiles(columns) + column / TILE_COLUMNS],
                row % MMA_INPUTS, column % TILE_COLUMNS, x);
    }
}

void nb_cuda_stage(nb_cuda *cuda, const nb_operand &input, const nb_glu &glu, uint32_t columns,
                   const staged_inputs &staged) {
    uint32_t threads = NB_MIN(column_tiles(columns) * (TILE_COLUMNS / STAGE_RUN), MOST_STAGE_THREADS);
    launch(cuda, stage, staged.rows, threads, input, glu, columns, staged);
}
