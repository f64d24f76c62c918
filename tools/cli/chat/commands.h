/* The lines that start with a slash. */
#ifndef NIBBLE_CLI_CHAT_COMMANDS_H
#define NIBBLE_CLI_CHAT_COMMANDS_H

#include "conversation.h"

/* Whether this is meant as a command, though perhaps mistyped. A path, a comment in code and a pasted text
 * that starts with a slash are not. */
bool is_command(const char *text);
/* Returns whether the chat goes on. A command that fails changes nothing. */
bool obey(const char *text, conversation *talk);

#endif
