#include "table.h"

#include "csv_parts.h"
#include "json_parts.h"

#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

table_format format_of_path(const char *path) {
    static const struct {
        const char *extension;
        table_format format;
    } known[] = {
        {".csv", FORMAT_CSV},    {".tsv", FORMAT_TSV},        {".tab", FORMAT_TSV},
        {".jsonl", FORMAT_JSON}, {".ndjson", FORMAT_JSON},    {".json", FORMAT_JSON},
        {".txt", FORMAT_LINES},  {".xlsx", FORMAT_BINARY},    {".xls", FORMAT_BINARY},
        {".ods", FORMAT_BINARY}, {".parquet", FORMAT_BINARY}, {".npy", FORMAT_BINARY},
        {".gz", FORMAT_BINARY},  {".zip", FORMAT_BINARY},
    };
    const char *extension = strrchr(path, '.');
    for (size_t i = 0; extension && i < sizeof known / sizeof *known; i++)
        if (strcasecmp(extension, known[i].extension) == 0)
            return known[i].format;
    return FORMAT_UNKNOWN;
}

bool names_json_lines(const char *path) {
    return format_of_path(path) == FORMAT_JSON && strcasecmp(strrchr(path, '.'), ".json") != 0;
}

/* ---- Rows ---- */

/* Python writes a missing value as NaN, and an empty list or object holds no text either. */
static bool is_missing(const cell *entry) {
    static const char *const spellings[] = {"null", "NaN", "[]", "{}"};
    for (size_t i = 0; entry->is_json && i < sizeof spellings / sizeof *spellings; i++)
        if (strcasecmp(entry->text.data, spellings[i]) == 0)
            return true;
    return false;
}

nb_text wanted_text(const table *input, const row *source, size_t wanted) {
    for (size_t i = source->count; i--;) { /* of a repeated key, the last counts */
        const cell *found = &source->cells[i];
        if (found->column == input->picked[wanted])
            return is_missing(found) ? text_of("") : trimmed(found->text);
    }
    return (nb_text){0};
}

const char *place_unit(const table *input) {
    return input->document ? "row" : "line";
}

static bool read_plain_line(table *input, row *next) {
    nb_text line;
    if (!read_filled_line(&input->text, &line))
        return false;
    next->place = input->text.place.line;
    if (!refuse_long_row(line.length, next))
        add_cell(next, 0, trimmed(line), false);
    return true;
}

bool read_row(table *input, row *next) {
    clear_row(next);
    bool found = input->format == FORMAT_LINES  ? read_plain_line(input, next)
                 : input->format == FORMAT_JSON ? read_json_row(input, next)
                                                : read_csv_row(input, next);
    if (!found)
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

static bool fail_for_column(const table *input, const char *name) {
    enum { MAX_LISTED = 50 };
    char *list = format_text("%s", "");
    for (size_t i = 0; i < input->header.count && i <= MAX_LISTED; i++) {
        char *shorter = list;
        list = i < MAX_LISTED
                   ? format_text("%s%s'%.60s'", shorter, i ? ", " : "", input->header.cells[i].text.data)
                   : format_text("%s and %zu more", shorter, input->header.count - i);
        free(shorter);
    }
    bool has_header = input->format != FORMAT_JSON && !input->given_names.count;
    fail("%s has no column '%s'%s; %s%s%s", input->text.name, name,
         strpbrk(name, "\":") ? " (in a prompt, {{ stands for a brace)" : "",
         *list ? "its columns are " : "it has none at all", list,
         has_header ? ". If that is no header, delete what is above the header, or give --columns" : "");
    free(list);
    return false;
}

bool pick_columns(table *input) {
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

/* Text of two or four bytes a letter can pass for UTF-8, and always passes for an encoding of one. */
static bool is_mostly_nul(nb_text line) {
    size_t count = 0;
    for (size_t i = 0; i < line.length; i++)
        count += !line.data[i];
    return count && 4 * count >= line.length;
}

static bool check_start(table *input) {
    text_file *text = &input->text;
    nb_text line;
    if (!read_filled_line(text, &line))
        return !text->failed && fail("%s is empty", text->name);
    bool vouched_for = input->encoding && strcasecmp(input->encoding, "UTF-8") == 0;
    return vouched_for || !is_mostly_nul(line) ||
           fail("%s, line %" PRIu64 ": the text is full of NUL bytes, so it is hardly %s; name the encoding "
                "that it was saved in with --encoding",
                text->name, text->place.line, text->encoding);
}

/* For a file whose name does not settle it: one of no known extension, or a .txt file. */
static bool infer_format(table *input) {
    bool may_be_lines = input->plain_lines && !input->quoting && !input->given_names.count;
    bool said_to_be_lines = may_be_lines && input->format == FORMAT_LINES;
    if (!said_to_be_lines && !input->quoting && !detect_json(input))
        return false;
    if (input->format == FORMAT_JSON)
        return true;
    input->has_no_title = may_be_lines;
    bool is_table = !may_be_lines || has_csv_header(input);
    if (is_table && may_be_lines)
        fprintf(stderr, "Note: %s is read as a table, since it starts with a header that has '%s'.\n",
                input->text.name, input->wanted.items[0]);
    input->format = is_table ? FORMAT_UNKNOWN : FORMAT_LINES;
    return !input->text.failed;
}

static bool open_lines(table *input) {
    add_name(&input->header, input->wanted.items[0]);
    if (!seek_line(&input->text, 1))
        return false;
    for (nb_text line; read_filled_line(&input->text, &line);)
        input->rows++;
    return seek_line(&input->text, 1) && pick_columns(input);
}

bool open_table(table *input, const char *path) {
    input->format = format_of_path(path);
    if (input->format == FORMAT_BINARY)
        return fail("cannot read %s: save it as CSV, TSV or JSON Lines", path);
    if (input->format == FORMAT_JSON && input->quoting)
        return fail("%s is JSON, and --quoting is for CSV and TSV", path);
    if (!open_text(&input->text, path, input->encoding) || !check_start(input))
        return false;
    bool in_doubt = input->format == FORMAT_UNKNOWN || input->format == FORMAT_LINES;
    if (in_doubt ? !infer_format(input) : input->format == FORMAT_JSON && !detect_json(input))
        return false;
    if (input->format == FORMAT_LINES)
        return open_lines(input);
    return input->format == FORMAT_JSON ? open_json(input) : open_csv(input);
}

void close_table(table *input) {
    close_text(&input->text);
    clear_row(&input->given_names);
    clear_row(&input->header);
    free(input->picked);
    free_csv_reader(input->csv);
    free_document(input->document);
    clear_index(&input->column_of_key);
}
