/* How heads are normed and rotated, and how they enter a KV page. A head's part of a page is
 *
 *   keys    [32 columns at a time][32 tokens][32 columns]
 *   values  [column][32 tokens]
 *
 * Either way a row is four units of 16 bytes, and unit u of row r lies at u ^ r / 2 % 4. That is a form that
 * wgmma reads. For mma, a lane loads one unit, which is its B operand for two steps. */
#ifndef NB_BACKEND_CUDA_KV_PAGE_CUH
#define NB_BACKEND_CUDA_KV_PAGE_CUH

#include "backend/cuda/cuda.cuh"

constexpr uint32_t PAGE_ROW = 32, ROW_UNITS = 4;

DEVICE_INLINE uint32_t unit_place(uint32_t row, uint32_t unit) {
    return row * ROW_UNITS + (unit ^ row / 2 % ROW_UNITS);
}

/* Of one value, from the start of the keys or the values. */
DEVICE_INLINE uint32_t half_place(uint32_t row, uint32_t index) {
    return unit_place(row, index / 8) * 8 + index % 8;
}

/* The unit that a lane loads for the i-th B operand of keys. Tokens are dealt so that lane t of each four
 * gets the scores of tokens 8t to 8t + 7, whose values lie in one unit. */
DEVICE_INLINE uint32_t key_unit(uint32_t i) {
    uint32_t column = threadIdx.x % WARP / 4;
    return i / 4 * NB_PAGE_TOKENS * ROW_UNITS +
           unit_place(column / 2 * 8 + i % 4 * 2 + column % 2, threadIdx.x % 4);
}

DEVICE_INLINE uint32_t value_unit(uint32_t i) {
    return i * WARP + unit_place(threadIdx.x % WARP / 4, threadIdx.x % 4);
}

/* Padded against bank conflicts. */
template <uint32_t SIZE> struct alignas(16) half_head { half values[SIZE + 8]; };

struct head_source {
    const float *values;
    const float *norm; /* may be NULL, even if the head is normed */
    bool normed, rotated;
    float gain = 1;
};

DEVICE_INLINE head_source query_head(const nb_attention_op &op, uint64_t token, uint32_t position,
                                     uint32_t head) {
    return {op.queries + (token * op.heads + head) * op.head_size, op.query_norm, op.query_norm != nullptr,
            true, nb_query_gain(&op, position)};
}

DEVICE_INLINE head_source cached_head(const nb_attention_op &op, uint64_t token, uint32_t head,
                                      bool of_values) {
    uint64_t at = (token * op.kv_heads + head) * op.head_size;
    return of_values ? head_source{op.values + at, nullptr, op.normalizes_values, false}
                     : head_source{op.keys + at, op.key_norm, op.key_norm != nullptr, true};
}

/* Each LANES lanes of a warp take a head. Returns whether any of its values is not finite. */
template <uint32_t LANES, uint32_t SIZE>
DEVICE_INLINE bool prepare_head(const nb_attention_op &op, uint64_t token, head_source source,
                                half_head<SIZE> &head) {
    constexpr uint32_t OWN_PAIRS = SIZE / 2 / LANES;
    uint32_t pairs = op.head_size / 2, own = threadIdx.x % LANES;
    uint32_t step = op.split_halves ? 1 : 2, gap = op.split_halves ? pairs : 1;
    float2 x[OWN_PAIRS], angles[OWN_PAIRS], weights[OWN_PAIRS];
#pragma unroll
    for (uint32_t i = 0; i < OWN_PAIRS; i++) { /* all loads come before any use */
        uint32_t pair = i * LANES + own, first = pair * step;
        x[i] = pair < pairs ? float2{source.values[first], source.values[first + gap]} : float2{};
        angles[i] =
            pair < pairs && source.rotated ? ((const float2 *)op.angles + token * pairs)[pair] : float2{1, 0};
        weights[i] =
            pair < pairs && source.norm ? float2{source.norm[first], source.norm[first + gap]} : float2{1, 1};
    }
    float squares = 0;
#pragma unroll
    for (float2 value : x) /* times 0, an infinity is NaN too */
        squares += value.x * value.x + value.y * value.y + (value.x + value.y) * 0;
    squares = sum_lanes<LANES>(squares);
    float factor = source.gain * (source.normed ? rsqrtf(__fdividef(squares, op.head_size) + op.epsilon) : 1);
    half2 largest = {};
#pragma unroll
    for (uint32_t i = 0; i < OWN_PAIRS; i++) {
        uint32_t pair = i * LANES + own;
        float a = x[i].x * weights[i].x * factor, b = x[i].y * weights[i].y * factor;
        half2 both = __floats2half2_rn(a * angles[i].x - b * angles[i].y, a * angles[i].y + b * angles[i].x);
        largest = __hmax2(largest, __habs2(both));
        /* What does not fit stays finite for the page's next owner, and NaN stays NaN. */
        both = __hmin2_nan(__hmax2_nan(both, __float2half2_rn(-NB_HALF_MAX)), __float2half2_rn(NB_HALF_MAX));
        head.values[pair < pairs ? pair * step : 2 * pair] = both.x;
        head.values[pair < pairs ? pair * step + gap : 2 * pair + 1] = both.y;
    }
    if (__hisinf(__hmax(largest.x, largest.y)))
        *op.overflow = 1;
    return isnan(squares);
}

/* A masked key is replaced, but its value is only weighted by 0. So a value that is not finite is kept as a
 * NaN key: it still spoils its own sequence, and not one that later gets the page. */
DEVICE_INLINE void store_key(uint16_t *page, uint32_t slot, uint32_t column, half key, bool damaged) {
    page[half_place(column / PAGE_ROW * NB_PAGE_TOKENS + slot, column % PAGE_ROW)] =
        damaged ? 0x7fff : __half_as_ushort(key);
}

template <uint32_t SIZE>
DEVICE_INLINE void store_value(uint16_t *page, uint32_t slot, uint32_t column, half value, bool damaged) {
    page[half_place(SIZE + column, slot)] = damaged ? 0 : __half_as_ushort(value);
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
