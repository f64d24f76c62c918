#include "table.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <utf8proc.h>

table_format format_of_path(const char *path) {
    static const struct {
        const char *extension;
        table_format format;
    } known[] = {
        {".csv", FORMAT_CSV},          {".tsv", FORMAT_TSV},           {".tab", FORMAT_TSV},
        {".jsonl", FORMAT_JSON_LINES}, {".ndjson", FORMAT_JSON_LINES}, {".json", FORMAT_JSON_LINES},
        {".txt", FORMAT_LINES},        {".xlsx", FORMAT_BINARY},       {".xls", FORMAT_BINARY},
        {".ods", FORMAT_BINARY},       {".parquet", FORMAT_BINARY},    {".npy", FORMAT_BINARY},
        {".gz", FORMAT_BINARY},        {".zip", FORMAT_BINARY},
    };
    const char *extension = strrchr(path, '.');
    for (size_t i = 0; extension && i < sizeof known / sizeof *known; i++)
        if (strcasecmp(extension, known[i].extension) == 0)
            return known[i].format;
    return FORMAT_UNKNOWN;
}

/* ---- Rows ---- */

void add_cell(row *to, size_t column, nb_text text, bool is_json) {
    if (to->count == to->capacity) {
        to->capacity = 2 * to->capacity + 4;
        to->cells = allocated(reallocarray(to->cells, to->capacity, sizeof *to->cells));
    }
    char *copy = allocated(calloc(text.length + 1, 1));
    if (text.length)
        memcpy(copy, text.data, text.length);
    to->cells[to->count++] = (cell){column, {copy, text.length}, is_json};
}

void add_name(row *names, const char *name) {
    add_cell(names, names->count, text_of(name), false);
}

bool is_null(const cell *entry) {
    return entry->is_json && strcmp(entry->text.data, "null") == 0;
}

static void keep_cells(row *source, size_t count) {
    while (source->count > count)
        free((char *)source->cells[--source->count].text.data);
}

void clear_row(row *used) {
    keep_cells(used, 0);
    free(used->cells);
    free(used->error);
    *used = (row){0};
}

size_t filled_width(const row *source) {
    size_t width = source->count;
    while (width && !trimmed(source->cells[width - 1].text).length)
        width--;
    return width;
}

bool refuse_long_line(nb_text line, row *next) {
    if (line.length > MOST_ROW_BYTES)
        next->error = format_text("the row is longer than %d MiB", MOST_ROW_BYTES >> 20);
    return line.length > MOST_ROW_BYTES;
}

nb_text wanted_text(const table *input, const row *source, size_t wanted) {
    for (size_t i = source->count; i--;) { /* of a repeated key, the last counts */
        const cell *found = &source->cells[i];
        if (found->column == input->picked[wanted])
            return is_null(found) ? text_of("") : trimmed(found->text);
    }
    return (nb_text){0};
}

/* Before the columns are known, and so without a look at the wanted ones. */
static bool read_any_row(table *input, row *next) {
    clear_row(next);
    if (input->format == FORMAT_CSV || input->format == FORMAT_TSV)
        return read_csv_row(input, next);
    nb_text line;
    do {
        forget_lines(&input->text);
        if (!read_line(&input->text, &line))
            return false;
    } while (!trimmed(line).length);
    next->line = input->text.place.line;
    if (refuse_long_line(line, next))
        return true;
    if (input->format == FORMAT_JSON_LINES)
        return parse_json_row(input, line, next);
    add_cell(next, 0, trimmed(line), false);
    return true;
}

bool read_row(table *input, row *next) {
    if (!read_any_row(input, next))
        return false;
    bool empty = true;
    for (size_t i = 0; i < input->wanted.count && !next->error; i++) {
        nb_text text = wanted_text(input, next, i);
        if (!text.data)
            next->error = format_text("the row has no '%s'", input->wanted.items[i]);
        empty &= !text.length;
    }
    if (empty && !next->error)
        next->error = format_text("'%s' is empty", input->wanted.items[0]);
    return true;
}

/* ---- Columns ---- */

static char *folded(const char *name) {
    char *text = allocated(utf8proc_NFKC_Casefold((const utf8proc_uint8_t *)name)), *to = text;
    for (const char *from = text; *from; from++)
        if (!strchr(" _\t\n", *from))
            *to++ = *from;
    *to = '\0';
    return text;
}

size_t find_name(const row *names, const char *name, size_t *column) {
    enum { LONGEST_NAME = 1024 };
    size_t found = 0;
    for (size_t i = 0; i < names->count; i++)
        if (strcmp(names->cells[i].text.data, name) == 0 && !found++)
            *column = i;
    if (found)
        return found;
    char *plain = folded(name);
    for (size_t i = 0; i < names->count; i++) {
        char *other = names->cells[i].text.length <= LONGEST_NAME ? folded(names->cells[i].text.data) : NULL;
        if (other && *other && strcmp(other, plain) == 0 && !found++)
            *column = i;
        free(other);
    }
    free(plain);
    return found;
}

