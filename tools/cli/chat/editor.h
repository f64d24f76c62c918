/* Reads what the user enters: a line, or a paste of any number of lines, up to the Enter that sends it. */
#ifndef NIBBLE_CLI_CHAT_EDITOR_H
#define NIBBLE_CLI_CHAT_EDITOR_H

#include "common/common.h"

typedef enum entry {
    ENTRY_TEXT,
    ENTRY_CLEARED,   /* by Ctrl-C */
    ENTRY_INTERRUPT, /* Ctrl-C, with nothing to clear */
    ENTRY_END,       /* Ctrl-D, or the terminal has gone */
} entry;

/* Until it is closed, keys are neither echoed nor lost while the program is busy. */
bool open_editor(void);
void close_editor(void);
/* Appends the entry to `text`, as UTF-8 with no newline at its end. */
entry read_entry(bool is_continuation, text_buffer *text);
/* Lets the arrow keys and Ctrl-R bring it back. */
void remember_entry(const char *text);

#endif
