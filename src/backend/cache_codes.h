/* The q8 and q4 KV caches. One token's key or value, for one head, is stored as a code for each of its padded
 * size's values and one f16 scale:
 *
 *     y     = H (signs * head) / padded size    H is Sylvester's Hadamard matrix
 *     code  = floor(y / max |y| * half) + half  at most 2 half - 1, where half is 2 ^ (bits - 1)
 *     level = (code - centre) * unit            from -2 to 2, with no 0
 *     scale = (y . y) / (y . level)
 *
 * and stands for signs * H (scale * level). The transform spreads a large channel over all codes. The scale
 * leaves an error that is at right angles to the head, so the queries most like a key lose least.
 *
 * A head's keys have much in common, and the error grows with what is coded. So a page's first key is its
 * anchor, and each later one keeps a multiple of that, in f16, and codes only the rest:
 *
 *     a     = the anchor's scale * level
 *     share = (y . a) / (a . a)                 within NB_MAX_SHARE; 0 for the anchor, or if a is 0
 *     y    -= share * a
 *
 * A key's score then gains its share of the anchor's score. An anchor must be written before its page's
 * other keys. Nothing that is written changes later, so pages can be shared and cut short as in f16.
 *
 * Attention never undoes the transform for a cached head. It takes H (signs * query) instead, and turns the
 * weighted sum of values back. Scales then multiply scores and weights, and all products are of integers. */
#ifndef NB_BACKEND_CACHE_CODES_H
#define NB_BACKEND_CACHE_CODES_H

#include "backend/ops.h"

#define NB_MAX_SHARE 2.0F

/* Without these a constant head, or any other row of H, would land on one code. */
NB_INLINE float nb_cache_sign(uint32_t index) {
    return (index * index * 0x9e3779b9U) >> 31 ? -1.0F : 1.0F;
}

NB_INLINE uint32_t nb_cache_half(uint32_t bits) {
    return 1U << (bits - 1);
}

NB_INLINE float nb_cache_centre(uint32_t bits) {
    return (float)nb_cache_half(bits) - 0.5F;
}

NB_INLINE float nb_cache_unit(uint32_t bits) {
    return 2 / (float)nb_cache_half(bits);
}

/* Whether a step may write both an anchor and a key that needs it. */
NB_INLINE bool nb_writes_anchors_first(const nb_attention_op *op, const nb_step_shape *shape) {
    return op->cache_type != NB_CACHE_F16 && op->keys && shape->longest_span > 1;
}

#endif
