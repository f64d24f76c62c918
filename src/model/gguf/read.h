/* Shows a GGUF file as the store of a language model. */
#ifndef NB_MODEL_GGUF_READ_H
#define NB_MODEL_GGUF_READ_H

#include "format/store.h"

/* Both fill an empty store; the second, with no tensors. */
nb_status nb_gguf_model_read(const char *path, nb_store *store);
nb_status nb_gguf_model_read_metadata(const char *path, nb_store *store);

#endif
