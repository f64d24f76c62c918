/* Keeps answers whose masks are slow to make from slowing the others. While others run, the slow ones take
 * turns to be in a step, and their masks get a tenth of the time. */
#ifndef NB_ENGINE_SCHEDULE_PACING_H
#define NB_ENGINE_SCHEDULE_PACING_H

#include "engine/schedule/job.h"

typedef struct nb_pacing {
    double resume_time; /* before which no slow run is let in */
    bool has_others;
    const nb_run *chosen; /* the slow run that is in the next step, or NULL */
} nb_pacing;

/* Call this after each step that the run was in. */
void nb_pacing_count(nb_pacing *pacing, nb_run *run);
/* Call this before each step, and then ask whether a run must sit that step out. */
void nb_pacing_choose(nb_pacing *pacing, const nb_run_list *running);
bool nb_pacing_holds(const nb_pacing *pacing, const nb_run *run);

#endif
