/* Operations name device memory with pointers, and WebGPU has none. So addresses are made up: a tag that no
 * host pointer has, the number of an allocation, and an offset in its buffer. */
#include "backend/webgpu/gpu.h"

#include <inttypes.h>

enum { OFFSET_BITS = 40, NUMBER_BITS = 21, MAX_SPARE_BYTES = 1 << 20 };
enum {
    DEDICATED_BYTES = 32 << 20, /* from here on, wgpu 27 gives a buffer memory of its own */
    MAX_SLAB_BYTES = 1 << 30,   /* the largest allocation that Vulkan promises */
};
static const uint64_t TAG = (uint64_t)1 << (OFFSET_BITS + NUMBER_BITS);

typedef struct allocation {
    uint64_t bytes; /* 0 when the number is free */
    WGPUBuffer buffer;
    nb_buffer pieces; /* of the matrices that lie in it */
} allocation;

static size_t allocation_count(const nb_webgpu *gpu) {
    return gpu->allocations.length / sizeof(allocation);
}

static void *address_of(size_t number) {
    return (void *)(uintptr_t)(TAG | (uint64_t)number << OFFSET_BITS); // NOLINT(performance-no-int-to-ptr)
}

static uint64_t offset_of(const void *address) {
    return (uintptr_t)address % ((uint64_t)1 << OFFSET_BITS);
}

bool nb_webgpu_is_address(const void *pointer) {
    return (uintptr_t)pointer / TAG == 1;
}

static allocation *allocation_at(const nb_webgpu *gpu, const void *address) {
    uint64_t number = ((uintptr_t)address ^ TAG) >> OFFSET_BITS;
    allocation *all = (allocation *)gpu->allocations.data;
    return number < allocation_count(gpu) && all[number].bytes ? &all[number] : NULL;
}

nb_status nb_webgpu_create_buffer(nb_webgpu *gpu, WGPUBufferUsage usage, uint64_t bytes, WGPUBuffer *buffer) {
    NB_TRY(nb_webgpu_status(gpu));
    if (bytes > gpu->buffer_limit - NB_WEBGPU_SLOT_BYTES)
        return NB_FAIL(NB_ERROR_MEMORY,
                       "%" PRIu64 " bytes are past the adapter's limit of %" PRIu64 " for a buffer", bytes,
                       gpu->buffer_limit);
    WGPUBufferDescriptor descriptor = {.usage = usage, .size = nb_round_up(bytes, NB_WEBGPU_SLOT_BYTES)};
    WGPUBuffer created = nb_wgpu.DeviceCreateBuffer(gpu->device, &descriptor);
    if (gpu->failure == NB_OK) {
        *buffer = created;
        return NB_OK;
    }
    nb_wgpu.BufferRelease(created);
    if (gpu->failure != NB_ERROR_MEMORY)
        return nb_webgpu_status(gpu);
    gpu->failure = NB_OK;
    return NB_FAIL(NB_ERROR_MEMORY, "the GPU has no room for %" PRIu64 " more bytes", bytes);
}

static nb_status create_storage(nb_webgpu *gpu, allocation *owner) {
    return nb_webgpu_create_buffer(
        gpu, WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst, owner->bytes,
        &owner->buffer);
}

/* Its buffer is made when it is first located. */
static nb_status add_allocation(nb_webgpu *gpu, uint64_t bytes, void **memory) {
    size_t number = 0;
    while (allocation_at(gpu, address_of(number)))
        number++;
    if (number + 1 == (size_t)1 << NUMBER_BITS)
        return NB_FAIL(NB_ERROR_MEMORY, "a WebGPU device holds at most %zu allocations", number);
    if (number == allocation_count(gpu))
        NB_TRY(nb_buffer_append(&gpu->allocations, &(allocation){0}, sizeof(allocation)));
    ((allocation *)gpu->allocations.data)[number].bytes = bytes;
    *memory = address_of(number);
    return NB_OK;
}

nb_status nb_webgpu_allocate(void *state, uint64_t bytes, void **memory) {
    nb_webgpu *gpu = state;
    void *address;
    NB_TRY(add_allocation(gpu, bytes, &address));
    if (bytes > NB_WEBGPU_MATRIX_BYTES) { /* a lone matrix never needs the buffer */
        nb_status status = create_storage(gpu, allocation_at(gpu, address));
        if (status != NB_OK) {
            *allocation_at(gpu, address) = (allocation){0};
            return status;
        }
    }
    *memory = address;
    return NB_OK;
}

static void release(nb_webgpu *gpu, allocation *owner) {
    if (!owner)
        return;
    if (owner->buffer) {
        nb_webgpu_drop_bind_groups(gpu, owner->buffer);
        nb_wgpu.BufferRelease(owner->buffer); /* work that uses it keeps it alive */
    }
    nb_buffer_free(&owner->pieces);
    *owner = (allocation){0};
}

/* The last small slab is kept, with its bind groups: kernels that pack on every call ask for it again. */
void nb_webgpu_free(void *state, void *memory, uint64_t bytes) {
    (void)bytes;
    nb_webgpu *gpu = state;
    allocation *owner = allocation_at(gpu, memory);
    for (size_t at = 0; owner && at < owner->pieces.length; at += sizeof(nb_webgpu_piece)) {
        const nb_webgpu_piece *piece = (const nb_webgpu_piece *)(owner->pieces.data + at);
        if (offset_of(piece->data)) /* a slab goes with its first piece */
            continue;
        allocation *slab = allocation_at(gpu, piece->data);
        bool kept = slab->buffer && slab->bytes <= MAX_SPARE_BYTES;
        release(gpu, kept ? allocation_at(gpu, gpu->spare_slab) : slab);
        if (kept)
            gpu->spare_slab = piece->data;
    }
    release(gpu, owner);
}

