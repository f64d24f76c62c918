#include "model_name.h"

#include "common/common.h"
#include "names/shards.h"

#include <fnmatch.h>
#include <libgen.h>
#include <stdlib.h>
#include <unistd.h>

/* The Hugging Face cache keeps a checkpoint in models--OWNER--NAME/snapshots/COMMIT. NULL for other paths. */
static char *repository_of(const char *path) {
    static const char mark[] = "models--";
    const char *owner = strstr(path, mark);
    if (!owner || fnmatch("models--?*--?*/snapshots/?*", owner, FNM_PATHNAME) != 0)
        return NULL;
    owner += strlen(mark);
    const char *gap = strstr(owner, "--"), *name = gap + 2;
    return format_text("%.*s/%.*s", (int)(gap - owner), owner, (int)strcspn(name, "/"), name);
}

static char *without_ending(const char *file) {
    nb_shard_name shard = nb_parse_shard_name(file);
    size_t length = strlen(file);
    if (shard.prefix_length)
        length = (size_t)shard.prefix_length;
    else if (fnmatch("?*.gguf", file, FNM_CASEFOLD) == 0)
        length -= strlen(".gguf");
    return format_text("%.*s", (int)length, file);
}

char *public_model_name(const char *model) {
    if (access(model, F_OK) != 0)
        return format_text("%s", model);
    /* Links are followed only for "." and "..", as in a cache they lead to files named by their hashes. */
    bool is_dots = fnmatch("?(*/)@(.|..)*(/)", model, FNM_EXTMATCH) == 0;
    char *resolved = is_dots ? realpath(model, NULL) : NULL;
    char *path = resolved ? resolved : format_text("%s", model);
    const char *last = basename(path); /* this also cuts slashes off the path's end */
    char *name = repository_of(path);
    if (!name)
        name = without_ending(last);
    free(path);
    return name;
}
