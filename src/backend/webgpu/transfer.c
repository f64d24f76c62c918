/* Copies of any length at any address, from WebGPU's copies of whole words. */
#include "backend/webgpu/gpu.h"

#include <stdlib.h>

/* The most that one transfer stages. */
enum { CHUNK_BYTES = 32 << 20, WORD = 4 };

static void on_mapped(WGPUMapAsyncStatus status, WGPUStringView text, void *gpu, void *unused) {
    (void)unused;
    if (status != WGPUMapAsyncStatus_Success)
        nb_webgpu_record_failure(gpu, "WebGPU could not bring a result to the host", text);
}

static nb_status read_chunk(nb_webgpu *gpu, void *to, const void *from, uint64_t bytes) {
    nb_webgpu_place place;
    NB_TRY(nb_webgpu_locate(gpu, from, bytes, &place));
    uint64_t skipped = place.offset % WORD, span = nb_round_up(skipped + bytes, WORD);
    if (span > gpu->readback_bytes) {
        WGPUBuffer old = gpu->readback;
        NB_TRY(nb_webgpu_create_buffer(gpu, WGPUBufferUsage_MapRead | WGPUBufferUsage_CopyDst, span,
                                       &gpu->readback));
        gpu->readback_bytes = span;
        if (old)
            nb_wgpu.BufferRelease(old);
    }
    WGPUCommandEncoder encoder = nb_wgpu.DeviceCreateCommandEncoder(gpu->device, NULL);
    nb_wgpu.CommandEncoderCopyBufferToBuffer(encoder, place.buffer, place.offset - skipped, gpu->readback, 0,
                                             span);
    NB_TRY(nb_webgpu_submit(gpu, nb_webgpu_finish(encoder)));
    nb_wgpu.BufferMapAsync(
        gpu->readback, WGPUMapMode_Read, 0, span,
        (WGPUBufferMapCallbackInfo){NULL, WGPUCallbackMode_AllowProcessEvents, on_mapped, gpu, NULL});
    NB_TRY(nb_webgpu_wait(gpu)); /* which calls back before it returns */
    memcpy(to, (const char *)nb_wgpu.BufferGetConstMappedRange(gpu->readback, 0, span) + skipped, bytes);
    nb_wgpu.BufferUnmap(gpu->readback);
    return NB_OK;
}

/* Part of one word. What else it holds is fetched first, unless that is only the buffer's padding. */
static nb_status write_bytes(nb_webgpu *gpu, char *to, const void *from, uint64_t bytes) {
    nb_webgpu_place place;
    NB_TRY(nb_webgpu_locate(gpu, to, bytes, &place));
    uint64_t skipped = place.offset % WORD, start = place.offset - skipped;
    uint64_t held = NB_MIN(WORD, place.buffer_bytes - start);
    char word[WORD] = {0};
    if (bytes < held)
        NB_TRY(read_chunk(gpu, word, to - skipped, held));
    memcpy(word + skipped, from, bytes);
    nb_wgpu.QueueWriteBuffer(gpu->queue, place.buffer, start, word, WORD);
    return nb_webgpu_status(gpu);
}

static nb_status write_chunk(nb_webgpu *gpu, char *to, const char *from, uint64_t bytes) {
    nb_webgpu_place place;
    NB_TRY(nb_webgpu_locate(gpu, to, bytes, &place));
    if (gpu->pending.length) /* a write goes ahead of all that is not yet submitted */
        NB_TRY(nb_webgpu_submit(gpu, NULL));
    uint64_t head = NB_MIN(-place.offset % WORD, bytes), tail = (bytes - head) % WORD;
    if (head)
        NB_TRY(write_bytes(gpu, to, from, head));
    if (head + tail < bytes)
        nb_wgpu.QueueWriteBuffer(gpu->queue, place.buffer, place.offset + head, from + head,
                                 bytes - head - tail);
    if (tail)
        NB_TRY(write_bytes(gpu, to + bytes - tail, from + bytes - tail, tail));
    gpu->staged_bytes += bytes;
    gpu->unsent_writes = true;
    return gpu->staged_bytes > 2 * CHUNK_BYTES ? nb_webgpu_wait(gpu) : nb_webgpu_status(gpu);
}

