/* The SAMPLE operation, by the method of backend/sample.h. It is up to three parts, of which a step of greedy
 * rows needs only the second:
 *
 *     prepare_rows    log totals, edits and masks
 *     top_k.cu        each row's likeliest tokens, in order
 *     pick_tokens     a draw from that list or, a warp to a segment, from the whole row
 *
 * The first and the last have a block for each row. */
#include "backend/cuda/log_total.cuh"

extern "C" {
#include "backend/sample.h"
}

constexpr uint32_t SEGMENTS = WARP, LOADS_IN_FLIGHT = 16;

/* A row that is drawn from without a sort. */
struct urn {
    const float *logits;
    uint32_t width;
    nb_sampling sampling;
    nb_candidate best;
    nb_candidate bar; /* only likelier tokens can be drawn */
};

static __global__ void __launch_bounds__(ROW_THREADS) prepare_rows(nb_sample_op op) {
    let_next_kernel_start();
    await_inputs();
    nb_sampling sampling = op.samplings[blockIdx.x];
    float *logits = op.logits + (uint64_t)blockIdx.x * op.width;
    if (sampling.wants_log_total) {
        log_total total = find_log_total(logits, op.width); /* its barrier follows all reads of the row */
        if (threadIdx.x == 0)
            op.log_totals[blockIdx.x] = total.largest + total.rest;
    }
    for (uint32_t i = threadIdx.x; i < sampling.edit_count; i += ROW_THREADS) {
        nb_logit_edit *edit = op.edits + sampling.first_edit + i;
        edit->original = logits[edit->token];
        logits[edit->token] = nb_edited_logit(edit->original, edit);
    }
    if (!sampling.mask)
        return;
    __syncthreads(); /* another thread may have edited the logit that this one masks */
    const uint32_t *mask = nb_mask_of(&op, &sampling);
#pragma unroll 8
    for (uint32_t token = threadIdx.x; token < op.width; token += ROW_THREADS)
        if (!nb_mask_allows(mask, token))
            logits[token] = nb_masked_logit(logits[token], false);
}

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

DEVICE_INLINE float sum_before_lane(float value) {
    float earlier = __shfl_up_sync(ALL_LANES, sum_up_to_lane(value), 1);
    return threadIdx.x % WARP ? earlier : 0;
}

/* Lane i of every warp takes candidates PER_LANE * i and on, so the warps agree without a barrier. */
DEVICE_INLINE int32_t draw_from_list(const nb_candidate *list, const nb_sampling &sampling) {
    constexpr uint32_t PER_LANE = NB_MAX_CANDIDATES / WARP;
    uint32_t first = threadIdx.x % WARP * PER_LANE;
    float leads[PER_LANE], own_mass = 0;
#pragma unroll
    for (uint32_t i = 0; i < PER_LANE; i++) {
        leads[i] = first + i < sampling.top_k ? list[first + i].logit - list[0].logit : -INFINITY;
        own_mass += __expf(leads[i]);
    }
    float mass = sum_before_lane(own_mass);
    float allowed = sampling.top_p < 1 ? sampling.top_p * sum_lanes<WARP>(own_mass) : INFINITY;
    float weights[PER_LANE], own_weight = 0;
#pragma unroll
    for (uint32_t i = 0; i < PER_LANE; i++) {
        bool kept = first + i == 0 || (leads[i] >= sampling.log_min_p && mass < allowed);
        weights[i] = kept ? __expf(leads[i] * sampling.inverse_temperature) : 0;
        own_weight += weights[i];
        mass += __expf(leads[i]);
    }
    float running = sum_before_lane(own_weight);
    float wanted = sum_lanes<WARP>(own_weight) * nb_list_fraction(sampling.seed);
    uint32_t chosen = 0; /* the last with a weight that starts at or before the wanted sum */
#pragma unroll
    for (uint32_t i = 0; i < PER_LANE; i++) {
        chosen = weights[i] > 0 && running <= wanted ? first + i : chosen;
        running += weights[i];
    }
    return list[__reduce_max_sync(ALL_LANES, chosen)].token;
}

/* Floats count exactly as far as any vocabulary goes. */
DEVICE_INLINE float count_likelier(const urn &from, nb_candidate bar) {
    auto count = [&](nb_candidate own) { return float2{nb_is_likelier(own, bar) ? 1.0F : 0.0F}; };
    return sum_lanes<WARP>(sum_segments(from.logits, 0, from.width, count).x);
}

/* A bar that exactly `top_k` tokens pass. Its logit is found first, and then among equals its token. */
DEVICE_INLINE nb_candidate find_bar(const urn &from, float top_k) {
    uint32_t place = 0;
#pragma unroll 1
    for (uint32_t bit = 1U << 31; bit; bit >>= 1)
        if (count_likelier(from, {INT32_MAX, nb_float_in_order(place | bit)}) > top_k)
            place |= bit;
    nb_candidate bar = {0, nb_float_in_order(place)};
#pragma unroll 1
    for (int32_t bit = 1 << 30; bit && count_likelier(from, bar) < top_k; bit >>= 1)
        if (count_likelier(from, {bar.token | bit, bar.logit}) <= top_k)
            bar.token |= bit;
    return bar;
}

