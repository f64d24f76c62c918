/* The whole gated delta net in one launch, for steps with one token a sequence.
 *
 * A block takes one value head of one sequence. Its threads convolve a channel each, and then its warps take
 * a strip of the matrix each (see delta.cuh). The matrix is read once and written once, in whole lines, and
 * is in registers before the kernel that computes the inputs has ended. */
#include "backend/cuda/delta.cuh"

constexpr uint32_t WARPS = NB_MAX_DELTA_HEAD_SIZE / WARP, PARTS = VALUE + 1;

struct token_memory {
    float parts[PARTS][NB_MAX_DELTA_HEAD_SIZE]; /* convolved, with zeros past their ends */
    float found[NB_MAX_DELTA_HEAD_SIZE];
};

/* A thread's channel of the query, of the key and of the value. Past a part's end, its last repeats. */
struct own_channels {
    uint32_t channels[PARTS];
    channel_taps taps[PARTS];
    float windows[PARTS][NB_DELTA_TAPS];

    /* Reads nothing that this step computes. */
    __device__ __forceinline__ own_channels(const delta_layer &op, const nb_span &span, uint32_t head) {
#pragma unroll
        for (uint32_t i = 0; i < PARTS; i++) {
            head_part part = (head_part)i;
            uint32_t index = min(threadIdx.x, part_size(op, part) - 1);
            channels[i] = channel_of(op, part, part == VALUE ? head : head % op.key_heads, index);
            taps[i].load(op, channels[i]);
#pragma unroll
            for (uint32_t back = 1; back <= PAST_TAPS; back++) {
                const float *past = past_input(op, span.state, span.first_position - back, channels[i]);
                windows[i][PAST_TAPS - back] = back <= span.first_position ? *past : 0;
            }
        }
    }

    __device__ __forceinline__ void load_inputs(const delta_layer &op, const nb_span &span) {
#pragma unroll
        for (uint32_t i = 0; i < PARTS; i++)
            windows[i][PAST_TAPS] = *step_input(op, span.first_token, channels[i]);
    }

    /* Of the value heads that share a key head, the first keeps that one's inputs. */
    __device__ __forceinline__ void convolve(const delta_layer &op, const nb_span &span, uint32_t head,
                                             token_memory &memory) const {
#pragma unroll
        for (uint32_t i = 0; i < PARTS; i++) {
            bool exists = threadIdx.x < part_size(op, (head_part)i);
            memory.parts[i][threadIdx.x] = exists ? taps[i].convolve(windows[i]) : 0;
            if (exists && (i == VALUE || head < op.key_heads))
                *past_input(op, span.state, span.first_position, channels[i]) = windows[i][PAST_TAPS];
        }
    }
};

/* Scales the query or the key to its length. A whole warp calls this. */
template <uint32_t SIZE>
DEVICE_INLINE float length_factor(const delta_layer &op, head_part part, const token_memory &memory) {
    float squares = 0;
#pragma unroll
    for (uint32_t first = 0; first < SIZE; first += WARP) {
        float value = memory.parts[part][first + threadIdx.x % WARP];
        squares = fmaf(value, value, squares);
    }
    return length_factor(op, part, sum_lanes<WARP>(squares));
}

/* For a lane's two value columns: their dot products with a vector of keys. */
template <uint32_t SIZE>
DEVICE_INLINE void dot_columns(const state_strip<SIZE> &state, const float *vector, float (&dots)[2]) {
    dots[0] = dots[1] = 0;
#pragma unroll
    for (uint32_t tile = 0; tile < state.TILES; tile++)
#pragma unroll
        for (uint32_t i = 0; i < LANE_VALUES; i++)
            dots[i / 2 % 2] += state.tiles[tile][i] * vector[tile * TILE_SIDE + column_in_tile(i)];
    dots[0] = sum_lanes<4>(dots[0]);
    dots[1] = sum_lanes<4>(dots[1]);
}

/* Updates a strip, and notes what the query then finds in it. */
template <uint32_t SIZE>
DEVICE_INLINE void apply_rule(const delta_layer &op, state_strip<SIZE> &state, uint32_t strip,
                              token_effect effect, token_memory &memory) {
    float query_factor = length_factor<SIZE>(op, QUERY, memory);
    float key_factor = length_factor<SIZE>(op, KEY, memory);
    uint32_t columns[2] = {strip * TILE_SIDE + row_in_tile(0), strip * TILE_SIDE + row_in_tile(2)};
    float recalled[2], deltas[2], found[2];
    dot_columns(state, memory.parts[KEY], recalled);
#pragma unroll
    for (uint32_t i = 0; i < 2; i++) {
        float error = memory.parts[VALUE][columns[i]] - recalled[i] * key_factor * effect.decay;
        deltas[i] = error * effect.strength * key_factor;
    }
#pragma unroll
    for (uint32_t tile = 0; tile < state.TILES; tile++) {
#pragma unroll
        for (uint32_t i = 0; i < LANE_VALUES; i++) {
            float key = memory.parts[KEY][tile * TILE_SIDE + column_in_tile(i)];
            state.tiles[tile][i] = fmaf(state.tiles[tile][i], effect.decay, key * deltas[i / 2 % 2]);
        }
    }
    dot_columns(state, memory.parts[QUERY], found);
    if (threadIdx.x % 4 == 0) {
        memory.found[columns[0]] = found[0] * query_factor;
        memory.found[columns[1]] = found[1] * query_factor;
    }
}

/* The grid is (value heads, sequences). */
template <uint32_t SIZE>
static __global__ void __launch_bounds__(WARPS *WARP, SIZE <= 128 ? 2 : 1)
    step_delta(const __grid_constant__ delta_layer op, const nb_span *spans) {
    extern __shared__ uint4 shared[];
    auto &memory = *(token_memory *)shared;
    let_next_kernel_start();
    nb_span span = spans[blockIdx.y];
    uint32_t head = blockIdx.x, strip = warp_index();
    float *matrix = matrix_of(op, span.state, head);
    state_strip<SIZE> state;
    if (strip < op.strips)
        state.load(matrix, strip, span.first_position);
    own_channels own(op, span, head);
    await_inputs();

    own.load_inputs(op, span);
    uint64_t head_start = ((uint64_t)span.first_token * op.value_heads + head) * op.value_size;
    uint32_t own_column = min(threadIdx.x, op.value_size - 1);
    float own_factor = column_factor(op, own_column, op.gates[head_start + own_column]);
    token_effect effect = effect_of(op, span.first_token, head);
    own.convolve(op, span, head, memory);
    __syncthreads();

    while (strip < op.strips) {
        apply_rule(op, state, strip, effect, memory);
        state.store(matrix, strip);
        if ((strip += WARPS) < op.strips)
            state.load(matrix, strip, span.first_position);
    }
    __syncthreads();

    float squares = 0;
    for (uint32_t column = threadIdx.x % WARP; column < op.value_size; column += WARP)
        squares = fmaf(memory.found[column], memory.found[column], squares);
    float factor = head_factor(op, sum_lanes<WARP>(squares));
    if (threadIdx.x < op.value_size)
        op.output[head_start + threadIdx.x] = memory.found[threadIdx.x] * factor * own_factor;
}

void nb_cuda_decode_delta(const nb_cuda_job &job) {
    delta_layer op(job.op->delta);
    with_padded_size(op.key_size, [&](auto size) {
        launch(job.cuda, step_delta<size.value>, dim3(op.value_heads, job.step->shape.spans),
               {WARPS * WARP, sizeof(token_memory)}, op, job.step->spans);
    });
}
