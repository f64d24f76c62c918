/* Brings a repository's files into the cache. */
#ifndef NB_HUB_FETCH_H
#define NB_HUB_FETCH_H

#include "hub/client.h"

/* Whether the file's contents are in the cache, though perhaps under another commit or name. */
bool hub_has_blob(const hub_repository *repository, const hub_file *file);
const char *hub_blob_path(const hub_repository *repository, const hub_file *file);
/* Puts a file in the snapshot (fetch.c). */
nb_status hub_store(hub_remote *remote, const hub_file *file);
/* The same by its name, unless it is there. */
nb_status hub_fetch(hub_remote *remote, const char *name);

/* Removes the file at `path` if it does not have the blob's hash (checksum.c). */
nb_status hub_verify(const hub_repository *repository, const hub_file *file, const char *path);

/* Fetches the files that hold a model's weights (weights.c). Unless `entry` is NULL, it first checks the
 * model that is opened by that name: its first GGUF file or, if that is empty, its folder. */
nb_status hub_fetch_weights(hub_remote *remote, const hub_names *names, const char *entry);

/* These give NB_ERROR_UNSUPPORTED for a model that is sure not to run (preview.c). The first judges the
 * snapshot as it is, and the second adds the headers of files that are still to come. */
nb_status hub_check_snapshot(const hub_repository *repository, const char *entry);
nb_status hub_check_preview(hub_remote *remote, const hub_file *files, size_t count, const char *entry);

#endif
