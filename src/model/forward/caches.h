/* What layers keep between steps: their parts of KV pages, and of states. */
#ifndef NB_MODEL_FORWARD_CACHES_H
#define NB_MODEL_FORWARD_CACHES_H

#include "model/transformer.h"

/* NULL is f16. */
nb_status nb_cache_type_find(const char *name, nb_cache_type *type);
const char *nb_cache_type_name(nb_cache_type type);

/* Whether later steps depend on what it computes, so that it must run on every token. */
bool nb_keeps_state(const nb_mixer *mixer);
uint64_t nb_kv_page_bytes(const nb_transformer *model, nb_layers layers, nb_kv_pool pool, nb_cache_type type);
/* What one sequence keeps in those layers' delta nets. */
uint64_t nb_state_bytes(const nb_transformer *model, nb_layers layers);
/* An operation with only its sizes. */
nb_delta_op nb_delta_sizes(const nb_delta_net *net);

#endif
