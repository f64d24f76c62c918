/* The limits of json/read.h. Values are counted before yyjson sees the text, so the two must agree. */
#include "base/numbers.h"
#include "json/read.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { MAX_LEVELS = 4, MAX_ITEMS = 5 };

/* A random text, and what went into it. */
typedef struct sample {
    char text[1 << 16];
    size_t length;
    nb_json_bounds needs;
    unsigned seed;
} sample;

static size_t random_below(sample *made, size_t count) {
    return (size_t)rand_r(&made->seed) % count;
}

static void put(sample *made, const char *part) {
    static const char *const spaces[] = {"", "", " ", "\r\n\t"};
    char *end = stpcpy(stpcpy(made->text + made->length, spaces[random_below(made, NB_COUNT(spaces))]), part);
    made->length = (size_t)(end - made->text);
}

static void put_value(sample *made, size_t level) {
    static const char *const strings[] = {"\"\"",      "\"[{,,,,,,,\"", "\"]}\"",        "\"\\\\\"",
                                          "\"\\\",\"", "\"\\\\\\\"[\"", "\"\xc3\xa9, \""};
    static const char *const others[] = {"0", "-1.5e+3", "true", "null", "NaN", "-Infinity"};
    made->needs.max_values++;
    if (level == MAX_LEVELS || random_below(made, 3) == 0) {
        put(made, random_below(made, 2) ? strings[random_below(made, NB_COUNT(strings))]
                                        : others[random_below(made, NB_COUNT(others))]);
        return;
    }
    bool is_object = random_below(made, 2);
    made->needs.max_depth = NB_MAX(made->needs.max_depth, level + 1);
    put(made, is_object ? "{" : "[");
    for (size_t left = random_below(made, MAX_ITEMS + 1); left > 0; left--) {
        if (is_object) {
            put(made, strings[random_below(made, NB_COUNT(strings))]);
            put(made, ":");
        }
        put_value(made, level + 1);
        put(made, left > 1 ? "," : "");
    }
    put(made, is_object ? "}" : "]");
}

/* From a copy with no room after it, so that the sanitizer sees a read past the end. */
static nb_status status_of(const char *text, size_t length, size_t max_depth, size_t max_values) {
    char *copy = malloc(length);
    assert_non_null(copy);
    memcpy(copy, text, length);
    yyjson_doc *document;
    nb_status status =
        nb_json_read_text((nb_text){copy, length}, NB_JSON_AS_PYTHON, (nb_json_bounds){max_depth, max_values},
                          &document, &(nb_json_fault){0});
    assert_true((status == NB_OK) == (document != NULL));
    yyjson_doc_free(document);
    free(copy);
    return status;
}

static void limits_are_exact(void **state) {
    (void)state;
    for (unsigned seed = 0; seed < 500; seed++) {
        sample made = {.seed = seed};
        put_value(&made, 0);
        size_t depth = made.needs.max_depth, values = made.needs.max_values;
        assert_int_equal(status_of(made.text, made.length, depth, values), NB_OK);
        assert_int_equal(status_of(made.text, made.length, depth, values - 1), NB_ERROR_LIMIT);
        if (!depth)
            continue;
        assert_int_equal(status_of(made.text, made.length, depth - 1, values), NB_ERROR_LIMIT);
        size_t cut = 1 + random_below(&made, made.length - 1);
        assert_int_equal(status_of(made.text, cut, depth, values), NB_ERROR_FORMAT);
    }
}

static void too_many_values_are_refused_unparsed(void **state) {
    (void)state;
    static const char text[] = "[1, 2, 3, \"cut at a backslash\\";
    assert_int_equal(status_of(text, strlen(text), 1, 4), NB_ERROR_LIMIT);
    assert_int_equal(status_of(text, strlen(text), 1, 5), NB_ERROR_FORMAT);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(limits_are_exact),
                                       cmocka_unit_test(too_many_values_are_refused_unparsed)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
