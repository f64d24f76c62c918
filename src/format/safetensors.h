#ifndef NB_FORMAT_SAFETENSORS_H
#define NB_FORMAT_SAFETENSORS_H

#include "format/store.h"

/* Fills an empty store from one file. Tensors keep their names; shapes are reversed, as the store's are. */
nb_status nb_safetensors_read(const char *path, nb_store *store);
/* The same from a folder's model.safetensors, or else from the shards that its index names, or else from the
 * files that nb_is_unindexed_weights takes. */
nb_status nb_safetensors_read_folder(const char *folder, nb_store *store);

#endif
