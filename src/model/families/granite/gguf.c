/* Granite, dense and mixture-of-experts: Llama with four multipliers. */
#include "model/families/family.h"

static void describe_model(nb_loader *loader, nb_transformer *model) {
    nb_describe_llama(loader, model);
    nb_load_only(loader, "rope.scaling.finetuned", 1); /* false stands for no rotation */
    nb_load_positive(loader, "attention.scale", 0);    /* the sizes differ in it */
    float embedding_scale = nb_load_positive(loader, "embedding_scale", 0);
    float residual_scale = nb_load_positive(loader, "residual_scale", 0);
    float logit_divisor = nb_load_positive(loader, "logit_scale", 0);
    if (loader->status != NB_OK)
        return;
    /* All that the layers add to the stream is multiplied by residual_scale. We divide the whole stream by it
     * instead. Only RMS norms read the stream, and with their epsilon scaled too they give the same. */
    model->embedding_scale = embedding_scale / residual_scale;
    model->epsilon /= residual_scale * residual_scale;
    model->logit_scale = 1 / logit_divisor;
}

const nb_family nb_granite = {
    .architecture = "granite",
    .describe_model = describe_model,
    .describe_layer = nb_describe_llama_layer,
    .window_period = 1,
};

const nb_family nb_granite_moe = {
    .architecture = "granitemoe",
    .describe_model = describe_model,
    .describe_layer = nb_describe_llama_layer,
    .window_period = 1,
};
