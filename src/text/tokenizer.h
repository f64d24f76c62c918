#ifndef NB_TEXT_TOKENIZER_H
#define NB_TEXT_TOKENIZER_H

#include "format/metadata.h"

/* Reads the "tokenizer." keys. The tokenizer keeps no pointer into the metadata. */
nb_status nb_tokenizer_create(const nb_metadata *metadata, nb_tokenizer **tokenizer);
/* Fails if the keys hold a tokenizer that cannot be used, or say why they hold none. */
nb_status nb_tokenizer_check(const nb_metadata *metadata);

uint32_t nb_tokenizer_size(const nb_tokenizer *tokenizer);
/* The bytes that a token adds to generated text: none for a control token or an id past the vocabulary. */
nb_text nb_token_bytes(const nb_tokenizer *tokenizer, int32_t id);
/* The control or user-defined token of this name, or -1. */
int32_t nb_find_special(const nb_tokenizer *tokenizer, const char *name);
/* A token that is just this text, or -1. */
int32_t nb_find_token(const nb_tokenizer *tokenizer, const char *text);
size_t nb_longest_token_bytes(const nb_tokenizer *tokenizer);
/* Whether a user-defined token gives a chat its structure, as <think> and <tool_call> do. */
bool nb_token_is_marker(const nb_tokenizer *tokenizer, int32_t id);
bool nb_token_ends_turn(const nb_tokenizer *tokenizer, int32_t id);
/* The token that closes a text to be embedded, or -1. */
int32_t nb_end_of_text_token(const nb_tokenizer *tokenizer);
/* Whether a space goes before text that starts a prompt or follows a control token, as in Llama 2. */
bool nb_tokenizer_adds_space(const nb_tokenizer *tokenizer);
/* Where grammars keep their tries of its tokens: an arena that lies within itself, freed with the tokenizer.
 * It is NULL until they need it. */
nb_arena **nb_tokenizer_tries_slot(const nb_tokenizer *tokenizer);

/* Where a byte of a prompt came from, which decides the special tokens that it may be part of. */
typedef enum nb_mark {
    NB_MARK_NONE,    /* the template, or a raw prompt: any */
    NB_MARK_MESSAGE, /* a message's content: no control token */
    NB_MARK_DATA,    /* all else from a caller, such as a schema or a tool's result: no marker either */
} nb_mark;

/* Text to be tokenized, with the parts that came from users marked so that they stay text. */
typedef struct nb_marked_text {
    nb_buffer text;
    nb_buffer is_literal; /* an nb_mark for each byte of `text` */
} nb_marked_text;

nb_status nb_marked_text_append(nb_marked_text *marked, nb_text text, nb_mark mark);
/* Appends the bytes of `from` from `start` to `end`, with their marks. */
nb_status nb_marked_text_copy(nb_marked_text *marked, const nb_marked_text *from, size_t start, size_t end);
void nb_marked_text_cut(nb_marked_text *marked, size_t length);
/* The first place from `start` on where unmarked bytes spell `part`, or else the text's length. */
size_t nb_marked_find_own(const nb_marked_text *marked, nb_text part, size_t start);
size_t nb_marked_length_without(const nb_marked_text *marked, char trailing);
void nb_marked_text_free(nb_marked_text *marked);

/* Appends the chat template's text for a prompt of messages, up to where the assistant's reply goes on. */
nb_status nb_render_chat(const nb_tokenizer *tokenizer, const nb_prompt *prompt, nb_marked_text *marked);
/* Appends int32_t ids. With `add_bos`, they start with one BOS if the model wants it. */
nb_status nb_encode(const nb_tokenizer *tokenizer, const nb_marked_text *marked, bool add_bos,
                    nb_buffer *ids);
/* The same, but a long text that is far past `context` tokens fails early, with NB_ERROR_CONTEXT. */
nb_status nb_encode_within(const nb_tokenizer *tokenizer, const nb_marked_text *marked, bool add_bos,
                           uint32_t context, nb_buffer *ids);
/* For valid UTF-8 that goes on from other text: no space is put before it, and no special token is read. */
nb_status nb_encode_continuation(const nb_tokenizer *tokenizer, nb_text text, nb_buffer *ids);
/* As nb_encode, but fills an empty buffer with nb_token_span. */
nb_status nb_encode_spans(const nb_tokenizer *tokenizer, const nb_marked_text *marked, bool add_bos,
                          nb_buffer *spans);

#endif
