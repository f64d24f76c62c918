/* Templates pass over, in silence, messages whose role or place they do not expect. This finds them. */
#ifndef NB_TEXT_DROPPED_H
#define NB_TEXT_DROPPED_H

#include "text/template.h"

/* `rendered` is the template's output for `chat`. Gives the first message that has text and no place in it,
 * or the count of messages. */
nb_status nb_find_dropped(const nb_tokenizer *tokenizer, nb_chat chat, const nb_marked_text *rendered,
                          size_t *dropped);

#endif
