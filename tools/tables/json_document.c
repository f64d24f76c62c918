/* The rows of a file that is one JSON value. With pandas' names for the layouts:
 *
 *     [{"text": "a"}, ...]                        records
 *     [["a"], ...]                                values
 *     {"data": [{"text": "a"}, ...], ...}         table, and the replies of many services
 *     {"columns": ["text"], "data": [["a"], ...]} split
 *     {"0": {"text": "a"}, ...}                   index
 *     {"text": {"0": "a", ...}}                   columns; also with lists, as {"text": ["a", ...]}
 *     {"text": "a"}                               one row
 */
#include "json_parts.h"

#include <inttypes.h>
#include <stdlib.h>

/* Goes through a list or an object. */
typedef struct cursor {
    yyjson_arr_iter items;
    yyjson_obj_iter members;
    yyjson_val *key; /* of the latest value, in an object */
} cursor;

struct json_document {
    yyjson_doc *parsed;
    bool is_json_line;
    yyjson_val *rows;   /* a list or an object of rows; by column, the first column; NULL for one row */
    yyjson_val *labels; /* pandas' index: a list, or an object whose keys it is. NULL if it only counts */
    size_t columns;     /* 0 unless the values are stored by column */
    cursor *cursors;    /* of the labels, and then of the rows or of each column */
    const char *label_name;
    uint64_t rows_read;
};

static cursor cursor_of(yyjson_val *container) {
    return (cursor){yyjson_arr_iter_with(container), yyjson_obj_iter_with(container), NULL};
}

static yyjson_val *advance(cursor *at) {
    at->key = yyjson_obj_iter_next(&at->members);
    return at->key ? yyjson_obj_iter_get_val(at->key) : yyjson_arr_iter_next(&at->items);
}

static yyjson_val *first_of(yyjson_val *container) {
    cursor start = cursor_of(container);
    return advance(&start);
}

static yyjson_val *root_of(const json_document *document) {
    return yyjson_doc_get_root(document->parsed);
}

json_document *new_document(yyjson_doc *parsed, bool is_json_line) {
    json_document *document = allocated(calloc(1, sizeof *document));
    document->parsed = parsed;
    document->is_json_line = is_json_line;
    return document;
}

void free_document(json_document *document) {
    if (!document)
        return;
    yyjson_doc_free(document->parsed);
    free(document->cursors);
    free(document);
}

/* ---- The layout ---- */

/* An object's value for the first wanted column, or NULL. */
static yyjson_val *wanted_value(const table *input, yyjson_val *object) {
    row keys = {0};
    cursor at = cursor_of(object);
    while (keys.count <= MAX_COLUMNS && advance(&at) && at.key)
        add_cell(&keys, 0, nb_json_string(at.key), false);
    size_t place = 0;
    bool found = find_name(&keys, input->wanted.items[0], &place) > 0;
    clear_row(&keys);
    yyjson_val *value = NULL;
    at = cursor_of(object);
    for (size_t i = 0; found && i <= place; i++)
        value = advance(&at);
    return value;
}

static bool holds_only(yyjson_val *container, yyjson_type type) {
    cursor at = cursor_of(container);
    for (yyjson_val *value; (value = advance(&at));)
        if (yyjson_get_type(value) != type)
            return false;
    return true;
}

/* Whether every column has the first one's rows, in its order. */
static bool are_aligned(yyjson_val *columns) {
    yyjson_val *first = first_of(columns);
    cursor each = cursor_of(columns);
    for (yyjson_val *column; (column = advance(&each));) {
        if (yyjson_get_len(column) != yyjson_get_len(first))
            return false;
        for (cursor a = cursor_of(first), b = cursor_of(column); advance(&a) && advance(&b);)
            if (a.key && !yyjson_equals(a.key, b.key))
                return false;
    }
    return true;
}

/* Counts the members that are lists of rows with the wanted column. */
static size_t find_lists(const table *input, yyjson_val *root, yyjson_val **found) {
    size_t count = 0;
    cursor at = cursor_of(root);
    for (yyjson_val *value; (value = advance(&at));)
        if (yyjson_is_arr(value) && wanted_value(input, first_of(value)) && !count++)
            *found = value;
    return count;
}

static bool fail_as_unclear(const table *input) {
    return fail(
        "%s: it is not clear where the rows of this JSON object are. If it is one row, put it in [ ]. "
        "Otherwise save an object for each row, as pandas does with orient=\"records\", lines=True",
        input->text.name);
}

static bool take_split(table *input, yyjson_val *root) {
    yyjson_val *names = nb_json_get(root, "columns"), *data = nb_json_get(root, "data");
    if (!yyjson_arr_size(names) || yyjson_is_ctn(first_of(names)) || !yyjson_is_arr(data) ||
        !holds_only(data, YYJSON_TYPE_ARR))
        return false;
    cursor at = cursor_of(names);
    for (yyjson_val *name; input->given_names.count <= MAX_COLUMNS && (name = advance(&at));)
        add_json_cell(&input->given_names, input->given_names.count, name);
    yyjson_val *labels = nb_json_get(root, "index");
    input->document->rows = data;
    input->document->labels = yyjson_arr_size(labels) == yyjson_arr_size(data) ? labels : NULL;
    return true;
}

