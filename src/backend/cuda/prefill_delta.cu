/* The gated delta net for steps with several tokens of a sequence, a chunk at a time: see delta_chunks.cuh.
 *
 * A block takes a range of one head's value columns through all of one sequence's spans. Each warp keeps its
 * strip of the matrix in registers, as f32. All its tiles have a row for each value column, so each product's
 * result is the next one's left operand, and warps exchange nothing. They only share the prepared rows, which
 * come through a ring in shared memory. A head's norm needs all its ranges, so it has a launch of its own. */
#include "backend/cuda/delta_chunks.cuh"

constexpr uint32_t RANGE_STRIPS = RANGE_COLUMNS / TILE_SIDE, NORM_WARPS = 8;

template <uint32_t SIZE> constexpr uint32_t CHUNK_SLOTS = SIZE <= 128 ? 3 : 2;

template <uint32_t SIZE> struct shared_chunk {
    key_row<SIZE> keys[NB_SPAN_TOKENS];
    rule_row rules[NB_SPAN_TOKENS];
    range_row ranges[NB_SPAN_TOKENS];
};

/* Updates a strip, and returns what the queries find in it: [value column][token]. Past the span's end its
 * last token repeats, and is kept out of the matrix. */
template <uint32_t SIZE>
DEVICE_INLINE float_tile apply_chunk(state_strip<SIZE> &state, const shared_chunk<SIZE> &chunk,
                                     uint32_t tokens) {
    float_tile recalled = {}, found = {};
#pragma unroll
    for (uint32_t tile = 0; tile < state.TILES; tile++) {
        split_tile matrix = split(state.tiles[tile]);
        add_dots(recalled, matrix, load_heads<false>(chunk.keys, tokens, KEY, tile));
        add_dots(found, matrix, load_heads<false>(chunk.keys, tokens, QUERY, tile));
    }

    float_tile errors, solver, scores, kept_to_end;
#pragma unroll
    for (uint32_t i = 0; i < LANE_VALUES; i++) {
        uint32_t token = min(column_in_tile(i), tokens - 1);
        float value = chunk.ranges[token].values[threadIdx.x / WARP * TILE_SIDE + row_in_tile(i)];
        errors[i] = value - recalled[i] * chunk.rules[token].kept_so_far;
        found[i] *= chunk.rules[token].kept_so_far;
        kept_to_end[i] = column_in_tile(i) < tokens ? chunk.rules[token].kept_to_end : 0;

        const rule_row &rule = chunk.rules[min(row_in_tile(i), tokens - 1)];
        solver[i] = rule.solver[column_in_tile(i)];
        scores[i] = rule.scores[column_in_tile(i)];
    }
    float_tile deltas = {};
    add_dots(deltas, split(errors), split(solver));
    add_dots(found, split(deltas), split(scores));

#pragma unroll
    for (uint32_t i = 0; i < LANE_VALUES; i++)
        deltas[i] *= kept_to_end[i];
    split_tile kept_deltas = split(deltas);
    float kept = chunk.rules[tokens - 1].kept_so_far;
#pragma unroll
    for (uint32_t tile = 0; tile < state.TILES; tile++) {
        float_tile added = {}; /* tensor cores round towards zero, so the long sum is kept outside them */
        add_dots(added, kept_deltas, load_heads<true>(chunk.keys, tokens, KEY, tile));
#pragma unroll
        for (uint32_t i = 0; i < LANE_VALUES; i++)
            state.tiles[tile][i] = fmaf(state.tiles[tile][i], kept, added[i]);
    }
    return found;
}

DEVICE_INLINE void write_found(const nb_delta_op &op, const nb_span &span, uint32_t head, uint32_t strip,
                               const float_tile &found) {
    float *output = op.output + ((uint64_t)span.first_token * op.value_heads + head) * op.value_size;
#pragma unroll
    for (uint32_t i = 0; i < LANE_VALUES; i++) {
        uint32_t token = column_in_tile(i), column = strip * TILE_SIDE + row_in_tile(i);
        if (token < span.tokens && column < op.value_size)
            output[token * op.value_heads * op.value_size + column] = found[i];
    }
}

/* A sequence's blocks share this. The launch before had to finish reading the old ones. */
DEVICE_INLINE void keep_last_inputs(const nb_delta_op &op, const nb_span &first, const nb_span &last) {
    uint32_t end_token = last.first_token + last.tokens, end_position = last.first_position + last.tokens;
    uint32_t channels = nb_delta_channels(&op),
             count = min(end_token - first.first_token, PAST_TAPS) * channels;
    for (uint32_t at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x) {
        uint32_t back = 1 + at / channels, channel = at % channels;
        *past_input(op, last.state, end_position - back, channel) =
            *step_input(op, end_token - back, channel);
    }
}

