#include "text/checkpoint_files.h"

#include "base/error.h"
#include "base/numbers.h"
#include "names/checkpoint.h"
#include "text/keys.h"

static const char *const file_names[NB_TOKENIZER_FILE_COUNT] = {
    [NB_TOKENIZER_JSON] = NB_TOKENIZER_FILE,
    [NB_TOKENIZER_CONFIG_JSON] = NB_TOKENIZER_CONFIG_FILE,
    [NB_CHAT_TEMPLATE_JSON] = NB_TEMPLATE_JSON_FILE,
    [NB_GENERATION_CONFIG_JSON] = NB_GENERATION_CONFIG_FILE,
    [NB_CONFIG_JSON] = NB_CONFIG_FILE,
    [NB_SPECIAL_TOKENS_MAP_JSON] = NB_SPECIAL_TOKENS_FILE,
    [NB_ADDED_TOKENS_JSON] = NB_ADDED_TOKENS_FILE,
};

static const char *const standard_variables[NB_STANDARD_NAMES] = {
    "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"};

static const char *const default_tokens[NB_CLASS_OTHER + 1][NB_STANDARD_NAMES] = {
    [NB_CLASS_LLAMA] = {"<s>", "</s>", "<unk>"},
    [NB_CLASS_GEMMA] = {"<bos>", "<eos>", "<unk>", [NB_NAMED_PAD] = "<pad>", [NB_NAMED_MASK] = "<mask>"},
    [NB_CLASS_GPT2] = {NB_END_OF_TEXT, NB_END_OF_TEXT, NB_END_OF_TEXT},
    [NB_CLASS_QWEN2] = {NULL, NB_END_OF_TEXT, NB_END_OF_TEXT, [NB_NAMED_PAD] = NB_END_OF_TEXT},
};

static bool starts_with(nb_text text, const char *prefix) {
    return strncmp(text.data, prefix, strlen(prefix)) == 0;
}

static nb_text model_type_of(const nb_tokenizer_files *files) {
    return nb_json_string(nb_file_key(files, NB_CONFIG_JSON, "model_type"));
}

static bool has_normalized_tokens(const nb_tokenizer_files *files) {
    yyjson_val *settings = nb_tokenizer_setting(files, "added_tokens_decoder");
    bool found = false;
    yyjson_obj_iter ids = yyjson_obj_iter_with(settings);
    for (yyjson_val *id; (id = yyjson_obj_iter_next(&ids));)
        found |= nb_json_is_set(yyjson_obj_iter_get_val(id), "normalized");
    yyjson_arr_iter tokens = yyjson_arr_iter_with(nb_file_key(files, NB_TOKENIZER_JSON, "added_tokens"));
    for (yyjson_val *token; !settings && (token = yyjson_arr_iter_next(&tokens));)
        found |= nb_json_is_set(token, "normalized");
    return found;
}

/* For these models transformers takes tokenizer.json as it is, whatever class the files name. But early
 * copies of Mistral 7B have a normalizer that would then hide "</s>" at the end of a word, so they keep their
 * class. */
static bool ignores_named_class(const nb_tokenizer_files *files) {
    static const char models[] = " mistral mistral3 ministral ministral3 phi3 granite granitemoe ";
    bool has_normalizer = yyjson_is_obj(nb_file_key(files, NB_TOKENIZER_JSON, "normalizer"));
    return nb_text_is_word_of(model_type_of(files), models) &&
           !(has_normalizer && has_normalized_tokens(files));
}

static nb_tokenizer_class class_of(const nb_tokenizer_files *files) {
    static const struct {
        const char *prefix; /* "Fast" may follow */
        nb_tokenizer_class tokenizer_class;
    } known[] = {{"PreTrainedTokenizer", NB_CLASS_GENERIC}, {"TokenizersBackend", NB_CLASS_GENERIC},
                 {"LlamaTokenizer", NB_CLASS_LLAMA},        {"GemmaTokenizer", NB_CLASS_GEMMA},
                 {"GPT2Tokenizer", NB_CLASS_GPT2},          {"Qwen2Tokenizer", NB_CLASS_QWEN2}};
    if (ignores_named_class(files))
        return NB_CLASS_GENERIC;
    nb_text model_type = model_type_of(files);
    nb_text name = nb_json_string(nb_tokenizer_setting(files, "tokenizer_class"));
    if (!name.length)
        name = nb_json_string(nb_file_key(files, NB_CONFIG_JSON, "tokenizer_class"));
    for (size_t i = 0; i < NB_COUNT(known); i++)
        if (starts_with(name, known[i].prefix))
            return known[i].tokenizer_class;
    if (name.length)
        return NB_CLASS_OTHER;
    if (starts_with(model_type, "qwen"))
        return NB_CLASS_QWEN2;
    bool is_gemma = starts_with(model_type, "gemma2") || starts_with(model_type, "gemma3");
    return is_gemma ? NB_CLASS_GEMMA : NB_CLASS_GENERIC;
}

static bool is_byte_level(const nb_tokenizer_files *files) {
    return yyjson_equals_str(nb_json_get(nb_file_key(files, NB_TOKENIZER_JSON, "decoder"), "type"),
                             "ByteLevel");
}

