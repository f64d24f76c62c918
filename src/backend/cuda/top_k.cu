/* The largest logits of each row, so that only they cross to the host.
 *
 * Each thread finds the best of its share of the row. The k-th best of those is a bar that the k best logits
 * all reach, and that few others do. They are collected, and ranked by counting. */
#include "backend/cuda/input_row.cuh"

constexpr uint32_t THREADS = 1024, RUNS_IN_FLIGHT = 8;

/* Orders as the logits do, with those that are not finite first. */
DEVICE_INLINE uint32_t rank_of(float logit) {
    uint32_t bits = __float_as_uint(logit + 0.0F); /* -0 is 0 */
    return !isfinite(logit) ? UINT32_MAX : bits >> 31 ? ~bits : bits | 1U << 31;
}

/* No two are equal, and none is 0. */
DEVICE_INLINE uint64_t key_of(uint32_t rank, uint32_t token) {
    return (uint64_t)rank << 32 | ~token;
}

template <typename Visit> DEVICE_INLINE void for_own_logits(const value_row &row, Visit visit) {
    constexpr uint32_t STRIDE = THREADS * INPUT_RUN;
    for (uint32_t first = threadIdx.x * INPUT_RUN; first < row.columns; first += RUNS_IN_FLIGHT * STRIDE) {
        uint4 runs[RUNS_IN_FLIGHT];
#pragma unroll
        for (uint32_t i = 0; i < RUNS_IN_FLIGHT; i++)
            runs[i] = row.load(first + i * STRIDE);
#pragma unroll
        for (uint32_t i = 0; i < RUNS_IN_FLIGHT * INPUT_RUN; i++) {
            uint32_t token = first + i / INPUT_RUN * STRIDE + i % INPUT_RUN;
            if (token < row.columns)
                visit(__uint_as_float(word_of(runs[i / INPUT_RUN], i % INPUT_RUN)), token);
        }
    }
}

/* A key that `count` of the threads' keys reach, and no more; 0 if there are not that many. */
DEVICE_INLINE uint64_t find_bar(uint64_t key, uint32_t count) {
    uint64_t bar = 0;
    for (uint64_t bit = 1ULL << 63; bit; bit >>= 1) {
        uint32_t reach = __syncthreads_count(key >= (bar | bit));
        bar |= reach >= count ? bit : 0;
        if (reach == count)
            break;
    }
    return bar;
}

/* A block for each row. */
static __global__ void __launch_bounds__(THREADS) top_k(nb_top_op op, uint32_t count) {
    __shared__ uint64_t keys[THREADS];
    __shared__ uint32_t found;
    let_next_kernel_start();
    await_inputs();
    value_row row(op.logits, NB_F32, blockIdx.x, op.width);
    uint32_t best_rank = 0, best_token = UINT32_MAX;
    for_own_logits(row, [&](float logit, uint32_t token) {
        if (rank_of(logit) > best_rank) {
            best_rank = rank_of(logit);
            best_token = token;
        }
    });
    uint64_t best = key_of(best_rank, best_token), key = best;
    uint32_t total;
    do { /* if too many reach the bar, those that were kept give a higher one */
        uint64_t bar = find_bar(key, count);
        if (threadIdx.x == 0)
            found = 0;
        __syncthreads();
        auto collect = [&](uint64_t own) {
            uint32_t place = own >= bar ? atomicAdd(&found, 1) : THREADS;
            if (place < THREADS)
                keys[place] = own;
        };
        if (count == 1)
            collect(best);
        else if (best >= bar)
            for_own_logits(row, [&](float logit, uint32_t token) { collect(key_of(rank_of(logit), token)); });
        __syncthreads();
        total = found;
        key = threadIdx.x < total ? keys[threadIdx.x] : 0;
    } while (total > THREADS);

    if (threadIdx.x >= total)
        return;
    uint32_t token = ~(uint32_t)key, place = 0;
    float logit = op.logits[(uint64_t)blockIdx.x * op.width + token];
    for (uint32_t other = 0; other < total; other++)
        place += keys[other] > key;
    if (place < count)
        op.output[blockIdx.x * count + place] = {(int32_t)token, logit};
}

void nb_cuda_top_k(const nb_cuda_job &job) {
    if (job.step->shape.candidates)
        launch(job.cuda, top_k, job.rows, THREADS, job.op->top, job.step->shape.candidates);
}
