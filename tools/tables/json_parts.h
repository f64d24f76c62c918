/* JSON Lines, and JSON documents that hold a table. */
#ifndef NIBBLE_TABLES_JSON_PARTS_H
#define NIBBLE_TABLES_JSON_PARTS_H

#include "table.h"

/* ---- The file (json.c) ---- */

/* Sets the format if the file is JSON, and `document` too if it is one value and not a value a line. */
bool detect_json(table *input);
/* Settles the columns and the count of rows, and stops at the first row. */
bool open_json(table *input);
bool read_json_row(table *input, row *next);

/* ---- Values (json_value.c) ---- */

/* As nb_json_read_text, for what Python and JavaScript write. Numbers keep their spelling: a round trip would
 * change 1.10, and lose digits of a 20-digit id. */
nb_status parse_json(nb_text text, nb_json_bounds bounds, yyjson_doc **parsed, nb_json_fault *fault);
void add_json_cell(row *to, size_t column, yyjson_val *value);
/* Adds the column if it is new. */
size_t column_of_key(table *input, nb_text key);
/* Adds an object's members, a list's items by their places, or a string as the first wanted column. */
void add_json_cells(table *input, yyjson_val *value, row *next);

/* ---- Documents (json_document.c) ---- */

typedef struct json_document json_document;

/* Takes over `parsed`. With `is_json_line`, it is the one line of a file that is named as JSON Lines. */
json_document *new_document(yyjson_doc *parsed, bool is_json_line);
void free_document(json_document *document);
/* Finds where the rows are. Fails if that could be two places. */
bool find_document_rows(table *input);
void rewind_document(json_document *document);
bool read_document_row(table *input, row *next);

#endif
