/* What the CUDA back end's files share. Kernels are chained by programmatic dependent launch on Hopper:
 * each starts while the one before it runs, and must call await_inputs() before it reads or writes
 * anything that an earlier kernel touches. Weights and the step buffer may be read before that. */
#ifndef NB_BACKEND_CUDA_CUDA_CUH
#define NB_BACKEND_CUDA_CUDA_CUH

#include <cuda_fp16.h>
#include <cuda_runtime.h>

extern "C" {
#include "backend/backend.h"
#include "base/error.h"
}

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;
/* Attention splits its keys only while it has fewer blocks than this. */
constexpr uint32_t MOST_SPLIT_BLOCKS = 264;

struct nb_cuda {
    int ordinal;
    int processors;
    cudaStream_t stream;
    cudaMemPool_t pool;
    bool can_overlap;
    bool overlap_next;  /* false after packing: the next kernel must not read weights early */
    unsigned *arrivals; /* MOST_SPLIT_BLOCKS counters, zero between kernels */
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
};

nb_status nb_cuda_check(cudaError_t error);
/* Reports and clears launch_error. */
nb_status nb_cuda_launched(nb_cuda *cuda);

uint64_t nb_cuda_workspace_bytes(const nb_op *op, uint32_t rows);
nb_status nb_cuda_run(nb_cuda *cuda, nb_program *program, const nb_step *step);
void nb_cuda_forget(nb_program *program);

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
void nb_cuda_angles(const nb_cuda_job &job);
void nb_cuda_rope_store(const nb_cuda_job &job);
uint64_t nb_cuda_attention_workspace();
void nb_cuda_attention(const nb_cuda_job &job);

/* The first failure is kept in cuda->launch_error. */
template <typename... Parameters, typename... Arguments>
static void launch(nb_cuda *cuda, void (*kernel)(Parameters...), dim3 blocks, unsigned threads,
                   Arguments... arguments) {
    cudaLaunchAttribute overlap = {};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {blocks,       dim3(threads), 0,
                                 cuda->stream, &overlap,      cuda->overlap_next ? 1U : 0U};
    cuda->overlap_next = cuda->can_overlap;
    if (cuda->launch_error == cudaSuccess)
        cuda->launch_error = cudaLaunchKernelEx(&config, kernel, arguments...);
}

static __device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

static __device__ __forceinline__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* For data that is read once: it bypasses L1, and stays where it is written, ahead of await_inputs(). */
static __device__ __forceinline__ uint4 load_once(const void *from) {
    uint4 value;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(from));
    return value;
}

static __device__ __forceinline__ uint32_t word_of(const uint4 &words, int index) {
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

static __device__ __forceinline__ uint32_t pack_halves(float low, float high) {
    half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<uint32_t &>(pair);
}

static __device__ __forceinline__ float2 unpack_halves(uint32_t pair) {
    return __half22float2(reinterpret_cast<half2 &>(pair));
}

/* c += a (16 x 16) * b (16 x 8). With g = lane / 4 and t = lane % 4, a lane holds
 *   a[0], a[2]: row g; a[1], a[3]: row g + 8; two values each, at the same depths as b0 and b1
 *   b0, b1:     column g
 *   c[0], c[1]: row g, columns 2t and 2t + 1; c[2], c[3]: row g + 8 */
static __device__ __forceinline__ void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* Over each run of `LANES` lanes. */
template <int LANES> static __device__ __forceinline__ float sum_lanes(float value) {
    for (int distance = 1; distance < LANES; distance *= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

template <int LANES> static __device__ __forceinline__ float max_lanes(float value) {
    for (int distance = 1; distance < LANES; distance *= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

#endif
