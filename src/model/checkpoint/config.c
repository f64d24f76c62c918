/* The settings of config.json, read as transformers reads them. */
#include "model/checkpoint/checkpoint.h"

#include <float.h>
#include <math.h>

yyjson_val *nb_config_find(yyjson_val *config, const char *name) {
    yyjson_val *value = nb_json_get(config, name);
    return yyjson_is_null(value) ? NULL : value;
}

static nb_status refuse(const char *name, const char *wanted) {
    return NB_FAIL(NB_ERROR_FORMAT, "%s in config.json is not %s", name, wanted);
}

nb_status nb_config_object(yyjson_val *config, const char *name, yyjson_val **value) {
    *value = nb_config_find(config, name);
    return *value && !yyjson_is_obj(*value) ? refuse(name, "an object") : NB_OK;
}

static nb_status read_whole(yyjson_val *config, const char *name, uint32_t min, uint32_t *value) {
    yyjson_val *found = nb_config_find(config, name);
    double number = *value;
    if (found)
        number = yyjson_is_num(found) ? yyjson_get_num(found) : -1;
    if (number < min || number > INT32_MAX || number != floor(number))
        return refuse(name, nb_name_of("a whole number from %u to 2^31 - 1", min).text);
    *value = (uint32_t)number;
    return NB_OK;
}

nb_status nb_config_amount(yyjson_val *config, const char *name, uint32_t *value) {
    return read_whole(config, name, 0, value);
}

nb_status nb_config_count(yyjson_val *config, const char *name, uint32_t *value) {
    return read_whole(config, name, 1, value);
}

nb_status nb_config_real(yyjson_val *config, const char *name, double *value) {
    yyjson_val *found = nb_config_find(config, name);
    double number = found ? yyjson_get_num(found) : *value;
    if (!(number >= FLT_MIN && number <= FLT_MAX))
        return refuse(name, "a positive number");
    *value = number;
    return NB_OK;
}

nb_status nb_config_flag(yyjson_val *config, const char *name, bool *value) {
    yyjson_val *found = nb_config_find(config, name);
    if (found && !yyjson_is_bool(found))
        return refuse(name, "true or false");
    if (found)
        *value = yyjson_is_true(found);
    return NB_OK;
}

nb_status nb_config_text(yyjson_val *config, const char *name, const char **value) {
    yyjson_val *found = nb_config_find(config, name);
    if (found && (!yyjson_is_str(found) || strlen(yyjson_get_str(found)) != yyjson_get_len(found)))
        return refuse(name, "a string");
    if (found)
        *value = yyjson_get_str(found);
    return NB_OK;
}

nb_status nb_config_refuse(yyjson_val *config, const char *name) {
    yyjson_val *found = nb_config_find(config, name);
    if (!found || yyjson_is_false(found) || (yyjson_is_obj(found) && !yyjson_obj_size(found)))
        return NB_OK;
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "%s in config.json is not supported for this model", name);
}

static nb_name full_key(const nb_checkpoint *checkpoint, const char *key) {
    return nb_name_of("%s.%s", checkpoint->family->architecture, key);
}

nb_status nb_checkpoint_add_count(nb_checkpoint *checkpoint, const char *key, uint32_t value) {
    return nb_metadata_add_u32(&checkpoint->store->metadata, full_key(checkpoint, key).text, value);
}

nb_status nb_checkpoint_add_real(nb_checkpoint *checkpoint, const char *key, double value) {
    return nb_metadata_add_f32(&checkpoint->store->metadata, full_key(checkpoint, key).text, (float)value);
}

nb_status nb_checkpoint_add_flag(nb_checkpoint *checkpoint, const char *key, bool value) {
    return nb_metadata_add_bool(&checkpoint->store->metadata, full_key(checkpoint, key).text, value);
}

nb_status nb_checkpoint_add_text(nb_checkpoint *checkpoint, const char *key, const char *value) {
    return nb_metadata_add_text(&checkpoint->store->metadata, full_key(checkpoint, key).text,
                                nb_text_of(value));
}

nb_status nb_checkpoint_add_per_layer(nb_checkpoint *checkpoint, const char *key, nb_value_type type,
                                      const void *items) {
    nb_name full = full_key(checkpoint, key);
    return nb_metadata_add(&checkpoint->store->metadata,
                           (nb_value){full.text, type, true, checkpoint->decoder.layers, items});
}

