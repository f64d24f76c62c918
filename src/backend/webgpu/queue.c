/* Turns launches into commands. What changes between steps travels in a ring of parameters, and a binding
 * covers as much of its buffer as it can, so each bind group is made once and serves steps of every shape. */
#include "backend/webgpu/gpu.h"

#include <inttypes.h>

enum { ABSENT = -1 };

typedef struct binding {
    WGPUBuffer buffer;
    uint64_t offset, size;
} binding;

typedef struct bind_key {
    WGPUBindGroupLayout layout;
    binding bindings[NB_WEBGPU_ARRAYS];
} bind_key;

typedef struct known_group {
    bind_key key;
    WGPUBindGroup group;
} known_group;

typedef struct dispatch {
    WGPUComputePipeline pipeline;
    WGPUBindGroup group;
    uint32_t x, y;
} dispatch;

WGPUCommandBuffer nb_webgpu_finish(WGPUCommandEncoder encoder) {
    WGPUCommandBuffer commands = nb_wgpu.CommandEncoderFinish(encoder, NULL);
    nb_wgpu.CommandEncoderRelease(encoder);
    return commands;
}

/* Dispatch i has slots 2i and 2i + 1 of the parameters. */
static WGPUCommandBuffer encode(nb_webgpu *gpu, const nb_buffer *list) {
    WGPUCommandEncoder encoder = nb_wgpu.DeviceCreateCommandEncoder(gpu->device, NULL);
    WGPUComputePassEncoder pass = nb_wgpu.CommandEncoderBeginComputePass(encoder, NULL);
    for (uint32_t i = 0; i < list->length / sizeof(dispatch); i++) {
        const dispatch *next = (const dispatch *)list->data + i;
        uint32_t offsets[] = {2 * i * NB_WEBGPU_SLOT_BYTES, (2 * i + 1) * NB_WEBGPU_SLOT_BYTES};
        nb_wgpu.ComputePassEncoderSetPipeline(pass, next->pipeline);
        nb_wgpu.ComputePassEncoderSetBindGroup(pass, 0, next->group, NB_COUNT(offsets), offsets);
        nb_wgpu.ComputePassEncoderDispatchWorkgroups(pass, next->x, next->y, 1);
    }
    nb_wgpu.ComputePassEncoderEnd(pass);
    nb_wgpu.ComputePassEncoderRelease(pass);
    return nb_webgpu_finish(encoder);
}

static void forget_previous(nb_webgpu *gpu) {
    if (gpu->encoded_ahead)
        nb_wgpu.CommandBufferRelease(gpu->encoded_ahead);
    gpu->encoded_ahead = NULL;
    gpu->previous.length = 0;
}

static void send_ring(nb_webgpu *gpu, nb_webgpu_ring *ring) {
    if (ring->used > ring->sent && gpu->failure == NB_OK)
        nb_wgpu.QueueWriteBuffer(gpu->queue, ring->buffer, ring->sent * sizeof *ring->slots,
                                 ring->slots[ring->sent], (ring->used - ring->sent) * sizeof *ring->slots);
    ring->sent = ring->used;
}

/* Commands run only once, and encoding a step takes a quarter as long as running it. So when a list of
 * dispatches has come twice, it is encoded for a third time while the GPU works. */
nb_status nb_webgpu_submit(nb_webgpu *gpu, WGPUCommandBuffer last) {
    send_ring(gpu, &gpu->parameters);
    send_ring(gpu, &gpu->lent);
    nb_buffer list = gpu->pending;
    bool repeats = list.length && list.length == gpu->previous.length &&
                   memcmp(list.data, gpu->previous.data, list.length) == 0;
    WGPUCommandBuffer commands[2];
    size_t count = 0;
    if (repeats && gpu->encoded_ahead) {
        commands[count++] = gpu->encoded_ahead;
        gpu->encoded_ahead = NULL;
    } else if (list.length) {
        forget_previous(gpu);
        commands[count++] = encode(gpu, &list);
    }
    if (last)
        commands[count++] = last;
    if (nb_webgpu_check(gpu) == NB_OK)
        nb_wgpu.QueueSubmit(gpu->queue, count, commands);
    for (size_t i = 0; i < count; i++)
        nb_wgpu.CommandBufferRelease(commands[i]);
    if (repeats && last)
        gpu->encoded_ahead = encode(gpu, &list);
    if (list.length) {
        gpu->pending = gpu->previous;
        gpu->previous = list;
    }
    gpu->pending.length = gpu->parameters.sent = gpu->parameters.used = 0;
    gpu->unsent_writes = false;
    return nb_webgpu_status(gpu);
}

