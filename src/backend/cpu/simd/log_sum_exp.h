/* What turns a row of logits into log probabilities. */
#include <math.h>

/* A lane that is past the end has no weight. */
NB_INLINE floats load_logits(const float *values, size_t first, size_t count) {
    if (first + LANES <= count)
        return load_floats(values + first);
    floats last = splat(-INFINITY);
    memcpy(&last, values + first, (count - first) * sizeof(float));
    return last;
}

static double log_sum_exp(const float *values, uint32_t count) {
    enum { RUN = 1024 }; /* summed in f32; a longer sum would round small terms away */
    floats tops = splat(-INFINITY);
    for (size_t i = 0; i < count; i += LANES) {
        floats loaded = load_logits(values, i, count);
        tops = choose(loaded > tops, loaded, tops);
    }
    float largest = tops[0];
    for (size_t lane = 1; lane < LANES; lane++)
        largest = NB_MAX(largest, tops[lane]);
    double total = 0;
    for (size_t first = 0; first < count; first += RUN) {
        floats sums = splat(0);
        for (size_t i = first; i < NB_MIN(first + RUN, count); i += LANES)
            sums += exponential(load_logits(values, i, count) - largest);
        total += sum_lanes(sums);
    }
    return largest + log(total);
}
