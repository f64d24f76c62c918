/* A caller's weights: checked, and packed into a handle. */
#ifndef NB_BACKEND_MATRIX_H
#define NB_BACKEND_MATRIX_H

#include "backend/call.h"

/* The most rows (over all experts), columns and counts; byte offsets are 64-bit. */
#define NB_MAX_EXTENT ((uint64_t)1 << 30)

struct nb_matrix {
    nb_device *device;
    nb_packed packed;
    nb_memory memory;
};

typedef struct nb_checked_weights {
    nb_rows rows;
    bool on_device;
} nb_checked_weights;

nb_status nb_check_range(uint64_t value, uint64_t min, uint64_t max, const char *name);
nb_status nb_check_extent(uint64_t value, uint64_t min, const char *name);
nb_status nb_check_weights(const nb_weights *given, nb_checked_weights *checked);
/* Packs into memory that ends with the call. */
nb_status nb_call_pack(nb_call *call, nb_checked_weights weights, nb_packed *packed);

#endif
