/* Gemma 1 to 4, text. Before Gemma 4 a norm multiplies by 1 + weight, and files hold that sum. */
#include "model/families/family.h"

#include <math.h>

enum { GEMMA2_27B_LAYERS = 46 };
enum { GEMMA3_4B_LAYERS = 34, GEMMA3_12B_LAYERS = 48, GEMMA3_27B_LAYERS = 62 };
enum { GEMMA3_SCALED_CONTEXT = 131072, MAX_LAYER_EMBEDDING_WIDTH = 1 << 16 };

static void describe_gemma(nb_loader *loader, nb_transformer *model) {
    (void)loader;
    model->embedding_scale = sqrtf((float)model->width);
    model->glu.activation = NB_GELU;
}

static void describe_gemma2(nb_loader *loader, nb_transformer *model) {
    describe_gemma(loader, model);
    model->softcap = nb_load_real(loader, "final_logit_softcapping", 30);
}

static void describe_gemma3(nb_loader *loader, nb_transformer *model) {
    describe_gemma(loader, model);
    /* Gemma's own sizes differ in their windows. Models with YaRN borrow the architecture, and have none. */
    bool borrowed = nb_text_is(nb_load_text(loader, "rope.scaling.type", ""), "yarn");
    if (!borrowed && !nb_find_setting(loader, "attention.sliding_window") &&
        !nb_find_setting(loader, "attention.sliding_window_pattern"))
        nb_load_count(loader, NB_NO_LAYER, "attention.sliding_window", 0, INT32_MAX);
}

/* The 4B, 12B and 27B models reach their context by scaling, which some files leave out. */
static nb_rope_scaling usual_gemma3_scaling(const nb_transformer *model) {
    uint32_t layers = model->layer_count;
    bool published = layers == GEMMA3_4B_LAYERS || layers == GEMMA3_12B_LAYERS || layers == GEMMA3_27B_LAYERS;
    bool scaled = model->trained_context >= GEMMA3_SCALED_CONTEXT && published;
    return scaled ? (nb_rope_scaling){.type = "linear", .factor = 8} : (nb_rope_scaling){0};
}

static void describe_rest(nb_loader *loader, const nb_transformer *model, int index, nb_layer *layer) {
    nb_want_vector(loader, index, "post_attention_norm", model->width, &layer->mixer.post_norm);
    nb_want_dense_branch(loader, model, index, "ffn_norm", &layer->feed_forward);
    nb_want_vector(loader, index, "post_ffw_norm", model->width, &layer->feed_forward.post_norm);
}

/* Published files do not state the scale, and that of the 27B models differs from the rest. */
static void scale_by_width(nb_loader *loader, const nb_transformer *model, nb_attention *attention) {
    attention->scale =
        nb_load_positive(loader, "attention.scale", sqrtf((float)model->heads / (float)model->width));
}

static void describe_gemma2_layer(nb_loader *loader, const nb_transformer *model, int index,
                                  nb_layer *layer) {
    if (model->layer_count == GEMMA2_27B_LAYERS)
        scale_by_width(loader, model, &layer->mixer.attention);
    nb_want_attention(loader, model, index, &layer->mixer);
    describe_rest(loader, model, index, layer);
}

static void describe_gemma3_layer(nb_loader *loader, const nb_transformer *model, int index,
                                  nb_layer *layer) {
    if (model->layer_count == GEMMA3_27B_LAYERS)
        scale_by_width(loader, model, &layer->mixer.attention);
    nb_want_attention(loader, model, index, &layer->mixer);
    nb_want_head_norms(loader, index, &layer->mixer.attention);
    describe_rest(loader, model, index, layer);
}

static void describe_gemma4(nb_loader *loader, nb_transformer *model) {
    describe_gemma(loader, model);
    nb_load_count(loader, NB_NO_LAYER, "attention.sliding_window", 0, INT32_MAX); /* the sizes differ in it */
    /* Only this tensor says which pairs of a global layer turn. */
    if (!nb_find_weight(loader, NB_NO_LAYER, "rope_freqs"))
        NB_STEP(loader, NB_FAIL(NB_ERROR_FORMAT, "tensor rope_freqs.weight is missing"));
    nb_load_only(loader, "rope.partial_rotary_factor", 1);
    model->normalizes_values = true;
    uint32_t width =
        nb_load_number(loader, NB_NO_LAYER, "embedding_length_per_layer_input", 0, MAX_LAYER_EMBEDDING_WIDTH);
    model->layer_embedding_width = width;
    if (!width)
        return;
    nb_want_linear(loader, NB_NO_LAYER, "per_layer_model_proj",
                   nb_shape(model->layer_count * width, model->width), &model->layer_embedding_projection);
    nb_want_vector(loader, NB_NO_LAYER, "per_layer_proj_norm", width, &model->layer_embedding_norm);
}

