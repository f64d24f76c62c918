/* Chooses an adapter and opens its device. */
#include "backend/webgpu/gpu.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>

/* So that a byte's place in a binding fits 32 bits, and an offset fits in an address. */
static const uint64_t MAX_BINDING_BYTES = (uint64_t)1 << 30, MAX_BUFFER_BYTES = (uint64_t)1 << 39;

typedef struct settings {
    uint64_t index, buffer, binding, groups;
    bool hardware, visible, no_f16, no_subgroups, slow_unpack;
} settings;

static bool is_word(const char *text, size_t length, const char *word) {
    return length == strlen(word) && strncmp(text, word, length) == 0;
}

static bool read_number(const char *text, size_t length, const char *prefix, uint64_t *number) {
    size_t start = strlen(prefix);
    if (length <= start || strncmp(text, prefix, start) != 0 ||
        strspn(text + start, "0123456789") != length - start)
        return false;
    *number = strtoull(text + start, NULL, 10);
    return true;
}

static nb_status read_settings(const char *text, settings *wanted) {
    *wanted = (settings){.buffer = MAX_BUFFER_BYTES, .binding = MAX_BINDING_BYTES, .groups = UINT32_MAX};
    while (text) {
        size_t length = strcspn(text, ",");
        if (is_word(text, length, "hardware"))
            wanted->hardware = true;
        else if (is_word(text, length, "visible"))
            wanted->visible = true;
        else if (is_word(text, length, "no-f16"))
            wanted->no_f16 = true;
        else if (is_word(text, length, "no-subgroups"))
            wanted->no_subgroups = true;
        else if (is_word(text, length, "slow-unpack"))
            wanted->slow_unpack = true;
        else
            NB_REQUIRE(read_number(text, length, "", &wanted->index) ||
                           read_number(text, length, "buffer=", &wanted->buffer) ||
                           read_number(text, length, "binding=", &wanted->binding) ||
                           read_number(text, length, "groups=", &wanted->groups),
                       "\"%.*s\" is not an adapter's number, hardware, visible, no-f16, no-subgroups, "
                       "slow-unpack, buffer=N, binding=N or groups=N",
                       (int)length, text);
        text = text[length] ? text + length + 1 : NULL;
    }
    NB_REQUIRE(wanted->buffer >= 4096 && wanted->binding >= 4096 && wanted->groups,
               "buffer and binding must be at least 4096, and groups at least 1");
    return NB_OK;
}

static void on_device(WGPURequestDeviceStatus status, WGPUDevice device, WGPUStringView text, void *gpu,
                      void *unused) {
    (void)unused;
    ((nb_webgpu *)gpu)->device = device;
    if (status != WGPURequestDeviceStatus_Success)
        nb_webgpu_record_failure(gpu, "the adapter gave no device", text);
}

static nb_status request_device(nb_webgpu *gpu, WGPUAdapter adapter, const settings *wanted) {
    WGPULimits limits = {0};
    nb_wgpu.AdapterGetLimits(adapter, &limits);
    gpu->buffer_limit = NB_MIN(limits.maxBufferSize, NB_MIN(wanted->buffer, MAX_BUFFER_BYTES));
    uint64_t binding = NB_MIN(limits.maxStorageBufferBindingSize, NB_MIN(wanted->binding, MAX_BINDING_BYTES));
    binding = NB_MIN(binding, nb_webgpu_max_allocation(gpu));
    gpu->binding_limit = binding / NB_WEBGPU_SLOT_BYTES * NB_WEBGPU_SLOT_BYTES;
    gpu->group_limit = (uint32_t)NB_MIN(limits.maxComputeWorkgroupsPerDimension, wanted->groups);
    limits.maxStorageBufferBindingSize = gpu->binding_limit;

    WGPUFeatureName features[2], subgroups = (WGPUFeatureName)WGPUNativeFeature_Subgroup;
    size_t count = 0;
    if ((gpu->has_f16 = !wanted->no_f16 && nb_wgpu.AdapterHasFeature(adapter, WGPUFeatureName_ShaderF16)))
        features[count++] = WGPUFeatureName_ShaderF16;
    if ((gpu->has_subgroups = !wanted->no_subgroups && nb_wgpu.AdapterHasFeature(adapter, subgroups)))
        features[count++] = subgroups;
    gpu->slow_unpack = wanted->slow_unpack;
    WGPUDeviceDescriptor descriptor = {
        .requiredFeatureCount = count, .requiredFeatures = features, .requiredLimits = &limits};
    nb_webgpu_report_failures(gpu, &descriptor);
    WGPURequestDeviceCallbackInfo callback = {NULL, WGPUCallbackMode_AllowSpontaneous, on_device, gpu, NULL};
    nb_wgpu.AdapterRequestDevice(adapter, &descriptor, callback); /* which calls back before it returns */
    NB_TRY(nb_webgpu_status(gpu));
    gpu->queue = nb_wgpu.DeviceGetQueue(gpu->device);
    return NB_OK;
}

