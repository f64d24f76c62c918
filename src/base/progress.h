#ifndef NB_BASE_PROGRESS_H
#define NB_BASE_PROGRESS_H

#include "base/error.h"
#include "nibble/engine.h"

/* Fails if the callback asks to stop. */
static inline nb_status nb_report(nb_progress progress, const char *stage, uint64_t done, uint64_t total) {
    if (progress.report && !progress.report(progress.user, stage, done, total))
        return NB_FAIL(NB_ERROR_CANCELLED, "%s was cancelled", stage);
    return NB_OK;
}

#endif