/* The last layers read the cache of the last earlier one of their own kind. */
static void share_kv(nb_loader *loader, const nb_transformer *model, int index, nb_attention *attention) {
    for (int i = 0; i < index; i++) {
        const nb_attention *earlier = &model->layers[i].mixer.attention;
        bool is_alike = earlier->pool == attention->pool && earlier->kv_heads == attention->kv_heads;
        if (is_alike && nb_is_present(&earlier->key))
            attention->kv_layer = earlier->kv_layer;
    }
    if (attention->kv_layer == (uint32_t)index)
        NB_STEP(loader,
                NB_FAIL(NB_ERROR_FORMAT, "layer %d shares KV, but no earlier layer is of its kind", index));
    static const char *const unused[] = {"attn_k", "attn_v", "attn_k_norm"}; /* some files still hold them */
    for (size_t i = 0; i < NB_COUNT(unused); i++)
        nb_leave_tensor(loader, nb_find_weight(loader, index, unused[i]));
}

/* Beside the dense branch. Each of the two then has a post-norm of its own, before that of their sum. */
static void describe_routed_branch(nb_loader *loader, const nb_transformer *model, int index,
                                   nb_feed_forward *feed_forward) {
    nb_want_routed_branch(loader, model, index, "pre_ffw_norm_2", NB_SOFTMAX_OF_CHOSEN, feed_forward);
    nb_ffn_branch *dense = &feed_forward->branches[0], *routed = &feed_forward->branches[1];
    nb_want_vector(loader, index, "post_ffw_norm_1", model->width, &dense->post_norm);
    nb_want_vector(loader, index, "post_ffw_norm_2", model->width, &routed->post_norm);
    nb_router *router = &routed->router;
    nb_want_floats(loader, index, "ffn_down_exps.scale", nb_shape(1, router->logits.weight.rows),
                   &router->scales);
    /* The router divides its input by the root of the width, which its norm's weights can do as well. */
    float *norm =
        nb_want_floats(loader, index, "ffn_gate_inp.scale", nb_shape(1, model->width), &router->norm);
    for (uint32_t i = 0; norm && i < model->width; i++)
        norm[i] /= sqrtf((float)model->width);
}

static void describe_gemma4_layer(nb_loader *loader, const nb_transformer *model, int index,
                                  nb_layer *layer) {
    nb_attention *attention = &layer->mixer.attention;
    attention->scale = nb_load_positive(loader, "attention.scale", 1);
    nb_want_queries(loader, model, index, &layer->mixer);
    uint32_t shared =
        nb_load_number(loader, NB_NO_LAYER, "attention.shared_kv_layers", 0, model->layer_count);
    if ((uint32_t)index + shared >= model->layer_count) {
        share_kv(loader, model, index, attention);
    } else {
        nb_want_keys(loader, model, index, attention);
        if (nb_find_weight(loader, index, "attn_v") || nb_find_weight(loader, index, "attn_qkv"))
            nb_want_values(loader, model, index, attention);
    }
    nb_want_head_norms(loader, index, attention);
    describe_rest(loader, model, index, layer);
    if (nb_find_weight(loader, index, "ffn_gate_inp"))
        describe_routed_branch(loader, model, index, &layer->feed_forward);
    if (nb_find_weight(loader, index, "layer_output_scale")) {
        const float *scale = nb_want_vector(loader, index, "layer_output_scale", 1, NULL);
        layer->output_scale = scale ? *scale : 1;
    }
    uint32_t width = model->layer_embedding_width;
    if (!width)
        return;
    nb_want_linear(loader, index, "inp_gate", nb_shape(width, model->width), &layer->embedding.gate);
    nb_want_linear(loader, index, "proj", nb_shape(model->width, width), &layer->embedding.output);
    nb_want_vector(loader, index, "post_norm", model->width, &layer->embedding.post_norm);
}

const nb_family nb_gemma = {
    .architecture = "gemma",
    .describe_model = describe_gemma,
    .describe_layer = nb_describe_llama_layer,
    .window_period = 1,
    .rope_base = 1e4F,
    .epsilon = 1e-6F,
};

const nb_family nb_gemma2 = {
    .architecture = "gemma2",
    .describe_model = describe_gemma2,
    .describe_layer = describe_gemma2_layer,
    .window_period = 2,
    .rope_base = 1e4F,
    .epsilon = 1e-6F,
    .window = 4096,
    .attention_softcap = 50,
};

const nb_family nb_gemma3 = {
    .architecture = "gemma3",
    .describe_model = describe_gemma3,
    .describe_layer = describe_gemma3_layer,
    .window_period = 6,
    .window_rope_base = 1e4F,
    .rope_base = 1e6F,
    .epsilon = 1e-6F,
    .usual_scaling = usual_gemma3_scaling,
    .states_scaled_context = true,
};

const nb_family nb_gemma4 = {
    .architecture = "gemma4",
    .describe_model = describe_gemma4,
    .describe_layer = describe_gemma4_layer,
    .window_period = 6,
    .window_rope_base = 1e4F,
    .rope_base = 1e6F,
    .epsilon = 1e-6F,
    .states_scaled_context = true,
};
