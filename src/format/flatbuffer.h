/* Reads FlatBuffers in place, at any alignment. A field that is absent reads as zero or empty. So does
 * one that lies outside the buffer, but it marks the buffer: call nb_flat_check before trusting values. */
#ifndef NB_FORMAT_FLATBUFFER_H
#define NB_FORMAT_FLATBUFFER_H

#include "base/mapping.h"

typedef struct nb_flatbuffer {
    nb_mapping region;
    bool damaged;
} nb_flatbuffer;

typedef struct nb_flat_table {
    nb_flatbuffer *buffer;
    uint64_t start; /* 0 for an absent table */
    uint64_t vtable;
    uint32_t slots;
} nb_flat_table;

typedef struct nb_flat_vector {
    nb_flatbuffer *buffer;
    nb_mapping items;
    uint32_t count;
} nb_flat_vector;

nb_status nb_flat_check(const nb_flatbuffer *buffer);
nb_flat_table nb_flat_root(nb_flatbuffer *buffer);
/* The bits of a number of up to 8 bytes. */
uint64_t nb_flat_scalar(nb_flat_table table, uint32_t slot, size_t bytes);
nb_flat_table nb_flat_child(nb_flat_table table, uint32_t slot);
/* A string is a vector of bytes. */
nb_flat_vector nb_flat_items(nb_flat_table table, uint32_t slot, size_t item_bytes);
nb_flat_vector nb_flat_children(nb_flat_table table, uint32_t slot);
/* `index` must be below the count. */
nb_flat_table nb_flat_child_at(nb_flat_vector children, uint32_t index);

#endif
