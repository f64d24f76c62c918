/* What the two caches hold. */
#ifndef NB_HUB_LIST_H
#define NB_HUB_LIST_H

#include "base/buffer.h"
#include "hub/copies.h"

/* The repositories of models in the Hugging Face cache, in the order of their names. */
nb_status hub_find_repositories(hub_call *call, hub_repository **repositories, size_t *count);
/* `own_folder` may name a checkpoint outside the hub's cache, or be NULL. */
nb_status hub_find_copies(hub_call *call, const char *own_folder, hub_copies *copies);

#endif
