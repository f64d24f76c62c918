#include "backend/choice.h"

#include "backend/gpu_signs.h"
#include "base/error.h"

#include <stdio.h>

typedef struct candidate {
    const char *name;
    const nb_backend *backend; /* NULL if this build lacks it */
    const char *how_to_build;
    unsigned serves; /* the signs of the GPUs that it can use */
} candidate;

#ifdef NB_WITH_CUDA
#define CUDA_BACKEND (&nb_cuda_backend)
#else
#define CUDA_BACKEND NULL
#endif
#ifdef NB_WITH_WEBGPU
#define WEBGPU_BACKEND (&nb_webgpu_backend)
#else
#define WEBGPU_BACKEND NULL
#endif

/* The best first. "auto" ends at the CPU. */
static const candidate candidates[] = {
    {"cuda", CUDA_BACKEND, "nvcc; install CUDA 12 or later", NB_SIGN_OF_NVIDIA},
    {"webgpu", WEBGPU_BACKEND, "wgpu-native; run scripts/get-wgpu.sh",
     NB_SIGN_OF_NVIDIA | NB_SIGN_OF_OTHER_GPU},
    {"cpu", &nb_cpu_backend, NULL, 0},
    {"reference", &nb_reference_backend, NULL, 0},
};

static nb_status open_one(nb_device *device, const candidate *kind, const char *variant, uint32_t threads) {
    if (!kind->backend)
        return NB_FAIL(NB_ERROR_DEVICE,
                       "device %s is not available: this build was made without %s and build again",
                       kind->name, kind->how_to_build);
    device->backend = kind->backend;
    return kind->backend->open(variant, threads, &device->state, device->description);
}

static nb_status open_best(nb_device *device, uint32_t threads, const char *root) {
    unsigned signs = nb_gpu_signs(root);
    for (const candidate *kind = candidates;; kind++) {
        nb_status status =
            open_one(device, kind, kind->backend ? kind->backend->automatic_variant : NULL, threads);
        if (status == NB_OK || kind->backend == &nb_cpu_backend)
            return status;
        size_t length = strlen(device->passed_over);
        if (signs & kind->serves)
            snprintf(device->passed_over + length, sizeof device->passed_over - length, "%s%s",
                     length ? "; " : "", nb_error_message());
    }
}

nb_status nb_open_backend(nb_device *device, const char *name, uint32_t threads, const char *root) {
    if (!name || strcmp(name, "auto") == 0)
        return open_best(device, threads, root);
    size_t length = strcspn(name, ":");
    for (const candidate *kind = candidates; kind < candidates + NB_COUNT(candidates); kind++)
        if (length == strlen(kind->name) && strncmp(name, kind->name, length) == 0)
            return open_one(device, kind, name[length] ? name + length + 1 : NULL, threads);
    return NB_FAIL(NB_ERROR_ARGUMENT, "unknown device \"%s\": use auto, cpu, cuda, webgpu or reference",
                   name);
}
