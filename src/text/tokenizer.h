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
size_t nb_longest_token_bytes(const nb_tokenizer *tokenizer);
bool nb_token_ends_turn(const nb_tokenizer *tokenizer, int32_t id);
/* The token that closes a text to be embedded, or -1. */
int32_t nb_end_of_text_token(const nb_tokenizer *tokenizer);
/* Whether a space goes before text that starts a prompt or follows a control token, as in Llama 2. */
bool nb_tokenizer_adds_space(const nb_tokenizer *tokenizer);

/* Text to be tokenized, with the parts that came from users marked so that they stay text. */
typedef struct nb_marked_text {
    nb_buffer text;
    nb_buffer is_literal; /* a byte for each byte of `text`; no control token may overlap a set one */
} nb_marked_text;

nb_status nb_marked_text_append(nb_marked_text *marked, nb_text text, bool is_literal);
/* Appends the bytes of `from` from `start` to `end`, with their marks. */
nb_status nb_marked_text_copy(nb_marked_text *marked, const nb_marked_text *from, size_t start, size_t end);
void nb_marked_text_cut(nb_marked_text *marked, size_t length);
size_t nb_marked_length_without(const nb_marked_text *marked, char trailing);
void nb_marked_text_free(nb_marked_text *marked);

/* Appends the chat template's text, up to where the assistant's reply starts. */
nb_status nb_render_chat(const nb_tokenizer *tokenizer, const nb_message *messages, size_t count,
                         nb_thinking thinking, nb_marked_text *marked);
/* Appends int32_t ids. With `add_bos`, they start with one BOS if the model wants it. */
nb_status nb_encode(const nb_tokenizer *tokenizer, const nb_marked_text *marked, bool add_bos,
                    nb_buffer *ids);
/* The same, but a long text that is far past `context` tokens fails early, with NB_ERROR_CONTEXT. */
nb_status nb_encode_within(const nb_tokenizer *tokenizer, const nb_marked_text *marked, bool add_bos,
                           uint32_t context, nb_buffer *ids);

#endif
