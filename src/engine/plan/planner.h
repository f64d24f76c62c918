/* Chooses a model's placement before it is loaded: the split, and the sizes of its session. */
#ifndef NB_ENGINE_PLAN_PLANNER_H
#define NB_ENGINE_PLAN_PLANNER_H

#include "engine/plan/footprint.h"

/* What a plan may use. */
typedef struct nb_budget {
    uint64_t main; /* of the main device's memory */
    uint64_t host;
    bool is_one_memory; /* the main device's is the host's */
} nb_budget;

typedef enum nb_gpu_verdict { NB_GPU_IS_USED, NB_GPU_IS_TOO_SMALL, NB_GPU_IS_SLOWER } nb_gpu_verdict;

typedef struct nb_decision {
    nb_budget budget;
    nb_footprint footprint;
    nb_gpu_verdict verdict;
    char unused_gpu[NB_DESCRIPTION_BYTES]; /* its description, unless it is used */
    uint64_t unused_gpu_bytes;             /* its budget */
} nb_decision;

/* Sets the placement of a model that has been read, and the defaults in its info. It gives the model a host
 * device if it is split, or the CPU as its only one if a GPU is of no use. */
nb_status nb_choose_placement(nb_model *model, const nb_model_options *options, nb_decision *decision);

/* The time of one decoding step, where the sides read memory at these rates. */
double nb_decode_seconds(const nb_model *model, const nb_footprint *footprint, const double rates[NB_SIDES]);

/* ---- In words (report.c) ---- */

/* Fills in the model's nb_plan, but for its rate. */
void nb_report_plan(nb_model *model, const nb_decision *decision);
/* The error for a footprint that does not fit. */
nb_status nb_refuse_plan(const nb_model *model, const nb_decision *decision, const nb_session_options *asked,
                         bool is_fixed_split);

#endif
