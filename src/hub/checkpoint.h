/* The files that a checkpoint or a PEFT adapter needs, for the call's purpose. */
#ifndef NB_HUB_CHECKPOINT_H
#define NB_HUB_CHECKPOINT_H

#include "hub/fetch.h"

/* Whether a repository with these files has one. */
bool hub_has_checkpoint(hub_call *call, const hub_names *files);
/* Fails with the reason why it has none. */
nb_status hub_refuse_files(const hub_repository *repository, const hub_names *files);
/* Whether the snapshot's `files` are enough to run. */
bool hub_is_checkpoint_usable(const hub_repository *repository, const hub_names *files);
/* Those of the snapshot that are part of the model, sorted. */
hub_names hub_checkpoint_files(const hub_repository *repository);
/* Whether each file of settings is either cached or known not to exist. */
bool hub_has_all_settings(const hub_repository *repository);
/* `files` are those of the commit. With `check`, a model that cannot run is refused before its weights. */
nb_status hub_fetch_checkpoint(hub_remote *remote, const hub_names *files, bool check);

#endif
