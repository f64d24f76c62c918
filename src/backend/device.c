/* A device: a back end whose callers take turns. */
#include "backend/device.h"

#include "backend/call.h"
#include "backend/choice.h"
#include "base/error.h"
#include "base/memory.h"

#include <stdlib.h>

nb_status nb_device_open(const char *name, uint32_t threads, nb_device **result) {
    NB_REQUIRE(result, "device is NULL");
    *result = NULL;
    nb_device *device = calloc(1, sizeof *device);
    if (!device)
        return NB_FAIL_MEMORY();
    nb_status status = nb_open_backend(device, name, threads, "");
    if (status != NB_OK) {
        free(device);
        return status;
    }
    pthread_mutex_init(&device->lock, NULL);
    *result = device;
    return NB_OK;
}

void nb_device_close(nb_device *device) {
    if (!device)
        return;
    nb_device_deallocate(device, device->workspace);
    device->backend->close(device->state);
    pthread_mutex_destroy(&device->lock);
    free(device);
}

const char *nb_device_description(const nb_device *device) {
    return device ? device->description : "";
}

bool nb_device_is_gpu(const nb_device *device) {
    return device && !device->backend->uses_host_memory;
}

const char *nb_device_passed_over(const nb_device *device) {
    return device ? device->passed_over : "";
}

nb_status nb_device_free_memory(nb_device *device, nb_free_memory *memory) {
    NB_REQUIRE(device && memory, "device or memory is NULL");
    *memory = (nb_free_memory){UINT64_MAX, device->backend->uses_host_memory};
    if (device->backend->free_memory) {
        nb_call call = nb_call_begin(device);
        NB_TRY(nb_call_end(&call, device->backend->free_memory(device->state, memory)));
    }
    uint64_t usable = memory->is_hosts ? nb_usable_memory() : UINT64_MAX;
    memory->bytes = NB_MIN(memory->bytes, usable);
    return NB_OK;
}

uint64_t nb_device_max_allocation(const nb_device *device) {
    return device->backend->max_allocation ? device->backend->max_allocation(device->state) : UINT64_MAX;
}

uint64_t nb_device_piece_bytes(const nb_device *device, const nb_packed *matrix) {
    return device->backend->piece_bytes ? device->backend->piece_bytes(device->state, matrix) : 0;
}

uint64_t nb_device_pieces_cost(const nb_device *device, uint64_t bytes) {
    return bytes ? device->backend->pieces_cost(bytes) : 0;
}

uint64_t nb_device_matrix_bytes(const nb_device *device, const nb_packed *matrix) {
    return device->backend->packed_bytes(matrix) +
           nb_device_pieces_cost(device, nb_device_piece_bytes(device, matrix));
}

nb_status nb_device_reserve(nb_device *device, const nb_packed *matrix, uint64_t left) {
    if (!device->backend->reserve)
        return NB_OK;
    nb_call call = nb_call_begin(device);
    return nb_call_end(&call, device->backend->reserve(device->state, matrix, left));
}

nb_status nb_device_allocate(nb_device *device, uint64_t bytes, nb_memory *memory) {
    NB_REQUIRE(device && memory, "device or memory is NULL");
    *memory = (nb_memory){0};
    nb_call call = nb_call_begin(device);
    return nb_call_end(&call, nb_call_allocate(&call, bytes, memory));
}

void nb_device_deallocate(nb_device *device, nb_memory memory) {
    if (!device || !memory.data)
        return;
    nb_call call = nb_call_begin(device);
    device->backend->free(device->state, memory.data, memory.bytes);
    nb_call_end(&call, NB_OK);
}

nb_status nb_device_copy(nb_device *device, nb_memory to, nb_memory from) {
    NB_REQUIRE(device, "device is NULL");
    NB_TRY(nb_check_memory(from, from.bytes, 1, "the source"));
    NB_TRY(nb_check_memory(to, from.bytes, 1, "the destination"));
    if (!from.bytes)
        return NB_OK;
    nb_call call = nb_call_begin(device);
    nb_status status = device->backend->copy(device->state, to.data, from.data, from.bytes, !to.on_device);
    return nb_call_end(&call, status);
}

nb_status nb_device_wait(nb_device *device) {
    NB_REQUIRE(device, "device is NULL");
    nb_call call = nb_call_begin(device);
    return nb_call_end(&call, device->backend->wait(device->state));
}

nb_status nb_device_check_type(const nb_device *device, nb_type type) {
    nb_type_facts facts = nb_facts(type);
    if (device->backend->supports(facts.layout))
        return NB_OK;
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "the %s device lacks the layout %s, which %s weights need",
                   device->backend->name, nb_layout_name(facts.layout), facts.name);
}

nb_status nb_device_pack(nb_device *device, const nb_rows *source, const nb_packed *matrix) {
    nb_call call = nb_call_begin(device);
    nb_rows rows = *source;
    nb_status status = nb_call_upload_rows(&call, &rows);
    if (status == NB_OK)
        status = device->backend->pack(device->state, &rows, matrix);
    return nb_call_end(&call, status);
}

uint64_t nb_program_workspace_bytes(const nb_device *device, const nb_program *program, uint32_t rows) {
    uint64_t largest = 0;
    for (size_t i = 0; i < program->count; i++) {
        uint64_t bytes = device->backend->workspace_bytes(&program->ops[i], rows);
        largest = NB_MAX(largest, bytes);
    }
    return largest;
}

nb_status nb_device_run(nb_device *device, nb_program *program, const nb_step *step) {
    nb_call call = nb_call_begin(device);
    return nb_call_end(&call, device->backend->run(device->state, program, step));
}

void nb_device_forget(nb_device *device, nb_program *program) {
    nb_call call = nb_call_begin(device);
    if (program->recording)
        device->backend->forget(device->state, program);
    nb_call_end(&call, NB_OK);
}
