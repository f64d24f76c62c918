/* Shows a Hugging Face checkpoint as the store that its conversion to GGUF would give, with no copy of the
 * weights. A family's file says which settings and tensors there are, with the calls below. */
#ifndef NB_MODEL_CHECKPOINT_H
#define NB_MODEL_CHECKPOINT_H

#include "format/store.h"

#include <jansson.h>

/* Fills an empty store: settings, tensors and tokenizer. */
nb_status nb_checkpoint_read(const char *folder, nb_store *store);

typedef struct nb_checkpoint {
    const json_t *config;
    const char *architecture; /* GGUF's name, with which the keys of settings start */
    nb_store stored;          /* under the checkpoint's names */
    bool *taken;              /* for each stored tensor; one that nobody takes is an error */
    nb_store *store;
} nb_checkpoint;

typedef struct nb_checkpoint_family {
    const char *model_type;
    const char *model_class;
    const char *architecture;
    nb_status (*convert)(nb_checkpoint *checkpoint);
} nb_checkpoint_family;

extern const nb_checkpoint_family nb_llama_checkpoint;

/* These leave `*value`, the default, alone if the setting is absent or null. Numbers must be above zero. */
nb_status nb_config_count(const json_t *config, const char *name, uint32_t *value);
nb_status nb_config_real(const json_t *config, const char *name, double *value);
nb_status nb_config_flag(const json_t *config, const char *name, bool *value);
nb_status nb_config_text(const json_t *config, const char *name, const char **value);

/* Each reads a setting as above, and adds it to the store as "<architecture>.<key>". */
nb_status nb_checkpoint_count(nb_checkpoint *checkpoint, const char *name, const char *key, uint32_t *value);
nb_status nb_checkpoint_real(nb_checkpoint *checkpoint, const char *name, const char *key, double *value);
/* Adds the rotation's base and scaling. `head_size` must have been checked against a tensor. */
nb_status nb_checkpoint_rope(nb_checkpoint *checkpoint, uint32_t head_size, uint32_t context);

/* A module of the checkpoint, and GGUF's name for it. */
typedef struct nb_module {
    const char *stored_name;
    const char *name;
    bool has_bias;
    uint32_t rotary_heads; /* if set, each head's rows go from split halves to adjacent pairs */
    uint32_t head_size;
} nb_module;

nb_status nb_checkpoint_take(nb_checkpoint *checkpoint, nb_module module);
/* The same, with names that follow "model.layers.N." and "blk.N.". */
nb_status nb_checkpoint_take_layer(nb_checkpoint *checkpoint, uint32_t layer, nb_module module);
/* The embedding and, unless it is the same matrix, the output layer. */
nb_status nb_checkpoint_take_embeddings(nb_checkpoint *checkpoint, bool tied);

#endif
