/* Qwen2, Qwen3 and Qwen 3.5, dense and mixture-of-experts. A mixture's layers may be dense too. */
#include "model/families/family.h"

static bool has_experts(const nb_loader *loader, int index) {
    return nb_find_weight(loader, index, "ffn_gate_inp") != NULL;
}

/* The shared expert is a mixture of one, weighted by a sigmoid. */
static void want_shared_expert(nb_loader *loader, const nb_transformer *model, int index, const char *norm,
                               nb_feed_forward *feed_forward) {
    nb_ffn_branch *branch = nb_want_branch(loader, model, index, NB_BRANCH_ROUTED, norm, feed_forward);
    branch->router = (nb_router){.slots = 1, .gating = NB_SIGMOID};
    uint32_t usual = nb_load_number(loader, index, "feed_forward_length", 0, NB_MAX_WIDTH);
    uint32_t hidden = nb_load_count(loader, index, "expert_shared_feed_forward_length", usual, NB_MAX_WIDTH);
    nb_want_linear(loader, index, "ffn_gate_inp_shexp", nb_shape(1, model->width), &branch->router.logits);
    nb_want_glu(loader, model, index, "_shexp", 1, hidden, branch);
}

static void describe_qwen2_layer(nb_loader *loader, const nb_transformer *model, int index, nb_layer *layer) {
    nb_want_attention(loader, model, index, &layer->mixer);
    if (has_experts(loader, index)) {
        want_shared_expert(loader, model, index, "ffn_norm", &layer->feed_forward);
        nb_want_routed_branch(loader, model, index, "ffn_norm", NB_SOFTMAX_OF_ALL, &layer->feed_forward);
    } else {
        nb_want_dense_branch(loader, model, index, "ffn_norm", &layer->feed_forward);
    }
}

static void describe_qwen3_layer(nb_loader *loader, const nb_transformer *model, int index, nb_layer *layer) {
    nb_want_attention(loader, model, index, &layer->mixer);
    if (has_experts(loader, index))
        nb_want_routed_branch(loader, model, index, "ffn_norm", NB_SOFTMAX_OF_CHOSEN, &layer->feed_forward);
    else
        nb_want_dense_branch(loader, model, index, "ffn_norm", &layer->feed_forward);
    nb_want_head_norms(loader, index, &layer->mixer.attention);
}

static void describe_qwen35_layer(nb_loader *loader, const nb_transformer *model, int index,
                                  nb_layer *layer) {
    static const char norm[] = "post_attention_norm";
    if (layer->mixer.kind == NB_MIXER_DELTA) {
        nb_want_delta_net(loader, model, index, &layer->mixer);
    } else {
        nb_want_gated_attention(loader, model, index, &layer->mixer);
        nb_want_head_norms(loader, index, &layer->mixer.attention);
    }
    nb_feed_forward *feed_forward = &layer->feed_forward;
    if (has_experts(loader, index)) {
        want_shared_expert(loader, model, index, norm, feed_forward);
        nb_want_routed_branch(loader, model, index, norm, NB_SOFTMAX_OF_CHOSEN, feed_forward);
    } else {
        nb_want_dense_branch(loader, model, index, norm, feed_forward);
    }
}

/* There is no default base: other readers take 10,000, and nearly all published models have a million or
 * more. */
const nb_family nb_qwen2 = {
    .architecture = "qwen2",
    .describe_layer = describe_qwen2_layer,
    .window_period = 1,
};

const nb_family nb_qwen2_moe = {
    .architecture = "qwen2moe",
    .describe_layer = describe_qwen2_layer,
    .window_period = 1,
};

const nb_family nb_qwen3 = {
    .architecture = "qwen3",
    .describe_layer = describe_qwen3_layer,
    .window_period = 1,
};

const nb_family nb_qwen3_moe = {
    .architecture = "qwen3moe",
    .describe_layer = describe_qwen3_layer,
    .window_period = 1,
};

/* The text parts of the models that see. Their rotation gives a token a time, a row and a column, and for
 * text all three are its position. */
const nb_family nb_qwen2_vl = {
    .architecture = "qwen2vl",
    .describe_layer = describe_qwen2_layer,
    .window_period = 1,
};

const nb_family nb_qwen3_vl = {
    .architecture = "qwen3vl",
    .describe_layer = describe_qwen3_layer,
    .window_period = 1,
};

const nb_family nb_qwen3_vl_moe = {
    .architecture = "qwen3vlmoe",
    .describe_layer = describe_qwen3_layer,
    .window_period = 1,
};

/* Qwen 3.6 and 3.8 have these architectures too. */
const nb_family nb_qwen35 = {
    .architecture = "qwen35",
    .describe_layer = describe_qwen35_layer,
    .window_period = 1,
    .delta_nets = true,
    .partial_rotation = true,
};

const nb_family nb_qwen35_moe = {
    .architecture = "qwen35moe",
    .describe_layer = describe_qwen35_layer,
    .window_period = 1,
    .delta_nets = true,
    .partial_rotation = true,
};
