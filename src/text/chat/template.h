/* One run of a model's chat template, with the variables that transformers gives it. */
#ifndef NB_TEXT_CHAT_TEMPLATE_H
#define NB_TEXT_CHAT_TEMPLATE_H

#include "text/chat/turns.h"

/* Replaces what `marked` holds. */
nb_status nb_run_template(const nb_chat *chat, nb_marked_text *marked);

#endif
