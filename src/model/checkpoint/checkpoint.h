/* Shows a Hugging Face checkpoint as the store that its conversion to GGUF would give, with no copy of the
 * weights. A family's file says which settings and tensors there are, with the calls below. */
#ifndef NB_MODEL_CHECKPOINT_CHECKPOINT_H
#define NB_MODEL_CHECKPOINT_CHECKPOINT_H

#include "base/error.h"
#include "format/store.h"
#include "model/name.h"
#include "names/checkpoint.h"
#include "json/read.h"

#include <sys/stat.h>

/* Fills an empty store: settings, tensors and tokenizer. */
nb_status nb_checkpoint_read(const char *folder, nb_store *store);

/* ---- The folder (folder.c) ---- */

typedef void nb_file_visitor(void *user, const char *path, const struct stat *facts);
/* Visits each file of the folder that nb_is_checkpoint_file takes. */
nb_status nb_checkpoint_visit(const char *folder, nb_file_visitor *visit, void *user);

/* Changes when one of those files comes, goes or is written to. */
typedef struct nb_fingerprint {
    uint64_t sum;
    double last_change; /* in seconds since the epoch */
} nb_fingerprint;

nb_status nb_fingerprint_take(const char *folder, nb_fingerprint *fingerprint);
/* Adds a file to the nb_fingerprint that `user` points to. */
nb_file_visitor nb_fingerprint_add;
/* Passes on the status of work that read the folder, unless that has changed since `before`. */
nb_status nb_fingerprint_check(const char *folder, nb_fingerprint before, nb_status status);
uint64_t nb_hash_name(const char *name);

/* ---- Families ---- */

/* The settings that every family has. */
typedef struct nb_decoder_config {
    uint32_t layers;
    uint32_t context;
    uint32_t original_context; /* the default of a family that has that setting outside the rope parameters */
    uint32_t width;
    uint32_t mlp_width;
    uint32_t vocabulary;
    uint32_t heads;
    uint32_t kv_heads;  /* as a default, 0 is `heads` */
    uint32_t head_size; /* as a default, 0 is `width / heads` */
    double epsilon;
    double rope_base;
    double rotated_share; /* the default of partial_rotary_factor; 0 is 1 */
    bool tied;
    bool attention_bias;
} nb_decoder_config;

typedef struct nb_checkpoint nb_checkpoint;

typedef struct nb_checkpoint_family {
    const char *model_type;
    const char *model_class;
    const char *other_class;     /* such as one with no output layer, as embedding models are saved */
    const char *multimodal_type; /* of a checkpoint that has this model as its text part */
    const char *multimodal_class;
    bool multimodal_tied;       /* that checkpoint's default for tie_word_embeddings is true */
    bool flat_text;             /* it may hold the text part's settings among its own, with no text_config */
    const char *architecture;   /* GGUF's name, with which the keys of settings start */
    const char *quant_method;   /* the one quantization_config that it takes, if any */
    bool gelu;                  /* or else SiLU */
    const char *activation_key; /* NULL for hidden_act */
    bool longrope_only;         /* it has no other scaling, and older checkpoints call it su or yarn */
    bool partial_rotation;      /* partial_rotary_factor leaves the rest of each head unturned */
    bool norms_from_zero;       /* a norm multiplies by 1 + weight, and GGUF holds that sum */
    bool mlx_sums_norms;        /* so do the checkpoints that MLX saves */
    bool has_extras;            /* any checkpoint may hold vision, and layers that predict further ahead */
    bool per_layer_config;      /* `add_settings` reads that setting */
    nb_decoder_config defaults; /* those of its configuration class in transformers */
    /* Adds all settings but the nb_decoder_config. It needs no stored tensor. */
    nb_status (*add_settings)(nb_checkpoint *checkpoint);
    /* Then takes all tensors but the embedding, the output layer and the last norm. */
    nb_status (*convert)(nb_checkpoint *checkpoint);
} nb_checkpoint_family;

extern const nb_checkpoint_family nb_llama_checkpoint, nb_mistral_checkpoint, nb_ministral_checkpoint,
    nb_ministral3_checkpoint, nb_mixtral_checkpoint, nb_smollm3_checkpoint, nb_granite_checkpoint,
    nb_granite_moe_checkpoint, nb_granite4_checkpoint, nb_phi3_checkpoint, nb_qwen2_checkpoint,
    nb_qwen2_moe_checkpoint, nb_qwen2_vl_checkpoint, nb_qwen2_5_vl_checkpoint, nb_qwen3_checkpoint,
    nb_qwen3_moe_checkpoint, nb_qwen3_vl_checkpoint, nb_qwen3_vl_moe_checkpoint, nb_qwen3_5_checkpoint,
    nb_qwen3_5_moe_checkpoint, nb_gpt_oss_checkpoint, nb_gemma_checkpoint, nb_gemma2_checkpoint,
    nb_gemma3_checkpoint, nb_gemma4_checkpoint, nb_gemma4_unified_checkpoint;

