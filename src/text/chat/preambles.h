/* The text that an assistant wrote before its calls. Many templates drop it, and Gemma 4's puts it after the
 * results and ends the turn. So it is kept from them, and put back where the model writes it. */
#ifndef NB_TEXT_CHAT_PREAMBLES_H
#define NB_TEXT_CHAT_PREAMBLES_H

#include "text/chat/turns.h"

/* Sets aside the content that templates of the chat's format are known to misplace. */
void nb_detach_usual_preambles(nb_chat *chat);
/* Sets aside all content beside calls, and returns whether there was any. */
bool nb_detach_preambles(nb_chat *chat);
/* Appends the template's output to `marked`, with what was set aside in its places. */
nb_status nb_copy_with_preambles(const nb_chat *chat, const nb_marked_text *rendered, nb_marked_text *marked);

#endif