/* The token at which the running sum of weights passes that fraction of them all. */
DEVICE_INLINE nb_candidate find_token(const urn &from, float fraction) {
    auto weigh = [&](nb_candidate own) {
        float lead = own.logit - from.best.logit;
        bool counts = lead >= from.sampling.log_min_p && nb_is_likelier(own, from.bar);
        return float2{counts ? __expf(lead * from.sampling.inverse_temperature) : 0};
    };
    uint32_t first = 0, end = from.width;
    float left = 0;
    while (end - first > 1) {
        float weight = sum_segments(from.logits, first, end, weigh).x;
        float running = sum_up_to_lane(weight);
        if (end - first == from.width)
            left = __shfl_sync(ALL_LANES, running, WARP - 1) * fraction;
        uint32_t weighty = __ballot_sync(ALL_LANES, weight > 0);
        uint32_t past = weighty & __ballot_sync(ALL_LANES, running > left);
        /* If rounding leaves none past it, the last segment with a weight is taken. */
        uint32_t chosen = past ? __ffs(past) - 1 : WARP - 1 - __clz(weighty | 1);
        uint32_t length = (end - first + SEGMENTS - 1) / SEGMENTS;
        left -= __shfl_sync(ALL_LANES, running - weight, chosen);
        first += chosen * length;
        end = min(first + length, end);
    }
    return {(int32_t)first, from.logits[first]};
}

/* top_p is a share of the mass of the tokens that pass `top_k_bar`. */
DEVICE_INLINE bool is_within_top_p(const urn &from, nb_candidate drawn, nb_candidate top_k_bar) {
    if (from.sampling.top_p >= 1 || drawn.token == from.best.token)
        return true;
    float2 masses = sum_segments(from.logits, 0, from.width, [&](nb_candidate own) {
        float mass = __expf(own.logit - from.best.logit);
        return float2{nb_is_likelier(own, drawn) ? mass : 0, nb_is_likelier(own, top_k_bar) ? mass : 0};
    });
    return sum_lanes<WARP>(masses.x) < from.sampling.top_p * sum_lanes<WARP>(masses.y);
}

DEVICE_INLINE int32_t draw_from_row(urn from) {
    if (from.sampling.top_k)
        from.bar = find_bar(from, (float)from.sampling.top_k);
    nb_candidate top_k_bar = from.bar;
    uint32_t attempt = 0;
    do
        from.bar = find_token(from, nb_attempt_fraction(from.sampling.seed, attempt++));
    while (!is_within_top_p(from, from.bar, top_k_bar));
    return from.bar.token;
}

static __global__ void __launch_bounds__(ROW_THREADS)
    pick_tokens(nb_sample_op op, const nb_candidate *lists, uint32_t list_length) {
    let_next_kernel_start();
    await_inputs();
    nb_sampling sampling = op.samplings[blockIdx.x];
    const float *logits = op.logits + (uint64_t)blockIdx.x * op.width;
    const nb_candidate *list = lists + blockIdx.x * list_length;
    int32_t token;
    if (!isfinite(list[0].logit))
        token = list[0].token;
    else if (sampling.given_token >= 0)
        token = sampling.given_token;
    else if (nb_draws_from_list(&sampling))
        token = draw_from_list(list, sampling);
    else
        token = draw_from_row({logits, op.width, sampling, list[0], {0, -INFINITY}});

    if (threadIdx.x == 0)
        op.picks[blockIdx.x] = {token, logits[token]};
    __syncthreads();
    const nb_logit_edit *edits = op.edits + sampling.first_edit;
    for (uint32_t i = threadIdx.x; i < sampling.edit_count; i += ROW_THREADS)
        if (edits[i].token == token)
            op.picks[blockIdx.x].logit = edits[i].original;
}

uint64_t nb_cuda_sample_workspace(uint32_t rows) {
    return nb_cuda_top_k_workspace(rows) + (uint64_t)rows * NB_MAX_CANDIDATES * sizeof(nb_candidate);
}

void nb_cuda_sample(const nb_cuda_job &job) {
    const nb_step_shape &shape = job.step->shape;
    const nb_sample_op &op = job.op->sample;
    if (!shape.sample_candidates)
        return;
    nb_candidate *lists = (nb_candidate *)((char *)job.workspace + nb_cuda_top_k_workspace(job.rows));
    if (shape.prepares_rows)
        launch(job.cuda, prepare_rows, job.rows, ROW_THREADS, op);
    nb_cuda_find_top(job, {op.logits, op.width, shape.draws ? lists : op.picks}, shape.sample_candidates);
    if (shape.draws)
        launch(job.cuda, pick_tokens, job.rows, ROW_THREADS, op, (const nb_candidate *)lists,
               shape.sample_candidates);
}
