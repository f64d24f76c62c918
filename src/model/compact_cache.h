/* The cache of checkpoints in their compact form. */
#ifndef NB_MODEL_COMPACT_CACHE_H
#define NB_MODEL_COMPACT_CACHE_H

#include "format/store.h"

/* Fills an empty store from the cached compact file of a checkpoint, which it writes first if need be. */
nb_status nb_compact_open_cached(const char *folder, const nb_model_options *options, nb_store *store);

#endif
