/* How heads are normed and rotated, and how they enter a KV page. A head's part of a page is
 *
 *   keys    [32 columns at a time][32 tokens][32 columns]
 *   values  [column][32 tokens], the tokens in the order in which a lane holds their scores
 *
 * so that either way a warp reads 512 bytes in a row, and each lane has a B operand for two mma steps. */
#ifndef NB_BACKEND_CUDA_KV_PAGE_CUH
#define NB_BACKEND_CUDA_KV_PAGE_CUH

#include "backend/cuda/cuda.cuh"

constexpr uint32_t HEAD_LANES = 8;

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

/* Each HEAD_LANES lanes of a warp take a head. Returns whether it holds a NaN. */
template <uint32_t SIZE>
DEVICE_INLINE bool prepare_head(const nb_attention_op &op, uint64_t token, head_source source,
                                half_head<SIZE> &head) {
    constexpr uint32_t OWN_PAIRS = SIZE / 2 / HEAD_LANES;
    uint32_t pairs = op.head_size / 2, step = op.split_halves ? 1 : 2, gap = op.split_halves ? pairs : 1;
    const float2 *angles = (const float2 *)op.angles + token * pairs;
    float2 x[OWN_PAIRS];
    float squares = 0;
#pragma unroll
    for (uint32_t i = 0; i < OWN_PAIRS; i++) {
        uint32_t pair = i * HEAD_LANES + threadIdx.x % HEAD_LANES, first = min(pair, pairs - 1) * step;
        float2 value = {source.values[first], source.values[first + gap]};
        float2 angle = source.rotated ? angles[min(pair, pairs - 1)] : float2{1, 0};
        squares += pair < pairs ? value.x * value.x + value.y * value.y : 0;
        if (source.norm)
            value = {value.x * source.norm[first], value.y * source.norm[first + gap]};
        x[i] = {value.x * angle.x - value.y * angle.y, value.x * angle.y + value.y * angle.x};
    }
    squares = sum_lanes<HEAD_LANES>(squares);
    float factor = source.normed ? rsqrtf(__fdividef(squares, op.head_size) + op.epsilon) : 1;
    bool damaged = false;
#pragma unroll
    for (uint32_t i = 0; i < OWN_PAIRS; i++) {
        uint32_t pair = i * HEAD_LANES + threadIdx.x % HEAD_LANES;
        uint32_t both; /* finite values stay finite, and NaN stays NaN */
        asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(x[i].x * factor), "f"(x[i].y * factor));
        half2 clamped = __hmin2_nan(__hmax2_nan(as_halves(both), __float2half2_rn(-NB_HALF_MAX)),
                                    __float2half2_rn(NB_HALF_MAX));
        damaged |= !__hbeq2(clamped, clamped);
        clamped = pair < pairs ? clamped : half2{0, 0};
        head.values[pair < pairs ? pair * step : 2 * pair] = clamped.x;
        head.values[pair < pairs ? pair * step + gap : 2 * pair + 1] = clamped.y;
    }
    return __ballot_sync(ALL_LANES, damaged) >> (threadIdx.x % WARP & -HEAD_LANES) & ((1 << HEAD_LANES) - 1);
}

/* A masked key is replaced, but its value is only weighted by 0. So a value that holds a NaN is kept as a NaN
 * key: it still spoils its own sequence, and not one that later gets the page. */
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

/* Calls `run` with the padded head size as a constant: its argument's `value`. */
template <uint32_t SIZE> struct head_size { static constexpr uint32_t value = SIZE; };

template <typename Run> static void with_head_size(const nb_attention_op &op, Run run) {
    switch (nb_padded_head_size(op.head_size)) {
    case 32: run(head_size<32>()); break;
    case 64: run(head_size<64>()); break;
    case 128: run(head_size<128>()); break;
    case 256: run(head_size<256>()); break;
    default: run(head_size<NB_MAX_HEAD_SIZE>()); break;
    }
}

#endif
