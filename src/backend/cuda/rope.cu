/* The rotation's angles, and the KV cache's writes for steps with several tokens of a sequence. */
#include "backend/cuda/kv_page.cuh"

constexpr uint32_t HEAD_LANES = 8, STORE_THREADS = 2 * NB_SPAN_TOKENS * HEAD_LANES;

static __global__ void compute_angles(nb_angles_op op, const nb_step_token *tokens) {
    let_next_kernel_start();
    float sine, cosine;
    sincosf((float)tokens[blockIdx.x].position * op.frequencies[threadIdx.x], &sine, &cosine);
    float magnitude = nb_pair_magnitude(&op, threadIdx.x);
    await_inputs();
    ((float2 *)op.output)[blockIdx.x * op.pairs + threadIdx.x] =
        make_float2(cosine * magnitude, sine * magnitude);
}

void nb_cuda_angles(const nb_cuda_job &job) {
    launch(job.cuda, compute_angles, job.rows, job.op->angles.pairs, job.op->angles, job.step->tokens);
}

/* The grid is (KV heads, spans). */
template <uint32_t SIZE>
static __global__ void __launch_bounds__(STORE_THREADS)
    store_span(const __grid_constant__ nb_attention_op op, nb_step step) {
    __shared__ half_head<SIZE> heads[2][NB_SPAN_TOKENS]; /* keys, then values */
    __shared__ bool damaged[2][NB_SPAN_TOKENS];
    let_next_kernel_start();
    nb_span span = step.spans[blockIdx.y];
    const uint32_t *pages = page_table(op, step, span) + span.first_position / NB_PAGE_TOKENS;
    uint32_t first_slot = span.first_position % NB_PAGE_TOKENS;
    uint16_t *first_page = nb_page_keys(&op, pages[0], blockIdx.x);
    uint16_t *last_page =
        nb_page_keys(&op, pages[(first_slot + span.tokens - 1) / NB_PAGE_TOKENS], blockIdx.x);
    uint32_t of_values = threadIdx.x / HEAD_LANES / NB_SPAN_TOKENS,
             own = threadIdx.x / HEAD_LANES % NB_SPAN_TOKENS;
    uint32_t token = span.first_token + min(own, span.tokens - 1);
    await_inputs();
    bool not_finite = prepare_head<HEAD_LANES>(op, token, cached_head(op, token, blockIdx.x, of_values),
                                               heads[of_values][own]);
    if (threadIdx.x % HEAD_LANES == 0)
        damaged[of_values][own] = not_finite;
    __syncthreads();

    auto page_of = [&](uint32_t i) { return first_slot + i < NB_PAGE_TOKENS ? first_page : last_page; };
#pragma unroll 4
    for (uint32_t at = threadIdx.x; at < NB_SPAN_TOKENS * SIZE; at += STORE_THREADS) {
        uint32_t i = at / SIZE, column = at % SIZE; /* neighbouring threads write neighbouring places */
        if (i < span.tokens)
            store_key(page_of(i), (first_slot + i) % NB_PAGE_TOKENS, column, heads[0][i].values[column],
                      damaged[1][i]);
        i = at % NB_SPAN_TOKENS, column = at / NB_SPAN_TOKENS;
        if (i < span.tokens)
            store_value<SIZE>(page_of(i), (first_slot + i) % NB_PAGE_TOKENS, column,
                              heads[1][i].values[column], damaged[1][i]);
    }
}

void nb_cuda_rope_store(const nb_cuda_job &job) {
    const nb_attention_op &op = job.op->attention;
    if (op.keys)
        with_head_size(op, [&](auto size) {
            launch(job.cuda, store_span<size.value>, dim3(op.kv_heads, job.step->shape.spans), STORE_THREADS,
                   op, *job.step);
        });
}