static WGPUAdapterType identify(WGPUAdapter adapter, nb_vulkan_name *identity) {
    WGPUAdapterInfo info = {0};
    nb_wgpu.AdapterGetInfo(adapter, &info);
    *identity = (nb_vulkan_name){.vendor_id = info.vendorID, .device_id = info.deviceID};
    snprintf(identity->name, sizeof identity->name, "%.*s", (int)info.device.length, info.device.data);
    nb_wgpu.AdapterInfoFreeMembers(info);
    return info.adapterType;
}

static uint32_t count_twins(const WGPUAdapter *adapters, size_t count, const nb_vulkan_name *identity) {
    uint32_t twins = 0;
    for (size_t i = 0; i < count; i++) {
        nb_vulkan_name other;
        identify(adapters[i], &other);
        twins += nb_vulkan_are_twins(&other, identity);
    }
    return twins;
}

/* Vulkan takes no notice of CUDA_VISIBLE_DEVICES, by which users, Ray and Slurm share out a machine's cards.
 */
static bool is_hidden(const nb_vulkan_name *identity) {
    if (identity->vendor_id != NB_NVIDIA_VENDOR || !nb_nvidia_may_hide())
        return false;
    uint8_t uuid[NB_UUID_BYTES];
    return nb_nvidia_hides_all() || (nb_vulkan_uuid(identity, uuid) && nb_nvidia_hides(uuid));
}

/* Adapters are numbered from the best kind to the worst. */
static nb_status open_adapter(nb_webgpu *gpu, const WGPUAdapter *adapters, size_t count,
                              const settings *wanted) {
    static const WGPUAdapterType kinds[] = {WGPUAdapterType_DiscreteGPU, WGPUAdapterType_IntegratedGPU,
                                            WGPUAdapterType_Unknown, WGPUAdapterType_CPU};
    uint32_t found = 0;
    for (size_t i = 0; i < NB_COUNT(kinds) * count; i++) {
        WGPUAdapterType kind = identify(adapters[i % count], &gpu->card);
        gpu->number = found;
        gpu->is_software = kind == WGPUAdapterType_CPU;
        gpu->is_integrated = kind == WGPUAdapterType_IntegratedGPU;
        if (kind != kinds[i / count] || (gpu->is_software && wanted->hardware) || found++ < wanted->index)
            continue;
        gpu->card.earlier_twins = count_twins(adapters, i % count, &gpu->card);
        if (!wanted->visible || !is_hidden(&gpu->card))
            return request_device(gpu, adapters[i % count], wanted);
    }
    if (found > wanted->index)
        return NB_FAIL(NB_ERROR_DEVICE, "CUDA_VISIBLE_DEVICES hides the adapters that were found");
    if (found)
        return NB_FAIL(NB_ERROR_DEVICE, "the last adapter is number %u", found - 1);
    return NB_FAIL(
        NB_ERROR_DEVICE,
        "no %sadapter was found; install libvulkan1 and the GPU's Vulkan driver (mesa-vulkan-drivers "
        "for AMD and Intel)",
        wanted->hardware ? "hardware " : "");
}

/* Looking for adapters loads every Vulkan driver, which a machine with no GPU's device file can be spared. */
static bool may_have_a_gpu(void) {
    glob_t files;
    bool found =
        glob("/dev/{dri/renderD*,nvidia[0-9]*,dxg,mali*,kgsl*}", GLOB_BRACE | GLOB_NOSORT, NULL, &files) == 0;
    globfree(&files);
    return found;
}

nb_status nb_webgpu_connect(nb_webgpu *gpu, const char *options) {
    settings wanted;
    WGPUInstance instance;
    NB_TRY(read_settings(options, &wanted));
    if (wanted.hardware && !may_have_a_gpu())
        return NB_FAIL(NB_ERROR_DEVICE, "no hardware adapter was found: /dev has no GPU");
    NB_TRY(nb_wgpu_load(&instance));
    /* The call takes no capacity, and a count asked for beforehand may not hold. So there is room for several
     * times as many GPUs as a machine takes, with two drivers each. */
    WGPUAdapter adapters[1024];
    size_t count = nb_wgpu.InstanceEnumerateAdapters(instance, NULL, adapters);
    nb_status status = open_adapter(gpu, adapters, count, &wanted);
    for (size_t i = 0; i < count; i++)
        nb_wgpu.AdapterRelease(adapters[i]);
    return status;
}

nb_status nb_webgpu_free_memory(void *state, nb_free_memory *memory) {
    const nb_webgpu *gpu = state;
    memory->is_hosts = gpu->is_software || gpu->is_integrated;
    if (!gpu->is_software) /* whose heap has a made-up size */
        memory->bytes = nb_vulkan_free_bytes(&gpu->card, nb_webgpu_allocated_bytes(gpu));
    return NB_OK;
}

uint64_t nb_webgpu_max_allocation(const void *state) {
    return ((const nb_webgpu *)state)->buffer_limit - NB_WEBGPU_SLOT_BYTES;
}
