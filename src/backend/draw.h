/* Drawing a token from a whole row of logits, the same way on the host and on every back end. */
#ifndef NB_BACKEND_DRAW_H
#define NB_BACKEND_DRAW_H

#include "backend/ops.h"

/* The lower token comes first among equals. */
NB_INLINE bool nb_is_likelier(nb_candidate a, nb_candidate b) {
    return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
}

/* A number in [0, 1) for each try. */
NB_INLINE float nb_draw_fraction(uint32_t seed, uint32_t attempt) {
    uint32_t bits = seed + attempt * 0x9e3779b9;
    bits = (bits ^ bits >> 16) * 0x85ebca6b;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35;
    return (float)((bits ^ bits >> 16) >> 8) * 0x1p-24F;
}

/* `best` is the likeliest token, and all logits are finite. */
nb_candidate nb_draw_token(const float *logits, uint32_t width, nb_candidate best, const nb_draw *draw);

#endif
