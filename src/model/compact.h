/* The compact form of a checkpoint: Q4_K at any width, in a GGUF container. */
#ifndef NB_MODEL_COMPACT_H
#define NB_MODEL_COMPACT_H

#include "format/store.h"

#include <stdio.h>

/* Quantizes a store of floats into `file`, a slice at a time. `path` is for messages. */
nb_status nb_compact_write(nb_store *source, const nb_model_options *options, FILE *file, const char *path);
/* Fails if the callback asks to stop. */
nb_status nb_report_quantizing(nb_progress progress, uint64_t done, uint64_t total);

/* Fills an empty store from the cached compact file of a checkpoint, which it writes first if need be. */
nb_status nb_compact_open_cached(const char *folder, const nb_model_options *options, nb_store *store);

#endif
