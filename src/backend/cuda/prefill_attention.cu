/* Attention for steps with several tokens of a sequence. A block takes a span's queries that share a KV head,
 * 16 to a warp, and rotates them itself. Its warps read each page together from shared memory, while the next
 * ones are on their way. A context that is long for its step is split between blocks, and the last to finish
 * merges their sums in a fixed order. */
#include "backend/cuda/fetch.cuh"
#include "backend/cuda/softmax.cuh"

constexpr uint32_t QUERIES = 16, HEAD_LANES = 8;
/* The last block merges the splits alone; more would take it longer than they save. */
constexpr uint32_t MAX_SPLITS = 16;

template <uint32_t SIZE> constexpr uint32_t MAX_WARPS = SIZE <= 64 ? 8 : 4;
template <uint32_t SIZE> constexpr uint32_t PAGE_SLOTS = SIZE <= 64 ? 3 : 2;

template <uint32_t SIZE> struct shared_page {
    uint4 keys[SIZE * ROW_UNITS];
    uint4 values[COLUMNS<SIZE> * ROW_UNITS];
};

/* The queries are in registers before the first page comes. */
template <uint32_t SIZE> union prefill_memory {
    half_head<SIZE> queries[MAX_WARPS<SIZE>][QUERIES];
    shared_page<SIZE> pages[PAGE_SLOTS<SIZE>];
};

/* A block's softmax over one split, as its threads hold it. */
template <uint32_t SIZE> struct split_sums {
    float4 largest_and_totals[MAX_WARPS<SIZE> * WARP];
    float4 outputs[COLUMNS<SIZE> / 8][MAX_WARPS<SIZE> * WARP];
};

/* The last block of the splits gets true, and the sums of all. Only warps that have queries take part. */
template <uint32_t SIZE>
DEVICE_INLINE bool merge_splits(warp_softmax<SIZE, 2> &softmax, bool has_queries, context_piece piece,
                                split_sums<SIZE> *parts, unsigned *arrivals) {
    constexpr uint32_t RUNS = COLUMNS<SIZE> / 8;
    if (has_queries) {
        split_sums<SIZE> &own = parts[piece.split];
        own.largest_and_totals[threadIdx.x] = {softmax.largest[0], softmax.largest[1], softmax.total[0],
                                               softmax.total[1]};
#pragma unroll
        for (uint32_t i = 0; i < RUNS; i++)
            own.outputs[i][threadIdx.x] = {softmax.output[i][0], softmax.output[i][1], softmax.output[i][2],
                                           softmax.output[i][3]};
    }
    if (!is_last_to_arrive(arrivals, piece.splits) || !has_queries)
        return false;
    softmax.largest[0] = softmax.largest[1] = NO_SCORE;
    softmax.total[0] = softmax.total[1] = 0;
#pragma unroll
    for (uint32_t i = 0; i < RUNS * 4; i++)
        softmax.output[i / 4][i % 4] = 0;
#pragma unroll 1
    for (uint32_t split = 0; split < piece.splits; split++) {
        float4 head = __ldcg(&parts[split].largest_and_totals[threadIdx.x]), outputs[RUNS];
#pragma unroll
        for (uint32_t i = 0; i < RUNS; i++)
            outputs[i] = __ldcg(&parts[split].outputs[i][threadIdx.x]);
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            float other = half ? head.y : head.x, new_largest = fmaxf(softmax.largest[half], other);
            float keep = two_to(softmax.largest[half] - new_largest), weight = two_to(other - new_largest);
            softmax.largest[half] = new_largest;
            softmax.total[half] = softmax.total[half] * keep + (half ? head.w : head.z) * weight;
#pragma unroll
            for (uint32_t i = 0; i < RUNS; i++) {
                float *sums = softmax.output[i] + 2 * half;
                sums[0] = sums[0] * keep + (half ? outputs[i].z : outputs[i].x) * weight;
                sums[1] = sums[1] * keep + (half ? outputs[i].w : outputs[i].y) * weight;
            }
        }
    }
    return true;
}

