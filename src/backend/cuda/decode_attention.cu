/* Rotation, the cache's write and attention in one launch, for steps with one token a sequence.
 *
 * A block takes 8 query heads that share a KV head, so each page is read once for all of them. Its warps take
 * pages in turn, and have their first in registers before the queries are ready. The new token's key and
 * value join the softmax from shared memory, so nothing waits for their write. Over a long context more
 * blocks join in, and the last to finish merges their sums in a fixed order. */
#include "backend/cuda/softmax.cuh"

enum { KEY, VALUE, FIRST_QUERY };
constexpr uint32_t QUERIES = 8, WARPS = 4;
/* The last block merges the splits alone, with this many in registers; more would take it longer than they
 * save. */
constexpr uint32_t SPLITS_AT_ONCE = 16, MAX_SPLITS = 2 * SPLITS_AT_ONCE;
/* Merging blocks takes as long as a warp does for this many pages. */
constexpr uint32_t UNSPLIT_PAGES = 2;

/* A softmax over some of the keys, not yet divided by its total. */
template <uint32_t WIDTH> struct alignas(16) partial_softmax {
    float2 largest_and_total[QUERIES];
    float output[QUERIES][WIDTH + 8]; /* padded against bank conflicts */
};

/* The same for four columns of one query. */
struct softmax_run {
    float largest = NO_SCORE, total = 0;
    float4 output = {};

    __device__ __forceinline__ void scale_and_add(float weight, float other_total, float4 x) {
        total += other_total * weight;
        output = {output.x + x.x * weight, output.y + x.y * weight, output.z + x.z * weight,
                  output.w + x.w * weight};
    }

    /* Adds the first `count` parts, and no more than MOST. `at` counts through all queries' columns. */
    template <uint32_t MOST, uint32_t WIDTH>
    __device__ __forceinline__ void add(const partial_softmax<WIDTH> *parts, uint32_t count, uint32_t at) {
        float2 heads[MOST];
        float4 outputs[MOST];
        softmax_run before = *this;
#pragma unroll
        for (uint32_t i = 0; i < MOST; i++) {
            heads[i] = i < count ? parts[i].largest_and_total[at / WIDTH] : float2{NO_SCORE, 0};
            outputs[i] = i < count ? (const float4 &)parts[i].output[at / WIDTH][at % WIDTH] : float4{};
            largest = fmaxf(largest, heads[i].x);
        }
        *this = {largest};
        scale_and_add(two_to(before.largest - largest), before.total, before.output);
#pragma unroll
        for (uint32_t i = 0; i < MOST; i++)
            scale_and_add(two_to(heads[i].x - largest), heads[i].y, outputs[i]);
    }
};

template <uint32_t SIZE> struct decode_memory {
    half_head<SIZE> heads[FIRST_QUERY + QUERIES + 2]; /* two more for a warp's idle lanes */
    partial_softmax<COLUMNS<SIZE>> warps[WARPS];
    float own_scores[QUERIES];
    bool damaged;
};

template <uint32_t SIZE>
DEVICE_INLINE void prepare_heads(const nb_attention_op &op, nb_span span, uint32_t kv_head,
                                 uint32_t first_head, uint32_t queries, decode_memory<SIZE> &memory) {
    constexpr uint32_t LANES = SIZE <= 64 ? 8 : 16;
    uint32_t token = span.first_token;
#pragma unroll 1
    for (uint32_t first = warp_index() * (WARP / LANES); first < FIRST_QUERY + queries;
         first += WARPS * WARP / LANES) {
        uint32_t index = first + threadIdx.x % WARP / LANES;
        head_source source = index < FIRST_QUERY && op.keys
                                 ? cached_head(op, token, kv_head, index == VALUE)
                                 : query_head(op, token, span.first_position,
                                              first_head + min(index - FIRST_QUERY, queries - 1));
        bool damaged = prepare_head<LANES>(op, token, source, memory.heads[index]);
        if (index == VALUE && threadIdx.x % LANES == 0)
            memory.damaged = damaged;
    }
}

template <uint32_t SIZE>
DEVICE_INLINE void score_own_key(const nb_attention_op &op, decode_memory<SIZE> &memory, uint32_t queries) {
    uint32_t lane = threadIdx.x % WARP, query = min(lane / 4, queries - 1);
    float sums[4] = {};
#pragma unroll
    for (uint32_t unit = 0; unit < SIZE / 8; unit += 4) {
        uint4 a = ((const uint4 *)memory.heads[FIRST_QUERY + query].values)[unit + lane % 4];
        uint4 b = ((const uint4 *)memory.heads[KEY].values)[unit + lane % 4];
        mma(sums, {a.x, 0, a.y, 0}, b.x, b.y);
        mma(sums, {a.z, 0, a.w, 0}, b.z, b.w);
    }
    float score = sums[0] * (op.scale * LOG2_E);
    if (lane % 4 == 0)
        memory.own_scores[lane / 4] = op.softcap > 0 ? capped(score, op.softcap * LOG2_E) : score;
}

