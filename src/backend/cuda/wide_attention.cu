/* Attention for long prompts on Hopper. A block takes a wide span (see wide_spans.cu): up to 128 queries that
 * share a KV head. Its first warp fetches a run of four pages at a time, and two teams of four warps
 * multiply:
 *
 *   tensor cores   | team 0: scores, values | team 1: scores, values | team 0 ...
 *   other units    | team 1: softmax        | team 0: softmax        | team 1 ...
 *
 * The teams take turns to start their products, so the tensor cores never wait for a softmax. Pages are
 * stored as wgmma reads them (see kv_page.cuh), so they are copied as they are. */
#include "backend/cuda/softmax.cuh"
#include "backend/cuda/tensor_core.cuh"

constexpr uint32_t TEAM_THREADS = 4 * WARP, TEAMS = 2, THREADS = (1 + TEAMS) * TEAM_THREADS;
constexpr uint32_t RUN_PAGES = WIDE_RUN_KEYS / NB_PAGE_TOKENS;

template <uint32_t SIZE> constexpr uint32_t SLOTS = SIZE <= 64 ? 4 : 2;

template <uint32_t SIZE> struct wide_memory {
    half keys[SLOTS<SIZE>][SIZE / PAGE_ROW][WIDE_RUN_KEYS][PAGE_ROW];
    half values[SLOTS<SIZE>][RUN_PAGES][SIZE][PAGE_ROW];
    half_head<SIZE> queries[WIDE_QUERIES];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr uint32_t WARP_QUERIES = 16, HEAD_LANES = 8;
/* Of a thread that fetches, and of one that multiplies. They share out what the block starts with. */
constexpr uint32_t FEW_REGISTERS = 40, MANY_REGISTERS = 232;
static_assert(FEW_REGISTERS + TEAMS * MANY_REGISTERS == (1 + TEAMS) * (65536 / THREADS / 8 * 8));

/* For the slots of keys, or of values. */
template <uint32_t SIZE> struct slot_barriers {
    barrier landed[SLOTS<SIZE>], left[SLOTS<SIZE>];

    __device__ __forceinline__ void await(uint32_t run) {
        landed[run % SLOTS<SIZE>].wait(run / SLOTS<SIZE> % 2);
    }

    __device__ __forceinline__ void leave(uint32_t run) {
        if (threadIdx.x % WARP == 0)
            left[run % SLOTS<SIZE>].arrive();
    }

    /* Waits until the teams have left the run's slot, and returns the barrier for its copies. */
    __device__ __forceinline__ barrier *claim(uint32_t run, uint32_t bytes) {
        if (run >= SLOTS<SIZE>)
            left[run % SLOTS<SIZE>].wait((run / SLOTS<SIZE> - 1) % 2);
        if (threadIdx.x % WARP == 0)
            landed[run % SLOTS<SIZE>].expect(bytes);
        __syncwarp();
        return &landed[run % SLOTS<SIZE>];
    }
};

/* What a block's warps share. */
template <uint32_t SIZE> struct wide_block {
    const nb_attention_op &op;
    wide_memory<SIZE> &memory;
    slot_barriers<SIZE> &keys, &values;
    nb_span span;
    uint32_t kv_head;
    uint32_t first_page, last_page;
    uint32_t runs; /* of RUN_PAGES */
};

/* A lane copies one page's values, or PAGE_ROW columns of its keys. Past the end, the last page repeats. */
template <uint32_t SIZE>
DEVICE_INLINE void fetch_pages(const wide_block<SIZE> &block, const uint32_t *pages) {
    constexpr uint32_t RUN_BYTES = WIDE_RUN_KEYS * SIZE * sizeof(half);
    uint32_t own = threadIdx.x % RUN_PAGES, chunk = threadIdx.x / RUN_PAGES;
    auto page_of = [&](uint32_t run) {
        uint32_t page = min(block.first_page + run * RUN_PAGES + own, block.last_page);
        return nb_page_keys(&block.op, pages[page], block.kv_head);
    };
    const uint16_t *page = page_of(0), *earlier = nullptr;
    await_inputs();
    for (uint32_t run = 0; run <= block.runs; run++) { /* values are wanted after the next run's keys */
        const uint16_t *later = page_of(run + 1);
        if (run < block.runs) {
            barrier *landed = block.keys.claim(run, RUN_BYTES);
            if (chunk < SIZE / PAGE_ROW)
                copy_in_bulk(block.memory.keys[run % SLOTS<SIZE>][chunk][own * NB_PAGE_TOKENS],
                             page + chunk * NB_PAGE_TOKENS * PAGE_ROW,
                             NB_PAGE_TOKENS * PAGE_ROW * sizeof(half), landed);
        }
        if (run) {
            barrier *landed = block.values.claim(run - 1, RUN_BYTES);
            if (chunk == 0)
                copy_in_bulk(block.memory.values[(run - 1) % SLOTS<SIZE>][own],
                             earlier + SIZE * NB_PAGE_TOKENS, RUN_BYTES / RUN_PAGES, landed);
        }
        earlier = page;
        page = later;
    }
}

/* For wgmma: a swizzle of 64-byte rows, the 16-byte units from eight rows to the next, and the address. */
DEVICE_INLINE uint64_t rows_descriptor(const void *rows) {
    constexpr uint64_t SWIZZLE = 2, STRIDE = 8 * ROW_UNITS, ADDRESS_MASK = 0x3ffff;
    return SWIZZLE << 62 | STRIDE << 32 | (shared_address(rows) & ADDRESS_MASK) / 16;
}

/* A warp's 16 queries. A lane has row lane / 4 of each half, as in mma(). */
template <uint32_t SIZE> struct wide_softmax {
    uint32_t queries[SIZE / 16][4];
    float scores[WIDE_RUN_KEYS / 8][4] = {};
    uint32_t weights[WIDE_RUN_KEYS / 16][4];
    float output[SIZE / 8][4] = {};
    uint32_t first_key[2], seen_keys[2];
    float largest[2] = {NO_SCORE, NO_SCORE};
    float total[2] = {}; /* of this lane's keys */
    float keep[2];       /* of the output so far */

    __device__ __forceinline__ void start_scores(const wide_block<SIZE> &block, uint32_t run) {
        uint64_t keys = rows_descriptor(block.memory.keys[run % SLOTS<SIZE>]);
        start_products();
        wgmma<false>(scores, queries[0], keys);
#pragma unroll
        for (uint32_t i = 1; i < SIZE / 16; i++)
            wgmma(scores, queries[i], keys + (i / 2 * sizeof block.memory.keys[0][0] + i % 2 * 32) / 16);
        commit_products();
    }

    __device__ __forceinline__ void start_values(const wide_block<SIZE> &block, uint32_t run) {
        uint64_t values = rows_descriptor(block.memory.values[run % SLOTS<SIZE>]);
        start_products();
#pragma unroll
        for (uint32_t i = 0; i < WIDE_RUN_KEYS / 16; i++)
            wgmma(output, weights[i], values + (i / 2 * sizeof block.memory.values[0][0] + i % 2 * 32) / 16);
        commit_products();
    }

    __device__ __forceinline__ void mask(uint32_t start) {
#pragma unroll
        for (uint32_t i = 0; i < WIDE_RUN_KEYS / 2; i++) {
            uint32_t half = i / 2 % 2, key = start + threadIdx.x % 4 * 2 + i / 4 * 8 + i % 2;
            if (key - first_key[half] >= seen_keys[half])
                scores[i / 4][i % 4] = -INFINITY;
        }
    }

    /* Turns the scores into powers, in place. */
    __device__ __forceinline__ void raise(float scale) {
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            float tops[2] = {-INFINITY, -INFINITY}, sums[2] = {};
#pragma unroll
            for (uint32_t i = 0; i < WIDE_RUN_KEYS / 4; i++)
                tops[i % 2] = fmaxf(tops[i % 2], scores[i / 2][half * 2 + i % 2]);
            float new_largest = fmaxf(largest[half], max_lanes<4>(fmaxf(tops[0], tops[1])) * scale);
            keep[half] = two_to(largest[half] - new_largest);
            largest[half] = new_largest;
#pragma unroll
            for (uint32_t i = 0; i < WIDE_RUN_KEYS / 4; i++) {
                float &score = scores[i / 2][half * 2 + i % 2];
                score = two_to(fmaf(score, scale, -new_largest));
                sums[i % 2] += score;
            }
            total[half] = fmaf(total[half], keep[half], sums[0] + sums[1]);
        }
    }

    /* No product may be running. */
    __device__ __forceinline__ void take_weights() {
#pragma unroll
        for (uint32_t i = 0; i < WIDE_RUN_KEYS / 4; i++)
            weights[i / 4][i % 4] = pack_halves(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
        if (__any_sync(ALL_LANES, keep[0] != 1 || keep[1] != 1)) {
#pragma unroll
            for (uint32_t i = 0; i < SIZE / 2; i++)
                output[i / 4][i % 4] *= keep[i / 2 % 2];
        }
    }
};

/* Barrier 0 is the whole block's. */
DEVICE_INLINE void await_turn(uint32_t team) {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(TEAMS * TEAM_THREADS) : "memory");
}

