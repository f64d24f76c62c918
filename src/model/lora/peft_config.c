/* adapter_config.json, read as PEFT reads it. */
#include "model/lora/adapter.h"

#include "format/identify.h"
#include "format/json.h"
#include "names/checkpoint.h"

#include <math.h>
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#define WAY_OUT "; merge the adapter with PEFT, and save that"

enum { MAX_PATTERNS = 4096, MAX_PATTERN_BYTES = 1024, MAX_MATCH_STEPS = 10000 };

typedef struct pattern {
    pcre2_code *code;
    bool is_rank; /* or else alpha */
    double value;
} pattern;

/* The settings that are read here, or that show in the tensors, or that matter only in training. PEFT gains
 * variants often, so any other that is set is refused. */
static const char *const known_settings[] = {
    "peft_type",
    "task_type",
    "r",
    "lora_alpha",
    "rank_pattern",
    "alpha_pattern",
    "use_rslora",
    "use_dora",
    "init_lora_weights",
    "ensure_weight_tying",
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "modules_to_save",
    "modules_to_tie",
    "target_modules_to_tie",
    "bias",
    "lora_bias",
    "lora_dropout",
    "inference_mode",
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
    "peft_version",
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    "loftq_config",   /* which counts only with its init_lora_weights */
    "fan_in_fan_out", /* which PEFT resets for a linear module */
    "merge_weights",
    "runtime_config",
    "velora_config",
};

static bool is_set(yyjson_val *value) {
    return value && !yyjson_is_null(value) && !yyjson_is_false(value) &&
           !(yyjson_is_ctn(value) && !yyjson_get_len(value));
}

static nb_status check_known(yyjson_val *root) {
    size_t index, count;
    yyjson_val *name, *value;
    yyjson_obj_foreach (root, index, count, name, value) {
        bool is_note = strncmp(yyjson_get_str(name), "unsloth_", strlen("unsloth_")) == 0;
        bool known = is_note || !is_set(value);
        for (size_t i = 0; i < NB_COUNT(known_settings); i++)
            known = known || yyjson_equals_str(name, known_settings[i]);
        if (!known)
            return NB_FAIL(NB_ERROR_UNSUPPORTED, "%.64s is not supported" WAY_OUT, yyjson_get_str(name));
    }
    return NB_OK;
}

/* Fails for a text that is not among `allowed`, which ends with NULL. */
static nb_status check_choice(yyjson_val *root, const char *name, const char *const *allowed) {
    yyjson_val *value = nb_json_get(root, name);
    while (*allowed && !yyjson_equals_str(value, *allowed))
        allowed++;
    if (*allowed || !yyjson_is_str(value))
        return NB_OK;
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "%s \"%.64s\" is not supported" WAY_OUT, name,
                   yyjson_get_str(value));
}

static nb_status read_number(yyjson_val *value, const char *name, double *number) {
    if (value && !(yyjson_is_num(value) && isfinite(yyjson_get_num(value))))
        return NB_FAIL(NB_ERROR_FORMAT, "%.64s is not a number", name);
    if (value)
        *number = yyjson_get_num(value);
    return NB_OK;
}

static nb_status read_flag(yyjson_val *root, const char *name, bool *flag) {
    yyjson_val *value = nb_json_get(root, name);
    *flag = yyjson_is_true(value);
    return is_set(value) && !*flag ? NB_FAIL(NB_ERROR_FORMAT, "%s is not true or false", name) : NB_OK;
}

/* A key is a regular expression for the end of a module's name, from any dot on. */
static nb_status add_pattern(nb_peft_config *config, const char *key, pattern added) {
    if (strlen(key) > MAX_PATTERN_BYTES || config->patterns.length == MAX_PATTERNS * sizeof added)
        return NB_FAIL(NB_ERROR_LIMIT, "there may be at most %d patterns, of %d bytes each", MAX_PATTERNS,
                       MAX_PATTERN_BYTES);
    NB_TRY(nb_buffer_reserve(&config->patterns, sizeof added));
    char text[MAX_PATTERN_BYTES + sizeof "^(.*\\.)?()$"];
    snprintf(text, sizeof text, "^(.*\\.)?(%s)$", key);
    int error;
    added.code = pcre2_compile((PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED, &error,
                               &(PCRE2_SIZE){0}, NULL);
    if (!added.code)
        return error == PCRE2_ERROR_HEAP_FAILED
                   ? NB_FAIL_MEMORY()
                   : NB_FAIL(NB_ERROR_FORMAT, "the pattern \"%.64s\" is no regular expression", key);
    return nb_buffer_append(&config->patterns, &added, sizeof added);
}

static nb_status read_patterns(yyjson_val *root, const char *name, bool is_rank, nb_peft_config *config) {
    yyjson_val *patterns = nb_json_get(root, name);
    if (is_set(patterns) && !yyjson_is_obj(patterns))
        return NB_FAIL(NB_ERROR_FORMAT, "%s is not an object", name);
    yyjson_obj_iter each = yyjson_obj_iter_with(patterns);
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&each));) {
        pattern added = {.is_rank = is_rank};
        NB_TRY(read_number(yyjson_obj_iter_get_val(key), yyjson_get_str(key), &added.value));
        NB_TRY(add_pattern(config, yyjson_get_str(key), added));
    }
    return NB_OK;
}

