/* Tokenizes a prompt with more text after it, without tokenizing all of the prompt again. */
#ifndef NB_ENGINE_SCORE_SUFFIX_H
#define NB_ENGINE_SCORE_SUFFIX_H

#include "engine/prompt.h"

/* The prompt's text from some byte on. */
typedef struct nb_window {
    nb_marked_text marked;
    size_t length;
    bool whole;
    nb_buffer ids;
    size_t agreed; /* its last tokens that are the whole prompt's too */
} nb_window;

/* Zeroed but for the prompt, which is encoded and must stay as it is. */
typedef struct nb_suffix_encoder {
    const nb_prompt_text *prompt;
    nb_window end, all;
    nb_buffer joined;
} nb_suffix_encoder;

/* With `more` from its byte `start` on, the prompt's last `*changed` tokens give way to `*added`, which last
 * until the next call. After a prompt of ids, the text is tokenized by itself. */
nb_status nb_suffix_encode(nb_suffix_encoder *encoder, const nb_marked_text *more, size_t start,
                           size_t *changed, nb_tokens *added);
void nb_suffix_encoder_free(nb_suffix_encoder *encoder);

#endif
