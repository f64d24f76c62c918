/* The frequencies of rotary position embedding, with its kinds of scaling. */
#include "model/families/family.h"

#include <math.h>

/* Frequencies are divided by `factor`: none before pair `ramp_start`, fully from `ramp_end` on. */
typedef struct scaling {
    double factor;
    double ramp_start;
    double ramp_end;
    float magnitude;
    double reach;     /* the context that it is made for; 0 if it does not say */
    bool is_longrope; /* each pair has a divisor for short contexts, and one for long ones */
} scaling;

/* The pair, as a real number, that turns so many times over the context. */
static double pair_that_turns(double turns, double context, double base, uint32_t pairs) {
    return pairs * log(context / (2 * M_PI * turns)) / log(base);
}

static scaling read_yarn(nb_loader *loader, const nb_family *family, nb_rope_scaling usual, double base,
                         uint32_t pairs) {
    /* Ollama writes this key, and its YaRN has another magnitude than that of transformers. */
    if (nb_find_setting(loader, "rope.scaling.beta_fast"))
        NB_STEP(loader, NB_FAIL(NB_ERROR_UNSUPPORTED, "%s.rope.scaling.beta_fast is not supported",
                                loader->architecture));
    double factor = nb_load_positive(loader, "rope.scaling.factor", usual.factor);
    double context = nb_load_count(loader, NB_NO_LAYER, "rope.scaling.original_context_length",
                                   usual.original_context, UINT32_MAX);
    double fast_turns = nb_load_positive(loader, "rope.scaling.yarn_beta_fast", 32);
    double slow_turns = nb_load_positive(loader, "rope.scaling.yarn_beta_slow", 1);
    double start = pair_that_turns(fast_turns, context, base, pairs);
    double end = pair_that_turns(slow_turns, context, base, pairs);
    if (nb_load_number(loader, NB_NO_LAYER, "rope.scaling.yarn_truncate", !family->exact_yarn_ramp, 1)) {
        start = floor(start);
        end = ceil(end);
    }
    start = fmax(start, 0);
    end = fmin(end, 2.0 * pairs - 1);
    if (end == start)
        end += 0.001;
    double log_factor = log(fmax(factor, 1));
    double common_slope = nb_load_real(loader, "rope.scaling.yarn_log_multiplier", 0); /* mscale_all_dim */
    double usual_magnitude = (1 + 0.1 * log_factor) / (1 + 0.1 * common_slope * log_factor);
    /* Not yarn_attn_factor: converters copy settings of differing meanings there, and llama.cpp ignores it.
     */
    float magnitude = nb_load_positive(loader, "rope.scaling.yarn_attention_factor", (float)usual_magnitude);
    nb_load_only(loader, "rope.scaling.yarn_ext_factor", 1);
    if (!family->yarn_log_multiplier)
        nb_load_only(loader, "rope.scaling.yarn_log_multiplier", 0);
    return (scaling){
        .factor = factor,
        .ramp_start = start,
        .ramp_end = end,
        .magnitude = magnitude,
        .reach = context * factor,
    };
}

static const scaling UNSCALED = {.factor = 1, .ramp_start = -2, .ramp_end = -1, .magnitude = 1};

/* transformers takes the stated context for the one before scaling. */
static scaling read_linear(nb_loader *loader, const nb_family *family, nb_rope_scaling usual) {
    scaling result = UNSCALED;
    float older = nb_load_real(loader, "rope.scale_linear", usual.factor);
    result.factor = nb_load_positive(loader, "rope.scaling.factor", older);
    uint32_t context = family->states_scaled_context ? 0 : usual.original_context;
    result.reach = result.factor * nb_load_number(loader, NB_NO_LAYER, "rope.scaling.original_context_length",
                                                  context, UINT32_MAX);
    return result;
}

static scaling read_longrope(nb_loader *loader) {
    scaling result = UNSCALED;
    result.magnitude = nb_load_positive(loader, "rope.scaling.attn_factor", 0);
    result.is_longrope = true;
    return result;
}