static bool targets_every_layer(yyjson_val *root) {
    yyjson_val *targets = nb_json_get(root, "target_modules");
    bool plain = yyjson_is_arr(targets);
    yyjson_arr_iter each = yyjson_arr_iter_with(targets);
    for (yyjson_val *target; (target = yyjson_arr_iter_next(&each));)
        plain = plain && !strpbrk(nb_json_string(target).data, "0123456789");
    return plain && !is_set(nb_json_get(root, "layers_to_transform")) &&
           !is_set(nb_json_get(root, "exclude_modules"));
}

static nb_status read_settings(yyjson_val *root, nb_peft_config *config) {
    if (nb_json_get(root, "lora_parameters"))
        return NB_FAIL(NB_ERROR_UNSUPPORTED,
                       "MLX's adapters are not supported; merge it with mlx_lm.fuse, and open the result");
    if (!yyjson_is_str(nb_json_get(root, "peft_type")))
        return NB_FAIL(NB_ERROR_FORMAT, "there is no peft_type");
    NB_TRY(check_choice(root, "peft_type", (const char *[]){"LORA", NULL}));
    NB_TRY(check_choice(root, "task_type", (const char *[]){"CAUSAL_LM", "FEATURE_EXTRACTION", NULL}));
    /* The others, such as PiSSA and LoftQ, change the base as well, and do not save it. */
    NB_TRY(check_choice(root, "init_lora_weights", (const char *[]){"gaussian", "eva", "orthogonal", NULL}));
    NB_TRY(check_known(root));
    config->rank = config->alpha = 8; /* LoraConfig's defaults */
    NB_TRY(read_number(nb_json_get(root, "r"), "r", &config->rank));
    NB_TRY(read_number(nb_json_get(root, "lora_alpha"), "lora_alpha", &config->alpha));
    NB_TRY(read_flag(root, "use_rslora", &config->stabilized));
    NB_TRY(read_flag(root, "use_dora", &config->dora));
    NB_TRY(read_flag(root, "ensure_weight_tying", &config->keeps_tying));
    config->every_layer = targets_every_layer(root);
    NB_TRY(read_patterns(root, "rank_pattern", true, config));
    return read_patterns(root, "alpha_pattern", false, config);
}

nb_status nb_peft_config_read(const char *folder, nb_peft_config *config) {
    *config = (nb_peft_config){0};
    yyjson_doc *document;
    NB_TRY(nb_json_read(folder, NB_ADAPTER_CONFIG_FILE, false, &document));
    if (!document)
        return NB_FAIL(NB_ERROR_IO, "%s is no PEFT adapter: it has no " NB_ADAPTER_CONFIG_FILE, folder);
    nb_status status = read_settings(yyjson_doc_get_root(document), config);
    yyjson_doc_free(document);
    if (status != NB_OK)
        nb_prefix_error("%s/" NB_ADAPTER_CONFIG_FILE, folder);
    return status;
}

/* The first pattern that matches gives `*value`. */
static nb_status find_value(const nb_peft_config *config, const char *module, bool is_rank, double *value) {
    const pattern *patterns = (const pattern *)config->patterns.data;
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    pcre2_match_context *limits = pcre2_match_context_create(NULL);
    int result = match && limits ? PCRE2_ERROR_NOMATCH : PCRE2_ERROR_NOMEMORY;
    if (limits)
        pcre2_set_match_limit(limits, MAX_MATCH_STEPS);
    for (size_t i = 0; result == PCRE2_ERROR_NOMATCH && i < config->patterns.length / sizeof *patterns; i++) {
        if (patterns[i].is_rank == is_rank)
            result =
                pcre2_match(patterns[i].code, (PCRE2_SPTR)module, PCRE2_ZERO_TERMINATED, 0, 0, match, limits);
        if (result >= 0)
            *value = patterns[i].value;
    }
    pcre2_match_data_free(match);
    pcre2_match_context_free(limits);
    if (result >= 0 || result == PCRE2_ERROR_NOMATCH)
        return NB_OK;
    return result == PCRE2_ERROR_NOMEMORY
               ? NB_FAIL_MEMORY()
               : NB_FAIL(NB_ERROR_LIMIT, "a pattern takes more than %d steps to match %s", MAX_MATCH_STEPS,
                         module);
}

nb_status nb_peft_scale(const nb_peft_config *config, const char *module, uint32_t rank, float *scale) {
    double wanted_rank = config->rank;
    double alpha = config->alpha;
    NB_TRY(find_value(config, module, true, &wanted_rank));
    NB_TRY(find_value(config, module, false, &alpha));
    if (wanted_rank != rank)
        return NB_FAIL(NB_ERROR_FORMAT, "%s has rank %u, but " NB_ADAPTER_CONFIG_FILE " gives it %.0f",
                       module, rank, wanted_rank);
    *scale = (float)(alpha / (config->stabilized ? sqrt(rank) : rank));
    return NB_OK;
}

void nb_peft_config_free(nb_peft_config *config) {
    for (size_t i = 0; i < config->patterns.length / sizeof(pattern); i++)
        pcre2_code_free(((const pattern *)config->patterns.data)[i].code);
    nb_buffer_free(&config->patterns);
}
