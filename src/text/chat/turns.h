/* A caller's chat, checked, with its JSON parsed: the form that the files of this folder work on. */
#ifndef NB_TEXT_CHAT_TURNS_H
#define NB_TEXT_CHAT_TURNS_H

#include "text/calls/format.h"
#include "text/jinja/jinja.h"

#include <string.h>

typedef struct nb_past_call {
    nb_text id, name;
    yyjson_mut_val *arguments; /* an object, with its numbers as they were spelled */
    bool has_result;
} nb_past_call;

/* A message, as the template is to get it. */
typedef struct nb_turn {
    const char *role;
    size_t origin;    /* the place of the caller's message, for errors */
    nb_text content;  /* empty, or it starts with a switch: see jinja.h */
    nb_text preamble; /* the caller's content, if it is set aside: see preambles.h */
    nb_text reasoning;
    nb_past_call *calls;
    size_t call_count;
    nb_text call_id, name; /* of the call that a result is for */
    size_t call_place;     /* of that call in its turn, or the count of calls there if it is none of them */
} nb_turn;

/* What a chat's parts are allocated in. A zeroed one is empty and ready. */
typedef struct nb_chat_memory {
    nb_arena arena;
    yyjson_mut_doc *json;
} nb_chat_memory;

typedef struct nb_chat {
    const nb_tokenizer *tokenizer;
    nb_chat_memory *memory;
    const nb_call_format *format; /* NULL unless it has tools, calls or their results */
    nb_text source;               /* of the template; a NUL follows it */
    nb_turn *turns;
    size_t count;
    yyjson_mut_val *tools;     /* the template's variable, or NULL */
    yyjson_mut_val *variables; /* the caller's further ones, or NULL */
    nb_thinking thinking;
    const char *reasoning_effort;
    bool continues;     /* the last turn is left open */
    size_t bytes;       /* of all that the caller gave */
    size_t spare_bytes; /* see nb_jinja_input */
} nb_chat;

/* `chat` has its tokenizer and its memory. It points into the prompt afterwards. */
nb_status nb_chat_read(const nb_prompt *prompt, nb_chat *chat);
void nb_chat_memory_free(nb_chat_memory *memory);

/* `*joined` is the pieces end to end, in the chat's memory. It may be one of them. */
nb_status nb_chat_join(const nb_chat *chat, const nb_text *pieces, size_t count, nb_text *joined);
/* Whether a turn's content has nothing but white space. */
bool nb_content_is_blank(nb_text content);

/* The document borrows the key and the text. False when memory runs out. */
static inline bool nb_add_text(yyjson_mut_doc *json, yyjson_mut_val *object, const char *key, nb_text text) {
    return yyjson_mut_obj_add_strn(json, object, key, text.length ? text.data : "", text.length);
}

static inline bool nb_turn_is(const nb_turn *turn, const char *role) {
    return strcmp(turn->role, role) == 0;
}

static inline bool nb_turn_is_instruction(const nb_turn *turn) {
    return nb_turn_is(turn, "system") || nb_turn_is(turn, "developer");
}

static inline bool nb_turn_is_result(const nb_turn *turn) {
    return nb_turn_is(turn, "tool") || nb_turn_is(turn, "ipython");
}

static inline bool nb_template_mentions(const nb_chat *chat, const char *words) {
    return strstr(chat->source.data, words);
}

#endif
