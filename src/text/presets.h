/* The pre-tokenizers that GGUF files name. */
#ifndef NB_TEXT_PRESETS_H
#define NB_TEXT_PRESETS_H

#include "format/metadata.h"

#define NB_PATTERN_GPT2 "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define NB_PATTERN_DIGIT "\\p{N}"
#define NB_PATTERN_NUMBER "\\p{N}+"

typedef enum nb_preset_flag {
    NB_PRESET_WHOLE_WORDS = 1, /* a word that is a token skips merging */
    NB_PRESET_ADDS_BOS = 2,
    NB_PRESET_BACKTRACKS = 4, /* a pattern can take quadratic time, so its steps must be counted */
} nb_preset_flag;

typedef struct nb_preset {
    const char *names; /* each between spaces */
    unsigned flags;
    const char *patterns[7]; /* up to a NULL */
} nb_preset;

/* Both give NULL if there is none. */
const nb_preset *nb_preset_named(nb_text name);
const nb_preset *nb_preset_with(const nb_text *patterns, size_t count);
/* The first of its names. */
nb_text nb_preset_name(const nb_preset *preset);
/* The pattern that Mistral's own code has for Tekken. */
nb_text nb_tekken_pattern(void);
/* Whether the pattern is one of ours that leaves no text between its matches. */
bool nb_pattern_matches_all(nb_text pattern);

#endif
