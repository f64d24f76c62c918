/* The tensors of a layer's feed-forward branches. */
#include "model/families/family.h"

nb_ffn_branch *nb_want_branch(nb_loader *loader, const nb_transformer *model, int index, nb_branch_kind kind,
                              const char *norm, nb_feed_forward *feed_forward) {
    nb_ffn_branch *branch = &feed_forward->branches[feed_forward->branch_count++];
    branch->kind = kind;
    nb_want_vector(loader, index, norm, model->width, &branch->norm);
    return branch;
}

/* Each expert of the fused tensor has its gate's rows, and then its up's. */
static void want_half(nb_loader *loader, int index, const char *fused_name, const char *own_name,
                      nb_packed shape, uint32_t first_row, nb_linear *linear) {
    nb_packed whole = shape;
    whole.rows *= 2;
    const uint32_t *rows = nb_row_range(loader, first_row, shape.rows);
    nb_want_rows(loader, index, fused_name, whole, rows, shape.rows, linear);
    if (!nb_find_bias(loader, index, fused_name)) /* llama.cpp's converter leaves gpt-oss's biases apart */
        nb_want_bias(loader, index, own_name, shape, linear);
}

static void want_gate_and_up(nb_loader *loader, int index, const char *suffix, nb_packed shape,
                             nb_ffn_branch *branch) {
    nb_name gate = nb_name_of("ffn_gate%s", suffix);
    nb_name up = nb_name_of("ffn_up%s", suffix);
    nb_name both = nb_name_of("ffn_gate_up%s", suffix);
    const nb_tensor *ups = nb_find_weight(loader, index, up.text);
    if (ups && ups->shape[1] == 2 * (uint64_t)shape.rows && !nb_find_weight(loader, index, gate.text))
        both = up;
    if (nb_find_weight(loader, index, both.text)) {
        want_half(loader, index, both.text, gate.text, shape, 0, &branch->gate);
        want_half(loader, index, both.text, up.text, shape, shape.rows, &branch->up);
    } else {
        nb_want_linear(loader, index, gate.text, shape, &branch->gate);
        nb_want_linear(loader, index, up.text, shape, &branch->up);
    }
}

void nb_want_glu(nb_loader *loader, const nb_transformer *model, int index, const char *suffix,
                 uint32_t experts, uint32_t hidden, nb_ffn_branch *branch) {
    nb_packed to_hidden = {.rows = hidden, .columns = model->width, .experts = experts};
    nb_packed from_hidden = {.rows = model->width, .columns = hidden, .experts = experts};
    want_gate_and_up(loader, index, suffix, to_hidden, branch);
    nb_want_linear(loader, index, nb_name_of("ffn_down%s", suffix).text, from_hidden, &branch->down);
}

void nb_want_dense_branch(nb_loader *loader, const nb_transformer *model, int index, const char *norm,
                          nb_feed_forward *feed_forward) {
    nb_ffn_branch *branch = nb_want_branch(loader, model, index, NB_BRANCH_DENSE, norm, feed_forward);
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
    const nb_tensor *down = nb_find_weight(loader, index, "ffn_down_exps");
    uint32_t stored_hidden = down && down->supported ? down->rows.columns : 1;
    uint32_t hidden = nb_load_count(loader, index, "expert_feed_forward_length", stored_hidden, NB_MAX_WIDTH);
    nb_want_linear(loader, index, "ffn_gate_inp", nb_shape(experts, model->width), &router->logits);
    nb_want_glu(loader, model, index, "_exps", experts, hidden, branch);
}
