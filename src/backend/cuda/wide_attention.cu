/* Attention for long prompts on Hopper. A block takes a wide span (see wide_spans.cu): up to 128 queries that
 * share a KV head. Its first warp fetches a run of pages at a time, and two teams of four warps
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

/* The output of the widest heads takes so many registers that runs are shorter, and the queries stay in
 * shared memory. */
template <uint32_t SIZE> constexpr bool HOLDS_QUERIES = SIZE <= 128;
template <uint32_t SIZE> constexpr uint32_t RUN_PAGES = HOLDS_QUERIES<SIZE> ? 4 : 2;
template <uint32_t SIZE> constexpr uint32_t RUN_KEYS = RUN_PAGES<SIZE> *NB_PAGE_TOKENS;
template <uint32_t SIZE> constexpr uint32_t SLOTS = SIZE <= 64 ? 4 : 2;

/* As prepare_head leaves them, or in the form of a page's keys. */
template <uint32_t SIZE> union alignas(8 * PAGE_ROW * sizeof(half)) eight_queries {
    half_head<SIZE> heads[8];
    uint4 units[SIZE / PAGE_ROW][8 * ROW_UNITS];
};

template <uint32_t SIZE> struct wide_memory {
    half keys[SLOTS<SIZE>][SIZE / PAGE_ROW][RUN_KEYS<SIZE>][PAGE_ROW];
    half values[SLOTS<SIZE>][RUN_PAGES<SIZE>][SIZE][PAGE_ROW];
    eight_queries<SIZE> queries[WIDE_QUERIES / 8];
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
    constexpr uint32_t RUN_BYTES = RUN_KEYS<SIZE> * SIZE * sizeof(half);
    uint32_t own = threadIdx.x % RUN_PAGES<SIZE>, chunk = threadIdx.x / RUN_PAGES<SIZE>;
    auto page_of = [&](uint32_t run) {
        uint32_t page = min(block.first_page + run * RUN_PAGES<SIZE> + own, block.last_page);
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
                             earlier + SIZE * NB_PAGE_TOKENS, RUN_BYTES / RUN_PAGES<SIZE>, landed);
        }
        earlier = page;
        page = later;
    }
}

/* For wgmma: a swizzle of 64-byte rows, the bytes from eight rows to the next, and the address. */
DEVICE_INLINE uint64_t rows_descriptor(const void *rows, uint64_t stride = 8 * PAGE_ROW * sizeof(half)) {
    constexpr uint64_t SWIZZLE = 2, ADDRESS_MASK = 0x3ffff;
    return SWIZZLE << 62 | stride / 16 << 32 | (shared_address(rows) & ADDRESS_MASK) / 16;
}

/* What a descriptor gains for the i-th 16 values, if the rows go on after `chunk_bytes`. */
DEVICE_INLINE uint32_t step_offset(uint32_t i, uint32_t chunk_bytes) {
    return (i / 2 * chunk_bytes + i % 2 * 16 * sizeof(half)) / 16;
}

