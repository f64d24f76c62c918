/* The CUDA back end's table: the device, its stream and its memory. The runtime is linked statically and
 * loads the driver itself, so a build with this file starts on a machine that has none. */
#include "backend/cuda/cards.cuh"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

/* Freed memory up to this stays with the pool, so that a call's temporary buffers cost microseconds. */
constexpr uint64_t KEPT_POOL_BYTES = 256 << 20;
/* The least that a card from sm_80 on gives a block. Hopper keeps to it when it tests their code. */
constexpr uint32_t MIN_SHARED_BYTES = 99 << 10;
constexpr uint32_t LENT_SLOTS = 1024;
constexpr uint32_t SCAN_THREADS = 256, SCAN_LOADS = 8;

/* Makes our GPU current for one call, and gives the host program its own context back. The runtime could only
 * give back a device, and would start one on GPU 0 for a thread that had none. */
struct current_device {
    nb_cuda *cuda;
    void *before = nullptr;

    explicit current_device(void *state) : cuda((nb_cuda *)state) {
        cuda->get_context(&before);
        cudaSetDevice(cuda->ordinal);
    }
    ~current_device() {
        cuda->set_context(before);
    }
    nb_cuda *operator->() const {
        return cuda;
    }
};

nb_status nb_cuda_check(cudaError_t error) {
    if (error == cudaSuccess)
        return NB_OK;
    cudaGetLastError();
    return NB_FAIL(error == cudaErrorMemoryAllocation ? NB_ERROR_MEMORY : NB_ERROR_DEVICE, "CUDA: %s",
                   cudaGetErrorString(error));
}

nb_status nb_cuda_launched(nb_cuda *cuda) {
    cudaError_t error = cuda->launch_error;
    cuda->launch_error = cudaSuccess;
    return nb_cuda_check(error);
}

static nb_status allocate(void *state, uint64_t bytes, void **memory) {
    current_device cuda(state);
    nb_status status = nb_cuda_check(bytes > KEPT_POOL_BYTES
                                         ? cudaMalloc(memory, bytes)
                                         : cudaMallocFromPoolAsync(memory, bytes, cuda->pool, cuda->stream));
    size_t free_bytes = 0, total_bytes = 0;
    if (status == NB_ERROR_MEMORY && cudaMemGetInfo(&free_bytes, &total_bytes) == cudaSuccess)
        return NB_FAIL(status, "out of GPU memory: %llu MB are needed, and %zu of %zu MB are free",
                       (unsigned long long)nb_ceil_div(bytes, 1000000), free_bytes / 1000000,
                       total_bytes / 1000000);
    NB_TRY(status);
    return nb_cuda_check(cudaMemsetAsync(*memory, 0, bytes, cuda->stream));
}

static void release(void *state, void *memory, uint64_t bytes) {
    current_device cuda(state);
    if (bytes > KEPT_POOL_BYTES)
        cudaFree(memory);
    else
        cudaFreeAsync(memory, cuda->stream);
}

static nb_status free_memory(void *state, nb_free_memory *memory) {
    current_device cuda(state);
    int is_integrated = 0;
    NB_TRY(nb_cuda_check(cudaDeviceGetAttribute(&is_integrated, cudaDevAttrIntegrated, cuda->ordinal)));
    memory->is_hosts = is_integrated;
    if (is_integrated) /* the driver would count the host's cached files as taken */
        return NB_OK;
    size_t free_bytes = 0, total_bytes = 0;
    uint64_t held = 0, used = 0;
    NB_TRY(nb_cuda_check(cudaStreamSynchronize(cuda->stream))); /* frees take effect in the stream's order */
    NB_TRY(nb_cuda_check(cudaMemGetInfo(&free_bytes, &total_bytes)));
    NB_TRY(nb_cuda_check(cudaMemPoolGetAttribute(cuda->pool, cudaMemPoolAttrReservedMemCurrent, &held)));
    NB_TRY(nb_cuda_check(cudaMemPoolGetAttribute(cuda->pool, cudaMemPoolAttrUsedMemCurrent, &used)));
    memory->bytes = free_bytes + held - used;
    return NB_OK;
}

