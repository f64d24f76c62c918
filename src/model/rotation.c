/* The frequencies of rotary position embedding, with its kinds of scaling. */
#include "model/family.h"

#include <math.h>

/* Frequencies are divided by `factor`: none before pair `ramp_start`, fully from `ramp_end` on. */
typedef struct scaling {
    double factor;
    double ramp_start;
    double ramp_end;
    float magnitude;
} scaling;

static scaling read_yarn(nb_loader *loader, const nb_family *family, double base, uint32_t pairs) {
    double factor = nb_load_positive(loader, "rope.scaling.factor", 0);
    double context =
        nb_load_count(loader, NB_NO_LAYER, "rope.scaling.original_context_length", 0, UINT32_MAX);
    /* The pairs that turn beta_fast and beta_slow times over the original context. */
    double start = pairs *
                   log(context / (2 * M_PI * nb_load_positive(loader, "rope.scaling.yarn_beta_fast", 32))) /
                   log(base);
    double end = pairs *
                 log(context / (2 * M_PI * nb_load_positive(loader, "rope.scaling.yarn_beta_slow", 1))) /
                 log(base);
    if (nb_load_number(loader, NB_NO_LAYER, "rope.scaling.yarn_truncate", !family->exact_yarn_ramp, 1)) {
        start = floor(start);
        end = ceil(end);
    }
    start = fmax(start, 0);
    end = fmin(end, 2.0 * pairs - 1);
    /* Not yarn_attn_factor: converters copy settings of differing meanings there, and llama.cpp ignores it.
     */
    float magnitude = nb_load_positive(loader, "rope.scaling.yarn_attention_factor",
                                       (float)(0.1 * log(fmax(factor, 1)) + 1));
    nb_load_only(loader, "rope.scaling.yarn_ext_factor", 1);
    nb_load_only(loader, "rope.scaling.yarn_log_multiplier", 0);
    return (scaling){factor, start, end == start ? end + 0.001 : end, magnitude};
}

static const scaling UNSCALED = {1, -2, -1, 1};

static scaling read_scaling(nb_loader *loader, const nb_family *family, double base, uint32_t pairs) {
    nb_text type = nb_load_text(loader, "rope.scaling.type", "linear");
    nb_load_only(loader, "rope.scaling.attn_factor", 1);
    if (nb_text_is(type, "yarn"))
        return read_yarn(loader, family, base, pairs);
    scaling result = UNSCALED;
    if (nb_text_is(type, "linear"))
        result.factor =
            nb_load_positive(loader, "rope.scaling.factor", nb_load_positive(loader, "rope.scale_linear", 1));
    else if (!nb_text_is(type, "none"))
        NB_STEP(loader, NB_FAIL(NB_ERROR_UNSUPPORTED, "rope scaling \"%.*s\" is not supported",
                                (int)NB_MIN(type.length, NB_NAME_BYTES), type.data));
    return result;
}

void nb_want_rotation(nb_loader *loader, const nb_family *family, nb_kv_pool pool, uint32_t head_size,
                      nb_rotation *rotation) {
    if (head_size % 2)
        NB_STEP(loader, NB_FAIL(NB_ERROR_FORMAT, "the head size, %u, is odd", head_size));
    uint32_t pairs = head_size / 2;
    bool local = pool == NB_POOL_WINDOW && family->window_rope_base > 0;
    float base = local ? family->window_rope_base : nb_load_positive(loader, "rope.freq_base", 10000);
    if (pool == NB_POOL_WINDOW)
        base = nb_load_positive(loader, "rope.freq_base_swa", base);
    scaling scale = local ? UNSCALED : read_scaling(loader, family, base, pairs);
    *rotation = (nb_rotation){NULL, pairs, scale.magnitude};

    bool has_divisors = !local && nb_find_weight(loader, NB_NO_LAYER, "rope_freqs");
    float *values = nb_want_vector(loader, NB_NO_LAYER, has_divisors ? "rope_freqs" : NULL, pairs,
                                   &rotation->frequencies);
    for (uint32_t pair = 0; values && pair < pairs; pair++) {
        double ramp = fmin(fmax((pair - scale.ramp_start) / (scale.ramp_end - scale.ramp_start), 0), 1);
        double frequency = pow(base, -(double)pair / pairs) * (1 - ramp + ramp / scale.factor);
        values[pair] = (float)(has_divisors ? frequency / values[pair] : frequency);
    }
}
