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
    widths most = {.branch = model->layer_embedding_projection.weight.rows};
    for (const nb_layer *layer = model->layers; layer < model->layers + model->layer_count; layer++) {
        widen(&most.queries, layer->query.weight.rows);
        widen(&most.keys, layer->key.weight.rows);
        widen(&most.hidden, (uint64_t)layer->mlp.gate.weight.rows * NB_MAX(layer->mlp.slots, 1));
        widen(&most.hidden, layer->shared_expert.gate.weight.rows);
        widen(&most.hidden, layer->embedding_gate.weight.rows);
        widen(&most.experts, layer->mlp.router.weight.rows);
        widen(&most.slots, layer->mlp.slots);
        widen(&most.branch, layer->post_attention_norm || layer->shared_expert.slots ? model->width : 0);
    }
    return most;
}

uint64_t nb_place_activations(const nb_transformer *model, uint32_t tokens, void *memory,
                              nb_activations *activations) {
    widths most = measure(model);
    const struct {
        float **array;
        uint64_t width;
    } arrays[] = {
        {&activations->residual, model->width},
        {&activations->queries, most.queries},
        {&activations->keys, most.keys},
        {&activations->values, most.keys},
        {&activations->attended, most.queries},
        {&activations->gate, most.hidden},
        {&activations->up, most.hidden},
        {&activations->angles[NB_POOL_FULL], 2 * model->rotations[NB_POOL_FULL].pairs},
        {&activations->angles[NB_POOL_WINDOW], 2 * model->rotations[NB_POOL_WINDOW].pairs},
        {&activations->branch, most.branch},
        {&activations->router_logits, most.experts},
        {&activations->route_weights, most.slots},
        {&activations->routes, most.slots},
        {&activations->layer_embeddings, model->layer_embedding_projection.weight.rows},
        {&activations->picked_residual, model->width},
        {&activations->picked_attended, most.queries},
        {&activations->picked_embeddings, model->layer_embedding_projection.weight.rows},
    };
    uint64_t bytes = 0;
    for (size_t i = 0; i < NB_COUNT(arrays); i++) {
        *arrays[i].array = memory ? (float *)((char *)memory + bytes) : NULL;
        bytes += nb_round_up(tokens * arrays[i].width * sizeof(float), NB_DEVICE_ALIGNMENT);
    }
    return bytes;
}