/* The grid is (each span's blocks of queries, each KV head's column ranges, splits). With `pieces`, those
 * take the place of the spans and the splits. */
template <uint32_t SIZE, bool IN_PIECES>
static __global__ void __launch_bounds__(WARPS *WARP)
    attend_one(const __grid_constant__ nb_attention_op op, nb_step step, uint32_t blocks_per_span,
               const context_piece *pieces, partial_softmax<COLUMNS<SIZE>> *partials, unsigned *arrivals) {
    constexpr uint32_t WIDTH = COLUMNS<SIZE>;
    constexpr bool HOLDS_KEYS = SIZE <= 128;
    using softmax_type = warp_softmax<SIZE, 1>;
    extern __shared__ uint4 shared[];
    auto &memory = *(decode_memory<SIZE> *)shared;
    let_next_kernel_start();
    uint32_t lane = threadIdx.x % WARP, warp = warp_index(), sharing = op.heads / op.kv_heads;
    uint32_t index = blockIdx.x / blocks_per_span;
    context_piece piece =
        IN_PIECES ? pieces[index] : context_piece{index, blockIdx.z, gridDim.z, index * gridDim.z};
    nb_span span = step.spans[piece.span];
    uint32_t kv_head = blockIdx.y / (SIZE / WIDTH), first_column = blockIdx.y % (SIZE / WIDTH) * WIDTH;
    uint32_t first = blockIdx.x % blocks_per_span * QUERIES, queries = min(sharing - first, QUERIES);
    uint32_t first_head = kv_head * sharing + first, position = span.first_position;

    softmax_type softmax;
    softmax.first_key[0] = nb_first_key(&op, position);
    softmax.end_key[0] = position + !op.keys; /* a cache that is another layer's has this token already */
    uint32_t first_page = softmax.first_key[0] / NB_PAGE_TOKENS;
    uint32_t end_page = (softmax.end_key[0] + NB_PAGE_TOKENS - 1) / NB_PAGE_TOKENS,
             rounds = (end_page - first_page + WARPS - 1) / WARPS;
    uint32_t splits = rounds <= UNSPLIT_PAGES ? 1 : min(piece.splits, rounds);
    if (piece.split >= splits || (IN_PIECES && !piece.splits))
        return;
    const uint32_t *pages = page_table(op, step, span);
    uint16_t *own_page = nb_page_keys(&op, pages[position / NB_PAGE_TOKENS], kv_head);
    float *output = op.output + ((uint64_t)span.first_token * op.heads + first_head) * op.head_size;
    if (const float *norm = warp == 0 ? op.query_norm : warp == 1 ? op.key_norm : nullptr)
        prefetch_to_l2(norm, op.head_size * sizeof(float));
    if (!op.keys)
        await_inputs();

    uint32_t page = first_page + piece.split * WARPS + warp, stride = splits * WARPS;
    const uint4 *source;
    uint4 keys[HOLDS_KEYS ? softmax_type::KEY_LOADS : 1], values[softmax_type::VALUE_LOADS];
    auto load_page = [&] {
        source = (const uint4 *)nb_page_keys(&op, pages[page], kv_head);
#pragma unroll
        for (uint32_t i = 0; HOLDS_KEYS && i < softmax_type::KEY_LOADS; i++)
            keys[i] = load_once(source + key_unit(i));
#pragma unroll
        for (uint32_t i = 0; i < softmax_type::VALUE_LOADS; i++)
            values[i] = load_once(source + (SIZE + first_column) * ROW_UNITS + value_unit(i));
        if (page + stride < end_page)
            prefetch_to_l2(nb_page_keys(&op, pages[page + stride], kv_head),
                           2 * NB_PAGE_TOKENS * SIZE * sizeof(half));
    };
    if (page < end_page)
        load_page();
    await_inputs();
    prepare_heads(op, span, kv_head, first_head, queries, memory);
    __syncthreads();

    softmax.load_query(0, memory.heads[FIRST_QUERY + min(lane / 4, queries - 1)]);
    while (page < end_page) {
        softmax.add_page(
            op, page * NB_PAGE_TOKENS, true,
            [&](uint32_t i) {
                if constexpr (HOLDS_KEYS)
                    return keys[i];
                else
                    return source[key_unit(i)];
            },
            [&](uint32_t i) { return values[i]; });
        if ((page += stride) < end_page)
            load_page();
    }
    if (op.keys && first == 0 && piece.split == 0 && threadIdx.x < WIDTH) {
        uint32_t slot = position % NB_PAGE_TOKENS, column = first_column + threadIdx.x;
        store_key(own_page, slot, column, memory.heads[KEY].values[column], memory.damaged);
        store_value<SIZE>(own_page, slot, column, memory.heads[VALUE].values[column], memory.damaged);
    }
    float total = sum_lanes<4>(softmax.total[0]);
    if (lane % 4 == 0)
        memory.warps[warp].largest_and_total[lane / 4] = {softmax.largest[0], total};
#pragma unroll
    for (uint32_t i = 0; i < softmax_type::VALUE_LOADS; i++)
        (float2 &)memory.warps[warp].output[lane / 4][i * 8 + lane % 4 * 2] = {softmax.output[i][0],
                                                                               softmax.output[i][1]};
    if (op.keys && warp == WARPS - 1)
        score_own_key(op, memory, queries);
    __syncthreads();

    uint32_t team = blockIdx.y * blocks_per_span + blockIdx.x % blocks_per_span;
    uint32_t first_part = piece.first_slot * blocks_per_span * gridDim.y + team * piece.splits;
    partials += first_part;
    if (splits > 1) {
        for (uint32_t at = threadIdx.x * 4; at < queries * WIDTH; at += WARPS * WARP * 4) {
            softmax_run run;
            run.add<WARPS>(memory.warps, WARPS, at);
            (float4 &)partials[piece.split].output[at / WIDTH][at % WIDTH] = run.output;
            if (at % WIDTH == 0)
                partials[piece.split].largest_and_total[at / WIDTH] = {run.largest, run.total};
        }
        if (!is_last_to_arrive(arrivals + first_part, splits))
            return;
    }
#pragma unroll 1
    for (uint32_t at = threadIdx.x * 4; at < queries * WIDTH; at += WARPS * WARP * 4) {
        uint32_t query = at / WIDTH, column = first_column + at % WIDTH;
        float sink = sink_score(op, first_head + query);
        const half *own = memory.heads[VALUE].values + column;
        softmax_run run;
        if (op.keys)
            run = {memory.own_scores[query], 1, {own[0], own[1], own[2], own[3]}};
        if (splits == 1)
            run.add<WARPS>(memory.warps, WARPS, at);
#pragma unroll 1
        for (uint32_t split = 0; splits > 1 && split < splits; split += SPLITS_AT_ONCE)
            run.add<SPLITS_AT_ONCE>(partials + split, splits - split, at);
        float factor = __fdividef(1, run.total + two_to(sink - run.largest));
        float2 *to = (float2 *)(output + query * op.head_size + column);
        if (column < op.head_size)
            to[0] = {run.output.x * factor, run.output.y * factor};
        if (column + 2 < op.head_size)
            to[1] = {run.output.z * factor, run.output.w * factor};
    }
}

