/* What a model's files say about generating from it. */
#ifndef NB_MODEL_GENERATION_CONFIG_H
#define NB_MODEL_GENERATION_CONFIG_H

#include "backend/ops.h"
#include "format/metadata.h"

#define NB_KEY_TEMPERATURE "general.sampling.temp"
#define NB_KEY_TOP_K "general.sampling.top_k"
#define NB_KEY_TOP_P "general.sampling.top_p"
#define NB_KEY_MIN_P "general.sampling.min_p"
#define NB_KEY_PENALTY "general.sampling.penalty_repeat"
#define NB_KEY_PENALTY_WINDOW "general.sampling.penalty_last_n"
#define NB_KEY_SUPPRESSED "tokenizer.ggml.suppress_tokens"

/* What GGUF's own keys cannot say. Most have their names from generation_config.json. */
#define NB_KEY_BEGIN_SUPPRESSED "nibble.generation.begin_suppress_tokens"
#define NB_KEY_BIAS_TOKENS "nibble.generation.bias_tokens" /* the sequences, end to end */
#define NB_KEY_BIAS_LENGTHS "nibble.generation.bias_lengths"
#define NB_KEY_BIASES "nibble.generation.biases"
#define NB_KEY_NO_REPEAT "nibble.generation.no_repeat_ngram_size"
#define NB_KEY_MIN_NEW_TOKENS "nibble.generation.min_new_tokens"
#define NB_KEY_MAX_NEW_TOKENS "nibble.generation.max_new_tokens"
#define NB_KEY_MIN_LENGTH "nibble.generation.min_length"
#define NB_KEY_MAX_LENGTH "nibble.generation.max_length"
#define NB_KEY_STOP_STRINGS "nibble.generation.stop_strings"
#define NB_KEY_GENERATION_REFUSAL "nibble.generation.refusal"        /* why the model cannot generate */
#define NB_KEY_SAMPLING_REFUSAL "nibble.generation.sampling_refusal" /* why it can only be greedy */

/* Added to the logit of the last token, where the text ends with the others. */
typedef struct nb_sequence_bias {
    const int32_t *tokens;
    uint32_t length;
    float bias;      /* NB_BANNED bans */
    bool first_only; /* only for an answer's first token */
} nb_sequence_bias;

typedef struct nb_generation_config {
    /* Each of these is NaN where it is not published. */
    double temperature, top_k, top_p, min_p, repeat_penalty;
    double penalty_window; /* in tokens */

    /* Each of these is 0 where it is not published. A length includes the prompt. */
    uint32_t min_new_tokens, max_new_tokens, min_length, max_length;
    uint32_t no_repeat_ngram_size;
    const nb_sequence_bias *biases;
    size_t bias_count;
    const char *const *stops;
    size_t stop_count;

    const char *refusal, *sampling_refusal; /* NULL, or the message */
} nb_generation_config;

/* Fails only for lack of memory: any other fault becomes the refusal, so that the model still scores. */
nb_status nb_generation_config_read(const nb_metadata *metadata, uint32_t vocabulary, nb_arena *arena,
                                    nb_generation_config *config);
/* As nb_model_get_sampling. */
void nb_generation_config_apply(const nb_generation_config *config, nb_generate_options *options);
/* Fails if generating with these options would leave out something that the files ask for. */
nb_status nb_generation_config_check(const nb_generation_config *config, const nb_generate_options *options);

#endif
