/* The forward pass, as a flat list of operations. For a model on two devices the list is cut into segments,
 * and rows are handed over between them. */
#ifndef NB_MODEL_FORWARD_FORWARD_H
#define NB_MODEL_FORWARD_FORWARD_H

#include "base/arena.h"
#include "model/split.h"

/* Device memory for one step. Each array before `logits` has a row for each token. */
typedef struct nb_activations {
    float *residual;             /* the stream that every part of a layer adds to */
    float *queries;              /* attention's */
    float *keys;                 /* on their way to the cache */
    float *values;               /* likewise */
    float *mixer_gates;          /* a mixer's, for each value of its result */
    float *delta_inputs;         /* a delta net's queries, keys and values */
    float *decays;               /* its inputs for each head */
    float *strengths;            /* likewise */
    float *mixed;                /* a mixer's result, before its output matrix */
    float *gate;                 /* a branch's hidden values, for each of a token's slots */
    float *up;                   /* scratch of the same size */
    float *angles[NB_ROTATIONS]; /* the cosines and sines of each rotation */
    float *aside;                /* a result on its way to a norm, or the input of several branches */
    float *branch_result;        /* on its way to the branch's own post-norm */
    float *normed;               /* the input of a matrix that has an input_order, after its norm */
    float *ordered;              /* that input, in that order */
    float *router_logits;        /* [experts] */
    float *route_weights;        /* [slots] */
    float *routes;               /* [slots] experts, as uint32_t */
    float *layer_embeddings;     /* each token's row of the table, put there by the caller */
    float *picked_residual;      /* `residual`, with only the outputs' rows */
    float *picked_mixed;         /* `mixed`, likewise */
    float *picked_embeddings;    /* `layer_embeddings`, likewise */
    float *logits;
    nb_candidate *candidates;
    float *logprobs;
    nb_sample_op sample; /* but for its logits and width */
    uint32_t *overflow;
    uint16_t *caches[NB_POOLS];
    float *states; /* the delta nets' */
} nb_activations;

/* Points all before `logits` into `memory`, and returns the bytes used. NULL only measures. */
uint64_t nb_place_activations(const nb_transformer *model, uint32_t tokens, void *memory,
                              nb_activations *activations);

/* A copy to the other side, of an array that has a row for each token or for each output. */
typedef struct nb_handover {
    nb_side to_side;
    const float *from;
    float *to;
    uint32_t width;
    bool outputs_only;
} nb_handover;

enum { NB_MAX_HANDOVERS = 3 }; /* the residual, the routes and their weights */

/* Some handovers, and then consecutive operations of one side. There may be none of either. */
typedef struct nb_segment {
    nb_handover handovers[NB_MAX_HANDOVERS];
    uint32_t handover_count;
    nb_side side;
    size_t first;
    size_t count;
} nb_segment;

typedef struct nb_forward {
    nb_op *ops;
    size_t count;
    nb_segment *segments;
    size_t segment_count;
    /* Where the layers start that only read earlier layers' caches, or 0. The operations from there on need a
     * step whose tokens are all outputs. */
    size_t second_part;
} nb_forward;

/* What a pass is written for. The host's entries are read only if the model is split. */
typedef struct nb_forward_setup {
    const nb_transformer *models[NB_SIDES]; /* alike, but for their pointers */
    nb_activations activations[NB_SIDES];
    nb_split split;
    bool streams;     /* the main device runs the host's feed-forward branches too, as suits a long step */
    uint32_t context; /* of the session */
    nb_cache_type cache_type;
} nb_forward_setup;

/* Makes room for any pass of the model. */
nb_status nb_forward_create(nb_forward *forward, nb_arena *arena, const nb_transformer *model);
/* Replaces what `forward` held. */
void nb_forward_write(nb_forward *forward, const nb_forward_setup *setup);

#endif
