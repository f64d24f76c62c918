/* What sentence-transformers reads from a checkpoint's folder, as the keys of pooling.h. */
#include "model/checkpoint/checkpoint.h"

#include "base/mapping.h"
#include "format/json.h"
#include "model/pooling.h"

#include <unistd.h>

typedef struct conversion {
    nb_checkpoint *checkpoint;
    const char *folder;
    nb_metadata *metadata;
} conversion;

typedef nb_status file_reader(const conversion *job, yyjson_val *settings);

static nb_status unsupported(const char *name, const char *file) {
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "%s in %s is not supported", name, file);
}

/* `read` is given NULL for a file that is absent. */
static nb_status read_file(const conversion *job, const char *name, file_reader *read) {
    yyjson_doc *document;
    NB_TRY(nb_json_read(job->folder, name, false, &document));
    nb_status status = read(job, yyjson_doc_get_root(document));
    yyjson_doc_free(document);
    return status;
}

static bool is_absent_or(yyjson_val *settings, const char *name, const char *usual) {
    yyjson_val *value = nb_config_find(settings, name);
    return !value || yyjson_equals_str(value, usual);
}

/* ---- The modules ---- */

/* Older files have a flag for each mode, and with none set they take the mean. */
static nb_status find_mode(yyjson_val *settings, nb_text *mode) {
    static const char *const flags[][2] = {{"pooling_mode_cls_token", "cls"},
                                           {"pooling_mode_max_tokens", "max"},
                                           {"pooling_mode_mean_tokens", "mean"},
                                           {"pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"},
                                           {"pooling_mode_weightedmean_tokens", "weightedmean"},
                                           {"pooling_mode_lasttoken", "lasttoken"}};
    yyjson_val *named = nb_config_find(settings, "pooling_mode");
    size_t count = yyjson_arr_size(named);
    *mode = named ? nb_json_string(count ? yyjson_arr_get_first(named) : named) : nb_text_of("mean");
    for (size_t i = 0; !named && i < NB_COUNT(flags); i++) {
        if (!yyjson_is_true(nb_json_get(settings, flags[i][0])))
            continue;
        *mode = nb_text_of(flags[i][1]);
        count++;
    }
    return count > 1 ? unsupported("more than one pooling_mode, such as the mean and another,",
                                   "the Pooling module")
                     : NB_OK;
}

/* include_prompt does not matter to the last token. */
static uint32_t pooling_type_of(nb_text mode) {
    if (nb_text_is(mode, "lasttoken"))
        return NB_POOLING_LAST;
    if (nb_text_is(mode, "mean"))
        return NB_POOLING_MEAN;
    return nb_text_is(mode, "cls") ? NB_POOLING_CLS : NB_POOLING_NONE;
}

static nb_status read_pooling(const conversion *job, yyjson_val *settings) {
    if (!settings)
        return NB_FAIL(NB_ERROR_FORMAT,
                       "the config.json of the Pooling module in " NB_MODULES_FILE " is missing");
    nb_text mode;
    NB_TRY(find_mode(settings, &mode));
    uint32_t type = pooling_type_of(mode);
    if (type == NB_POOLING_NONE)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "the pooling_mode \"%.64s\" is not supported, only lasttoken",
                       mode.data);
    return nb_checkpoint_add_count(job->checkpoint, "pooling_type", type);
}

static nb_status read_normalize(const conversion *job, yyjson_val *settings) {
    if (!is_absent_or(settings, "module_input_name", "sentence_embedding") ||
        !is_absent_or(settings, "module_output_name", "sentence_embedding"))
        return unsupported("another module_input_name or module_output_name", "the Normalize module");
    return nb_metadata_add_bool(job->metadata, NB_KEY_POOLING_NORMALIZES, true);
}

/* The library has moved its classes between its packages, so only a class's own name counts. */
static bool is_module(const char *type, const char *name) {
    static const char package[] = "sentence_transformers.";
    return strncmp(type, package, strlen(package)) == 0 && strcmp(strrchr(type, '.') + 1, name) == 0;
}