nb_status nb_webgpu_copy_rows(nb_webgpu *gpu, const nb_pick_op *op, uint32_t rows, const uint32_t *chosen,
                              uint32_t input_rows) {
    uint32_t window;
    NB_TRY(nb_webgpu_window(gpu, op->input_stride * sizeof(float), &window));
    for (uint64_t first = 0; first < input_rows; first += window) {
        nb_webgpu_launch launch = {
            {nb_wgsl_copy},
            .workgroups = rows * nb_ceil_div(op->width, 4 * NB_WEBGPU_THREADS),
            .arrays = {{"input", NB_WGSL_U32, op->input + first * op->input_stride},
                       {"output", NB_WGSL_U32, op->output},
                       {"chosen", NB_WGSL_U32, chosen},
                       {"order", NB_WGSL_U32, op->columns}},
            .values = {nb_wgsl_uint("width", op->width), nb_wgsl_uint("input_stride", op->input_stride),
                       nb_wgsl_uint("first_row", first), nb_wgsl_uint("window_rows", window)}};
        NB_TRY(nb_webgpu_dispatch(gpu, &launch));
    }
    return NB_OK;
}

/* A shader does it, because WebGPU's own copy refuses to stay within one buffer. */
static nb_status copy_chunk(nb_webgpu *gpu, void *to, const void *from, uint64_t bytes) {
    nb_webgpu_place place;
    NB_TRY(nb_webgpu_locate(gpu, to, bytes, &place));
    NB_TRY(nb_webgpu_locate(gpu, from, bytes, &place));
    if (((uintptr_t)to | (uintptr_t)from | bytes) % WORD == 0) {
        nb_pick_op row = {from, to, (uint32_t)(bytes / WORD), (uint32_t)(bytes / WORD), NB_ALL_ROWS, NULL};
        return nb_webgpu_copy_rows(gpu, &row, 1, NULL, 1);
    }
    char *staged = malloc(bytes);
    nb_status status = staged ? read_chunk(gpu, staged, from, bytes) : NB_FAIL_MEMORY();
    if (status == NB_OK)
        status = write_chunk(gpu, to, staged, bytes);
    free(staged);
    return status;
}

nb_status nb_webgpu_copy(void *state, void *to, const void *from, uint64_t bytes, bool to_host) {
    nb_webgpu *gpu = state;
    bool from_host = !nb_webgpu_is_address(from);
    uint64_t chunk = NB_MIN(CHUNK_BYTES, gpu->binding_limit / 2);
    NB_TRY(nb_webgpu_status(gpu));
    for (uint64_t done = 0; done < bytes; done += chunk) {
        char *target = (char *)to + done;
        const char *source = (const char *)from + done;
        uint64_t length = NB_MIN(chunk, bytes - done);
        if (from_host && to_host)
            memcpy(target, source, length);
        else
            NB_TRY(to_host     ? read_chunk(gpu, target, source, length)
                   : from_host ? write_chunk(gpu, target, source, length)
                               : copy_chunk(gpu, target, source, length));
    }
    return NB_OK;
}

nb_status nb_webgpu_scan(void *state, const void *memory, uint64_t bytes) {
    enum { GROUP_BYTES = 32 * NB_WEBGPU_THREADS };
    uint32_t window;
    NB_TRY(nb_webgpu_window(state, GROUP_BYTES, &window));
    for (uint64_t first = 0; first < bytes / GROUP_BYTES; first += window) {
        nb_webgpu_launch launch = {
            {nb_wgsl_scan},
            .workgroups = NB_MIN(window, bytes / GROUP_BYTES - first),
            .arrays = {{"input", NB_WGSL_VEC4U, (const char *)memory + first * GROUP_BYTES}}};
        NB_TRY(nb_webgpu_dispatch(state, &launch));
    }
    return NB_OK;
}