static nb_status wait(void *state) {
    current_device cuda(state);
    return nb_cuda_check(cudaStreamSynchronize(cuda->stream));
}

static nb_status copy(void *state, void *to, const void *from, uint64_t bytes, bool to_host) {
    current_device cuda(state);
    cudaPointerAttributes source;
    NB_TRY(nb_cuda_check(cudaPointerGetAttributes(&source, from)));
    NB_TRY(nb_cuda_check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cuda->stream)));
    /* The driver has already taken a copy of ordinary host memory, but reads pinned memory later. */
    return to_host || source.type == cudaMemoryTypeHost ? wait(state) : NB_OK;
}

static nb_status lend(void *state, const void *from, uint64_t bytes, const void **address) {
    nb_cuda *cuda = (nb_cuda *)state;
    uint32_t slot = cuda->lent_count++ % LENT_SLOTS;
    if (slot % (LENT_SLOTS / 2) == 0) /* twice a lap, so that a wait always follows a slot's call */
        NB_TRY(wait(state));
    *address = memcpy(cuda->lent + slot * NB_MAX_LENT_BYTES, from, bytes);
    return NB_OK;
}

bool nb_cuda_is_lent(const nb_cuda *cuda, const void *address) {
    return (uintptr_t)address - (uintptr_t)cuda->lent < LENT_SLOTS * NB_MAX_LENT_BYTES;
}

static __global__ void read_all(const uint4 *memory, unsigned *sink) {
    let_next_kernel_start();
    uint4 loaded[SCAN_LOADS];
    for (uint32_t i = 0; i < SCAN_LOADS; i++)
        loaded[i] = load_once(memory + ((uint64_t)blockIdx.x * SCAN_LOADS + i) * SCAN_THREADS + threadIdx.x);
    uint32_t seen = 0;
    for (const uint4 &words : loaded)
        seen |= words.x | words.y | words.z | words.w;
    await_inputs();
    if (seen == 1) /* keeps the loads, and changes nothing */
        atomicOr(sink, 0);
}

static nb_status scan(void *state, const void *memory, uint64_t bytes) {
    current_device cuda(state);
    launch(cuda.cuda, read_all, bytes / (sizeof(uint4) * SCAN_THREADS * SCAN_LOADS), SCAN_THREADS,
           (const uint4 *)memory, cuda->arrivals);
    return nb_cuda_launched(cuda.cuda);
}

static nb_status pack(void *state, const nb_rows *source, const nb_packed *matrix) {
    current_device cuda(state);
    nb_cuda_pack(cuda.cuda, source, matrix);
    return nb_cuda_launched(cuda.cuda);
}

static nb_status run(void *state, nb_program *program, const nb_step *step) {
    current_device cuda(state);
    return nb_cuda_run(cuda.cuda, program, step);
}

static void forget(void *state, nb_program *program) {
    current_device cuda(state);
    nb_cuda_forget(program);
}

static void stop(void *state) {
    current_device cuda(state);
    if (cuda->arrivals)
        cudaFreeAsync(cuda->arrivals, cuda->stream);
    if (cuda->pieces)
        cudaFreeAsync(cuda->pieces, cuda->stream);
    if (cuda->wide_spans)
        cudaFreeAsync(cuda->wide_spans, cuda->stream);
    if (cuda->stream) {
        cudaStreamSynchronize(cuda->stream);
        cudaStreamDestroy(cuda->stream);
    }
    if (cuda->lent)
        cudaFreeHost(cuda->lent);
    if (cuda->pool)
        cudaMemPoolDestroy(cuda->pool);
}

/* A current_device reads the state as it ends, so none may be open here. */
static void close_cuda(void *state) {
    stop(state);
    free(state);
}

