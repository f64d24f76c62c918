/* Turns the path that a user gave into a store with GGUF's keys, tensor names and row order. */
#ifndef NB_MODEL_LOAD_SOURCE_H
#define NB_MODEL_LOAD_SOURCE_H

#include "format/store.h"

/* Reads a GGUF file or a checkpoint as it is stored. Close the store whether or not the call succeeds. */
nb_status nb_source_read(const char *path, nb_store *store);
/* Merges an adapter into such a store, with no rounding, for it to be quantized. */
nb_status nb_source_merge(const char *lora, nb_store *store);
/* Reads a model to be run, with its adapter. A checkpoint that is not to be kept has the tensors of its
 * cached quantized file, which is written first if need be. With `sizes_only`, its own tensors get their
 * types instead. `*type` is as in nb_model_info. */
nb_status nb_source_open(const char *path, const nb_model_options *options, bool sizes_only, nb_store *store,
                         const char **type);
/* Only what a tokenizer needs: no weights are read and any architecture will do. */
nb_status nb_source_open_tokenizer(const char *path, nb_store *store);

#endif