/* The grid is (each KV head's column ranges and blocks of queries, spans or pieces). Later spans see more
 * keys, and go first. */
template <uint32_t SIZE, bool IN_PIECES>
static __global__ void __launch_bounds__(MAX_WARPS<SIZE> *WARP, SIZE <= 64    ? 2
                                                                : SIZE <= 128 ? 3
                                                                              : 1)
    attend_many(const __grid_constant__ nb_attention_op op, nb_step step, uint32_t blocks_per_span,
                const context_piece *pieces, split_sums<SIZE> *parts, unsigned *arrivals) {
    constexpr uint32_t WIDTH = COLUMNS<SIZE>, SLOTS = PAGE_SLOTS<SIZE>;
    extern __shared__ uint4 shared[];
    __shared__ barrier landed[SLOTS];
    auto &memory = *(prefill_memory<SIZE> *)shared;
    let_next_kernel_start();
    uint32_t lane = threadIdx.x % WARP, warp = warp_index(), sharing = op.heads / op.kv_heads;
    context_piece piece = IN_PIECES ? pieces[blockIdx.y] : context_piece{gridDim.y - 1 - blockIdx.y, 0, 1};
    nb_span span = step.spans[piece.span];
    uint32_t range = blockIdx.x / blocks_per_span, kv_head = range / (SIZE / WIDTH),
             first_column = range % (SIZE / WIDTH) * WIDTH;
    uint32_t block_queries = blockDim.x / WARP * QUERIES,
             first = blockIdx.x % blocks_per_span * block_queries;
    uint32_t end = min(span.tokens * sharing, first + block_queries), own = first + warp * QUERIES;
    if (first >= end || !piece.splits)
        return;
    auto token_of = [&](uint32_t query) { return min(query, end - 1) / sharing; }; /* the last one repeats */
    auto head_of = [&](uint32_t query) { return kv_head * sharing + query % sharing; };
    uint32_t first_position = span.first_position + token_of(first),
             last_position = span.first_position + token_of(end);
    uint32_t first_page = nb_first_key(&op, first_position) / NB_PAGE_TOKENS,
             end_page = last_position / NB_PAGE_TOKENS + 1;
    if (IN_PIECES) { /* which are only for layers that start at page 0 */
        first_page = end_page * piece.split / piece.splits;
        end_page = end_page * (piece.split + 1) / piece.splits;
    }
    const uint32_t *pages = page_table(op, step, span);
    if (threadIdx.x < SLOTS)
        landed[threadIdx.x].init(2 * FETCH_ARRIVALS);
    await_inputs();

#pragma unroll(SIZE <= 128 ? 2 : 1)
    for (uint32_t i = lane / HEAD_LANES; i < QUERIES; i += WARP / HEAD_LANES) {
        uint32_t token = span.first_token + token_of(own + i);
        head_source source = query_head(op, token, span.first_position + token_of(own + i), head_of(own + i));
        prepare_head<HEAD_LANES>(op, token, source, memory.queries[warp][i]);
    }
    __syncwarp();
    warp_softmax<SIZE, 2> softmax;
#pragma unroll
    for (uint32_t half = 0; half < 2; half++) {
        uint32_t position = span.first_position + token_of(own + lane / 4 + half * 8);
        softmax.first_key[half] = nb_first_key(&op, position);
        softmax.end_key[half] = position + 1;
        softmax.load_query(half, memory.queries[warp][lane / 4 + half * 8]);
    }
    fence_before_fetch();
    __syncthreads();

    auto fill = [&](uint32_t slot, uint32_t page_id) {
        const uint16_t *from = nb_page_keys(&op, page_id, kv_head);
        shared_page<SIZE> &to = memory.pages[slot];
        fetch(to.keys, from, sizeof to.keys, &landed[slot], cache_policy(false));
        fetch(to.values, from + (SIZE + first_column) * NB_PAGE_TOKENS, sizeof to.values, &landed[slot],
              cache_policy(false));
    };
    for (uint32_t slot = 0; warp == 0 && slot < min(SLOTS, end_page - first_page); slot++)
        fill(slot, pages[first_page + slot]);
    uint32_t seen_by_all = nb_first_key(&op, last_position);
    ring_place head;
    for (uint32_t page = first_page; page < end_page; page++, head.advance(SLOTS)) {
        uint32_t start = page * NB_PAGE_TOKENS, later = pages[min(page + SLOTS, end_page - 1)];
        const shared_page<SIZE> &held = memory.pages[head.slot];
        landed[head.slot].wait(head.parity);
        if (own < end)
            softmax.add_page(
                op, start, start < seen_by_all || start + NB_PAGE_TOKENS > first_position + 1,
                [&](uint32_t i) { return held.keys[key_unit(i)]; },
                [&](uint32_t i) { return held.values[value_unit(i)]; });
        if (page + SLOTS >= end_page)
            continue;
        __syncthreads();
        if (warp == 0)
            fill(head.slot, later);
    }
    uint32_t first_part = piece.first_slot * gridDim.x + blockIdx.x * piece.splits;
    if (piece.splits > 1 &&
        !merge_splits(softmax, own < end, piece, parts + first_part, arrivals + first_part))
        return;

#pragma unroll
    for (uint32_t half = 0; half < 2; half++) {
        uint32_t query = own + lane / 4 + half * 8;
        float factor = __fdividef(1, sum_lanes<4>(softmax.total[half]) +
                                         two_to(sink_score(op, head_of(query)) - softmax.largest[half]));
        float *to = op.output + ((uint64_t)(span.first_token + token_of(query)) * op.heads + head_of(query)) *
                                    op.head_size;
#pragma unroll
        for (uint32_t i = 0; i < WIDTH / 8; i++) {
            uint32_t column = first_column + i * 8 + lane % 4 * 2;
            if (query < end && column < op.head_size)
                (float2 &)to[column] = {softmax.output[i][2 * half] * factor,
                                        softmax.output[i][2 * half + 1] * factor};
        }
    }
}