static bool fail_for_column(const table *input, const char *name) {
    enum { MOST_LISTED = 50 };
    char *list = format_text("%s", "");
    for (size_t i = 0; i < input->header.count && i <= MOST_LISTED; i++) {
        char *shorter = list;
        list = i < MOST_LISTED
                   ? format_text("%s%s'%.60s'", shorter, i ? ", " : "", input->header.cells[i].text.data)
                   : format_text("%s and %zu more", shorter, input->header.count - i);
        free(shorter);
    }
    fail("%s has no column '%s'%s; %s%s", input->text.name, name,
         strpbrk(name, "\":") ? " (in a prompt, {{ stands for a brace)" : "",
         *list ? "its columns are " : "it has none at all", list);
    free(list);
    return false;
}

static bool pick_columns(table *input) {
    input->picked = allocated(calloc(input->wanted.count, sizeof *input->picked));
    for (size_t i = 0; i < input->wanted.count; i++) {
        const char *name = input->wanted.items[i];
        size_t found = find_name(&input->header, name, &input->picked[i]);
        if (found == 0)
            return fail_for_column(input, name);
        if (found > 1)
            return fail("%s has %zu columns that could be '%s'; rename one", input->text.name, found, name);
    }
    return true;
}

/* ---- Opening ---- */

static bool settle_format(table *input) {
    nb_text line = {0};
    while (!line.length && read_line(&input->text, &line))
        line = trimmed(line);
    if (!line.length)
        return !input->text.failed && fail("%s is empty", input->text.name);
    if (line.length > 1 && (!line.data[0] || !line.data[1])) /* valid UTF-8, but surely not meant as that */
        return fail("%s, line %" PRIu64 ": the text has NUL bytes; if it is UTF-16, give --encoding utf-16%s",
                    input->text.name, input->text.place.line, line.data[0] ? "le" : "be");
    if (input->format == FORMAT_JSON_LINES && line.data[0] == '[')
        return fail("%s is a JSON array, not JSON Lines; jq -c '.[]' converts it", input->text.name);
    table_format otherwise = input->plain_lines ? FORMAT_LINES : FORMAT_CSV;
    bool in_doubt = input->format == FORMAT_UNKNOWN || (input->format == FORMAT_LINES && !input->plain_lines);
    if (in_doubt && json_excess(line)) {
        input->format = line.data[0] == '{' ? FORMAT_JSON_LINES : otherwise;
    } else if (in_doubt) {
        json_t *first = json_loadb(line.data, line.length, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, NULL);
        input->format = json_is_object(first) ? FORMAT_JSON_LINES : otherwise;
        json_decref(first);
    }
    input->text.place = (text_place){0};
    return true;
}

/* Counts the rows, and learns the keys of JSON Lines and which of a CSV file's unnamed columns are in use. */
static bool survey(table *input) {
    row next = {0}, first = {0};
    size_t width = input->named_columns;
    for (; read_any_row(input, &next); input->rows++) {
        if (filled_width(&next) > width)
            width = filled_width(&next);
        if (!input->rows) {
            first = next;
            next = (row){0};
        }
    }
    if (input->format == FORMAT_CSV || input->format == FORMAT_TSV)
        keep_cells(&input->header, width);
    bool readable = !input->text.failed;
    if (readable && !input->header.count && first.error)
        readable = fail("%s has no row that can be read; line %" PRIu64 ": %s", input->text.name, first.line,
                        first.error);
    clear_row(&first);
    clear_row(&next);
    return readable;
}

bool open_table(table *input, const char *path, const char *encoding) {
    input->format = format_of_path(path);
    if (input->format == FORMAT_BINARY)
        return fail("cannot read %s: save it as CSV, TSV or JSON Lines", path);
    if (!open_text(&input->text, path, encoding) || !settle_format(input))
        return false;
    if (input->format == FORMAT_LINES)
        add_name(&input->header, input->wanted.items[0]);
    else if (input->format == FORMAT_JSON_LINES)
        input->column_of_key = allocated(json_object());
    else if (!find_csv_header(input))
        return false;
    if (input->separator == '\t' && format_of_path(path) != FORMAT_CSV)
        input->format = FORMAT_TSV;
    uint64_t lines_before_rows = input->text.place.line;
    bool keys_come_later = input->format == FORMAT_JSON_LINES;
    if (!(keys_come_later ? survey(input) && pick_columns(input) : pick_columns(input) && survey(input)) ||
        !restart_text(&input->text))
        return false;
    if (input->header.line > 1)
        fprintf(stderr, "Note: the header is on line %" PRIu64 "; what is above it is left out.\n",
                input->header.line);
    for (nb_text line; input->text.place.line < lines_before_rows && read_line(&input->text, &line);)
        continue;
    return !input->text.failed;
}

void close_table(table *input) {
    close_text(&input->text);
    clear_row(&input->header);
    free(input->picked);
    csv_free(&input->parser);
    json_decref(input->column_of_key);
}
