/* The log probabilities of each row's selected logits, so that only they cross to the host. */
#include "backend/cuda/cuda.cuh"

#include <float.h>

constexpr uint32_t THREADS = WARP * WARP, LOADS_IN_FLIGHT = 8;

/* A block for each row. Each thread keeps a running softmax, so the row is read once. */
static __global__ void __launch_bounds__(THREADS)
    find_logprobs(nb_logprobs_op op, const uint32_t *selected, uint32_t count) {
    __shared__ float warp_largest[WARP], warp_totals[WARP];
    let_next_kernel_start();
    await_inputs();
    const float *logits = op.logits + (uint64_t)blockIdx.x * op.width;
    float own_largest = -FLT_MAX, total = 0;
    for (uint32_t first = threadIdx.x; first < op.width; first += LOADS_IN_FLIGHT * THREADS) {
        float loaded[LOADS_IN_FLIGHT], before = own_largest;
#pragma unroll
        for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++) {
            loaded[i] = first + i * THREADS < op.width ? logits[first + i * THREADS] : -INFINITY;
            own_largest = fmaxf(own_largest, loaded[i]);
        }
        total *= __expf(before - own_largest);
#pragma unroll
        for (float logit : loaded)
            total += __expf(logit - own_largest);
    }
    uint32_t lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    float largest = max_lanes<WARP>(own_largest);
    total = sum_lanes<WARP>(total * __expf(own_largest - largest));
    if (lane == 0) {
        warp_largest[warp] = largest;
        warp_totals[warp] = total;
    }
    __syncthreads();
    largest = max_lanes<WARP>(warp_largest[lane]);
    float log_total = logf(sum_lanes<WARP>(warp_totals[lane] * __expf(warp_largest[lane] - largest)));
    for (uint32_t i = threadIdx.x; i < count; i += THREADS)
        op.output[(uint64_t)blockIdx.x * count + i] = logits[selected[i]] - largest - log_total;
}

void nb_cuda_logprobs(const nb_cuda_job &job) {
    if (job.step->shape.logprobs)
        launch(job.cuda, find_logprobs, job.rows, THREADS, job.op->logprobs, job.step->selected,
               job.step->shape.selected);
}
