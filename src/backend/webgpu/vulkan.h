/* Asks Vulkan what WebGPU has no call for. */
#ifndef NB_BACKEND_WEBGPU_VULKAN_H
#define NB_BACKEND_WEBGPU_VULKAN_H

#include "backend/nvidia.h"

#include <string.h>

/* How an adapter is found among Vulkan's physical devices, whose order wgpu keeps. */
typedef struct nb_vulkan_name {
    uint32_t vendor_id, device_id;
    char name[256];
    uint32_t earlier_twins;
} nb_vulkan_name;

static inline bool nb_vulkan_are_twins(const nb_vulkan_name *a, const nb_vulkan_name *b) {
    return a->vendor_id == b->vendor_id && a->device_id == b->device_id && strcmp(a->name, b->name) == 0;
}

/* False if there is no such card. */
bool nb_vulkan_uuid(const nb_vulkan_name *card, uint8_t uuid[NB_UUID_BYTES]);
/* What is left of the budget of the card's own memory. If the driver keeps none, the size less `allocated`.
 * UINT64_MAX if there is no such card. */
uint64_t nb_vulkan_free_bytes(const nb_vulkan_name *card, uint64_t allocated);

#endif
