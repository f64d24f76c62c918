/* Reads a file in any encoding as lines of UTF-8, and can step back over those not yet forgotten. Every pass
 * over the file gives the bytes that the first gave, or fails. */
#ifndef NIBBLE_TABLES_TEXT_FILE_H
#define NIBBLE_TABLES_TEXT_FILE_H

#include "hash.h"

#include <iconv.h>

enum { MAX_ROW_BYTES = 1 << 24, TEXT_BLOCK_BYTES = 1 << 16, MAX_CHARACTER_BYTES = 16 };

typedef struct text_place {
    uint64_t offset; /* in the decoded text */
    uint64_t line;   /* the number of the line before it */
} text_place;

typedef struct text_file {
    const char *name; /* in messages */
    const char *path;
    const char *encoding;
    struct stat source; /* of what the user named, which may be a pipe */
    FILE *file;         /* always a regular one: a pipe is copied first */
    text_place place;
    bool failed; /* and reported */

    uint64_t stamp;         /* of `file` when it was opened */
    uint64_t *block_hashes; /* from the first pass */
    size_t known_blocks, block_capacity, next_block;
    bool at_end;

    iconv_t decoder;
    char raw[MAX_CHARACTER_BYTES + TEXT_BLOCK_BYTES]; /* a block may start inside a character */
    size_t raw_length;
    bool undecodable; /* what follows the window */
    char *window;
    size_t length, capacity;
    uint64_t window_offset, forgotten;
} text_file;

bool is_encoding(const char *name);
/* `path` may be "-", and `encoding` NULL for UTF-8. Close the file after a failure too. */
bool open_text(text_file *text, const char *path, const char *encoding);
void close_text(text_file *text);
/* Starts another pass, with the line that has this number. The first is 1. */
bool seek_line(text_file *text, uint64_t line);

/* False at the end and on failure. The line lacks its LF, CRLF or CR, and lasts until the next call.
 * One that passes MAX_ROW_BYTES is not whole. */
bool read_line(text_file *text, nb_text *line);
/* The same for the next line that is not blank. It forgets those before. */
bool read_filled_line(text_file *text, nb_text *line);
/* After this, `place` may be set back no further than to where it is now. */
void forget_lines(text_file *text);
/* The text from its start, until the next call. One that passes `max_bytes` is not whole. */
bool read_whole_text(text_file *text, size_t max_bytes, nb_text *whole);
/* Of the file's bytes, after a pass that reached the end. */
uint64_t hash_content(const text_file *text);

nb_text trimmed(nb_text text);

#endif
