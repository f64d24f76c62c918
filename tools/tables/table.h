/* Reads CSV, TSV, JSON and plain lines as rows of cells. See docs/tables.md. */
#ifndef NIBBLE_TABLES_TABLE_H
#define NIBBLE_TABLES_TABLE_H

#include "row.h"

typedef enum table_format {
    FORMAT_UNKNOWN,
    FORMAT_CSV,
    FORMAT_TSV,
    FORMAT_JSON, /* read as JSON Lines or as one document, and written as JSON Lines */
    FORMAT_LINES,
    FORMAT_BINARY /* a workbook, Parquet, an archive */
} table_format;

typedef enum quoting {
    QUOTING_UNKNOWN,
    QUOTING_CSV,       /* RFC 4180: a quote inside quotes is doubled */
    QUOTING_NONE,      /* quotes are text, and each line is a row */
    QUOTING_BACKSLASH, /* as CSV, and a backslash makes text of a quote, a separator, a line end or itself */
} quoting;

typedef struct table {
    /* Set by the caller. */
    text_list wanted; /* names of columns that must be there */
    bool plain_lines; /* a file that shows no sign of being a table has one cell on each line */
    const char *encoding;
    quoting quoting; /* if unknown, open_table sets the one that fits a CSV or TSV file */
    row given_names; /* for a file with no header */

    text_file text;
    table_format format;
    bool has_no_title; /* a header must be the first record, since the file may be plain lines */
    row header;        /* of JSON, every key that occurs */
    size_t *picked;    /* the column of each wanted name */
    uint64_t rows;

    struct csv_reader *csv;
    struct json_document *document; /* NULL for JSON Lines */
    name_index column_of_key;
} table;

/* Reads the whole file, so that whatever would stop the job does so now. Close it after a failure too. */
bool open_table(table *input, const char *path);
void close_table(table *input);
/* Replaces `next`. Call it `rows` times at most. A row with no error has all the wanted cells. */
bool read_row(table *input, row *next);
/* The trimmed text of a wanted column; its data is NULL if the row lacks it. */
nb_text wanted_text(const table *input, const row *source, size_t wanted);
/* What a row's place counts: "line" or "row". */
const char *place_unit(const table *input);

table_format format_of_path(const char *path);
bool names_json_lines(const char *path);

/* ---- For the formats' files ---- */

/* Finds the wanted names in the header. */
bool pick_columns(table *input);

#endif
