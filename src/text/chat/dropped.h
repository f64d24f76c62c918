/* Templates pass over, in silence, what they do not expect: a role, a place, a second call. This finds it. */
#ifndef NB_TEXT_CHAT_DROPPED_H
#define NB_TEXT_CHAT_DROPPED_H

#include "text/chat/turns.h"

/* `rendered` is the template's output for `chat`. Fails with NB_ERROR_ARGUMENT if a message that has text, a
 * call, a result or a tool has no place in it. */
nb_status nb_refuse_dropped(const nb_chat *chat, const nb_marked_text *rendered);

#endif