/* The sizes of a gated delta net. */
typedef struct nb_delta_config {
    uint32_t key_heads;
    uint32_t value_heads;
    uint32_t key_size;
    uint32_t value_size;
    uint32_t taps;
} nb_delta_config;

/* Which tensors the layers have, as far as the settings choose. Each family fills in what it needs. */
typedef struct nb_layer_plan {
    const bool *sliding; /* for each layer */
    const bool *routed;  /* for each layer; NULL if none is */
    uint32_t experts;    /* of a routed layer */
    bool shared_expert;  /* beside those */
    bool mlp_bias;
    bool keys_as_values;       /* in the layers that do not slide */
    uint32_t shared_kv_layers; /* the last ones */
    bool layer_embeddings;
    const bool *recurrent; /* for each layer: it has a delta net in place of attention */
    nb_delta_config delta;
} nb_layer_plan;

struct nb_checkpoint {
    const nb_checkpoint_family *family;
    bool multimodal;
    bool norms_from_zero; /* in these files */
    yyjson_val *whole_config;
    yyjson_val *config; /* of the text model */
    nb_decoder_config decoder;
    nb_layer_plan plan;
    const char *prefix; /* of the text model's tensors */
    nb_store stored;    /* under the checkpoint's names */
    bool *taken;        /* for each stored tensor; one that nobody takes is an error */
    nb_store *store;
};

/* Sets `family`, `multimodal` and both configs from the whole of config.json. */
nb_status nb_checkpoint_find_family(yyjson_val *config, nb_checkpoint *checkpoint);

/* ---- Settings ---- */

/* NULL if absent or null. */
yyjson_val *nb_config_find(yyjson_val *config, const char *name);
nb_status nb_config_object(yyjson_val *config, const char *name, yyjson_val **value);
/* These leave `*value`, the default, alone if the setting is absent or null. Only an amount may be zero. */
nb_status nb_config_amount(yyjson_val *config, const char *name, uint32_t *value);
nb_status nb_config_count(yyjson_val *config, const char *name, uint32_t *value);
nb_status nb_config_real(yyjson_val *config, const char *name, double *value);
nb_status nb_config_flag(yyjson_val *config, const char *name, bool *value);
nb_status nb_config_text(yyjson_val *config, const char *name, const char **value);
/* Fails unless the setting is absent, null, false or empty. */
nb_status nb_config_refuse(yyjson_val *config, const char *name);

/* These add "<architecture>.<key>" to the store. An array's items must be in the store's arena. */
nb_status nb_checkpoint_add_count(nb_checkpoint *checkpoint, const char *key, uint32_t value);
nb_status nb_checkpoint_add_real(nb_checkpoint *checkpoint, const char *key, double value);
nb_status nb_checkpoint_add_flag(nb_checkpoint *checkpoint, const char *key, bool value);
nb_status nb_checkpoint_add_text(nb_checkpoint *checkpoint, const char *key, const char *value);
nb_status nb_checkpoint_add_per_layer(nb_checkpoint *checkpoint, const char *key, nb_value_type type,
                                      const void *items);
/* Reads a setting as above, and adds it. */
nb_status nb_checkpoint_count(nb_checkpoint *checkpoint, const char *name, const char *key, uint32_t *value);
/* Zeros in the store's arena, one item a layer. */
nb_status nb_checkpoint_per_layer(nb_checkpoint *checkpoint, size_t item_bytes, void **items);

/* Reads and adds `decoder`, and then the family's own settings. All that config.json alone rules out is
 * refused here, and no stored tensor is needed. */
nb_status nb_checkpoint_decoder(nb_checkpoint *checkpoint);
/* The number of experts, under either of its names, and how many of them a token uses. */
nb_status nb_checkpoint_expert_counts(nb_checkpoint *checkpoint, uint32_t *count, uint32_t used);
/* Lets layer_types, if it is there, say which layers have that `type` rather than full attention. */
nb_status nb_checkpoint_layers_of_type(const nb_checkpoint *checkpoint, const char *type, bool *has_type);
/* The same for the layers that slide. */
nb_status nb_checkpoint_layer_types(const nb_checkpoint *checkpoint, bool *sliding);
/* `window` is the default of sliding_window. */
nb_status nb_checkpoint_add_windows(nb_checkpoint *checkpoint, const bool *sliding, uint32_t window);
/* For a family whose layers all slide if sliding_window is set. `window` is its default, or 0 for null. Only
 * with `by_layer` may layer_types say otherwise. Call it after the rotation is added. */
nb_status nb_checkpoint_add_common_window(nb_checkpoint *checkpoint, uint32_t window, bool by_layer);

/* Reads and adds `plan.delta`, for which `net` has the defaults. */
nb_status nb_checkpoint_add_delta_net(nb_checkpoint *checkpoint, nb_delta_config net);

/* Llama's tensors, for the families that have them too. With `plan.experts`, Mixtral's. */
nb_status nb_checkpoint_take_llama(nb_checkpoint *checkpoint);

/* ---- The folder's other files ----
 * What Nibble cannot honour in these is noted in the store, and fails only the calls that it would change. */

