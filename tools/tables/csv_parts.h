/* CSV and TSV. One dialect holds for a whole file. */
#ifndef NIBBLE_TABLES_CSV_PARTS_H
#define NIBBLE_TABLES_CSV_PARTS_H

#include "table.h"

#include <csv.h>

enum { NO_CHARACTER = 0xff }; /* never in UTF-8 */

typedef struct dialect {
    unsigned char separator; /* NO_CHARACTER in a file of one column */
    quoting quoting;
    bool padded; /* spaces around cells are dropped, so one may stand before a quote */
} dialect;

/* What a pass has met so far, in records. It tells how well the dialect fits. */
typedef struct csv_counts {
    uint64_t unclosed;    /* a quoted cell has no proper end */
    uint64_t stray;       /* a quote stands in a cell that is not quoted, as no CSV writer leaves it */
    uint64_t quoted;      /* there are quotes, and they are in order */
    uint64_t escaped;     /* and one of them is inside a cell */
    uint64_t needed;      /* or a cell is one that a CSV writer would quote */
    uint64_t prose;       /* it has several lines, which do not look like rows */
    uint64_t hidden_rows; /* the further lines of those whose lines do */
    uint64_t repeated_headers;
    /* The first line of each kind, or 0. */
    uint64_t hiding;           /* a record's lines look like rows */
    uint64_t endless;          /* it goes on past MAX_ROW_BYTES */
    uint64_t reordered_header; /* the header comes again, with its names in another order */
} csv_counts;

typedef struct csv_reader {
    dialect dialect;
    csv_counts counts;
    struct csv_parser parser;
    uint64_t unclosed_until; /* a quote that is open at a line's end before this offset has no proper end */
    bool after_blank;        /* a blank line came before the latest record */

    uint64_t first_line;  /* of the header, or with none of the first row */
    size_t named_columns; /* up to the last that has a name */
    size_t header_bytes;  /* in its names */
} csv_reader;

/* ---- Records (csv_record.c) ---- */

/* Starts a pass at a line. */
bool start_records(table *input, dialect chosen, uint64_t line);
/* Replaces `next`, skipping blank lines. A record that cannot be split has an error, and is one line long. */
bool read_record(table *input, row *next);
void free_csv_reader(csv_reader *reader);

/* ---- The header (csv_header.c) ---- */

/* Sets the reader's `first_line`, and its dialect's separator and padding. */
bool find_csv_start(table *input);
/* Whether the first record of a file that may be plain lines is a header with the wanted column. */
bool has_csv_header(table *input);

/* ---- Rows (csv.c) ---- */

/* Starts a pass at the first row, and reads the header on the way. A header may have an error. */
bool start_csv_rows(table *input, dialect chosen);
bool read_csv_row(table *input, row *next);
/* Settles the format, the columns and the count of rows, and stops at the first row. */
bool open_csv(table *input);

/* ---- The quoting (csv_quoting.c) ---- */

/* A pass over all rows in one dialect. */
typedef struct csv_survey {
    dialect dialect;
    csv_counts counts;
    uint64_t header_hash;
    bool has_bad_header;
    uint64_t good, bad; /* rows without and with an error */
    size_t width;       /* of the widest row, or of the names */
} csv_survey;

/* Gives the survey of the dialect that fits the file. Fails if two fit, and give different rows. */
bool choose_dialect(table *input, csv_survey *chosen);

#endif
