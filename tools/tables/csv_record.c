/* Splits records with libcsv, in its strict mode. What that mode would refuse or misread, a quote in a cell
 * that is not quoted or a character after a backslash, is handed to it as plain text. */
#include "csv_parts.h"

#include <stdlib.h>

typedef struct record {
    csv_reader *reader;
    row *cells;
    bool has_quote, has_stray_quote, ended;
} record;

/* ---- libcsv ---- */

static void end_cell(void *data, size_t length, void *user) {
    row *cells = ((record *)user)->cells;
    if (cells->count < MAX_COLUMNS)
        add_cell(cells, cells->count, (nb_text){data, length}, false);
    else if (!cells->error)
        cells->error = format_text("the row has more than %d cells", MAX_COLUMNS);
}

static void end_record(int character, void *user) {
    (void)character;
    ((record *)user)->ended = true;
}

static int is_never(unsigned char character) {
    (void)character;
    return false;
}

static void configure(struct csv_parser *parser, dialect rules) {
    csv_set_delim(parser, rules.separator);
    csv_set_quote(parser, rules.quoting == QUOTING_NONE ? NO_CHARACTER : '"');
    csv_set_space_func(parser, rules.padded ? NULL : is_never);
    csv_set_term_func(parser, NULL);
}

/* Returns how many bytes were in order. */
static size_t parse(record *to, const char *data, size_t length) {
    size_t taken = csv_parse(&to->reader->parser, data, length, end_cell, end_record, to);
    if (csv_error(&to->reader->parser) == CSV_ENOMEM)
        allocated(NULL);
    return taken;
}

/* Fails after a closing quote, where no text may stand. */
static bool feed_as_text(record *to, char character) {
    struct csv_parser *parser = &to->reader->parser;
    configure(parser, (dialect){NO_CHARACTER, QUOTING_NONE, false});
    csv_set_term_func(parser, is_never);
    bool taken = parse(to, &character, 1) == 1;
    configure(parser, to->reader->dialect);
    return taken;
}

static bool feed(record *to, const char *data, size_t length) {
    for (size_t at = 0; (at += parse(to, data + at, length - at)) < length; at++) {
        if (!feed_as_text(to, data[at]))
            return false;
        to->has_stray_quote = true;
    }
    return true;
}

/* Any other backslash is text, as in a path. */
static bool is_escape(nb_text line, size_t at) {
    return line.data[at] == '\\' &&
           (at + 1 == line.length || (line.data[at + 1] && strchr("\\\",;\t|", line.data[at + 1])));
}

static bool feed_line(record *to, nb_text line) {
    to->has_quote |= memchr(line.data, '"', line.length) != NULL;
    size_t fed = 0;
    for (size_t at = 0; to->reader->dialect.quoting == QUOTING_BACKSLASH && at < line.length; at++) {
        if (!is_escape(line, at))
            continue;
        if (!feed(to, line.data + fed, at - fed))
            return false;
        if (++at == line.length)
            return feed_as_text(to, '\n');
        if (!feed_as_text(to, line.data[at]))
            return false;
        fed = at + 1;
    }
    return feed(to, line.data + fed, line.length - fed) && feed(to, "\n", 1);
}

/* ---- Records ---- */

static void note_line(uint64_t *first, uint64_t line) {
    *first = *first ? *first : line;
}

/* `line` is the record's first, which began at `start`. */
static bool split_record(text_file *text, text_place start, nb_text line, record *to) {
    csv_reader *reader = to->reader;
    csv_fini(&reader->parser, NULL, NULL, NULL);
    configure(&reader->parser, reader->dialect);
    while (feed_line(to, line) && !to->ended) {
        /* An earlier record was open here too, and came to no end. To follow each would be quadratic. */
        if (text->place.offset <= reader->unclosed_until)
            return false;
        reader->unclosed_until = text->place.offset;
        if (!read_line(text, &line))
            return false;
        if (text->place.offset - start.offset > MAX_ROW_BYTES) {
            note_line(&reader->counts.endless, start.line + 1);
            return false;
        }
    }
    return to->ended;
}