DEVICE_INLINE void pass_turn(uint32_t team) {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - team), "n"(TEAMS * TEAM_THREADS) : "memory");
}

template <uint32_t SIZE>
DEVICE_INLINE void attend_runs(const wide_block<SIZE> &block, uint32_t team, wide_softmax<SIZE> &softmax) {
    uint32_t first_position = block.span.first_position;
    uint32_t seen_by_all = nb_first_key(&block.op, first_position + block.span.tokens - 1);
    auto weigh = [&](uint32_t run) {
        block.keys.leave(run);
        uint32_t start = block.first_page * NB_PAGE_TOKENS + run * WIDE_RUN_KEYS;
        if (start < seen_by_all || start + WIDE_RUN_KEYS > first_position + 1)
            softmax.mask(start);
        softmax.raise(block.op.scale * LOG2_E);
    };
    block.keys.await(0);
    softmax.start_scores(block, 0);
    await_products<0>(softmax.scores);
    weigh(0);
    softmax.take_weights();
    if (team == 1)
        pass_turn(team);
#pragma unroll 1
    for (uint32_t run = 1; run < block.runs; run++) {
        block.keys.await(run);
        await_turn(team);
        softmax.start_scores(block, run);
        block.values.await(run - 1);
        softmax.start_values(block, run - 1);
        pass_turn(team);
        await_products<1>(softmax.scores);
        weigh(run);
        await_products<0>(softmax.output);
        block.values.leave(run - 1);
        softmax.take_weights();
    }
    if (team == 0) /* the last turn, which team 1 has passed on */
        await_turn(team);
    block.values.await(block.runs - 1);
    softmax.start_values(block, block.runs - 1);
    await_products<0>(softmax.output);
}

