/* What the files behind hub.h share. A call that returns false has printed why. */
#ifndef NIBBLE_COMMON_HUB_PARTS_H
#define NIBBLE_COMMON_HUB_PARTS_H

#include "common/common.h"

enum { HASH_BYTES = 65, MAX_LIST_BYTES = 64 << 20 /* of files, or of shards */ };

/* What the hub says of a file. */
typedef struct hub_file {
    const char *name;
    char commit[HASH_BYTES];
    char blob[HASH_BYTES];
    uint64_t bytes;
} hub_file;

typedef struct hub_repository {
    const char *id;          /* owner/name */
    const char *cache;       /* the root of the Hugging Face cache */
    const char *folder;      /* models--owner--name, in that */
    char commit[HASH_BYTES]; /* empty until known */
} hub_repository;

/* ---- Text and settings (cache.c) ---- */

/* The text lasts until hub_free_texts. If memory runs out, the command ends. */
char *hub_text(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));
void hub_free_texts(void);
/* NULL for a variable that is unset or empty. */
const char *hub_setting(const char *variable);
/* NULL if there is no home folder. */
const char *hub_home(void);
/* The start of a file's first line; empty if it cannot be read. */
char *hub_first_line(const char *path);
/* Copies `text` if it is safe as the name of a commit or a blob. */
bool hub_copy_hash(const char *text, char hash[HASH_BYTES]);

/* ---- JSON (json.c) ---- */

/* NULL for text that is not JSON, or that passes a limit: `*excess` then says which, and is otherwise NULL.
 */
yyjson_doc *hub_parse_json(nb_text text, const char **excess);
/* The same for a file of the snapshot. NULL too if it is missing. */
yyjson_doc *hub_read_json(const hub_repository *repository, const char *name, const char **excess);

/* A set of files' names, which last as hub_text's do. Free `names`. */
typedef struct hub_names {
    const char **names;
    size_t count;
} hub_names;

/* Makes a set of the names that have been gathered: sorted, and each there once. */
void hub_sort_names(hub_names *set);
bool hub_has_name(const hub_names *set, const char *name);

/* ---- The cache (cache.c) ---- */

/* Finds the repository's place, and the commit that its main branch was last seen at. */
bool hub_open_cache(hub_repository *repository, const char *id);
char *hub_snapshot_path(const hub_repository *repository, const char *name);
bool hub_is_cached(const hub_repository *repository, const char *name);
/* Whether the commit is known to have no such file. */
bool hub_is_absent(const hub_repository *repository, const char *name);
bool hub_mark_absent(const hub_repository *repository, const char *name);
/* Puts a file in the snapshot. With no commit known, it takes that of the main branch. */
bool hub_fetch(hub_repository *repository, const char *name);
/* Whether files can be added to the snapshot. */
bool hub_is_writable(const hub_repository *repository);
bool hub_save_commit(const hub_repository *repository);

/* ---- The server (client.c) ---- */

/* Sets the commit, and gives the files in it. */
bool hub_list(hub_repository *repository, hub_names *files);
typedef enum hub_answer { HUB_PRESENT, HUB_ABSENT, HUB_NO_ANSWER } hub_answer;
/* Whether the commit has a file. This prints nothing, and soon gives up. */
hub_answer hub_ask(const hub_repository *repository, const char *name);
bool hub_describe(const hub_repository *repository, hub_file *file);
/* Completes the file at `path`, going on from what is there. */
bool hub_download(const hub_repository *repository, const hub_file *file, const char *path);

/* ---- Checksums (checksum.c) ---- */

/* Removes the file at `path` if it does not have the blob's hash. */
bool hub_verify(const hub_repository *repository, const hub_file *file, const char *path);

#endif
