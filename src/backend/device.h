#ifndef NB_BACKEND_DEVICE_H
#define NB_BACKEND_DEVICE_H

#include "backend/backend.h"

#include <pthread.h>

struct nb_device {
    const nb_backend *backend;
    void *state;
    pthread_mutex_t lock;
    nb_memory workspace; /* kept between calls of the public kernels */
    char description[NB_DESCRIPTION_BYTES];
    char passed_over[2 * NB_DESCRIPTION_BYTES];
};

static inline nb_memory nb_on_device(const void *data, uint64_t bytes) {
    return (nb_memory){(void *)data, bytes, true};
}

uint64_t nb_device_max_allocation(const nb_device *device);
/* All the memory that the matrix takes once it is packed, if it has an allocation to itself. */
uint64_t nb_device_matrix_bytes(const nb_device *device, const nb_packed *matrix);
/* For matrices that share one, as backend.h describes. They do nothing on a device without pieces. */
uint64_t nb_device_piece_bytes(const nb_device *device, const nb_packed *matrix);
uint64_t nb_device_pieces_cost(const nb_device *device, uint64_t bytes);
nb_status nb_device_reserve(nb_device *device, const nb_packed *matrix, uint64_t left);
/* The read of nb_device_bandwidth in about 0.2 s, over at most `max_bytes`, which must be 1 MiB or more. */
nb_status nb_device_read_rate(nb_device *device, uint64_t max_bytes, double *bytes_per_second);

/* Fails, with the names of both, if the back end lacks the type's layout. */
nb_status nb_device_check_type(const nb_device *device, nb_type type);
/* Packs weights of a checked type from host memory into matrix->data. */
nb_status nb_device_pack(nb_device *device, const nb_rows *source, const nb_packed *matrix);
uint64_t nb_program_workspace_bytes(const nb_device *device, const nb_program *program, uint32_t rows);
nb_status nb_device_run(nb_device *device, nb_program *program, const nb_step *step);
void nb_device_forget(nb_device *device, nb_program *program);

#endif
