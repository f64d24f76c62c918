#include "model/split.h"

static bool lies_within(const void *field, const void *whole, size_t bytes) {
    return (uintptr_t)field - (uintptr_t)whole < bytes;
}

nb_side nb_matrix_side(const nb_transformer *model, nb_split split, const nb_packed *matrix) {
    if (split.embedding && matrix == &model->embedding)
        return NB_HOST;
    if (!split.feed_forwards || !lies_within(matrix, model->layers, split.feed_forwards * sizeof(nb_layer)))
        return NB_MAIN;
    size_t index = ((uintptr_t)matrix - (uintptr_t)model->layers) / sizeof(nb_layer);
    const nb_layer *layer = &model->layers[index];
    if (index < split.layers) /* the per-layer embeddings stay by their table's rows */
        return lies_within(matrix, &layer->embedding, sizeof layer->embedding) ? NB_MAIN : NB_HOST;
    const nb_ffn_branch *last = nb_last_branch(&layer->feed_forward);
    return lies_within(matrix, last, sizeof *last) && matrix != &last->router.logits.weight ? NB_HOST
                                                                                            : NB_MAIN;
}

uint32_t nb_separable_layers(const nb_transformer *model, uint32_t layers) {
    for (uint32_t i = layers; i < model->layer_count; i++) {
        const nb_mixer *mixer = &model->layers[i].mixer;
        if (mixer->kind == NB_MIXER_ATTENTION && mixer->attention.kv_layer < layers)
            layers = i + 1;
    }
    return layers;
}

double nb_used_expert_share(const nb_transformer *model) {
    for (uint32_t i = 0; i < model->layer_count; i++) {
        const nb_ffn_branch *last = nb_last_branch(&model->layers[i].feed_forward);
        if (last->kind == NB_BRANCH_ROUTED)
            return (double)last->router.slots / last->gate.weight.experts;
    }
    return 1;
}
