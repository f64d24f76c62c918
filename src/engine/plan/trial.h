/* The search for a placement. A trial changes the model's own, and measures what that would take. */
#ifndef NB_ENGINE_PLAN_TRIAL_H
#define NB_ENGINE_PLAN_TRIAL_H

#include "engine/plan/planner.h"

typedef struct nb_trial {
    nb_model *model;
    const nb_model_options *options;
    nb_session_options asked; /* the fields that are not 0 never change */
    nb_model_info usual;      /* the defaults where memory is ample */
    uint32_t threads;
    bool may_split;
    nb_decision *decision; /* has the budget, and the last footprint */
    nb_forward scratch;
    nb_status status; /* the first failure to measure, after which nothing fits */
} nb_trial;

/* ---- Measuring (trial.c) ---- */

const nb_footprint *nb_trial_measure(nb_trial *plan);
bool nb_trial_fits_main_device(nb_trial *plan);
bool nb_trial_fits(nb_trial *plan);
/* Of the last footprint. */
uint64_t nb_trial_host_bytes(const nb_trial *plan);
/* Of a step on a card and the host, at assumed rates. */
double nb_trial_decode_seconds(nb_trial *plan);
/* Whether a split is expected to decode faster than the CPU alone. */
bool nb_trial_beats_the_cpu(nb_trial *plan);

/* ---- The session's sizes (sizes.c) ---- */

/* One in this many of a device's bytes is what each size of a session is cut down to. */
typedef enum nb_thrift {
    NB_NO_THRIFT,
    NB_MILD_THRIFT = 10,
    NB_HARD_THRIFT = 32,
    NB_UTMOST_THRIFT = INT32_MAX, /* each is at its least, for when it is the host that has no room */
} nb_thrift;

/* Starts again from the usual sizes, with nothing on the host, and halves those that take too much. */
void nb_size_session(nb_trial *plan, nb_thrift share, uint32_t context);
/* Lengthens the cache and the context of a placement that fits. */
void nb_use_spare_memory(nb_trial *plan);

/* ---- The split (moves.c). Each try returns whether the placement that it leaves fits. ---- */

bool nb_is_fixed_split(const nb_trial *plan);
/* The split that the options fix, or else none. The embedding table may move beside either. */
bool nb_try_given_split(nb_trial *plan, bool may_move_embedding);
bool nb_try_moving_weights(nb_trial *plan, bool must_be_quicker);

#endif
