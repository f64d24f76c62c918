#include "model/gguf/ollama.h"

#include "base/error.h"
#include "text/keys.h"

#include <math.h>

#define ARCHITECTURE "general.architecture"

enum { MAX_ARCHITECTURE_BYTES = 32, GEMMA3_1B_LAYERS = 26, GEMMA3_SCALED_CONTEXT = 131072 };

static nb_text text_at(const nb_metadata *metadata, const char *key) {
    const nb_value *value = nb_metadata_find(metadata, key);
    bool is_text = value && !value->is_array && value->type == NB_VALUE_STRING;
    return is_text ? *(const nb_text *)value->items : nb_text_of("");
}

nb_name nb_architecture_of(const nb_metadata *metadata) {
    nb_text name = text_at(metadata, ARCHITECTURE);
    return nb_name_of("%.*s", name.length <= MAX_ARCHITECTURE_BYTES ? (int)name.length : 0, name.data);
}

bool nb_is_qwen35(const char *architecture) {
    return strcmp(architecture, "qwen35") == 0 || strcmp(architecture, "qwen35moe") == 0;
}

nb_name nb_setting_key(const nb_metadata *metadata, const char *setting) {
    nb_name architecture = nb_architecture_of(metadata);
    return nb_name_of("%s.%s", architecture.text, setting);
}

static const nb_value *find_setting(const nb_metadata *metadata, const char *setting) {
    nb_name key = nb_setting_key(metadata, setting);
    return nb_metadata_find(metadata, key.text);
}

double nb_setting_number(const nb_metadata *metadata, const char *setting) {
    const nb_value *value = find_setting(metadata, setting);
    return value && !value->is_array && value->type != NB_VALUE_STRING ? nb_value_number(value, 0) : NAN;
}

static bool is_architecture(const nb_metadata *metadata, const char *name) {
    return nb_text_is(text_at(metadata, ARCHITECTURE), name);
}

/* No key names the writer, but each version of the converter leaves one of these marks. */
static bool is_from_ollama(const nb_metadata *metadata) {
    static const char *const keys[] = {NB_KEY_EOS_LIST, "tokenizer.ggml.add_padding_token",
                                       "tokenizer.ggml.add_unknown_token"};
    static const char *const settings[] = {
        "vision.block_count", "mm.tokens_per_image",    "rope.local.freq_base", "rope.global.freq_base",
        "rope.scaling_beta",  "rope.scaling.beta_fast", "ssm.v_head_reordered"};
    for (size_t i = 0; i < NB_COUNT(keys); i++)
        if (nb_metadata_find(metadata, keys[i]))
            return true;
    for (size_t i = 0; i < NB_COUNT(settings); i++)
        if (find_setting(metadata, settings[i]))
            return true;
    if (is_architecture(metadata, "gemma3"))
        return !find_setting(metadata, "attention.layer_norm_rms_epsilon");
    if (is_architecture(metadata, "gemma4"))
        return nb_text_is(text_at(metadata, NB_KEY_KIND), "llama") &&
               !nb_metadata_find(metadata, NB_KEY_RANKED);
    return is_architecture(metadata, "gptoss");
}

static nb_status rename_architecture(nb_metadata *metadata, const char *from, const char *to) {
    if (!is_architecture(metadata, from))
        return NB_OK;
    size_t length = strlen(from);
    for (size_t i = 0; i < nb_metadata_count(metadata); i++) {
        nb_value *value = (nb_value *)metadata->values.data + i;
        if (strncmp(value->key, from, length) != 0 || value->key[length] != '.')
            continue;
        const char *key = nb_arena_format(&metadata->arena, "%s%s", to, value->key + length);
        if (!key)
            return NB_ERROR_MEMORY;
        value->key = key;
    }
    return nb_metadata_add_text(metadata, ARCHITECTURE, nb_text_of(to));
}

/* A file that has both names keeps llama.cpp's value. */
static nb_status rename_setting(nb_metadata *metadata, const char *from, const char *to) {
    nb_name old_key = nb_setting_key(metadata, from), new_key = nb_setting_key(metadata, to);
    const nb_value *value = nb_metadata_find(metadata, old_key.text);
    if (value && !nb_metadata_find(metadata, new_key.text))
        NB_TRY(nb_metadata_add(
            metadata, (nb_value){new_key.text, value->type, value->is_array, value->count, value->items}));
    nb_metadata_remove(metadata, old_key.text);
    return NB_OK;
}

static nb_status rename_settings(nb_metadata *metadata) {
    static const struct {
        const char *from, *to;
        const char *architecture; /* NULL for any */
    } names[] = {
        {"rope.global.freq_base", "rope.freq_base", NULL},
        {"rope.local.freq_base", "rope.freq_base_swa", NULL},
        {"norm_top_k_prob", "expert_weights_norm", NULL},
        /* Ollama's YaRN for Gemma 3 has these keys too, but not the magnitude of transformers'. */
        {"rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast", "mistral3"},
        {"rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow", "mistral3"},
        {"rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier", "mistral3"},
        {"rope.scaling_beta", "attention.temperature_scale", "mistral3"},
    };
    for (size_t i = 0; i < NB_COUNT(names); i++)
        if (!names[i].architecture || is_architecture(metadata, names[i].architecture))
            NB_TRY(rename_setting(metadata, names[i].from, names[i].to));
    return NB_OK;
}

