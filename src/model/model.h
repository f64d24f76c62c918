#ifndef NB_MODEL_MODEL_H
#define NB_MODEL_MODEL_H

#include "backend/device.h"
#include "model/generation_config.h"
#include "model/layer_table.h"
#include "model/pooling.h"
#include "nibble/engine.h"

struct nb_model {
    nb_device *device;
    nb_memory weights;
    nb_transformer transformer;
    nb_store store; /* closed after loading, unless the table needs it */
    nb_layer_table layer_table;
    nb_model_info info;
    nb_tokenizer *tokenizer;
    nb_status tokenizer_status;
    const char *tokenizer_error;
    nb_generation_config generation;
    nb_pooling pooling;
    nb_arena arena; /* for what the fields above point to */
};

/* Fails as nb_model_open would for these settings and tensors, but loads no weights. */
nb_status nb_model_check(nb_store *store);
/* The same, and says whether the rows of Q and K are in adjacent pairs, as llama.cpp orders them for Llama,
 * rather than as the checkpoint has them. */
nb_status nb_model_pairs_rows(nb_store *store, bool *adjacent);
/* Of a session that asks for none. */
uint32_t nb_model_default_context(const nb_model *model);

#endif
