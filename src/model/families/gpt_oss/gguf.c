/* gpt-oss: experts with a clamped activation, attention sinks, and a window on every other layer. */
#include "model/families/family.h"

static void describe_model(nb_loader *loader, nb_transformer *model) {
    model->glu = (nb_glu){.activation = NB_CLAMPED, .limit = nb_load_positive(loader, "swiglu_limit", 7)};
}

static void describe_layer(nb_loader *loader, const nb_transformer *model, int index, nb_layer *layer) {
    nb_want_attention(loader, model, index, &layer->mixer);
    nb_want_vector(loader, index, "attn_sinks", model->heads, &layer->mixer.attention.sinks);
    nb_want_routed_branch(loader, model, index, "post_attention_norm", NB_SOFTMAX_OF_CHOSEN,
                          &layer->feed_forward);
}

static nb_rope_scaling usual_scaling(const nb_transformer *model) {
    (void)model;
    return (nb_rope_scaling){.type = "yarn", .factor = 32, .original_context = 4096};
}

const nb_family nb_gpt_oss = {
    .architecture = "gpt-oss",
    .describe_model = describe_model,
    .describe_layer = describe_layer,
    .window_period = 2,
    .rope_base = 15e4F,
    .epsilon = 1e-5F,
    .window = 128,
    .exact_yarn_ramp = true,
    .usual_scaling = usual_scaling,
};
