/* Which parts of a model lie on the host, when its main device has no room for all. */
#ifndef NB_MODEL_SPLIT_H
#define NB_MODEL_SPLIT_H

#include "model/transformer.h"

/* The main device is the only one of a model that is not split. It always has the head. */
typedef enum nb_side { NB_MAIN, NB_HOST, NB_SIDES } nb_side;

/* What the host has. Counts are from the first layer, and a zeroed one leaves it nothing. */
typedef struct nb_split {
    bool embedding;         /* unless the head reads it too */
    uint32_t layers;        /* whole, with their KV pages and states */
    uint32_t feed_forwards; /* no fewer: layers whose last branch it has, less the router; so their experts */
} nb_split;

static inline bool nb_is_split(nb_split split) {
    return split.embedding || split.feed_forwards;
}

static inline nb_side nb_mixer_side(nb_split split, uint32_t layer) {
    return layer < split.layers ? NB_HOST : NB_MAIN;
}

/* The layers whose KV pages and states a side holds. */
static inline nb_layers nb_layers_on(const nb_transformer *model, nb_split split, nb_side side) {
    return side == NB_HOST ? (nb_layers){0, split.layers} : (nb_layers){split.layers, model->layer_count};
}

/* `matrix` is a field of `model` or of its layers. Vectors are small, so both sides have them all. */
nb_side nb_matrix_side(const nb_transformer *model, nb_split split, const nb_packed *matrix);
/* The fewest whole layers, from `layers` up, that part no layer from a cache which it reads. */
uint32_t nb_separable_layers(const nb_transformer *model, uint32_t layers);
/* The share of its experts that a token goes through; 1 for a dense model. */
double nb_used_expert_share(const nb_transformer *model);

#endif