nb_status nb_webgpu_wait(void *state) {
    nb_webgpu *gpu = state;
    NB_TRY(gpu->pending.length || gpu->unsent_writes ? nb_webgpu_submit(gpu, NULL) : nb_webgpu_check(gpu));
    nb_wgpu.DevicePoll(gpu->device, true, NULL);
    gpu->staged_bytes = gpu->doublings = 0;
    return nb_webgpu_check(gpu);
}

/* Slots are reused only after the whole ring, so a loan outlasts a submission in the middle of its call. */
nb_status nb_webgpu_lend(void *state, const void *from, uint64_t bytes, const void **address) {
    static_assert((int)NB_MAX_LENT_BYTES <= (int)NB_WEBGPU_SLOT_BYTES, "a loan takes one slot");
    nb_webgpu *gpu = state;
    if (gpu->lent.used == NB_WEBGPU_RING_SLOTS) {
        NB_TRY(nb_webgpu_submit(gpu, NULL));
        gpu->lent.sent = gpu->lent.used = 0;
    }
    uint32_t slot = gpu->lent.used++;
    memcpy(gpu->lent.slots[slot], from, bytes);
    *address = (char *)gpu->lent_memory + slot * sizeof *gpu->lent.slots;
    return NB_OK;
}

static nb_status bind_array(nb_webgpu *gpu, const nb_wgsl_array *array, binding *bound, uint32_t *start) {
    nb_webgpu_place place;
    NB_TRY(nb_webgpu_locate(gpu, array->address ? array->address : gpu->placeholder, 0, &place));
    uint64_t size = nb_round_up(place.buffer_bytes, NB_WEBGPU_SLOT_BYTES);
    uint64_t offset =
        size <= gpu->binding_limit ? 0 : place.offset / NB_WEBGPU_SLOT_BYTES * NB_WEBGPU_SLOT_BYTES;
    offset = NB_MIN(offset, size - NB_WEBGPU_SLOT_BYTES); /* wgpu-native aborts on an empty binding */
    *bound = (binding){place.buffer, offset, NB_MIN(size - offset, gpu->binding_limit)};
    *start =
        array->address ? (uint32_t)(place.offset - offset) / nb_wgsl_unit(array->element) : (uint32_t)ABSENT;
    return NB_OK;
}

static nb_buffer *bucket_of(nb_webgpu *gpu, const bind_key *key) {
    uint64_t hash = (uintptr_t)key->layout;
    for (size_t i = 0; i < NB_WEBGPU_ARRAYS; i++)
        hash = (hash ^ (uintptr_t)key->bindings[i].buffer ^ key->bindings[i].offset) * 0x9e3779b97f4a7c15U;
    return &gpu->bind_groups[(hash >> 40) % NB_COUNT(gpu->bind_groups)];
}

