/* The memory around a model's head: what tells it how to read a step's outputs, and what it leaves for the
 * host. The whole vocabulary's logits are held for only so many rows, so a readout may take several turns. */
#ifndef NB_ENGINE_SESSION_RESULTS_H
#define NB_ENGINE_SESSION_RESULTS_H

#include "engine/session/step.h"
#include "model/forward/forward.h"
#include "model/model.h"

typedef struct nb_results {
    const nb_model *model;
    uint32_t logit_rows;    /* of the whole vocabulary */
    uint64_t edit_capacity; /* in one turn */
    nb_memory logits;
    nb_memory selected; /* token ids */

    /* Each of these three is on the device and on the host. */
    nb_memory orders, masks, report;
    uint32_t *host_masks;
    struct nb_sample_orders *host_orders;
    struct nb_step_report *host_report;
    uint32_t host_overflow; /* the report's flag, for attention that runs on the host */
} nb_results;

/* The rows of a readout that the head takes at once. */
typedef struct nb_turn {
    const nb_readout *readout;
    uint32_t first;
    uint32_t rows;
    uint32_t masks;
    nb_step_shape shape; /* its fields for the head */
} nb_turn;

/* On the main device. */
uint64_t nb_results_bytes(const nb_model *model, uint32_t batch);
/* Points the head's activations at the memory. Free the results whether or not this succeeds. */
nb_status nb_results_create(nb_results *results, nb_arena *arena, const nb_model *model, uint32_t batch,
                            nb_activations *activations);
void nb_results_free(nb_results *results);

/* The longest turn from row `first` on. */
nb_turn nb_results_plan_turn(const nb_results *results, const nb_readout *readout, uint32_t first);
/* Sends what the head needs for the turn. */
nb_status nb_results_prepare(nb_results *results, const nb_turn *turn);
/* Waits for the device, and gives the turn's rows to their readout. */
nb_status nb_results_read(nb_results *results, const nb_turn *turn);
/* Waits for the device. Fails if attention has met a value that the KV cache cannot hold. */
nb_status nb_results_wait(nb_results *results);

#endif