static nb_status read_module(const conversion *job, yyjson_val *module, size_t index) {
    const char *type = nb_json_string(nb_json_get(module, "type")).data;
    const char *path = nb_json_string(nb_json_get(module, "path")).data;
    nb_name file = nb_name_of("%s/" NB_CONFIG_FILE, path);
    if (strstr(path, "..") || strlen(path) > NB_NAME_BYTES / 2)
        return NB_FAIL(NB_ERROR_FORMAT,
                       "the path \"%.64s\" in " NB_MODULES_FILE " is too long or leaves the folder", path);
    if (index == 0 && is_module(type, "Transformer") && !*path)
        return NB_OK;
    if (index == 1 && is_module(type, "Pooling"))
        return read_file(job, file.text, read_pooling);
    if (index == 2 && is_module(type, "Normalize"))
        return read_file(job, file.text, read_normalize);
    return NB_FAIL(NB_ERROR_UNSUPPORTED,
                   "the module %.200s in " NB_MODULES_FILE
                   " is not supported, only Transformer, Pooling and Normalize, in that order",
                   type);
}

static nb_status read_modules(const conversion *job, yyjson_val *modules) {
    NB_TRY(nb_metadata_add_bool(job->metadata, NB_KEY_POOLING_NORMALIZES, false));
    size_t index, count;
    yyjson_val *module;
    yyjson_arr_foreach (modules, index, count, module) {
        NB_TRY(read_module(job, module, index));
    }
    return yyjson_arr_size(modules) < 2 ? NB_FAIL(NB_ERROR_FORMAT, NB_MODULES_FILE " lists no Pooling module")
                                        : NB_OK;
}

/* It holds a list, where a model's other files hold an object. */
static nb_status read_modules_file(const conversion *job, const char *path) {
    nb_mapping file;
    NB_TRY(nb_mapping_open(path, &file));
    enum { MAX_BYTES = 1 << 20 };
    yyjson_doc *document = NULL;
    nb_status status = NB_ERROR_LIMIT;
    if (file.bytes <= MAX_BYTES)
        status = nb_json_read_text((nb_text){(const char *)file.data, file.bytes}, NB_JSON_AS_PYTHON,
                                   (nb_json_bounds){64, MAX_BYTES}, &document, &(nb_json_fault){0});
    nb_mapping_close(&file);
    if (status != NB_OK)
        return status == NB_ERROR_MEMORY
                   ? NB_FAIL_MEMORY()
                   : NB_FAIL(status, NB_MODULES_FILE " is not valid JSON of at most 1 MiB");
    status = read_modules(job, yyjson_doc_get_root(document));
    yyjson_doc_free(document);
    return status;
}

/* ---- What happens to the text ---- */

static nb_status read_model_settings(const conversion *job, yyjson_val *settings) {
    if (!is_absent_or(settings, "model_type", "SentenceTransformer"))
        return unsupported("a model_type other than SentenceTransformer", NB_SENTENCE_MODEL_FILE);
    yyjson_val *kept = nb_config_find(settings, "truncate_dim");
    if (kept && yyjson_get_num(kept) < job->checkpoint->decoder.width)
        return unsupported("truncate_dim", NB_SENTENCE_MODEL_FILE);
    yyjson_val *name = nb_config_find(settings, "default_prompt_name");
    if (!name)
        return NB_OK;
    yyjson_val *prompt = nb_json_get(nb_json_get(settings, "prompts"), nb_json_string(name).data);
    if (!yyjson_is_str(prompt) || strlen(yyjson_get_str(prompt)) != yyjson_get_len(prompt))
        return NB_FAIL(NB_ERROR_FORMAT,
                       "default_prompt_name in " NB_SENTENCE_MODEL_FILE " names none of its prompts");
    return nb_metadata_add_text(job->metadata, NB_KEY_POOLING_PROMPT, nb_json_string(prompt));
}

/* A huge number stands for no limit. */
static nb_status add_max_tokens(const conversion *job, yyjson_val *value) {
    double count = yyjson_get_num(value);
    if (!(count >= 1))
        return NB_OK;
    return nb_metadata_add_u32(job->metadata, NB_KEY_POOLING_MAX_TOKENS,
                               count < INT32_MAX ? (uint32_t)count : 0);
}

