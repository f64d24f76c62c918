#include "model/gguf/ollama.h"

#include "base/error.h"
#include "format/computed.h"
#include "format/gguf.h"

enum { MXFP4_BYTES = 1 + NB_GROUP / 2 };

/* The place in a layer's tensor's name after "blk.N.", or NULL. */
static const char *after_layer(const char *name) {
    const char *dot = strncmp(name, "blk.", 4) == 0 ? strchr(name + 4, '.') : NULL;
    return dot ? dot + 1 : NULL;
}

static nb_status rename_in_layer(nb_store *store, nb_tensor *tensor, const char *to) {
    int layer_length = (int)(after_layer(tensor->name) - tensor->name);
    tensor->name = nb_arena_format(&store->metadata.arena, "%.*s%s", layer_length, tensor->name, to);
    return tensor->name ? NB_OK : NB_ERROR_MEMORY;
}

/* Byte j of the first files' blocks holds values 2j and 2j + 1, where GGUF's holds j and j + 16. */
static void reorder_block(const uint8_t *from, uint8_t *to) {
    to[0] = from[0];
    for (size_t j = 0; j < NB_GROUP / 4; j++) {
        uint8_t low = from[1 + j], high = from[1 + NB_GROUP / 4 + j];
        to[1 + 2 * j] = (uint8_t)((low & 15) | high << 4);
        to[2 + 2 * j] = (uint8_t)(low >> 4 | (high & 0xf0));
    }
}

typedef struct reordering {
    nb_recipe recipe;
    const uint8_t *blocks;
    uint64_t row_bytes;
} reordering;

static nb_status reorder_rows(const nb_recipe *recipe, uint64_t first, uint32_t count, uint8_t *out) {
    const reordering *job = (const reordering *)recipe;
    for (uint64_t at = 0; at < count * job->row_bytes; at += MXFP4_BYTES)
        reorder_block(job->blocks + first * job->row_bytes + at, out + at);
    return NB_OK;
}

static nb_status reorder_mxfp4(nb_arena *arena, nb_tensor *tensor) {
    const nb_tensor stored = *tensor;
    reordering *job = nb_arena_array(arena, 1, sizeof *job);
    if (!job)
        return NB_ERROR_MEMORY;
    *job = (reordering){{.compute = reorder_rows}, stored.data, nb_row_bytes(NB_MXFP4, stored.shape[0])};
    NB_TRY(nb_tensor_set_recipe(tensor, NB_MXFP4, &job->recipe));
    return nb_tensor_add_sources(tensor, &stored, 1, arena);
}

/* These two keep every other output, from `first` on. */

static nb_status keep_alternate_rows(nb_arena *arena, nb_tensor *matrix, uint32_t first) {
    uint32_t count = matrix->rows.rows / 2;
    uint32_t *rows = nb_arena_array(arena, count, sizeof *rows);
    if (!rows)
        return NB_ERROR_MEMORY;
    for (uint32_t i = 0; i < count; i++)
        rows[i] = 2 * i + first;
    return nb_tensor_select_rows(matrix, rows, count, arena);
}

static nb_status keep_alternate_values(nb_arena *arena, nb_tensor *bias, uint32_t first) {
    const nb_tensor stored = *bias;
    bias->shape[0] /= 2;
    bias->bytes /= 2;
    bias->data += first * stored.rows.column_stride;
    NB_TRY(nb_tensor_set_rows(bias, stored.rows.type, stored.rows.row_stride));
    bias->rows.column_stride *= 2;
    return nb_tensor_add_sources(bias, &stored, 1, arena);
}

static nb_status add_alternate(nb_store *store, nb_tensor tensor, uint32_t first, const char *name) {
    bool is_bias = strstr(name, ".bias") != NULL;
    bool has_pairs = tensor.bytes && tensor.shape[is_bias ? 0 : 1] % 2 == 0;
    if (!tensor.supported || !has_pairs || (is_bias && !nb_is_float(tensor.rows.type)))
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s, of type %s, cannot be parted into gate and up",
                       tensor.name, tensor.type_name);
    nb_arena *arena = &store->metadata.arena;
    NB_TRY(is_bias ? keep_alternate_values(arena, &tensor, first)
                   : keep_alternate_rows(arena, &tensor, first));
    NB_TRY(rename_in_layer(store, &tensor, name));
    return nb_store_add(store, tensor);
}

