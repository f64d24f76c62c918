/* A product takes two kernels: one stages the input rows, and one multiplies. The second loads its first
 * weights while the first still runs. */
#ifndef NB_BACKEND_CUDA_PRODUCT_CUH
#define NB_BACKEND_CUDA_PRODUCT_CUH

#include "backend/cuda/tile.cuh"

constexpr uint32_t PRODUCT_WARPS = 8, MMA_INPUTS = 8, MOST_INPUT_TILES = 4, FLOAT_INPUTS = 8;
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

/* Some of the routes to one expert, which share a reading of its weights. */
struct route_pass {
    uint32_t expert;
    uint32_t first; /* in the sorted routes */
    uint32_t count; /* 0 for a pass that was not needed */
};

/* The projections all have one type. */
struct product_launch {
    nb_product_op op;
    staged_inputs inputs;
    uint32_t units;      /* row tiles or rows in all projections, or selected rows */
    uint32_t split_bits; /* log2 of the warps that share a row tile */
    const uint32_t *selected;
    uint32_t pass_inputs; /* blockIdx.y is a pass over the weights, for this many inputs at most */
    uint32_t passes;
    const uint32_t *experts; /* if set, a pass is one route, or else: */
    const route_pass *route_passes;
    const uint32_t *sorted_routes;
    uint32_t routes_per_input;
};

/* What one warp multiplies. */
struct assignment {
    const nb_projection *projection;
    uint32_t first_row; /* of the matrix */
    uint32_t expert;
    uint32_t first; /* input row, route, or place in the sorted routes */
    uint32_t inputs;
    bool routed;
};

static __device__ __forceinline__ assignment assign(const product_launch &work, uint32_t unit,
                                                    uint32_t unit_rows, bool may_route) {
    assignment mine = {work.op.projections, unit * unit_rows, 0, blockIdx.y * work.pass_inputs, 1, false};
    if (work.selected) /* the whole tile is computed, so a selected logit has the bits of the full one */
        mine.first_row = work.selected[unit] / unit_rows * unit_rows;
    for (; mine.first_row >= mine.projection->matrix.rows; mine.projection++)
        mine.first_row -= (mine.projection->matrix.rows + unit_rows - 1) / unit_rows * unit_rows;
    if (!may_route || !work.experts) {
        mine.inputs = min(work.inputs.rows - mine.first, work.pass_inputs);
        return mine;
    }
    await_inputs(); /* the router is one of the kernels before */
    route_pass pass = work.route_passes ? work.route_passes[blockIdx.y]
                                        : route_pass{work.experts[blockIdx.y], blockIdx.y, 1};
    return {mine.projection, mine.first_row, pass.expert, pass.first, pass.count, true};
}

static __device__ __forceinline__ uint32_t output_row(const product_launch &work, const assignment &mine,
                                                      uint32_t input) {
    return mine.routed && work.route_passes ? work.sorted_routes[mine.first + input] : mine.first + input;
}

static __device__ __forceinline__ uint32_t input_row(const product_launch &work, const assignment &mine,
                                                     uint32_t input) {
    return mine.routed ? output_row(work, mine, input) / work.routes_per_input : mine.first + input;
}

static __device__ __forceinline__ void store_result(const product_launch &work, const assignment &mine,
                                                    uint32_t unit, uint32_t row, uint32_t input, float sum,
                                                    float unit_factor) {
    const nb_projection &projection = *mine.projection;
    if (input >= mine.inputs || row >= projection.matrix.rows ||
        (work.selected && work.selected[unit] != row))
        return;
    uint64_t to = output_row(work, mine, input);
    uint64_t at = work.selected ? to * work.units + unit : to * projection.matrix.rows + row;
    float value = sum * (work.inputs.factors[input_row(work, mine, input)] * unit_factor) * work.op.alpha;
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

void nb_cuda_stage(nb_cuda *cuda, const nb_operand &input, const nb_glu &glu, uint32_t columns,
                   const staged_inputs &staged);
void nb_cuda_multiply_tiles(nb_cuda *cuda, product_launch work);
void nb_cuda_multiply_floats(nb_cuda *cuda, product_launch work);

#endif
