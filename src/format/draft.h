/* A file that takes its name only once it is whole. Until then it is "<path>.part", and locked: a second
 * writer waits its turn, and what a killed one left behind is removed. A signal that would end the process
 * removes its drafts first. */
#ifndef NB_FORMAT_DRAFT_H
#define NB_FORMAT_DRAFT_H

#include "nibble/engine.h"
#include "privacy/privacy.h"

#include <limits.h>

#define NB_DRAFT_ENDING ".part"

typedef struct nb_draft {
    const char *path;
    char part_path[PATH_MAX];
    int descriptor;
    pid_t owner; /* a forked child must leave it alone */
} nb_draft;

/* The draft starts empty. `progress` can cancel the wait. Close it only if this succeeds. */
nb_status nb_draft_open(nb_draft *draft, const char *path, const nb_privacy *privacy, nb_progress progress);
/* Claims the room, so that a full disk shows before the work. */
nb_status nb_draft_reserve(const nb_draft *draft, uint64_t bytes);
nb_status nb_draft_write(const nb_draft *draft, uint64_t offset, const void *data, size_t bytes);
nb_status nb_draft_publish(nb_draft *draft);
/* Removes a draft that was not published. */
void nb_draft_close(nb_draft *draft);
/* Removes a draft's file, if it is certain that nobody writes it. */
void nb_draft_remove_abandoned(const char *part_path);

#endif