static uint32_t query_blocks(const nb_attention_op &op) {
    return nb_ceil_div(op.heads / op.kv_heads, QUERIES);
}

split_room nb_cuda_decode_room(const nb_cuda *cuda, const nb_attention_op &op, const nb_step_shape &shape) {
    uint32_t teams = query_blocks(op) * column_ranges(op);
    uint32_t shares = NB_MIN(cuda->processors, MAX_SPLIT_BLOCKS) / teams;
    return {teams, NB_MIN(shares, 2 * MAX_SPLITS), NB_MAX(NB_MIN(shares / shape.spans, MAX_SPLITS), 1),
            MAX_SPLITS};
}

void nb_cuda_decode_attention(const nb_cuda_job &job) {
    const nb_attention_op &op = job.op->attention;
    split_room room = nb_cuda_decode_room(job.cuda, op, job.step->shape);
    const context_piece *pieces = nb_cuda_pieces(job, room);
    dim3 blocks(query_blocks(op) * (pieces ? job.plan.pieces : job.step->shape.spans), column_ranges(op),
                pieces ? 1 : room.even_splits);
    with_head_size(op, [&](auto size) {
        constexpr uint32_t SIZE = size.value;
        launch(job.cuda, pieces ? attend_one<SIZE, true> : attend_one<SIZE, false>, blocks,
               {WARPS * WARP, sizeof(decode_memory<SIZE>)}, op, *job.step, query_blocks(op), pieces,
               (partial_softmax<COLUMNS<SIZE>> *)job.workspace, job.cuda->arrivals);
    });
}

uint64_t nb_cuda_decode_attention_workspace() {
    return MAX_CONTEXT_PARTS * sizeof(partial_softmax<COLUMNS<NB_MAX_HEAD_SIZE>>);
}
