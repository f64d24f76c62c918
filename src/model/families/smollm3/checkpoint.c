/* Checkpoints of SmolLM3. */
#include "model/checkpoint/checkpoint.h"

enum { USUAL_INTERVAL = 4 };

/* Despite its name, no_rope_layers has a 1 for each layer that rotates. */
static nb_status read_rotating_layers(const nb_checkpoint *checkpoint, bool *rotates) {
    uint32_t interval = USUAL_INTERVAL;
    NB_TRY(nb_config_count(checkpoint->config, "no_rope_layer_interval", &interval));
    yyjson_val *listed = nb_config_find(checkpoint->config, "no_rope_layers");
    for (uint32_t i = 0; i < checkpoint->decoder.layers; i++) {
        yyjson_val *item = yyjson_arr_get(listed, i);
        if (listed && !yyjson_is_int(item))
            return NB_FAIL(NB_ERROR_FORMAT, "no_rope_layers in config.json has no whole number for layer %u",
                           i);
        rotates[i] = listed ? yyjson_get_num(item) != 0 : (i + 1) % interval != 0;
    }
    return NB_OK;
}

/* Under use_sliding_window, the layers that do not rotate slide. */
static nb_status add_windows(nb_checkpoint *checkpoint, const bool *rotates) {
    uint32_t layers = checkpoint->decoder.layers;
    bool enabled = false;
    bool *sliding;
    NB_TRY(nb_config_flag(checkpoint->config, "use_sliding_window", &enabled));
    enabled = enabled && nb_config_find(checkpoint->config, "sliding_window");
    NB_TRY(nb_checkpoint_per_layer(checkpoint, sizeof *sliding, (void **)&sliding));
    for (uint32_t i = 0; i < layers; i++)
        sliding[i] = enabled && !rotates[i];
    NB_TRY(nb_checkpoint_layer_types(checkpoint, sliding));
    if (!memchr(sliding, true, layers))
        return NB_OK;
    if (!enabled)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "layer_types in config.json disagrees with use_sliding_window");
    return nb_checkpoint_add_windows(checkpoint, sliding, 0);
}

static nb_status add_settings(nb_checkpoint *checkpoint) {
    bool *rotates;
    NB_TRY(nb_checkpoint_per_layer(checkpoint, sizeof *rotates, (void **)&rotates));
    NB_TRY(read_rotating_layers(checkpoint, rotates));
    bool is_usual = true;
    for (uint32_t i = 0; i < checkpoint->decoder.layers; i++)
        is_usual &= rotates[i] == ((i + 1) % USUAL_INTERVAL != 0);
    if (!is_usual)
        NB_TRY(nb_checkpoint_add_per_layer(checkpoint, "rope.layers", NB_VALUE_BOOL, rotates));
    NB_TRY(add_windows(checkpoint, rotates));
    return nb_llama_checkpoint.add_settings(checkpoint);
}

const nb_checkpoint_family nb_smollm3_checkpoint = {
    .model_type = "smollm3",
    .model_class = "SmolLM3ForCausalLM",
    .architecture = "smollm3",
    .defaults = {.layers = 36,
                 .context = 32768,
                 .width = 2048,
                 .mlp_width = 11008,
                 .vocabulary = 128256,
                 .heads = 16,
                 .kv_heads = 4,
                 .epsilon = 1e-6,
                 .rope_base = 2e6,
                 .tied = true},
    .add_settings = add_settings,
    .convert = nb_checkpoint_take_llama,
};
