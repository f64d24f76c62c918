/* Plans a product: its passes over the weights, the kernel for each projection, and what follows them. */
#include "backend/cuda/product.cuh"

constexpr uint32_t SUM_THREADS = 256, MIN_PASS_INPUTS = 16, MAX_PASS_INPUTS = 128;

/* The sum of the values of a block's earlier threads. */
DEVICE_INLINE uint32_t sum_before(uint32_t value, uint32_t (&warp_totals)[WARP]) {
    uint32_t lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, sum = value;
    for (uint32_t distance = 1; distance < WARP; distance *= 2) {
        uint32_t earlier = __shfl_up_sync(ALL_LANES, sum, distance);
        sum += lane >= distance ? earlier : 0;
    }
    if (lane == WARP - 1)
        warp_totals[warp] = sum;
    __syncthreads();
    return sum - value + __reduce_add_sync(ALL_LANES, lane < warp ? warp_totals[lane] : 0);
}

/* One block, with a thread for each expert. The order of an expert's routes varies, but changes no result. */
static __global__ void __launch_bounds__(NB_MAX_ROUTED_EXPERTS)
    sort_routes(const uint32_t *experts, uint32_t routes, uint32_t pass_inputs, uint32_t passes,
                input_pass *planned, uint32_t *sorted) {
    __shared__ uint32_t counts[NB_MAX_ROUTED_EXPERTS], places[NB_MAX_ROUTED_EXPERTS], warp_totals[2][WARP];
    let_next_kernel_start();
    uint32_t expert = threadIdx.x;
    counts[expert] = 0;
    __syncthreads();
    await_inputs();
    for (uint32_t i = threadIdx.x; i < passes; i += blockDim.x)
        planned[i] = {};
#pragma unroll 8
    for (uint32_t route = threadIdx.x; route < routes; route += NB_MAX_ROUTED_EXPERTS)
        atomicAdd(&counts[experts[route]], 1);
    __syncthreads();
    uint32_t count = counts[expert];
    uint32_t first = sum_before(count, warp_totals[0]);
    uint32_t pass = sum_before((count + pass_inputs - 1) / pass_inputs, warp_totals[1]);
    places[expert] = first;
    for (uint32_t done = 0; done < count; done += pass_inputs)
        planned[pass++] = {expert, first + done, min(count - done, pass_inputs)};
    __syncthreads();
#pragma unroll 8
    for (uint32_t route = threadIdx.x; route < routes; route += NB_MAX_ROUTED_EXPERTS)
        sorted[atomicAdd(&places[experts[route]], 1)] = route;
}

/* For the GLUs that no product kernel can finish: those in plain f32, and those whose `up` is given. */
static __global__ void finish_glu(nb_glu glu, float *gates, uint32_t width) {
    let_next_kernel_start();
    await_inputs();
    uint64_t row = blockIdx.x, column = blockIdx.y * SUM_THREADS + threadIdx.x;
    if (column < width)
        gates[row * width + column] =
            activate(glu, gates[row * width + column], glu.ups[row * glu.up_stride + column]);
}

static __global__ void sum_slots(nb_experts_op op, const float *results) {
    let_next_kernel_start();
    await_inputs();
    uint32_t column = blockIdx.x * SUM_THREADS + threadIdx.x;
    if (column < op.product.projections[0].matrix.rows)
        nb_sum_slots(&op, results, blockIdx.y, column);
}

/* Once routes begin to meet in the same experts, they are grouped, so that weights are read once for many. */
static bool sorts_routes(uint32_t routes, uint32_t experts) {
    return routes > NB_MAX(experts / 2, FEW_ROUTES) && experts <= NB_MAX_ROUTED_EXPERTS;
}

/* Wide enough for the inputs of an average expert, with some to spare. */
static uint32_t tile_pass_inputs(uint32_t inputs, uint32_t experts) {
    uint32_t wanted = experts == 1 ? inputs : experts > NB_MAX_ROUTED_EXPERTS ? 1 : inputs / experts * 3 / 2;
    uint32_t width = MIN_PASS_INPUTS;
    while (width < NB_MIN(wanted, MAX_PASS_INPUTS))
        width *= 2;
    return width;
}

static uint64_t sorted_route_bytes(uint64_t routes) {
    return nb_round_up(routes * (sizeof(input_pass) + sizeof(uint32_t)), NB_DEVICE_ALIGNMENT);
}

/* Tensor cores round the inputs to f16, which only an input that could bear 8 bits allows for float weights.
 */
static bool stays_in_f32(const nb_product_op &op) {
    nb_layout layout = op.projections[0].matrix.layout;
    return layout == NB_LAYOUT_F32 || (nb_holds_floats(layout) && op.input.precision != NB_8_BIT);
}

/* The parts of a job's workspace. */
struct product_memory {
    char *sorted_routes;
    char *scratch; /* for multiply_many */
};

