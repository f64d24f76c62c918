/* Attention on tensor cores, for decoding and prefill alike.
 *
 *   keys of a page    [32 tokens][head size]
 *   values of a page  [head size][32 tokens], the tokens in the order in which a lane holds their scores
 *
 * Either way 16 bytes are a lane's B operand for two mma steps, straight from global memory. A block takes
 * 16 query heads that share a KV head, so each page is read once for all of them. Its warps take pages in
 * turn; with few blocks, more blocks join in, and the last to finish merges their sums in a fixed order. */
#include "backend/cuda/cuda.cuh"

#include <float.h>

constexpr uint32_t QUERY_ROWS = 16, ATTENTION_WARPS = 4, MOST_SPLITS = 32;
/* Larger heads are shared between blocks, each of which sums this many columns of the values. */
constexpr uint32_t MOST_COLUMNS = 128;
constexpr float NO_SCORE = -FLT_MAX / 2;

/* A softmax over some of the keys, not yet divided by its total. */
template <uint32_t SIZE> struct alignas(16) partial_softmax {
    float largest[QUERY_ROWS];
    float total[QUERY_ROWS];
    float output[QUERY_ROWS][SIZE + 8]; /* padded against bank conflicts */
};

/* A warp's running softmax. Each lane has two of the 16 rows. */
template <uint32_t SIZE, uint32_t COLUMNS> struct warp_softmax {
    uint32_t queries[SIZE / 16][4];
    uint32_t positions[2];
    float largest[2] = {NO_SCORE, NO_SCORE};
    float total[2] = {};
    float output[COLUMNS / 8][4] = {};

    __device__ __forceinline__ void load_query(uint32_t half, const float *query, uint32_t size,
                                               uint32_t lane) {
#pragma unroll
        for (uint32_t pair = 0; pair < SIZE / 8; pair++) {
            uint32_t column = pair / 4 * 32 + lane % 4 * 8 + pair % 4 * 2;
            float2 x = column < size ? *(const float2 *)(query + column) : float2{};
            queries[pair / 2][half + pair % 2 * 2] =
                pack_halves(nb_clamp_to_half(x.x), nb_clamp_to_half(x.y));
        }
    }

    __device__ __forceinline__ void add_page(const nb_attention_op &op, const uint16_t *page,
                                             uint32_t first_key, uint32_t first_column, uint32_t lane) {
        const uint4 *keys = (const uint4 *)(page + lane / 4 * SIZE) + lane % 4;
        const uint4 *values = (const uint4 *)(page + NB_PAGE_TOKENS * (SIZE + first_column)) + lane;
        float scores[4][4] = {};
#pragma unroll
        for (uint32_t chunk = 0; chunk < SIZE / 32; chunk++) {
#pragma unroll
            for (uint32_t j = 0; j < 4; j++) {
                uint4 b = keys[j * SIZE + chunk * 4];
                mma(scores[j], queries[2 * chunk], b.x, b.y);
                mma(scores[j], queries[2 * chunk + 1], b.z, b.w);
            }
        }
        uint32_t weights[2][4];
        float keep[2];
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            uint32_t oldest = nb_first_key(&op, positions[half]);
            float most = largest[half], row[8];
#pragma unroll
            for (uint32_t i = 0; i < 8; i++) {
                uint32_t key = first_key + i / 2 * 8 + lane % 4 * 2 + i % 2;
                row[i] = key < oldest || key > positions[half] ? -INFINITY
                                                               : scores[i / 2][half * 2 + i % 2] * op.scale;
                most = fmaxf(most, row[i]);
            }
            most = max_lanes<4>(most);
            keep[half] = __expf(largest[half] - most);
            largest[half] = most;
            total[half] *= keep[half];
#pragma unroll
            for (uint32_t j = 0; j < 4; j++) {
                uint32_t pair = pack_halves(__expf(row[2 * j] - most), __expf(row[2 * j + 1] - most));
                weights[j / 2][half + j % 2 * 2] = pair;
                total[half] += unpack_halves(pair).x + unpack_halves(pair).y;
            }
        }
#pragma unroll
        for (uint32_t tile = 0; tile < COLUMNS / 8; tile++) {
            uint4 b = values[tile * WARP];
#pragma unroll
            for (uint32_t c = 0; c < 4; c++)
                output[tile][c] *= keep[c / 2];
            mma(output[tile], weights[0], b.x, b.y);
            mma(output[tile], weights[1], b.z, b.w);
        }
    }

    /* Every warp of the block calls this. */
    __device__ __forceinline__ void merge_into(partial_softmax<COLUMNS> &merged, uint32_t warp,
                                               uint32_t lane) {
        __shared__ float warp_largest[ATTENTION_WARPS][QUERY_ROWS];
        for (uint32_t half = 0; lane % 4 == 0 && half < 2; half++)
            warp_largest[warp][lane / 4 + half * 8] = half ? largest[1] : largest[0];
        __syncthreads();
        float most[2] = {NO_SCORE, NO_SCORE}, factor[2];
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            for (uint32_t other = 0; other < ATTENTION_WARPS; other++)
                most[half] = fmaxf(most[half], warp_largest[other][lane / 4 + half * 8]);
            factor[half] = __expf(largest[half] - most[half]);
            total[half] = sum_lanes<4>(total[half]) * factor[half];
        }
        for (uint32_t turn = 0; turn < ATTENTION_WARPS; turn++) {
#pragma unroll
            for (uint32_t half = 0; half < 2; half++) {
                uint32_t row = lane / 4 + half * 8;
                if (turn != warp)
                    continue;
                if (lane % 4 == 0) {
                    merged.largest[row] = most[half];
                    merged.total[row] = total[half] + (turn ? merged.total[row] : 0);
                }
#pragma unroll
                for (uint32_t tile = 0; tile < COLUMNS / 8; tile++) {
                    float2 *to = (float2 *)&merged.output[row][tile * 8 + lane % 4 * 2],
                           before = turn ? *to : float2{};
                    *to = make_float2(before.x + output[tile][half * 2] * factor[half],
                                      before.y + output[tile][half * 2 + 1] * factor[half]);
                }
            }
            __syncthreads();
        }
    }
};

