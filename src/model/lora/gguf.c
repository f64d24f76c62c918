/* Adapters from llama.cpp's convert_lora_to_gguf.py. Their names and rows are already the store's. */
#include "model/lora/adapter.h"

#include "format/gguf.h"
#include "format/identify.h"

#include <math.h>

enum { SHOWN_BYTES = 64 };

static nb_status check_settings(const nb_adapter *adapter, float *alpha) {
    const nb_metadata *keys = &adapter->tensors.metadata;
    nb_text kind = nb_text_of(""), type = kind, architecture = kind;
    NB_TRY(nb_metadata_get_text(keys, "general.type", &kind));
    NB_TRY(nb_metadata_get_text(keys, "adapter.type", &type));
    if (!nb_text_is(kind, "adapter") || !nb_text_is(type, "lora"))
        return NB_FAIL(NB_ERROR_FORMAT, "this GGUF file is not a LoRA adapter");
    NB_TRY(nb_metadata_get_text(keys, "general.architecture", &architecture));
    nb_text wanted = adapter->architecture;
    if (architecture.length != wanted.length || memcmp(architecture.data, wanted.data, wanted.length) != 0)
        return NB_FAIL(NB_ERROR_FORMAT, "its architecture is %.*s, and the model's is %.*s" NB_OTHER_MODEL,
                       (int)NB_MIN(architecture.length, SHOWN_BYTES), architecture.data, (int)wanted.length,
                       wanted.data);
    if (nb_metadata_find(keys, "adapter.alora.invocation_tokens"))
        return NB_FAIL(
            NB_ERROR_UNSUPPORTED,
            "adapter.alora.invocation_tokens is not supported: an activated LoRA cannot be merged");
    NB_TRY(nb_metadata_get_f32(keys, "adapter.lora.alpha", alpha));
    return isfinite(*alpha) ? NB_OK : NB_FAIL(NB_ERROR_FORMAT, "adapter.lora.alpha is not a finite number");
}

/* `stem` is a module's name, with its "blk.N." if it has one. */
static nb_target target_of(const char *stem) {
    const char *name = stem;
    int layer = nb_take_index(&name, "blk.");
    return (nb_target){layer < 0 ? NB_NO_LAYER : layer, nb_name_of("%s", name), NB_ALL_EXPERTS};
}

static nb_status need(const nb_adapter *adapter, const char *stem, const char *suffix, nb_rows *rows) {
    nb_name name = nb_name_of("%s%s", stem, suffix);
    const nb_tensor *tensor = nb_store_find(&adapter->tensors, name.text);
    if (!tensor || !tensor->bytes)
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s is %s", name.text, tensor ? "empty" : "missing");
    if (!tensor->supported)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "tensor %s has type %s, which is not supported", name.text,
                       tensor->type_name);
    *rows = tensor->rows;
    return NB_OK;
}

static nb_status apply_tensor(nb_adapter *adapter, const char *name, float alpha) {
    bool is_a = nb_ends_with(name, ".weight.lora_a");
    bool is_b = nb_ends_with(name, ".weight.lora_b");
    if (!is_a && !is_b && !nb_ends_with(name, "_norm.weight"))
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "tensor %s is no part of a LoRA adapter", name);
    nb_name stem =
        nb_name_of("%.*s", (int)(strlen(name) - strlen(is_a || is_b ? ".weight.lora_a" : ".weight")), name);
    nb_change change = {0};
    if (!is_a && !is_b) {
        NB_TRY(need(adapter, stem.text, ".weight", &change.weight));
        return nb_adapter_apply(adapter, name, target_of(stem.text), &change);
    }
    NB_TRY(need(adapter, stem.text, ".weight.lora_a", &change.a));
    NB_TRY(need(adapter, stem.text, ".weight.lora_b", &change.b));
    if (is_b)
        return NB_OK;
    /* An embedding's A has a row for each token, and its B one for each column. */
    if (strcmp(stem.text, "token_embd") == 0)
        change = (nb_change){.a = change.b, .b = change.a, .a_is_transposed = true};
    nb_target target = target_of(stem.text);
    bool holds_gate = strcmp(target.name.text, "ffn_up") == 0 && /* as Phi-3's does */
                      change.b.rows > nb_adapter_place(adapter, target.layer, "ffn_up").rows;
    if (holds_gate)
        target.name = nb_name_of("ffn_gate_up");
    change.scale = alpha != 0 ? alpha / (float)change.b.columns : 1; /* as llama.cpp reads a missing alpha */
    return nb_adapter_apply(adapter, name, target, &change);
}

static nb_status apply_all(nb_adapter *adapter) {
    float alpha = 0;
    NB_TRY(check_settings(adapter, &alpha));
    for (size_t i = 0; i < nb_store_count(&adapter->tensors); i++)
        NB_TRY(apply_tensor(adapter, nb_store_at(&adapter->tensors, i)->name, alpha));
    return NB_OK;
}

nb_status nb_adapter_read_gguf(const char *path, nb_adapter *adapter) {
    if (nb_ends_with(path, ".safetensors"))
        return NB_FAIL(NB_ERROR_ARGUMENT, "%s: name the adapter's folder, which has its settings too", path);
    NB_TRY(nb_gguf_read(path, &adapter->tensors));
    return nb_in_file(path, apply_all(adapter));
}
