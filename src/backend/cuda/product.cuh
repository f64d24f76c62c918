/* A product takes two kernels: one stages the input rows, and one multiplies. The second loads its first
 * weights while the first still runs. */
#ifndef NB_BACKEND_CUDA_PRODUCT_CUH
#define NB_BACKEND_CUDA_PRODUCT_CUH

#include "backend/cuda/tile.cuh"

constexpr uint32_t PRODUCT_WARPS = 8, MMA_INPUTS = 8, MOST_INPUT_TILES = 4;
/* A code that is masked in place is read as code * CODE_UNIT. */
constexpr float CODE_UNIT = 0x1p-24F;

/* 256 columns of 8 inputs, as B operands: slot 4 * input + t is for the lanes with lane % 4 == t. */
struct staged_tile {
    uint4 halves[NB_GROUPS_PER_SUPER_BLOCK][WARP]; /* two mma steps each */
    uint2 sums[WARP]; /* of groups 2t and 2t + 1: rounded to f16, and then what the rounding lost */
};

/* Each row is scaled by a power of two to suit f16, so inputs of any size keep their precision. */
struct staged_inputs {
    uint32_t rows;
    staged_tile *tiles; /* [rows / 8][column tile], for quantized weights; may be NULL */
    float *floats;      /* [row][padded columns], for float weights; may be NULL */
    float *factors;     /* for each row: undoes the scaling, and applies the RMS norm's divisor */
};

/* The projections all have one type. */
struct product_launch {
    nb_product_op op;
    staged_inputs inputs;
    uint32_t units;      /* row tiles or rows in all projections, or selected rows */
    uint32_t split_bits; /* log2 of the warps that share a row tile */
    const uint32_t *selected;
    const uint32_t *experts; /* if set, blockIdx.y is a row and blockIdx.z one of its slots */
    bool input_per_slot;
};

/* What one warp multiplies. */
struct assignment {
    const nb_projection *projection;
    uint32_t first_row; /* of the matrix */
    uint32_t expert;
    uint32_t first_input;
    uint32_t inputs;
    uint32_t first_output;
};

static __device__ __forceinline__ assignment assign(const product_launch &work, uint32_t unit,
                                                    uint32_t unit_rows, uint32_t most_inputs) {
    assignment mine = {work.op.projections,     unit * unit_rows, 0, blockIdx.y * most_inputs, 1,
                       blockIdx.y * most_inputs};
    if (work.selected) /* the whole tile is computed, so a selected logit has the bits of the full one */
        mine.first_row = work.selected[unit] / unit_rows * unit_rows;
    for (; mine.first_row >= mine.projection->matrix.rows; mine.projection++)
        mine.first_row -= (mine.projection->matrix.rows + unit_rows - 1) / unit_rows * unit_rows;
    if (work.experts) {
        await_inputs(); /* the router is one of the kernels before */
        mine.first_output = blockIdx.y * gridDim.z + blockIdx.z;
        mine.first_input = work.input_per_slot ? mine.first_output : blockIdx.y;
        mine.expert = work.experts[mine.first_output];
    } else {
        mine.inputs = min(work.inputs.rows - mine.first_input, most_inputs);
    }
    return mine;
}

static __device__ __forceinline__ void store_result(const product_launch &work, const assignment &mine,
                                                    uint32_t unit, uint32_t row, uint32_t input, float sum,
                                                    float unit_factor) {
    const nb_projection &projection = *mine.projection;
    if (input >= mine.inputs || row >= projection.matrix.rows ||
        (work.selected && work.selected[unit] != row))
        return;
    uint64_t output_row = mine.first_output + input;
    uint64_t at = work.selected ? output_row * work.units + unit : output_row * projection.matrix.rows + row;
    float value = sum * (work.inputs.factors[mine.first_input + input] * unit_factor) * work.op.alpha;
    if (projection.bias)
        value += projection.bias[mine.expert * projection.matrix.rows + row];
    if (work.op.softcap > 0)
        value = work.op.softcap * tanhf(value / work.op.softcap);
    if (work.op.output_type == NB_F16)
        ((half *)projection.output)[at] = __float2half_rn(value);
    else
        ((float *)projection.output)[at] =
            work.op.accumulate ? ((float *)projection.output)[at] + value : value;
}

/* `routes` is the grid's y and z for a routed product. */
void nb_cuda_multiply_tiles(nb_cuda *cuda, product_launch work, uint2 routes);
void nb_cuda_multiply_floats(nb_cuda *cuda, product_launch work, uint2 routes);

#endif
