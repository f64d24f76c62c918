/* Prepares every span of a step for prefill_delta.cu: see delta_chunks.cuh.
 *
 * A thread convolves one channel, with the loads for all of the span's tokens in flight together. Some blocks
 * do only that, for the values. Each of the others takes a key head: it scales the queries and keys, finds
 * their dot products on tensor cores, and gives 16 threads to each value head that shares them. */
#include "backend/cuda/delta_chunks.cuh"

constexpr uint32_t TOKEN_LANES = 16, THREADS = NB_SPAN_TOKENS * TOKEN_LANES;
constexpr uint32_t BLOCK_RANGES = THREADS / RANGE_COLUMNS;

template <uint32_t SIZE> struct key_memory {
    key_row<SIZE> rows[NB_SPAN_TOKENS];            /* each part is f32 until it is split */
    float dots[2][NB_SPAN_TOKENS][NB_SPAN_TOKENS]; /* of each query, and of each key, with each key */
};

struct own_span : nb_span {
    uint32_t earlier_tokens; /* of its sequence in this step; counted only up to PAST_TAPS or so */
};

DEVICE_INLINE own_span find_span(const nb_span *spans, uint32_t index) {
    own_span span = {spans[index], 0};
    while (index-- > 0 && span.earlier_tokens < PAST_TAPS && spans[index].state == span.state)
        span.earlier_tokens += spans[index].tokens;
    return span;
}

/* Of the token that is `back` before the span's first. */
DEVICE_INLINE float earlier_input(const delta_layer &op, const own_span &span, uint32_t back,
                                  uint32_t channel) {
    const float *from = back <= span.earlier_tokens
                            ? step_input(op, span.first_token - back, channel)
                            : past_input(op, span.state, span.first_position - back, channel);
    return back <= span.first_position ? *from : 0;
}

/* Past the span's end the results mean nothing. */
DEVICE_INLINE void convolve_span(const delta_layer &op, const own_span &span, uint32_t channel,
                                 float (&convolved)[NB_SPAN_TOKENS]) {
    float window[PAST_TAPS + NB_SPAN_TOKENS];
#pragma unroll
    for (uint32_t back = 1; back <= PAST_TAPS; back++)
        window[PAST_TAPS - back] = earlier_input(op, span, back, channel);
#pragma unroll
    for (uint32_t token = 0; token < NB_SPAN_TOKENS; token++)
        window[PAST_TAPS + token] =
            token < span.tokens ? *step_input(op, span.first_token + token, channel) : 0;
    channel_taps taps;
    taps.load(op, channel);
#pragma unroll
    for (uint32_t token = 0; token < NB_SPAN_TOKENS; token++)
        convolved[token] = taps.convolve(window + token);
    if (span.saved_state == span.state)
        return;
#pragma unroll 1
    for (uint32_t back = 1; back <= PAST_TAPS; back++)
        *past_input(op, span.saved_state, span.first_position + span.tokens - back, channel) =
            back <= span.tokens ? *step_input(op, span.first_token + span.tokens - back, channel)
                                : earlier_input(op, span, back - span.tokens, channel);
}

/* `index` counts through all heads' ranges. */
DEVICE_INLINE void prepare_range(const delta_layer &op, const own_span &span, uint32_t index,
                                 range_row *rows) {
    uint32_t place = threadIdx.x % RANGE_COLUMNS;
    uint32_t head = index / range_count(op), column = index % range_count(op) * RANGE_COLUMNS + place;
    float values[NB_SPAN_TOKENS] = {};
    if (column < op.value_size)
        convolve_span(op, span, channel_of(op, VALUE, head, column), values);
#pragma unroll
    for (uint32_t token = 0; token < NB_SPAN_TOKENS; token++)
        if (token < span.tokens)
            rows[token].values[place] = values[token];
}

template <uint32_t SIZE>
DEVICE_INLINE void convolve_heads(const delta_layer &op, const own_span &span, uint32_t key_head,
                                  key_row<SIZE> *rows) {
#pragma unroll 1
    for (uint32_t at = threadIdx.x; at < 2 * SIZE; at += THREADS) {
        head_part part = at < SIZE ? QUERY : KEY;
        float values[NB_SPAN_TOKENS] = {};
        if (at % SIZE < op.key_size)
            convolve_span(op, span, channel_of(op, part, key_head, at % SIZE), values);
#pragma unroll
        for (uint32_t token = 0; token < NB_SPAN_TOKENS; token++)
            rows[token].parts[part][at % SIZE] = __float_as_uint(values[token]);
    }
}

/* TOKEN_LANES lanes call this for each token. */
template <uint32_t SIZE>
DEVICE_INLINE void scale_and_split(const delta_layer &op, head_part part, key_row<SIZE> &row) {
    constexpr uint32_t PAIRS = SIZE / 2 / TOKEN_LANES;
    uint32_t *words = row.parts[part], lane = threadIdx.x % TOKEN_LANES;
    float2 pairs[PAIRS];
    float squares = 0;
#pragma unroll
    for (uint32_t i = 0; i < PAIRS; i++) {
        const uint32_t *pair = words + 2 * (i * TOKEN_LANES + lane);
        pairs[i] = {__uint_as_float(pair[0]), __uint_as_float(pair[1])};
        squares += pairs[i].x * pairs[i].x + pairs[i].y * pairs[i].y;
    }
    float factor = length_factor(op, part, sum_lanes<TOKEN_LANES>(squares));
    __syncwarp();
#pragma unroll
    for (uint32_t i = 0; i < PAIRS; i++) {
        uint32_t *high = words + i * TOKEN_LANES + lane;
        split_pair(pairs[i].x * factor, pairs[i].y * factor, high[0], high[SIZE / 2]);
    }
}

