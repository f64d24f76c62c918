/* Tells apart a reply's reasoning, its text and its calls, a token at a time. */
#ifndef NB_TEXT_READER_H
#define NB_TEXT_READER_H

#include "text/calls/parser.h"
#include "text/reasoning.h"

/* What a reply is known to be. Zeroed, it is the free text that follows a raw prompt. */
typedef struct nb_reply_form {
    nb_reply start;
    bool drops_space;          /* SentencePiece puts one before a chat's answer */
    bool holds_answer;         /* to a schema or a pattern */
    const nb_call_spec *calls; /* NULL without tools */
} nb_reply_form;

typedef struct nb_reader {
    const nb_tokenizer *tokenizer;
    nb_reply reply;
    bool drops_next_space;
    nb_call_parser *calls; /* NULL without tools */
} nb_reader;

/* What a token adds. It need not be whole characters, and is valid until the next token. */
typedef struct nb_reading {
    nb_text reasoning, text;
    bool in_answer; /* the token is of the text, though that may be held back */
} nb_reading;

/* The form of a free reply to a rendered chat. If it `continues` the last message, its answer has begun. */
nb_reply_form nb_reply_form_after(const nb_tokenizer *tokenizer, const nb_marked_text *chat, bool continues);

nb_status nb_reader_start(nb_reader *reader, const nb_tokenizer *tokenizer, const nb_reply_form *form,
                          nb_arena *arena);
/* With `last`, nothing is held back. A token of -1 adds nothing. */
nb_reading nb_reader_take(nb_reader *reader, int32_t token, bool last);
/* The bytes that are held back, as they may lead to a call. */
size_t nb_reader_held_bytes(const nb_reader *reader);
/* Whether a call's marker has come, so that the rest of the reply is calls. */
bool nb_reader_in_calls(const nb_reader *reader);
/* Whether that would be so after this token, in an answer that may have calls and has none yet. */
bool nb_reader_would_call(nb_reader *reader, int32_t token);

#endif
