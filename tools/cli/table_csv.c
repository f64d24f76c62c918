/* Rows of CSV and TSV. libcsv splits them; this file finds the header and keeps a bad row to itself. */
#include "table.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { NO_CHARACTER = 0xff /* never in UTF-8 */, HEADER_ROWS = 100, MOST_NOTES = 8 };

/* ---- Records ---- */

typedef struct record {
    row *cells;
    bool ended;
} record;

static void end_cell(void *data, size_t length, void *user) {
    row *cells = ((record *)user)->cells;
    if (cells->count < MOST_COLUMNS)
        add_cell(cells, cells->count, (nb_text){data, length}, false);
    else if (!cells->error)
        cells->error = format_text("the row has more than %d cells", MOST_COLUMNS);
}

static void end_record(int character, void *user) {
    (void)character;
    ((record *)user)->ended = true;
}

static bool feed(struct csv_parser *parser, nb_text text, record *to) {
    if (csv_parse(parser, text.data, text.length, end_cell, end_record, to) == text.length)
        return true;
    if (csv_error(parser) != CSV_EPARSE)
        allocated(NULL);
    return false;
}

/* Ways to read a record, in the order tried. */
typedef enum reading {
    STANDARD,     /* RFC 4180 */
    PADDED,       /* spaces around cells are dropped */
    STRAY_QUOTES, /* those inside a cell need not be doubled */
    NO_QUOTING,
} reading;

static int is_never_space(unsigned char character) {
    (void)character;
    return false;
}

/* Whether a whole record starts at `start`. Only one with proper quotes may take more lines, so a stray quote
 * cannot swallow the rows after it. */
static bool try_record(table *input, text_place start, reading way, row *next) {
    struct csv_parser *parser = &input->parser;
    bool strict = way == STANDARD || way == PADDED;
    csv_fini(parser, NULL, NULL, NULL);
    csv_set_opts(parser, CSV_REPALL_NL | (strict ? CSV_STRICT : 0));
    csv_set_delim(parser, input->separator);
    csv_set_quote(parser, way == NO_QUOTING ? NO_CHARACTER : '"');
    csv_set_space_func(parser, input->padded || way == PADDED ? NULL : is_never_space);
    clear_row(next);
    next->line = start.line + 1;
    input->text.place = start;
    record parsed = {next, false};
    for (nb_text line; read_line(&input->text, &line);) {
        if (input->text.place.line == next->line && refuse_long_line(line, next))
            return true;
        if (!feed(parser, line, &parsed) || !feed(parser, (nb_text){"\n", 1}, &parsed) || parsed.ended ||
            !strict || input->text.place.offset - start.offset > MOST_ROW_BYTES)
            break;
    }
    return parsed.ended;
}

/* The next one that is not blank. */
static bool read_record(table *input, row *next, bool forget) {
    do {
        if (forget)
            forget_lines(&input->text);
        text_place start = input->text.place;
        /* Where no text holds the separator, many programs write quotes as they are. */
        bool quotes_may_be_text = input->separator == '\t' || input->separator == NO_CHARACTER;
        if (try_record(input, start, STANDARD, next) || try_record(input, start, PADDED, next) ||
            (!quotes_may_be_text && try_record(input, start, STRAY_QUOTES, next)))
            continue;
        if (!try_record(input, start, NO_QUOTING, next))
            return false;
        if (!quotes_may_be_text && !next->error)
            next->error = format_text("a quoted cell has no proper end");
    } while (!filled_width(next) && !next->error);
    return true;
}

/* Joins the cells from `last` on, so that a row with too many loses no text. */
static void join_cells(row *wide, size_t last, unsigned char separator) {
    char *joined = NULL;
    size_t length = 0;
    FILE *stream = allocated(open_memstream(&joined, &length));
    for (size_t i = last; i < wide->count; i++) {
        if (i > last)
            fputc(separator, stream);
        fwrite(wide->cells[i].text.data, 1, wide->cells[i].text.length, stream);
        free((char *)wide->cells[i].text.data);
    }
    wide->cells[last].text.data = allocated(fclose(stream) == 0 ? joined : NULL);
    wide->cells[last].text.length = length;
    wide->count = last + 1;
}

