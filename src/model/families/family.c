#include "model/families/family.h"

#include <math.h>
#include <stdlib.h>

enum { MAX_LAYERS = 1024, MAX_HEADS = 1024, MAX_VOCABULARY = 1 << 24 };

static void read_settings(nb_loader *loader, const nb_family *family, nb_transformer *model) {
    const nb_tensor *embedding = nb_find_weight(loader, NB_NO_LAYER, "token_embd");
    uint32_t embedding_rows = embedding ? (uint32_t)NB_MIN(embedding->shape[1], UINT32_MAX) : 1;
    model->layer_count = nb_load_count(loader, NB_NO_LAYER, "block_count", 0, MAX_LAYERS);
    model->vocabulary = nb_load_count(loader, NB_NO_LAYER, "vocab_size", embedding_rows, MAX_VOCABULARY);
    model->trained_context = nb_load_count(loader, NB_NO_LAYER, "context_length", 0, UINT32_MAX);
    model->width = nb_load_count(loader, NB_NO_LAYER, "embedding_length", 0, NB_MAX_WIDTH);
    model->heads = nb_load_count(loader, NB_NO_LAYER, "attention.head_count", 0, MAX_HEADS);
    model->window =
        nb_load_number(loader, NB_NO_LAYER, "attention.sliding_window", family->window, INT32_MAX);
    model->epsilon = nb_load_positive(loader, "attention.layer_norm_rms_epsilon", family->epsilon);
    model->softcap = nb_load_real(loader, "final_logit_softcapping", 0);
    model->embedding_scale = 1;
    model->glu.activation = NB_SILU;
    model->split_halves = true;
    nb_load_only(loader, "attn_logit_softcapping", 0);
    nb_load_only(loader, "attention.causal", 1);
}

static bool slides(nb_loader *loader, const nb_family *family, const nb_transformer *model, int index) {
    const char *key = "attention.sliding_window_pattern";
    const nb_value *pattern = nb_find_setting(loader, key);
    uint32_t number = nb_load_number(loader, index, key, family->window_period, UINT32_MAX);
    bool sliding = pattern && pattern->is_array ? number != 0 : !number || (uint32_t)(index + 1) % number;
    if (sliding && pattern && !nb_find_setting(loader, "attention.sliding_window") && !family->window)
        nb_load_count(loader, NB_NO_LAYER, "attention.sliding_window", 0, INT32_MAX);
    return sliding && model->window;
}

static void size_attention(nb_loader *loader, const nb_family *family, const nb_transformer *model, int index,
                           nb_layer *layer) {
    layer->pool = slides(loader, family, model, index) ? NB_POOL_WINDOW : NB_POOL_FULL;
    layer->kv_layer = (uint32_t)index;
    layer->kv_heads = nb_load_count(loader, index, "attention.head_count_kv", model->heads, MAX_HEADS);
    if (model->heads % layer->kv_heads)
        NB_STEP(loader,
                NB_FAIL(NB_ERROR_FORMAT, "%u heads cannot share %u KV heads", model->heads, layer->kv_heads));
    bool apart = layer->pool == NB_POOL_WINDOW && (nb_find_setting(loader, "attention.key_length_swa") ||
                                                   nb_find_setting(loader, "rope.dimension_count_swa"));
    const nb_tensor *queries = nb_find_weight(loader, index, "attn_q");
    uint32_t usual = (queries && queries->supported ? queries->rows.rows : model->width) / model->heads;
    layer->head_size =
        nb_load_count(loader, NB_NO_LAYER, apart ? "attention.key_length_swa" : "attention.key_length", usual,
                      NB_MAX_HEAD_SIZE);
    nb_load_only(loader, apart ? "attention.value_length_swa" : "attention.value_length", layer->head_size);
    nb_load_only(loader, apart ? "rope.dimension_count_swa" : "rope.dimension_count", layer->head_size);
    layer->attention_scale = nb_load_positive(loader, "attention.scale", 1 / sqrtf((float)layer->head_size));
    layer->output_scale = 1;
}

static void want_yes_no_head(nb_loader *loader, nb_transformer *model) {
    const nb_value *labels = nb_find_setting(loader, "classifier.output_labels");
    const nb_text *names =
        labels && labels->is_array && labels->type == NB_VALUE_STRING ? labels->items : NULL;
    if (labels && !(names && labels->count == 2 && nb_text_is(names[0], "yes") && nb_text_is(names[1], "no")))
        NB_STEP(loader, NB_FAIL(NB_ERROR_UNSUPPORTED, "the labels of cls.output are not yes and no"));
    model->head = NB_HEAD_YES_NO;
    nb_want_matrix(loader, NB_NO_LAYER, "cls.output", nb_shape(2, model->width), &model->output);
}

/* A file that pools and has no output layer may never have been tied to its embedding, unless it says so. */
static void want_head(nb_loader *loader, nb_transformer *model) {
    uint32_t pooling = nb_load_number(loader, NB_NO_LAYER, "pooling_type", NB_POOLING_NONE, NB_POOLING_RANK);
    bool has_output = nb_load_number(loader, NB_NO_LAYER, "has_output", pooling != NB_POOLING_LAST, 1);
    const nb_tensor *output = nb_find_weight(loader, NB_NO_LAYER, "output");
    if (nb_find_weight(loader, NB_NO_LAYER, "cls.output")) {
        want_yes_no_head(loader, model);
        nb_leave_tensor(loader, output);
    } else if (output) {
        nb_want_matrix(loader, NB_NO_LAYER, "output", nb_shape(model->vocabulary, model->width),
                       &model->output);
    } else if (!has_output) {
        model->head = NB_HEAD_NONE;
    }
}

