#ifndef NB_BASE_MAPPING_H
#define NB_BASE_MAPPING_H

#include "nibble/kernels.h"

/* A whole regular file, read-only. An empty file has NULL data. */
typedef struct nb_mapping {
    const uint8_t *data;
    size_t bytes;
} nb_mapping;

nb_status nb_mapping_open(const char *path, nb_mapping *mapping);
void nb_mapping_close(nb_mapping *mapping);
/* Takes part of a mapped file out of this process's resident memory. It stays readable. */
void nb_mapping_release(const nb_mapping *mapping, const void *start, size_t bytes);

#endif
