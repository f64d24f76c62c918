/* The names that people paste: owner/name@revision:tag, and the addresses of the hub's pages and files. */
#ifndef NB_HUB_NAME_H
#define NB_HUB_NAME_H

#include "hub/call.h"

enum { HUB_MAX_NAME_BYTES = 1024 };

#define HUB_MAIN_BRANCH "main"

/* A part that the name leaves out is empty. None can lead out of the cache. */
typedef struct hub_name {
    const char *id;       /* owner/name */
    const char *revision; /* a branch, a tag or a commit */
    const char *folder;   /* in the repository, with a slash at its end */
    const char *selector; /* a GGUF file, or a tag such as Q4_K_M */
    bool is_latest;       /* it has Ollama's tag for the usual choice, which leaves `selector` empty */
} hub_name;

/* Text that is not meant as a hub name at all leaves `id` empty, and is no failure. */
nb_status hub_parse_name(hub_call *call, const char *text, hub_name *name);
/* The hub's address, with no slash at its end. */
const char *hub_endpoint(hub_call *call);
/* For requests, and never for messages: a mirror's address may hold a user and a password. */
const char *hub_endpoint_with_login(hub_call *call);
/* Whether a relative path stays inside its folder. */
bool hub_is_safe_path(const char *path);
bool hub_is_gguf(const char *name);
/* Whether the text has the extension of a model's file, and no tag or revision. */
bool hub_is_file_name(const char *text);

/* For text that is neither a path nor a hub name: what to write instead, or NULL (advice.c). */
const char *hub_advise_on_name(hub_call *call, const char *text);

#endif
