/* Draws a token from each row by the method of backend/draw.c, so that no whole row crosses to the host. A
 * block takes a row, and each of its warps a segment. */
#include "backend/cuda/cuda.cuh"

extern "C" {
#include "backend/draw.h"
}

constexpr uint32_t SEGMENTS = WARP, LOADS_IN_FLIGHT = 16;

struct urn {
    const float *logits;
    nb_draw draw;
    nb_candidate best;
    nb_candidate bar; /* only likelier tokens can be drawn */
};

/* Lane i of every warp gets the sums of `weigh` over segment i. */
template <typename Weigh>
DEVICE_INLINE float2 sum_segments(const float *logits, uint32_t first, uint32_t end, Weigh weigh) {
    __shared__ float2 segment_sums[SEGMENTS];
    uint32_t length = (end - first + SEGMENTS - 1) / SEGMENTS, warp = threadIdx.x / WARP,
             lane = threadIdx.x % WARP;
    first += warp * length;
    end = min(first + length, end);
    float2 sums = {};
    for (uint32_t token = first + lane; token < end; token += LOADS_IN_FLIGHT * WARP) {
        float loaded[LOADS_IN_FLIGHT];
#pragma unroll
        for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++)
            loaded[i] = logits[min(token + i * WARP, end - 1)];
#pragma unroll
        for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++) {
            float2 weights =
                token + i * WARP < end ? weigh({(int32_t)(token + i * WARP), loaded[i]}) : float2{};
            sums = {sums.x + weights.x, sums.y + weights.y};
        }
    }
    sums = {sum_lanes<WARP>(sums.x), sum_lanes<WARP>(sums.y)};
    __syncthreads();
    if (lane == 0)
        segment_sums[warp] = sums;
    __syncthreads();
    return segment_sums[lane];
}

DEVICE_INLINE float sum_up_to_lane(float value) {
    for (uint32_t distance = 1; distance < WARP; distance *= 2) {
        float earlier = __shfl_up_sync(ALL_LANES, value, distance);
        value += threadIdx.x % WARP >= distance ? earlier : 0;
    }
    return value;
}

/* The token at which the running sum of weights passes that fraction of them all. */
DEVICE_INLINE nb_candidate find_token(const urn &from, uint32_t width, float fraction) {
    uint32_t first = 0, end = width;
    float left = 0;
    while (end - first > 1) {
        float weight = sum_segments(from.logits, first, end, [&](nb_candidate own) {
                           float lead = own.logit - from.best.logit;
                           bool counts = lead >= from.draw.log_min_p && nb_is_likelier(own, from.bar);
                           return float2{counts ? __expf(lead * from.draw.inverse_temperature) : 0};
                       }).x;
        float running = sum_up_to_lane(weight);
        if (end - first == width)
            left = __shfl_sync(ALL_LANES, running, WARP - 1) * fraction;
        uint32_t weighty = __ballot_sync(ALL_LANES, weight > 0),
                 past = weighty & __ballot_sync(ALL_LANES, running > left);
        uint32_t chosen =
            past ? __ffs(past) - 1 : WARP - 1 - __clz(weighty | 1); /* none is past only by rounding */
        uint32_t length = (end - first + SEGMENTS - 1) / SEGMENTS;
        left -= __shfl_sync(ALL_LANES, running - weight, chosen);
        first += chosen * length;
        end = min(first + length, end);
    }
    return {(int32_t)first, from.logits[first]};
}

DEVICE_INLINE bool is_within_top_p(const urn &from, uint32_t width, nb_candidate drawn) {
    if (from.draw.top_p >= 1 || drawn.token == from.best.token)
        return true;
    float2 masses = sum_segments(from.logits, 0, width, [&](nb_candidate own) {
        float mass = __expf(own.logit - from.best.logit);
        return float2{nb_is_likelier(own, drawn) ? mass : 0, mass};
    });
    return sum_lanes<WARP>(masses.x) < from.draw.top_p * sum_lanes<WARP>(masses.y);
}

static __global__ void __launch_bounds__(SEGMENTS *WARP) draw_tokens(nb_draw_op op, uint32_t candidates) {
    let_next_kernel_start();
    await_inputs();
    nb_candidate *best = op.candidates + blockIdx.x * candidates;
    urn from = {op.logits + (uint64_t)blockIdx.x * op.width, op.draws[blockIdx.x], *best, {0, -INFINITY}};
    if (from.draw.top_p == 0 || !isfinite(from.best.logit))
        return;
    uint32_t attempt = 0;
    do
        from.bar = find_token(from, op.width, nb_draw_fraction(from.draw.seed, attempt++));
    while (!is_within_top_p(from, op.width, from.bar));
    if (threadIdx.x == 0)
        *best = from.bar;
}

void nb_cuda_draw(const nb_cuda_job &job) {
    if (job.step->shape.draws)
        launch(job.cuda, draw_tokens, job.rows, SEGMENTS * WARP, job.op->draw, job.step->shape.candidates);
}
