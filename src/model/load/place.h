/* Puts what a loader has listed into one block of a device's memory. */
#ifndef NB_MODEL_LOAD_PLACE_H
#define NB_MODEL_LOAD_PLACE_H

#include "backend/device.h"
#include "model/load/loader.h"
#include "model/split.h"

/* One side's share of the weights. */
typedef struct nb_share {
    const nb_loader *loader;
    const nb_transformer *model; /* that it has filled in */
    nb_split split;
    nb_side side;
    nb_device *device;
} nb_share;

typedef struct nb_share_bytes {
    uint64_t placed;
    uint64_t stored;   /* of its matrices, in their files */
    uint64_t decoded;  /* of those, what a token reads */
    uint64_t staged;   /* room for any one of its matrices on the way in */
    bool is_computed;  /* some matrix is in no file as it is */
    uint64_t streamed; /* room for any one operation's matrices of the other side, as they arrive */
} nb_share_bytes;

/* Fails if the device lacks a matrix's layout. The other calls need it to have them all. */
nb_status nb_check_layouts(const nb_loader *loader, const nb_device *device);
nb_share_bytes nb_measure_share(nb_share share);
/* `done` counts the stored bytes of matrices, for the progress of all sides together. */
nb_status nb_place_share(nb_share share, nb_progress progress, uint64_t *done, nb_memory *memory);
/* The tensor of a matrix that was left to the other side, or NULL for one that was placed. */
const nb_tensor *nb_absent_tensor(const nb_loader *loader, const nb_packed *matrix);

#endif
