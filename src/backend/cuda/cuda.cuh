/* What the CUDA back end's files share. Kernels are chained by programmatic dependent launch on Hopper:
 * each starts while the one before it runs, and must call await_inputs() before it reads or writes
 * anything that an earlier kernel touches. Before that it may read weights, the step buffer, the KV
 * pages and states of earlier steps, and routes that the kernel before it has waited for. */
#ifndef NB_BACKEND_CUDA_CUDA_CUH
#define NB_BACKEND_CUDA_CUDA_CUH

#include <cuda_fp16.h>
#include <cuda_runtime.h>

extern "C" {
#include "backend/backend.h"
#include "base/error.h"
}

#define DEVICE_INLINE static __device__ __forceinline__

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;
/* A kernel splits a sum between blocks only while it has no more of them than this. */
constexpr uint32_t MAX_SPLIT_BLOCKS = 192;
/* But for attention, which picks the longest contexts of any step: see pieces.cu. */
constexpr uint32_t MAX_CONTEXT_PARTS = 4 * MAX_SPLIT_BLOCKS, MAX_PIECES = 1024;
/* Fewer would take less time than merging them. */
constexpr uint32_t MIN_PIECE_PAGES = 16;

/* A share of one span's context. */
struct alignas(16) context_piece {
    uint32_t span;
    uint32_t split, splits; /* no splits for a piece that was not needed */
    uint32_t first_slot;    /* of the span's partial sums, which take one slot for each split */
};

/* The queries that a block of wide_attention.cu takes, and the most such blocks for a KV head. */
constexpr uint32_t WIDE_QUERIES = 128, MAX_WIDE_SPANS = 2048;

/* How a step's attention is shared between blocks. */
struct context_plan {
    uint32_t pieces; /* for the layers with no window; 0 if no span needs more splits than the others */
    uint32_t teams;
    uint32_t wide_spans;   /* 0 if that kernel would be the slower */
    uint32_t wide_sharing; /* query heads for each KV head, in the layers that those are cut for */
};

/* How an attention kernel would share one operation's step. */
struct split_room {
    uint32_t teams;       /* blocks for each piece */
    uint32_t shares;      /* pieces that fill the GPU */
    uint32_t even_splits; /* what each span gets with no plan */
    uint32_t max_splits;
};

/* No kernel that asks for shared memory at launch declares more than this besides. */
constexpr uint32_t STATIC_SHARED_BYTES = 3 << 10;

struct nb_cuda {
    int ordinal;
    int (*get_context)(void **context); /* these two are the driver's */
    int (*set_context)(void *context);
    uint32_t processors;
    uint32_t shared_bytes; /* the most that a block may ask for, beside STATIC_SHARED_BYTES */
    cudaStream_t stream;
    cudaMemPool_t pool;
    bool can_overlap;
    bool has_wide_attention;
    bool overlap_next;      /* false after packing: the next kernel must not read weights early */
    unsigned *arrivals;     /* MAX_CONTEXT_PARTS counters, zero between kernels */
    context_piece *pieces;  /* MAX_PIECES, of the running step */
    nb_span *wide_spans;    /* MAX_WIDE_SPANS, likewise */
    bool took_larger_share; /* of shared memory, in the last multiply_one */
    char *lent;             /* a ring of slots in host memory that kernels can read */
    uint32_t lent_count;
    cudaError_t launch_error;
};

/* One operation of one step. */
struct nb_cuda_job {
    nb_cuda *cuda;
    const nb_op *op;
    const nb_op *previous; /* NULL for the first */
    const nb_step *step;
    uint32_t rows;
    void *workspace;
    context_plan plan;
};

nb_status nb_cuda_check(cudaError_t error);
bool nb_cuda_is_lent(const nb_cuda *cuda, const void *address);
/* Reports and clears launch_error. */
nb_status nb_cuda_launched(nb_cuda *cuda);

