/* Rotation, the KV cache's writes, and attention on tensor cores, for decoding and prefill alike.
 *
 *   keys of a page    [32 tokens][head size]
 *   values of a page  [head size][32 tokens], the tokens in the order in which a lane holds their scores
 *
 * Either way 16 bytes are a lane's B operand for two mma steps, straight from global memory. A block takes
 * 16 query heads that share a KV head, so each page is read once for all of them. Its warps take pages in
 * turn; with few blocks, more blocks join in, and the last to finish merges their sums in a fixed order. */
#include "backend/cuda/cuda.cuh"

#include <float.h>

constexpr uint32_t QUERY_ROWS = 16, ATTENTION_WARPS = 4, MOST_SPLITS = 32, ROPE_THREADS = 256;
constexpr float NO_SCORE = -FLT_MAX / 2;

static __global__ void compute_angles(nb_angles_op op, const nb_step_token *tokens) {
    let_next_kernel_start();
    await_inputs();
    float *pair = op.output + (blockIdx.x * op.pairs + threadIdx.x) * 2;
    sincosf((float)tokens[blockIdx.x].position * op.frequencies[threadIdx.x], &pair[1], &pair[0]);
}

void nb_cuda_angles(const nb_cuda_job &job) {
    launch(job.cuda, compute_angles, job.rows, job.op->angles.pairs, job.op->angles, job.step->tokens);
}

/* A thread for each pair of the query heads, and then of the KV heads. */
static __global__ void rotate_and_store(nb_attention_op op, const nb_step_token *tokens) {
    let_next_kernel_start();
    uint64_t row = blockIdx.x;
    nb_step_token token = tokens[row];
    uint32_t item = (blockIdx.y * ROPE_THREADS + threadIdx.x) * 2, head = item / op.head_size,
             i = item % op.head_size;
    await_inputs();
    if (head >= op.heads + op.kv_heads)
        return;
    float2 angle = *(const float2 *)(op.angles + row * op.head_size + i);
    auto rotate = [&](float2 x) {
        return make_float2(x.x * angle.x - x.y * angle.y, x.x * angle.y + x.y * angle.x);
    };
    if (head < op.heads) {
        float2 *query = (float2 *)(op.queries + row * op.heads * op.head_size + item);
        *query = rotate(*query);
        return;
    }
    head -= op.heads;
    uint64_t at = (row * op.kv_heads + head) * op.head_size + i;
    float2 key = rotate(*(const float2 *)(op.keys + at)), value = *(const float2 *)(op.values + at);
    uint32_t padded = nb_padded_head_size(op.head_size), slot = token.position % NB_PAGE_TOKENS;
    uint16_t *keys = nb_page_keys(&op, token.page, head);
    half *values = (half *)keys + NB_PAGE_TOKENS * padded + slot % 8 / 2 * 8 + slot / 8 * 2 + slot % 2;
    *(uint32_t *)(keys + slot * padded + i) = pack_halves(nb_clamp_to_half(key.x), nb_clamp_to_half(key.y));
    values[i * NB_PAGE_TOKENS] = __float2half_rn(nb_clamp_to_half(value.x));
    values[(i + 1) * NB_PAGE_TOKENS] = __float2half_rn(nb_clamp_to_half(value.y));
}

void nb_cuda_rope_store(const nb_cuda_job &job) {
    const nb_attention_op &op = job.op->attention;
    dim3 blocks(job.rows, nb_ceil_div((op.heads + op.kv_heads) * op.head_size / 2, ROPE_THREADS));
    launch(job.cuda, rotate_and_store, blocks, ROPE_THREADS, op, job.step->tokens);
}

/* A softmax over some of the keys, not yet divided by its total. */
template <uint32_t SIZE> struct alignas(16) partial_softmax {
    float largest[QUERY_ROWS];
    float total[QUERY_ROWS];
    float output[QUERY_ROWS][SIZE + 8]; /* padded against bank conflicts */
};

