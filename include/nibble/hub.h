/* Downloads models from the Hugging Face hub, and lists and removes what is cached. See docs/hub.md.
 *
 * These calls are in libnibble-hub, so that libnibble needs no libcurl. The rules of engine.h hold, and any
 * thread may call them. */
#ifndef NIBBLE_HUB_H
#define NIBBLE_HUB_H

#include "nibble/engine.h"

#ifdef __cplusplus
extern "C" {
#endif

/* It decides which files are fetched, and what is refused before them. */
typedef enum nb_purpose {
    NB_FOR_MODEL = 0,     /* nb_model_open */
    NB_FOR_TEXT = 1,      /* the same, and the model's tokenizer must be usable too */
    NB_FOR_TOKENIZER = 2, /* nb_tokenizer_open */
    NB_FOR_LORA = 3,      /* nb_model_options.lora */
} nb_purpose;

typedef struct nb_download_options {
    size_t size;
    nb_purpose purpose;
    bool force; /* fetch even a model that Nibble cannot run */
    /* "downloading" and "checking" count bytes. "waiting" counts nothing, and is a chance to cancel. */
    nb_progress progress;
    /* Hears what a user should know, such as which of several files was taken. It gets the progress's `user`.
     */
    void (*on_note)(void *user, const char *note);
    /* Called before a model's weights are fetched, with the path of a stand-in that has only their headers,
     * as for nb_plan_model. Returning false ends the call with NB_ERROR_CANCELLED. It gets that `user` too.
     */
    bool (*on_preview)(void *user, const char *path);
} nb_download_options;

/* Gives the local path of a hub name such as "owner/name:Q4_K_M", after downloading what the cache lacks. A
 * path that exists comes back as it is. NB_ERROR_UNSUPPORTED means that the model's settings or headers show
 * that it cannot run. `options` may be NULL. Free `*path` with nb_free. */
NB_API nb_status nb_download(const char *name, const nb_download_options *options, char **path);

typedef struct nb_cached_model {
    const char *name; /* as nb_download takes it; for a quantized copy, that of its source if it is known */
    const char *kind; /* "checkpoint", "gguf", "adapter", "quantized", "unfinished" or "other" */
    const char *path;
    uint64_t bytes;   /* less those of files that an earlier entry shares */
    bool source_gone; /* a quantized copy of something that is no longer there */
} nb_cached_model;

/* The models in the Hugging Face cache, then the quantized copies. Free `*models` with nb_free. */
NB_API nb_status nb_list(nb_cached_model **models, size_t *count);

/* Deletes a download and its quantized copies. A tag or a revision narrows that to its own files. `name` may
 * also be the path of an entry of nb_list, or of a model of the user's own, which loses only its quantized
 * copies. It is an error if there is nothing to delete. `freed_bytes` may be NULL. */
NB_API nb_status nb_remove(const char *name, uint64_t *freed_bytes);

#ifdef __cplusplus
}
#endif
#endif
