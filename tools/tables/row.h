/* Rows of cells, and lists of names, which are rows too. */
#ifndef NIBBLE_TABLES_ROW_H
#define NIBBLE_TABLES_ROW_H

#include "text_file.h"

enum { MAX_COLUMNS = 1 << 16 };

typedef struct cell {
    size_t column;
    nb_text text; /* from malloc, and followed by a NUL */
    bool is_json; /* a JSON value other than a string, written as JSON */
} cell;

typedef struct row {
    cell *cells;
    size_t count, capacity;
    uint64_t place; /* its first line, or in a JSON document its number; from 1 */
    char *error;    /* from malloc, or NULL */
} row;

void add_cell(row *to, size_t column, nb_text text, bool is_json);
void add_name(row *names, const char *name);
/* Adds each item of a list with commas. */
void add_list(row *to, const char *list);
void keep_cells(row *source, size_t count);
void clear_row(row *used);
bool is_null(const cell *entry);
/* Up to the last cell that is not blank. */
size_t filled_width(const row *source);
size_t row_bytes(const row *source);
/* Gives the row its error if `bytes` are too many for one. */
bool refuse_long_row(size_t bytes, row *next);

/* Counts the cells that have this name, or failing that have it but for case, spaces and underscores. */
size_t find_name(const row *names, const char *name, size_t *column);

/* Finds a name among thousands. It starts zeroed. */
typedef struct name_index {
    void *tree;
} name_index;

/* A name keeps the first number that it was given. */
void index_name(name_index *index, nb_text name, size_t number);
/* NULL if the index lacks the name. */
const size_t *look_up_name(const name_index *index, nb_text name);
void clear_index(name_index *index);

#endif
