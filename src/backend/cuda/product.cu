/* Plans a product: its workspace, its passes over the weights, and the kernel for each projection's type. */
#include "backend/cuda/product.cuh"

constexpr uint32_t SUM_THREADS = 256;
constexpr uint64_t ROUTE_BYTES = sizeof(route_pass) + sizeof(uint32_t);

/* Points `staged` into the workspace, and returns the bytes used. */
static uint64_t place_inputs(const nb_product_op &op, uint32_t rows, void *workspace, staged_inputs &staged) {
    bool floats = false, halves = false;
    for (uint32_t i = 0; i < op.projection_count; i++)
        (nb_is_float(op.projections[i].matrix.type) ? floats : halves) = true;
    uint64_t padded = (uint64_t)column_tiles(op.projections[0].matrix.columns) * TILE_COLUMNS, used = 0;
    auto take = [&](bool wanted, uint64_t bytes) {
        uintptr_t start = (uintptr_t)workspace + used;
        used += wanted ? nb_round_up(bytes, NB_DEVICE_ALIGNMENT) : 0;
        return wanted ? (void *)start : nullptr;
    };
    staged.rows = rows;
    staged.tiles = (staged_tile *)take(halves, nb_ceil_div(rows, MMA_INPUTS) * padded / TILE_COLUMNS *
                                                   sizeof(staged_tile));
    staged.floats = (float *)take(floats, rows * padded * sizeof(float));
    staged.factors = (float *)take(true, rows * sizeof(float));
    return used;
}

/* A GLU's activation is left to the staging of the product that follows it. */
static nb_glu unfinished_glu(const nb_op *previous) {
    if (!previous || (previous->kind != NB_OP_LINEAR && previous->kind != NB_OP_EXPERTS))
        return {};
    const nb_product_op &op = previous->kind == NB_OP_EXPERTS ? previous->experts.product : previous->product;
    nb_glu glu = op.glu;
    if (op.projection_count > 1) {
        glu.ups = (const float *)op.projections[1].output;
        glu.up_stride = op.projections[1].matrix.rows;
    }
    return glu;
}

/* One block, with a thread for each expert. The order of an expert's routes varies, but changes no result. */
static __global__ void __launch_bounds__(NB_MAX_ROUTED_EXPERTS)
    sort_routes(const uint32_t *experts, uint32_t routes, uint32_t pass_inputs, uint32_t passes,
                route_pass *planned, uint32_t *sorted) {
    __shared__ uint32_t counts[NB_MAX_ROUTED_EXPERTS], places[NB_MAX_ROUTED_EXPERTS];
    let_next_kernel_start();
    uint32_t expert = threadIdx.x, first = 0, pass = 0;
    counts[expert] = 0;
    await_inputs();
    for (uint32_t i = threadIdx.x; i < passes; i += blockDim.x)
        planned[i] = {};
    __syncthreads();
    for (uint32_t route = threadIdx.x; route < routes; route += blockDim.x)
        atomicAdd(&counts[experts[route]], 1);
    __syncthreads();
    for (uint32_t earlier = 0; counts[expert] && earlier < expert; earlier++) {
        first += counts[earlier];
        pass += (counts[earlier] + pass_inputs - 1) / pass_inputs;
    }
    places[expert] = first;
    for (uint32_t done = 0; done < counts[expert]; done += pass_inputs)
        planned[pass++] = {expert, first + done, min(counts[expert] - done, pass_inputs)};
    __syncthreads();
    for (uint32_t route = threadIdx.x; route < routes; route += blockDim.x)
        sorted[atomicAdd(&places[experts[route]], 1)] = route;
}