static uint32_t span_warps(const nb_attention_op &op, const nb_step_shape &shape) {
    return nb_ceil_div(shape.longest_span * (op.heads / op.kv_heads), QUERIES);
}

split_room nb_cuda_prefill_room(const nb_cuda *cuda, const nb_attention_op &op, const nb_step_shape &shape) {
    uint32_t teams = column_ranges(op);
    with_head_size(op,
                   [&](auto size) { teams *= nb_ceil_div(span_warps(op, shape), MAX_WARPS<size.value>); });
    return {teams, 2 * NB_MIN(cuda->processors, MAX_SPLIT_BLOCKS) / teams, 1, MAX_SPLITS};
}

void nb_cuda_prefill_attention(const nb_cuda_job &job) {
    const nb_attention_op &op = job.op->attention;
    const nb_step_shape &shape = job.step->shape;
    split_room room = nb_cuda_prefill_room(job.cuda, op, shape);
    const context_piece *pieces = nb_cuda_pieces(job, room);
    uint32_t blocks_per_span = room.teams / column_ranges(op),
             warps = nb_ceil_div(span_warps(op, shape), blocks_per_span);
    with_head_size(op, [&](auto size) {
        constexpr uint32_t SIZE = size.value;
        launch(job.cuda, pieces ? attend_many<SIZE, true> : attend_many<SIZE, false>,
               dim3(room.teams, pieces ? job.plan.pieces : shape.spans),
               {warps * WARP, sizeof(prefill_memory<SIZE>)}, op, *job.step, blocks_per_span, pieces,
               (split_sums<SIZE> *)job.workspace, job.cuda->arrivals);
    });
}

uint64_t nb_cuda_prefill_attention_workspace() {
    return MAX_CONTEXT_PARTS * NB_MAX(sizeof(split_sums<64>), sizeof(split_sums<NB_MAX_HEAD_SIZE>));
}
