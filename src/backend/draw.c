/* top_p needs no sort. A token is drawn as if there were no such limit, and kept if the tokens that are
 * likelier have less than top_p between them. If not, then no token at or below it would be kept either, so
 * the next try is among the likelier ones alone. That leaves the kept tokens' odds as they were, and on
 * average rules out at least half of the tokens that are left. */
#include "backend/draw.h"

enum { SEGMENTS = 256 };

typedef struct urn {
    const float *logits;
    const nb_draw *draw;
    nb_candidate best;
    nb_candidate bar; /* only likelier tokens can be drawn */
} urn;

static double weight_of_range(const urn *from, uint32_t first, uint32_t end) {
    double total = 0;
    for (uint32_t token = first; token < end; token++) {
        nb_candidate own = {(int32_t)token, from->logits[token]};
        float lead = own.logit - from->best.logit;
        if (lead >= from->draw->log_min_p && nb_is_likelier(own, from->bar))
            total += expf(lead * from->draw->inverse_temperature);
    }
    return total;
}

/* The token at which the running sum of weights passes that fraction of them all. */
static nb_candidate find_token(const urn *from, uint32_t width, float fraction) {
    uint32_t first = 0, end = width;
    double left = 0;
    while (end - first > 1) {
        uint32_t length = (uint32_t)nb_ceil_div(end - first, SEGMENTS), chosen = 0;
        double weights[SEGMENTS], total = 0;
        for (uint32_t i = 0; i < SEGMENTS; i++) {
            uint32_t start = first + i * length;
            weights[i] = weight_of_range(from, start, NB_MIN(start + length, end));
            total += weights[i];
        }
        if (end - first == width)
            left = total * fraction;
        /* If rounding leaves some over, the last segment with a weight is taken. */
        for (uint32_t i = 0; i < SEGMENTS && left >= 0; i++) {
            chosen = weights[i] > 0 ? i : chosen;
            left -= weights[i];
        }
        left += weights[chosen];
        first += chosen * length;
        end = NB_MIN(first + length, end);
    }
    return (nb_candidate){(int32_t)first, from->logits[first]};
}

/* Of the tokens that are likelier than `bar`, with no temperature and no min_p. */
static double mass_above(const urn *from, uint32_t width, nb_candidate bar) {
    nb_draw plain = {.log_min_p = -INFINITY, .inverse_temperature = 1};
    return weight_of_range(&(urn){from->logits, &plain, from->best, bar}, 0, width);
}

nb_candidate nb_draw_token(const float *logits, uint32_t width, nb_candidate best, const nb_draw *draw) {
    urn from = {logits, draw, best, {0, -INFINITY}};
    double allowed = draw->top_p < 1 ? draw->top_p * mass_above(&from, width, from.bar) : 0;
    for (uint32_t attempt = 0;; attempt++) {
        nb_candidate drawn = find_token(&from, width, nb_draw_fraction(draw->seed, attempt));
        if (draw->top_p >= 1 || mass_above(&from, width, drawn) < allowed)
            return drawn;
        from.bar = drawn;
    }
}
