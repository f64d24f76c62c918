/* Norms and rotation of the heads, and the KV cache's writes. The page layout is drawn in attention.cu. */
#include "backend/cuda/cuda.cuh"

constexpr uint32_t ROPE_WARPS = 4;

static __global__ void compute_angles(nb_angles_op op, const nb_step_token *tokens) {
    let_next_kernel_start();
    float sine, cosine;
    sincosf((float)tokens[blockIdx.x].position * op.frequencies[threadIdx.x], &sine, &cosine);
    await_inputs();
    ((float2 *)op.output)[blockIdx.x * op.pairs + threadIdx.x] =
        make_float2(cosine * op.magnitude, sine * op.magnitude);
}

void nb_cuda_angles(const nb_cuda_job &job) {
    launch(job.cuda, compute_angles, job.rows, job.op->angles.pairs, job.op->angles, job.step->tokens);
}

static __device__ __forceinline__ float inverse_rms(const nb_attention_op &op, const float *head) {
    float squares = 0;
    for (uint32_t i = threadIdx.x % WARP; i < op.head_size; i += WARP)
        squares += head[i] * head[i];
    return rsqrtf(sum_lanes<WARP>(squares) / op.head_size + op.epsilon);
}

template <typename Store>
static __device__ __forceinline__ void rotate(const nb_attention_op &op, const float *head, const float *norm,
                                              Store store) {
    uint32_t pairs = op.head_size / 2, step = op.split_halves ? 1 : 2, gap = op.split_halves ? pairs : 1;
    float factor = norm ? inverse_rms(op, head) : 1;
    for (uint32_t pair = threadIdx.x % WARP; pair < pairs; pair += WARP) {
        uint32_t i = pair * step, j = i + gap;
        float2 angle = ((const float2 *)op.angles)[blockIdx.x * pairs + pair];
        float first = head[i] * (norm ? factor * norm[i] : 1),
              second = head[j] * (norm ? factor * norm[j] : 1);
        store(i, first * angle.x - second * angle.y);
        store(j, first * angle.y + second * angle.x);
    }
}

/* A warp for each query head, then for each head of keys, then of values. */
static __global__ void rotate_and_store(nb_attention_op op, const nb_step_token *tokens) {
    let_next_kernel_start();
    uint64_t row = blockIdx.x;
    uint32_t slot = tokens[row].position % NB_PAGE_TOKENS, page = tokens[row].pages[nb_pool_of(&op)];
    uint32_t head = blockIdx.y * ROPE_WARPS + threadIdx.x / WARP, padded = nb_padded_head_size(op.head_size);
    await_inputs();
    if (head < op.heads) {
        float *query = op.queries + (row * op.heads + head) * op.head_size;
        rotate(op, query, op.query_norm, [&](uint32_t i, float value) { query[i] = value; });
        return;
    }
    head -= op.heads;
    if (!op.keys || head >= 2 * op.kv_heads)
        return;
    half *keys = (half *)nb_page_keys(&op, page, head % op.kv_heads);
    uint64_t at = (row * op.kv_heads + head % op.kv_heads) * op.head_size;
    if (head < op.kv_heads) {
        rotate(op, op.keys + at, op.key_norm, [&](uint32_t i, float value) {
            keys[slot * padded + i] = __float2half_rn(nb_clamp_to_half(value));
        });
        return;
    }
    half *values = keys + NB_PAGE_TOKENS * padded + slot % 8 / 2 * 8 + slot / 8 * 2 + slot % 2;
    float factor = op.normalizes_values ? inverse_rms(op, op.values + at) : 1;
    for (uint32_t i = threadIdx.x % WARP; i < op.head_size; i += WARP)
        values[i * NB_PAGE_TOKENS] = __float2half_rn(nb_clamp_to_half(op.values[at + i] * factor));
}

void nb_cuda_rope_store(const nb_cuda_job &job) {
    const nb_attention_op &op = job.op->attention;
    dim3 blocks(job.rows, nb_ceil_div(op.heads + 2 * op.kv_heads, ROPE_WARPS));
    launch(job.cuda, rotate_and_store, blocks, ROPE_WARPS * WARP, op, job.step->tokens);
}