static nb_status find_bind_group(nb_webgpu *gpu, const bind_key *key, WGPUBindGroup *group) {
    nb_buffer *bucket = bucket_of(gpu, key);
    for (size_t at = 0; at < bucket->length; at += sizeof(known_group)) {
        const known_group *known = (const known_group *)(bucket->data + at);
        if (memcmp(&known->key, key, sizeof *key) == 0) {
            *group = known->group;
            return NB_OK;
        }
    }
    WGPUBindGroupEntry entries[2 + NB_WEBGPU_ARRAYS];
    uint32_t count = 0;
    for (; count < 2; count++)
        entries[count] = (WGPUBindGroupEntry){
            .binding = count, .buffer = gpu->parameters.buffer, .size = NB_WEBGPU_SLOT_BYTES};
    for (const binding *next = key->bindings; count < NB_COUNT(entries) && next->buffer; next++, count++)
        entries[count] = (WGPUBindGroupEntry){
            .binding = count, .buffer = next->buffer, .offset = next->offset, .size = next->size};
    NB_TRY(nb_buffer_reserve(bucket, sizeof(known_group)));
    *group = nb_wgpu.DeviceCreateBindGroup(
        gpu->device,
        &(WGPUBindGroupDescriptor){.layout = key->layout, .entryCount = count, .entries = entries});
    NB_TRY(nb_buffer_append(bucket, &(known_group){*key, *group}, sizeof(known_group)));
    return nb_webgpu_status(gpu);
}

void nb_webgpu_drop_bind_groups(nb_webgpu *gpu, WGPUBuffer buffer) {
    if (gpu->pending.length) /* a failure stays for the next call to report */
        nb_webgpu_submit(gpu, NULL);
    forget_previous(gpu);
    for (nb_buffer *bucket = gpu->bind_groups; bucket < gpu->bind_groups + NB_COUNT(gpu->bind_groups);
         bucket++) {
        known_group *known = (known_group *)bucket->data;
        size_t kept = 0;
        for (size_t i = 0; i < bucket->length / sizeof *known; i++) {
            bool uses = false;
            for (size_t j = 0; j < NB_WEBGPU_ARRAYS; j++)
                uses |= known[i].key.bindings[j].buffer == buffer;
            if (uses)
                nb_wgpu.BindGroupRelease(known[i].group);
            else
                known[kept++] = known[i];
        }
        bucket->length = kept * sizeof *known;
        if (!kept)
            nb_buffer_free(bucket);
    }
}

nb_status nb_webgpu_dispatch(nb_webgpu *gpu, const nb_webgpu_launch *launch) {
    NB_TRY(nb_webgpu_status(gpu));
    uint64_t folds = nb_ceil_div(launch->workgroups, gpu->group_limit);
    if (!folds)
        return NB_OK;
    if (folds > gpu->group_limit || launch->workgroups > INT32_MAX)
        return NB_FAIL(NB_ERROR_LIMIT, "%" PRIu64 " workgroups are too many for one dispatch",
                       launch->workgroups);
    nb_webgpu_pipeline pipeline;
    NB_TRY(nb_webgpu_find_pipeline(gpu, launch, &pipeline));
    bind_key key = {.layout = pipeline.layout};
    uint32_t starts[NB_WEBGPU_ARRAYS] = {0}, values[1 + NB_WEBGPU_VALUES] = {(uint32_t)launch->workgroups};
    for (size_t i = 0; i < NB_WEBGPU_ARRAYS && launch->arrays[i].name; i++)
        NB_TRY(bind_array(gpu, &launch->arrays[i], &key.bindings[i], &starts[i]));
    for (size_t i = 0; i < NB_WEBGPU_VALUES; i++)
        values[1 + i] = launch->values[i].bits;
    WGPUBindGroup group;
    NB_TRY(find_bind_group(gpu, &key, &group));
    if (gpu->parameters.used == NB_WEBGPU_RING_SLOTS)
        NB_TRY(nb_webgpu_submit(gpu, NULL));
    NB_TRY(nb_buffer_reserve(&gpu->pending, sizeof(dispatch)));
    memcpy(gpu->parameters.slots[gpu->parameters.used++], starts, sizeof starts);
    memcpy(gpu->parameters.slots[gpu->parameters.used++], values, sizeof values);
    dispatch next = {pipeline.pipeline, group, (uint32_t)nb_ceil_div(launch->workgroups, folds),
                     (uint32_t)folds};
    return nb_buffer_append(&gpu->pending, &next, sizeof next);
}