template <uint32_t SIZE> DEVICE_INLINE void attend_queries(const wide_block<SIZE> &block, uint32_t warp) {
    const nb_attention_op &op = block.op;
    const nb_span &span = block.span;
    uint32_t lane = threadIdx.x % WARP, sharing = op.heads / op.kv_heads;
    uint32_t own = warp * WARP_QUERIES, end = span.tokens * sharing;
    auto token_of = [&](uint32_t query) { return min(query, end - 1) / sharing; }; /* the last one repeats */
    auto head_of = [&](uint32_t query) { return block.kv_head * sharing + query % sharing; };
    await_inputs();
#pragma unroll
    for (uint32_t i = 0; i < WARP_QUERIES; i += WARP / HEAD_LANES) {
        uint32_t query = own + i + lane / HEAD_LANES, token = span.first_token + token_of(query);
        head_source source = query_head(op, token, span.first_position + token_of(query), head_of(query));
        prepare_head<HEAD_LANES>(op, token, source, block.memory.queries[query]);
    }
    __syncwarp();
    wide_softmax<SIZE> softmax;
#pragma unroll
    for (uint32_t half = 0; half < 2; half++) {
        uint32_t query = own + lane / 4 + half * 8, position = span.first_position + token_of(query);
        softmax.first_key[half] = nb_first_key(&op, position);
        softmax.seen_keys[half] = position + 1 - softmax.first_key[half];
#pragma unroll
        for (uint32_t i = 0; i < SIZE / 8; i++)
            softmax.queries[i / 2][half + i % 2 * 2] =
                ((const uint32_t *)block.memory.queries[query].values)[i * 4 + lane % 4];
    }

    attend_runs(block, warp / 4, softmax);

#pragma unroll
    for (uint32_t half = 0; half < 2; half++) {
        uint32_t query = own + lane / 4 + half * 8;
        float sink = two_to(sink_score(op, head_of(query)) - softmax.largest[half]);
        float factor = __fdividef(1, sum_lanes<4>(softmax.total[half]) + sink);
        uint64_t token = span.first_token + token_of(query);
        float *to = op.output + (token * op.heads + head_of(query)) * op.head_size;
#pragma unroll
        for (uint32_t i = 0; i < SIZE / 8; i++) {
            uint32_t column = i * 8 + lane % 4 * 2;
            const float *sums = softmax.output[i] + 2 * half;
            if (query < end && column < op.head_size)
                (float2 &)to[column] = {sums[0] * factor, sums[1] * factor};
        }
    }
}

