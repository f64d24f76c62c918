/* probe_webgpu MODEL: decodes token by token on WebGPU, asking for the two likeliest. Prints a line for each
 * step: its submissions, the pipelines and bind groups that it built, and the bytes that it read back. */
#include "backend/webgpu/library.h"
#include "nibble/engine.h"

#include <stdio.h>

static nb_wgpu_functions real;
static size_t submissions, built, bytes_read;

static void submit(WGPUQueue queue, size_t count, const WGPUCommandBuffer *commands) {
    submissions++;
    real.QueueSubmit(queue, count, commands);
}

static WGPUComputePipeline create_pipeline(WGPUDevice device, const WGPUComputePipelineDescriptor *given) {
    built++;
    return real.DeviceCreateComputePipeline(device, given);
}

static WGPUBindGroup create_bind_group(WGPUDevice device, const WGPUBindGroupDescriptor *given) {
    built++;
    return real.DeviceCreateBindGroup(device, given);
}

static const void *read_range(WGPUBuffer buffer, size_t offset, size_t size) {
    bytes_read += size;
    return real.BufferGetConstMappedRange(buffer, offset, size);
}

int main(int argc, char **argv) {
    nb_model *model = NULL;
    nb_session *session = NULL;
    nb_model_options options = {.size = sizeof options, .device = "webgpu", .type = "keep"};
    nb_status status = nb_model_open(argv[argc - 1], &options, &model);
    if (status == NB_OK)
        status = nb_session_create(model, NULL, &session);
    real = nb_wgpu;
    nb_wgpu.QueueSubmit = submit;
    nb_wgpu.DeviceCreateComputePipeline = create_pipeline;
    nb_wgpu.DeviceCreateBindGroup = create_bind_group;
    nb_wgpu.BufferGetConstMappedRange = read_range;
    for (int32_t token = 0, ids[2]; status == NB_OK && token < 40; token++) {
        float logits[2];
        nb_input input = {0, &token, 1, 1};
        submissions = built = bytes_read = 0;
        status = nb_session_run(session,
                                &(nb_batch){sizeof(nb_batch), &input, 1, NULL, 0, logits, 2, 2, ids, false});
        printf("%zu %zu %zu\n", submissions, built, bytes_read);
    }
    if (status != NB_OK)
        fprintf(stderr, "%s\n", nb_error_message());
    nb_session_free(session);
    nb_model_close(model);
    return status != NB_OK;
}
