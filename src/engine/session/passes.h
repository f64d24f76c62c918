/* The forward pass and its parts, as programs that are ready to run on one device or on two. */
#ifndef NB_ENGINE_SESSION_PASSES_H
#define NB_ENGINE_SESSION_PASSES_H

#include "model/forward/forward.h"
#include "model/model.h"

/* Some handovers, and then a program on one side. */
typedef struct nb_stage {
    const nb_handover *handovers;
    uint32_t handover_count;
    nb_side side;
    nb_program program;
    bool streams; /* it is one operation, whose weights go to the main device each time */
} nb_stage;

typedef struct nb_pass {
    nb_stage *stages;
    size_t count;
    bool streams; /* some stage does */
} nb_pass;

/* The largest that any of a side's operations needs. */
uint64_t nb_workspace_bytes(const nb_model *model, const nb_forward *forward, nb_side side, uint32_t batch);

/* Of the operations from `first` to `end`. It points into `forward`. */
nb_status nb_pass_create(nb_pass *pass, nb_arena *arena, const nb_model *model, const nb_forward *forward,
                         size_t first, size_t end, void *const workspaces[NB_SIDES]);
void nb_pass_free(nb_pass *pass, const nb_model *model);
/* The host's stages have run when this returns, and the main device's last has been submitted. */
nb_status nb_pass_run(nb_pass *pass, const nb_model *model, const nb_step steps[NB_SIDES]);

#endif