/* Only to show the row's text beside its error. */
static bool split_unclosed(text_file *text, text_place start, record *to) {
    nb_text line;
    text->place = start;
    if (!read_line(text, &line))
        return false;
    clear_row(to->cells);
    to->cells->error = format_text("a quoted cell has no proper end; --quoting says how to read quotes");
    csv_fini(&to->reader->parser, NULL, NULL, NULL);
    configure(&to->reader->parser, (dialect){to->reader->dialect.separator, QUOTING_NONE, false});
    return feed(to, line.data, line.length) && feed(to, "\n", 1);
}

static void count_quotes(csv_counts *counts, const record *split) {
    counts->stray += split->has_stray_quote;
    if (!split->has_quote || split->has_stray_quote)
        return;
    bool escaped = false, needed = false;
    for (const cell *each = split->cells->cells; each < split->cells->cells + split->cells->count; each++) {
        escaped |= memchr(each->text.data, '"', each->text.length) != NULL;
        needed |= !each->text.length || strpbrk(each->text.data, "\",;\t|\n");
    }
    counts->quoted++;
    counts->escaped += escaped;
    counts->needed += needed;
}

/* In a file of one column, a line of spaces is a cell of spaces. */
static bool is_blank(nb_text line, unsigned char separator) {
    if (!line.length)
        return true;
    return separator != NO_CHARACTER && !trimmed(line).length && !memchr(line.data, separator, line.length);
}

/* In prose a space follows a comma or a semicolon. None follows a separator, unless the file is padded. */
static size_t count_bare_cells(dialect rules, nb_text line) {
    bool allows_space = rules.padded || rules.separator == '\t';
    size_t cells = 1;
    for (size_t at = 0; at < line.length; at++) {
        bool before_space = at + 1 < line.length && line.data[at + 1] == ' ';
        cells += (unsigned char)line.data[at] == rules.separator && (allows_space || !before_space);
    }
    return cells;
}

/* For a record of several lines that was just read. Had two stray quotes joined rows, its lines would have a
 * row's cells. */
static void judge_lines(table *input, text_place start, size_t cells) {
    text_file *text = &input->text;
    csv_reader *reader = input->csv;
    unsigned char separator = reader->dialect.separator;
    size_t columns = cells < input->header.count ? cells : input->header.count;
    uint64_t last_line = text->place.line, lines = 0, rows = 0, others = 0;
    text->place = start;
    for (nb_text line; text->place.line < last_line && read_line(text, &line);) {
        if (is_blank(line, separator))
            continue;
        lines++;
        bool is_short = separator != NO_CHARACTER && count_bare_cells(reader->dialect, line) < columns;
        bool could_be_either = separator != '\t' && (unsigned char)line.data[line.length - 1] == separator;
        others += is_short;
        rows += !is_short && !could_be_either; /* "Dear Ann," is also a row whose last cell is empty */
    }
    if (others && others >= rows) {
        reader->counts.prose++;
        return;
    }
    reader->counts.hidden_rows += lines - 1;
    note_line(&reader->counts.hiding, start.line + 1);
}

bool read_record(table *input, row *next) {
    text_file *text = &input->text;
    csv_reader *reader = input->csv;
    uint64_t line_before = text->place.line;
    text_place start;
    nb_text line;
    clear_row(next);
    do {
        forget_lines(text);
        start = text->place;
        if (!read_line(text, &line))
            return false;
    } while (is_blank(line, reader->dialect.separator));
    reader->after_blank = start.line > line_before;
    record split = {.reader = reader, .cells = next};
    if (refuse_long_row(line.length, next)) {
        /* It is not whole, so its cells are unknown. */
    } else if (split_record(text, start, line, &split)) {
        count_quotes(&reader->counts, &split);
        if (text->place.line > start.line + 1)
            judge_lines(input, start, next->count);
    } else if (split_unclosed(text, start, &split)) {
        reader->counts.unclosed++;
    }
    next->place = start.line + 1;
    return !text->failed;
}

bool start_records(table *input, dialect chosen, uint64_t line) {
    if (!input->csv) {
        input->csv = allocated(calloc(1, sizeof *input->csv));
        csv_init(&input->csv->parser, CSV_STRICT | CSV_REPALL_NL);
        csv_set_blk_size(&input->csv->parser, 1 << 16);
    }
    input->csv->dialect = chosen;
    input->csv->counts = (csv_counts){0};
    input->csv->unclosed_until = 0;
    return seek_line(&input->text, line);
}

void free_csv_reader(csv_reader *reader) {
    if (reader)
        csv_free(&reader->parser);
    free(reader);
}
