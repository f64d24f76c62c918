/* Picks tokens from logits. The steps come in llama.cpp's order, so that settings carry over: repeat
 * penalty, top-k, top-p, min-p, and the temperature last. */
#ifndef NB_ENGINE_SAMPLER_H
#define NB_ENGINE_SAMPLER_H

#include "base/arena.h"
#include "nibble/engine.h"

enum { NB_PENALTY_WINDOW = 64 };

typedef struct nb_sampler {
    nb_generate_options settings;
    uint32_t vocabulary;
    struct nb_candidate *candidates;
    uint64_t random;
    int32_t recent[NB_PENALTY_WINDOW]; /* a ring */
    size_t seen;
} nb_sampler;

/* Checks the settings, and takes all the memory that picking needs. */
nb_status nb_sampler_init(nb_sampler *sampler, const nb_generate_options *settings, uint32_t vocabulary,
                          nb_arena *arena);
/* Notes a token of the prompt, for the repeat penalty. */
void nb_sampler_note(nb_sampler *sampler, int32_t token);
/* The penalty changes `logits` in place. */
nb_status nb_sampler_pick(nb_sampler *sampler, float *logits, int32_t *token);

/* The first of the highest logits. Fails if any is not finite. */
nb_status nb_likeliest(const float *logits, size_t count, int32_t *index);

#endif