static nb_status add_gpt_oss_tensor(nb_store *store, nb_tensor tensor) {
    static const struct {
        const char *from, *to;
        const char *up; /* set if `to` is only the gate */
    } names[] = {
        {"attn_out.weight", "attn_output.weight", NULL},
        {"attn_out.bias", "attn_output.bias", NULL},
        {"attn_sinks", "attn_sinks.weight", NULL},
        {"ffn_norm.weight", "post_attention_norm.weight", NULL},
        {"ffn_gate_up_exps.weight", "ffn_gate_exps.weight", "ffn_up_exps.weight"},
        {"ffn_gate_up_exps.bias", "ffn_gate_exps.bias", "ffn_up_exps.bias"},
    };
    if (strcmp(tensor.type_name, NB_GGUF_OLLAMA_MXFP4) == 0)
        NB_TRY(reorder_mxfp4(&store->metadata.arena, &tensor));
    const char *name = after_layer(tensor.name);
    for (size_t i = 0; name && i < NB_COUNT(names); i++) {
        if (strcmp(name, names[i].from) != 0)
            continue;
        if (names[i].up) {
            NB_TRY(add_alternate(store, tensor, 0, names[i].to));
            return add_alternate(store, tensor, 1, names[i].up);
        }
        NB_TRY(rename_in_layer(store, &tensor, names[i].to));
    }
    return nb_store_add(store, tensor);
}

static nb_status add_gemma4_tensor(nb_store *store, nb_tensor tensor) {
    const char *name = after_layer(tensor.name);
    if (name && strcmp(name, "ffn_gate_inp.per_expert_scale") == 0)
        NB_TRY(rename_in_layer(store, &tensor, "ffn_down_exps.scale"));
    return nb_store_add(store, tensor);
}

/* The converter writes the factors even where there are none. It also takes every pair of a head to turn,
 * though Phi-4-mini has factors only for those that do. */
static nb_status add_phi3_tensor(nb_store *store, nb_tensor tensor) {
    bool holds_factors = strncmp(tensor.name, "rope_factors_", strlen("rope_factors_")) == 0;
    if (holds_factors && !tensor.bytes)
        return NB_OK;
    double turning = 2 * (double)tensor.shape[0];
    if (holds_factors && nb_is_u32(turning) &&
        turning < nb_setting_number(&store->metadata, "rope.dimension_count"))
        NB_TRY(nb_metadata_add_u32(&store->metadata, "phi3.rope.dimension_count", (uint32_t)turning));
    return nb_store_add(store, tensor);
}

static nb_status add_qwen35_tensor(nb_store *store, nb_tensor tensor) {
    const char *name = after_layer(tensor.name);
    if (name && strcmp(name, "ssm_dt") == 0)
        NB_TRY(rename_in_layer(store, &tensor, "ssm_dt.bias"));
    return nb_store_add(store, tensor);
}

static nb_status add_all_again(nb_store *store, nb_status (*add)(nb_store *, nb_tensor)) {
    nb_buffer stored = store->tensors;
    store->tensors = (nb_buffer){0};
    store->indexed = 0;
    nb_status status = NB_OK;
    for (size_t i = 0; status == NB_OK && i < stored.length / sizeof(nb_tensor); i++)
        status = add(store, ((const nb_tensor *)stored.data)[i]);
    nb_buffer_free(&stored);
    return status == NB_OK ? nb_store_index(store) : status;
}

/* Ollama reads it from the tensors. */
static nb_status add_expert_width(nb_store *store) {
    nb_name key = nb_setting_key(&store->metadata, "expert_feed_forward_length");
    const nb_tensor *down = nb_store_find(store, "blk.0.ffn_down_exps.weight");
    if (!down || !down->supported || nb_metadata_find(&store->metadata, key.text))
        return NB_OK;
    return nb_metadata_add_u32(&store->metadata, key.text, down->rows.columns);
}

nb_status nb_translate_ollama_tensors(nb_store *store) {
    nb_name architecture = nb_architecture_of(&store->metadata);
    /* Under llama.cpp's names, a fused gate and up are halves, and do not alternate. */
    bool has_ollamas_names = nb_store_find(store, "blk.0.attn_sinks") ||
                             nb_store_find(store, "blk.0.attn_out.weight") ||
                             nb_store_find(store, "blk.0.ffn_norm.weight");
    if (strcmp(architecture.text, "gpt-oss") == 0 && has_ollamas_names)
        NB_TRY(add_all_again(store, add_gpt_oss_tensor));
    if (strcmp(architecture.text, "gemma4") == 0)
        NB_TRY(add_all_again(store, add_gemma4_tensor));
    if (strcmp(architecture.text, "phi3") == 0)
        NB_TRY(add_all_again(store, add_phi3_tensor));
    if (nb_is_qwen35(architecture.text))
        NB_TRY(add_all_again(store, add_qwen35_tensor));
    return add_expert_width(store);
}
