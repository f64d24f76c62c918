/* Picks one of a repository's GGUF models. A model in shards goes by the name of its first. */
#ifndef NB_HUB_CHOOSE_H
#define NB_HUB_CHOOSE_H

#include "hub/name.h"

enum { HUB_MAX_SHARDS = 4096 };

typedef struct hub_choice {
    const char *file;
    bool is_exact;     /* no other file, had there been one, could have matched better */
    size_t candidates; /* the models among the files */
} hub_choice;

/* By the name's selector or, without one, the usual choice for the call's purpose. `files` is sorted. */
nb_status hub_choose_gguf(hub_call *call, const hub_name *name, const hub_names *files, hub_choice *choice);
/* Whether any of the files could be chosen with no selector. */
bool hub_has_gguf_model(const hub_name *name, const hub_names *files);
/* The last word of a file's name, such as Q4_K_M or UD-Q4_K_XL. */
const char *hub_tag_of(hub_call *call, const char *file);
/* The name of a shard, from 0, of the model that `file` is part of. A model in one file has only its own. */
const char *hub_shard_name(hub_call *call, const char *file, unsigned index);
/* All of them. */
nb_status hub_shard_names(hub_call *call, const char *file, hub_names *shards);

#endif
