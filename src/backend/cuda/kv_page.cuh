/* How heads are normed and rotated, and how they enter a KV page. A head's part of a page is
 *
 *   keys    [32 columns at a time][32 tokens][32 columns]
 *   values  [column][32 tokens], the tokens in the order in which a lane holds their scores
 *
 * so that either way a warp reads 512 bytes in a row, and each lane has a B operand for two mma steps. */
#ifndef NB_BACKEND_CUDA_KV_PAGE_CUH
#define NB_BACKEND_CUDA_KV_PAGE_CUH

#include "backend/cuda/input_row.cuh"

/* Padded against bank conflicts. */
template <uint32_t SIZE> struct alignas(16) half_head { half values[SIZE + 8]; };

struct head_source {
    const float *values;
    const float *norm; /* may be NULL, even if the head is normed */
    bool normed, rotated;
};

DEVICE_INLINE head_source query_head(const nb_attention_op &op, uint64_t token, uint32_t head) {
    return {op.queries + (token * op.heads + head) * op.head_size, op.query_norm, op.query_norm != nullptr,
            true};
}

DEVICE_INLINE head_source cached_head(const nb_attention_op &op, uint64_t token, uint32_t head,
                                      bool of_values) {
    uint64_t at = (token * op.kv_heads + head) * op.head_size;
    return of_values ? head_source{op.values + at, nullptr, op.normalizes_values, false}
                     : head_source{op.keys + at, op.key_norm, op.key_norm != nullptr, true};
}

/* Every LANES-th run of four pairs of a head, with zeros past its end. */
template <uint32_t LANES, uint32_t RUNS> struct pair_runs {
    float4 low[RUNS], high[RUNS];

    __device__ __forceinline__ void load(const float *head, uint32_t size, bool split_halves) {
        uint32_t stride = split_halves ? INPUT_RUN : 2 * INPUT_RUN,
                 gap = split_halves ? size / 2 : min(size, INPUT_RUN);
        auto offset = [&](uint32_t i) { return i * LANES * stride; };
        uint32_t first = threadIdx.x % LANES * stride;
        value_row(head, NB_F32, 0, split_halves ? gap : size).load(low, first, offset);
        value_row(head + gap, NB_F32, 0, size - gap).load(high, first, offset);
    }

    __device__ __forceinline__ float2 pair(uint32_t run, uint32_t i, bool split_halves) const {
        const float *both = i < 2 ? &low[run].x : &high[run].x;
        return split_halves ? float2{(&low[run].x)[i], (&high[run].x)[i]}
                            : float2{both[i % 2 * 2], both[i % 2 * 2 + 1]};
    }
};

/* Each LANES lanes of a warp take a head. The two values of a rotated pair end up side by side, in queries
 * and keys alike. Returns whether any of the head's values is not finite. */
template <uint32_t LANES, uint32_t SIZE>
DEVICE_INLINE bool prepare_head(const nb_attention_op &op, uint64_t token, head_source source,
                                half_head<SIZE> &head) {
    constexpr uint32_t RUNS = (SIZE / 8 + LANES - 1) / LANES;
    bool split = source.rotated && op.split_halves;
    pair_runs<LANES, RUNS> values, weights, angles; /* all are asked for before any is used */
    values.load(source.values, op.head_size, split);
    weights.load(source.norm, source.norm ? op.head_size : 0, split);
    angles.load(op.angles + token * op.head_size, source.rotated ? op.head_size : 0, false);
    float squares = 0;
#pragma unroll
    for (uint32_t run = 0; run < RUNS; run++) /* times 0, an infinity is NaN too */
        squares += dot(values.low[run], values.low[run]) + dot(values.high[run], values.high[run]) +
                   dot(values.low[run], {}) + dot(values.high[run], {});
    squares = sum_lanes<LANES>(squares);
    float factor = source.normed ? rsqrtf(__fdividef(squares, op.head_size) + op.epsilon) : 1;
#pragma unroll
    for (uint32_t run = 0; run < RUNS; run++) {
        if (source.norm) {
            values.low[run] = times(values.low[run], weights.low[run]);
            values.high[run] = times(values.high[run], weights.high[run]);
        }
        half2 halves[4];
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) {
            float2 x = values.pair(run, i, split),
                   angle = source.rotated ? angles.pair(run, i, false) : float2{1, 0};
            half2 both = __floats2half2_rn((x.x * angle.x - x.y * angle.y) * factor,
                                           (x.x * angle.y + x.y * angle.x) * factor);
            /* Finite values stay finite, and NaN stays NaN. */
            halves[i] =
                __hmin2_nan(__hmax2_nan(both, __float2half2_rn(-NB_HALF_MAX)), __float2half2_rn(NB_HALF_MAX));
        }
        uint32_t place = run * LANES + threadIdx.x % LANES;
        if (place < SIZE / 8)
            ((uint4 *)head.values)[place] = {as_word(halves[0]), as_word(halves[1]), as_word(halves[2]),
                                             as_word(halves[3])};
    }
    return isnan(squares);
}

/* A masked key is replaced, but its value is only weighted by 0. So a value that is not finite is kept as a
 * NaN key: it still spoils its own sequence, and not one that later gets the page. */
DEVICE_INLINE void store_key(uint16_t *page, uint32_t slot, uint32_t column, half key, bool damaged) {
    page[(column / 32 * NB_PAGE_TOKENS + slot) * 32 + column % 32] = damaged ? 0x7fff : __half_as_ushort(key);
}

template <uint32_t SIZE>
DEVICE_INLINE void store_value(uint16_t *page, uint32_t slot, uint32_t column, half value, bool damaged) {
    page[(SIZE + column) * NB_PAGE_TOKENS + slot % 8 / 2 * 8 + slot / 8 * 2 + slot % 2] =
        damaged ? 0 : __half_as_ushort(value);
}

DEVICE_INLINE const uint32_t *page_table(const nb_attention_op &op, const nb_step &step,
                                         const nb_span &span) {
    return step.pages + (op.window ? span.page_tables[NB_POOL_WINDOW] : span.page_tables[NB_POOL_FULL]);
}

/* Calls `run` with the padded head size as a constant. */
template <typename Run> static void with_head_size(const nb_attention_op &op, Run run) {
    switch (nb_padded_head_size(op.head_size)) {
    case 32: run(constant<32U>()); break;
    case 64: run(constant<64U>()); break;
    case 128: run(constant<128U>()); break;
    case 256: run(constant<256U>()); break;
    default: run(constant<(uint32_t)NB_MAX_HEAD_SIZE>()); break;
    }
}

#endif