/* llama.cpp has no keys for these, and takes each to be 1. */
static nb_status check_neutral_settings(const nb_metadata *metadata) {
    static const char *const settings[] = {"rope.scaling.mscale", "rope.scaling.extrapolation_factor"};
    for (size_t i = 0; i < NB_COUNT(settings); i++) {
        const nb_value *value = find_setting(metadata, settings[i]);
        if (value && nb_setting_number(metadata, settings[i]) != 1)
            return NB_FAIL(NB_ERROR_UNSUPPORTED, "%s is supported only when it is 1", value->key);
    }
    return NB_OK;
}

/* Where config.json has no scaling, the converter writes Go's zero values. */
static void drop_unset_scaling(nb_metadata *metadata) {
    static const char *const settings[] = {"rope.scaling.factor", "rope.scaling.original_context_length",
                                           "rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"};
    for (size_t i = 0; i < NB_COUNT(settings); i++) {
        nb_name key = nb_setting_key(metadata, settings[i]);
        if (nb_setting_number(metadata, settings[i]) == 0)
            nb_metadata_remove(metadata, key.text);
    }
    nb_name key = nb_setting_key(metadata, "rope.scaling.type");
    const nb_value *value = nb_metadata_find(metadata, key.text);
    nb_text type = text_at(metadata, key.text);
    if (value && value->type == NB_VALUE_STRING && (!type.length || nb_text_is(type, "default")))
        nb_metadata_remove(metadata, key.text);
}

/* The converter takes a head to be the width over the heads, even where it has noted that it is not. */
static nb_status mend_llama(nb_metadata *metadata) {
    double head_size = nb_setting_number(metadata, "attention.head_dim");
    if (!is_architecture(metadata, "llama") || !nb_is_u32(head_size))
        return NB_OK;
    return nb_metadata_add_u32(metadata, "llama.rope.dimension_count", (uint32_t)head_size);
}

static nb_status mend_gemma3(nb_metadata *metadata) {
    /* The 1B model's file states a cap that the model does not have, and Ollama ignores it. */
    if (nb_setting_number(metadata, "block_count") == GEMMA3_1B_LAYERS &&
        nb_setting_number(metadata, "final_logit_softcapping") == 30)
        nb_metadata_remove(metadata, "gemma3.final_logit_softcapping");
    /* The larger models reach their context by scaling, which their files leave out. */
    bool states_scaling =
        find_setting(metadata, "rope.scaling.type") || find_setting(metadata, "rope.scaling.factor");
    if (states_scaling || !(nb_setting_number(metadata, "context_length") >= GEMMA3_SCALED_CONTEXT))
        return NB_OK;
    NB_TRY(nb_metadata_add_text(metadata, "gemma3.rope.scaling.type", nb_text_of("linear")));
    return nb_metadata_add_f32(metadata, "gemma3.rope.scaling.factor", 8);
}

nb_status nb_add_qwen35_rope_sections(nb_metadata *metadata) {
    static const int32_t sections[] = {11, 11, 10, 0};
    nb_name key = nb_setting_key(metadata, "rope.dimension_sections");
    return nb_metadata_add(metadata, (nb_value){key.text, NB_VALUE_I32, true, NB_COUNT(sections), sections});
}

/* Ollama lists 0 KV heads for each delta net, and three sections of the rotation for llama.cpp's four. Nibble
 * would not mind, but llama.cpp would not run what `quantize` makes of the file. */
static nb_status mend_qwen35(nb_metadata *metadata) {
    /* transformers and llama.cpp normalize this family's routes, whatever the setting says. */
    nb_metadata_remove(metadata, "qwen35moe.expert_weights_norm");
    nb_name heads_key = nb_setting_key(metadata, "attention.head_count_kv");
    const nb_value *heads = nb_metadata_find(metadata, heads_key.text);
    double most_heads = 0;
    for (uint64_t i = 0; heads && heads->is_array && heads->type != NB_VALUE_STRING && i < heads->count; i++)
        most_heads = fmax(most_heads, nb_value_number(heads, i));
    if (most_heads > 0 && nb_is_u32(most_heads))
        NB_TRY(nb_metadata_add_u32(metadata, heads_key.text, (uint32_t)most_heads));
    const nb_value *sections = find_setting(metadata, "rope.dimension_sections");
    return sections && sections->count == 4 ? NB_OK : nb_add_qwen35_rope_sections(metadata);
}

nb_status nb_translate_ollama_keys(nb_metadata *metadata) {
    bool from_ollama = is_from_ollama(metadata);
    NB_TRY(rename_architecture(metadata, "gptoss", "gpt-oss"));
    NB_TRY(rename_architecture(metadata, "qwen25vl", "qwen2vl"));
    NB_TRY(rename_settings(metadata));
    NB_TRY(check_neutral_settings(metadata));
    if (is_architecture(metadata, "mistral3") || is_architecture(metadata, "phi3"))
        drop_unset_scaling(metadata);
    NB_TRY(mend_llama(metadata));
    if (from_ollama && is_architecture(metadata, "gemma3"))
        NB_TRY(mend_gemma3(metadata));
    if (from_ollama && nb_is_qwen35(nb_architecture_of(metadata).text))
        NB_TRY(mend_qwen35(metadata));
    return from_ollama && !nb_metadata_find(metadata, NB_KEY_CHAT_TEMPLATE) ? nb_add_family_template(metadata)
                                                                            : NB_OK;
}
