#ifndef NB_TEXT_UNICODE_H
#define NB_TEXT_UNICODE_H

#include "base/buffer.h"
#include "nibble/engine.h"

/* The arguments of "%.*s". */
#define NB_QUOTED(text) (int)((text).length < 500 ? (text).length : 500), (text).data

/* The bytes of the character at `offset`, or 0 if it is not valid UTF-8. */
size_t nb_utf8_read(nb_text text, size_t offset, uint32_t *code);
nb_status nb_utf8_check(nb_text text);
bool nb_is_white_space(uint32_t code);
/* Editors start a file with a byte order mark, which is no part of its text but changes a model's answer. */
nb_text nb_without_bom(nb_text text);
/* Replaces in place, and returns the new length. */
size_t nb_replace_by_byte(char *text, size_t length, const char *character, char byte);

/* These take valid UTF-8. */
nb_text nb_trim_start(nb_text text);
nb_text nb_trim_end(nb_text text);
nb_status nb_append_nfc(nb_buffer *buffer, nb_text text);

static inline nb_text nb_text_part(nb_text text, size_t start, size_t end) {
    return (nb_text){text.data + start, end - start};
}

static inline nb_text nb_buffer_text(const nb_buffer *buffer) {
    return (nb_text){buffer->data ? buffer->data : "", buffer->length};
}

#endif
