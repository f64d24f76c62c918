/* The terminal on stdin: what is typed at it, and leaving it as it was found however the process ends. */
#ifndef NIBBLE_CLI_CHAT_TERMINAL_H
#define NIBBLE_CLI_CHAT_TERMINAL_H

#include "common/common.h"

enum { UNTIL_A_SIGNAL = -1 };

/* Notes the modes, which the caller may then change, and asks for bracketed pastes. Returns the stream that
 * writes to the terminal, or NULL after a failure, which is reported. */
FILE *open_terminal(void);
void close_terminal(void);
/* The key that the terminal had for interrupting. */
char interrupt_key(void);
/* Whether the process was stopped and continued since the last call. The screen then needs drawing. */
bool was_resumed(void);

/* The bytes that have arrived and were not yet taken. A NUL follows them. */
nb_text typed_bytes(void);
void take_bytes(size_t count);
/* Waits for more of them. Returns whether any came. */
bool await_bytes(int milliseconds);
bool terminal_is_gone(void);

#endif
