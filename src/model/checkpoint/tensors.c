/* A checkpoint's vectors and matrices, under GGUF's names. */
#include "model/checkpoint/checkpoint.h"

#include "format/computed.h"

#include <inttypes.h>

static nb_name stored_name_of(const nb_checkpoint *checkpoint, int layer, const char *name) {
    return layer == NB_NO_LAYER ? nb_name_of("%s%s", checkpoint->prefix, name)
                                : nb_name_of("%slayers.%d.%s", checkpoint->prefix, layer, name);
}

const nb_tensor *nb_checkpoint_claim(nb_checkpoint *checkpoint, int layer, const char *stored_name) {
    nb_name full = stored_name_of(checkpoint, layer, stored_name);
    const nb_tensor *tensor = nb_store_find(&checkpoint->stored, full.text);
    if (tensor)
        checkpoint->taken[tensor - nb_store_at(&checkpoint->stored, 0)] = true;
    return tensor;
}

nb_status nb_checkpoint_need(nb_checkpoint *checkpoint, int layer, const char *stored_name, bool as_bytes,
                             const nb_tensor **tensor) {
    const nb_tensor *found = nb_checkpoint_claim(checkpoint, layer, stored_name);
    if (!found || !found->bytes)
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s is %s",
                       stored_name_of(checkpoint, layer, stored_name).text, found ? "empty" : "missing");
    if (as_bytes ? strcmp(found->type_name, "U8") != 0 : !found->supported)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "tensor %s has type %s; it must be %s", found->name,
                       found->type_name, as_bytes ? "U8" : "F32, F16 or BF16");
    *tensor = found;
    return NB_OK;
}

nb_status nb_checkpoint_add(nb_checkpoint *checkpoint, int layer, const char *name, nb_tensor tensor) {
    nb_arena *arena = &checkpoint->store->metadata.arena;
    tensor.name = layer == NB_NO_LAYER ? nb_arena_format(arena, "%s", name)
                                       : nb_arena_format(arena, "blk.%d.%s", layer, name);
    return tensor.name ? nb_store_add(checkpoint->store, tensor) : NB_ERROR_MEMORY;
}

/* The tensor has only its name and shape so far. */
static nb_status add_floats(nb_checkpoint *checkpoint, int layer, nb_tensor tensor, float **values) {
    uint64_t count = tensor.shape[0] * tensor.shape[1];
    *values = nb_arena_array(&checkpoint->store->metadata.arena, count, sizeof **values);
    if (!*values)
        return NB_ERROR_MEMORY;
    tensor.data = (const uint8_t *)*values;
    tensor.bytes = count * sizeof **values;
    NB_TRY(nb_tensor_set_rows(&tensor, NB_F32, tensor.shape[0] * sizeof **values));
    return nb_checkpoint_add(checkpoint, layer, tensor.name, tensor);
}

nb_status nb_checkpoint_add_vector(nb_checkpoint *checkpoint, int layer, const char *name, uint32_t length,
                                   float **values) {
    return add_floats(checkpoint, layer, (nb_tensor){.name = name, .rank = 1, .shape = {length, 1}}, values);
}

nb_status nb_checkpoint_add_matrix(nb_checkpoint *checkpoint, int layer, const char *name, uint32_t rows,
                                   uint32_t columns, float **values) {
    return add_floats(checkpoint, layer, (nb_tensor){.name = name, .rank = 2, .shape = {columns, rows}},
                      values);
}

