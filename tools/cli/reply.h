/* One reply of `run`: streamed to stdout, or printed as JSON, with its speeds. */
#ifndef NIBBLE_CLI_REPLY_H
#define NIBBLE_CLI_REPLY_H

#include "common/common.h"

typedef struct reply {
    text_buffer answer;
    text_buffer reasoning;
    nb_piece last; /* only its numbers stay valid; it has no `finish` after Ctrl-C */
    double prompt_seconds;
    double decode_seconds; /* for all tokens but the first, which comes with the prompt */
    bool line_is_open;     /* on stderr, after reasoning */
} reply;

/* Ctrl-C, if it is being caught, ends the reply early. A reply that is cut short is no failure here. The
 * prompt's speed is shown only if `is_uncached`. Call free_reply whatever happens. */
bool generate_reply(nb_session *session, const nb_prompt *prompt, const nb_generate_options *sampling,
                    bool is_uncached, reply *result);
/* Fails for an answer that the context cut short, and for a constrained one that did not reach its end. */
bool check_whole(const reply *result, const nb_generate_options *sampling);
void free_reply(reply *result);

#endif
