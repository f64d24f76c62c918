/* The cache of checkpoints' quantized tensors. */
#ifndef NB_MODEL_LOAD_CACHE_H
#define NB_MODEL_LOAD_CACHE_H

#include "model/checkpoint/checkpoint.h"
#include "model/quantize/quantize.h"

/* Replaces the tensors of the store just read from `folder` with those of its cached file, which is written
 * first if need be. The settings and the tokenizer stay the checkpoint's, so an entry cannot outdate them. */
nb_status nb_cache_use(const char *folder, nb_fingerprint fingerprint, nb_mix mix,
                       const nb_model_options *options, nb_store *store);

#endif
