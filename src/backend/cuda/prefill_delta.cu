/* The gated delta net for steps with several tokens of a sequence, a chunk at a time: see delta_chunks.cuh.
 *
 * A block takes a range of one head's value columns through all of one sequence's spans. Each warp keeps its
 * strip of the matrix in registers, as f32. All its tiles have a row for each value column, so each product's
 * result is the next one's left operand, and warps exchange nothing. They only share the prepared rows, which
 * one more warp fetches into a ring in shared memory. A head's norm needs all its ranges, so it has a launch
 * of its own. */
#include "backend/cuda/delta_chunks.cuh"

constexpr uint32_t NORM_WARPS = 8;

template <uint32_t SIZE> constexpr uint32_t CHUNK_SLOTS = SIZE <= 128 ? 3 : 2;

template <uint32_t SIZE> struct shared_chunk {
    key_row<SIZE> keys[NB_SPAN_TOKENS];
    rule_row rules[NB_SPAN_TOKENS];
    range_row ranges[NB_SPAN_TOKENS];
};

template <uint32_t SIZE> struct chunk_barriers {
    barrier landed[CHUNK_SLOTS<SIZE>], left[CHUNK_SLOTS<SIZE>];
};

/* What a block's warps share. */
template <uint32_t SIZE> struct scan_block {
    const delta_layer &op;
    shared_chunk<SIZE> *slots;
    chunk_barriers<SIZE> &barriers;
    const nb_span *spans; /* of its sequence */
    uint32_t span_count;
    uint32_t head;
    range_row *ranges; /* its own, for each token of the step */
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

/* `rows` are the span's. */
DEVICE_INLINE void write_found(range_row *rows, uint32_t tokens, const float_tile &found) {
    uint32_t first_column = threadIdx.x / WARP * TILE_SIDE;
#pragma unroll
    for (uint32_t i = 0; i < LANE_VALUES; i++)
        if (column_in_tile(i) < tokens)
            rows[column_in_tile(i)].values[first_column + row_in_tile(i)] = found[i];
}

template <uint32_t SIZE> DEVICE_INLINE void scan_strip(const scan_block<SIZE> &block, uint32_t strip) {
    const delta_layer &op = block.op;
    nb_span next = block.spans[0];
    state_strip<SIZE> state;
    state.load(matrix_of(op, next.state, block.head), strip, next.first_position);
    await_inputs();
    ring_place front;
#pragma unroll 1
    for (uint32_t i = 1; i <= block.span_count; i++, front.advance(CHUNK_SLOTS<SIZE>)) {
        nb_span span = next;
        next = block.spans[min(i, block.span_count - 1)];
        block.barriers.landed[front.slot].wait(front.parity);
        float_tile found = apply_chunk(state, block.slots[front.slot], span.tokens);
        __syncwarp();
        if (threadIdx.x % WARP == 0)
            block.barriers.left[front.slot].arrive();
        write_found(block.ranges + span.first_token, span.tokens, found);
        if (span.saved_state != span.state || i == block.span_count)
            state.store(matrix_of(op, span.saved_state, block.head), strip);
    }
}

/* A sequence's fetching warps share this. The launch before had to finish reading the old ones. */
DEVICE_INLINE void keep_last_inputs(const delta_layer &op, nb_span first, nb_span last) {
    uint32_t end_token = last.first_token + last.tokens, end_position = last.first_position + last.tokens;
    uint32_t count = min(end_token - first.first_token, PAST_TAPS);
#pragma unroll 1
    for (uint32_t channel = blockIdx.x * WARP + threadIdx.x % WARP; channel < op.channels;
         channel += gridDim.x * WARP) {
        float inputs[PAST_TAPS];
#pragma unroll
        for (uint32_t i = 0; i < PAST_TAPS; i++)
            inputs[i] = i < count ? *step_input(op, end_token - 1 - i, channel) : 0;
#pragma unroll
        for (uint32_t i = 0; i < PAST_TAPS; i++)
            if (i < count)
                *past_input(op, last.state, end_position - 1 - i, channel) = inputs[i];
    }
}

constexpr uint32_t CHUNK_COPIES = 3;

template <uint32_t SIZE>
DEVICE_INLINE void fetch_chunks(const scan_block<SIZE> &block, const chunk_rows<SIZE> &chunks) {
    const key_row<SIZE> *keys = chunks.keys + block.head % block.op.key_heads * chunks.tokens;
    const rule_row *rules = chunks.rules + block.head * chunks.tokens;
    await_inputs();
    ring_place back;
#pragma unroll 1
    for (uint32_t i = 0; i < block.span_count; i++, back.advance(CHUNK_SLOTS<SIZE>)) {
        nb_span span = block.spans[i];
        if (i >= CHUNK_SLOTS<SIZE>)
            block.barriers.left[back.slot].wait(back.parity ^ 1);
        auto fetch_rows = [&](auto *to, const auto *from) {
            fetch(to, from + span.first_token, span.tokens * sizeof *to, &block.barriers.landed[back.slot],
                  cache_policy(false));
        };
        fetch_rows(block.slots[back.slot].keys, keys);
        fetch_rows(block.slots[back.slot].rules, rules);
        fetch_rows(block.slots[back.slot].ranges, block.ranges);
    }
    keep_last_inputs(block.op, block.spans[0], block.spans[block.span_count - 1]);
    /* On older cards the copies are this warp's own, so it stays until the last has landed. */
    uint32_t last = block.span_count - 1;
    block.barriers.landed[last % CHUNK_SLOTS<SIZE>].wait(last / CHUNK_SLOTS<SIZE> % 2);
}

/* The grid is (each value head's ranges, sequences). The last warp fetches. */
template <uint32_t SIZE>
static __global__ void __launch_bounds__((RANGE_STRIPS + 1) * WARP, SIZE <= 128 ? 2 : 1)
    scan_chunks(const __grid_constant__ delta_layer op, nb_step step, chunk_rows<SIZE> chunks) {
    extern __shared__ uint4 shared[];
    __shared__ chunk_barriers<SIZE> barriers;
    let_next_kernel_start();
    uint32_t sequence = gridDim.y - 1 - blockIdx.y; /* prompts follow the answers, and take longest */
    uint32_t first_span = step.first_spans[sequence];
    scan_block<SIZE> block = {op,
                              (shared_chunk<SIZE> *)shared,
                              barriers,
                              step.spans + first_span,
                              step.first_spans[sequence + 1] - first_span,
                              blockIdx.x / range_count(op),
                              chunks.ranges + blockIdx.x * chunks.tokens};
    uint32_t warp = warp_index(), strips = blockDim.x / WARP - 1;
    if (threadIdx.x < CHUNK_SLOTS<SIZE>) {
        barriers.landed[threadIdx.x].init(CHUNK_COPIES * FETCH_ARRIVALS);
        barriers.left[threadIdx.x].init(strips);
    }
    __syncthreads();
    if (warp < strips)
        scan_strip(block, blockIdx.x % range_count(op) * RANGE_STRIPS + warp);
    else
        fetch_chunks(block, chunks);
}

/* A warp takes one head of one token, and makes the output of what was found. The grid is (blocks of heads,
 * tokens). The last tokens go first: they are still in L2, and the next kernel starts with the first. */
template <uint32_t COLUMNS>
static __global__ void __launch_bounds__(NORM_WARPS *WARP)
    normalize_heads(const __grid_constant__ delta_layer op, const range_row *ranges) {
    constexpr uint32_t RUNS = COLUMNS / WARP, RANGE_RUNS = RANGE_COLUMNS / WARP;
    let_next_kernel_start();
    uint32_t head = blockIdx.x * NORM_WARPS + warp_index(), lane = threadIdx.x % WARP;
    uint64_t tokens = gridDim.y, token = tokens - 1 - blockIdx.y;
    await_inputs();
    if (head >= op.value_heads)
        return;
    const range_row *rows = ranges + head * range_count(op) * tokens + token;
    uint64_t head_start = (token * op.value_heads + head) * op.value_size;
    float found[RUNS], factors[RUNS], squares = 0;
#pragma unroll
    for (uint32_t i = 0; i < RUNS; i++) {
        uint32_t column = min(i * WARP + lane, op.value_size - 1);
        found[i] = rows[i / RANGE_RUNS * tokens].values[i % RANGE_RUNS * WARP + lane];
        factors[i] = column_factor(op, column, op.gates[head_start + column]);
        squares += i * WARP + lane < op.value_size ? found[i] * found[i] : 0;
    }
    float factor = head_factor(op, sum_lanes<WARP>(squares));
#pragma unroll
    for (uint32_t i = 0; i < RUNS; i++)
        if (i * WARP + lane < op.value_size)
            op.output[head_start + i * WARP + lane] = found[i] * factor * factors[i];
}

void nb_cuda_prefill_delta(const nb_cuda_job &job) {
    delta_layer op(job.op->delta);
    const range_row *found = nullptr;
    nb_cuda_prepare_chunks(job);
    with_padded_size(op.key_size, [&](auto size) {
        constexpr uint32_t SIZE = size.value;
        chunk_rows<SIZE> chunks(op, job.rows, job.workspace);
        uint32_t warps = NB_MIN(op.strips, RANGE_STRIPS) + 1;
        launch(job.cuda, scan_chunks<SIZE>, dim3(op.value_heads * range_count(op), job.step->shape.sequences),
               {warps * WARP, CHUNK_SLOTS<SIZE> * sizeof(shared_chunk<SIZE>)}, op, *job.step, chunks);
        found = chunks.ranges;
    });
    with_padded_size(op.value_size, [&](auto columns) {
        launch(job.cuda, normalize_heads<columns.value>,
               dim3(nb_ceil_div(op.value_heads, NORM_WARPS), job.rows), NORM_WARPS * WARP, op, found);
    });
}