/* A warp calls this. */
template <uint32_t SIZE>
DEVICE_INLINE void dot_with_keys(head_part part, uint32_t tokens, key_memory<SIZE> &memory) {
    float_tile dots = {};
#pragma unroll
    for (uint32_t tile = 0; tile < SIZE / TILE_SIDE; tile++)
        add_dots(dots, load_heads<false>(memory.rows, tokens, part, tile),
                 load_heads<false>(memory.rows, tokens, KEY, tile));
#pragma unroll
    for (uint32_t i = 0; i < LANE_VALUES; i++)
        memory.dots[part][row_in_tile(i)][column_in_tile(i)] = dots[i];
}

/* A lane writes column s of a head's first `tokens` rows, and `effect` is token s's. Without decays, the
 * solver is the inverse of a triangular matrix, found by substitution; they only multiply it by D. They are
 * never divided or subtracted as logarithms, so a decay may be as small as it likes. */
DEVICE_INLINE void write_rules(const float (&dots)[2][NB_SPAN_TOKENS][NB_SPAN_TOKENS], token_effect effect,
                               uint32_t tokens, rule_row *rows) {
    uint32_t s = threadIdx.x % TOKEN_LANES;
    float inverse[NB_SPAN_TOKENS], kept = 1, kept_since_s = 0;
#pragma unroll
    for (uint32_t t = 0; t < NB_SPAN_TOKENS; t++) {
        float decay = __shfl_sync(ALL_LANES, effect.decay, t, TOKEN_LANES);
        float sum = t == s ? 1 : 0;
#pragma unroll
        for (uint32_t earlier = 0; earlier < t; earlier++)
            sum -= dots[KEY][t][earlier] * inverse[earlier];
        inverse[t] = sum * __shfl_sync(ALL_LANES, effect.strength, t, TOKEN_LANES);
        if (t >= tokens)
            continue;
        kept *= decay;
        kept_since_s = t == s ? 1 : kept_since_s * decay;
        rows[t].solver[s] = kept_since_s * inverse[t];
        rows[t].scores[s] = kept_since_s * dots[QUERY][t][s];
        if (s == 0)
            rows[t].kept_so_far = kept;
    }
    if (s < tokens)
        rows[s].kept_to_end = kept_since_s;
}

template <uint32_t SIZE>
DEVICE_INLINE void prepare_key_head(const delta_layer &op, const own_span &span, uint32_t key_head,
                                    const chunk_rows<SIZE> &chunks, key_memory<SIZE> &memory) {
    uint32_t warp = warp_index(), team = threadIdx.x / TOKEN_LANES;
    convolve_heads(op, span, key_head, memory.rows);
    __syncthreads();
    scale_and_split(op, QUERY, memory.rows[team]);
    scale_and_split(op, KEY, memory.rows[team]);
    __syncthreads();
    if (warp <= KEY)
        dot_with_keys((head_part)warp, span.tokens, memory);
    uint4 *keys = (uint4 *)(chunks.keys + key_head * chunks.tokens + span.first_token);
    for (uint32_t i = threadIdx.x; i < span.tokens * (sizeof(key_row<SIZE>) / sizeof(uint4)); i += THREADS)
        keys[i] = ((const uint4 *)memory.rows)[i];
    __syncthreads();

    /* A warp's two teams shuffle together, so one that has no head repeats the last, and writes nothing. */
    uint32_t sharing = op.value_heads / op.key_heads;
    uint32_t token = span.first_token + min(threadIdx.x % TOKEN_LANES, span.tokens - 1);
    for (uint32_t first = 2 * warp; first < sharing; first += THREADS / TOKEN_LANES) {
        uint32_t index = first + team % 2, head = min(index, sharing - 1) * op.key_heads + key_head;
        write_rules(memory.dots, effect_of(op, token, head), index < sharing ? span.tokens : 0,
                    chunks.rules + head * chunks.tokens + span.first_token);
    }
}

/* The grid is (key heads and then blocks of ranges, spans). The next kernel is not let start early: its few
 * blocks would crowd on to the first processors to have room. */
template <uint32_t SIZE>
static __global__ void __launch_bounds__(THREADS, 4)
    prepare_chunks(const __grid_constant__ delta_layer op, const nb_span *spans, chunk_rows<SIZE> chunks) {
    extern __shared__ uint4 shared[];
    own_span span = find_span(spans, blockIdx.y);
    await_inputs();
    if (blockIdx.x < op.key_heads) {
        prepare_key_head(op, span, blockIdx.x, chunks, *(key_memory<SIZE> *)shared);
        return;
    }
    uint32_t index = (blockIdx.x - op.key_heads) * BLOCK_RANGES + threadIdx.x / RANGE_COLUMNS;
    if (index < op.value_heads * range_count(op))
        prepare_range(op, span, index, chunks.ranges + index * chunks.tokens + span.first_token);
}

void nb_cuda_prepare_chunks(const nb_cuda_job &job) {
    delta_layer op(job.op->delta);
    uint32_t blocks = op.key_heads + nb_ceil_div(op.value_heads * range_count(op), BLOCK_RANGES);
    with_padded_size(op.key_size, [&](auto size) {
        constexpr uint32_t SIZE = size.value;
        launch(job.cuda, prepare_chunks<SIZE>, dim3(blocks, job.step->shape.spans),
               {THREADS, sizeof(key_memory<SIZE>)}, op, job.step->spans,
               chunk_rows<SIZE>(op, job.rows, job.workspace));
    });
}

uint64_t nb_cuda_delta_workspace(const nb_delta_op &given, uint32_t rows) {
    delta_layer op(given);
    uint64_t token_bytes = 0;
    with_padded_size(op.key_size, [&](auto size) { token_bytes = chunk_rows<size.value>::token_bytes(op); });
    return rows * token_bytes;
}
