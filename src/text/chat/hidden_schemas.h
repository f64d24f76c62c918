/* Some templates write a tool's parameters in a notation of their own, and skip what that lacks, such as the
 * $ref that Pydantic writes for each enum and nested class. The model would be held to keys that it never
 * saw. */
#ifndef NB_TEXT_CHAT_HIDDEN_SCHEMAS_H
#define NB_TEXT_CHAT_HIDDEN_SCHEMAS_H

#include "text/chat/turns.h"

/* Adds each such schema, as JSON, to its tool's description. */
nb_status nb_show_hidden_schemas(nb_chat *chat);

#endif
