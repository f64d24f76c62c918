#include "model/checkpoint/checkpoint.h"

#include "format/identify.h"
#include "format/json.h"
#include "format/safetensors.h"
#include "model/checkpoint/quantized/quantized.h"
#include "model/name_parts.h"
#include "text/checkpoint_tokenizer.h"

#include <unistd.h>

static nb_status refuse_adapter(const char *folder) {
    yyjson_doc *config;
    NB_TRY(nb_json_read(folder, NB_ADAPTER_CONFIG_FILE, true, &config));
    const char *base = yyjson_get_str(nb_json_get(yyjson_doc_get_root(config), "base_model_name_or_path"));
    nb_set_error("%s is a LoRA adapter for %.200s (it has " NB_ADAPTER_CONFIG_FILE
                 "); open that model, with this folder as its lora",
                 folder, base && *base ? base : "another model");
    yyjson_doc_free(config);
    return NB_ERROR_UNSUPPORTED;
}

/* With either of these, transformers runs other weights than ours. */
static nb_status refuse_other_weights(const char *folder, yyjson_val *config, nb_arena *arena) {
    const char *adapter = nb_arena_format(arena, "%s/" NB_ADAPTER_CONFIG_FILE, folder);
    if (!adapter)
        return NB_ERROR_MEMORY;
    if (access(adapter, F_OK) == 0)
        return refuse_adapter(folder);
    const char *weights = NB_WEIGHTS_FILE;
    NB_TRY(nb_config_text(config, "transformers_weights", &weights));
    if (strcmp(weights, NB_WEIGHTS_FILE) != 0)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "%s: transformers_weights in config.json is not supported",
                       folder);
    return NB_OK;
}

static nb_status read_config(yyjson_val *config, nb_checkpoint *checkpoint) {
    NB_TRY(nb_checkpoint_find_family(config, checkpoint));
    NB_TRY(nb_metadata_add_text(&checkpoint->store->metadata, "general.architecture",
                                nb_text_of(checkpoint->family->architecture)));
    return nb_checkpoint_decoder(checkpoint);
}

nb_status nb_checkpoint_defer(nb_checkpoint *checkpoint, const char *key, nb_status status) {
    if (status == NB_OK || status == NB_ERROR_MEMORY || status == NB_ERROR_IO)
        return status;
    return nb_metadata_add_text(&checkpoint->store->metadata, key, nb_text_of(nb_error_message()));
}

/* MLX saves a convolution as [channels][taps][1], and PyTorch as [channels][1][taps]. mlx-lm goes by that
 * too, and nothing else tells its unquantized checkpoints apart. */
static bool is_saved_by_mlx(const nb_store *stored, const nb_quantization *quantization) {
    for (size_t i = 0; i < nb_store_count(stored); i++) {
        const nb_tensor *tensor = nb_store_at(stored, i);
        if (nb_ends_with(tensor->name, "linear_attn.conv1d.weight") && tensor->rank == 3 &&
            tensor->shape[0] != tensor->shape[1])
            return tensor->shape[0] == 1;
    }
    return quantization->method == NB_MLX;
}

static nb_status convert(const char *folder, yyjson_val *config, nb_checkpoint *checkpoint) {
    NB_TRY(refuse_other_weights(folder, config, &checkpoint->stored.metadata.arena));
    if (!config)
        return NB_FAIL(NB_ERROR_IO, "%s has no config.json", folder);
    NB_TRY(nb_in_file(folder, read_config(config, checkpoint)));
    nb_quantization quantization;
    NB_TRY(nb_quantization_read(folder, config, checkpoint, &quantization));
    NB_TRY(nb_safetensors_read_folder(folder, &checkpoint->stored));
    NB_TRY(nb_in_file(folder, nb_quantization_join(&quantization, checkpoint)));
    const nb_checkpoint_family *family = checkpoint->family;
    bool norms_are_summed = family->mlx_sums_norms && is_saved_by_mlx(&checkpoint->stored, &quantization);
    checkpoint->norms_from_zero = family->norms_from_zero && !norms_are_summed;
    NB_TRY(nb_in_file(folder, nb_checkpoint_take_ends(checkpoint)));
    NB_TRY(nb_in_file(folder, family->convert(checkpoint)));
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
