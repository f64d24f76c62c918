/* A chat's messages, and which of them the model still sees. */
#ifndef NIBBLE_CLI_CHAT_CONVERSATION_H
#define NIBBLE_CLI_CHAT_CONVERSATION_H

#include "chat.h"

/* A zeroed one with its settings is empty. It owns the texts, and the roles are constants. */
typedef struct conversation {
    const chat_settings *settings;
    text_buffer system; /* empty for none */
    nb_message *messages;
    size_t count;
    size_t first_seen;    /* those before it no longer fit the context, but are still saved */
    text_buffer attached; /* files that go before the next message */
} conversation;

void add_message(conversation *talk, const char *role, nb_text content);
/* Keeps the first `count` messages. */
void keep_messages(conversation *talk, size_t count);
void free_conversation(conversation *talk);

/* The prompt of the system message and the messages from `first` on. Free its `messages`. */
nb_prompt conversation_prompt(const conversation *talk, size_t first);
/* The last message is the user's. Finds the first that the model can see and still have room to answer. Fails
 * if the last does not fit alone. */
bool find_first_seen(const conversation *talk, size_t *first);
/* Fails if no message could follow: the template refuses the chat, or the system message and the attached
 * files fill the context. `what` names the part that is new. */
bool check_can_go_on(conversation *talk, const char *what);

#endif
