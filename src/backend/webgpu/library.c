#include "backend/webgpu/library.h"

#include "base/error.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

#define ADVICE "install wgpu-native 27 (scripts/get-wgpu.sh), or name its library in NIBBLE_WGPU_LIBRARY"

enum { WGPU_MAJOR_VERSION = 27 };

nb_wgpu_functions nb_wgpu;

static nb_status find_functions(void *library) {
    const char *missing = NULL;
#define FIND(name)                                                                                           \
    if (!(nb_wgpu.name = (__typeof__(nb_wgpu.name))dlsym(library, "wgpu" #name)))                            \
        missing = "wgpu" #name;
    NB_WGPU_FUNCTIONS(FIND)
    if (missing)
        return NB_FAIL(NB_ERROR_DEVICE, "the library lacks %s; " ADVICE, missing);
    uint32_t major = nb_wgpu.GetVersion() >> 24; /* 0 from a build that was not told its version */
    if (major && major != WGPU_MAJOR_VERSION)
        return NB_FAIL(NB_ERROR_DEVICE, "wgpu-native is version %u; " ADVICE, major);
    return NB_OK;
}

static nb_status create_instance(WGPUInstance *instance) {
    const char *named = secure_getenv("NIBBLE_WGPU_LIBRARY");
    void *library = dlopen(named && *named ? named : "libwgpu_native.so", RTLD_NOW);
    if (!library)
        return NB_FAIL(NB_ERROR_DEVICE, "%s; " ADVICE, dlerror());
    NB_TRY(find_functions(library));
    WGPUInstanceExtras extras = {.chain.sType = (WGPUSType)WGPUSType_InstanceExtras,
                                 .backends = WGPUInstanceBackend_Primary,
                                 .flags = WGPUInstanceFlag_DiscardHalLabels};
    *instance = nb_wgpu.CreateInstance(&(WGPUInstanceDescriptor){.nextInChain = &extras.chain});
    return *instance ? NB_OK : NB_FAIL(NB_ERROR_DEVICE, "wgpu-native could not start");
}

nb_status nb_wgpu_load(WGPUInstance *instance) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static WGPUInstance shared;
    pthread_mutex_lock(&lock);
    nb_status status = shared ? NB_OK : create_instance(&shared);
    *instance = shared;
    pthread_mutex_unlock(&lock);
    return status;
}
