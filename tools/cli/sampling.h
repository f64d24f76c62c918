/* The flags of `run` that say how a reply is generated. */
#ifndef NIBBLE_CLI_SAMPLING_H
#define NIBBLE_CLI_SAMPLING_H

#include "common/common.h"

typedef struct sampling_flags {
    nb_generate_options asked; /* only the fields whose flags were given count */
    int64_t max_tokens;
    int64_t seed;
    int64_t reasoning_budget;
    text_list stops;
    text_list biases;
    const char *json_schema; /* a path, or the schema itself */
    const char *regex;
} sampling_flags;

/* clang-format off */
#define SAMPLING_OPTIONS(flags)                                                                              \
    {"--reasoning-budget N", OPTION_LIMIT, &(flags).reasoning_budget,                                        \
     "most tokens of reasoning; 0: none; -1: no limit (the default)"},                                       \
    {"-n, --predict N", OPTION_LIMIT, &(flags).max_tokens,                                                   \
     "most tokens in a reply; -1: no limit (default: the model's, or -1)"},                                  \
    {"--temp T", OPTION_REAL, &(flags).asked.temperature,                                                    \
     "temperature; 0 is greedy (default: the model's, or 0)"},                                               \
    {"--top-k N", OPTION_COUNT, &(flags).asked.top_k,                                                        \
     "keep the N likeliest; 0 keeps all (default: the model's, or 40)"},                                     \
    {"--top-p P", OPTION_FRACTION, &(flags).asked.top_p,                                                     \
     "keep the likeliest up to P (default: the model's, or 0.95)"},                                          \
    {"--min-p P", OPTION_FRACTION, &(flags).asked.min_p,                                                     \
     "drop under P times the likeliest (default: the model's, or 0.05)"},                                    \
    {"--repeat-penalty X", OPTION_REAL, &(flags).asked.repeat_penalty,                                       \
     "on the last 64 tokens (default: the model's, or 1)"},                                                  \
    {"--presence-penalty X", OPTION_SIGNED, &(flags).asked.presence_penalty,                                 \
     "taken from the logit of each token that the reply has had (default 0)"},                               \
    {"--frequency-penalty X", OPTION_SIGNED, &(flags).asked.frequency_penalty,                               \
     "the same, for each time that it has had it (default 0)"},                                              \
    {"-l, --logit-bias ID+X", OPTION_TEXTS, &(flags).biases,                                                 \
     "add to a token's logit, as 42+1.5 or 42-inf; may be repeated"},                                        \
    {"-s, --seed N", OPTION_LIMIT, &(flags).seed,                                                            \
     "-1 is random (default: 0; random in a chat or with a sampling flag)"},                                 \
    {"--stop TEXT", OPTION_TEXTS, &(flags).stops, "end the answer before TEXT; may be repeated"},            \
    {"-j, --json-schema FILE", OPTION_TEXT, &(flags).json_schema,                                            \
     "hold the answer to this JSON Schema, given as a file or as {...}"},                                    \
    {"--regex PATTERN", OPTION_TEXT, &(flags).regex, "hold the whole answer to this regular expression"}
/* clang-format on */

/* Does what needs no model, so that a slip does not cost a download. Call free_sampling whatever happens. */
outcome read_sampling_flags(const sampling_flags *flags, bool is_chat, nb_generate_options *sampling);
/* A flag counts before what the model publishes, and that before the command's default. */
bool settle_sampling(const sampling_flags *flags, const nb_model *model, nb_generate_options *sampling);
void free_sampling(nb_generate_options *sampling);

static inline bool is_constrained(const nb_generate_options *sampling) {
    return sampling->json_schema.data || sampling->regex.data;
}

#endif
