/* Which family a config.json describes. */
#include "model/checkpoint/checkpoint.h"

static const nb_checkpoint_family *const families[] = {
    &nb_llama_checkpoint,     &nb_qwen2_checkpoint,   &nb_qwen2_moe_checkpoint, &nb_qwen3_checkpoint,
    &nb_qwen3_moe_checkpoint, &nb_gpt_oss_checkpoint, &nb_gemma3_checkpoint,    &nb_gemma4_checkpoint,
};

nb_status nb_checkpoint_find_family(yyjson_val *config, nb_checkpoint *checkpoint) {
    const char *type = NULL;
    NB_TRY(nb_config_text(config, "model_type", &type));
    if (!type)
        return NB_FAIL(NB_ERROR_FORMAT, "config.json has no model_type");
    const char *model_class = yyjson_get_str(yyjson_arr_get_first(nb_json_get(config, "architectures")));
    for (size_t i = 0; i < NB_COUNT(families); i++) {
        const nb_checkpoint_family *family = families[i];
        bool multimodal = family->multimodal_type && strcmp(type, family->multimodal_type) == 0;
        if (!multimodal && strcmp(type, family->model_type) != 0)
            continue;
        bool bare = model_class && family->bare_class && strcmp(model_class, family->bare_class) == 0;
        const char *usual_class = multimodal ? family->multimodal_class : family->model_class;
        if (model_class && !bare && strcmp(model_class, usual_class) != 0)
            break;
        checkpoint->family = family;
        checkpoint->multimodal = multimodal;
        checkpoint->config = config;
        return multimodal ? nb_config_object(config, "text_config", &checkpoint->config) : NB_OK;
    }
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "the architecture %s (model_type %s) is not supported",
                   model_class ? model_class : type, type);
}
