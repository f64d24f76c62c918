/* Qwen2 and Qwen3, dense and mixture-of-experts. A mixture's layers may be dense too. */
#include "model/families/family.h"

/* Returns whether the layer has experts. */
static bool describe_blocks(nb_loader *loader, const nb_transformer *model, int index, bool normalizes,
                            nb_layer *layer) {
    nb_want_attention(loader, model, index, layer);
    if (!nb_find_weight(loader, index, "ffn_gate_inp")) {
        nb_want_mlp(loader, model, index, layer);
        return false;
    }
    nb_want_vector(loader, index, "ffn_norm", model->width, &layer->mlp_norm);
    nb_want_experts(loader, model, index, normalizes, &layer->mlp);
    return true;
}

static void describe_qwen2_layer(nb_loader *loader, const nb_transformer *model, int index, nb_layer *layer) {
    if (!describe_blocks(loader, model, index, false, layer))
        return;
    /* The shared expert is a mixture of one, weighted by a sigmoid. */
    uint32_t hidden = nb_load_number(loader, index, "feed_forward_length", 0, NB_MAX_WIDTH);
    hidden = nb_load_count(loader, index, "expert_shared_feed_forward_length", hidden, NB_MAX_WIDTH);
    nb_mlp *shared = &layer->shared_expert;
    *shared = (nb_mlp){.slots = 1, .gating = NB_SIGMOID};
    nb_want_linear(loader, index, "ffn_gate_inp_shexp", nb_shape(1, model->width), &shared->router);
    nb_want_glu(loader, model, index, "_shexp", 1, hidden, shared);
}

static void describe_qwen3_layer(nb_loader *loader, const nb_transformer *model, int index, nb_layer *layer) {
    describe_blocks(loader, model, index, true, layer);
    nb_want_head_norms(loader, index, layer);
}

/* There is no default base: other readers take 10,000, and nearly all published models have a million or
 * more. */
const nb_family nb_qwen2 = {"qwen2", NULL, describe_qwen2_layer, .window_period = 1};
const nb_family nb_qwen2_moe = {"qwen2moe", NULL, describe_qwen2_layer, .window_period = 1};
const nb_family nb_qwen3 = {"qwen3", NULL, describe_qwen3_layer, .window_period = 1};
const nb_family nb_qwen3_moe = {"qwen3moe", NULL, describe_qwen3_layer, .window_period = 1};