void nb_webgpu_free_all(nb_webgpu *gpu) {
    for (size_t number = 0; number < allocation_count(gpu); number++)
        release(gpu, allocation_at(gpu, address_of(number)));
    nb_buffer_free(&gpu->allocations);
}

/* Small buffers come from a buddy allocator. */
uint64_t nb_webgpu_buffer_cost(uint64_t bytes) {
    uint64_t cost = NB_WEBGPU_SLOT_BYTES;
    while (cost < NB_MIN(bytes, DEDICATED_BYTES))
        cost *= 2;
    return NB_MAX(cost, nb_round_up(bytes, NB_WEBGPU_SLOT_BYTES));
}

uint64_t nb_webgpu_allocated_bytes(const nb_webgpu *gpu) {
    const allocation *all = (const allocation *)gpu->allocations.data;
    uint64_t bytes = 0;
    for (size_t number = 0; number < allocation_count(gpu); number++)
        bytes += all[number].buffer ? nb_webgpu_buffer_cost(all[number].bytes) : 0;
    return bytes;
}

nb_status nb_webgpu_locate(nb_webgpu *gpu, const void *address, uint64_t bytes, nb_webgpu_place *place) {
    allocation *owner = allocation_at(gpu, address);
    uint64_t offset = offset_of(address);
    NB_REQUIRE(owner && nb_size_add(offset, bytes) <= owner->bytes,
               "memory marked on_device did not come from this device");
    if (!owner->buffer)
        NB_TRY(create_storage(gpu, owner));
    *place = (nb_webgpu_place){owner->buffer, offset, owner->bytes};
    return NB_OK;
}

uint64_t nb_webgpu_items_from(const nb_webgpu *gpu, const void *address, uint64_t item_bytes) {
    const allocation *owner = allocation_at(gpu, address);
    return owner && offset_of(address) < owner->bytes
               ? nb_ceil_div(owner->bytes - offset_of(address), item_bytes)
               : 0;
}

/* Where a piece can follow the last one of its owner, or NULL. A slab grows until its buffer is made. It is
 * ended at half of its limit, unless what is left would make one so small that wgpu rounds it up. */
static void *extend_slab(nb_webgpu *gpu, const nb_buffer *pieces, uint64_t bytes, uint64_t left) {
    if (!pieces->length)
        return NULL;
    const nb_webgpu_piece *last = (const nb_webgpu_piece *)(pieces->data + pieces->length) - 1;
    allocation *slab = allocation_at(gpu, last->data);
    uint64_t used = offset_of(last->data) + last->bytes;
    uint64_t limit = slab->buffer ? slab->bytes : NB_MIN(MAX_SLAB_BYTES, nb_webgpu_max_allocation(gpu));
    if (used + bytes > limit || (used >= limit / 2 && left >= DEDICATED_BYTES))
        return NULL;
    slab->bytes = NB_MAX(slab->bytes, used + bytes);
    return (char *)last->data + last->bytes;
}

nb_status nb_webgpu_add_piece(nb_webgpu *gpu, nb_webgpu_piece piece, uint64_t left) {
    nb_buffer *pieces = &allocation_at(gpu, piece.matrix)->pieces;
    NB_TRY(nb_buffer_reserve(pieces, sizeof piece));
    piece.data = extend_slab(gpu, pieces, piece.bytes, left);
    const allocation *spare = allocation_at(gpu, gpu->spare_slab);
    if (!piece.data && spare && spare->bytes == left) {
        piece.data = gpu->spare_slab;
        gpu->spare_slab = NULL;
    }
    if (!piece.data)
        NB_TRY(add_allocation(gpu, piece.bytes, &piece.data)); /* which may move the owner */
    return nb_buffer_append(&allocation_at(gpu, piece.matrix)->pieces, &piece, sizeof piece);
}

const nb_webgpu_piece *nb_webgpu_next_piece(const nb_webgpu *gpu, const void *matrix,
                                            const nb_webgpu_piece *previous) {
    const allocation *owner = allocation_at(gpu, matrix);
    if (!owner || !owner->pieces.length)
        return NULL;
    const nb_buffer *list = &owner->pieces;
    const nb_webgpu_piece *piece = (const nb_webgpu_piece *)list->data,
                          *end = piece + list->length / sizeof *piece;
    if (previous) /* a matrix's pieces lie together */
        return previous + 1 < end && previous[1].matrix == matrix ? previous + 1 : NULL;
    while (piece < end && piece->matrix != matrix)
        piece++;
    return piece < end ? piece : NULL;
}

nb_status nb_webgpu_strided_window(const nb_webgpu *gpu, uint64_t item_bytes, uint64_t stride,
                                   uint32_t *items) {
    uint64_t room = gpu->binding_limit - NB_WEBGPU_SLOT_BYTES;
    if (item_bytes > room)
        return NB_FAIL(NB_ERROR_LIMIT,
                       "a row, tile, page or layer's state of %" PRIu64
                       " bytes is past the adapter's limit of %" PRIu64 " for a binding",
                       item_bytes, gpu->binding_limit);
    *items = (uint32_t)(1 + (room - item_bytes) / NB_MAX(stride, 1));
    return NB_OK;
}

nb_status nb_webgpu_window(const nb_webgpu *gpu, uint64_t item_bytes, uint32_t *items) {
    return nb_webgpu_strided_window(gpu, item_bytes, item_bytes, items);
}
