/* The JSON files of a checkpoint's tokenizer, and which of them counts where they overlap. The rules are
 * those of transformers 5. */
#ifndef NB_TEXT_CHECKPOINT_FILES_H
#define NB_TEXT_CHECKPOINT_FILES_H

#include "format/json.h"
#include "format/metadata.h"

typedef enum nb_tokenizer_file {
    NB_TOKENIZER_JSON,
    NB_TOKENIZER_CONFIG_JSON,
    NB_CHAT_TEMPLATE_JSON,
    NB_GENERATION_CONFIG_JSON,
    NB_CONFIG_JSON,
    NB_SPECIAL_TOKENS_MAP_JSON, /* these two count only if the settings have no added_tokens_decoder */
    NB_ADDED_TOKENS_JSON,
    NB_TOKENIZER_FILE_COUNT
} nb_tokenizer_file;

/* The class that transformers would load. It decides which settings are read, and their defaults. */
typedef enum nb_tokenizer_class {
    NB_CLASS_GENERIC, /* takes tokenizer.json as it is */
    NB_CLASS_LLAMA,
    NB_CLASS_GEMMA,
    NB_CLASS_GPT2,
    NB_CLASS_QWEN2,
    NB_CLASS_OTHER,
} nb_tokenizer_class;

/* A token that the settings call special. */
typedef struct nb_named_token {
    nb_text variable;  /* by which the chat template knows it; empty for one from a list */
    nb_text name;      /* empty if the variable is not set */
    yyjson_val *given; /* the name, or an object that holds it; NULL for a class's default */
} nb_named_token;

/* The first named tokens are always these. */
enum {
    NB_NAMED_BOS,
    NB_NAMED_EOS,
    NB_NAMED_UNK,
    NB_NAMED_SEP,
    NB_NAMED_PAD,
    NB_NAMED_CLS,
    NB_NAMED_MASK,
    NB_STANDARD_NAMES
};

typedef struct nb_tokenizer_files {
    yyjson_doc *documents[NB_TOKENIZER_FILE_COUNT]; /* NULL for an absent file */
    nb_tokenizer_class tokenizer_class;
    bool fixes_mistral_regex;
    nb_buffer named; /* of nb_named_token */
} nb_tokenizer_files;

/* Reads nothing more if there is no tokenizer.json. Refuses, by name, a setting that we cannot honour. Free
 * `files` whether or not this succeeds. */
nb_status nb_tokenizer_files_read(const char *folder, nb_tokenizer_files *files);
void nb_tokenizer_files_free(nb_tokenizer_files *files);

/* A key at the top of a file, or NULL. */
static inline yyjson_val *nb_file_key(const nb_tokenizer_files *files, nb_tokenizer_file file,
                                      const char *key) {
    return nb_json_get(yyjson_doc_get_root(files->documents[file]), key);
}

static inline yyjson_val *nb_tokenizer_setting(const nb_tokenizer_files *files, const char *key) {
    return nb_file_key(files, NB_TOKENIZER_CONFIG_JSON, key);
}

static inline size_t nb_named_count(const nb_tokenizer_files *files) {
    return files->named.length / sizeof(nb_named_token);
}

static inline nb_named_token *nb_named_at(const nb_tokenizer_files *files, size_t index) {
    return (nb_named_token *)files->named.data + index;
}

/* Files give a token as its name, or as an object that holds it. */
static inline nb_text nb_name_of_token(yyjson_val *token) {
    return nb_json_string(yyjson_is_obj(token) ? nb_json_get(token, "content") : token);
}

static inline bool nb_json_is_set(yyjson_val *object, const char *key) {
    return yyjson_is_true(nb_json_get(object, key));
}

#endif
