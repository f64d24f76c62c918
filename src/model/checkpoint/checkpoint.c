#include "model/checkpoint/checkpoint.h"

#include "format/identify.h"
#include "format/json.h"
#include "format/safetensors.h"
#include "text/checkpoint_tokenizer.h"

#include <unistd.h>

static nb_status refuse_quantized(yyjson_val *config, const nb_checkpoint_family *family) {
    yyjson_val *quantization = nb_config_find(config, "quantization_config");
    const char *method = "unnamed";
    NB_TRY(nb_config_text(quantization, "quant_method", &method));
    if (!quantization || (family->quant_method && strcmp(method, family->quant_method) == 0))
        return NB_OK;
    return NB_FAIL(
        NB_ERROR_UNSUPPORTED,
        "quantization_config (method %s) is not supported; use the original checkpoint or a GGUF file",
        method);
}

/* With either of these, transformers runs other weights than ours. */
static nb_status refuse_other_weights(const char *folder, yyjson_val *config, nb_arena *arena) {
    const char *adapter = nb_arena_format(arena, "%s/" NB_ADAPTER_CONFIG_FILE, folder);
    if (!adapter)
        return NB_ERROR_MEMORY;
    if (access(adapter, F_OK) == 0)
        return NB_FAIL(NB_ERROR_UNSUPPORTED,
                       "%s is not supported; merge the adapter into its model, and save that", adapter);
    const char *weights = NB_WEIGHTS_FILE;
    NB_TRY(nb_config_text(config, "transformers_weights", &weights));
    if (strcmp(weights, NB_WEIGHTS_FILE) != 0)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "%s: transformers_weights in config.json is not supported",
                       folder);
    return NB_OK;
}

static nb_status read_config(yyjson_val *config, nb_checkpoint *checkpoint) {
    NB_TRY(nb_checkpoint_find_family(config, checkpoint));
    NB_TRY(refuse_quantized(config, checkpoint->family));
    NB_TRY(refuse_quantized(checkpoint->config, checkpoint->family));
    NB_TRY(nb_metadata_add_text(&checkpoint->store->metadata, "general.architecture",
                                nb_text_of(checkpoint->family->architecture)));
    NB_TRY(nb_checkpoint_decoder(checkpoint));
    /* The output layer belongs to the whole model, not to its text part. */
    return nb_config_flag(config, "tie_word_embeddings", &checkpoint->decoder.tied);
}

nb_status nb_checkpoint_defer(nb_checkpoint *checkpoint, const char *key, nb_status status) {
    if (status == NB_OK || status == NB_ERROR_MEMORY || status == NB_ERROR_IO)
        return status;
    return nb_metadata_add_text(&checkpoint->store->metadata, key, nb_text_of(nb_error_message()));
}

static nb_status convert(const char *folder, yyjson_val *config, nb_checkpoint *checkpoint) {
    NB_TRY(refuse_other_weights(folder, config, &checkpoint->stored.metadata.arena));
    if (!config)
        return NB_FAIL(NB_ERROR_IO, "%s has no config.json", folder);
    NB_TRY(nb_in_file(folder, read_config(config, checkpoint)));
    NB_TRY(nb_safetensors_read_folder(folder, &checkpoint->stored));
    checkpoint->taken =
        nb_arena_array(&checkpoint->stored.metadata.arena, nb_store_count(&checkpoint->stored), sizeof(bool));
    if (!checkpoint->taken)
        return NB_ERROR_MEMORY;
    NB_TRY(nb_in_file(folder, nb_checkpoint_take_ends(checkpoint)));
    NB_TRY(nb_in_file(folder, checkpoint->family->convert(checkpoint)));
    NB_TRY(nb_in_file(folder, nb_checkpoint_check_all_taken(checkpoint)));
    NB_TRY(nb_store_index(checkpoint->store));
    uint32_t tokens = nb_store_find(checkpoint->store, "token_embd.weight")->rows.rows;
    NB_TRY(nb_checkpoint_add_generation(checkpoint, folder, config));
    NB_TRY(nb_checkpoint_add_pooling(checkpoint, folder));
    return nb_read_checkpoint_tokenizer(folder, tokens, &checkpoint->store->metadata);
}

nb_status nb_checkpoint_read(const char *folder, nb_store *store) {
    yyjson_doc *config;
    NB_TRY(nb_json_read(folder, NB_CONFIG_FILE, false, &config));
    nb_checkpoint checkpoint = {.store = store};
    nb_status status = convert(folder, yyjson_doc_get_root(config), &checkpoint);
    store->mappings = checkpoint.stored.mappings;
    checkpoint.stored.mappings = (nb_buffer){0};
    nb_store_close(&checkpoint.stored);
    yyjson_doc_free(config);
    return status;
}