static nb_status read_tokenizer_settings(const conversion *job, yyjson_val *settings) {
    return add_max_tokens(job, nb_json_get(settings, "model_max_length"));
}

static nb_status check_modalities(yyjson_val *modalities) {
    if (nb_json_get(modalities, "message"))
        return unsupported("a chat template, as the \"message\" of modality_config,",
                           NB_SENTENCE_TRANSFORMER_FILE);
    yyjson_val *text = nb_json_get(modalities, "text");
    if (!is_absent_or(text, "method", "forward") ||
        !is_absent_or(text, "method_output_name", "last_hidden_state"))
        return unsupported("a modality_config other than the last hidden state",
                           NB_SENTENCE_TRANSFORMER_FILE);
    return NB_OK;
}

static nb_status read_transformer_settings(const conversion *job, yyjson_val *settings) {
    static const char *const refused[] = {
        "do_lower_case",  "tokenizer_name_or_path", "processing_kwargs", "model_args",   "model_kwargs",
        "tokenizer_args", "processor_kwargs",       "config_args",       "config_kwargs"};
    for (size_t i = 0; i < NB_COUNT(refused); i++)
        if (nb_config_refuse(settings, refused[i]) != NB_OK)
            return unsupported(refused[i], NB_SENTENCE_TRANSFORMER_FILE);
    if (!is_absent_or(settings, "transformer_task", "feature-extraction"))
        return unsupported("a transformer_task other than feature-extraction", NB_SENTENCE_TRANSFORMER_FILE);
    if (!is_absent_or(settings, "module_output_name", "token_embeddings"))
        return unsupported("a module_output_name other than token_embeddings", NB_SENTENCE_TRANSFORMER_FILE);
    NB_TRY(check_modalities(nb_json_get(settings, "modality_config")));
    return add_max_tokens(job, nb_json_get(settings, "max_seq_length"));
}

/* The tokenizer has refused any end token but the end of text. JSON's limit on depth bounds the recursion. */
static bool adds_end_token(yyjson_val *processor) {
    bool adds = nb_json_get(yyjson_arr_get_last(nb_json_get(processor, "single")), "SpecialToken");
    yyjson_val *parts = nb_json_get(processor, "processors"), *part;
    size_t index, count;
    yyjson_arr_foreach (parts, index, count, part) {
        adds |= adds_end_token(part);
    }
    return adds;
}

static nb_status read_tokenizer(const conversion *job, yyjson_val *tokenizer) {
    bool adds = adds_end_token(nb_json_get(tokenizer, "post_processor"));
    return nb_metadata_add_bool(job->metadata, NB_KEY_POOLING_ADDS_END, adds);
}

static nb_status convert(const conversion *job) {
    const char *modules = nb_arena_format(&job->metadata->arena, "%s/" NB_MODULES_FILE, job->folder);
    const char *pooling = nb_arena_format(&job->metadata->arena, "%s/" NB_USUAL_POOLING_FILE, job->folder);
    if (!modules || !pooling)
        return NB_ERROR_MEMORY;
    if (access(modules, F_OK) == 0)
        NB_TRY(read_modules_file(job, modules));
    else if (access(pooling, F_OK) == 0)
        NB_TRY(read_file(job, NB_USUAL_POOLING_FILE, read_pooling));
    else
        return NB_OK;
    NB_TRY(read_file(job, NB_SENTENCE_MODEL_FILE, read_model_settings));
    NB_TRY(read_file(job, NB_TOKENIZER_CONFIG_FILE, read_tokenizer_settings));
    NB_TRY(read_file(job, NB_SENTENCE_TRANSFORMER_FILE, read_transformer_settings));
    return read_file(job, NB_TOKENIZER_FILE, read_tokenizer);
}

nb_status nb_checkpoint_add_pooling(nb_checkpoint *checkpoint, const char *folder) {
    conversion job = {checkpoint, folder, &checkpoint->store->metadata};
    return nb_checkpoint_defer(checkpoint, NB_KEY_POOLING_REFUSAL, convert(&job));
}
