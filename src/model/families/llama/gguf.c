/* Llama 2 and 3 and SmolLM2. Files of Mistral, Nemo, Ministral 8B and Mixtral have this architecture too. */
#include "model/families/family.h"

void nb_describe_llama(nb_loader *loader, nb_transformer *model) {
    (void)loader;
    model->split_halves = false;
}

void nb_describe_llama_layer(nb_loader *loader, const nb_transformer *model, int index, nb_layer *layer) {
    nb_want_attention(loader, model, index, &layer->mixer);
    if (nb_load_number(loader, NB_NO_LAYER, "expert_count", 0, UINT32_MAX))
        nb_want_routed_branch(loader, model, index, "ffn_norm", NB_SOFTMAX_OF_CHOSEN, &layer->feed_forward);
    else
        nb_want_dense_branch(loader, model, index, "ffn_norm", &layer->feed_forward);
}

const nb_family nb_llama = {
    .architecture = "llama",
    .describe_model = nb_describe_llama,
    .describe_layer = nb_describe_llama_layer,
    .window_period = 1,
    .rope_base = 1e4F,
};
