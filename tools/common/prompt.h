/* What the commands that take a prompt share: text in, ids out. */
#ifndef NIBBLE_COMMON_PROMPT_H
#define NIBBLE_COMMON_PROMPT_H

#include "common.h"

typedef struct prompt_flags {
    bool raw;
    const char *system;
    const char *reasoning;
    const char *reasoning_effort;
    const char *template_arguments;
} prompt_flags;

/* clang-format off */
#define TEMPLATE_OPTIONS(flags)                                                                              \
    {"--raw", OPTION_SWITCH, &(flags).raw, "use the prompt as it is, with no chat template"},                \
    {"--system TEXT", OPTION_TEXT, &(flags).system, "the system message"}
#define PROMPT_OPTIONS(flags)                                                                                \
    TEMPLATE_OPTIONS(flags),                                                                                 \
    {"-rea, --reasoning MODE", OPTION_TEXT, &(flags).reasoning,                                              \
     "think first: on, off or auto (the model's default)"}
/* clang-format on */

outcome check_prompt_flags(const prompt_flags *flags);
/* `noun` is what the command calls one. Each text is followed by a NUL. */
outcome check_choices(const char *noun, const nb_text *texts, size_t count);
nb_prompt chat_prompt(const prompt_flags *flags, const nb_message *messages, size_t count);
/* A prompt of one turn, which points into `messages`. */
nb_prompt make_prompt(const prompt_flags *flags, nb_text text, nb_message messages[2]);

/* All of stdin but a BOM, from malloc. */
bool read_input(char **data, size_t *length);
/* The choices' share of the model's probability, from exact scores. */
double mass_of(const nb_score *scores, size_t count);
/* These two give values of `json`, or NULL when memory runs out. */
yyjson_mut_val *json_of_ids(yyjson_mut_doc *json, const int32_t *ids, size_t count);
yyjson_mut_val *json_of_scores(yyjson_mut_doc *json, const nb_choices *choices, const nb_score *scores);

#endif
