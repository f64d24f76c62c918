/* The log of the sum of a row's exponentials. Each thread keeps a running softmax, so the row is read once.
 */
#ifndef NB_BACKEND_CUDA_LOG_TOTAL_CUH
#define NB_BACKEND_CUDA_LOG_TOTAL_CUH

#include "backend/cuda/cuda.cuh"

constexpr uint32_t ROW_THREADS = WARP * WARP;

/* In two parts, so that a logit near the largest keeps its digits when they are taken from it. */
struct log_total {
    float largest;
    float rest;
};

/* A whole block of ROW_THREADS calls this. */
DEVICE_INLINE log_total find_log_total(const float *logits, uint32_t width) {
    constexpr uint32_t LOADS_IN_FLIGHT = 8;
    __shared__ float warp_largest[WARP], warp_totals[WARP];
    float own_largest = -FLT_MAX, total = 0;
    for (uint32_t first = threadIdx.x; first < width; first += LOADS_IN_FLIGHT * ROW_THREADS) {
        float loaded[LOADS_IN_FLIGHT], before = own_largest;
#pragma unroll
        for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++) {
            loaded[i] = first + i * ROW_THREADS < width ? logits[first + i * ROW_THREADS] : -INFINITY;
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
    return {largest, logf(sum_lanes<WARP>(warp_totals[lane] * __expf(warp_largest[lane] - largest)))};
}

#endif