/* Turns a failure into the text of `key`, unless it is one that may pass. */
nb_status nb_checkpoint_defer(nb_checkpoint *checkpoint, const char *key, nb_status status);
/* generation_config.json, or without that the same settings in `config`. */
nb_status nb_checkpoint_add_generation(nb_checkpoint *checkpoint, const char *folder, yyjson_val *config);
/* modules.json, and the other files of sentence-transformers. */
nb_status nb_checkpoint_add_pooling(nb_checkpoint *checkpoint, const char *folder);

/* ---- Rotation ---- */

/* rope_scaling, or else rope_parameters. NULL if there is neither. */
nb_status nb_config_rope(yyjson_val *config, yyjson_val **rope);
/* For a family that rotates all its layers alike. `fallback`, if set, is its default rope_parameters. */
nb_status nb_checkpoint_rope(nb_checkpoint *checkpoint, yyjson_val *fallback);
/* The base and scaling of one object of rope parameters, which may be NULL. */
nb_status nb_checkpoint_add_rope(nb_checkpoint *checkpoint, yyjson_val *rope, double base,
                                 uint32_t head_size);
/* Adds rope_freqs so that only the first `share` of a head's pairs turn. */
nb_status nb_checkpoint_add_partial_rope(nb_checkpoint *checkpoint, double share, uint32_t head_size);
nb_status nb_config_rope_type(yyjson_val *rope, const char **type);
/* The context before the rotation was scaled. */
nb_status nb_checkpoint_original_context(const nb_checkpoint *checkpoint, yyjson_val *rope,
                                         uint32_t *context);

/* ---- Tensors. A layer's names follow "layers.N." and "blk.N.". ---- */

/* A module of the checkpoint, and GGUF's name for it. */
typedef struct nb_module {
    const char *stored_name;
    const char *name;
    bool has_bias;
    bool bare;             /* a tensor of that very name, with no ".weight" */
    uint32_t rotary_heads; /* if set, each head's rows go from split halves to adjacent pairs */
    bool norm_from_one;    /* whatever the family's other norms do */
} nb_module;

typedef struct nb_attention_parts {
    bool bias; /* of Q, K and V */
    bool output_bias;
    bool head_norms;
    bool adjacent_pairs;
    bool keys_as_values;
    bool shares_kv;
} nb_attention_parts;

nb_status nb_checkpoint_take(nb_checkpoint *checkpoint, int layer, nb_module module);
/* A module that has only a weight. */
nb_status nb_checkpoint_take_weight(nb_checkpoint *checkpoint, int layer, const char *stored_name,
                                    const char *name);
/* With the norm before it. */
nb_status nb_checkpoint_take_attention(nb_checkpoint *checkpoint, int layer, nb_attention_parts parts);
/* Likewise. */
nb_status nb_checkpoint_take_delta_net(nb_checkpoint *checkpoint, int layer);
/* Gate, up and down of the module `stored_name`, as "ffn_gate<suffix>" and so on. */
nb_status nb_checkpoint_take_mlp(nb_checkpoint *checkpoint, int layer, const char *stored_name,
                                 const char *suffix, bool has_bias);
/* The embedding, the last norm and, unless it is the embedding, the output layer. Finds `prefix`. */
nb_status nb_checkpoint_take_ends(nb_checkpoint *checkpoint);
/* Whether a tensor belongs to a part of a multimodal model that Nibble skips. */
bool nb_is_vision_or_audio(const char *name);
/* The same for the layers of multi-token prediction, which transformers skips too. */
bool nb_predicts_ahead(const char *name);
nb_status nb_checkpoint_check_all_taken(const nb_checkpoint *checkpoint);

/* `plan.experts` experts in one tensor each, or in one tensor for all, with an expert's gate rows before its
 * up rows. `module` is what transformers calls them today. */
nb_status nb_checkpoint_take_experts(nb_checkpoint *checkpoint, int layer, const char *module);
/* Experts with biases and alternating gate and up rows: packed MXFP4, or transposed floats. */
nb_status nb_checkpoint_take_interleaved_experts(nb_checkpoint *checkpoint, int layer);

/* Marks a stored tensor as taken. NULL if absent. */
const nb_tensor *nb_checkpoint_claim(nb_checkpoint *checkpoint, int layer, const char *stored_name);
/* The same for one that must be there, and hold floats unless `as_bytes`. */
nb_status nb_checkpoint_need(nb_checkpoint *checkpoint, int layer, const char *stored_name, bool as_bytes,
                             const nb_tensor **tensor);
nb_status nb_checkpoint_add(nb_checkpoint *checkpoint, int layer, const char *name, nb_tensor tensor);
/* Adds a vector of floats in the store's arena, for the caller to fill. */
nb_status nb_checkpoint_add_vector(nb_checkpoint *checkpoint, int layer, const char *name, uint32_t length,
                                   float **values);
nb_status nb_checkpoint_add_matrix(nb_checkpoint *checkpoint, int layer, const char *name, uint32_t rows,
                                   uint32_t columns, float **values);

#endif
