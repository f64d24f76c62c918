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

static __global__ void normalize(nb_norm_op op) {
    __shared__ float warp_squares[ROW_THREADS / WARP];
    let_next_kernel_start();
    await_inputs();
    const float *input = op.input + (uint64_t)blockIdx.x * op.width;
    float *output = op.output + (uint64_t)blockIdx.x * op.width, squares = 0;
    for (uint32_t i = threadIdx.x; i < op.width; i += ROW_THREADS)
        squares += input[i] * input[i];
    squares = sum_lanes<WARP>(squares);
    if (threadIdx.x % WARP == 0)
        warp_squares[threadIdx.x / WARP] = squares;
    __syncthreads();
    squares = sum_lanes<ROW_THREADS / WARP>(warp_squares[threadIdx.x % (ROW_THREADS / WARP)]);
    float factor = rsqrtf(squares / op.width + op.epsilon);
    for (uint32_t i = threadIdx.x; i < op.width; i += ROW_THREADS)
        output[i] = ((op.kept == 0 ? 0 : output[i] * op.kept) + input[i] * factor * op.weight[i]) * op.scale;
}

void nb_cuda_norm(const nb_cuda_job &job) {
    launch(job.cuda, normalize, job.rows * job.op->norm.parts, ROW_THREADS, job.op->norm);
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
