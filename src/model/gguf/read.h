/* Shows a GGUF file as the store of a language model, under llama.cpp's names, whoever wrote it. */
#ifndef NB_MODEL_GGUF_READ_H
#define NB_MODEL_GGUF_READ_H

#include "format/store.h"

/* Both fill an empty store, and refuse a file that is something else, saying what. The second reads no
 * tensors, and so takes a file that is only a vocabulary. */
nb_status nb_gguf_model_read(const char *path, nb_store *store);
nb_status nb_gguf_model_read_metadata(const char *path, nb_store *store);

#endif