/* Publishes this block's sums. The last of `splits` blocks gets true, and the sums of all in `merged`. */
template <uint32_t SIZE>
static __device__ __forceinline__ bool merge_splits(partial_softmax<SIZE> &merged, partial_softmax<SIZE> *all,
                                                    unsigned *arrivals, uint32_t splits, uint32_t rows) {
    __shared__ bool last;
    __shared__ float factors[QUERY_ROWS][MOST_SPLITS];
    uint32_t used =
        (offsetof(partial_softmax<SIZE>, output) + rows * sizeof merged.output[0]) / sizeof(float4);
    for (uint32_t i = threadIdx.x; i < used; i += blockDim.x)
        ((float4 *)&all[blockIdx.z])[i] = ((const float4 *)&merged)[i];
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0)
        last = atomicInc(arrivals, splits - 1) == splits - 1;
    __syncthreads();
    if (!last)
        return false;
    __threadfence();
    static_assert(MOST_SPLITS == WARP, "a lane for each split");
    for (uint32_t row = threadIdx.x / WARP, split = threadIdx.x % WARP; row < rows; row += ATTENTION_WARPS) {
        float largest = split < splits ? __ldcg(&all[split].largest[row]) : NO_SCORE;
        float total = split < splits ? __ldcg(&all[split].total[row]) : 0;
        float most = max_lanes<WARP>(largest);
        factors[row][split] = __expf(largest - most);
        total = sum_lanes<WARP>(total * factors[row][split]);
        if (split == 0) {
            merged.total[row] = total;
            merged.largest[row] = most;
        }
    }
    __syncthreads();
    for (uint32_t i = threadIdx.x * 4; i < rows * SIZE; i += blockDim.x * 4) {
        float4 sum = {};
#pragma unroll 8
        for (uint32_t split = 0; split < splits; split++) {
            float4 x = __ldcg((const float4 *)&all[split].output[i / SIZE][i % SIZE]);
            float factor = factors[i / SIZE][split];
            sum = make_float4(sum.x + x.x * factor, sum.y + x.y * factor, sum.z + x.z * factor,
                              sum.w + x.w * factor);
        }
        *(float4 *)&merged.output[i / SIZE][i % SIZE] = sum;
    }
    __syncthreads();
    return true;
}

