/* The memory that a model and one session take on each side, by the model's placement. Nothing is allocated
 * on a device, and the sizes are those that loading and a session will ask for. */
#ifndef NB_ENGINE_PLAN_FOOTPRINT_H
#define NB_ENGINE_PLAN_FOOTPRINT_H

#include "engine/session/settings.h"
#include "model/forward/forward.h"

typedef struct nb_side_footprint {
    nb_share_bytes weights;
    uint64_t caches;
    uint64_t states;
    uint64_t step;     /* activations, workspace and results, which grow with the batch */
    uint64_t streamed; /* room for weights on their way through */
    uint64_t largest_allocation;
} nb_side_footprint;

typedef struct nb_footprint {
    nb_side_footprint sides[NB_SIDES];
    uint64_t bookkeeping;        /* on the host, wherever the model runs */
    uint32_t handover_waits;     /* in a decoding step: how often the host waits for the main device */
    nb_session_options settings; /* as the session will have them */
    nb_capacity room;
} nb_footprint;

/* `batch` is the session's own option, which may be 0. `scratch` is from nb_forward_create. */
nb_status nb_measure_footprint(const nb_model *model, uint32_t batch, uint32_t scorers, nb_forward *scratch,
                               nb_footprint *footprint);

/* Loading needs room for a matrix as it is stored, and is over before there is a session. */
static inline uint64_t nb_peak_bytes(const nb_side_footprint *side) {
    uint64_t session = nb_size_add(nb_size_add(side->caches, side->states), side->step + side->streamed);
    return nb_size_add(side->weights.placed, NB_MAX(session, side->weights.staged));
}

#endif
