/* Files in memory. A file may be rewritten or cut short while it is mapped: reading it then gives any bytes,
 * but never a signal. So whoever uses what was read calls nb_mapping_check afterwards. */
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

/* These take any address, in a mapped file or not. */

/* Fails if the file has changed since it was opened. Removing or replacing its name is no change. */
nb_status nb_mapping_check(const void *address);
/* As memcpy and then a check, but it reads the file and not the mapping. That suits a mapping that stays open
 * long enough for the host program to have taken SIGBUS for itself. */
nb_status nb_mapping_copy(void *to, const void *address, size_t bytes);
/* The path that the file was opened by, or NULL. */
const char *nb_mapping_path(const void *address);

#endif
