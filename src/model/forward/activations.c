/* Lays out the memory that a step works in. Each array suits the widest layer. */
#include "backend/backend.h"
#include "model/forward/forward.h"

/* The most values that a token needs in each array. */
typedef struct widths {
    uint64_t queries;
    uint64_t keys; /* and values */
    uint64_t mixer_gates;
    uint64_t delta_inputs;
    uint64_t delta_heads;
    uint64_t mixed;
    uint64_t hidden;  /* over all of a branch's slots */
    uint64_t experts; /* that a router chooses from */
    uint64_t slots;   /* that it fills */
    uint64_t aside;
    uint64_t branch_result;
    uint64_t ordered; /* inputs of the matrices that have an input_order */
} widths;

static void widen(uint64_t *width, uint64_t needed) {
    *width = NB_MAX(*width, needed);
}

static void measure_order(const nb_linear *linear, widths *max) {
    if (linear->input_order)
        widen(&max->ordered, linear->weight.columns);
}

static void measure_mixer(const nb_mixer *mixer, widths *max) {
    widen(&max->mixed, mixer->output.weight.columns);
    measure_order(&mixer->output, max);
    switch (mixer->kind) {
    case NB_MIXER_ATTENTION:
        widen(&max->queries, mixer->attention.query.weight.rows);
        widen(&max->keys, mixer->attention.key.weight.rows);
        measure_order(&mixer->attention.query, max);
        measure_order(&mixer->attention.key, max);
        measure_order(&mixer->attention.value, max);
        widen(&max->mixer_gates, mixer->attention.gate.weight.rows);
        measure_order(&mixer->attention.gate, max);
        break;
    case NB_MIXER_DELTA:
        widen(&max->delta_inputs, mixer->delta.inputs.weight.rows);
        widen(&max->mixer_gates, mixer->delta.gate.weight.rows);
        widen(&max->delta_heads, mixer->delta.value_heads);
        measure_order(&mixer->delta.inputs, max);
        measure_order(&mixer->delta.gate, max);
        measure_order(&mixer->delta.decay, max);
        measure_order(&mixer->delta.strength, max);
        break;
    }
}

static void measure_branch(const nb_ffn_branch *branch, widths *max) {
    uint64_t hidden = branch->gate.weight.rows;
    measure_order(&branch->gate, max);
    measure_order(&branch->up, max);
    measure_order(&branch->down, max);
    measure_order(&branch->router.logits, max);
    if (branch->post_norm)
        widen(&max->branch_result, branch->down.weight.rows);
    switch (branch->kind) {
    case NB_BRANCH_DENSE: widen(&max->hidden, hidden); break;
    case NB_BRANCH_ROUTED:
        widen(&max->hidden, hidden * branch->router.slots);
        widen(&max->experts, branch->router.logits.weight.rows);
        widen(&max->slots, branch->router.slots);
        break;
    }
}

static bool puts_aside(const nb_layer *layer) {
    bool has_post_norm =
        layer->mixer.post_norm || layer->feed_forward.post_norm || layer->embedding.post_norm;
    return has_post_norm || layer->feed_forward.branch_count > 1;
}

static widths measure(const nb_transformer *model) {
    widths max = {.aside = model->layer_embedding_projection.weight.rows};
    measure_order(&model->layer_embedding_projection, &max);
    for (const nb_layer *layer = model->layers; layer < model->layers + model->layer_count; layer++) {
        measure_mixer(&layer->mixer, &max);
        for (uint32_t i = 0; i < layer->feed_forward.branch_count; i++)
            measure_branch(&layer->feed_forward.branches[i], &max);
        widen(&max.hidden, layer->embedding.gate.weight.rows);
        measure_order(&layer->embedding.gate, &max);
        measure_order(&layer->embedding.output, &max);
        if (puts_aside(layer))
            widen(&max.aside, model->width);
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
        {&activations->mixer_gates, max.mixer_gates},
        {&activations->delta_inputs, max.delta_inputs},
        {&activations->decays, max.delta_heads},
        {&activations->strengths, max.delta_heads},
        {&activations->mixed, max.mixed},
        {&activations->gate, max.hidden},
        {&activations->up, max.hidden},
        {&activations->angles[NB_POOL_FULL], 2 * model->rotations[NB_POOL_FULL].pairs},
        {&activations->angles[NB_POOL_WINDOW], 2 * model->rotations[NB_POOL_WINDOW].pairs},
        {&activations->angles[NB_NO_ROTATION], 2 * model->rotations[NB_NO_ROTATION].pairs},
        {&activations->aside, max.aside},
        {&activations->branch_result, max.branch_result},
        {&activations->normed, max.ordered ? model->width : 0},
        {&activations->ordered, max.ordered},
        {&activations->router_logits, max.experts},
        {&activations->route_weights, max.slots},
        {&activations->routes, max.slots},
        {&activations->layer_embeddings, model->layer_embedding_projection.weight.rows},
        {&activations->picked_residual, model->width},
        {&activations->picked_mixed, max.mixed},
        {&activations->picked_embeddings, model->layer_embedding_projection.weight.rows},
    };
    uint64_t bytes = 0;
    for (size_t i = 0; i < NB_COUNT(arrays); i++) {
        *arrays[i].array = memory ? (float *)((char *)memory + bytes) : NULL;
        bytes += nb_round_up(tokens * arrays[i].width * sizeof(float), NB_DEVICE_ALIGNMENT);
    }
    return bytes;
}
