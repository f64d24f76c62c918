/* A warp's running softmax over KV pages, on tensor cores, for 8 or 16 queries that share a KV head. Scores
 * are in powers of two. */
#ifndef NB_BACKEND_CUDA_SOFTMAX_CUH
#define NB_BACKEND_CUDA_SOFTMAX_CUH

#include "backend/cuda/kv_page.cuh"

#include <float.h>

constexpr float NO_SCORE = -FLT_MAX / 2, LOG2_E = 1.44269504F;

/* Larger heads are shared between blocks, each of which sums this many columns of the values. */
template <uint32_t SIZE> constexpr uint32_t COLUMNS = SIZE < 128 ? SIZE : 128;

/* Over all KV heads. */
static inline uint32_t column_ranges(const nb_attention_op &op) {
    return op.kv_heads * nb_ceil_div(nb_padded_head_size(op.head_size), COLUMNS<NB_MAX_HEAD_SIZE>);
}

DEVICE_INLINE float two_to(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

/* A soft cap. The hardware's tanh is too coarse for scores that are then raised to a power. */
DEVICE_INLINE float capped(float score, float cap) {
    return cap - __fdividef(2 * cap, two_to(score * __fdividef(2 * LOG2_E, cap)) + 1);
}

DEVICE_INLINE float sink_score(const nb_attention_op &op, uint32_t head) {
    return op.sinks ? op.sinks[head] * LOG2_E : -INFINITY;
}

/* A lane has row lane / 4 of each half. */
template <uint32_t SIZE, uint32_t HALVES> struct warp_softmax {
    static constexpr uint32_t KEY_LOADS = SIZE / 8, VALUE_LOADS = COLUMNS<SIZE> / 8;
    uint32_t queries[SIZE / 16][4] = {};
    uint32_t first_key[HALVES], end_key[HALVES];
    float largest[2] = {NO_SCORE, NO_SCORE};
    float total[2] = {}; /* of this lane's keys */
    float output[VALUE_LOADS][2 * HALVES] = {};

    __device__ __forceinline__ void load_query(uint32_t half, const half_head<SIZE> &query) {
#pragma unroll
        for (uint32_t chunk = 0; chunk < SIZE / 32; chunk++) {
            uint4 words = ((const uint4 *)query.values)[chunk * 4 + threadIdx.x % 4];
#pragma unroll
            for (uint32_t i = 0; i < 4; i++)
                queries[chunk * 2 + i / 2][half + i % 2 * 2] = word_of(words, i);
        }
    }

    /* `keys(i)` and `values(i)` give the units that key_unit(i) and value_unit(i) name. */
    template <typename Keys, typename Values>
    __device__ __forceinline__ void add_page(const nb_attention_op &op, uint32_t page_start, bool masks,
                                             Keys keys, Values values) {
        float scores[4][4] = {};
#pragma unroll
        for (uint32_t i = 0; i < KEY_LOADS; i++) {
            uint4 b = keys(i);
            mma(scores[i % 4], queries[i / 4 * 2], b.x, b.y);
            mma(scores[i % 4], queries[i / 4 * 2 + 1], b.z, b.w);
        }
        if (op.softcap > 0) {
            float cap = __fdividef(op.softcap, op.scale); /* as the scores have yet to be scaled */
#pragma unroll
            for (uint32_t i = 0; i < 8 * HALVES; i++)
                scores[i % 4][i / 4] = capped(scores[i % 4][i / 4], cap);
        }
        uint32_t weights[2][4] = {};
        float keep[HALVES];
#pragma unroll
        for (uint32_t half = 0; half < HALVES; half++) {
            float new_largest = largest[half], row[8];
#pragma unroll
            for (uint32_t i = 0; i < 8; i++)
                row[i] = scores[i / 2][half * 2 + i % 2] * (op.scale * LOG2_E);
            if (masks) {
#pragma unroll
                for (uint32_t i = 0; i < 8; i++) {
                    uint32_t key = page_start + threadIdx.x % 4 * 8 + i;
                    row[i] = key < first_key[half] || key >= end_key[half] ? -INFINITY : row[i];
                }
            }
#pragma unroll
            for (uint32_t i = 0; i < 8; i++)
                new_largest = fmaxf(new_largest, row[i]);
            new_largest = max_lanes<4>(new_largest);
            keep[half] = two_to(largest[half] - new_largest);
            largest[half] = new_largest;
            total[half] *= keep[half];
#pragma unroll
            for (uint32_t j = 0; j < 4; j++) {
                float low = two_to(row[2 * j] - new_largest), high = two_to(row[2 * j + 1] - new_largest);
                weights[j / 2][half + j % 2 * 2] = pack_halves(low, high);
                total[half] += low + high;
            }
        }
#pragma unroll
        for (uint32_t i = 0; i < VALUE_LOADS; i++) {
            uint4 b = values(i);
            float sums[4] = {};
#pragma unroll
            for (uint32_t c = 0; c < 2 * HALVES; c++)
                sums[c] = output[i][c] * keep[c / 2];
            mma(sums, weights[0], b.x, b.y);
            mma(sums, weights[1], b.z, b.w);
#pragma unroll
            for (uint32_t c = 0; c < 2 * HALVES; c++)
                output[i][c] = sums[c];
        }
    }
};

#endif