/* A warp's running softmax. Each lane has two of the 16 rows. */
template <uint32_t SIZE> struct warp_softmax {
    uint32_t queries[SIZE / 16][4];
    uint32_t positions[2];
    float largest[2] = {NO_SCORE, NO_SCORE};
    float total[2] = {};
    float output[SIZE / 8][4] = {};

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
                                             uint32_t first_key, uint32_t lane) {
        const uint4 *keys = (const uint4 *)(page + lane / 4 * SIZE) + lane % 4;
        const uint4 *values = (const uint4 *)(page + NB_PAGE_TOKENS * SIZE) + lane;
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
        for (uint32_t tile = 0; tile < SIZE / 8; tile++) {
            uint4 b = values[tile * WARP];
#pragma unroll
            for (uint32_t c = 0; c < 4; c++)
                output[tile][c] *= keep[c / 2];
            mma(output[tile], weights[0], b.x, b.y);
            mma(output[tile], weights[1], b.z, b.w);
        }
    }

    /* Every warp of the block calls this. */
    __device__ __forceinline__ void merge_into(partial_softmax<SIZE> &merged, uint32_t warp, uint32_t lane) {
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
                for (uint32_t tile = 0; tile < SIZE / 8; tile++) {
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
        factors[row][split] = __expf(largest - max_lanes<WARP>(largest));
        total = sum_lanes<WARP>(total * factors[row][split]);
        if (split == 0)
            merged.total[row] = total;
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

/* The grid is (16-row blocks of every span, KV heads, splits). */
template <uint32_t SIZE>
static __global__ void __launch_bounds__(ATTENTION_WARPS *WARP)
    attend(nb_attention_op op, nb_step step, uint32_t blocks_per_span, partial_softmax<SIZE> *partials,
           unsigned *arrivals) {
    __shared__ partial_softmax<SIZE> merged;
    let_next_kernel_start();
    uint32_t lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, sharing = op.heads / op.kv_heads;
    nb_span span = step.spans[blockIdx.x / blocks_per_span];
    uint32_t first = blockIdx.x % blocks_per_span * QUERY_ROWS;
    if (first >= span.tokens * sharing)
        return;
    uint32_t rows = min(span.tokens * sharing - first, QUERY_ROWS);
    auto position_of = [&](uint32_t row) { return span.first_position + (first + row) / sharing; };
    auto offset_of = [&](uint32_t row) {
        uint64_t token = span.first_token + (first + row) / sharing;
        return (token * op.heads + blockIdx.y * sharing + (first + row) % sharing) * op.head_size;
    };
    uint32_t first_page = nb_first_key(&op, position_of(0)) / NB_PAGE_TOKENS;
    uint32_t end_page = position_of(rows - 1) / NB_PAGE_TOKENS + 1;
    uint32_t splits = min(gridDim.z, (end_page - first_page + ATTENTION_WARPS - 1) / ATTENTION_WARPS);
    if (blockIdx.z >= splits)
        return;
    const uint32_t *pages = step.pages + span.page_table;
    uint32_t page = first_page + blockIdx.z * ATTENTION_WARPS + warp;
    if (page < end_page) { /* earlier tokens' keys and values can be on their way to L2 already */
        const uint16_t *memory = nb_page_keys(&op, pages[page], blockIdx.y);
        for (uint32_t at = lane * 64; at < 2 * NB_PAGE_TOKENS * SIZE; at += WARP * 64)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(memory + at));
    }
    await_inputs();

    warp_softmax<SIZE> softmax;
#pragma unroll
    for (uint32_t half = 0; half < 2; half++) {
        uint32_t row = min(lane / 4 + half * 8, rows - 1); /* a short block repeats its last query */
        softmax.positions[half] = position_of(row);
        softmax.load_query(half, op.queries + offset_of(row), op.head_size, lane);
    }
    for (; page < end_page; page += splits * ATTENTION_WARPS)
        softmax.add_page(op, nb_page_keys(&op, pages[page], blockIdx.y), page * NB_PAGE_TOKENS, lane);
    softmax.merge_into(merged, warp, lane);

    uint32_t team = blockIdx.y * gridDim.x + blockIdx.x;
    if (splits > 1 && !merge_splits(merged, partials + team * gridDim.z, arrivals + team, splits, rows))
        return;
    for (uint32_t row = warp; row < rows; row += ATTENTION_WARPS)
        for (uint32_t column = lane; column < op.head_size; column += WARP)
            op.output[offset_of(row) + column] = merged.output[row][column] / merged.total[row];
}

template <uint32_t SIZE> static void launch_attention(const nb_cuda_job &job) {
    const nb_attention_op &op = job.op->attention;
    uint32_t blocks_per_span =
        nb_ceil_div(job.step->shape.longest_span * (op.heads / op.kv_heads), QUERY_ROWS);
    dim3 blocks(blocks_per_span * job.step->shape.spans, op.kv_heads);
    blocks.z = NB_MAX(NB_MIN(MOST_SPLIT_BLOCKS / ((uint64_t)blocks.x * blocks.y), MOST_SPLITS), 1);
    launch(job.cuda, attend<SIZE>, blocks, ATTENTION_WARPS * WARP, op, *job.step, blocks_per_span,
           (partial_softmax<SIZE> *)job.workspace, job.cuda->arrivals);
}

void nb_cuda_attention(const nb_cuda_job &job) {
    switch (nb_padded_head_size(job.op->attention.head_size)) {
    case 32: launch_attention<32>(job); break;
    case 64: launch_attention<64>(job); break;
    case 128: launch_attention<128>(job); break;
    default: launch_attention<NB_MAX_HEAD_SIZE>(job); break;
    }
}

uint64_t nb_cuda_attention_workspace() {
    return MOST_SPLIT_BLOCKS * sizeof(partial_softmax<NB_MAX_HEAD_SIZE>);
}
