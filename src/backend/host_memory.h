/* The memory half of a back end that computes in host memory. */
#ifndef NB_BACKEND_HOST_MEMORY_H
#define NB_BACKEND_HOST_MEMORY_H

#include "nibble/kernels.h"

nb_status nb_host_allocate(void *state, uint64_t bytes, void **memory);
void nb_host_free(void *state, void *memory, uint64_t bytes);
nb_status nb_host_wait(void *state);

#endif