uint64_t nb_cuda_workspace_bytes(const nb_op *op, uint32_t rows);
nb_status nb_cuda_run(nb_cuda *cuda, nb_program *program, const nb_step *step);
void nb_cuda_forget(nb_program *program);

bool nb_cuda_supports(nb_layout layout);
uint64_t nb_cuda_packed_bytes(const nb_packed *matrix);
void nb_cuda_pack(nb_cuda *cuda, const nb_rows *source, const nb_packed *matrix);
void nb_cuda_embed(const nb_cuda_job &job);
uint64_t nb_cuda_product_workspace(const nb_op *op, uint32_t rows);
void nb_cuda_product(const nb_cuda_job &job);
void nb_cuda_experts(const nb_cuda_job &job);
void nb_cuda_expand(const nb_cuda_job &job);
void nb_cuda_gather(const nb_cuda_job &job);
void nb_cuda_norm(const nb_cuda_job &job);
void nb_cuda_route(const nb_cuda_job &job);
void nb_cuda_pick_rows(const nb_cuda_job &job);
uint64_t nb_cuda_top_k_workspace(uint32_t rows);
/* Uses the start of the job's workspace. */
void nb_cuda_find_top(const nb_cuda_job &job, const nb_top_op &op, uint32_t count);
void nb_cuda_top_k(const nb_cuda_job &job);
void nb_cuda_logprobs(const nb_cuda_job &job);
uint64_t nb_cuda_sample_workspace(uint32_t rows);
void nb_cuda_sample(const nb_cuda_job &job);
void nb_cuda_angles(const nb_cuda_job &job);
void nb_cuda_rope_store(const nb_cuda_job &job);
/* Sends the pieces to the device, if the step needs any. */
nb_status nb_cuda_plan_contexts(nb_cuda *cuda, const nb_program *program, const nb_step *step,
                                context_plan *plan);
/* NULL if the plan is not for this operation. */
const context_piece *nb_cuda_pieces(const nb_cuda_job &job, const split_room &room);
split_room nb_cuda_decode_room(const nb_cuda *cuda, const nb_attention_op &op, const nb_step_shape &shape);
uint64_t nb_cuda_decode_attention_workspace();
void nb_cuda_decode_attention(const nb_cuda_job &job);
split_room nb_cuda_prefill_room(const nb_cuda *cuda, const nb_attention_op &op, const nb_step_shape &shape);
uint64_t nb_cuda_prefill_attention_workspace();
void nb_cuda_prefill_attention(const nb_cuda_job &job);
bool nb_cuda_has_wide_attention();
/* Adds to the plan, and sends the wide spans to the device, if the step would gain by them. */
nb_status nb_cuda_plan_wide_spans(nb_cuda *cuda, const nb_program *program, const nb_step *step,
                                  context_plan *plan);
bool nb_cuda_attends_wide(const nb_cuda_job &job);
void nb_cuda_wide_attention(const nb_cuda_job &job);
void nb_cuda_gate_attention(const nb_cuda_job &job);
void nb_cuda_decode_delta(const nb_cuda_job &job);
uint64_t nb_cuda_delta_workspace(const nb_delta_op &op, uint32_t rows);
void nb_cuda_prefill_delta(const nb_cuda_job &job);

/* Passes a constant to a generic lambda. */
template <auto VALUE> struct constant { static constexpr auto value = VALUE; };

struct block_size {
    uint32_t threads;
    uint32_t shared_bytes;
    block_size(uint32_t threads, uint32_t shared_bytes = 0) : threads(threads), shared_bytes(shared_bytes) {}
};