static nb_status pair_rotary_rows(nb_tensor *tensor, uint32_t heads, uint32_t size, nb_arena *arena) {
    uint64_t count = tensor->shape[tensor->rank - 1];
    if (count != (uint64_t)heads * size || size % 2)
        return NB_FAIL(NB_ERROR_FORMAT,
                       "tensor %s has %" PRIu64 " rows, not %u heads of an even head_dim (%u)", tensor->name,
                       count, heads, size);
    uint32_t *order = nb_arena_array(arena, count, sizeof *order);
    if (!order)
        return NB_ERROR_MEMORY;
    for (uint32_t row = 0; row < count; row++) {
        uint32_t head_start = row - row % size;
        uint32_t pair = row % size / 2;
        uint32_t half = row % 2;
        order[row] = head_start + half * (size / 2) + pair;
    }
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

static nb_status add_plus_one(nb_checkpoint *checkpoint, int layer, const char *name,
                              const nb_tensor *stored) {
    const nb_rows *rows = &stored->rows;
    float *values;
    NB_TRY(nb_checkpoint_add_vector(checkpoint, layer, name, rows->columns, &values));
    nb_decode_row(rows, 0, values);
    nb_store_release(&checkpoint->stored, stored);
    for (uint32_t i = 0; i < rows->columns; i++)
        values[i] += 1;
    return NB_OK;
}

static nb_status take_part(nb_checkpoint *checkpoint, int layer, nb_module module, const char *part) {
    nb_name stored_name = nb_name_of("%s%s", module.stored_name, module.bare ? "" : part);
    nb_name name = nb_name_of("%s%s", module.name, part);
    const nb_tensor *stored;
    NB_TRY(nb_checkpoint_need(checkpoint, layer, stored_name.text, false, &stored));
    if (stored->rank < 1 || stored->rank > 2)
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s is neither a vector nor a matrix", stored->name);
    bool is_norm = stored->rank == 1 && strstr(name.text, "norm.weight");
    if (is_norm && checkpoint->norms_from_zero && !module.norm_from_one)
        return add_plus_one(checkpoint, layer, name.text, stored);
    nb_tensor tensor = *stored;
    /* A router's small error picks another expert, and only a layer's products can reorder their inputs. */
    bool is_router = strstr(name.text, "ffn_gate_inp");
    if (tensor.recipe && (is_router || (tensor.input_order && layer == NB_NO_LAYER)))
        NB_TRY(nb_tensor_expand(&tensor, is_router ? NB_F32 : NB_F16, &checkpoint->store->metadata.arena));
    if (module.rotary_heads)
        NB_TRY(pair_rotary_rows(&tensor, module.rotary_heads, checkpoint->decoder.head_size,
                                &checkpoint->store->metadata.arena));
    return nb_checkpoint_add(checkpoint, layer, name.text, tensor);
}

nb_status nb_checkpoint_take(nb_checkpoint *checkpoint, int layer, nb_module module) {
    NB_TRY(take_part(checkpoint, layer, module, ".weight"));
    return module.has_bias ? take_part(checkpoint, layer, module, ".bias") : NB_OK;
}

nb_status nb_checkpoint_take_weight(nb_checkpoint *checkpoint, int layer, const char *stored_name,
                                    const char *name) {
    return nb_checkpoint_take(checkpoint, layer, (nb_module){stored_name, name, .has_bias = false});
}

nb_status nb_checkpoint_take_attention(nb_checkpoint *checkpoint, int layer, nb_attention_parts parts) {
    uint32_t heads = parts.adjacent_pairs ? checkpoint->decoder.heads : 0;
    uint32_t kv_heads = parts.adjacent_pairs ? checkpoint->decoder.kv_heads : 0;
    const struct {
        bool present;
        nb_module module;
    } modules[] = {
        {true, {"input_layernorm", "attn_norm", .has_bias = false}},
        {true, {"self_attn.q_proj", "attn_q", parts.bias, .rotary_heads = heads}},
        {!parts.shares_kv, {"self_attn.k_proj", "attn_k", parts.bias, .rotary_heads = kv_heads}},
        {!parts.shares_kv && !parts.keys_as_values, {"self_attn.v_proj", "attn_v", .has_bias = parts.bias}},
        {true, {"self_attn.o_proj", "attn_output", .has_bias = parts.output_bias}},
        {parts.head_norms, {"self_attn.q_norm", "attn_q_norm", .has_bias = false}},
        {parts.head_norms && !parts.shares_kv, {"self_attn.k_norm", "attn_k_norm", .has_bias = false}},
    };
    for (size_t i = 0; i < NB_COUNT(modules); i++) {
        if (modules[i].present) {
            NB_TRY(nb_checkpoint_take(checkpoint, layer, modules[i].module));
        } else if (parts.shares_kv) { /* published checkpoints carry these, and transformers drops them */
            nb_checkpoint_claim(checkpoint, layer,
                                nb_name_of("%s.weight", modules[i].module.stored_name).text);
            nb_checkpoint_claim(checkpoint, layer, nb_name_of("%s.bias", modules[i].module.stored_name).text);
        }
    }
    return NB_OK;
}

nb_status nb_checkpoint_take_mlp(nb_checkpoint *checkpoint, int layer, const char *stored_name,
                                 const char *suffix, bool has_bias) {
    static const char *const parts[] = {"gate", "up", "down"};
    for (size_t i = 0; i < NB_COUNT(parts); i++) {
        nb_name from = nb_name_of("%s.%s_proj", stored_name, parts[i]);
        nb_name to = nb_name_of("ffn_%s%s", parts[i], suffix);
        NB_TRY(nb_checkpoint_take(checkpoint, layer, (nb_module){from.text, to.text, .has_bias = has_bias}));
    }
    return NB_OK;
}

static bool same_bytes(const nb_store *store, nb_mapping a, nb_mapping b) {
    enum { SLICE_BYTES = 4 << 20 };
    bool same = a.bytes == b.bytes;
    for (uint64_t done = 0; same && done < a.bytes; done += SLICE_BYTES) {
        size_t bytes = NB_MIN(a.bytes - done, SLICE_BYTES);
        same = memcmp(a.data + done, b.data + done, bytes) == 0;
        nb_store_release_bytes(store, a.data + done, bytes);
        nb_store_release_bytes(store, b.data + done, bytes);
    }
    return same;
}

static bool same_tensor(const nb_store *store, const nb_tensor *a, const nb_tensor *b) {
    bool same = strcmp(a->type_name, b->type_name) == 0 && memcmp(a->shape, b->shape, sizeof a->shape) == 0 &&
                a->run_count == b->run_count;
    for (uint32_t i = 0; same && i < nb_tensor_run_count(a); i++)
        same = same_bytes(store, nb_tensor_run(a, i), nb_tensor_run(b, i));
    return same;
}

/* The first of `prefixes` that `name` is stored under, or else the last. */
static const char *find_prefix(const nb_checkpoint *checkpoint, const char *name,
                               const char *const *prefixes) {
    while (prefixes[1] && !nb_store_find(&checkpoint->stored, nb_name_of("%s%s", *prefixes, name).text))
        prefixes++;
    return *prefixes;
}

nb_status nb_checkpoint_take_ends(nb_checkpoint *checkpoint) {
    /* Versions of transformers differ in where they save the text part. Embedding models are saved bare. */
    static const char *const bodies[] = {
        "model.language_model.", "language_model.model.", "language_model.", "", "model.", NULL};
    static const char *const heads[] = {"language_model.", "", NULL};
    const char *body = find_prefix(checkpoint, "norm.weight", bodies);
    nb_name table = nb_name_of("%sembed_tokens", body);
    nb_name head = nb_name_of("%slm_head", find_prefix(checkpoint, "lm_head.weight", heads));
    checkpoint->prefix = "";
    const nb_tensor *input =
        nb_checkpoint_claim(checkpoint, NB_NO_LAYER, nb_name_of("%s.weight", table.text).text);
    const nb_tensor *output =
        nb_checkpoint_claim(checkpoint, NB_NO_LAYER, nb_name_of("%s.weight", head.text).text);
    bool tied = checkpoint->decoder.tied;
    bool head_serves_as_table = tied && output && !input;
    const char *embedding = head_serves_as_table ? head.text : table.text;
    NB_TRY(nb_checkpoint_take_weight(checkpoint, NB_NO_LAYER, embedding, "token_embd"));
    bool headless = !*body && !tied && !output;
    NB_TRY(nb_checkpoint_add_flag(checkpoint, "has_output", !headless));
    /* A tied checkpoint may hold both matrices. If they differ, transformers keeps them apart too. */
    if (!headless && (!tied || (input && output && !same_tensor(&checkpoint->stored, input, output))))
        NB_TRY(nb_checkpoint_take_weight(checkpoint, NB_NO_LAYER, head.text, "output"));
    checkpoint->prefix = body;
    return nb_checkpoint_take_weight(checkpoint, NB_NO_LAYER, "norm", "output_norm");
}

bool nb_is_vision_or_audio(const char *name) {
    static const char *const parts[] = {"vision_tower.",    "multi_modal_projector.", "embed_vision.",
                                        "audio_tower.",     "embed_audio.",           "visual.",
                                        "vision_embedder.", "vision_model."};
    if (strncmp(name, "model.", strlen("model.")) == 0)
        name += strlen("model.");
    for (size_t i = 0; i < NB_COUNT(parts); i++)
        if (strncmp(name, parts[i], strlen(parts[i])) == 0)
            return true;
    return false;
}

bool nb_predicts_ahead(const char *name) {
    return strncmp(name, "mtp.", strlen("mtp.")) == 0 || strstr(name, ".mtp.");
}

static bool is_unneeded(const nb_checkpoint *checkpoint, const char *name) {
    bool has_extras = checkpoint->family->has_extras;
    if (nb_is_vision_or_audio(name))
        return checkpoint->multimodal || has_extras;
    if (nb_predicts_ahead(name))
        return has_extras;
    /* Older checkpoints saved the rotation's frequencies, which follow from the settings. */
    return strstr(name, ".rotary_emb.") != NULL;
}

nb_status nb_checkpoint_check_all_taken(const nb_checkpoint *checkpoint) {
    for (size_t i = 0; i < nb_store_count(&checkpoint->stored); i++) {
        const char *name = nb_store_at(&checkpoint->stored, i)->name;
        if (!checkpoint->taken[i] && !is_unneeded(checkpoint, name))
            return NB_FAIL(NB_ERROR_UNSUPPORTED, "tensor %s is no part of the model in config.json", name);
    }
    return NB_OK;
}
