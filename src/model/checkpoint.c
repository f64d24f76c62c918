#include "model/checkpoint.h"

#include "format/identify.h"
#include "format/json.h"
#include "format/safetensors.h"
#include "text/checkpoint_tokenizer.h"

#include <inttypes.h>

static const nb_checkpoint_family *const families[] = {&nb_llama_checkpoint};

static const nb_tensor *claim(nb_checkpoint *checkpoint, const char *name) {
    const nb_tensor *tensor = nb_store_find(&checkpoint->stored, name);
    if (tensor)
        checkpoint->taken[tensor - nb_store_at(&checkpoint->stored, 0)] = true;
    return tensor;
}

static nb_status pair_rotary_rows(nb_tensor *tensor, nb_module module, nb_arena *arena) {
    uint64_t count = tensor->shape[tensor->rank - 1];
    uint32_t size = module.head_size;
    if (count != (uint64_t)module.rotary_heads * size || size % 2)
        return NB_FAIL(NB_ERROR_FORMAT,
                       "tensor %s has %" PRIu64 " rows, not %u heads of an even head_dim (%u)", tensor->name,
                       count, module.rotary_heads, size);
    uint32_t *order = nb_arena_array(arena, count, sizeof *order);
    if (!order)
        return NB_ERROR_MEMORY;
    for (uint32_t row = 0; row < count; row++)
        order[row] = row - row % size + row % size / 2 + row % 2 * (size / 2);
    if (tensor->rank == 2) {
        tensor->rows.order = order;
        return NB_OK;
    }
    /* A bias is a single row, so it is copied. */
    size_t item = tensor->rows.column_stride;
    uint8_t *copy = nb_arena_array(arena, count, item);
    if (!copy)
        return NB_ERROR_MEMORY;
    for (uint64_t i = 0; i < count; i++)
        memcpy(copy + i * item, tensor->data + order[i] * item, item);
    tensor->data = tensor->rows.data = copy;
    return NB_OK;
}

static nb_status take_part(nb_checkpoint *checkpoint, nb_module module, const char *part) {
    nb_arena *arena = &checkpoint->store->metadata.arena;
    const char *stored_name =
        nb_arena_format(&checkpoint->stored.metadata.arena, "%s.%s", module.stored_name, part);
    const char *name = nb_arena_format(arena, "%s.%s", module.name, part);
    if (!stored_name || !name)
        return NB_ERROR_MEMORY;
    const nb_tensor *stored = claim(checkpoint, stored_name);
    if (!stored)
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s is missing", stored_name);
    if (!stored->supported)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "tensor %s has type %s; a checkpoint must be F32, F16 or BF16",
                       stored_name, stored->type_name);
    if (!stored->bytes || stored->rank < 1 || stored->rank > 2)
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s is neither a vector nor a matrix", stored_name);
    nb_tensor tensor = *stored;
    if (module.rotary_heads)
        NB_TRY(pair_rotary_rows(&tensor, module, arena));
    tensor.name = name;
    return nb_store_add(checkpoint->store, tensor);
}

nb_status nb_checkpoint_take(nb_checkpoint *checkpoint, nb_module module) {
    NB_TRY(take_part(checkpoint, module, "weight"));
    return module.has_bias ? take_part(checkpoint, module, "bias") : NB_OK;
}

nb_status nb_checkpoint_take_layer(nb_checkpoint *checkpoint, uint32_t layer, nb_module module) {
    nb_arena *scratch = &checkpoint->stored.metadata.arena;
    module.stored_name = nb_arena_format(scratch, "model.layers.%u.%s", layer, module.stored_name);
    module.name = nb_arena_format(scratch, "blk.%u.%s", layer, module.name);
    return module.stored_name && module.name ? nb_checkpoint_take(checkpoint, module) : NB_ERROR_MEMORY;
}

static bool same_tensor(const nb_store *store, const nb_tensor *a, const nb_tensor *b) {
    enum { SLICE_BYTES = 4 << 20 };
    bool same = strcmp(a->type_name, b->type_name) == 0 && memcmp(a->shape, b->shape, sizeof a->shape) == 0;
    for (uint64_t done = 0; same && done < a->bytes; done += SLICE_BYTES) {
        size_t bytes = NB_MIN(a->bytes - done, SLICE_BYTES);
        same = memcmp(a->data + done, b->data + done, bytes) == 0;
        nb_store_release_bytes(store, a->data + done, bytes);
        nb_store_release_bytes(store, b->data + done, bytes);
    }
    return same;
}

