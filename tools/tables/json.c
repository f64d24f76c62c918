#include "json_parts.h"

#include <inttypes.h>

enum {
    MAX_DEPTH = 64,
    MAX_ROW_VALUES = 1 << 20,
    MAX_DOCUMENT_BYTES = 1 << 27,
    MAX_DOCUMENT_VALUES = 1 << 24
};

static const nb_json_bounds row_bounds = {MAX_DEPTH, MAX_ROW_VALUES};
static const nb_json_bounds document_bounds = {MAX_DEPTH, MAX_DOCUMENT_VALUES};

/* ---- Rows ---- */

static bool read_json_line(table *input, row *next) {
    nb_text line;
    if (!read_filled_line(&input->text, &line))
        return false;
    next->place = input->text.place.line;
    if (refuse_long_row(line.length, next))
        return true;
    yyjson_doc *parsed;
    nb_json_fault fault;
    nb_status status = parse_json(line, row_bounds, &parsed, &fault);
    if (status == NB_OK) {
        add_json_cells(input, yyjson_doc_get_root(parsed), next);
        yyjson_doc_free(parsed);
    } else if (status == NB_ERROR_FORMAT) {
        next->error = format_text("the row is not JSON: %s", fault.cause);
    } else {
        next->error = format_text("the row has more than %d values, or is nested more than %d deep",
                                  MAX_ROW_VALUES, MAX_DEPTH);
    }
    if (next->error && input->picked) /* so that the output loses no text */
        add_cell(next, input->picked[0], line, false);
    return true;
}

bool read_json_row(table *input, row *next) {
    if (!(input->document ? read_document_row(input, next) : read_json_line(input, next)))
        return false;
    input->text.failed = input->header.count > MAX_COLUMNS || next->count > MAX_COLUMNS;
    return !input->text.failed ||
           fail("%s has more than %d different keys, or keys in one row", input->text.name, MAX_COLUMNS);
}

/* ---- Lines, or one document ---- */

typedef struct line_shape {
    char opening;  /* its first character, or NUL past the file's end */
    bool is_value; /* a whole one */
    bool opens_table;
} line_shape;

static line_shape read_shape(text_file *text) {
    nb_text line;
    if (!read_filled_line(text, &line))
        return (line_shape){0};
    yyjson_doc *parsed = NULL;
    nb_json_fault fault;
    nb_text filled = trimmed(line);
    line_shape shape = {.opening = filled.data[0]};
    shape.is_value =
        line.length <= MAX_ROW_BYTES && parse_json(line, row_bounds, &parsed, &fault) != NB_ERROR_FORMAT;
    yyjson_doc_free(parsed);
    /* As prose does not, even when it starts with "[1]". */
    nb_text rest = trimmed((nb_text){filled.data + 1, filled.length - 1});
    bool is_bracket = shape.opening == '[' || shape.opening == '{';
    shape.opens_table =
        is_bracket && (!rest.length || rest.data[0] == '"' || (shape.opening == '[' && rest.data[0] == '{'));
    return shape;
}

static bool is_object(line_shape line) {
    return line.is_value && line.opening == '{';
}

static bool fail_as_document(const table *input, nb_status status, nb_json_fault fault) {
    if (status == NB_ERROR_FORMAT)
        return fail("%s is neither one JSON value nor JSON Lines, with a value on each line; line %zu: %s",
                    input->text.name, fault.line, fault.cause);
    return fail("%s passes the limits for one JSON value: %d MiB, %d values, %d deep. Save it as JSON Lines, "
                "as pandas does with orient=\"records\", lines=True",
                input->text.name, MAX_DOCUMENT_BYTES >> 20, MAX_DOCUMENT_VALUES, MAX_DEPTH);
}

bool detect_json(table *input) {
    text_file *text = &input->text;
    seek_line(text, 1);
    line_shape first = read_shape(text), second = read_shape(text);
    bool is_named_json = input->format == FORMAT_JSON;
    bool is_named_list = first.is_value && first.opening == '[' && input->given_names.count;
    if (text->failed || (first.opening != '{' && first.opening != '['))
        return !text->failed;
    if (first.is_value && second.opening) {
        if (is_object(first) || is_named_list)
            input->format = FORMAT_JSON;
        return true;
    }
    nb_text whole;
    if (!read_whole_text(text, MAX_DOCUMENT_BYTES, &whole))
        return false;
    yyjson_doc *parsed;
    nb_json_fault fault = {0};
    nb_status status = whole.length > MAX_DOCUMENT_BYTES
                           ? NB_ERROR_LIMIT
                           : parse_json(whole, document_bounds, &parsed, &fault);
    bool has_bad_first_row = first.opening == '{' && is_object(second);
    if (status != NB_OK && !has_bad_first_row)
        return !(is_named_json || first.opens_table) || fail_as_document(input, status, fault);
    input->format = FORMAT_JSON;
    bool is_json_line = first.is_value && names_json_lines(text->name);
    input->document = status == NB_OK ? new_document(parsed, is_json_line) : NULL;
    return true;
}

/* ---- Opening ---- */

static bool rewind_rows(table *input) {
    if (input->document)
        rewind_document(input->document);
    return seek_line(&input->text, 1);
}

/* Counts the rows, and learns their keys. */
static bool survey(table *input) {
    row next = {0}, first = {0};
    size_t named = input->header.count;
    for (; read_json_row(input, &next); input->rows++) {
        if (input->rows)
            clear_row(&next);
        else
            first = next;
        next = (row){0};
    }
    const char *name = input->text.name;
    bool usable = !input->text.failed;
    if (usable && !input->header.count && !input->rows)
        usable = fail("%s is empty", name);
    if (usable && !input->header.count && first.error)
        usable = fail("%s has no row that can be read; %s %" PRIu64 ": %s", name, place_unit(input),
                      first.place, first.error);
    if (usable && named && input->header.count > named && !input->document)
        usable = fail("%s names its own columns, so it takes no --columns", name);
    clear_row(&first);
    clear_row(&next);
    return usable;
}

bool open_json(table *input) {
    if (input->document && !find_document_rows(input))
        return false;
    for (size_t i = 0; i < input->given_names.count; i++) {
        nb_text name = trimmed(input->given_names.cells[i].text);
        index_name(&input->column_of_key, name, i);
        add_cell(&input->header, i, name, false);
    }
    return rewind_rows(input) && survey(input) && pick_columns(input) && rewind_rows(input);
}