static nb_status start(void *state) {
    current_device cuda(state);
    cudaMemPoolProps properties = {};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = cuda->ordinal;
    uint64_t kept = KEPT_POOL_BYTES;
    NB_TRY(nb_cuda_check_start(cudaSetDevice(cuda->ordinal))); /* which makes the context, or cannot */
    NB_TRY(nb_cuda_check(cudaStreamCreateWithFlags(&cuda->stream, cudaStreamNonBlocking)));
    NB_TRY(nb_cuda_check(cudaMemPoolCreate(&cuda->pool, &properties)));
    NB_TRY(nb_cuda_check(cudaMemPoolSetAttribute(cuda->pool, cudaMemPoolAttrReleaseThreshold, &kept)));
    NB_TRY(nb_cuda_check(cudaMallocHost(&cuda->lent, LENT_SLOTS * NB_MAX_LENT_BYTES)));
    NB_TRY(allocate(state, MAX_PIECES * sizeof *cuda->pieces, (void **)&cuda->pieces));
    NB_TRY(allocate(state, MAX_WIDE_SPANS * sizeof *cuda->wide_spans, (void **)&cuda->wide_spans));
    cuda->has_wide_attention = nb_cuda_has_wide_attention();
    return allocate(state, MAX_CONTEXT_PARTS * sizeof *cuda->arrivals, (void **)&cuda->arrivals);
}

static nb_status open_card(int ordinal, const cudaDeviceProp *card, void **state, char *description) {
    nb_cuda *cuda = (nb_cuda *)calloc(1, sizeof *cuda);
    if (!cuda)
        return NB_FAIL_MEMORY();
    cuda->ordinal = ordinal;
    void *driver =
        dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD); /* the runtime has loaded it, and keeps it */
    cuda->get_context = (int (*)(void **))dlsym(driver, "cuCtxGetCurrent");
    cuda->set_context = (int (*)(void *))dlsym(driver, "cuCtxSetCurrent");
    if (!cuda->get_context || !cuda->set_context) {
        free(cuda);
        return NB_FAIL(NB_ERROR_DEVICE, "the NVIDIA driver is not libcuda.so.1");
    }
    cuda->processors = card->multiProcessorCount;
    nb_status status = start(cuda);
    /* The code that was loaded decides, not the card: an older target's has no wait in it. */
    cudaFuncAttributes loaded = {};
    if (status == NB_OK) {
        current_device current(cuda);
        status = nb_cuda_check_start(cudaFuncGetAttributes(&loaded, read_all));
    }
    if (status != NB_OK) {
        close_cuda(cuda);
        return status;
    }
    cuda->can_overlap = loaded.ptxVersion >= 90;
    bool stands_in = card->major == 9 && !cuda->can_overlap;
    cuda->shared_bytes = (stands_in ? MIN_SHARED_BYTES : card->sharedMemPerBlockOptin) - STATIC_SHARED_BYTES;
    snprintf(description, NB_DESCRIPTION_BYTES, "cuda:%d (%s%s)", ordinal, card->name,
             stands_in ? ", sm_80 code" : "");
    *state = cuda;
    return NB_OK;
}

static nb_status open_cuda(const char *variant, uint32_t, void **state, char *description) {
    return nb_cuda_open_card(variant, open_card, state, description);
}

const nb_backend nb_cuda_backend = {
    .name = "cuda",
    .uses_host_memory = false,
    .automatic_variant = NB_CUDA_BEST,
    .open = open_cuda,
    .close = close_cuda,
    .allocate = allocate,
    .free = release,
    .free_memory = free_memory,
    .copy = copy,
    .lend = lend,
    .wait = wait,
    .scan = scan,
    .supports = nb_cuda_supports,
    .packed_bytes = nb_cuda_packed_bytes,
    .pack = pack,
    .workspace_bytes = nb_cuda_workspace_bytes,
    .run = run,
    .forget = forget,
};
