/* OpenAI's Responses API, without stored state. responses.c reads a request, responses_tools.c its tools, and
 * responses_reply.c writes the reply. */
#ifndef NIBBLE_SERVER_RESPONSES_H
#define NIBBLE_SERVER_RESPONSES_H

#include "server/request/toolbox.h"

/* The model knows only functions, so a custom tool is one with this single string as its arguments. */
#define CUSTOM_INPUT "input"

/* What the reply needs beside its generation, whose `user` this is. */
typedef struct response {
    toolbox box;
    bool summarizes; /* reasoning is the item's summary, and not its content */
    bool wraps;      /* it is also the item's encrypted_content */

    /* Of a stream. */
    size_t events_sent;
    const event *last_scored; /* whose log-probability has been sent */
} response;

extern const reply_writer response_writer;

/* The field `tools` of the body or of an input item. */
void read_response_tools(toolbox *box, const section *in);
/* The name under which the model knows the tool that a call or a choice names. */
nb_text read_tool_name(exchange *request, const section *in);
/* Reads tool_choice and parallel_tool_calls, and offers the tools. */
void choose_response_tools(toolbox *box, generation *run);
/* Whether the model gets a tool of this type. */
bool is_clients_tool(yyjson_val *type);

#endif