static void multiply(nb_cuda *cuda, product_launch work, product_memory memory) {
    const nb_packed &matrix = work.op.projections[0].matrix;
    bool floats = stays_in_f32(work.op);
    work.grid_points = largest_grid(work.op);
    work.pass_inputs = floats ? FLOAT_INPUTS : tile_pass_inputs(work.inputs, matrix.experts);
    work.passes = work.experts ? work.inputs : nb_ceil_div(work.inputs, work.pass_inputs);
    if (work.experts && sorts_routes(work.inputs, matrix.experts)) {
        work.passes = NB_MIN(work.inputs, matrix.experts + work.inputs / work.pass_inputs);
        input_pass *passes = (input_pass *)memory.sorted_routes;
        uint32_t *sorted = (uint32_t *)(passes + work.inputs);
        if (!work.has_sorted_routes)
            launch(cuda, sort_routes, 1, NB_MAX_ROUTED_EXPERTS, work.experts, work.inputs, work.pass_inputs,
                   work.passes, passes, sorted);
        work.sorted_passes = passes;
        work.sorted_routes = sorted;
        work.awaits_routes = !work.has_sorted_routes;
    }
    bool one_at_a_time = work.passes == work.inputs && !work.sorted_passes;
    if (floats && work.passes > 1 && !work.experts && !work.keeps_order)
        nb_cuda_multiply_split_floats(cuda, work);
    else if (floats)
        nb_cuda_multiply_floats(cuda, work);
    else if (!one_at_a_time || !nb_cuda_multiply_one(cuda, work))
        nb_cuda_multiply_many(cuda, work, memory.scratch);
}

static bool share_a_launch(nb_layout a, nb_layout b) {
    return a == b || (!nb_holds_floats(a) && !nb_holds_floats(b));
}

static void multiply_all(nb_cuda *cuda, product_launch work, product_memory memory) {
    const nb_product_op op = work.op;
    for (uint32_t next = 0; next < op.projection_count;) {
        nb_layout layout = op.projections[next].matrix.layout;
        work.op.projection_count = 0;
        while (next < op.projection_count && share_a_launch(layout, op.projections[next].matrix.layout))
            work.op.projections[work.op.projection_count++] = op.projections[next++];
        work.paired = op.glu.activation && work.op.projection_count == 2 && !stays_in_f32(work.op);
        work.ends = work.paired                                  ? ACTIVATE
                    : op.accumulate                              ? ADD
                    : op.softcap > 0 || op.output_type != NB_F32 ? CONVERT
                                                                 : STORE;
        multiply(cuda, work, memory);
    }
    if (!op.glu.activation || work.paired)
        return;
    nb_glu glu = op.glu;
    uint32_t width = op.projections[0].matrix.rows;
    if (op.projection_count > 1) {
        glu.ups = (const float *)op.projections[1].output;
        glu.up_stride = width;
    }
    launch(cuda, finish_glu, dim3(work.inputs, nb_ceil_div(width, SUM_THREADS)), SUM_THREADS, glu,
           (float *)op.projections[0].output, width);
}

void nb_cuda_product(const nb_cuda_job &job) {
    product_launch work = {job.op->product};
    work.inputs = job.rows;
    work.routes_per_input = 1;
    work.keeps_order = job.op->kind == NB_OP_LOGITS;
    work.selected_count = nb_op_selected(job.op, &job.step->shape);
    work.selected = work.selected_count ? job.step->selected : nullptr;
    multiply_all(job.cuda, work, {nullptr, (char *)job.workspace});
}

/* Float weights may take passes of another width. */
static bool sorts_alike(const nb_experts_op &a, const nb_experts_op &b) {
    return a.slots == b.slots &&
           a.product.projections[0].matrix.experts == b.product.projections[0].matrix.experts &&
           are_all_in(QUANTIZED_LAYOUTS, a.product) && are_all_in(QUANTIZED_LAYOUTS, b.product);
}

/* The workspace holds the sorted routes, their results if those are to be summed, and the scratch. */
void nb_cuda_experts(const nb_cuda_job &job) {
    const nb_experts_op &op = job.op->experts;
    uint32_t routes = job.rows * op.slots;
    char *results = (char *)job.workspace + sorted_route_bytes(routes);
    product_launch work = {nb_route_product(&op, (float *)results)};
    work.inputs = routes;
    work.experts = op.experts;
    work.has_few_experts = work.inputs <= FEW_ROUTES && nb_cuda_is_lent(job.cuda, op.experts);
    if (work.has_few_experts) /* spares every warp a read of host memory */
        memcpy(work.few_experts, op.experts, work.inputs * sizeof *op.experts);
    work.routes_per_input = op.input_per_slot ? 1 : op.slots;
    bool same_routes = job.previous && job.previous->kind == NB_OP_EXPERTS &&
                       job.previous->experts.experts == op.experts &&
                       job.previous->outputs_only == job.op->outputs_only;
    work.awaits_routes = job.previous && !same_routes;
    work.has_sorted_routes = same_routes && sorts_alike(job.previous->experts, op);
    multiply_all(job.cuda, work, {(char *)job.workspace, results + nb_route_result_bytes(&op, job.rows)});
    if (op.weights)
        launch(job.cuda, sum_slots,
               dim3(nb_ceil_div(op.product.projections[0].matrix.rows, SUM_THREADS), job.rows), SUM_THREADS,
               op, (const float *)results);
}

uint64_t nb_cuda_product_workspace(const nb_op *op, uint32_t rows) {
    bool routed = op->kind == NB_OP_EXPERTS;
    const nb_packed &matrix = (routed ? op->experts.product : op->product).projections[0].matrix;
    uint64_t inputs = routed ? rows * op->experts.slots : rows;
    uint64_t width = tile_pass_inputs(inputs, matrix.experts);
    /* Each expert's last pass may be nearly empty, and so is each pass of routes too few to sort. */
    uint64_t thin_passes = !routed ? 1
                           : matrix.experts > NB_MAX_ROUTED_EXPERTS
                               ? inputs
                               : NB_MIN(inputs, NB_MAX(matrix.experts, FEW_ROUTES));
    return (routed ? nb_route_result_bytes(&op->experts, rows) : 0) + sorted_route_bytes(inputs) +
           nb_cuda_multiply_many_workspace(inputs + thin_passes * width, width, matrix.columns);
}
