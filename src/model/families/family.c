#include "model/families/family.h"

#include <math.h>
#include <stdlib.h>

enum { MAX_LAYERS = 1024, MAX_HEADS = 1024, MAX_VOCABULARY = 1 << 24 };

static void read_settings(nb_loader *loader, const nb_family *family, nb_transformer *model) {
    const nb_tensor *embedding = nb_find_weight(loader, NB_NO_LAYER, "token_embd");
    uint64_t stored_rows = embedding ? embedding->shape[1] : 1;
    uint32_t embedding_rows = (uint32_t)NB_MIN(stored_rows, UINT32_MAX);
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
    /* An array has a flag for each layer. One number is a period, whose last layer sees the whole context. */
    bool is_flag = pattern && pattern->is_array;
    bool ends_period = number && (uint32_t)(index + 1) % number == 0;
    bool sliding = is_flag ? number != 0 : !ends_period;
    bool window_is_known = nb_find_setting(loader, "attention.sliding_window") || family->window;
    if (sliding && pattern && !window_is_known)
        nb_load_count(loader, NB_NO_LAYER, "attention.sliding_window", 0, INT32_MAX);
    return sliding && model->window;
}

static uint32_t read_head_size(nb_loader *loader, const nb_transformer *model, int index, nb_kv_pool pool) {
    bool has_swa_keys = nb_find_setting(loader, "attention.key_length_swa") ||
                        nb_find_setting(loader, "rope.dimension_count_swa");
    bool swa = pool == NB_POOL_WINDOW && has_swa_keys;
    const nb_tensor *queries = nb_find_weight(loader, index, "attn_q");
    uint32_t query_width = queries && queries->supported ? queries->rows.rows : model->width;
    const char *key = swa ? "attention.key_length_swa" : "attention.key_length";
    uint32_t size = nb_load_count(loader, NB_NO_LAYER, key, query_width / model->heads, NB_MAX_HEAD_SIZE);
    nb_load_only(loader, swa ? "attention.value_length_swa" : "attention.value_length", size);
    nb_load_only(loader, swa ? "rope.dimension_count_swa" : "rope.dimension_count", size);
    return size;
}

/* Gives it its sizes and its rotation, but no weights yet. */
static void size_attention(nb_loader *loader, const nb_family *family, nb_transformer *model, int index,
                           nb_attention *attention) {
    attention->pool = slides(loader, family, model, index) ? NB_POOL_WINDOW : NB_POOL_FULL;
    attention->kv_layer = (uint32_t)index;
    attention->kv_heads = nb_load_count(loader, index, "attention.head_count_kv", model->heads, MAX_HEADS);
    if (model->heads % attention->kv_heads)
        NB_STEP(loader, NB_FAIL(NB_ERROR_FORMAT, "%u heads cannot share %u KV heads", model->heads,
                                attention->kv_heads));
    attention->head_size = read_head_size(loader, model, index, attention->pool);
    attention->scale = nb_load_positive(loader, "attention.scale", 1 / sqrtf((float)attention->head_size));

    const nb_rotation *rotation = &model->rotations[attention->pool];
    if (!rotation->pairs)
        nb_want_rotation(loader, family, model, attention->pool, attention->head_size);
    if (rotation->pairs != attention->head_size / 2)
        NB_STEP(loader,
                NB_FAIL(NB_ERROR_FORMAT, "layer %d has another head size than the rest of its kind", index));
}

static bool is_yes_and_no(const nb_value *labels) {
    if (!labels->is_array || labels->type != NB_VALUE_STRING || labels->count != 2)
        return false;
    const nb_text *names = labels->items;
    return nb_text_is(names[0], "yes") && nb_text_is(names[1], "no");
}

static void want_yes_no_head(nb_loader *loader, nb_transformer *model) {
    const nb_value *labels = nb_find_setting(loader, "classifier.output_labels");
    if (labels && !is_yes_and_no(labels))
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
        layer->output_scale = 1;
        layer->mixer.kind = NB_MIXER_ATTENTION;
        size_attention(loader, family, model, i, &layer->mixer.attention);
        family->describe_layer(loader, model, i, layer);
    }
    /* It is unused if every layer slides. */
    nb_leave_tensor(loader, nb_find_weight(loader, NB_NO_LAYER, "rope_freqs"));
}

/* ---- Attention ---- */

