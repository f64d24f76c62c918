/* The largest logits of each row, so that only they cross to the host.
 *
 * One kernel finds the best of each of a row's slices. The k-th best of those is a bar that the k best logits
 * all reach, and that few others do: a second kernel collects them, and ranks them by counting. */
#include "backend/cuda/cuda.cuh"

constexpr uint32_t SLICES = 1024, SLICE_WARPS = 8, LOADS_IN_FLIGHT = 8;

/* Orders logits as top-k does. No two are equal, and none is 0. */
DEVICE_INLINE uint64_t key_of(float logit, uint32_t token) {
    uint32_t bits = __float_as_uint(nb_rank(logit) + 0.0F); /* -0 is 0 */
    return (uint64_t)(bits >> 31 ? ~bits : bits | 1U << 31) << 32 | ~token;
}

/* A whole warp calls this. */
template <typename Visit>
DEVICE_INLINE void for_keys(const nb_top_op &op, uint64_t row, uint32_t slice, Visit visit) {
    uint32_t length = (op.width + SLICES - 1) / SLICES, end = min((slice + 1) * length, op.width);
    for (uint32_t first = slice * length + threadIdx.x % WARP; first < end; first += LOADS_IN_FLIGHT * WARP) {
        float logits[LOADS_IN_FLIGHT];
#pragma unroll
        for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++)
            logits[i] = op.logits[row * op.width + min(first + i * WARP, end - 1)];
#pragma unroll
        for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++)
            if (first + i * WARP < end)
                visit(key_of(logits[i], first + i * WARP));
    }
}

static __global__ void best_of_slices(nb_top_op op, uint64_t *bests) {
    let_next_kernel_start();
    await_inputs();
    uint32_t slice = blockIdx.x * SLICE_WARPS + threadIdx.x / WARP;
    uint64_t best = 0;
    for_keys(op, blockIdx.y, slice, [&](uint64_t key) { best = max(best, key); });
    uint32_t high = __reduce_max_sync(ALL_LANES, (uint32_t)(best >> 32));
    uint32_t low = __reduce_max_sync(ALL_LANES, best >> 32 == high ? (uint32_t)best : 0);
    if (threadIdx.x % WARP == 0)
        bests[blockIdx.y * SLICES + slice] = (uint64_t)high << 32 | low;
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

/* A block for each row, and a thread for each slice. */
static __global__ void __launch_bounds__(SLICES) top_k(nb_top_op op, const uint64_t *bests, uint32_t count) {
    __shared__ uint64_t keys[SLICES];
    __shared__ uint32_t found;
    let_next_kernel_start();
    await_inputs();
    /* Neighbouring slices go to different warps, since likely tokens are often neighbours. */
    uint32_t warp = threadIdx.x / WARP, total;
    uint64_t best = bests[blockIdx.x * SLICES + threadIdx.x % WARP * WARP + warp], key = best;
    do { /* if too many reach the bar, those that were kept give a higher one */
        uint64_t bar = max(find_bar(key, count), (uint64_t)1);
        if (threadIdx.x == 0)
            found = 0;
        __syncthreads();
        for (uint32_t lanes = __ballot_sync(ALL_LANES, best >= bar); lanes; lanes &= lanes - 1)
            for_keys(op, blockIdx.x, (__ffs(lanes) - 1) * WARP + warp, [&](uint64_t own) {
                uint32_t place = own >= bar ? atomicAdd(&found, 1) : SLICES;
                if (place < SLICES)
                    keys[place] = own;
            });
        __syncthreads();
        total = found;
        key = threadIdx.x < total ? keys[threadIdx.x] : 0;
    } while (total > SLICES);

    if (threadIdx.x >= total)
        return;
    uint32_t token = ~(uint32_t)key, place = 0;
    float logit = op.logits[(uint64_t)blockIdx.x * op.width + token];
    for (uint32_t other = 0; other < total; other++)
        place += keys[other] > key;
    if (place < count)
        op.output[blockIdx.x * count + place] = {(int32_t)token, logit};
}

uint64_t nb_cuda_top_k_workspace(uint32_t rows) {
    return (uint64_t)rows * SLICES * sizeof(uint64_t);
}

void nb_cuda_find_top(const nb_cuda_job &job, const nb_top_op &op, uint32_t count) {
    launch(job.cuda, best_of_slices, dim3(SLICES / SLICE_WARPS, job.rows), SLICE_WARPS * WARP, op,
           (uint64_t *)job.workspace);
    launch(job.cuda, top_k, job.rows, SLICES, op, (const uint64_t *)job.workspace, count);
}

void nb_cuda_top_k(const nb_cuda_job &job) {
    if (job.step->shape.candidates)
        nb_cuda_find_top(job, job.op->top, job.step->shape.candidates);
}
