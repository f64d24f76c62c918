/* A table starts with the signed distance back to its vtable. That holds two 16-bit sizes, then each
 * slot's distance from the table's start, or 0. Tables and vectors are reached by 32-bit distances
 * forward, and a vector starts with its count. */
#include "format/flatbuffer.h"

#include "base/error.h"

#include <string.h>

enum { OFFSET_BYTES = 4, SLOT_BYTES = 2, VTABLE_HEADER_BYTES = 4 };

static bool holds(nb_flatbuffer *buffer, uint64_t at, uint64_t bytes) {
    bool inside = at <= buffer->region.bytes && bytes <= buffer->region.bytes - at;
    buffer->damaged |= !inside;
    return inside;
}

static uint64_t load(nb_flatbuffer *buffer, uint64_t at, size_t bytes) {
    uint64_t bits = 0;
    if (holds(buffer, at, bytes))
        memcpy(&bits, buffer->region.data + at, bytes);
    return bits;
}

static uint64_t follow(nb_flatbuffer *buffer, uint64_t at) {
    uint64_t distance = load(buffer, at, OFFSET_BYTES);
    buffer->damaged |= !distance;
    return at + distance;
}

static nb_flat_table follow_to_table(nb_flatbuffer *buffer, uint64_t at) {
    uint64_t start = follow(buffer, at);
    uint64_t vtable = start - (uint64_t)(int64_t)(int32_t)load(buffer, start, OFFSET_BYTES);
    uint64_t bytes = load(buffer, vtable, SLOT_BYTES);
    buffer->damaged |= bytes < VTABLE_HEADER_BYTES;
    uint64_t table_bytes = load(buffer, vtable + SLOT_BYTES, SLOT_BYTES);
    if (!holds(buffer, vtable, bytes) || !holds(buffer, start, table_bytes) || buffer->damaged)
        return (nb_flat_table){.buffer = buffer};
    return (nb_flat_table){buffer, start, vtable, (uint32_t)(bytes - VTABLE_HEADER_BYTES) / SLOT_BYTES};
}

/* 0 if the field is absent. */
static uint64_t locate(nb_flat_table table, uint32_t slot) {
    if (slot >= table.slots)
        return 0;
    uint64_t distance =
        load(table.buffer, table.vtable + VTABLE_HEADER_BYTES + slot * SLOT_BYTES, SLOT_BYTES);
    return distance ? table.start + distance : 0;
}

nb_status nb_flat_check(const nb_flatbuffer *buffer) {
    if (buffer->damaged)
        return NB_FAIL(NB_ERROR_FORMAT, "the file is damaged or cut short: an offset or a length is wrong");
    return NB_OK;
}

nb_flat_table nb_flat_root(nb_flatbuffer *buffer) {
    return follow_to_table(buffer, 0);
}

uint64_t nb_flat_scalar(nb_flat_table table, uint32_t slot, size_t bytes) {
    uint64_t at = locate(table, slot);
    return at ? load(table.buffer, at, bytes) : 0;
}

nb_flat_table nb_flat_child(nb_flat_table table, uint32_t slot) {
    uint64_t at = locate(table, slot);
    return at ? follow_to_table(table.buffer, at) : (nb_flat_table){.buffer = table.buffer};
}

nb_flat_vector nb_flat_items(nb_flat_table table, uint32_t slot, size_t item_bytes) {
    nb_flatbuffer *buffer = table.buffer;
    nb_flat_vector empty = {buffer, {buffer->region.data, 0}, 0};
    uint64_t at = locate(table, slot);
    if (!at)
        return empty;
    uint64_t start = follow(buffer, at), count = load(buffer, start, OFFSET_BYTES);
    if (!holds(buffer, start + OFFSET_BYTES, count * item_bytes))
        return empty;
    return (nb_flat_vector){
        buffer, {buffer->region.data + start + OFFSET_BYTES, count * item_bytes}, (uint32_t)count};
}

nb_flat_vector nb_flat_children(nb_flat_table table, uint32_t slot) {
    return nb_flat_items(table, slot, OFFSET_BYTES);
}

nb_flat_table nb_flat_child_at(nb_flat_vector children, uint32_t index) {
    uint64_t first = (uint64_t)(children.items.data - children.buffer->region.data);
    return follow_to_table(children.buffer, first + (uint64_t)index * OFFSET_BYTES);
}
