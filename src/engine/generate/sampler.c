#include "engine/generate/sampler.h"

#include "base/error.h"

enum { MAX_PENALTY = 100 };

nb_status nb_check_sampling(const nb_generate_options *options) {
    NB_REQUIRE(isfinite(options->temperature) && options->temperature >= 0, "temperature must be 0 or more");
    NB_REQUIRE(options->top_p >= 0 && options->top_p <= 1, "top_p must be from 0 to 1");
    NB_REQUIRE(options->min_p >= 0 && options->min_p <= 1, "min_p must be from 0 to 1");
    NB_REQUIRE(isfinite(options->repeat_penalty) && options->repeat_penalty >= 0,
               "repeat_penalty must be 0 or more");
    NB_REQUIRE(fabsf(options->presence_penalty) <= MAX_PENALTY, "presence_penalty must be from -%d to %d",
               MAX_PENALTY, MAX_PENALTY);
    NB_REQUIRE(fabsf(options->frequency_penalty) <= MAX_PENALTY, "frequency_penalty must be from -%d to %d",
               MAX_PENALTY, MAX_PENALTY);
    return NB_OK;
}

/* The high half of SplitMix64's number of that index. */
static uint32_t random_bits(uint64_t seed, uint64_t index) {
    uint64_t bits = seed + (index + 1) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return (uint32_t)((bits ^ bits >> 31) >> 32);
}

nb_sampling nb_sampling_for(const nb_generate_options *options, uint32_t vocabulary, size_t generated) {
    nb_sampling sampling = NB_GREEDY_SAMPLING;
    if (options->temperature == 0 || options->top_p == nb_given_top_p(0))
        return sampling;

    sampling.top_k = options->top_k < vocabulary ? options->top_k : 0;
    sampling.top_p = options->top_p == 0 ? 1 : options->top_p;
    sampling.log_min_p = fmaxf(logf(options->min_p), NB_BANNED / 4);
    sampling.inverse_temperature = fminf(1 / options->temperature, FLT_MAX);
    sampling.seed = random_bits(options->seed, generated);
    return sampling;
}
