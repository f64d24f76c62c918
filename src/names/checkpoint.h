/* The files of a Hugging Face checkpoint. A file that the library reads must be listed in checkpoint.c: the
 * command then downloads it, and a change to it renews the quantized cache and stops a table job's resuming.
 */
#ifndef NB_NAMES_CHECKPOINT_H
#define NB_NAMES_CHECKPOINT_H

#include <stdbool.h>

#define NB_CONFIG_FILE "config.json"
#define NB_GENERATION_CONFIG_FILE "generation_config.json"

/* A PEFT adapter's folder has these two. */
#define NB_ADAPTER_CONFIG_FILE "adapter_config.json"
#define NB_ADAPTER_WEIGHTS_FILE "adapter_model.safetensors"

/* Where AutoGPTQ, early AutoAWQ and ModelOpt say how the weights are quantized. */
#define NB_GPTQ_CONFIG_FILE "quantize_config.json"
#define NB_AWQ_CONFIG_FILE "quant_config.json"
#define NB_MODELOPT_CONFIG_FILE "hf_quant_config.json"

#define NB_WEIGHTS_FILE "model.safetensors"
#define NB_WEIGHTS_INDEX_FILE "model.safetensors.index.json"
#define NB_PICKLE_FILE "pytorch_model.bin"
#define NB_PICKLE_INDEX_FILE "pytorch_model.bin.index.json"

#define NB_TOKENIZER_FILE "tokenizer.json"
#define NB_TOKENIZER_CONFIG_FILE "tokenizer_config.json"
#define NB_SPECIAL_TOKENS_FILE "special_tokens_map.json"
#define NB_ADDED_TOKENS_FILE "added_tokens.json"

#define NB_TEMPLATE_FILE "chat_template.jinja"
#define NB_TEMPLATE_JSON_FILE "chat_template.json"
#define NB_TEMPLATES_FOLDER "additional_chat_templates"
#define NB_DEFAULT_TEMPLATE_FILE NB_TEMPLATES_FOLDER "/default.jinja"
#define NB_TOOL_TEMPLATE_FILE NB_TEMPLATES_FOLDER "/tool_use.jinja"

/* Those of sentence-transformers. Each module that the first lists has a folder with an NB_CONFIG_FILE. */
#define NB_MODULES_FILE "modules.json"
#define NB_USUAL_POOLING_FILE "1_Pooling/" NB_CONFIG_FILE
#define NB_SENTENCE_MODEL_FILE "config_sentence_transformers.json"
#define NB_SENTENCE_TRANSFORMER_FILE "sentence_bert_config.json"

typedef enum nb_file_role {
    NB_ROLE_SETTINGS,        /* read if it is there */
    NB_ROLE_MAIN_SETTINGS,   /* the same, and nearly every checkpoint has it */
    NB_ROLE_MODULE_SETTINGS, /* read only beside an NB_MODULES_FILE */
    NB_ROLE_WEIGHTS,         /* holds them, or names the files that do */
    NB_ROLE_OTHER_TOKENIZER, /* a tokenizer in a format that is refused */
    NB_ROLE_UNREAD,          /* a part of the model that only other programs need */
} nb_file_role;

/* A file that a checkpoint may have. */
typedef struct nb_checkpoint_file {
    const char *name; /* from the checkpoint's folder */
    nb_file_role role;
} nb_checkpoint_file;

/* An entry with no name ends it. */
extern const nb_checkpoint_file nb_checkpoint_files[];

/* Whether a file in a checkpoint's folder, or in a folder inside that, is part of the model. Only the last
 * part of `path` counts. */
bool nb_is_checkpoint_file(const char *path);

/* Whether a file holds weights in a checkpoint that has no NB_WEIGHTS_FILE, and no index that names any of
 * its files. Many MLX checkpoints have the index of the model that they were made from. */
bool nb_is_unindexed_weights(const char *name);

#endif
