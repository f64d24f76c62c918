/* Which family a config.json describes. */
#include "model/checkpoint/checkpoint.h"

static const nb_checkpoint_family *const families[] = {
    &nb_llama_checkpoint,      &nb_mistral_checkpoint,        &nb_ministral_checkpoint,
    &nb_ministral3_checkpoint, &nb_mixtral_checkpoint,        &nb_smollm3_checkpoint,
    &nb_granite_checkpoint,    &nb_granite_moe_checkpoint,    &nb_granite4_checkpoint,
    &nb_phi3_checkpoint,       &nb_qwen2_checkpoint,          &nb_qwen2_moe_checkpoint,
    &nb_qwen2_vl_checkpoint,   &nb_qwen2_5_vl_checkpoint,     &nb_qwen3_checkpoint,
    &nb_qwen3_moe_checkpoint,  &nb_qwen3_vl_checkpoint,       &nb_qwen3_vl_moe_checkpoint,
    &nb_qwen3_5_checkpoint,    &nb_qwen3_5_moe_checkpoint,    &nb_gpt_oss_checkpoint,
    &nb_gemma_checkpoint,      &nb_gemma2_checkpoint,         &nb_gemma3_checkpoint,
    &nb_gemma4_checkpoint,     &nb_gemma4_unified_checkpoint,
};

/* What config.json calls a model. All but `type` may be NULL. */
typedef struct model_names {
    const char *type;
    const char *model_class;
    const char *text_type;
} model_names;

static bool is_named(const char *name, const char *wanted) {
    return name && wanted && strcmp(name, wanted) == 0;
}

/* A family with no class of its own is only ever a text part. */
static bool is_whole_model(const nb_checkpoint_family *family, model_names names) {
    if (!is_named(names.type, family->model_type) || !family->model_class)
        return false;
    return !names.model_class || is_named(names.model_class, family->model_class) ||
           is_named(names.model_class, family->other_class);
}

/* Some versions of transformers give the text part the type of the whole. */
static bool is_text_part(const nb_checkpoint_family *family, model_names names) {
    if (!is_named(names.type, family->multimodal_type))
        return false;
    bool has_text_class = family->flat_text && is_named(names.model_class, family->model_class);
    if (names.model_class && !is_named(names.model_class, family->multimodal_class) && !has_text_class)
        return false;
    return !names.text_type || is_named(names.text_type, family->model_type) ||
           is_named(names.text_type, names.type);
}

static nb_status refuse(model_names names) {
    enum { SHOWN_BYTES = 48 };
    nb_name_list known = {0};
    for (size_t i = 0; i < NB_COUNT(families); i++) {
        const char *whole = families[i]->multimodal_type;
        if (whole && !(i > 0 && is_named(whole, families[i - 1]->multimodal_type)))
            nb_name_list_add(&known, whole);
        if (families[i]->model_class)
            nb_name_list_add(&known, families[i]->model_type);
    }
    nb_name text_part =
        nb_name_of(", with a text part of %.*s", SHOWN_BYTES, names.text_type ? names.text_type : "");
    return NB_FAIL(
        NB_ERROR_UNSUPPORTED,
        "the architecture %.*s (model_type %.*s%s) is not supported; Nibble runs the language models of "
        "model_type %s",
        SHOWN_BYTES, names.model_class ? names.model_class : names.type, SHOWN_BYTES, names.type,
        names.text_type ? text_part.text : "", known.text);
}

nb_status nb_checkpoint_find_family(yyjson_val *config, nb_checkpoint *checkpoint) {
    model_names names = {
        .model_class = yyjson_get_str(yyjson_arr_get_first(nb_json_get(config, "architectures"))),
        .text_type = yyjson_get_str(nb_json_get(nb_json_get(config, "text_config"), "model_type")),
    };
    NB_TRY(nb_config_text(config, "model_type", &names.type));
    if (!names.type)
        return NB_FAIL(NB_ERROR_FORMAT, "config.json has no model_type");
    for (size_t i = 0; i < NB_COUNT(families); i++) {
        const nb_checkpoint_family *family = families[i];
        checkpoint->multimodal = is_text_part(family, names);
        if (!checkpoint->multimodal && !is_whole_model(family, names))
            continue;
        checkpoint->family = family;
        checkpoint->whole_config = checkpoint->config = config;
        bool is_flat = family->flat_text && !nb_config_find(config, "text_config");
        if (!checkpoint->multimodal || is_flat)
            return NB_OK;
        return nb_config_object(config, "text_config", &checkpoint->config);
    }
    return refuse(names);
}
