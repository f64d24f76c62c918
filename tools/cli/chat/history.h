/* What was entered in earlier chats. The file has one JSON string a line, and only its owner may read it. */
#ifndef NIBBLE_CLI_CHAT_HISTORY_H
#define NIBBLE_CLI_CHAT_HISTORY_H

#include "common/common.h"

enum { MAX_HISTORY_ENTRIES = 1000 };

/* Gives `remember` the entries, oldest first. Returns the file. Without one, which a note explains, a chat
 * goes on all the same. */
FILE *open_history(void (*remember)(const char *entry));
/* `file` may be NULL. Several chats may add to it at once. */
void add_to_history(FILE *file, nb_text entry);

#endif