#endif

/* The grid is (KV heads, wide spans). */
template <uint32_t SIZE>
static __global__ void __launch_bounds__(THREADS, 1)
    attend_wide(const __grid_constant__ nb_attention_op op, nb_step step, const nb_span *spans) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(CHUNK_ALIGNMENT) uint8_t shared[];
    __shared__ slot_barriers<SIZE> barriers[2];
    let_next_kernel_start();
    nb_span span = spans[blockIdx.y];
    uint32_t first_page = nb_first_key(&op, span.first_position) / NB_PAGE_TOKENS;
    uint32_t last_page = (span.first_position + span.tokens - 1) / NB_PAGE_TOKENS;
    wide_block<SIZE> block = {op,
                              *(wide_memory<SIZE> *)shared,
                              barriers[0],
                              barriers[1],
                              span,
                              blockIdx.x,
                              first_page,
                              last_page,
                              (last_page - first_page) / RUN_PAGES + 1};
    if (threadIdx.x < 2 * SLOTS<SIZE>) {
        barriers[threadIdx.x % 2].landed[threadIdx.x / 2].init(1);
        barriers[threadIdx.x % 2].left[threadIdx.x / 2].init(TEAMS * TEAM_THREADS / WARP);
    }
    __syncthreads();
    uint32_t warp = warp_index();
    if (warp < 4) { /* four warps give up their registers together, so three of these only idle */
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(FEW_REGISTERS));
        if (warp == 0)
            fetch_pages(block, page_table(op, step, span));
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(MANY_REGISTERS));
        attend_queries(block, warp - 4);
    }
#endif
}

/* Only the code for Hopper has the barriers. */
bool nb_cuda_has_wide_attention() {
    cudaFuncAttributes loaded;
    return cudaFuncGetAttributes(&loaded, attend_wide<64>) == cudaSuccess && loaded.sharedSizeBytes;
}

template <uint32_t SIZE> static void launch_wide(const nb_cuda_job &job) {
    const nb_attention_op &op = job.op->attention;
    launch(job.cuda, attend_wide<SIZE>, dim3(op.kv_heads, job.plan.wide_spans),
           {THREADS, sizeof(wide_memory<SIZE>)}, op, *job.step, job.cuda->wide_spans);
}

void nb_cuda_wide_attention(const nb_cuda_job &job) {
    if (nb_padded_head_size(job.op->attention.head_size) == 64)
        launch_wide<64>(job);
    else
        launch_wide<128>(job);
}
