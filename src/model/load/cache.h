/* The cache of checkpoints' quantized tensors. */
#ifndef NB_MODEL_LOAD_CACHE_H
#define NB_MODEL_LOAD_CACHE_H

#include "model/checkpoint/checkpoint.h"
#include "model/quantize/quantize.h"

/* Every entry has this key, for the state of the files that it was made from. */
#define NB_KEY_FINGERPRINT "nibble.source_fingerprint"
/* An entry's keys for the real paths of what it was made from. Entries of older versions lack them. */
#define NB_KEY_SOURCE "nibble.source"
#define NB_KEY_SOURCE_LORA "nibble.lora"

/* The folder of the entries, which may not exist yet. */
nb_status nb_cache_folder(nb_arena *arena, const char **folder);
/* Replaces the tensors of the store just read from `folder` with those of its cached file, which is written
 * first if need be. The settings and the tokenizer stay the checkpoint's, so an entry cannot outdate them. */
nb_status nb_cache_use(const char *folder, nb_fingerprint fingerprint, nb_mix mix,
                       const nb_model_options *options, nb_store *store);

#endif
