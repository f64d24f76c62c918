/* A chat on a terminal. From the keys up:
 *
 *   terminal.c      its bytes, and leaving it as it was found
 *   editor.c        lines and pastes, with libedit
 *   history.c       what was typed, for the arrow keys
 *   conversation.c  the messages, and which of them fit the context
 *   files.c         reading, saving and loading
 *   commands.c      /help and the rest
 *   chat.c          the loop */
#ifndef NIBBLE_CLI_CHAT_CHAT_H
#define NIBBLE_CLI_CHAT_CHAT_H

#include "common/prompt.h"

typedef struct chat_settings {
    const nb_model *model;
    nb_session *session;
    const prompt_flags *flags;
    const nb_generate_options *sampling;
    bool keeps_history;
} chat_settings;

/* Stdin is the terminal. A turn that fails is reported, and the chat goes on. */
bool hold_chat(const chat_settings *settings);

#endif