static scaling read_scaling(nb_loader *loader, const nb_family *family, const nb_transformer *model,
                            double base, uint32_t pairs) {
    nb_rope_scaling usual = family->usual_scaling ? family->usual_scaling(model) : (nb_rope_scaling){0};
    if (!usual.original_context)
        usual.original_context = nb_load_number(loader, NB_NO_LAYER, "context_length", 0, UINT32_MAX);
    bool has_factor =
        nb_find_setting(loader, "rope.scaling.factor") || nb_find_setting(loader, "rope.scale_linear");
    const char *implied = has_factor ? "linear" : "none";
    if (nb_find_weight(loader, NB_NO_LAYER, "rope_factors_long"))
        implied = "longrope";
    const char *unstated = usual.type ? usual.type : implied;
    nb_text type = nb_load_text(loader, "rope.scaling.type", unstated);
    if (!nb_text_is(type, unstated))
        usual.factor = 0;
    if (nb_text_is(type, "longrope"))
        return read_longrope(loader);
    nb_load_only(loader, "rope.scaling.attn_factor", 1);
    if (nb_text_is(type, "yarn"))
        return read_yarn(loader, family, usual, base, pairs);
    if (nb_text_is(type, "linear"))
        return read_linear(loader, family, usual);
    if (!nb_text_is(type, "none"))
        NB_STEP(loader, NB_FAIL(NB_ERROR_UNSUPPORTED, "rope scaling \"%.*s\" is not supported",
                                (int)NB_MIN(type.length, NB_NAME_BYTES), type.data));
    return UNSCALED;
}

/* Of a head's `pairs`, the first `turning` turn. */
typedef struct spectrum {
    uint32_t pairs;
    uint32_t turning;
    float base;
    scaling scale;
} spectrum;

/* `name` is a tensor with a divisor for each pair that turns, or NULL. */
static void want_frequencies(nb_loader *loader, const spectrum *wanted, const char *name,
                             const float **frequencies) {
    const scaling *scale = &wanted->scale;
    const float *divisors = name ? nb_want_vector(loader, NB_NO_LAYER, name, wanted->turning, NULL) : NULL;
    float *values = nb_want_vector(loader, NB_NO_LAYER, NULL, wanted->pairs, frequencies);
    for (uint32_t pair = 0; values && pair < wanted->turning; pair++) {
        double progress = (pair - scale->ramp_start) / (scale->ramp_end - scale->ramp_start);
        double ramp = fmin(fmax(progress, 0), 1);
        double unscaled = pow(wanted->base, -(double)pair / wanted->turning);
        double frequency = unscaled * (1 - ramp + ramp / scale->factor);
        values[pair] = (float)(divisors ? frequency / divisors[pair] : frequency);
    }
}

void nb_want_rotation(nb_loader *loader, const nb_family *family, nb_transformer *model,
                      const nb_attention *attention) {
    if (attention->head_size % 2)
        NB_STEP(loader, NB_FAIL(NB_ERROR_FORMAT, "the head size, %u, is odd", attention->head_size));
    if (attention->rotated_size % 2)
        NB_STEP(loader,
                NB_FAIL(NB_ERROR_FORMAT, "rope.dimension_count, %u, is odd", attention->rotated_size));
    spectrum wanted = {.pairs = attention->head_size / 2, .turning = attention->rotated_size / 2};
    bool slides = attention->pool == NB_POOL_WINDOW;
    bool local = slides && family->window_rope_base > 0;
    wanted.base =
        local ? family->window_rope_base : nb_load_positive(loader, "rope.freq_base", family->rope_base);
    if (slides)
        wanted.base = nb_load_positive(loader, "rope.freq_base_swa", wanted.base);
    wanted.scale = local ? UNSCALED : read_scaling(loader, family, model, wanted.base, wanted.turning);
    if (loader->status == NB_OK && wanted.scale.reach > model->trained_context)
        model->trained_context = (uint32_t)fmin(wanted.scale.reach, UINT32_MAX);

    nb_rotation *rotation = &model->rotations[attention->pool];
    *rotation = (nb_rotation){.pairs = wanted.pairs, .magnitude = wanted.scale.magnitude};
    if (wanted.scale.is_longrope) {
        model->short_context =
            nb_load_count(loader, NB_NO_LAYER, "rope.scaling.original_context_length", 0, UINT32_MAX);
        want_frequencies(loader, &wanted, "rope_factors_short", &rotation->frequencies);
        want_frequencies(loader, &wanted, "rope_factors_long", &rotation->long_frequencies);
    } else {
        bool has_divisors = !local && nb_find_weight(loader, NB_NO_LAYER, "rope_freqs");
        want_frequencies(loader, &wanted, has_divisors ? "rope_freqs" : NULL, &rotation->frequencies);
    }
}
