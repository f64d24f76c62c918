/* Anthropic's Messages API. anthropic.c reads a request, and anthropic_reply.c writes the reply. */
#ifndef NIBBLE_SERVER_ANTHROPIC_H
#define NIBBLE_SERVER_ANTHROPIC_H

#include "server/request/toolbox.h"

/* What the reply needs beside its generation, whose `user` this is. */
typedef struct message_style {
    bool omits_thinking; /* only a block's signature has it */
} message_style;

extern const reply_writer message_writer;

#endif
