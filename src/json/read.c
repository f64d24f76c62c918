#include "json/read.h"

#include <ctype.h>
#include <string.h>

/* ---- Limits ----
 *
 * yyjson copies the whole text, and takes 16 bytes for each key and value. So values are counted beforehand,
 * which needs no memory and stops at the limit. Each but the first follows a comma or an opening bracket. */

static bool precedes_value(char byte) {
    return (byte == ',') | (byte == '[') | (byte == '{');
}

/* A quick count that takes in the insides of strings too. It clears all usual texts. */
static bool may_have_more_values(nb_text text, size_t max_values) {
    enum { RUN = 128 }; /* so that a byte holds its count, which vectorises well */
    size_t values = 1 + text.length % RUN;
    for (size_t first = 0; first + RUN <= text.length && values <= max_values; first += RUN) {
        uint8_t in_run = 0;
        for (size_t i = 0; i < RUN; i++)
            in_run += precedes_value(text.data[first + i]);
        values += in_run;
    }
    return values > max_values;
}

/* Where the string that opens at `at` closes, or past the end of the text. */
static size_t closing_quote(nb_text text, size_t at) {
    for (at++; at < text.length && text.data[at] != '"'; at++)
        at += text.data[at] == '\\';
    return at;
}

/* Exact for as much of the text as is valid. */
static bool has_more_values(nb_text text, size_t max_values) {
    size_t values = 0;
    bool expects_value = true;
    for (size_t at = 0; at < text.length && values <= max_values; at++) {
        char byte = text.data[at];
        if ((uint8_t)byte <= ' ')
            continue;
        values += expects_value && byte != ']' && byte != '}';
        expects_value = precedes_value(byte);
        if (byte == '"')
            at = closing_quote(text, at);
    }
    return values > max_values;
}

static bool has_deeper_item(yyjson_val *value, size_t max_depth);

static bool is_deeper(yyjson_val *value, size_t max_depth) {
    if (!yyjson_is_ctn(value))
        return false;
    return max_depth == 0 || (yyjson_get_len(value) && has_deeper_item(value, max_depth - 1));
}

static bool has_deeper_item(yyjson_val *value, size_t max_depth) {
    yyjson_arr_iter items = yyjson_arr_iter_with(value);
    for (yyjson_val *item; (item = yyjson_arr_iter_next(&items));)
        if (is_deeper(item, max_depth))
            return true;
    yyjson_obj_iter keys = yyjson_obj_iter_with(value);
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&keys));)
        if (is_deeper(yyjson_obj_iter_get_val(key), max_depth))
            return true;
    return false;
}

/* ---- Surrogates ---- */

enum { ESCAPE_BYTES = 6 };

/* Whether \uD800 or the like is at `at`, with one of `digits` after the D. */
static bool is_surrogate(nb_text text, size_t at, const char *digits) {
    if (at + ESCAPE_BYTES > text.length)
        return false;
    const char *escape = text.data + at;
    return escape[0] == '\\' && escape[1] == 'u' && (escape[2] == 'd' || escape[2] == 'D') && escape[3] &&
           strchr(digits, escape[3]) && isxdigit((uint8_t)escape[4]) && isxdigit((uint8_t)escape[5]);
}

bool nb_json_mend_surrogates(char *text, size_t length) {
    static const char high[] = "89abAB", low[] = "cdefCDEF";
    nb_text whole = {text, length};
    bool has_mended = false;
    for (size_t at = 0; at < length; at++) {
        if (text[at] != '\\')
            continue;
        if (is_surrogate(whole, at, high) && is_surrogate(whole, at + ESCAPE_BYTES, low)) {
            at += ESCAPE_BYTES;
        } else if (is_surrogate(whole, at, high) || is_surrogate(whole, at, low)) {
            memcpy(text + at, "\\ufffd", ESCAPE_BYTES);
            has_mended = true;
        }
        at++;
    }
    return has_mended;
}

/* ---- Reading ---- */

static nb_status explain(nb_text text, yyjson_read_err error, nb_json_fault *fault) {
    if (error.code == YYJSON_READ_ERROR_MEMORY_ALLOCATION)
        return NB_ERROR_MEMORY;
    bool empty = !text.length || error.code == YYJSON_READ_ERROR_EMPTY_CONTENT;
    *fault = (nb_json_fault){.cause = empty ? "it is empty" : error.msg, .line = 1};
    for (size_t i = 0; i < error.pos && i < text.length; i++)
        fault->line += text.data[i] == '\n';
    return NB_ERROR_FORMAT;
}

nb_status nb_json_read_text(nb_text text, yyjson_read_flag flags, nb_json_bounds bounds,
                            yyjson_doc **document, nb_json_fault *fault) {
    if (text.length >= 3 && memcmp(text.data, "\xef\xbb\xbf", 3) == 0)
        text = (nb_text){text.data + 3, text.length - 3};
    *document = NULL;
    if (may_have_more_values(text, bounds.max_values) && has_more_values(text, bounds.max_values))
        return NB_ERROR_LIMIT;
    yyjson_read_err error;
    *document = yyjson_read_opts((char *)text.data, text.length, flags, NULL, &error);
    if (!*document)
        return explain(text, error, fault);
    if (!is_deeper(yyjson_doc_get_root(*document), bounds.max_depth))
        return NB_OK;
    yyjson_doc_free(*document);
    *document = NULL;
    return NB_ERROR_LIMIT;
}

yyjson_val *nb_json_get(yyjson_val *object, const char *key) {
    yyjson_val *found = NULL;
    size_t length = strlen(key);
    yyjson_obj_iter keys = yyjson_obj_iter_with(object);
    for (yyjson_val *each; (each = yyjson_obj_iter_next(&keys));)
        if (yyjson_equals_strn(each, key, length))
            found = yyjson_obj_iter_get_val(each);
    return found;
}
