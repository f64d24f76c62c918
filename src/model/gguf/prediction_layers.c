#include "model/gguf/prediction_layers.h"

#include "base/error.h"
#include "model/gguf/ollama.h"
#include "model/name_parts.h"

static nb_status keep_layers(nb_store *store, uint32_t layers, uint32_t stored_layers) {
    nb_tensor *tensors = (nb_tensor *)store->tensors.data;
    size_t kept = 0;
    for (size_t i = 0; i < nb_store_count(store); i++) {
        const char *name = tensors[i].name;
        int64_t layer = nb_take_index(&name, "blk.");
        if (layer < layers || layer >= stored_layers)
            tensors[kept++] = tensors[i];
    }
    store->tensors.length = kept * sizeof *tensors;
    return nb_store_index(store);
}

/* llama.cpp wants these to have one item a layer, in the files that we write too. */
static void shorten_lists(nb_metadata *metadata, uint32_t layers) {
    static const char *const settings[] = {"attention.recurrent_layers", "attention.head_count",
                                           "attention.head_count_kv", "feed_forward_length"};
    for (size_t i = 0; i < NB_COUNT(settings); i++) {
        nb_name key = nb_setting_key(metadata, settings[i]);
        nb_value *list = nb_metadata_edit(metadata, key.text);
        if (list && list->is_array)
            list->count = NB_MIN(list->count, layers);
    }
}

nb_status nb_drop_prediction_layers(nb_store *store) {
    nb_metadata *metadata = &store->metadata;
    nb_name extra_key = nb_setting_key(metadata, "nextn_predict_layers");
    nb_name count_key = nb_setting_key(metadata, "block_count");
    uint32_t extra = 0;
    uint32_t count = 0;
    NB_TRY(nb_metadata_get_u32(metadata, extra_key.text, &extra));
    if (!extra)
        return NB_OK;
    NB_TRY(nb_metadata_get_u32(metadata, count_key.text, &count));
    if (extra >= count)
        return NB_FAIL(NB_ERROR_FORMAT, "%s is %u, which leaves none of the %u layers", extra_key.text, extra,
                       count);

    uint32_t layers = count - extra;
    bool is_draft = nb_store_find(store, nb_name_of("blk.%u.attn_norm.weight", layers).text) &&
                    !nb_store_find(store, "blk.0.attn_norm.weight");
    if (is_draft)
        return NB_FAIL(
            NB_ERROR_UNSUPPORTED,
            "this file holds only a model's layers for multi-token prediction; name the model's own");
    nb_metadata_remove(metadata, extra_key.text);
    shorten_lists(metadata, layers);
    NB_TRY(nb_metadata_add_u32(metadata, count_key.text, layers));
    return keep_layers(store, layers, count);
}
