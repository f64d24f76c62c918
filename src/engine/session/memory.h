/* What a session holds on each of its model's devices, apart from its results. */
#ifndef NB_ENGINE_SESSION_MEMORY_H
#define NB_ENGINE_SESSION_MEMORY_H

#include "engine/session/pages.h"
#include "model/forward/forward.h"
#include "model/model.h"

typedef struct nb_side_memory {
    nb_memory caches[NB_POOLS]; /* that side's layers' part of each page */
    nb_memory states;           /* likewise */
    nb_memory activations;
    nb_memory workspace;
} nb_side_memory;

/* Gives only the sizes, and not yet the workspace's. */
nb_side_memory nb_side_sizes(const nb_model *model, nb_side side, nb_capacity room, uint32_t batch);
/* Allocates those, and points the activations into them. Free the memory whether or not this succeeds. */
nb_status nb_side_allocate(nb_side_memory *memory, const nb_model *model, nb_side side, nb_capacity room,
                           const nb_session_options *settings, nb_activations *activations);
void nb_side_free(nb_side_memory *memory, nb_device *device);
nb_status nb_side_copy(const nb_side_memory *memory, nb_device *device, const nb_pages *pages,
                       nb_copies copies);

#endif
