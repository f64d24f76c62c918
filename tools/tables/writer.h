/* Writes a table's rows back as CSV, TSV or JSON, each followed by the values of some added columns. */
#ifndef NIBBLE_TABLES_WRITER_H
#define NIBBLE_TABLES_WRITER_H

#include "table.h"

typedef struct table_writer {
    FILE *to; /* set by the caller */
    table_format format;
    row names; /* the input's columns, then the added ones */
    size_t input_columns;
    const cell **by_column;
    size_t next_added;
    bool row_begun;
} table_writer;

/* An input column with the name of an added one becomes input_NAME. */
void open_writer(table_writer *writer, table_format format, const row *header, const row *added);
void close_writer(table_writer *writer);
void write_header(table_writer *writer);

/* Then write one value for each added column. The last ends the row, but not the line. */
void begin_row(table_writer *writer, const row *source);
void write_text(table_writer *writer, const char *text); /* NULL for no value */
void write_count(table_writer *writer, uint64_t count);
void write_real(table_writer *writer, double value);
void write_vector(table_writer *writer, const float *values, size_t count);

#endif