void nb_describe(nb_loader *loader, const nb_family *family, nb_transformer *model) {
    loader->architecture = family->architecture;
    read_settings(loader, family, model);
    /* The two largest tensors go first: a tensor is resident twice while it is packed. */
    nb_want_matrix(loader, NB_NO_LAYER, "token_embd", nb_shape(model->vocabulary, model->width),
                   &model->embedding);
    want_head(loader, model);
    nb_want_vector(loader, NB_NO_LAYER, "output_norm", model->width, &model->output_norm);
    if (family->describe_model)
        family->describe_model(loader, model);
    model->layers = calloc(model->layer_count, sizeof *model->layers);
    NB_STEP(loader, model->layers ? NB_OK : NB_FAIL_MEMORY());
    for (int i = 0; loader->status == NB_OK && i < (int)model->layer_count; i++) {
        nb_layer *layer = &model->layers[i];
        size_attention(loader, family, model, i, layer);
        if (!model->rotations[layer->pool].pairs)
            nb_want_rotation(loader, family, model, layer->pool, layer->head_size);
        if (model->rotations[layer->pool].pairs != layer->head_size / 2)
            NB_STEP(loader,
                    NB_FAIL(NB_ERROR_FORMAT, "layer %d has another head size than the rest of its kind", i));
        family->describe_layer(loader, model, i, layer);
    }
    nb_leave_tensor(loader,
                    nb_find_weight(loader, NB_NO_LAYER, "rope_freqs")); /* unused if every layer slides */
}

void nb_want_queries(nb_loader *loader, const nb_transformer *model, int index, nb_layer *layer) {
    uint32_t queries = model->heads * layer->head_size;
    nb_want_vector(loader, index, "attn_norm", model->width, &layer->attention_norm);
    nb_want_linear(loader, index, "attn_q", nb_shape(queries, model->width), &layer->query);
    nb_want_linear(loader, index, "attn_output", nb_shape(model->width, queries), &layer->attention_output);
}

void nb_want_kv(nb_loader *loader, const nb_transformer *model, int index, const char *name,
                nb_linear *linear) {
    const nb_layer *layer = &model->layers[index];
    nb_want_linear(loader, index, name, nb_shape(layer->kv_heads * layer->head_size, model->width), linear);
}

void nb_want_attention(nb_loader *loader, const nb_transformer *model, int index, nb_layer *layer) {
    nb_want_queries(loader, model, index, layer);
    nb_want_kv(loader, model, index, "attn_k", &layer->key);
    nb_want_kv(loader, model, index, "attn_v", &layer->value);
}

void nb_want_head_norms(nb_loader *loader, int index, nb_layer *layer) {
    nb_want_vector(loader, index, "attn_q_norm", layer->head_size, &layer->query_norm);
    if (layer->key.weight.rows)
        nb_want_vector(loader, index, "attn_k_norm", layer->head_size, &layer->key_norm);
}

void nb_want_glu(nb_loader *loader, const nb_transformer *model, int index, const char *suffix,
                 uint32_t experts, uint32_t hidden, nb_mlp *mlp) {
    const struct {
        const char *name;
        uint32_t rows, columns;
        nb_linear *linear;
    } parts[] = {{"gate", hidden, model->width, &mlp->gate},
                 {"up", hidden, model->width, &mlp->up},
                 {"down", model->width, hidden, &mlp->down}};
    for (size_t i = 0; i < NB_COUNT(parts); i++) {
        nb_name name = nb_name_of("ffn_%s%s", parts[i].name, suffix);
        nb_packed shape = {.rows = parts[i].rows, .columns = parts[i].columns, .experts = experts};
        nb_want_linear(loader, index, name.text, shape, parts[i].linear);
    }
}

void nb_want_mlp(nb_loader *loader, const nb_transformer *model, int index, nb_layer *layer) {
    nb_want_vector(loader, index, "ffn_norm", model->width, &layer->mlp_norm);
    nb_want_glu(loader, model, index, "", 1,
                nb_load_count(loader, index, "feed_forward_length", 0, NB_MAX_WIDTH), &layer->mlp);
}

void nb_want_experts(nb_loader *loader, const nb_transformer *model, int index, bool normalizes,
                     nb_mlp *mlp) {
    uint32_t experts = nb_load_count(loader, NB_NO_LAYER, "expert_count", 0, NB_MAX_ROUTED_EXPERTS);
    mlp->slots = nb_load_count(loader, NB_NO_LAYER, "expert_used_count", 0, NB_MIN(experts, NB_MAX_SLOTS));
    normalizes = nb_load_number(loader, NB_NO_LAYER, "expert_weights_norm", normalizes, 1);
    mlp->gating = normalizes ? NB_SOFTMAX_OF_CHOSEN : NB_SOFTMAX_OF_ALL;
    nb_load_only(loader, "expert_weights_scale", 1);
    uint32_t hidden = nb_load_number(loader, index, "feed_forward_length", 0, NB_MAX_WIDTH) / mlp->slots;
    hidden = nb_load_count(loader, index, "expert_feed_forward_length", hidden, NB_MAX_WIDTH);
    nb_want_linear(loader, index, "ffn_gate_inp", nb_shape(experts, model->width), &mlp->router);
    nb_want_glu(loader, model, index, "_exps", experts, hidden, mlp);
}
