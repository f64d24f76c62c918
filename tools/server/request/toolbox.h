/* The tools that a request lists. Its chat and its tool_choice may then add to them, or withdraw some. */
#ifndef NIBBLE_SERVER_TOOLBOX_H
#define NIBBLE_SERVER_TOOLBOX_H

#include "server/request/history.h"

typedef struct listed_tool {
    nb_tool tool; /* as the model sees it */
    bool is_hidden;

    /* For Responses. The model sees "namespace.name". */
    nb_text namespace_name, own_name;
    bool is_custom; /* its one argument is free text */
} listed_tool;

/* Zero all but the request. */
typedef struct toolbox {
    exchange *request;
    listed_tool *tools;
    size_t count, capacity;
    bool may_replace;    /* a tool takes the place of one of the same name, as those that a chat adds do */
    nb_text hosted_type; /* of a tool that was left out, as its API's own servers would have to run it */
} toolbox;

void add_tool(toolbox *box, listed_tool tool);
/* NULL if there is none. */
listed_tool *find_tool(const toolbox *box, nb_text name);
void hide_tools(toolbox *box);
/* `choice` is the object that names the tool. NULL after a refusal. */
listed_tool *allow_tool(toolbox *box, const section *choice, nb_text name);
/* Makes the model call that tool. */
void force_tool(toolbox *box, const section *choice, nb_text name, generation *run);
/* Gives the prompt the tools that are not hidden. Set the tool_choice first. */
void offer_tools(const toolbox *box, generation *run);

#endif