/* Other models carry the key too, and there it does nothing. transformers knows Tekken by its size. */
static bool fixes_mistral_regex(const nb_tokenizer_files *files) {
    enum { SMALLER_THAN_TEKKEN = 100000 };
    yyjson_val *vocabulary = nb_json_get(nb_file_key(files, NB_TOKENIZER_JSON, "model"), "vocab");
    return yyjson_is_true(nb_tokenizer_setting(files, "fix_mistral_regex")) &&
           strstr(model_type_of(files).data, "tral") && yyjson_obj_size(vocabulary) > SMALLER_THAN_TEKKEN;
}

static nb_status refuse_setting(const char *key) {
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "tokenizer_config.json: %s is not supported", key);
}

static nb_status check_settings(const nb_tokenizer_files *files) {
    static const char force_clean_up[] =
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";
    yyjson_val *settings = yyjson_doc_get_root(files->documents[NB_TOKENIZER_CONFIG_JSON]);
    if (nb_json_is_set(settings, "split_special_tokens"))
        return refuse_setting("split_special_tokens");
    if (nb_json_is_set(settings, "clean_up_tokenization_spaces") && nb_json_is_set(settings, force_clean_up))
        return refuse_setting(force_clean_up);
    if (yyjson_arr_size(nb_json_get(settings, "fast_tokenizer_files")))
        return refuse_setting("fast_tokenizer_files");
    return NB_OK;
}

static nb_status add_named(nb_tokenizer_files *files, nb_named_token token) {
    return nb_buffer_append(&files->named, &token, sizeof token);
}

/* A later value replaces an earlier one, and null unsets it. */
static nb_status set_variable(nb_tokenizer_files *files, nb_text variable, yyjson_val *given) {
    nb_named_token token = {variable, nb_name_of_token(given), given};
    if (!variable.length || (!token.name.length && !yyjson_is_null(given))) /* such as add_bos_token */
        return NB_OK;
    for (size_t i = 0; i < nb_named_count(files); i++)
        if (nb_text_is(variable, nb_named_at(files, i)->variable.data)) {
            *nb_named_at(files, i) = token;
            return NB_OK;
        }
    if (nb_named_count(files) == NB_MAX_TEMPLATE_TOKENS)
        return NB_FAIL(NB_ERROR_LIMIT, "the tokenizer's settings name more than %d tokens",
                       NB_MAX_TEMPLATE_TOKENS);
    return add_named(files, token);
}

static nb_status read_variables(nb_tokenizer_files *files, yyjson_val *object, const char *suffix) {
    yyjson_obj_iter keys = yyjson_obj_iter_with(object);
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&keys));) {
        nb_text variable = nb_json_string(key);
        if (variable.length >= strlen(suffix) &&
            strcmp(variable.data + variable.length - strlen(suffix), suffix) == 0)
            NB_TRY(set_variable(files, variable, yyjson_obj_iter_get_val(key)));
    }
    return NB_OK;
}

static nb_status read_list(nb_tokenizer_files *files, yyjson_val *list) {
    yyjson_arr_iter items = yyjson_arr_iter_with(list);
    for (yyjson_val *given; (given = yyjson_arr_iter_next(&items));)
        NB_TRY(add_named(files, (nb_named_token){nb_text_of(""), nb_name_of_token(given), given}));
    return NB_OK;
}

static nb_status read_named_tokens(nb_tokenizer_files *files) {
    static const nb_tokenizer_file sources[] = {NB_TOKENIZER_CONFIG_JSON, NB_SPECIAL_TOKENS_MAP_JSON};
    for (size_t i = 0; i < NB_STANDARD_NAMES; i++) {
        const char *name = default_tokens[files->tokenizer_class][i];
        NB_TRY(add_named(
            files, (nb_named_token){nb_text_of(standard_variables[i]), nb_text_of(name ? name : ""), NULL}));
    }
    for (size_t i = 0; i < NB_COUNT(sources); i++) {
        NB_TRY(read_variables(files, yyjson_doc_get_root(files->documents[sources[i]]), "_token"));
        NB_TRY(read_variables(files, nb_file_key(files, sources[i], "extra_special_tokens"), ""));
    }
    for (size_t i = 0; i < NB_COUNT(sources); i++) {
        NB_TRY(read_list(files, nb_file_key(files, sources[i], "extra_special_tokens")));
        NB_TRY(read_list(files, nb_file_key(files, sources[i], "additional_special_tokens")));
    }
    return NB_OK;
}

nb_status nb_tokenizer_files_read(const char *folder, nb_tokenizer_files *files) {
    for (int file = 0; file < NB_TOKENIZER_FILE_COUNT; file++) {
        if (file == NB_SPECIAL_TOKENS_MAP_JSON && nb_tokenizer_setting(files, "added_tokens_decoder"))
            break;
        NB_TRY(nb_json_read(folder, file_names[file], false, &files->documents[file]));
        if (!files->documents[NB_TOKENIZER_JSON])
            return NB_OK;
    }
    files->tokenizer_class = class_of(files);
    /* Llama's class cannot be byte-level. DeepSeek's files name it all the same. */
    if (files->tokenizer_class == NB_CLASS_LLAMA && is_byte_level(files))
        files->tokenizer_class = NB_CLASS_GENERIC;
    files->fixes_mistral_regex = fixes_mistral_regex(files);
    NB_TRY(check_settings(files));
    return read_named_tokens(files);
}

void nb_tokenizer_files_free(nb_tokenizer_files *files) {
    for (int file = 0; file < NB_TOKENIZER_FILE_COUNT; file++)
        yyjson_doc_free(files->documents[file]);
    nb_buffer_free(&files->named);
}
