/* What all families share: the common settings, the ends of the model, and the sizes of each attention. */
#include "model/families/family.h"

#include <math.h>
#include <stdlib.h>

enum { MAX_VOCABULARY = 1 << 24 };

static void read_settings(nb_loader *loader, const nb_family *family, nb_transformer *model) {
    const nb_tensor *embedding = nb_find_weight(loader, NB_NO_LAYER, "token_embd");
    uint64_t stored_rows = embedding ? embedding->shape[1] : 1;
    uint32_t embedding_rows = (uint32_t)NB_MIN(stored_rows, UINT32_MAX);
    model->layer_count = nb_load_count(loader, NB_NO_LAYER, "block_count", 0, NB_MAX_LAYERS);
    model->vocabulary = nb_load_count(loader, NB_NO_LAYER, "vocab_size", embedding_rows, MAX_VOCABULARY);
    model->trained_context = nb_load_count(loader, NB_NO_LAYER, "context_length", 0, UINT32_MAX);
    model->width = nb_load_count(loader, NB_NO_LAYER, "embedding_length", 0, NB_MAX_WIDTH);
    model->heads = nb_load_count(loader, NB_NO_LAYER, "attention.head_count", 0, NB_MAX_HEADS);
    model->window =
        nb_load_number(loader, NB_NO_LAYER, "attention.sliding_window", family->window, INT32_MAX);
    model->epsilon = nb_load_positive(loader, "attention.layer_norm_rms_epsilon", family->epsilon);
    model->softcap = nb_load_real(loader, "final_logit_softcapping", 0);
    model->query_growth = nb_load_real(loader, "attention.temperature_scale", 0);
    if (model->query_growth != 0)
        model->growth_period =
            nb_load_count(loader, NB_NO_LAYER, "rope.scaling.original_context_length", 0, UINT32_MAX);
    model->embedding_scale = 1;
    model->logit_scale = 1;
    model->glu.activation = NB_SILU;
    model->split_halves = true;
    if (!family->attention_softcap)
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

/* The matrix of queries may hold more: keys and values, or gates. */
static uint32_t stored_query_width(const nb_loader *loader, const nb_transformer *model, int index) {
    const nb_tensor *output = nb_find_weight(loader, index, "attn_output");
    return output && output->supported ? output->rows.columns : model->width;
}

static void read_head_size(nb_loader *loader, const nb_family *family, const nb_transformer *model, int index,
                           nb_attention *attention) {
    bool has_swa_keys = nb_find_setting(loader, "attention.key_length_swa") ||
                        nb_find_setting(loader, "rope.dimension_count_swa");
    bool swa = attention->pool == NB_POOL_WINDOW && has_swa_keys;
    const char *key = swa ? "attention.key_length_swa" : "attention.key_length";
    const char *rotated_key = swa ? "rope.dimension_count_swa" : "rope.dimension_count";
    uint32_t usual = stored_query_width(loader, model, index) / model->heads;
    uint32_t size = nb_load_count(loader, NB_NO_LAYER, key, usual, NB_MAX_HEAD_SIZE);
    nb_load_only(loader, swa ? "attention.value_length_swa" : "attention.value_length", size);
    attention->head_size = attention->rotated_size = size;
    if (family->partial_rotation)
        attention->rotated_size = nb_load_count(loader, NB_NO_LAYER, rotated_key, 0, size);
    else
        nb_load_only(loader, rotated_key, size);
}

/* Gives it its sizes and its rotation, but no weights yet. */
static void size_attention(nb_loader *loader, const nb_family *family, nb_transformer *model, int index,
                           nb_attention *attention) {
    attention->pool = slides(loader, family, model, index) ? NB_POOL_WINDOW : NB_POOL_FULL;
    attention->kv_layer = (uint32_t)index;
    attention->kv_heads = nb_load_count(loader, index, "attention.head_count_kv", model->heads, NB_MAX_HEADS);
    if (model->heads % attention->kv_heads)
        NB_STEP(loader, NB_FAIL(NB_ERROR_FORMAT, "%u heads cannot share %u KV heads", model->heads,
                                attention->kv_heads));
    read_head_size(loader, family, model, index, attention);
    attention->scale = nb_load_positive(loader, "attention.scale", 1 / sqrtf((float)attention->head_size));
    attention->softcap = nb_load_real(loader, "attn_logit_softcapping", family->attention_softcap);

    const nb_rotation *rotation = &model->rotations[attention->pool];
    if (!rotation->pairs)
        nb_want_rotation(loader, family, model, attention);
    if (2 * rotation->pairs != attention->head_size)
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

/* Heads pass through a rotation whose frequencies are all 0, so that no back end needs another path. */
static void want_no_rotation(nb_loader *loader, nb_transformer *model, uint32_t head_size) {
    nb_rotation *rotation = &model->rotations[NB_NO_ROTATION];
    if (!rotation->pairs) {
        *rotation = (nb_rotation){.pairs = head_size / 2, .magnitude = 1};
        nb_want_vector(loader, NB_NO_LAYER, NULL, rotation->pairs, &rotation->frequencies);
    }
    if (rotation->pairs != head_size / 2)
        NB_STEP(loader, NB_FAIL(NB_ERROR_FORMAT, "the layers with no rotation differ in their head size"));
}

static void describe_layer(nb_loader *loader, const nb_family *family, nb_transformer *model, int index,
                           nb_layer *layer) {
    bool attends = !(family->delta_nets && nb_has_delta_net(loader, index));
    layer->output_scale = 1;
    layer->mixer.kind = attends ? NB_MIXER_ATTENTION : NB_MIXER_DELTA;
    if (attends)
        size_attention(loader, family, model, index, &layer->mixer.attention);
    family->describe_layer(loader, model, index, layer);
    if (attends && layer->mixer.attention.unrotated)
        want_no_rotation(loader, model, layer->mixer.attention.head_size);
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
    for (int i = 0; loader->status == NB_OK && i < (int)model->layer_count; i++)
        describe_layer(loader, family, model, i, &model->layers[i]);
    /* It is unused if every layer slides. */
    if (!model->short_context)
        nb_leave_tensor(loader, nb_find_weight(loader, NB_NO_LAYER, "rope_freqs"));
}

uint32_t *nb_row_range(nb_loader *loader, uint32_t first, uint32_t count) {
    uint32_t *rows = loader->status == NB_OK ? nb_arena_array(&loader->arena, count, sizeof *rows) : NULL;
    NB_STEP(loader, rows ? NB_OK : NB_ERROR_MEMORY);
    for (uint32_t i = 0; rows && i < count; i++)
        rows[i] = first + i;
    return rows;
}
