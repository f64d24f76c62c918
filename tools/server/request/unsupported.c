/* A field that asks for something is honoured or refused, never dropped. One that nobody knows is taken for a
 * client's own note and ignored, unless it looks like a slip for a known one. */
#include "fields.h"
#include "known_fields.h"

#include <ctype.h>

enum { MAX_BODY_FIELDS = 1024, MIN_LETTERS_FOR_A_TYPO = 6 };

/* ---- Known fields ---- */

static bool is_same_value(yyjson_val *a, yyjson_val *b) {
    if (yyjson_is_num(a) && yyjson_is_num(b))
        return yyjson_get_num(a) == yyjson_get_num(b); /* 0 and 0.0 */
    return yyjson_equals(a, b);
}

static bool is_among(yyjson_val *value, const char *items) {
    char text[64], memory[2048];
    int length = snprintf(text, sizeof text, "[%s]", items);
    yyjson_alc pool;
    yyjson_alc_pool_init(&pool, memory, sizeof memory);
    yyjson_doc *list = yyjson_read_opts(text, (size_t)length, 0, &pool, NULL);
    yyjson_arr_iter each = yyjson_arr_iter_with(yyjson_doc_get_root(list));
    for (yyjson_val *item; (item = yyjson_arr_iter_next(&each));)
        if (is_same_value(value, item))
            return true;
    return false;
}

static bool is_neutral(yyjson_val *value, const char *neutral) {
    if ((yyjson_is_str(value) || yyjson_is_arr(value)) && yyjson_get_len(value) == 0)
        return true;
    if (yyjson_is_false(value))
        return !neutral || strcmp(neutral, "true") != 0;
    return neutral && is_among(value, neutral);
}

static void refuse_unless_neutral(exchange *request, const section *in, const known_field *field) {
    yyjson_val *value = field_in(request, in, field->name);
    if (value && !is_neutral(value, field->neutral))
        refuse_field(request, in, field->name, "is not supported%s%s%s",
                     field->routes ? " on this route" : "", field->neutral ? ", except as " : "",
                     field->neutral ? field->neutral : "");
}

void refuse_fields_of_other_routes(exchange *request) {
    section body = body_of(request);
    for (const known_field *field = body_fields; field->name; field++)
        if (field->routes && !(field->routes & request->route))
            refuse_unless_neutral(request, &body, field);
}

void refuse_unsupported_content(exchange *request, const section *in) {
    for (const known_field *field = content_fields; field->name; field++)
        refuse_unless_neutral(request, in, field);
}

/* ---- Unknown fields ---- */

/* "maxTokens", "max-tokens" and "max_tokens" all give "maxtokens". */
static void keep_letters(const char *name, char letters[MAX_FIELD_NAME_BYTES]) {
    size_t count = 0;
    for (; *name && count + 1 < MAX_FIELD_NAME_BYTES; name++)
        if (!strchr("_- ", *name))
            letters[count++] = (char)tolower((unsigned char)*name);
    letters[count] = '\0';
}

/* Whether a letter was added, left out or changed, or two were swapped. The texts differ. */
static bool is_one_edit_away(const char *a, const char *b) {
    while (*a && *a == *b)
        a++, b++;
    if ((*a && strcmp(a + 1, b) == 0) || (*b && strcmp(a, b + 1) == 0))
        return true;
    if (!*a || !*b)
        return false;
    bool swapped = a[0] == b[1] && a[1] == b[0];
    return strcmp(a + 1 + swapped, b + 1 + swapped) == 0;
}

/* Typos are looked for only near long names that the route reads, so that few honest names are caught. */
static const known_field *find_resembling(const char *name, route_kind route) {
    char given[MAX_FIELD_NAME_BYTES], known[MAX_FIELD_NAME_BYTES];
    keep_letters(name, given);
    for (const known_field *field = body_fields; field->name; field++) {
        keep_letters(field->name, known);
        bool may_be_mistyped = (field->routes & route) && strlen(known) >= MIN_LETTERS_FOR_A_TYPO;
        if (strcmp(given, known) == 0 || (may_be_mistyped && is_one_edit_away(given, known)))
            return field;
    }
    return NULL;
}

static bool is_known(yyjson_val *key) {
    const known_field *field = body_fields;
    while (field->name && !yyjson_equals_str(key, field->name))
        field++;
    return field->name != NULL;
}

static void refuse_misspellings(exchange *request, const section *body) {
    yyjson_obj_iter keys = yyjson_obj_iter_with(body->object);
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&keys));) {
        if (yyjson_is_null(yyjson_obj_iter_get_val(key)) || is_known(key))
            continue;
        const known_field *meant = find_resembling(yyjson_get_str(key), request->route);
        if (meant)
            refuse_field(request, body, yyjson_get_str(key), "is not a field; did you mean %s?", meant->name);
    }
}

void refuse_unsupported_fields(exchange *request) {
    section body = body_of(request);
    if (yyjson_obj_size(body.object) > MAX_BODY_FIELDS) {
        refuse(request, MHD_HTTP_BAD_REQUEST, NULL, "the body has more than %d fields", MAX_BODY_FIELDS);
        return;
    }
    for (const known_field *field = body_fields; field->name; field++)
        if (!field->routes)
            refuse_unless_neutral(request, &body, field);
    refuse_misspellings(request, &body);
}
