/* A file's last layers may be for multi-token prediction. The model is whole without them. */
#ifndef NB_MODEL_GGUF_PREDICTION_LAYERS_H
#define NB_MODEL_GGUF_PREDICTION_LAYERS_H

#include "format/store.h"

/* Leaves the store as if it had been converted without them. */
nb_status nb_drop_prediction_layers(nb_store *store);

#endif
