/* Llama 2, Llama 3 and SmolLM2. */
#include "base/error.h"
#include "model/loader.h"

#include <stdlib.h>

enum { MAX_LAYERS = 1024, MAX_HEADS = 1024, MAX_WIDTH = 1 << 20, MAX_VOCABULARY = 1 << 24 };

static void describe_layer(nb_loader *loader, const nb_transformer *model, int index, nb_layer *layer) {
    uint32_t width = model->width, queries = model->heads * model->head_size,
             keys = model->kv_heads * model->head_size;
    nb_want_vector(loader, index, "attn_norm", width, &layer->attention_norm);
    nb_want_linear(loader, index, "attn_q", queries, width, &layer->query);
    nb_want_linear(loader, index, "attn_k", keys, width, &layer->key);
    nb_want_linear(loader, index, "attn_v", keys, width, &layer->value);
    nb_want_linear(loader, index, "attn_output", width, queries, &layer->attention_output);
    nb_want_vector(loader, index, "ffn_norm", width, &layer->mlp_norm);
    nb_want_linear(loader, index, "ffn_gate", model->mlp_width, width, &layer->gate);
    nb_want_linear(loader, index, "ffn_up", model->mlp_width, width, &layer->up);
    nb_want_linear(loader, index, "ffn_down", width, model->mlp_width, &layer->down);
}

static void read_settings(nb_loader *loader, nb_transformer *model) {
    const nb_tensor *embedding = nb_find_weight(loader, "token_embd");
    uint32_t embedding_rows = embedding ? (uint32_t)NB_MIN(embedding->shape[1], UINT32_MAX) : 1;
    model->layer_count = nb_load_count(loader, "block_count", 0, MAX_LAYERS);
    model->vocabulary = nb_load_count(loader, "vocab_size", embedding_rows, MAX_VOCABULARY);
    model->trained_context = nb_load_count(loader, "context_length", 0, UINT32_MAX);
    model->width = nb_load_count(loader, "embedding_length", 0, MAX_WIDTH);
    model->mlp_width = nb_load_count(loader, "feed_forward_length", 0, MAX_WIDTH);
    model->heads = nb_load_count(loader, "attention.head_count", 0, MAX_HEADS);
    model->kv_heads = nb_load_count(loader, "attention.head_count_kv", model->heads, MAX_HEADS);
    model->head_size =
        nb_load_count(loader, "attention.key_length", model->width / model->heads, NB_MAX_HEAD_SIZE);
    model->epsilon = nb_load_positive(loader, "attention.layer_norm_rms_epsilon", 0);
    nb_load_only(loader, "attention.value_length", model->head_size);
    nb_load_only(loader, "expert_count", 0);
    if (loader->status == NB_OK && model->heads % model->kv_heads)
        loader->status =
            NB_FAIL(NB_ERROR_FORMAT, "%u heads cannot share %u KV heads", model->heads, model->kv_heads);
}

void nb_describe_llama(nb_loader *loader, nb_transformer *model) {
    read_settings(loader, model);
    /* The two largest tensors go first: a tensor is resident twice while it is packed. */
    nb_want_matrix(loader, NB_NO_LAYER, "token_embd", model->vocabulary, model->width, &model->embedding);
    if (nb_find_weight(loader, "output"))
        nb_want_matrix(loader, NB_NO_LAYER, "output", model->vocabulary, model->width, &model->output);
    nb_want_vector(loader, NB_NO_LAYER, "output_norm", model->width, &model->output_norm);
    nb_want_frequencies(loader, model->head_size, &model->frequencies);
    model->layers = calloc(model->layer_count, sizeof *model->layers);
    if (!model->layers)
        loader->status = NB_FAIL_MEMORY();
    for (uint32_t i = 0; model->layers && i < model->layer_count; i++)
        describe_layer(loader, model, (int)i, &model->layers[i]);
}
