/* Llama 2, Llama 3 and SmolLM2. */
#include "model/families/family.h"

static void describe_model(nb_loader *loader, nb_transformer *model) {
    model->split_halves = false;
    nb_load_only(loader, "expert_count", 0);
}

static void describe_layer(nb_loader *loader, const nb_transformer *model, int index, nb_layer *layer) {
    nb_want_attention(loader, model, index, &layer->mixer);
    nb_want_dense_branch(loader, model, index, &layer->feed_forward);
}

const nb_family nb_llama = {
    .architecture = "llama",
    .describe_model = describe_model,
    .describe_layer = describe_layer,
    .window_period = 1,
    .rope_base = 1e4F,
};