/* A warp's 16 queries. A lane has row lane / 4 of each half, as in mma(). */
template <uint32_t SIZE> struct wide_softmax {
    uint32_t queries[SIZE / 16][4]; /* if HOLDS_QUERIES */
    uint64_t team_queries;          /* or else their descriptor */
    float scores[RUN_KEYS<SIZE> / 8][4] = {};
    uint32_t weights[RUN_KEYS<SIZE> / 16][4];
    float output[SIZE / 8][4] = {};
    uint32_t first_key[2], seen_keys[2];
    float largest[2] = {NO_SCORE, NO_SCORE};
    float total[2] = {}; /* of this lane's keys */
    float keep[2];       /* of the output so far */

    __device__ __forceinline__ void take_queries(uint32_t half, eight_queries<SIZE> &eight) {
        uint32_t row = threadIdx.x % WARP / 4, own = threadIdx.x % 4;
        if constexpr (HOLDS_QUERIES<SIZE>) {
#pragma unroll
            for (uint32_t i = 0; i < SIZE / 8; i++)
                queries[i / 2][half + i % 2 * 2] = ((const uint32_t *)eight.heads[row].values)[i * 4 + own];
        } else {
            uint4 units[SIZE / PAGE_ROW];
#pragma unroll
            for (uint32_t i = 0; i < SIZE / PAGE_ROW; i++)
                units[i] = ((const uint4 *)eight.heads[row].values)[i * ROW_UNITS + own];
            __syncwarp();
#pragma unroll
            for (uint32_t i = 0; i < SIZE / PAGE_ROW; i++)
                eight.units[i][unit_place(row, own)] = units[i];
        }
    }

    template <bool ADDS> __device__ __forceinline__ void add_scores(uint32_t step, uint64_t keys) {
        if constexpr (HOLDS_QUERIES<SIZE>)
            wgmma<ADDS>(scores, queries[step], keys);
        else
            wgmma<ADDS>(scores, team_queries + step_offset(step, sizeof(eight_queries<SIZE>::units[0])),
                        keys);
    }

    __device__ __forceinline__ void start_scores(const wide_block<SIZE> &block, uint32_t run) {
        uint64_t keys = rows_descriptor(block.memory.keys[run % SLOTS<SIZE>]);
        start_products();
        add_scores<false>(0, keys);
#pragma unroll
        for (uint32_t i = 1; i < SIZE / 16; i++)
            add_scores<true>(i, keys + step_offset(i, sizeof block.memory.keys[0][0]));
        commit_products();
    }

    __device__ __forceinline__ void start_values(const wide_block<SIZE> &block, uint32_t run) {
        constexpr uint32_t WIDTH = COLUMNS<SIZE>;
        start_products();
#pragma unroll
        for (uint32_t column = 0; column < SIZE; column += WIDTH) {
            uint64_t values = rows_descriptor(block.memory.values[run % SLOTS<SIZE>][0][column]);
#pragma unroll
            for (uint32_t i = 0; i < RUN_KEYS<SIZE> / 16; i++)
                wgmma((float(&)[WIDTH / 8][4]) output[column / 8], weights[i],
                      values + step_offset(i, sizeof block.memory.values[0][0]));
        }
        commit_products();
    }

    __device__ __forceinline__ void cap(float limit) {
#pragma unroll
        for (uint32_t i = 0; i < RUN_KEYS<SIZE> / 2; i++)
            scores[i / 4][i % 4] = capped(scores[i / 4][i % 4], limit);
    }

    __device__ __forceinline__ void mask(uint32_t start) {
#pragma unroll
        for (uint32_t i = 0; i < RUN_KEYS<SIZE> / 2; i++) {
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
            for (uint32_t i = 0; i < RUN_KEYS<SIZE> / 4; i++)
                tops[i % 2] = fmaxf(tops[i % 2], scores[i / 2][half * 2 + i % 2]);
            float new_largest = fmaxf(largest[half], max_lanes<4>(fmaxf(tops[0], tops[1])) * scale);
            keep[half] = two_to(largest[half] - new_largest);
            largest[half] = new_largest;
#pragma unroll
            for (uint32_t i = 0; i < RUN_KEYS<SIZE> / 4; i++) {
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
        for (uint32_t i = 0; i < RUN_KEYS<SIZE> / 4; i++)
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

DEVICE_INLINE void synchronise_team(uint32_t team) {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + TEAMS + team), "n"(TEAM_THREADS) : "memory");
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
        uint32_t start = block.first_page * NB_PAGE_TOKENS + run * RUN_KEYS<SIZE>;
        if (block.op.softcap > 0)
            softmax.cap(__fdividef(block.op.softcap, block.op.scale));
        if (start < seen_by_all || start + RUN_KEYS < SIZE >> first_position + 1)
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
#pragma unroll(SIZE <= 128 ? 4 : 2)
    for (uint32_t i = 0; i < WARP_QUERIES; i += WARP / HEAD_LANES) {
        uint32_t query = own + i + lane / HEAD_LANES, token = span.first_token + token_of(query);
        head_source source = query_head(op, token, span.first_position + token_of(query), head_of(query));
        prepare_head<HEAD_LANES>(op, token, source, block.memory.queries[query / 8].heads[query % 8]);
    }
    __syncwarp();
    wide_softmax<SIZE> softmax;
#pragma unroll
    for (uint32_t half = 0; half < 2; half++) {
        uint32_t query = own + lane / 4 + half * 8, position = span.first_position + token_of(query);
        softmax.first_key[half] = nb_first_key(&op, position);
        softmax.seen_keys[half] = position + 1 - softmax.first_key[half];
        softmax.take_queries(half, block.memory.queries[own / 8 + half]);
    }
    uint32_t team = warp / 4;
    if constexpr (!HOLDS_QUERIES<SIZE>) {
        softmax.team_queries =
            rows_descriptor(&block.memory.queries[team * 8], sizeof block.memory.queries[0]);
        fence_before_fetch();
        synchronise_team(team);
    }

    attend_runs(block, team, softmax);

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
                              (last_page - first_page) / RUN_PAGES<SIZE> + 1};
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
    switch (nb_padded_head_size(job.op->attention.head_size)) {
    case 64: launch_wide<64>(job); break;
    case 128: launch_wide<128>(job); break;
    default: launch_wide<256>(job); break;
    }
}