nb_status nb_checkpoint_count(nb_checkpoint *checkpoint, const char *name, const char *key, uint32_t *value) {
    NB_TRY(nb_config_count(checkpoint->config, name, value));
    return nb_checkpoint_add_count(checkpoint, key, *value);
}

nb_status nb_checkpoint_per_layer(nb_checkpoint *checkpoint, size_t item_bytes, void **items) {
    uint32_t layers = checkpoint->decoder.layers;
    if (layers > NB_MAX_LAYERS)
        return NB_FAIL(NB_ERROR_LIMIT, "num_hidden_layers is %u, past the limit of %d", layers,
                       NB_MAX_LAYERS);
    *items = nb_arena_array(&checkpoint->store->metadata.arena, layers, item_bytes);
    return *items ? NB_OK : NB_ERROR_MEMORY;
}

static nb_status check_activation(const nb_checkpoint *checkpoint) {
    const nb_checkpoint_family *family = checkpoint->family;
    const char *name = family->activation_key ? family->activation_key : "hidden_act";
    const char *wanted = family->gelu ? "gelu_pytorch_tanh" : "silu";
    const char *synonym = family->gelu ? "gelu_new" : "swish";
    const char *activation = wanted;
    NB_TRY(nb_config_text(checkpoint->config, name, &activation));
    /* The first Gemma was published with this name for the tanh form. */
    bool is_misnamed = family == &nb_gemma_checkpoint && strcmp(activation, "gelu") == 0;
    if (strcmp(activation, wanted) != 0 && strcmp(activation, synonym) != 0 && !is_misnamed)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "%s \"%s\" is not supported, only %s", name, activation, wanted);
    return NB_OK;
}

/* The output layer belongs to the whole model, but some versions of transformers save this with the text
 * part. */
static nb_status read_tied(nb_checkpoint *checkpoint) {
    static const char name[] = "tie_word_embeddings";
    const nb_checkpoint_family *family = checkpoint->family;
    bool text_is_tied = false;
    NB_TRY(nb_config_flag(checkpoint->config, name, &text_is_tied));
    bool tied = family->defaults.tied || text_is_tied || (checkpoint->multimodal && family->multimodal_tied);
    NB_TRY(nb_config_flag(checkpoint->whole_config, name, &tied));
    checkpoint->decoder.tied = tied || (family->flat_text && text_is_tied);
    return NB_OK;
}

static nb_status read_heads(nb_checkpoint *checkpoint, nb_decoder_config *decoder) {
    NB_TRY(nb_checkpoint_count(checkpoint, "num_attention_heads", "attention.head_count", &decoder->heads));
    if (!decoder->kv_heads || yyjson_is_null(nb_json_get(checkpoint->config, "num_key_value_heads")))
        decoder->kv_heads = decoder->heads;
    if (!decoder->head_size || yyjson_is_null(nb_json_get(checkpoint->config, "head_dim")))
        decoder->head_size = decoder->width / decoder->heads;
    NB_TRY(nb_checkpoint_count(checkpoint, "num_key_value_heads", "attention.head_count_kv",
                               &decoder->kv_heads));
    NB_TRY(nb_checkpoint_count(checkpoint, "head_dim", "attention.key_length", &decoder->head_size));
    NB_TRY(nb_checkpoint_add_count(checkpoint, "attention.value_length", decoder->head_size));
    return nb_checkpoint_add_count(checkpoint, "rope.dimension_count", decoder->head_size);
}

nb_status nb_checkpoint_decoder(nb_checkpoint *checkpoint) {
    yyjson_val *config = checkpoint->config;
    NB_TRY(check_activation(checkpoint));
    if (yyjson_is_false(nb_json_get(config, "is_causal")))
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "is_causal is false; Nibble runs causal attention only");
    if (!checkpoint->family->per_layer_config)
        NB_TRY(nb_config_refuse(config, "per_layer_config"));

    nb_decoder_config *decoder = &checkpoint->decoder;
    *decoder = checkpoint->family->defaults;
    NB_TRY(nb_checkpoint_count(checkpoint, "num_hidden_layers", "block_count", &decoder->layers));
    NB_TRY(nb_checkpoint_count(checkpoint, "max_position_embeddings", "context_length", &decoder->context));
    NB_TRY(nb_checkpoint_count(checkpoint, "hidden_size", "embedding_length", &decoder->width));
    NB_TRY(nb_checkpoint_count(checkpoint, "intermediate_size", "feed_forward_length", &decoder->mlp_width));
    NB_TRY(nb_checkpoint_count(checkpoint, "vocab_size", "vocab_size", &decoder->vocabulary));
    NB_TRY(read_heads(checkpoint, decoder));
    NB_TRY(nb_config_real(config, "rms_norm_eps", &decoder->epsilon));
    NB_TRY(nb_checkpoint_add_real(checkpoint, "attention.layer_norm_rms_epsilon", decoder->epsilon));
    NB_TRY(nb_config_flag(config, "attention_bias", &decoder->attention_bias));
    NB_TRY(read_tied(checkpoint));
    return checkpoint->family->add_settings(checkpoint);
}

