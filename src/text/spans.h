/* Traces tokens back to the text that was given, through each step of encoding.
 *
 * Until nb_spans_finish, a span's `end` is the place of its last byte. The places of all spans then never go
 * down, so one pass over a text maps them all. */
#ifndef NB_TEXT_SPANS_H
#define NB_TEXT_SPANS_H

#include "nibble/engine.h"

typedef struct nb_spans {
    nb_token_span *items;
    size_t count;
} nb_spans;

void nb_spans_shift(nb_spans spans, size_t bytes);
/* From the text with a space before it, and with SentencePiece's marks as spaces if `has_marks`. */
void nb_spans_undo_spaces(nb_spans spans, nb_text text, bool has_marks);
/* From `normal`, the NFC of `text`. */
nb_status nb_spans_undo_nfc(nb_spans spans, nb_text text, nb_text normal);
/* Widens each span to whole characters. */
void nb_spans_finish(nb_spans spans, nb_text text);

#endif