/* The first failure is kept in cuda->launch_error. */
template <typename... Parameters, typename... Arguments>
static void launch(nb_cuda *cuda, void (*kernel)(Parameters...), dim3 blocks, block_size block,
                   Arguments... arguments) {
    if (block.shared_bytes) { /* if these fail, so does the launch */
        /* Kernels can only share a processor if they agree on how its memory is divided. */
        cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared);
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, cuda->shared_bytes);
    }
    cudaLaunchAttribute overlap = {};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {blocks,   dim3(block.threads),         block.shared_bytes, cuda->stream,
                                 &overlap, cuda->overlap_next ? 1U : 0U};
    cuda->overlap_next = cuda->can_overlap;
    if (cuda->launch_error == cudaSuccess)
        cuda->launch_error = cudaLaunchKernelEx(&config, kernel, arguments...);
}

#if __CUDA_ARCH__ >= 900
constexpr bool OVERLAPS = true;
#else
constexpr bool OVERLAPS = false;
#endif

DEVICE_INLINE void let_next_kernel_start() {
    if constexpr (OVERLAPS)
        asm volatile("griddepcontrol.launch_dependents;");
}

DEVICE_INLINE void await_inputs() {
    if constexpr (OVERLAPS)
        asm volatile("griddepcontrol.wait;" ::: "memory");
}

/* The same in every lane, in a way that the compiler can see. */
DEVICE_INLINE uint32_t warp_index() {
    return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
}

/* Each of `blocks` blocks calls this after it has written its part of a sum. The last one gets true. */
DEVICE_INLINE bool is_last_to_arrive(unsigned *arrivals, uint32_t blocks) {
    __syncthreads();
    unsigned earlier = 0;
    if (threadIdx.x == 0)
        asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                     : "=r"(earlier)
                     : "l"(arrivals), "r"(blocks - 1)
                     : "memory");
    return __syncthreads_or(earlier == blocks - 1);
}

DEVICE_INLINE void prefetch_line_to_l2(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* A whole warp calls this. */
DEVICE_INLINE void prefetch_to_l2(const void *from, uint32_t bytes) {
    constexpr uint32_t LINE_BYTES = 128;
    for (uint32_t at = threadIdx.x % WARP * LINE_BYTES; at < bytes; at += WARP * LINE_BYTES)
        prefetch_line_to_l2((const char *)from + at);
}

/* The exponent of a value that is not negative, within a range whose powers of two can be inverted. */
DEVICE_INLINE int exponent_of(float value, int min_exponent) {
    return min(max((__float_as_int(value) >> 23) - 127, min_exponent), 126);
}

DEVICE_INLINE float power_of_two(int exponent) {
    return __int_as_float((127 + exponent) << 23);
}

/* For data that is read once. The load stays where it is written, ahead of await_inputs(). */
DEVICE_INLINE uint4 load_once(const void *from) {
    uint4 value;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(from));
    return value;
}

DEVICE_INLINE uint32_t word_of(const uint4 &words, int index) {
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

DEVICE_INLINE uint32_t pack_halves(float low, float high) {
    half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<uint32_t &>(pair);
}

DEVICE_INLINE float2 unpack_halves(uint32_t pair) {
    return __half22float2(reinterpret_cast<half2 &>(pair));
}

DEVICE_INLINE half2 as_halves(uint32_t pair) {
    return reinterpret_cast<half2 &>(pair);
}

/* c += a (16 x 16) * b (16 x 8). With g = lane / 4 and t = lane % 4, a lane holds
 *   a[0], a[2]: row g; a[1], a[3]: row g + 8; two values each, at the same depths as b0 and b1
 *   b0, b1:     column g
 *   c[0], c[1]: row g, columns 2t and 2t + 1; c[2], c[3]: row g + 8 */
DEVICE_INLINE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE_INLINE float sigmoid(float x) {
    return __fdividef(1, 1 + __expf(-x));
}

DEVICE_INLINE float max_or_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

/* Over each run of `LANES` lanes. */
template <int LANES> DEVICE_INLINE float sum_lanes(float value) {
    for (int distance = 1; distance < LANES; distance *= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

template <int LANES> DEVICE_INLINE float max_lanes(float value) {
    for (int distance = 1; distance < LANES; distance *= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

#endif
