/* Files and folders. */
#ifndef NB_HUB_FILES_H
#define NB_HUB_FILES_H

#include "hub/call.h"

#include <sys/stat.h>

bool hub_exists(const char *path);
/* The start of a file's first line; empty if it cannot be read. */
const char *hub_first_line(hub_call *call, const char *path);
/* The absolute path with no links in it, as far as it exists. */
const char *hub_real_path(hub_call *call, const char *path);
bool hub_is_inside(const char *path, const char *folder);

/* The names in a folder, sorted. None if it cannot be read. */
hub_names hub_children(hub_call *call, const char *folder);
/* The relative paths of all but the folders below a folder, sorted. Links are not followed. */
hub_names hub_walk(hub_call *call, const char *folder);

nb_status hub_make_parents(hub_call *call, const char *path);
/* `path` with an ending that no other process or thread would choose. */
const char *hub_unique_path(hub_call *call, const char *path);
nb_status hub_write_all(int descriptor, const char *data, size_t bytes, const char *path);
/* The file appears only once it is whole. */
nb_status hub_write_file(hub_call *call, const char *path, const char *text);
/* Deletes a file, a link, or a folder with all that is in it, and adds to `*freed_bytes`. Links are not
 * followed, and a path that is missing is no failure. */
nb_status hub_delete(hub_call *call, const char *path, uint64_t *freed_bytes);

/* Tells files apart whatever their names: the same text for the same file. */
const char *hub_identity(hub_call *call, const struct stat *facts);

#endif
