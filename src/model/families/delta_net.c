/* The settings and tensors of a gated delta net, for which GGUF borrows Mamba's names. */
#include "model/families/family.h"

static void read_sizes(nb_loader *loader, nb_delta_net *net) {
    net->key_heads = nb_load_count(loader, NB_NO_LAYER, "ssm.group_count", 0, NB_MAX_HEADS);
    net->value_heads = nb_load_count(loader, NB_NO_LAYER, "ssm.time_step_rank", 0, NB_MAX_HEADS);
    net->key_size = nb_load_count(loader, NB_NO_LAYER, "ssm.state_size", 0, NB_MAX_DELTA_HEAD_SIZE);
    uint32_t max_values = net->value_heads * NB_MAX_DELTA_HEAD_SIZE;
    uint32_t values = nb_load_count(loader, NB_NO_LAYER, "ssm.inner_size", 0, max_values);
    net->value_size = NB_MAX(values / net->value_heads, 1);
    if (net->value_heads % net->key_heads)
        NB_STEP(loader, NB_FAIL(NB_ERROR_FORMAT, "%u value heads cannot share %u key heads", net->value_heads,
                                net->key_heads));
    if (values % net->value_heads)
        NB_STEP(loader, NB_FAIL(NB_ERROR_FORMAT, "ssm.inner_size, %u, is no multiple of the %u value heads",
                                values, net->value_heads));
    /* With Ollama's key at 0, the heads would be in a checkpoint's order. */
    if (net->value_heads > net->key_heads)
        nb_load_only(loader, "ssm.v_head_reordered", 1);
}

/* A file has each channel's taps together. A short kernel gets zeros for the oldest tokens. */
static void want_taps(nb_loader *loader, int index, uint32_t channels, nb_delta_net *net) {
    uint32_t kernel = nb_load_count(loader, NB_NO_LAYER, "ssm.conv_kernel", 0, NB_DELTA_TAPS);
    const float *stored =
        nb_want_floats(loader, index, "ssm_conv1d.weight", nb_shape(channels, kernel), NULL);
    float *taps = nb_want_vector(loader, index, NULL, NB_DELTA_TAPS * channels, &net->taps);
    size_t first_tap = NB_DELTA_TAPS - kernel;
    for (size_t channel = 0; stored && taps && channel < channels; channel++)
        for (size_t tap = 0; tap < kernel; tap++)
            taps[(first_tap + tap) * channels + channel] = stored[channel * kernel + tap];
}

static void want_decays(nb_loader *loader, int index, nb_delta_net *net) {
    nb_packed shape = nb_shape(1, net->value_heads);
    nb_want_floats(loader, index, "ssm_dt.bias", shape, &net->decay_biases);
    const float *rates = nb_want_floats(loader, index, "ssm_a", shape, &net->decay_rates);
    for (uint32_t head = 0; rates && head < net->value_heads; head++)
        if (rates[head] > 0)
            NB_STEP(loader,
                    NB_FAIL(NB_ERROR_FORMAT,
                            "tensor blk.%d.ssm_a has a value above 0; it must hold -exp(A_log)", index));
}

bool nb_has_delta_net(const nb_loader *loader, int index) {
    return nb_find_weight(loader, index, "ssm_conv1d") || nb_find_weight(loader, index, "ssm_out");
}

void nb_want_delta_net(nb_loader *loader, const nb_transformer *model, int index, nb_mixer *mixer) {
    nb_delta_net *net = &mixer->delta;
    read_sizes(loader, net);
    uint32_t values = net->value_heads * net->value_size;
    uint32_t channels = 2 * net->key_heads * net->key_size + values;
    nb_want_vector(loader, index, "attn_norm", model->width, &mixer->norm);
    nb_want_linear(loader, index, "attn_qkv", nb_shape(channels, model->width), &net->inputs);
    nb_want_linear(loader, index, "attn_gate", nb_shape(values, model->width), &net->gate);
    nb_want_linear(loader, index, "ssm_alpha", nb_shape(net->value_heads, model->width), &net->decay);
    nb_want_linear(loader, index, "ssm_beta", nb_shape(net->value_heads, model->width), &net->strength);
    want_taps(loader, index, channels, net);
    want_decays(loader, index, net);
    nb_want_vector(loader, index, "ssm_norm", net->value_size, &net->head_norm);
    nb_want_linear(loader, index, "ssm_out", nb_shape(model->width, values), &mixer->output);
}
