/* The light operations, which treat each row by itself. */
#include "backend/cuda/cuda.cuh"

constexpr uint32_t ROW_THREADS = 256;

static __global__ void pick_rows(nb_pick_op op, const uint32_t *rows) {
    let_next_kernel_start();
    await_inputs();
    uint32_t column = blockIdx.y * ROW_THREADS + threadIdx.x;
    uint64_t from = op.picked == NB_ALL_ROWS ? blockIdx.x : rows[blockIdx.x];
    if (column < op.width)
        op.output[(uint64_t)blockIdx.x * op.width + column] =
            op.input[from * op.input_stride + (op.columns ? op.columns[column] : column)];
}

void nb_cuda_pick_rows(const nb_cuda_job &job) {
    dim3 blocks(job.rows, nb_ceil_div(job.op->pick.width, ROW_THREADS));
    launch(job.cuda, pick_rows, blocks, ROW_THREADS, job.op->pick, job.step->output_rows);
}

/* A thread loads its first HELD values together. In the loops for any others, each waits for the last. */
template <uint32_t HELD> static __global__ void __launch_bounds__(ROW_THREADS) normalize(nb_norm_op op) {
    __shared__ float warp_squares[ROW_THREADS / WARP];
    let_next_kernel_start();
    auto load = [&](float(&held)[HELD], const float *row, uint32_t end) {
#pragma unroll
        for (uint32_t i = 0; i < HELD; i++)
            held[i] = i * ROW_THREADS + threadIdx.x < end ? row[i * ROW_THREADS + threadIdx.x] : 0;
    };
    const float *input = op.input + (uint64_t)blockIdx.x * op.width;
    float *output = op.output + (uint64_t)blockIdx.x * op.width;
    float weights[HELD], inputs[HELD], olds[HELD], squares = 0;
    uint32_t first_other = HELD * ROW_THREADS + threadIdx.x;
    load(weights, op.weight, op.width);
    await_inputs();
    load(inputs, input, op.width);
    load(olds, output, op.kept == 0 ? 0 : op.width);
#pragma unroll
    for (float value : inputs)
        squares += value * value;
    for (uint32_t i = first_other; i < op.width; i += ROW_THREADS)
        squares += input[i] * input[i];
    squares = sum_lanes<WARP>(squares);
    if (threadIdx.x % WARP == 0)
        warp_squares[threadIdx.x / WARP] = squares;
    __syncthreads();
    squares = sum_lanes<ROW_THREADS / WARP>(warp_squares[threadIdx.x % (ROW_THREADS / WARP)]);
    float factor = rsqrtf(squares / op.width + op.epsilon);
    auto result = [&](float old, float value, float weight) {
        return fmaf(value * factor, weight, old * op.kept) * op.scale;
    };
#pragma unroll
    for (uint32_t i = 0; i < HELD; i++)
        if (i * ROW_THREADS + threadIdx.x < op.width)
            output[i * ROW_THREADS + threadIdx.x] = result(olds[i], inputs[i], weights[i]);
    for (uint32_t i = first_other; i < op.width; i += ROW_THREADS)
        output[i] = result(op.kept == 0 ? 0 : output[i], input[i], op.weight[i]);
}

void nb_cuda_norm(const nb_cuda_job &job) {
    const nb_norm_op &op = job.op->norm;
    launch(job.cuda, op.width <= ROW_THREADS ? normalize<1> : normalize<16>, job.rows * op.parts, ROW_THREADS,
           op);
}

static __global__ void apply_gates(const float2 *gates, float2 *output, uint64_t pairs) {
    let_next_kernel_start();
    await_inputs();
    uint64_t at = (uint64_t)blockIdx.x * ROW_THREADS + threadIdx.x;
    if (at >= pairs)
        return;
    float2 gate = gates[at], value = output[at];
    output[at] = {value.x * sigmoid(gate.x), value.y * sigmoid(gate.y)};
}

void nb_cuda_gate_attention(const nb_cuda_job &job) {
    const nb_attention_op &op = job.op->attention;
    uint64_t pairs = (uint64_t)job.rows * op.heads * op.head_size / 2;
    launch(job.cuda, apply_gates, nb_ceil_div(pairs, ROW_THREADS), ROW_THREADS, (const float2 *)op.gates,
           (float2 *)op.output, pairs);
}

/* A block for each row and a thread for each expert, which counts those that beat it to find its slot. */
static __global__ void __launch_bounds__(NB_MAX_ROUTED_EXPERTS) route(nb_route_op op) {
    __shared__ float logits[NB_MAX_ROUTED_EXPERTS], ranked[NB_MAX_ROUTED_EXPERTS];
    let_next_kernel_start();
    uint32_t expert = threadIdx.x, rank = 0;
    float scale = op.scales ? op.scales[expert] : 1;
    await_inputs();
    float logit = op.logits[(uint64_t)blockIdx.x * op.count + expert];
    float own = logits[expert] = fmaxf(logit, -INFINITY); /* NaN ranks last, so the ranks stay distinct */
    __syncthreads();
    for (uint32_t other = 0; other < op.count; other++)
        rank += logits[other] > own || (logits[other] == own && other < expert);
    ranked[rank] = logit;
    __syncthreads();
    if (rank >= op.slots)
        return;
    float total = 0;
    for (uint32_t i = 0; i < (op.gating == NB_SOFTMAX_OF_ALL ? op.count : op.slots); i++)
        total += __expf(ranked[i] - ranked[0]);
    op.experts[blockIdx.x * op.slots + rank] = expert;
    float weight = op.gating == NB_SIGMOID ? 1 / (1 + __expf(-logit)) : __expf(logit - ranked[0]) / total;
    op.weights[blockIdx.x * op.slots + rank] = weight * scale;
}

void nb_cuda_route(const nb_cuda_job &job) {
    launch(job.cuda, route, job.rows, job.op->route.count, job.op->route);
}