/* A list or an object of plain values. One of lists or objects, such as messages, is taken for a cell. */
static bool could_be_column(yyjson_val *value) {
    yyjson_val *first = first_of(value);
    return first && !yyjson_is_ctn(first);
}

static bool find_in_object(table *input, yyjson_val *root) {
    json_document *document = input->document;
    if (take_split(input, root))
        return true;
    yyjson_val *own = wanted_value(input, root), *list = NULL;
    if (own && !yyjson_is_ctn(own) && document->is_json_line)
        return true;
    size_t lists = find_lists(input, root, &list);
    bool of_objects = holds_only(root, YYJSON_TYPE_OBJ);
    yyjson_val *nested = of_objects ? wanted_value(input, first_of(root)) : NULL;
    bool by_index = nested != NULL;
    if ((own != NULL) + lists + by_index > 1 || could_be_column(nested))
        return fail_as_unclear(input);
    if (lists || by_index) {
        document->rows = lists ? list : root;
        document->labels = lists ? NULL : root;
        return true;
    }
    /* One row's cell may be a list of messages. */
    bool of_lists = holds_only(root, YYJSON_TYPE_ARR) && !yyjson_is_ctn(first_of(own));
    if (!own || !(of_objects || of_lists))
        return !could_be_column(own) || fail_as_unclear(input);
    document->rows = first_of(root);
    document->labels = of_objects ? document->rows : NULL;
    document->columns = yyjson_obj_size(root);
    return are_aligned(root) || fail_as_unclear(input);
}

static bool only_counts(yyjson_val *labels) {
    cursor at = cursor_of(labels);
    uint64_t number = 0;
    for (yyjson_val *value; (value = advance(&at)); number++) {
        char digits[24];
        snprintf(digits, sizeof digits, "%" PRIu64, number);
        const char *label = at.key ? yyjson_get_str(at.key) : yyjson_get_raw(value);
        if (!label || strcmp(label, digits) != 0)
            return false;
    }
    return true;
}

/* As pandas' reset_index names it. */
static const char *name_labels(const table *input) {
    const json_document *document = input->document;
    yyjson_val *a_row = document->columns ? root_of(document) : first_of(document->rows);
    size_t place;
    bool taken = nb_json_get(a_row, "index") || find_name(&input->given_names, "index", &place);
    return taken ? "level_0" : "index";
}

bool find_document_rows(table *input) {
    json_document *document = input->document;
    yyjson_val *root = root_of(document);
    bool is_list = yyjson_is_arr(root), has_names = input->given_names.count > 0;
    if (has_names && (!is_list || yyjson_is_obj(first_of(root))))
        return fail("%s names its own columns, so it takes no --columns", input->text.name);
    /* With several names, a list of plain values is JSON Lines of one row. */
    if (is_list && (input->given_names.count < 2 || yyjson_is_arr(first_of(root))))
        document->rows = root;
    if (!is_list && !find_in_object(input, root))
        return false;
    if (only_counts(document->labels))
        document->labels = NULL;
    document->label_name = document->labels ? name_labels(input) : NULL;
    document->cursors = allocated(calloc(document->columns + 2, sizeof *document->cursors));
    return true;
}

/* ---- Rows ---- */

void rewind_document(json_document *document) {
    document->rows_read = 0;
    document->cursors[0] = cursor_of(document->labels);
    document->cursors[1] = cursor_of(document->rows);
    cursor each = cursor_of(root_of(document));
    for (size_t i = 0; i < document->columns; i++)
        document->cursors[1 + i] = cursor_of(advance(&each));
}

bool read_document_row(table *input, row *next) {
    json_document *document = input->document;
    if (document->rows_read == (document->rows ? yyjson_get_len(document->rows) : 1))
        return false;
    next->place = ++document->rows_read;
    cursor *labels = &document->cursors[0], *values = labels + 1;
    yyjson_val *label = advance(labels);
    if (label)
        add_json_cell(next, column_of_key(input, text_of(document->label_name)),
                      labels->key ? labels->key : label);
    cursor names = cursor_of(root_of(document));
    for (size_t i = 0; i < document->columns && i <= MAX_COLUMNS && advance(&names); i++)
        add_json_cell(next, column_of_key(input, nb_json_string(names.key)), advance(&values[i]));
    yyjson_val *whole = document->columns ? NULL : document->rows ? advance(values) : root_of(document);
    if (whole)
        add_json_cells(input, whole, next);
    if (next->error && input->picked) { /* so that the output loses no text */
        add_json_cell(next, input->picked[0], whole);
        next->cells[next->count - 1].is_json = false;
    }
    refuse_long_row(row_bytes(next), next);
    return true;
}
