/* Turns the bytes of generated tokens into pieces of valid UTF-8 that end before any stop string. The
 * text does not depend on how tokens split it. */
#ifndef NB_ENGINE_GENERATE_STREAM_H
#define NB_ENGINE_GENERATE_STREAM_H

#include "base/arena.h"
#include "nibble/engine.h"

enum { NB_MAX_STOPS = 256, NB_LONGEST_STOP = 1024 };

typedef struct nb_stream {
    nb_text *stops;
    size_t stop_count;
    char *text; /* the last piece, then what may be the start of a stop string */
    size_t released;
    size_t length;
    uint8_t character[4]; /* the bytes so far of an unfinished one */
    size_t character_length;
    size_t total; /* the bytes of all the text so far, released or not */
    nb_text met;  /* the stop string that ended it, if it has data */
} nb_stream;

/* Takes all the memory that pushing up to `longest_push` bytes at a time needs. */
nb_status nb_stream_init(nb_stream *stream, const char *const *stops, size_t stop_count, size_t longest_push,
                         nb_arena *arena);
/* Returns the text that is now certain, valid until the next push; with `last`, all that is left.
 * Bytes that are not UTF-8 become U+FFFD. */
nb_text nb_stream_push(nb_stream *stream, nb_text bytes, bool last);
/* Where in the whole text the character starts that the first of `bytes` would be part of. */
size_t nb_stream_offset(const nb_stream *stream, nb_text bytes);

#endif