nb_status nb_checkpoint_expert_counts(nb_checkpoint *checkpoint, uint32_t *count, uint32_t used) {
    NB_TRY(nb_config_count(checkpoint->config, "num_experts", count));
    NB_TRY(nb_checkpoint_count(checkpoint, "num_local_experts", "expert_count", count));
    NB_TRY(nb_checkpoint_count(checkpoint, "num_experts_per_tok", "expert_used_count", &used));
    return used > *count ? refuse("num_experts_per_tok", "within the number of experts") : NB_OK;
}

nb_status nb_checkpoint_layers_of_type(const nb_checkpoint *checkpoint, const char *type, bool *has_type) {
    yyjson_val *types = nb_config_find(checkpoint->config, "layer_types");
    if (types && yyjson_arr_size(types) != checkpoint->decoder.layers)
        return refuse("layer_types", "a list with one item a layer");
    size_t layer, count;
    yyjson_val *item;
    yyjson_arr_foreach (types, layer, count, item) {
        const char *name = yyjson_get_str(item);
        if (!name)
            return refuse("layer_types", "a list of strings");
        has_type[layer] = strcmp(name, type) == 0;
        if (!has_type[layer] && strcmp(name, "full_attention") != 0)
            return NB_FAIL(NB_ERROR_UNSUPPORTED, "\"%s\" in layer_types is not supported", name);
    }
    return NB_OK;
}

nb_status nb_checkpoint_layer_types(const nb_checkpoint *checkpoint, bool *sliding) {
    return nb_checkpoint_layers_of_type(checkpoint, "sliding_attention", sliding);
}

nb_status nb_checkpoint_add_windows(nb_checkpoint *checkpoint, const bool *sliding, uint32_t window) {
    if (yyjson_is_null(nb_json_get(checkpoint->config, "sliding_window")) &&
        memchr(sliding, true, checkpoint->decoder.layers))
        return refuse("sliding_window", "set, though there are sliding layers");
    NB_TRY(nb_checkpoint_count(checkpoint, "sliding_window", "attention.sliding_window", &window));
    return nb_checkpoint_add_per_layer(checkpoint, "attention.sliding_window_pattern", NB_VALUE_BOOL,
                                       sliding);
}

nb_status nb_checkpoint_add_common_window(nb_checkpoint *checkpoint, uint32_t window, bool by_layer) {
    uint32_t layers = checkpoint->decoder.layers;
    if (yyjson_is_null(nb_json_get(checkpoint->config, "sliding_window")))
        window = 0;
    else if (nb_config_find(checkpoint->config, "sliding_window"))
        NB_TRY(nb_config_count(checkpoint->config, "sliding_window", &window));
    bool *sliding;
    NB_TRY(nb_checkpoint_per_layer(checkpoint, sizeof *sliding, (void **)&sliding));
    bool has_window = window > 0;
    memset(sliding, has_window, layers);
    NB_TRY(nb_checkpoint_layer_types(checkpoint, sliding));
    if (memchr(sliding, !has_window, layers) && !(by_layer && has_window))
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "layer_types in config.json disagrees with sliding_window");
    bool is_scaled =
        nb_metadata_find(&checkpoint->store->metadata, full_key(checkpoint, "rope.scaling.factor").text);
    bool is_reached = window < checkpoint->decoder.context || is_scaled;
    if (has_window && is_reached && memchr(sliding, true, layers))
        return nb_checkpoint_add_windows(checkpoint, sliding, window);
    return nb_checkpoint_add_count(checkpoint, "attention.sliding_window", 0);
}
