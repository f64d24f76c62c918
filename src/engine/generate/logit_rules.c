#include "engine/generate/logit_rules.h"

#include "base/numbers.h"
#include "text/tokenizer.h"

#include <float.h>
#include <math.h>

static bool bans_the_end(const nb_logit_rules *rules) {
    return rules->length < rules->config->min_length ||
           rules->length - rules->prompt_length < rules->config->min_new_tokens;
}

/* The published window goes with the published penalty. Any other penalty is the sampler's. */
static void take_penalty(nb_logit_rules *rules, nb_generate_options *options, size_t max_length) {
    const nb_generation_config *config = rules->config;
    bool penalises = options->repeat_penalty != 0 && options->repeat_penalty != 1;
    if (!penalises || options->repeat_penalty != (float)config->repeat_penalty ||
        isnan(config->penalty_window))
        return;
    rules->penalty = options->repeat_penalty;
    rules->penalty_window = NB_MIN((size_t)config->penalty_window, max_length);
    options->repeat_penalty = 1;
}

/* How many logits the rules may lower in one step. UINT32_MAX if there is no bound, or they may raise any. */
static uint32_t max_lowered(const nb_logit_rules *rules) {
    const nb_generation_config *config = rules->config;
    bool bounded = !rules->penalty_window && !config->no_repeat_ngram_size && !bans_the_end(rules);
    for (size_t i = 0; i < config->bias_count; i++)
        bounded &= config->biases[i].bias <= 0;
    return bounded ? (uint32_t)config->bias_count : UINT32_MAX;
}

nb_status nb_logit_rules_start(nb_logit_rules *rules, nb_tokens prompt, uint32_t context, nb_sampler *sampler,
                               nb_arena *arena) {
    const nb_generation_config *config = rules->config;
    size_t max_length = NB_MAX(prompt.count, context) + 1; /* the last token is picked and never run */
    rules->prompt_length = rules->length = prompt.count;
    take_penalty(rules, &sampler->settings, max_length);
    nb_sampler_expect_lowered(sampler, max_lowered(rules));
    if (!config->bias_count && !config->no_repeat_ngram_size && !rules->penalty_window)
        return NB_OK;
    rules->history = nb_arena_array(arena, max_length, sizeof *rules->history);
    rules->unpenalised = nb_arena_array(arena, rules->penalty_window, sizeof *rules->unpenalised);
    if (!rules->history || !rules->unpenalised)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < prompt.count; i++)
        rules->history[i] = prompt.ids[i];
    return NB_OK;
}

void nb_logit_rules_note(nb_logit_rules *rules, int32_t token) {
    if (rules->history)
        rules->history[rules->length] = token;
    rules->length++;
}

/* NULL for a token that is not among the largest. */
static float *logit_of(nb_logit_row row, int32_t token) {
    if (!row.ids)
        return &row.logits[token];
    for (size_t i = 0; i < row.count; i++)
        if (row.ids[i] == token)
            return &row.logits[i];
    return NULL;
}

/* A damaged logit stays as it is, for the sampler to report. */
static void add_bias(nb_logit_row row, int32_t token, float bias) {
    float *logit = logit_of(row, token);
    if (!logit || !isfinite(*logit) || *logit == NB_BANNED)
        return;
    *logit = bias == NB_BANNED ? NB_BANNED : fminf(fmaxf(*logit + bias, NB_BANNED), FLT_MAX);
}

static bool ends_with(const nb_logit_rules *rules, const int32_t *tokens, size_t count) {
    return count <= rules->length &&
           memcmp(rules->history + rules->length - count, tokens, count * sizeof *tokens) == 0;
}

static void apply_biases(const nb_logit_rules *rules, nb_logit_row row) {
    bool first = rules->length == rules->prompt_length;
    for (size_t i = 0; i < rules->config->bias_count; i++) {
        const nb_sequence_bias *rule = &rules->config->biases[i];
        size_t last = rule->length - 1;
        if ((first || !rule->first_only) && ends_with(rules, rule->tokens, last))
            add_bias(row, rule->tokens[last], rule->bias);
    }
}

/* Every logit is read first, so that a repeated token is penalised once. The row is whole. */
static void apply_penalty(const nb_logit_rules *rules, float *logits) {
    size_t count = NB_MIN(rules->penalty_window, rules->length), first = rules->length - count;
    for (size_t i = 0; i < count; i++)
        rules->unpenalised[i] = logits[rules->history[first + i]];
    for (size_t i = 0; i < count; i++)
        logits[rules->history[first + i]] = nb_penalised(rules->unpenalised[i], rules->penalty);
}

static void ban_repeated_ngrams(const nb_logit_rules *rules, nb_logit_row row) {
    size_t size = rules->config->no_repeat_ngram_size;
    for (size_t start = 0; size && start + size <= rules->length; start++)
        if (ends_with(rules, rules->history + start, size - 1))
            add_bias(row, rules->history[start + size - 1], NB_BANNED);
}

/* In the order of transformers. */
void nb_logit_rules_apply(const nb_logit_rules *rules, nb_logit_row row) {
    apply_biases(rules, row);
    apply_penalty(rules, row.logits);
    ban_repeated_ngrams(rules, row);
    if (!bans_the_end(rules))
        return;
    for (int32_t token = 0; token < (int32_t)row.count; token++) /* the row is whole */
        if (nb_token_ends_turn(rules->tokenizer, token))
            add_bias(row, token, NB_BANNED);
}
