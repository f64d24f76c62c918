/* What we ask of the hub. NB_ERROR_IO means that it gave no usable answer, and NB_ERROR_ARGUMENT that it has
 * the repository but not the revision or the file. */
#ifndef NB_HUB_CLIENT_H
#define NB_HUB_CLIENT_H

#include "hub/cache.h"
#include "hub/http.h"

/* A repository as the hub has it now. */
typedef struct hub_remote {
    hub_repository repository;
    hub_link link;
} hub_remote;

/* What the hub says of a file. */
typedef struct hub_file {
    const char *name;
    char blob[HUB_HASH_BYTES];
    uint64_t bytes;
    uint64_t done_before; /* for progress: the bytes of the files that come before it, and of all */
    uint64_t total;
} hub_file;

/* Sets the commit, and gives the files in it, sorted. */
nb_status hub_list_files(hub_remote *remote, hub_names *files);
/* Sets the commit too, if that is not yet known. */
nb_status hub_describe(hub_remote *remote, const char *name, hub_file *file);
/* Extends `start`, which holds the first bytes of the file, to `bytes`. */
nb_status hub_get_start(hub_remote *remote, const hub_file *file, uint64_t bytes, nb_buffer *start);
/* Completes the file at `path`, going on from what is there. */
nb_status hub_get_file(hub_remote *remote, const hub_file *file, const char *path);

#endif
