/* Reads a file in any encoding as lines of UTF-8, and can step back over those not yet forgotten. */
#ifndef NIBBLE_CLI_TEXT_FILE_H
#define NIBBLE_CLI_TEXT_FILE_H

#include "cli.h"

#include <iconv.h>

enum { MOST_ROW_BYTES = 1 << 24 };

typedef struct text_place {
    uint64_t offset; /* in the decoded text */
    uint64_t line;   /* the number of the line before it */
} text_place;

typedef struct text_file {
    const char *name;
    const char *encoding;
    FILE *file; /* always a regular one: a pipe is copied first */
    text_place place;
    bool failed; /* and reported */

    iconv_t decoder;
    char raw[1 << 16];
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
bool restart_text(text_file *text);

/* False at the end and on failure. The line lacks its LF, CRLF or CR, and lasts until the next call.
 * One that passes MOST_ROW_BYTES is not whole. */
bool read_line(text_file *text, nb_text *line);
/* After this, `place` may be set back no further than to where it is now. */
void forget_lines(text_file *text);

nb_text trimmed(nb_text text);

#endif
