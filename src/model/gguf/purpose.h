/* GGUF holds much besides language models, and those files often lie in a model's own repository. These
 * checks fail for one, saying what it is and what to do. */
#ifndef NB_MODEL_GGUF_PURPOSE_H
#define NB_MODEL_GGUF_PURPOSE_H

#include "format/store.h"

/* Goes by the keys that are there, so it suits a file that could be read only in part. */
nb_status nb_check_stated_purpose(const char *path, const nb_metadata *metadata);
/* Goes by what a whole file lacks. */
nb_status nb_check_contents(const char *path, const nb_store *store);

#endif
