/* Picks tokens from logits. The steps come in llama.cpp's order, so that settings carry over: repeat
 * penalty, top-k, top-p, min-p, and the temperature last. */
#ifndef NB_ENGINE_GENERATE_SAMPLER_H
#define NB_ENGINE_GENERATE_SAMPLER_H

#include "backend/ops.h"
#include "base/arena.h"
#include "nibble/engine.h"

enum { NB_PENALTY_WINDOW = 64 };

typedef struct nb_sampler {
    nb_generate_options settings;
    uint32_t vocabulary;
    uint32_t top;      /* this many of the largest logits decide a pick; 0 if it takes all */
    bool device_draws; /* a step that is given nb_sampler_next_draw makes the pick, and `top` is 1 */
    struct nb_weighed *candidates;
    uint64_t random;
    int32_t recent[NB_PENALTY_WINDOW]; /* a ring */
    size_t seen;
} nb_sampler;

/* Checks the settings, and takes all the memory that picking needs. */
nb_status nb_sampler_init(nb_sampler *sampler, const nb_generate_options *settings, uint32_t vocabulary,
                          nb_arena *arena);
/* Starts again with other settings. Copies of a sampler share its memory, so they pick one at a time. */
nb_status nb_sampler_reset(nb_sampler *sampler, const nb_generate_options *settings);
/* Makes `top` allow for this many logits that are lowered before each pick. */
void nb_sampler_expect_lowered(nb_sampler *sampler, uint32_t count);
/* Notes a token of the prompt, for the repeat penalty. */
void nb_sampler_note(nb_sampler *sampler, int32_t token);
/* What nb_session_draw needs for the next pick. It asks for no draw unless `device_draws`. */
nb_draw nb_sampler_next_draw(const nb_sampler *sampler);
/* The penalty changes `logits` in place. */
nb_status nb_sampler_pick(nb_sampler *sampler, float *logits, int32_t *token);
/* The same pick, from the `top` largest logits as nb_session_draw gives them. */
nb_status nb_sampler_pick_among(nb_sampler *sampler, const float *logits, const int32_t *ids, int32_t *token);

/* A repeated token's logit. */
float nb_penalised(float logit, float penalty);
/* The first of the highest logits. Fails if any is not finite. */
nb_status nb_likeliest(const float *logits, size_t count, int32_t *index);
/* The logarithm of the sum of their exponentials. */
double nb_log_total(const float *logits, size_t count, float highest);

#endif
