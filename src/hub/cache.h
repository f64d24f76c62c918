/* The cache that huggingface_hub keeps, with its locks, so that either program can use the other's files:
 *
 *   models--owner--name/refs/REVISION           the commit
 *                       blobs/HASH              contents; HASH.incomplete while they arrive
 *                       snapshots/COMMIT/NAME   a link to the blob or, where there are no links, the file
 *                       .no_exist/COMMIT/NAME   marks a file that the commit lacks
 *   .locks/models--owner--name/HASH.lock
 *   blobs/XX/HASH                               contents that huggingface_hub shares between repositories */
#ifndef NB_HUB_CACHE_H
#define NB_HUB_CACHE_H

#include "hub/files.h"
#include "hub/name.h"

enum { HUB_HASH_BYTES = 65 };

#define HUB_MODELS_PREFIX "models--"

/* A repository at one commit. Files are named from the name's folder. */
typedef struct hub_repository {
    hub_call *call;
    hub_name name;
    const char *cache;           /* the root of the Hugging Face cache */
    const char *folder;          /* models--owner--name, in that */
    char commit[HUB_HASH_BYTES]; /* empty until known */
} hub_repository;

/* NULL if there is no home folder. */
const char *hub_home(hub_call *call);
nb_status hub_find_cache(hub_call *call, const char **cache);
/* Copies `text` if it is safe as the name of a commit or a blob. */
bool hub_copy_hash(const char *text, char hash[HUB_HASH_BYTES]);
bool hub_is_commit(const char *revision);

/* Finds the repository's place, and the commit that the revision was last seen at. */
nb_status hub_open_repository(hub_call *call, hub_name name, hub_repository *repository);
/* The same for a folder of the cache, and no commit. False if it is not a model's. */
bool hub_open_folder(hub_call *call, const char *cache, const char *folder, hub_repository *repository);
/* The name's, or the main branch. */
const char *hub_revision(const hub_repository *repository);
/* Of something in the repository's folder; with an empty `name`, of that. */
const char *hub_repository_path(const hub_repository *repository, const char *name);
const char *hub_snapshot_path(const hub_repository *repository, const char *name);
/* Those that have a snapshot. */
hub_names hub_commits(const hub_repository *repository);
/* The revisions that were last seen at the commit. */
hub_names hub_refs_to(const hub_repository *repository, const char *commit);

/* Those of the snapshot that can be opened. */
hub_names hub_cached_files(const hub_repository *repository);
bool hub_is_cached(const hub_repository *repository, const char *name);
/* Whether the commit is known to have no such file. */
bool hub_is_absent(const hub_repository *repository, const char *name);
/* A mark only saves a later request, so it may fail unseen. */
void hub_mark_absent(const hub_repository *repository, const char *name);
nb_status hub_save_commit(const hub_repository *repository);

#endif
