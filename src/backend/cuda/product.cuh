/* What the product kernels share: which rows and inputs a block takes, and how a sum becomes an output.
 *
 *   multiply_one           weights in tiles and one input, which each block stages for itself
 *   multiply_many          weights in tiles and up to 128 inputs at a time, which a kernel before it stages
 *   multiply_floats        float weights, where nothing may be rounded to f16
 *   multiply_split_floats  the same for many inputs */
#ifndef NB_BACKEND_CUDA_PRODUCT_CUH
#define NB_BACKEND_CUDA_PRODUCT_CUH

#include "backend/cuda/tile.cuh"

constexpr uint32_t FLOAT_INPUTS = 8, FEW_ROUTES = 8;

/* The inputs that share a reading of the weights. */
struct input_pass {
    uint32_t expert;
    uint32_t first; /* input row, route, or place in the sorted routes */
    uint32_t count; /* 0 for a pass that was not needed */
};

/* What becomes of a sum. */
enum ending { STORE, ADD, ACTIVATE, CONVERT };

struct product_launch {
    nb_product_op op; /* its projections are all of one float layout, or all quantized */
    bool keeps_order; /* of each sum, whichever rows are selected */
    bool paired;      /* a block takes the same rows of two projections, and applies op.glu */
    ending ends;
    const uint32_t *selected;
    uint32_t selected_count;

    uint32_t inputs; /* rows, or routes */
    uint32_t pass_inputs;
    uint32_t passes;
    const uint32_t *experts; /* if set, a pass is one route, unless the routes have been sorted: */
    const input_pass *sorted_passes;
    const uint32_t *sorted_routes;
    uint32_t few_experts[FEW_ROUTES]; /* a copy of `experts`, if has_few_experts */
    bool has_few_experts;
    uint32_t routes_per_input;
    bool has_sorted_routes; /* the operation before has left them in the workspace */
    bool awaits_routes;     /* a kernel that may still be running writes them */

    uint32_t block_rows;                     /* of one projection */
    uint32_t block_ends[NB_MAX_PROJECTIONS]; /* the first block past each projection's */
    uint32_t grid_points;                    /* room for any one projection's grid */
    uint32_t grid_start;                     /* where the grids lie in shared memory */
};

/* Divides the rows between blocks, and returns how many those are. */
static inline uint32_t divide_rows(product_launch &work, uint32_t block_rows) {
    uint32_t blocks = 0;
    work.block_rows = block_rows;
    for (uint32_t i = 0; i < (work.paired ? 1 : work.op.projection_count); i++)
        work.block_ends[i] = blocks += nb_ceil_div(work.op.projections[i].matrix.rows, block_rows);
    return blocks;
}

static inline uint32_t largest_tile_bytes(const nb_product_op &op) {
    uint32_t bytes = 0;
    for (uint32_t i = 0; i < op.projection_count; i++)
        bytes = NB_MAX(bytes, tile_bytes(op.projections[i].matrix.layout));
    return bytes;
}

static inline bool are_all_in(layout_set set, const nb_product_op &op) {
    for (uint32_t i = 0; i < op.projection_count; i++)
        if (!is_in(set, op.projections[i].matrix.layout))
            return false;
    return true;
}

static inline uint32_t largest_grid(const nb_product_op &op) {
    uint32_t points = 0;
    for (uint32_t i = 0; i < op.projection_count; i++)
        points = NB_MAX(points, nb_grid_size(op.projections[i].matrix.layout));
    return points;
}

/* Of the grids that a block keeps in shared memory: one for each projection that it takes. */
static inline uint32_t grid_bytes(const product_launch &work) {
    return (work.grid_points << work.paired) * sizeof(uint32_t);
}

struct row_range {
    uint32_t projection;
    uint32_t first;
};

DEVICE_INLINE row_range rows_of_block(const product_launch &work, uint32_t block) {
    static_assert(NB_MAX_PROJECTIONS == 4);
    const uint32_t *ends = work.block_ends;
    uint32_t projection = block < ends[0] ? 0 : block < ends[1] ? 1 : block < ends[2] ? 2 : 3;
    return {projection, (block - (projection ? ends[projection - 1] : 0)) * work.block_rows};
}

/* A kernel that has to wait for its routes does so before it lets the next one start, which can then read
 * the same routes, and fetch weights, at once. */