bool read_csv_row(table *input, row *next) {
    if (!read_record(input, next, true))
        return false;
    size_t columns = input->header.count;
    bool too_many = filled_width(next) > columns;
    if (!next->error && (too_many || next->count < input->named_columns))
        next->error = format_text("the row has %zu cell%s, but the header has %zu", next->count,
                                  next->count == 1 ? "" : "s", input->named_columns);
    if (too_many)
        join_cells(next, columns - 1, input->separator);
    return true;
}

/* ---- The header ---- */

typedef struct candidate {
    text_place start;
    unsigned char separator;
    size_t matches; /* with the wanted names */
    size_t cells, filled;
    bool has_number;
    bool typical; /* most of the rows from here on have as many cells */
} candidate;

/* Whether the last row goes on with a table, so that a wanted name in it is only a value. A few rows of the
 * header's shape may be notes about the export. */
static bool is_data(const candidate *list, size_t last) {
    size_t above = 0;
    while (above < last && list[last - above - 1].cells == list[last].cells &&
           list[last - above - 1].filled >= list[last].filled)
        above++;
    return above >= (list[last].has_number ? 1 : MOST_NOTES + 1);
}

static size_t read_candidates(table *input, candidate *list) {
    input->text.place = (text_place){0};
    row next = {0};
    size_t count = 0, column;
    for (; count < HEADER_ROWS && input->text.place.offset < MOST_ROW_BYTES; count++) {
        candidate *entry = &list[count];
        *entry = (candidate){.start = input->text.place, .separator = input->separator};
        if (!read_record(input, &next, false))
            break;
        entry->cells = next.count;
        for (size_t i = 0; i < next.count; i++) {
            nb_text text = trimmed(next.cells[i].text);
            entry->filled += text.length > 0;
            entry->has_number |= text.length && strspn(text.data, "0123456789.,:/-") >= text.length;
        }
        for (size_t i = 0; i < input->wanted.count && !is_data(list, count); i++)
            entry->matches += find_name(&next, input->wanted.items[i], &column) > 0;
    }
    clear_row(&next);
    for (size_t i = 0; i < count; i++) {
        size_t alike = 0;
        for (size_t later = i; later < count; later++)
            alike += list[later].cells == list[i].cells;
        list[i].typical = 2 * alike > count - i;
    }
    return count;
}

/* The first row with the most wanted names, unless it is a one-word title just above the real header. With no
 * such name, the row to list in the message: the first that looks like the top of a table. */
static candidate best_candidate(const candidate *list, size_t count) {
    size_t best = 0;
    for (size_t i = 1; i < count; i++) {
        bool under_title = i == best + 1 && list[best].filled == 1 && list[i].filled > 1 && list[i].typical;
        if (list[i].matches > list[best].matches || (list[i].matches == list[best].matches && under_title))
            best = i;
    }
    for (size_t i = 0; !list[best].matches && i < count && 2 * i < count + 2; i++)
        if (list[i].typical && 2 * list[i].filled > list[i].cells)
            return list[i];
    return list[best];
}

bool find_csv_header(table *input) {
    csv_init(&input->parser, 0);
    csv_set_blk_size(&input->parser, 1 << 16);
    candidate best = {0}, list[HEADER_ROWS];
    for (const char *separator = input->format == FORMAT_TSV ? "\t,;" : ",;\t"; *separator; separator++) {
        input->separator = (unsigned char)*separator;
        size_t count = read_candidates(input, list);
        if (input->text.failed)
            return false;
        if (!count)
            return fail("%s has no header", input->text.name);
        candidate found = best_candidate(list, count);
        bool wider = found.cells > best.cells && (found.typical || found.start.line <= best.start.line);
        if (!best.separator || found.matches > best.matches || (found.matches == best.matches && wider))
            best = found;
    }
    input->separator = best.cells > 1 ? best.separator : NO_CHARACTER;
    input->text.place = best.start;
    row names = {0};
    bool found =
        read_record(input, &names, false) &&
        (!names.error || fail("%s, line %" PRIu64 ": %s", input->text.name, names.line, names.error));
    for (size_t i = 0; i < names.count; i++) {
        add_cell(&input->header, i, trimmed(names.cells[i].text), false);
        input->padded |= i > 0 && names.cells[i].text.data[0] == ' ';
    }
    input->header.line = names.line;
    input->named_columns = filled_width(&names);
    clear_row(&names);
    return found;
}
