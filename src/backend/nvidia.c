/* The libraries come with the driver. They are never closed, as they start threads of their own. */
#include "backend/nvidia.h"

#include <ctype.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#define VISIBLE "CUDA_VISIBLE_DEVICES"
#define DRIVER "libcuda.so.1"
#define MANAGEMENT "libnvidia-ml.so.1"

enum { CUDA_ERROR_NO_DEVICE = 100 }; /* both libraries give 0 for success */

static void *find(const char *library, const char *function) {
    void *handle = dlopen(library, RTLD_NOW);
    return handle ? dlsym(handle, function) : NULL;
}

bool nb_nvidia_may_hide(void) {
    return getenv(VISIBLE);
}

/* The driver stops reading at the first entry that is neither a number nor a UUID. */
bool nb_nvidia_hides_all(void) {
    const char *visible = getenv(VISIBLE);
    if (!visible)
        return false;
    visible += strspn(visible, " ");
    return !isdigit((unsigned char)*visible) && strncmp(visible, "GPU-", 4) != 0 &&
           strncmp(visible, "MIG-", 4) != 0;
}

/* The variable's numbers are in the driver's own order, so the driver must read it. */
bool nb_nvidia_hides(const uint8_t uuid[NB_UUID_BYTES]) {
    int (*init)(unsigned flags) = find(DRIVER, "cuInit");
    int (*get_card)(int *card, int number) = find(DRIVER, "cuDeviceGet");
    int (*get_uuid)(uint8_t * uuid, int card) = find(DRIVER, "cuDeviceGetUuid");
    if (!init || !get_card || !get_uuid)
        return false;
    int error = init(0);
    if (error)
        return error == CUDA_ERROR_NO_DEVICE;
    uint8_t shown[NB_UUID_BYTES];
    for (int number = 0, card; get_card(&card, number) == 0; number++)
        if (get_uuid(shown, card) == 0 && memcmp(shown, uuid, sizeof shown) == 0)
            return false;
    return true;
}

int nb_nvidia_current_card(void) {
    int (*get_current)(int *card) = find(DRIVER, "cuCtxGetDevice");
    int card;
    return get_current && get_current(&card) == 0 ? card : -1;
}

uint64_t nb_nvidia_free_bytes(const char *bus_id) {
    struct memory {
        uint64_t total, free, used;
    } memory;
    int (*init)(void) = find(MANAGEMENT, "nvmlInit_v2");
    int (*get_card)(const char *bus_id, void **card) = find(MANAGEMENT, "nvmlDeviceGetHandleByPciBusId_v2");
    int (*get_memory)(void *card, struct memory *memory) = find(MANAGEMENT, "nvmlDeviceGetMemoryInfo");
    int (*shut_down)(void) = find(MANAGEMENT, "nvmlShutdown");
    if (!init || !get_card || !get_memory || !shut_down || init() != 0)
        return 0;
    void *card;
    bool known = get_card(bus_id, &card) == 0 && get_memory(card, &memory) == 0;
    shut_down();
    return known ? memory.free : 0;
}
