#include "backend/call.h"

#include "base/error.h"

#include <inttypes.h>
#include <stdlib.h>

nb_status nb_check_memory(nb_memory memory, uint64_t bytes, size_t alignment, const char *name) {
    NB_REQUIRE(bytes < INT64_MAX, "the size of %s overflows", name);
    NB_REQUIRE(memory.bytes >= bytes, "%s needs %" PRIu64 " bytes but has %" PRIu64, name, bytes,
               memory.bytes);
    NB_REQUIRE(memory.data || !bytes, "%s is NULL", name);
    NB_REQUIRE((uintptr_t)memory.data % alignment == 0, "%s is not aligned to %zu bytes", name, alignment);
    return NB_OK;
}

nb_call nb_call_begin(nb_device *device) {
    pthread_mutex_lock(&device->lock);
    return (nb_call){.device = device};
}

nb_status nb_call_end(nb_call *call, nb_status status) {
    nb_device *device = call->device;
    if (status == NB_OK && call->host_output)
        status = nb_call_read(call, call->staged_output, call->staged_output.bytes, call->host_output);
    for (size_t i = 0; i < call->temporary_count; i++)
        device->backend->free(device->state, call->temporaries[i].data, call->temporaries[i].bytes);
    pthread_mutex_unlock(&device->lock);
    return status;
}

nb_status nb_call_allocate(nb_call *call, uint64_t bytes, nb_memory *memory) {
    void *data = NULL;
    if (bytes)
        NB_TRY(call->device->backend->allocate(call->device->state, bytes, &data));
    *memory = nb_on_device(data, bytes);
    return NB_OK;
}

nb_status nb_call_scratch(nb_call *call, uint64_t bytes, void **address) {
    NB_REQUIRE(call->temporary_count < NB_CALL_TEMPORARIES, "too many temporary buffers in one call");
    nb_memory *memory = &call->temporaries[call->temporary_count];
    NB_TRY(nb_call_allocate(call, NB_MAX(bytes, 1), memory));
    call->temporary_count++;
    *address = memory->data;
    return NB_OK;
}

static bool reachable(const nb_call *call, nb_memory memory) {
    return memory.on_device || !memory.data || call->device->backend->uses_host_memory;
}

nb_status nb_call_input(nb_call *call, nb_memory memory, uint64_t bytes, const void **address) {
    *address = memory.data;
    if (reachable(call, memory))
        return NB_OK;
    if (call->device->backend->lend && bytes <= NB_MAX_LENT_BYTES)
        return call->device->backend->lend(call->device->state, memory.data, bytes, address);
    void *copy;
    NB_TRY(nb_call_scratch(call, bytes, &copy));
    *address = copy;
    return call->device->backend->copy(call->device->state, copy, memory.data, bytes, false);
}

nb_status nb_call_output(nb_call *call, nb_memory memory, uint64_t bytes, void **address) {
    *address = memory.data;
    if (reachable(call, memory))
        return NB_OK;
    NB_TRY(nb_call_scratch(call, bytes, address));
    call->staged_output = nb_on_device(*address, bytes);
    call->host_output = memory.data;
    return NB_OK;
}

nb_status nb_call_read(nb_call *call, nb_memory memory, uint64_t bytes, void *to) {
    if (memory.on_device)
        return call->device->backend->copy(call->device->state, to, memory.data, bytes, true);
    memcpy(to, memory.data, bytes);
    return NB_OK;
}

static uint64_t stored_row_bytes(const nb_rows *rows) {
    uint64_t bytes = nb_trimmed_row_bytes(rows->type, rows->columns);
    return rows->scales ? bytes - nb_ceil_div(rows->columns, NB_GROUP) : bytes;
}

/* Copies the rows, in their order, to `memory`, followed by their scales if those are apart. */
static void compact_rows(nb_rows *rows, uint8_t *memory) {
    uint64_t count = (uint64_t)rows->experts * rows->rows, row_bytes = stored_row_bytes(rows);
    uint64_t groups = nb_ceil_div(rows->columns, NB_GROUP), value_bytes = nb_facts(rows->type).block_bytes;
    uint8_t *scales = memory + count * row_bytes;
    for (uint64_t row = 0; row < count; row++) {
        const uint8_t *from = nb_row_data(rows, row);
        if (rows->column_stride == value_bytes)
            memcpy(memory + row * row_bytes, from, row_bytes);
        else
            for (uint64_t i = 0; i < rows->columns; i++)
                memcpy(memory + row * row_bytes + i * value_bytes, from + i * rows->column_stride,
                       value_bytes);
        if (rows->scales)
            memcpy(scales + row * groups, nb_block_header(rows, row, 0), groups);
    }
    rows->data = memory;
    rows->scales = rows->scales ? scales : NULL;
    rows->row_stride = row_bytes;
    rows->column_stride = value_bytes;
    rows->order = NULL;
    rows->expert_data = NULL;
}

nb_status nb_call_upload_rows(nb_call *call, nb_rows *rows) {
    if (call->device->backend->uses_host_memory)
        return NB_OK;
    uint64_t count = (uint64_t)rows->experts * rows->rows;
    uint8_t *compact = NULL;
    if (rows->order || rows->expert_data || rows->column_stride != nb_facts(rows->type).block_bytes) {
        compact = malloc(count * nb_trimmed_row_bytes(rows->type, rows->columns));
        if (!compact)
            return NB_FAIL_MEMORY();
        compact_rows(rows, compact);
    }
    uint64_t data_bytes = (count - 1) * rows->row_stride + stored_row_bytes(rows);
    uint64_t scale_bytes = count * nb_ceil_div(rows->columns, NB_GROUP);
    nb_status status =
        nb_call_input(call, nb_host(rows->data, data_bytes), data_bytes, (const void **)&rows->data);
    if (status == NB_OK)
        status = nb_call_input(call, nb_host(rows->scales, scale_bytes), scale_bytes,
                               (const void **)&rows->scales);
    free(compact);
    return status;
}

nb_status nb_call_run(nb_call *call, const nb_op *op, const nb_step *step) {
    nb_device *device = call->device;
    uint64_t bytes = device->backend->workspace_bytes(op, step->shape.tokens);
    if (bytes > device->workspace.bytes) {
        if (device->workspace.data)
            device->backend->free(device->state, device->workspace.data, device->workspace.bytes);
        device->workspace = (nb_memory){0};
        NB_TRY(nb_call_allocate(call, bytes, &device->workspace));
    }
    nb_program program = {.ops = op, .count = 1, .workspace = device->workspace.data};
    return device->backend->run(device->state, &program, step);
}
