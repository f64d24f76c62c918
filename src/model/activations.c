/* Lays out the memory that a step works in. Each array suits the widest layer. */
#include "backend/backend.h"
#include "model/transformer.h"

typedef struct widths {
    uint64_t queries, keys, hidden, experts, slots, branch;
} widths;

static void widen(uint64_t *width, uint64_t needed) {
    *width = NB_MAX(*width, needed);
}

static widths measure(const nb_transformer *model) {
    widths max = {.branch = model->layer_embedding_projection.weight.rows};
    for (const nb_layer *layer = model->layers; layer < model->layers + model->layer_count; layer++) {
        widen(&max.queries, layer->query.weight.rows);
        widen(&max.keys, layer->key.weight.rows);
        widen(&max.hidden, (uint64_t)layer->mlp.gate.weight.rows * NB_MAX(layer->mlp.slots, 1));
        widen(&max.hidden, layer->shared_expert.gate.weight.rows);
        widen(&max.hidden, layer->embedding_gate.weight.rows);
        widen(&max.experts, layer->mlp.router.weight.rows);
        widen(&max.slots, layer->mlp.slots);
        widen(&max.branch, layer->post_attention_norm || layer->shared_expert.slots ? model->width : 0);
    }
    return max;
}

uint64_t nb_place_activations(const nb_transformer *model, uint32_t tokens, void *memory,
                              nb_activations *activations) {
    widths max = measure(model);
    const struct {
        float **array;
        uint64_t width;
    } arrays[] = {
        {&activations->residual, model->width},
        {&activations->queries, max.queries},
        {&activations->keys, max.keys},
        {&activations->values, max.keys},
        {&activations->attended, max.queries},
        {&activations->gate, max.hidden},
        {&activations->up, max.hidden},
        {&activations->angles[NB_POOL_FULL], 2 * model->rotations[NB_POOL_FULL].pairs},
        {&activations->angles[NB_POOL_WINDOW], 2 * model->rotations[NB_POOL_WINDOW].pairs},
        {&activations->branch, max.branch},
        {&activations->router_logits, max.experts},
        {&activations->route_weights, max.slots},
        {&activations->routes, max.slots},
        {&activations->layer_embeddings, model->layer_embedding_projection.weight.rows},
        {&activations->picked_residual, model->width},
        {&activations->picked_attended, max.queries},
        {&activations->picked_embeddings, model->layer_embedding_projection.weight.rows},
    };
    uint64_t bytes = 0;
    for (size_t i = 0; i < NB_COUNT(arrays); i++) {
        *arrays[i].array = memory ? (float *)((char *)memory + bytes) : NULL;
        bytes += nb_round_up(tokens * arrays[i].width * sizeof(float), NB_DEVICE_ALIGNMENT);
    }
    return bytes;
}
