/* What the gated delta net's kernels share: how a state lies in memory, and the arithmetic of one value.
 *
 * A head's matrix is cut into strips of 16 value columns. Columns never mix, so a warp takes a strip alone.
 * It holds it transposed, as tiles of 16 columns by 16 keys, and memory has the order of its registers:
 *
 *   [strip][tile][half of the tile][lane][4 values]
 *
 * The inputs of position p are row p % NB_DELTA_TAPS of the past inputs. A token reads the three rows before
 * its own, so it can write that one while other blocks still read. */
#ifndef NB_BACKEND_CUDA_DELTA_CUH
#define NB_BACKEND_CUDA_DELTA_CUH

#include "backend/cuda/split_tile.cuh"

constexpr uint32_t PAST_TAPS = NB_DELTA_TAPS - 1;

/* These are also the order of a token's channels. */
enum head_part { QUERY, KEY, VALUE };

/* The operation, with what the host has worked out for it: padding a size takes a loop. */
struct delta_layer : nb_delta_op {
    uint32_t channels;
    uint32_t strips;        /* of a head's matrix */
    uint32_t matrix_values; /* likewise */

    explicit delta_layer(const nb_delta_op &op)
        : nb_delta_op(op), channels(nb_delta_channels(&op)),
          strips(nb_padded_head_size(op.value_size) / TILE_SIDE), matrix_values(nb_delta_matrix_values(&op)) {
    }
};

/* Calls `run` with the padded size as a constant. Kernels call that of the keys SIZE. */
template <typename Run> static void with_padded_size(uint32_t size, Run run) {
    switch (nb_padded_head_size(size)) {
    case 32: run(constant<32U>()); break;
    case 64: run(constant<64U>()); break;
    case 128: run(constant<128U>()); break;
    default: run(constant<(uint32_t)NB_MAX_DELTA_HEAD_SIZE>()); break;
    }
}

/* As nb_delta_matrix. */
DEVICE_INLINE float *matrix_of(const delta_layer &op, uint32_t state, uint32_t head) {
    return op.state + state * op.state_stride + (uint64_t)head * op.matrix_values;
}

template <uint32_t SIZE> struct state_strip {
    static constexpr uint32_t TILES = SIZE / TILE_SIDE, VALUES = SIZE * TILE_SIDE;
    float_tile tiles[TILES];

    /* As it is before the token at `position`. */
    __device__ __forceinline__ void load(const float *matrix, uint32_t strip, uint32_t position) {
        const float4 *from = (const float4 *)(matrix + strip * VALUES) + threadIdx.x % WARP;
#pragma unroll
        for (uint32_t i = 0; i < 2 * TILES; i++) {
            float4 run = position ? from[i * WARP] : float4{};
            float(&to)[4] = tiles[i / 2].halves[i % 2];
            to[0] = run.x, to[1] = run.y, to[2] = run.z, to[3] = run.w;
        }
    }

    __device__ __forceinline__ void store(float *matrix, uint32_t strip) const {
        float4 *to = (float4 *)(matrix + strip * VALUES) + threadIdx.x % WARP;
#pragma unroll
        for (uint32_t i = 0; i < 2 * TILES; i++) {
            const float(&from)[4] = tiles[i / 2].halves[i % 2];
            to[i * WARP] = {from[0], from[1], from[2], from[3]};
        }
    }
};

DEVICE_INLINE uint32_t part_size(const delta_layer &op, head_part part) {
    return part == VALUE ? op.value_size : op.key_size;
}

/* `head` is a value head for VALUE, and otherwise a key head. */
DEVICE_INLINE uint32_t channel_of(const delta_layer &op, head_part part, uint32_t head, uint32_t index) {
    return part * op.key_heads * op.key_size + head * part_size(op, part) + index;
}

DEVICE_INLINE const float *step_input(const delta_layer &op, uint64_t token, uint32_t channel) {
    return op.inputs + token * op.channels + channel;
}

/* A position that has wrapped round below 0 gives a place too, which holds anything. */
DEVICE_INLINE float *past_input(const delta_layer &op, uint32_t state, uint32_t position, uint32_t channel) {
    return matrix_of(op, state, op.value_heads) + position % NB_DELTA_TAPS * op.channels + channel;
}

struct channel_taps {
    float weights[NB_DELTA_TAPS];

    __device__ __forceinline__ void load(const delta_layer &op, uint32_t channel) {
#pragma unroll
        for (uint32_t tap = 0; tap < NB_DELTA_TAPS; tap++)
            weights[tap] = op.taps[tap * op.channels + channel];
    }

    /* With the activation. The window's inputs are the oldest first. */
    __device__ __forceinline__ float convolve(const float *window) const {
        float sum = 0;
#pragma unroll
        for (uint32_t tap = 0; tap < NB_DELTA_TAPS; tap++)
            sum = fmaf(weights[tap], window[tap], sum);
        return sum * sigmoid(sum);
    }
};

/* A sum that has overflowed gives NaN, which is reported as damage. Its inverse, 0, would not be. */
DEVICE_INLINE float inverse_root(float squares) {
    return squares <= FLT_MAX ? rsqrtf(squares) : NAN;
}

/* What scales a query or a key to its length. */
DEVICE_INLINE float length_factor(const delta_layer &op, head_part part, float squares) {
    return inverse_root(squares + NB_DELTA_LENGTH_EPSILON) * (part == QUERY ? rsqrtf((float)op.key_size) : 1);
}

/* What a token does to one head's matrix. */
struct token_effect {
    float decay, strength;
};

/* A decay's error adds up over the tokens, so it has the exact functions. */
DEVICE_INLINE token_effect effect_of(const delta_layer &op, uint64_t token, uint32_t head) {
    float x = op.decays[token * op.value_heads + head] + op.decay_biases[head];
    float softplus = fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
    return {expf(op.decay_rates[head] * softplus), sigmoid(op.strengths[token * op.value_heads + head])};
}

/* An output is what the query found, times these two. */
DEVICE_INLINE float head_factor(const delta_layer &op, float squares) {
    return inverse_root(squares / op.value_size + op.epsilon);
}

DEVICE_INLINE float column_factor(const delta_layer &op, uint32_t column, float gate) {
    return op.norm[column] * gate * sigmoid(gate);
}

#endif