/* A tied checkpoint may hold both matrices. If they differ, transformers keeps them apart too. */
nb_status nb_checkpoint_take_embeddings(nb_checkpoint *checkpoint, bool tied) {
    const nb_tensor *input = claim(checkpoint, "model.embed_tokens.weight");
    const nb_tensor *output = claim(checkpoint, "lm_head.weight");
    const char *table = tied && output && !input ? "lm_head" : "model.embed_tokens";
    NB_TRY(nb_checkpoint_take(checkpoint, (nb_module){.stored_name = table, .name = "token_embd"}));
    if (tied && (!input || !output || same_tensor(&checkpoint->stored, input, output)))
        return NB_OK;
    return nb_checkpoint_take(checkpoint, (nb_module){.stored_name = "lm_head", .name = "output"});
}

static nb_status check_all_taken(const nb_checkpoint *checkpoint) {
    for (size_t i = 0; i < nb_store_count(&checkpoint->stored); i++) {
        const char *name = nb_store_at(&checkpoint->stored, i)->name;
        /* Older checkpoints saved the rotation's frequencies, which follow from the settings. */
        if (!checkpoint->taken[i] && !strstr(name, ".rotary_emb."))
            return NB_FAIL(NB_ERROR_UNSUPPORTED, "tensor %s is no part of the model in config.json", name);
    }
    return NB_OK;
}

static nb_status find_family(const json_t *config, const nb_checkpoint_family **family) {
    const char *type = NULL;
    NB_TRY(nb_config_text(config, "model_type", &type));
    if (!type)
        return NB_FAIL(NB_ERROR_FORMAT, "config.json has no model_type");
    const char *model_class = json_string_value(json_array_get(json_object_get(config, "architectures"), 0));
    for (size_t i = 0; i < NB_COUNT(families); i++) {
        *family = families[i];
        if (strcmp(type, families[i]->model_type) == 0 &&
            (!model_class || strcmp(model_class, families[i]->model_class) == 0))
            return NB_OK;
    }
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "the architecture %s (model_type %s) is not supported",
                   model_class ? model_class : type, type);
}

static nb_status refuse_quantized(const json_t *config) {
    const json_t *quantization = json_object_get(config, "quantization_config");
    if (!quantization || json_is_null(quantization))
        return NB_OK;
    const char *method = "unnamed";
    NB_TRY(nb_config_text(quantization, "quant_method", &method));
    return NB_FAIL(
        NB_ERROR_UNSUPPORTED,
        "quantization_config (method %s) is not supported; use the original checkpoint or a GGUF file",
        method);
}

static nb_status convert(const char *folder, nb_checkpoint *checkpoint) {
    const nb_checkpoint_family *family;
    NB_TRY(nb_in_file(folder, find_family(checkpoint->config, &family)));
    NB_TRY(nb_in_file(folder, refuse_quantized(checkpoint->config)));
    NB_TRY(nb_safetensors_read_folder(folder, &checkpoint->stored));
    checkpoint->architecture = family->architecture;
    checkpoint->taken =
        nb_arena_array(&checkpoint->stored.metadata.arena, nb_store_count(&checkpoint->stored), sizeof(bool));
    if (!checkpoint->taken)
        return NB_ERROR_MEMORY;
    nb_store *store = checkpoint->store;
    NB_TRY(nb_metadata_add_text(&store->metadata, "general.architecture", nb_text_of(family->architecture)));
    NB_TRY(nb_in_file(folder, family->convert(checkpoint)));
    NB_TRY(nb_in_file(folder, check_all_taken(checkpoint)));
    NB_TRY(nb_store_index(store));
    const nb_tensor *embedding = nb_store_find(store, "token_embd.weight");
    return nb_read_checkpoint_tokenizer(folder, embedding ? embedding->rows.rows : 0, &store->metadata);
}

nb_status nb_checkpoint_read(const char *folder, nb_store *store) {
    json_t *config;
    NB_TRY(nb_json_read(folder, "config.json", true, &config));
    nb_checkpoint checkpoint = {.config = config, .store = store};
    nb_status status = convert(folder, &checkpoint);
    store->mappings = checkpoint.stored.mappings;
    checkpoint.stored.mappings = (nb_buffer){0};
    nb_store_close(&checkpoint.stored);
    json_decref(config);
    return status;
}
