/* From tokens to the pieces of one answer: its text, its reasoning, its calls, and where it ends. */
#ifndef NB_ENGINE_GENERATE_DECODER_H
#define NB_ENGINE_GENERATE_DECODER_H

#include "engine/generate/stream.h"
#include "engine/prompt.h"
#include "model/generation_config.h"
#include "text/reader.h"

typedef struct nb_decoder {
    const nb_tokenizer *tokenizer;
    uint32_t context;
    uint32_t max_tokens; /* 0 for no limit */
    bool ignore_eos;
    nb_reader reader;
    nb_stream answer, reasoning;
    nb_piece piece; /* of the last token */
} nb_decoder;

/* The decoder is zeroed, and the prompt encoded. `form` is that of the reply's constraint, or NULL. */
nb_status nb_decoder_start(nb_decoder *decoder, const nb_generation_config *config,
                           const nb_generate_options *options, const nb_prompt_text *prompt,
                           const nb_reply_form *form, nb_arena *arena);
/* Fills in the next piece. */
void nb_decoder_take(nb_decoder *decoder, int32_t token);

#endif
