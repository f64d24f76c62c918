/* Copies from global to shared memory that run behind the threads, and the barriers that tell when they have
 * landed. Hopper has an engine for them; on older cards the warp's lanes each ask for a part. */
#ifndef NB_BACKEND_CUDA_FETCH_CUH
#define NB_BACKEND_CUDA_FETCH_CUH

#include "backend/cuda/cuda.cuh"

#if __CUDA_ARCH__ >= 900
constexpr uint32_t FETCH_ARRIVALS = 1;
#else
constexpr uint32_t FETCH_ARRIVALS = WARP;
#endif

DEVICE_INLINE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* Between a thread's own writes to shared memory and a fetch that depends on them or replaces them. */
DEVICE_INLINE void fence_before_fetch() {
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

struct barrier {
    uint64_t state;

    /* The block or the warp must synchronise before it uses the barrier. */
    __device__ __forceinline__ void init(uint32_t arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                     : "memory");
        fence_before_fetch();
    }

    __device__ __forceinline__ void arrive() {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

#if __CUDA_ARCH__ >= 900
    /* Arrives, and keeps the round open until copies of this many bytes have landed. */
    __device__ __forceinline__ void expect(uint32_t bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                     "r"(bytes)
                     : "memory");
    }
#endif

    /* Until the barrier's round of this parity has ended. */
    __device__ __forceinline__ void wait(uint32_t parity) {
        asm volatile("{ .reg .pred done; again:\n"
#if __CUDA_ARCH__ >= 900
                     "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
#else
                     "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
#endif
                     "@!done bra again; }" ::"r"(shared_address(this)),
                     "r"(parity)
                     : "memory");
    }
};

/* A place in a ring of slots that each have a barrier. */
struct ring_place {
    uint32_t slot = 0, parity = 0;

    __device__ __forceinline__ void advance(uint32_t slots) {
        if (++slot == slots) {
            slot = 0;
            parity ^= 1;
        }
    }
};

/* Data that is read once leaves L2 first, so that it does not push out inputs and the KV cache. */
DEVICE_INLINE uint64_t cache_policy(bool read_once) {
    uint64_t policy;
    if (read_once)
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else
        asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

#if __CUDA_ARCH__ >= 900
/* One thread's copy, of bytes that `landed` expects. */
DEVICE_INLINE void copy_in_bulk(void *to, const void *from, uint32_t bytes, barrier *landed) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(landed))
        : "memory");
}
#endif

/* A whole warp calls this, with multiples of 16 bytes. It makes FETCH_ARRIVALS arrivals at `landed`. */
DEVICE_INLINE void fetch(void *to, const void *from, uint32_t bytes, barrier *landed, uint64_t policy) {
#if __CUDA_ARCH__ >= 900
    asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff;\n"
                 "@chosen mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
                 "@chosen cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], %4; }" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(landed)), "l"(policy)
                 : "memory");
#else
    /* With no policy: given one, CUDA 13.0 turns this PTX into illegal instructions for later cards. */
    for (uint32_t at = threadIdx.x % WARP * 16; at < bytes; at += WARP * 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to) + at),
                     "l"((const char *)from + at)
                     : "memory");
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(landed)) : "memory");
#endif
}

#endif
