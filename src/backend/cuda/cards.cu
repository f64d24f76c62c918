#include "backend/cuda/cards.cuh"

extern "C" {
#include "backend/nvidia.h"
}

#include <stdio.h>
#include <stdlib.h>

constexpr int BUILT_ARCHITECTURES[] = {__CUDA_ARCH_LIST__}; /* ascending, with 800 for 8.0 */
constexpr int MAX_CARDS = 64;
/* CUDA lists the fastest card first, so a later one must have this much more free: more than a context. */
constexpr uint64_t CLEAR_LEAD_BYTES = 1 << 30;

static nb_status refuse_driver(int needed) {
    int version = 0;
    cudaDriverGetVersion(&version);
    if (!version)
        return NB_FAIL(NB_ERROR_DEVICE, "there is no NVIDIA driver; install it");
    return NB_FAIL(NB_ERROR_DEVICE,
                   "the NVIDIA driver is for CUDA %d.%d, and this build needs %d.%d; update the driver",
                   version / 1000, version % 1000 / 10, needed / 1000, needed % 1000 / 10);
}

nb_status nb_cuda_check_start(cudaError_t error) {
    nb_status status = nb_cuda_check(error);
    switch (error) {
    /* Compiled code runs on any driver of its major version. PTX needs a driver as new as its compiler. */
    case cudaErrorInsufficientDriver: return refuse_driver(CUDART_VERSION / 1000 * 1000);
    case cudaErrorUnsupportedPtxVersion: return refuse_driver(CUDART_VERSION);
    case cudaErrorSystemDriverMismatch:
        return NB_FAIL(status,
                       "the NVIDIA driver's library and kernel module differ; reboot after an update");
    case cudaErrorNoKernelImageForDevice:
        return NB_FAIL(status, "this build has no code for it; add it to CMAKE_CUDA_ARCHITECTURES");
    default: return status;
    }
}

static nb_status try_card(int ordinal, nb_cuda_opener *open, void **state, char *description) {
    cudaDeviceProp card;
    NB_TRY(nb_cuda_check_start(cudaGetDeviceProperties(&card, ordinal)));
    constexpr int least = BUILT_ARCHITECTURES[0];
    if (card.major * 100 + card.minor * 10 < least)
        return NB_FAIL(NB_ERROR_DEVICE,
                       "%s has compute capability %d.%d, below %d.%d, so only webgpu can use it", card.name,
                       card.major, card.minor, least / 100, least % 100 / 10);
    nb_status status = open(ordinal, &card, state, description);
    if (status == NB_ERROR_MEMORY)
        return NB_FAIL(status, "%s is too full to start on; nvidia-smi shows what holds its memory",
                       card.name);
    if (status != NB_OK)
        nb_prefix_error("%s", card.name);
    return status;
}

/* The host program's own card comes before all, since it may pass pointers into it. */
static uint64_t merit(int ordinal) {
    if (ordinal == nb_nvidia_current_card())
        return UINT64_MAX;
    char bus_id[32];
    return cudaDeviceGetPCIBusId(bus_id, sizeof bus_id, ordinal) == cudaSuccess ? nb_nvidia_free_bytes(bus_id)
                                                                                : 0;
}

/* If none works, the failure is that of the best. */
static nb_status try_best_first(int count, nb_cuda_opener *open, void **state, char *description) {
    uint64_t merits[MAX_CARDS] = {};
    bool tried[MAX_CARDS] = {};
    for (int i = 0; count > 1 && i < count; i++)
        merits[i] = merit(i);
    nb_status first_status = NB_OK;
    char first_message[NB_MESSAGE_BYTES] = "";
    for (int round = 0; round < count; round++) {
        int best = -1;
        for (int i = 0; i < count; i++)
            if (!tried[i] &&
                (best < 0 || (merits[i] > merits[best] && merits[i] - merits[best] > CLEAR_LEAD_BYTES)))
                best = i;
        tried[best] = true;
        nb_status status = try_card(best, open, state, description);
        if (status == NB_OK)
            return NB_OK;
        if (round == 0) {
            first_status = status;
            snprintf(first_message, sizeof first_message, "%s", nb_error_message());
        }
    }
    return NB_FAIL(first_status, "%s", first_message);
}

static nb_status try_cards(bool takes_best, unsigned long wanted, nb_cuda_opener *open, void **state,
                           char *description) {
    int count = 0;
    NB_TRY(nb_cuda_check_start(cudaGetDeviceCount(&count)));
    if (wanted >= (unsigned long)count)
        return NB_FAIL(NB_ERROR_DEVICE, "the last card is number %d", count - 1);
    return takes_best ? try_best_first(NB_MIN(count, MAX_CARDS), open, state, description)
                      : try_card((int)wanted, open, state, description);
}

nb_status nb_cuda_open_card(const char *variant, nb_cuda_opener *open, void **state, char *description) {
    bool takes_best = variant && strcmp(variant, NB_CUDA_BEST) == 0;
    unsigned long wanted = 0;
    if (variant && !takes_best) {
        char *end;
        wanted = strtoul(variant, &end, 10);
        NB_REQUIRE(end != variant && !*end, "unknown device \"cuda:%s\": give a number, or best", variant);
    }
    nb_status status = try_cards(takes_best, wanted, open, state, description);
    if (status != NB_OK)
        nb_prefix_error("device cuda is not available");
    return status;
}
