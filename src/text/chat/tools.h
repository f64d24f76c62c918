/* Gives a template tools, calls and results in the form that it reads. What it does not read, Nibble writes
 * into the messages' content. */
#ifndef NB_TEXT_CHAT_TOOLS_H
#define NB_TEXT_CHAT_TOOLS_H

#include "text/chat/turns.h"

nb_status nb_fit_tools(nb_chat *chat);

#endif
