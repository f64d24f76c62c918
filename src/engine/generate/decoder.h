/* From logits to the pieces of one answer, for a generation and for a batcher's requests alike. */
#ifndef NB_ENGINE_GENERATE_DECODER_H
#define NB_ENGINE_GENERATE_DECODER_H

#include "engine/generate/logit_rules.h"
#include "engine/generate/sampler.h"
#include "engine/generate/stream.h"
#include "engine/prompt.h"
#include "text/reasoning.h"

typedef struct nb_decoder {
    const nb_tokenizer *tokenizer;
    uint32_t context;
    nb_logit_rules rules;
    nb_sampler sampler;
    nb_reply reply;
    nb_stream answer, reasoning;
    bool drop_next_space; /* SentencePiece puts one before a chat's answer */
    nb_piece piece;
} nb_decoder;

/* Reads a caller's options. NULL gives those that the model publishes. */
nb_status nb_read_generate_options(const nb_session *session, const nb_generate_options *given,
                                   nb_generate_options *options);
/* The decoder is zeroed but for its sampler, which is ready. Gives the prompt's ids; free them even after a
 * failure. Of the session, only the model and the settings are read. */
nb_status nb_decoder_start(nb_decoder *decoder, const nb_session *session, const nb_prompt *prompt,
                           nb_arena *arena, nb_buffer *ids);
/* Fills in the next piece, from a whole row or, with `top_ids`, from at least the sampler's `top`. */
nb_status nb_decoder_pick(nb_decoder *decoder, float *logits, const int32_t *top_ids);

#endif
