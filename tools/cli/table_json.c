/* Rows of JSON Lines. Jansson decodes them, but a value that is not a string keeps the file's own spelling:
 * a round trip would change 1.10, and lose digits of a 20-digit id. */
#include "table.h"

#include <string.h>

enum { DECODING = JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL };

static nb_text string_of(const json_t *string) {
    return (nb_text){json_string_value(string), json_string_length(string)};
}

static bool take_mark(nb_text *rest, char mark) {
    *rest = trimmed(*rest);
    bool found = rest->length && rest->data[0] == mark;
    *rest = (nb_text){rest->data + found, rest->length - found};
    return found;
}

static json_t *take_value(nb_text *rest, nb_text *spelling) {
    json_error_t end;
    json_t *value = json_loadb(rest->data, rest->length, DECODING | JSON_DISABLE_EOF_CHECK, &end);
    if (value) {
        *spelling = trimmed((nb_text){rest->data, (size_t)end.position});
        *rest = (nb_text){rest->data + end.position, rest->length - (size_t)end.position};
    }
    return value;
}

static size_t column_of(table *input, const char *key) {
    const json_t *known = json_object_get(input->column_of_key, key);
    if (known)
        return (size_t)json_integer_value(known);
    size_t column = input->header.count;
    add_name(&input->header, key);
    set_member(input->column_of_key, key, json_integer((json_int_t)column));
    return column;
}

/* Adds a cell for the key and one for the value. */
static bool take_member(nb_text *rest, row *members) {
    nb_text spelling;
    json_t *key = take_value(rest, &spelling);
    bool is_key = json_is_string(key) && strlen(json_string_value(key)) == json_string_length(key);
    json_t *value = is_key && take_mark(rest, ':') ? take_value(rest, &spelling) : NULL;
    bool taken = value != NULL;
    if (taken) {
        add_cell(members, 0, string_of(key), false);
        add_cell(members, 0, json_is_string(value) ? string_of(value) : spelling, !json_is_string(value));
    }
    json_decref(key);
    json_decref(value);
    return taken;
}

static bool is_crowded(const row *members) {
    return members->count / 2 > MOST_COLUMNS;
}

static bool take_object(nb_text rest, row *members) {
    bool valid = take_mark(&rest, '{');
    while (valid && !take_mark(&rest, '}'))
        valid =
            (!members->count || take_mark(&rest, ',')) && take_member(&rest, members) && !is_crowded(members);
    return valid && !rest.length;
}

static void add_members(table *input, const row *members, row *next) {
    for (size_t i = 0; i < members->count; i += 2) {
        const cell *key = &members->cells[i], *value = key + 1;
        add_cell(next, column_of(input, key->text.data), value->text, value->is_json);
    }
}

static void take_other(table *input, nb_text line, row *next) {
    json_error_t problem;
    json_t *value = json_loadb(line.data, line.length, DECODING, &problem);
    if (json_is_string(value)) {
        add_cell(next, column_of(input, input->wanted.items[0]), string_of(value), false);
    } else if (value) {
        next->error = format_text("the row is not a JSON object");
    } else {
        /* The excerpt that Jansson adds may end inside a character. */
        const char *excerpt = strstr(problem.text, " near '");
        next->error = format_text("the row is not JSON: %.*s at column %d",
                                  (int)(excerpt ? (size_t)(excerpt - problem.text) : strlen(problem.text)),
                                  problem.text, problem.column);
    }
    json_decref(value);
}

bool parse_json_row(table *input, nb_text line, row *next) {
    const char *excess = json_excess(line);
    row members = {0};
    if (excess)
        next->error = format_text("the row %s", excess);
    else if (take_object(line, &members))
        add_members(input, &members, next);
    else if (!is_crowded(&members))
        take_other(input, line, next);
    if (next->error && input->picked) /* so that the output loses no text */
        add_cell(next, input->picked[0], line, false);
    bool fits = !is_crowded(&members) && input->header.count <= MOST_COLUMNS;
    clear_row(&members);
    input->text.failed |= !fits;
    return fits ||
           fail("%s has more than %d different keys, or keys in one row", input->text.name, MOST_COLUMNS);
}