/* Once routes begin to meet in the same experts, they are grouped, so that weights are read once for many. */
static void plan_passes(nb_cuda *cuda, product_launch &work, uint32_t routes, void *memory) {
    const nb_packed &matrix = work.op.projections[0].matrix;
    uint32_t inputs = work.experts ? routes / matrix.experts : work.inputs.rows;
    work.pass_inputs = nb_is_float(matrix.type)   ? FLOAT_INPUTS
                       : inputs <= MMA_INPUTS     ? MMA_INPUTS
                       : inputs <= 2 * MMA_INPUTS ? 2 * MMA_INPUTS
                                                  : MOST_INPUT_TILES * MMA_INPUTS;
    work.passes = work.experts ? routes : nb_ceil_div(inputs, work.pass_inputs);
    if (!work.experts || routes <= NB_MAX(matrix.experts / 2, MMA_INPUTS) ||
        matrix.experts > NB_MAX_ROUTED_EXPERTS)
        return;
    work.passes = NB_MIN(routes, matrix.experts + routes / work.pass_inputs);
    route_pass *planned = (route_pass *)memory;
    uint32_t *sorted = (uint32_t *)(planned + routes);
    launch(cuda, sort_routes, 1, NB_MAX_ROUTED_EXPERTS, work.experts, routes, work.pass_inputs, work.passes,
           planned, sorted);
    work.route_passes = planned;
    work.sorted_routes = sorted;
}

static void stage_and_multiply(const nb_cuda_job &job, product_launch work, uint32_t routes,
                               void *route_memory) {
    const nb_product_op op = work.op;
    nb_cuda_stage(job.cuda, op.input, unfinished_glu(job.previous), op.projections[0].matrix.columns,
                  work.inputs);
    for (uint32_t next = 0; next < op.projection_count;) {
        nb_type type = op.projections[next].matrix.type;
        work.op.projection_count = 0;
        while (next < op.projection_count && op.projections[next].matrix.type == type)
            work.op.projections[work.op.projection_count++] = op.projections[next++];
        plan_passes(job.cuda, work, routes, route_memory);
        (nb_is_float(type) ? nb_cuda_multiply_floats : nb_cuda_multiply_tiles)(job.cuda, work);
    }
}

void nb_cuda_product(const nb_cuda_job &job) {
    product_launch work = {job.op->product};
    place_inputs(work.op, job.rows, job.workspace, work.inputs);
    if (job.op->kind == NB_OP_LOGITS && job.step->shape.selected) {
        work.selected = job.step->selected;
        work.units = job.step->shape.selected;
    }
    stage_and_multiply(job, work, 0, nullptr);
}

static __global__ void sum_slots(nb_experts_op op, const float *results) {
    let_next_kernel_start();
    await_inputs();
    uint32_t column = blockIdx.x * SUM_THREADS + threadIdx.x;
    if (column < op.product.projections[0].matrix.rows)
        nb_sum_slots(&op, results, blockIdx.y, column);
}

static uint32_t input_rows(const nb_op *op, uint32_t rows) {
    return op->kind == NB_OP_EXPERTS && op->experts.input_per_slot ? rows * op->experts.slots : rows;
}

void nb_cuda_experts(const nb_cuda_job &job) {
    const nb_experts_op &op = job.op->experts;
    product_launch work = {};
    uint64_t staged_bytes =
        place_inputs(op.product, input_rows(job.op, job.rows), job.workspace, work.inputs);
    uint32_t routes = job.rows * op.slots;
    char *route_memory = (char *)job.workspace + staged_bytes;
    float *results = (float *)(route_memory + routes * ROUTE_BYTES);
    work.op = nb_route_product(&op, results);
    work.experts = op.experts;
    work.routes_per_input = op.input_per_slot ? 1 : op.slots;
    stage_and_multiply(job, work, routes, route_memory);
    if (op.weights)
        launch(job.cuda, sum_slots,
               dim3(nb_ceil_div(op.product.projections[0].matrix.rows, SUM_THREADS), job.rows), SUM_THREADS,
               op, (const float *)results);
}

uint64_t nb_cuda_product_workspace(const nb_op *op, uint32_t rows) {
    staged_inputs staged;
    if (op->kind != NB_OP_EXPERTS)
        return place_inputs(op->product, rows, nullptr, staged);
    const nb_experts_op &experts = op->experts;
    uint64_t results =
        experts.weights ? (uint64_t)rows * experts.slots * experts.product.projections[0].matrix.rows : 0;
    return place_inputs(experts.product, input_rows(op, rows), nullptr, staged) +
           rows * experts.slots * ROUTE_BYTES + results * sizeof(float);
}
