/* Turns the path that a user gave into a store with GGUF's keys, tensor names and row order. */
#ifndef NB_MODEL_SOURCE_H
#define NB_MODEL_SOURCE_H

#include "format/store.h"

/* For a checkpoint that is not to be kept, this opens its cached compact file, writing that first if
 * need be. Close the store whether or not the call succeeds. */
nb_status nb_source_open(const char *path, const nb_model_options *options, nb_store *store);
/* Only what a tokenizer needs: no weights are read and any architecture will do. */
nb_status nb_source_open_tokenizer(const char *path, nb_store *store);

#endif
