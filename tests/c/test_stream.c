#include "base/numbers.h"
#include "engine/generate/stream.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>

#include <cmocka.h>

#define UNKNOWN "\xef\xbf\xbd"

/* `pushes` and `pieces` are split by '|'. The last push ends the stream. */
static void check(const char *stop, const char *other_stop, const char *pushes, const char *pieces) {
    const char *stops[] = {stop, other_stop};
    nb_arena arena = {0};
    nb_stream stream;
    assert_int_equal(nb_stream_init(&stream, stops, !!stop + !!other_stop, strlen(pushes), &arena), NB_OK);
    char got[256] = "";
    for (bool last = false; !last && !stream.met.data;) {
        size_t length = strcspn(pushes, "|"), used = strlen(got);
        last = !pushes[length];
        nb_text piece = nb_stream_push(&stream, (nb_text){pushes, length}, last);
        snprintf(got + used, sizeof got - used, "%.*s%s", (int)piece.length, piece.data,
                 last || stream.met.data ? "" : "|");
        pushes += length + 1;
    }
    assert_string_equal(got, pieces);
    nb_arena_free(&arena);
}

static void characters_come_whole(void **state) {
    (void)state;
    check(NULL, NULL, "a\xf0|\x9f|\x98|\x80z", "a|||\xf0\x9f\x98\x80z");
    check(NULL, NULL, "\xf0|\x9f", "|" UNKNOWN);
    check(NULL, NULL, "\xf0\x9f|z", "|" UNKNOWN "z");
    check(NULL, NULL, "\xe0|\xa0\x80|\xf4|\x8f\xbf\xbf", "|\xe0\xa0\x80||\xf4\x8f\xbf\xbf");
    check(NULL, NULL, "\xe2\x82|\xc3\xa9", "|" UNKNOWN "\xc3\xa9");
}

static void what_is_not_utf8_is_replaced(void **state) {
    (void)state;
    check(NULL, NULL, "\x80|\xff|z", UNKNOWN "|" UNKNOWN "|z");
    check(NULL, NULL, "\xc0\xaf", UNKNOWN UNKNOWN);             /* too long a form */
    check(NULL, NULL, "\xed\xa0\x80", UNKNOWN UNKNOWN UNKNOWN); /* a surrogate */
    check(NULL, NULL, "\xf4\x90", UNKNOWN UNKNOWN);             /* past U+10FFFF */
}

static void text_ends_before_a_stop_string(void **state) {
    (void)state;
    check("END", NULL, "EN|D|more", "|");
    check("\n", NULL, "?\n|more", "?");
    check("END", NULL, "EN", "EN");
    check("END", NULL, "EN|EN|T|END", "|EN|ENT|");
    check("aab", NULL, "a|a|a|b", "||a|");
    check("\xc3\xa9", NULL, "x\xc3|\xa8\xc3|\xa9y", "x|\xc3\xa8|");
    check("abc", "bc", "xabcd", "x");
    check("abc", "b", "abc", "a");
    check("abc", "b", "a|b|c", "|a");
}

static void bad_stop_strings_are_refused(void **state) {
    (void)state;
    char long_stop[NB_LONGEST_STOP + 2] = "";
    memset(long_stop, 'x', NB_LONGEST_STOP + 1);
    const char *stops[] = {"", NULL, "\xc3", long_stop};
    nb_arena arena = {0};
    nb_stream stream;
    for (size_t i = 0; i < NB_COUNT(stops); i++)
        assert_int_not_equal(nb_stream_init(&stream, &stops[i], 1, 8, &arena), NB_OK);
    assert_int_equal(nb_stream_init(&stream, stops, NB_MAX_STOPS + 1, 8, &arena), NB_ERROR_LIMIT);
    nb_arena_free(&arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(characters_come_whole),
        cmocka_unit_test(what_is_not_utf8_is_replaced),
        cmocka_unit_test(text_ends_before_a_stop_string),
        cmocka_unit_test(bad_stop_strings_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