/* The grid is (16-row blocks of every span, column ranges of every KV head, splits). */
template <uint32_t SIZE, uint32_t COLUMNS>
static __global__ void __launch_bounds__(ATTENTION_WARPS *WARP)
    attend(nb_attention_op op, nb_step step, uint32_t blocks_per_span, partial_softmax<COLUMNS> *partials,
           unsigned *arrivals) {
    __shared__ partial_softmax<COLUMNS> merged;
    let_next_kernel_start();
    uint32_t lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, sharing = op.heads / op.kv_heads;
    nb_span span = step.spans[blockIdx.x / blocks_per_span];
    uint32_t kv_head = blockIdx.y / (SIZE / COLUMNS), first_column = blockIdx.y % (SIZE / COLUMNS) * COLUMNS;
    uint32_t first = blockIdx.x % blocks_per_span * QUERY_ROWS;
    if (first >= span.tokens * sharing)
        return;
    uint32_t rows = min(span.tokens * sharing - first, QUERY_ROWS);
    auto position_of = [&](uint32_t row) { return span.first_position + (first + row) / sharing; };
    auto head_of = [&](uint32_t row) { return kv_head * sharing + (first + row) % sharing; };
    auto offset_of = [&](uint32_t row) {
        uint64_t token = span.first_token + (first + row) / sharing;
        return (token * op.heads + head_of(row)) * op.head_size;
    };
    uint32_t first_page = nb_first_key(&op, position_of(0)) / NB_PAGE_TOKENS;
    uint32_t end_page = position_of(rows - 1) / NB_PAGE_TOKENS + 1;
    uint32_t splits = min(gridDim.z, (end_page - first_page + ATTENTION_WARPS - 1) / ATTENTION_WARPS);
    if (blockIdx.z >= splits)
        return;
    const uint32_t *pages =
        step.pages + (op.window ? span.page_tables[NB_POOL_WINDOW] : span.page_tables[NB_POOL_FULL]);
    uint32_t page = first_page + blockIdx.z * ATTENTION_WARPS + warp;
    if (page < end_page) { /* earlier tokens' keys and values can be on their way to L2 already */
        const uint16_t *memory = nb_page_keys(&op, pages[page], kv_head);
        for (uint32_t at = lane * 64; at < 2 * NB_PAGE_TOKENS * SIZE; at += WARP * 64)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(memory + at));
    }
    await_inputs();

    warp_softmax<SIZE, COLUMNS> softmax;
#pragma unroll
    for (uint32_t half = 0; half < 2; half++) {
        uint32_t row = min(lane / 4 + half * 8, rows - 1); /* a short block repeats its last query */
        softmax.positions[half] = position_of(row);
        softmax.load_query(half, op.queries + offset_of(row), op.head_size, lane);
    }
    for (; page < end_page; page += splits * ATTENTION_WARPS)
        softmax.add_page(op, nb_page_keys(&op, pages[page], kv_head), page * NB_PAGE_TOKENS, first_column,
                         lane);
    softmax.merge_into(merged, warp, lane);

    uint32_t team = blockIdx.y * gridDim.x + blockIdx.x;
    if (splits > 1 && !merge_splits(merged, partials + team * gridDim.z, arrivals + team, splits, rows))
        return;
    for (uint32_t row = warp; row < rows; row += ATTENTION_WARPS) {
        float total =
            merged.total[row] + (op.sinks ? __expf(op.sinks[head_of(row)] - merged.largest[row]) : 0);
        for (uint32_t column = lane; column < COLUMNS && first_column + column < op.head_size; column += WARP)
            op.output[offset_of(row) + first_column + column] = merged.output[row][column] / total;
    }
}

template <uint32_t SIZE> static void launch_attention(const nb_cuda_job &job) {
    const nb_attention_op &op = job.op->attention;
    uint32_t blocks_per_span =
        nb_ceil_div(job.step->shape.longest_span * (op.heads / op.kv_heads), QUERY_ROWS);
    constexpr uint32_t COLUMNS = NB_MIN(SIZE, MOST_COLUMNS);
    dim3 blocks(blocks_per_span * job.step->shape.spans, op.kv_heads * (SIZE / COLUMNS));
    blocks.z = NB_MAX(NB_MIN(MOST_SPLIT_BLOCKS / ((uint64_t)blocks.x * blocks.y), MOST_SPLITS), 1);
    launch(job.cuda, attend<SIZE, COLUMNS>, blocks, ATTENTION_WARPS * WARP, op, *job.step, blocks_per_span,
           (partial_softmax<COLUMNS> *)job.workspace, job.cuda->arrivals);
}

void nb_cuda_attention(const nb_cuda_job &job) {
    switch (nb_padded_head_size(job.op->attention.head_size)) {
    case 32: launch_attention<32>(job); break;
    case 64: launch_attention<64>(job); break;
    case 128: launch_attention<128>(job); break;
    case 256: launch_attention<256>(job); break;
    default: launch_attention<NB_MAX_HEAD_SIZE>(job); break;
    }
}

uint64_t nb_cuda_attention_workspace() {
    return MOST_SPLIT_BLOCKS * sizeof(partial_softmax<MOST_COLUMNS>);
}