void nb_want_queries(nb_loader *loader, const nb_transformer *model, int index, nb_mixer *mixer) {
    uint32_t queries = model->heads * mixer->attention.head_size;
    nb_want_vector(loader, index, "attn_norm", model->width, &mixer->norm);
    nb_want_linear(loader, index, "attn_q", nb_shape(queries, model->width), &mixer->attention.query);
    nb_want_linear(loader, index, "attn_output", nb_shape(model->width, queries), &mixer->output);
}

void nb_want_kv(nb_loader *loader, const nb_transformer *model, int index, const char *name,
                nb_linear *linear) {
    const nb_attention *attention = &model->layers[index].mixer.attention;
    uint32_t rows = attention->kv_heads * attention->head_size;
    nb_want_linear(loader, index, name, nb_shape(rows, model->width), linear);
}

void nb_want_attention(nb_loader *loader, const nb_transformer *model, int index, nb_mixer *mixer) {
    nb_want_queries(loader, model, index, mixer);
    nb_want_kv(loader, model, index, "attn_k", &mixer->attention.key);
    nb_want_kv(loader, model, index, "attn_v", &mixer->attention.value);
}

void nb_want_head_norms(nb_loader *loader, int index, nb_attention *attention) {
    nb_want_vector(loader, index, "attn_q_norm", attention->head_size, &attention->query_norm);
    if (nb_is_present(&attention->key))
        nb_want_vector(loader, index, "attn_k_norm", attention->head_size, &attention->key_norm);
}

/* ---- Feed-forward branches ---- */

nb_ffn_branch *nb_want_branch(nb_loader *loader, const nb_transformer *model, int index, nb_branch_kind kind,
                              const char *norm, nb_feed_forward *feed_forward) {
    nb_ffn_branch *branch = &feed_forward->branches[feed_forward->branch_count++];
    branch->kind = kind;
    nb_want_vector(loader, index, norm, model->width, &branch->norm);
    return branch;
}

void nb_want_glu(nb_loader *loader, const nb_transformer *model, int index, const char *suffix,
                 uint32_t experts, uint32_t hidden, nb_ffn_branch *branch) {
    nb_packed to_hidden = {.rows = hidden, .columns = model->width, .experts = experts};
    nb_packed from_hidden = {.rows = model->width, .columns = hidden, .experts = experts};
    nb_want_linear(loader, index, nb_name_of("ffn_gate%s", suffix).text, to_hidden, &branch->gate);
    nb_want_linear(loader, index, nb_name_of("ffn_up%s", suffix).text, to_hidden, &branch->up);
    nb_want_linear(loader, index, nb_name_of("ffn_down%s", suffix).text, from_hidden, &branch->down);
}

void nb_want_dense_branch(nb_loader *loader, const nb_transformer *model, int index,
                          nb_feed_forward *feed_forward) {
    nb_ffn_branch *branch = nb_want_branch(loader, model, index, NB_BRANCH_DENSE, "ffn_norm", feed_forward);
    uint32_t hidden = nb_load_count(loader, index, "feed_forward_length", 0, NB_MAX_WIDTH);
    nb_want_glu(loader, model, index, "", 1, hidden, branch);
}

void nb_want_routed_branch(nb_loader *loader, const nb_transformer *model, int index, const char *norm,
                           nb_gating usual_gating, nb_feed_forward *feed_forward) {
    nb_ffn_branch *branch = nb_want_branch(loader, model, index, NB_BRANCH_ROUTED, norm, feed_forward);
    nb_router *router = &branch->router;
    uint32_t experts = nb_load_count(loader, NB_NO_LAYER, "expert_count", 0, NB_MAX_ROUTED_EXPERTS);
    router->slots = nb_load_count(loader, NB_NO_LAYER, "expert_used_count", 0, NB_MIN(experts, NB_MAX_SLOTS));
    bool usually_normalizes = usual_gating == NB_SOFTMAX_OF_CHOSEN;
    bool normalizes = nb_load_number(loader, NB_NO_LAYER, "expert_weights_norm", usually_normalizes, 1);
    router->gating = normalizes ? NB_SOFTMAX_OF_CHOSEN : NB_SOFTMAX_OF_ALL;
    nb_load_only(loader, "expert_weights_scale", 1);
    uint32_t total_hidden = nb_load_number(loader, index, "feed_forward_length", 0, NB_MAX_WIDTH);
    uint32_t hidden = nb_load_count(loader, index, "expert_feed_forward_length", total_hidden / router->slots,
                                    NB_MAX_WIDTH);
    nb_want_linear(loader, index, "ffn_gate_inp", nb_shape(experts, model->width), &router->logits);
    nb_want_glu(loader, model, index, "_exps", experts, hidden, branch);
}
