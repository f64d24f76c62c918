/* Reads CSV, TSV, JSON Lines and plain lines as rows of cells. See docs/scoring.md. */
#ifndef NIBBLE_CLI_TABLE_H
#define NIBBLE_CLI_TABLE_H

#include "text_file.h"

#include <csv.h>

enum { MOST_COLUMNS = 1 << 16 };

typedef enum table_format {
    FORMAT_UNKNOWN,
    FORMAT_CSV,
    FORMAT_TSV,
    FORMAT_JSON_LINES,
    FORMAT_LINES,
    FORMAT_BINARY /* a workbook, Parquet, an archive */
} table_format;

typedef struct cell {
    size_t column;
    nb_text text; /* from malloc, and followed by a NUL */
    bool is_json; /* a JSON value other than a string, as the file spells it */
} cell;

typedef struct row {
    cell *cells;
    size_t count, capacity;
    uint64_t line;
    char *error; /* from malloc, or NULL */
} row;

typedef struct table {
    text_list wanted; /* set by the caller: names of columns that must be there */
    bool plain_lines; /* set by the caller: a file of no known format has one cell on each line */

    text_file text;
    table_format format;
    row header;     /* of JSON Lines, every key that occurs */
    size_t *picked; /* the column of each wanted name */
    uint64_t rows;

    struct csv_parser parser;
    unsigned char separator;
    bool padded;          /* the header has a space after a separator, so rows will too */
    size_t named_columns; /* up to the last that has a name */
    json_t *column_of_key;
} table;

/* Reads the whole file once, so that whatever would stop the job does so now. Close it after a failure too.
 */
bool open_table(table *input, const char *path, const char *encoding);
void close_table(table *input);
/* Replaces `next`, skipping blank rows. A row with no error has all the wanted cells. */
bool read_row(table *input, row *next);
/* The trimmed text of a wanted column; its data is NULL if the row lacks it. */
nb_text wanted_text(const table *input, const row *source, size_t wanted);

table_format format_of_path(const char *path);
void add_cell(row *to, size_t column, nb_text text, bool is_json);
void add_name(row *names, const char *name);
bool is_null(const cell *entry);
void clear_row(row *used);

/* ---- Between table.c and the formats' files ---- */

/* Counts the cells that have this name, or failing that have it but for case, spaces and underscores. */
size_t find_name(const row *names, const char *name, size_t *column);
/* Up to the last cell that is not blank. */
size_t filled_width(const row *source);
bool refuse_long_line(nb_text line, row *next);

/* Finds the separator and the header, and stops after it. */
bool find_csv_header(table *input);
bool read_csv_row(table *input, row *next);
bool parse_json_row(table *input, nb_text line, row *next);

#endif
