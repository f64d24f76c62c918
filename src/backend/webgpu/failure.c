/* Takes wgpu's reports of failure. Most of wgpu-native's calls make one, but four abort instead: QueueSubmit,
 * DevicePoll, BufferGetConstMappedRange, and DeviceRelease, which polls. So a failure stays, the first three
 * are called only after nb_webgpu_check, and a lost device is never released. */
#include "backend/webgpu/gpu.h"

#include <ctype.h>
#include <stdio.h>

/* wgpu's messages run over several lines. */
static void join_lines(WGPUStringView text, char *line, size_t size) {
    size_t used = 0;
    for (size_t i = 0; text.data && i < text.length && text.data[i] && used + 1 < size; i++) {
        char next = isspace((unsigned char)text.data[i]) ? ' ' : text.data[i];
        if (next != ' ' || (used && line[used - 1] != ' '))
            line[used++] = next;
    }
    line[used - (used && line[used - 1] == ' ')] = 0;
}

/* The words decide, because wgpu-native 27 calls a loss and a lack of memory validation errors. */
void nb_webgpu_record_failure(nb_webgpu *gpu, const char *what, WGPUStringView text) {
    if (gpu->failure != NB_OK)
        return;
    char cause[NB_WEBGPU_MESSAGE_BYTES * 3 / 4];
    join_lines(text, cause, sizeof cause);
    gpu->lost = strcasestr(cause, "device is lost") || strcasestr(cause, "device lost");
    bool full = strcasestr(cause, "not enough memory") || strcasestr(cause, "out of memory");
    gpu->failure = full ? NB_ERROR_MEMORY : NB_ERROR_DEVICE;
    if (gpu->lost || full)
        snprintf(gpu->message, sizeof gpu->message, "the WebGPU device %s, and must be opened again",
                 full ? "ran out of memory" : "was lost");
    else
        snprintf(gpu->message, sizeof gpu->message, "%s: %s", what, cause);
}

static void on_error(const WGPUDevice *device, WGPUErrorType type, WGPUStringView text, void *gpu,
                     void *unused) {
    (void)device, (void)type, (void)unused;
    nb_webgpu_record_failure(gpu, "WebGPU failed", text);
}

static void on_loss(const WGPUDevice *device, WGPUDeviceLostReason reason, WGPUStringView text, void *gpu,
                    void *unused) {
    (void)device, (void)reason, (void)unused;
    nb_webgpu_record_failure(gpu, "the WebGPU device was lost", text);
    ((nb_webgpu *)gpu)->lost = true;
}

void nb_webgpu_report_failures(nb_webgpu *gpu, WGPUDeviceDescriptor *descriptor) {
    descriptor->uncapturedErrorCallbackInfo = (WGPUUncapturedErrorCallbackInfo){NULL, on_error, gpu, NULL};
    descriptor->deviceLostCallbackInfo =
        (WGPUDeviceLostCallbackInfo){NULL, WGPUCallbackMode_AllowSpontaneous, on_loss, gpu, NULL};
}

nb_status nb_webgpu_status(const nb_webgpu *gpu) {
    return gpu->failure == NB_OK ? NB_OK : NB_FAIL(gpu->failure, "%s", gpu->message);
}

/* wgpu-native tells of a loss only as the failure of some call. The cheapest is a write of nothing. */
nb_status nb_webgpu_check(nb_webgpu *gpu) {
    if (gpu->failure == NB_OK)
        nb_wgpu.QueueWriteBuffer(gpu->queue, gpu->parameters.buffer, 0, "", 0);
    return nb_webgpu_status(gpu);
}
