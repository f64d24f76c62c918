/* What the back ends' SAMPLE operations share, so that a seed draws the same token on all of them.
 *
 * A top_k of up to NB_MAX_CANDIDATES is drawn from the sorted list: the pick is where the running sum of the
 * kept tokens' weights passes nb_list_fraction of their total.
 *
 * Any other row is not sorted. A token is drawn in the order of the ids, as if there were no top_p, and kept
 * if the likelier tokens have less than top_p between them. If not, no token at or below it would be kept
 * either, so the next attempt is among the likelier ones alone. That leaves the kept tokens' odds as they
 * were, and on average rules out at least half of the tokens that are left. */
#ifndef NB_BACKEND_SAMPLE_H
#define NB_BACKEND_SAMPLE_H

#include "backend/ops.h"

/* The lower token comes first among equals. */
NB_INLINE bool nb_is_likelier(nb_candidate a, nb_candidate b) {
    return (a.logit > b.logit) | ((a.logit == b.logit) & (a.token < b.token));
}

NB_INLINE bool nb_draws_from_list(const nb_sampling *sampling) {
    return sampling->top_k > 0 && sampling->top_k <= NB_MAX_CANDIDATES;
}

/* How many of its likeliest tokens a row needs in order. */
NB_INLINE uint32_t nb_listed_candidates(const nb_sampling *sampling) {
    return nb_draws_from_list(sampling) ? sampling->top_k : 1;
}

/* Makes a step's shape allow for one more row. */
NB_INLINE void nb_shape_add_sampling(nb_step_shape *shape, const nb_sampling *sampling) {
    bool prepares = sampling->edit_count || sampling->mask || sampling->wants_log_total;
    shape->sample_candidates = NB_MAX(shape->sample_candidates, nb_listed_candidates(sampling));
    shape->prepares_rows |= prepares;
    shape->draws |= prepares || sampling->top_k != 1 || sampling->given_token >= 0;
}

/* A damaged logit stays as it is, and no edit makes a sound one look damaged. */
NB_INLINE float nb_edited_logit(float logit, const nb_logit_edit *edit) {
    if (!(fabsf(logit) <= FLT_MAX))
        return logit;
    if (edit->bias == NB_BANNED)
        return NB_BANNED;
    float biased = logit + edit->bias;
    float penalised = biased > 0 ? biased / edit->penalty : biased * edit->penalty;
    return fminf(fmaxf(penalised - edit->deduction, -FLT_MAX), FLT_MAX);
}

/* The row has one. */
NB_INLINE const uint32_t *nb_mask_of(const nb_sample_op *op, const nb_sampling *sampling) {
    return op->masks + (uint64_t)(sampling->mask - 1) * nb_mask_words(op->width);
}

/* As above, damage is not hidden. */
NB_INLINE float nb_masked_logit(float logit, bool is_allowed) {
    return (is_allowed | !(fabsf(logit) <= FLT_MAX)) ? logit : NB_BANNED;
}

/* These two are in [0, 1). */
NB_INLINE float nb_list_fraction(uint32_t seed) {
    return (float)(seed >> 8) * 0x1p-24F;
}

NB_INLINE float nb_attempt_fraction(uint32_t seed, uint32_t attempt) {
    uint32_t bits = seed + attempt * 0x9e3779b9;
    bits = (bits ^ bits >> 16) * 0x85ebca6b;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35;
    return nb_list_fraction(bits ^ bits >> 16);
}

/* Numbers the floats in ascending order, so that a logit can be searched for a bit at a time. */
NB_INLINE float nb_float_in_order(uint32_t place) {
    return nb_float_from_bits(place >> 31 ? place & 0x7fffffff : ~place);
}

#endif
