/* A quantized copy belongs to a snapshot's folder, and each commit has a new folder. These keep a change to a
 * README from costing a new copy, and a change to the model from leaving the old one. */
#ifndef NB_HUB_COPIES_H
#define NB_HUB_COPIES_H

#include "hub/cache.h"

typedef struct hub_copies {
    nb_quantized_copy *items; /* free them with nb_free */
    size_t count;
} hub_copies;

/* The folder of a snapshot that has the very same model as the repository's, and a copy of it. Without one,
 * the repository's own. */
const char *hub_copied_snapshot(const hub_repository *repository, hub_copies copies);
/* Deletes the copies of other commits' models, unless a branch or a tag is still at that commit. */
void hub_delete_outdated_copies(const hub_repository *repository, hub_copies copies);

#endif
