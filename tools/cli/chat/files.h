/* The files of /read, /save and /load. Each call reports its own failure. */
#ifndef NIBBLE_CLI_CHAT_FILES_H
#define NIBBLE_CLI_CHAT_FILES_H

#include "conversation.h"

/* Adds a text file, under its name, to `attached`. */
bool attach_file(const char *path, text_buffer *attached);
/* A JSON list of {"role", "content"}, which only its owner may read. A file that exists is replaced only with
 * `force`, and only by a whole one. */
bool save_conversation(const char *path, bool force, const conversation *talk);
/* Fills an empty conversation, which the caller frees whatever happens. It takes such a list, or a request
 * that has one as "messages". */
bool load_conversation(const char *path, conversation *talk);

#endif
