/* Rows of JSON Lines. Jansson decodes them, but a value that is not a string keeps the file's own spelling:
 * a round trip would change 1.10, and lose digits of a 20-digit id. */
#include "table.h"

#include <inttypes.h>
#include <string.h>

enum { DECODING = JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL };

static nb_text string_of(const json_t *string) {
    return (nb_text){json_string_value(string), json_string_length(string)};
}

/* The next key or value of an object that is known to be valid, or NULL at its end. */
static json_t *take_value(nb_text *rest, nb_text *spelling) {
    while (strchr(" \t,:", rest->data[0]))
        *rest = (nb_text){rest->data + 1, rest->length - 1};
    if (rest->data[0] == '}')
        return NULL;
    json_error_t end;
    json_t *value = allocated(json_loadb(rest->data, rest->length, DECODING | JSON_DISABLE_EOF_CHECK, &end));
    *spelling = (nb_text){rest->data, (size_t)end.position};
    *rest = (nb_text){rest->data + spelling->length, rest->length - spelling->length};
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

static void add_members(table *input, nb_text object, row *next) {
    nb_text rest = {object.data + 1, object.length - 1}, spelling = {0};
    for (json_t *key; (key = take_value(&rest, &spelling));) {
        json_t *value = take_value(&rest, &spelling);
        add_cell(next, column_of(input, json_string_value(key)),
                 json_is_string(value) ? string_of(value) : spelling, !json_is_string(value));
        json_decref(key);
        json_decref(value);
    }
}

bool parse_json_row(table *input, nb_text line, row *next) {
    json_error_t problem;
    json_t *value = json_loadb(line.data, line.length, DECODING, &problem);
    if (json_is_object(value)) {
        add_members(input, trimmed(line), next);
    } else if (json_is_string(value)) {
        add_cell(next, column_of(input, input->wanted.items[0]), string_of(value), false);
    } else if (value) {
        next->error = format_text("line %" PRIu64 " is not a JSON object", next->line);
    } else {
        /* The excerpt that Jansson adds may end inside a character. */
        const char *excerpt = strstr(problem.text, " near '");
        next->error = format_text("line %" PRIu64 " is not JSON: %.*s at column %d", next->line,
                                  (int)(excerpt ? (size_t)(excerpt - problem.text) : strlen(problem.text)),
                                  problem.text, problem.column);
    }
    json_decref(value);
    if (input->header.count <= MOST_COLUMNS)
        return true;
    input->text.failed = true;
    return fail("%s has more than %d different keys", input->text.name, MOST_COLUMNS);
}