/* The grid is (each value head's ranges, sequences). */
template <uint32_t SIZE>
static __global__ void __launch_bounds__(RANGE_STRIPS *WARP, SIZE <= 128 ? 3 : 1)
    scan_chunks(const __grid_constant__ nb_delta_op op, nb_step step, chunk_rows<SIZE> chunks) {
    constexpr uint32_t SLOTS = CHUNK_SLOTS<SIZE>, COPIES = 3;
    extern __shared__ uint4 shared[];
    __shared__ barrier landed[SLOTS];
    auto slots = (shared_chunk<SIZE> *)shared;
    let_next_kernel_start();
    uint32_t sequence = gridDim.y - 1 - blockIdx.y; /* prompts follow the answers, and take longest */
    const nb_span *spans = step.spans + step.first_spans[sequence];
    uint32_t count = step.first_spans[sequence + 1] - step.first_spans[sequence];
    uint32_t warp = warp_index(), head = blockIdx.x / range_count(op);
    uint32_t strip = blockIdx.x % range_count(op) * RANGE_STRIPS + warp;
    float *matrix = nb_delta_matrix(&op, spans->state, head);
    if (threadIdx.x < SLOTS)
        landed[threadIdx.x].init(COPIES * FETCH_ARRIVALS);
    __syncthreads();
    await_inputs();

    const key_row<SIZE> *keys = chunks.keys + head % op.key_heads * chunks.tokens;
    const rule_row *rules = chunks.rules + head * chunks.tokens;
    const range_row *ranges = chunks.ranges + blockIdx.x * chunks.tokens;
    auto fill = [&](uint32_t slot, const nb_span &span) {
        auto fetch_rows = [&](auto *to, const auto *from) {
            fetch(to, from + span.first_token, span.tokens * sizeof *to, &landed[slot], cache_policy(false));
        };
        fetch_rows(slots[slot].keys, keys);
        fetch_rows(slots[slot].rules, rules);
        fetch_rows(slots[slot].ranges, ranges);
    };
    for (uint32_t slot = 0; warp == 0 && slot < min(SLOTS, count); slot++)
        fill(slot, spans[slot]);
    state_strip<SIZE> state;
    state.load(matrix, strip, spans->first_position);
    keep_last_inputs(op, spans[0], spans[count - 1]);

    ring_place front;
#pragma unroll 1
    for (uint32_t i = 0; i < count; i++, front.advance(SLOTS)) {
        nb_span span = spans[i], later = spans[min(i + SLOTS, count - 1)];
        landed[front.slot].wait(front.parity);
        write_found(op, span, head, strip, apply_chunk(state, slots[front.slot], span.tokens));
        if (span.saved_state != span.state)
            state.store(nb_delta_matrix(&op, span.saved_state, head), strip);
        if (i + SLOTS >= count)
            continue;
        __syncthreads();
        if (warp == 0)
            fill(front.slot, later);
    }
    state.store(matrix, strip);
}

/* A warp takes one head of one token, and changes what was found into the output. */
static __global__ void __launch_bounds__(NORM_WARPS *WARP)
    normalize_heads(const __grid_constant__ nb_delta_op op, uint32_t heads) {
    constexpr uint32_t RUNS = NB_MAX_DELTA_HEAD_SIZE / WARP;
    let_next_kernel_start();
    await_inputs();
    uint32_t head = blockIdx.x * NORM_WARPS + warp_index(), lane = threadIdx.x % WARP;
    if (head >= heads)
        return;
    uint64_t head_start = (uint64_t)head * op.value_size;
    float found[RUNS], gates[RUNS], squares = 0;
#pragma unroll
    for (uint32_t i = 0; i < RUNS; i++) {
        uint32_t column = i * WARP + lane;
        found[i] = column < op.value_size ? op.output[head_start + column] : 0;
        gates[i] = column < op.value_size ? op.gates[head_start + column] : 0;
        squares = fmaf(found[i], found[i], squares);
    }
    float factor = head_factor(op, sum_lanes<WARP>(squares));
#pragma unroll
    for (uint32_t i = 0; i < RUNS; i++) {
        uint32_t column = i * WARP + lane;
        if (column < op.value_size)
            op.output[head_start + column] = found[i] * factor * column_factor(op, column, gates[i]);
    }
}

void nb_cuda_prefill_delta(const nb_cuda_job &job) {
    const nb_delta_op &op = job.op->delta;
    nb_cuda_prepare_chunks(job);
    with_key_size(op, [&](auto size) {
        constexpr uint32_t SIZE = size.value;
        uint32_t warps = NB_MIN(strip_count(op), RANGE_STRIPS);
        launch(job.cuda, scan_chunks<SIZE>, dim3(op.value_heads * range_count(op), job.step->shape.sequences),
               {warps * WARP, CHUNK_SLOTS<SIZE> * sizeof(shared_chunk<SIZE>)}, op, *job.step,
               chunk_rows<SIZE>(op, job.rows, job.workspace));
    });
    uint32_t heads = job.rows * op.value_heads;
    launch(job.cuda, normalize_heads, nb_ceil_div(heads, NORM_WARPS), NORM_WARPS * WARP, op, heads);
}