DEVICE_INLINE input_pass begin_pass(const product_launch &work, uint32_t index) {
    if (work.awaits_routes)
        await_inputs();
    let_next_kernel_start();
    if (work.sorted_passes)
        return work.sorted_passes[index];
    if (work.experts)
        return {work.has_few_experts ? work.few_experts[index] : work.experts[index], index, 1};
    return {0, index * work.pass_inputs, min(work.inputs - index * work.pass_inputs, work.pass_inputs)};
}

DEVICE_INLINE uint32_t output_row(const product_launch &work, const input_pass &pass, uint32_t input) {
    return work.sorted_passes ? work.sorted_routes[pass.first + input] : pass.first + input;
}

DEVICE_INLINE uint32_t input_row(const product_launch &work, const input_pass &pass, uint32_t input) {
    return output_row(work, pass, input) / work.routes_per_input;
}

DEVICE_INLINE float activate(const nb_glu &glu, float gate, float up) {
    float slope = glu.activation == NB_GELU ? gate * gate * NB_GELU_CUBIC + NB_GELU_LINEAR : 1;
    if (glu.activation == NB_CLAMPED) {
        gate = gate > glu.limit ? glu.limit : gate;
        up = (fabsf(up) > glu.limit ? copysignf(glu.limit, up) : up) + 1;
        slope = NB_CLAMPED_SLOPE;
    }
    return __fdividef(gate, 1 + __expf(-gate * slope)) * up;
}

/* Writes the results of one row of a matrix. */
struct row_writer {
    void *output;
    uint32_t column, width; /* in the output */
    float bias = 0, up_bias = 0;

    /* `choice` is the row's place among the selected ones, if there are any. */
    __device__ __forceinline__ row_writer(const product_launch &work, uint32_t projection, uint32_t expert,
                                          uint32_t row, uint32_t choice) {
        const nb_projection &own = work.op.projections[projection];
        output = own.output;
        column = work.selected ? choice : row;
        width = work.selected ? work.selected_count : own.matrix.rows;
        if (own.bias && has_row())
            bias = own.bias[expert * own.matrix.rows + row];
        if (work.paired && work.op.projections[1].bias && has_row())
            up_bias = work.op.projections[1].bias[expert * own.matrix.rows + row];
    }

    __device__ __forceinline__ bool has_row() const {
        return column < width;
    }

    __device__ __forceinline__ void write(const product_launch &work, ending how, uint32_t to, float sum,
                                          float up_sum) const {
        float value = fmaf(sum, work.op.alpha, bias),
              *floats = (float *)output + ((uint64_t)to * width + column);
        if (how == STORE)
            *floats = value;
        else if (how == ADD) /* no other thread adds here: the atomic only saves waiting for a load */
            asm volatile("red.global.add.f32 [%0], %1;" ::"l"(floats), "f"(value));
        else if (how == ACTIVATE)
            *floats = activate(work.op.glu, value, fmaf(up_sum, work.op.alpha, up_bias));
        else
            convert(work.op, (uint64_t)to * width + column, value);
    }

    __device__ __forceinline__ void convert(const nb_product_op &op, uint64_t at, float value) const {
        if (op.softcap > 0)
            value = op.softcap * tanhf(value / op.softcap);
        if (op.output_type == NB_F16)
            ((half *)output)[at] = __float2half_rn(value);
        else
            ((float *)output)[at] = value;
    }
};

/* Calls `run` with the launch's ending as a constant. */
template <typename Run> DEVICE_INLINE void with_ending(const product_launch &work, Run run) {
    if (work.ends == STORE)
        run(constant<STORE>());
    else if (work.ends == ADD)
        run(constant<ADD>());
    else if (work.ends == ACTIVATE)
        run(constant<ACTIVATE>());
    else
        run(constant<CONVERT>());
}

/* False if the input is too long for shared memory; nothing is launched then. */
bool nb_cuda_multiply_one(nb_cuda *cuda, product_launch work);
uint64_t nb_cuda_multiply_many_workspace(uint64_t staged_rows, uint32_t pass_inputs, uint32_t columns);
void nb_cuda_multiply_many(nb_cuda *cuda, product_launch work, void *workspace);
void nb_cuda_multiply_floats(nb_cuda *cuda, product_launch work);
/* For no routes and no selected rows. */
void nb_cuda_multiply_split_floats(nb_cuda *cuda, product_launch work);

#endif
