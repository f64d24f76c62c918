/* A regular expression, a line break, and bytes that steer a walk through the texts that it matches. */
#include "grammar/matcher.h"
#include "support.h"
#include "text/unicode.h"

#include <string.h>

enum { MAX_STEPS = 32 };

/* Takes the first byte from `byte` on that is allowed. NB_ERROR_ARGUMENT if none is. */
static nb_status take_any(nb_matcher *matcher, uint8_t *byte) {
    nb_status status = NB_ERROR_ARGUMENT;
    for (int tries = 0; tries < 256 && status == NB_ERROR_ARGUMENT; tries++) {
        *byte += tries > 0;
        status = nb_matcher_take_bytes(matcher, (nb_text){(const char *)byte, 1});
    }
    return status;
}

static void walk(nb_matcher *matcher, nb_text steering) {
    uint8_t text[MAX_STEPS];
    for (size_t i = 0; i < steering.length && i < MAX_STEPS; i++) {
        bool may_end = nb_matcher_may_end(matcher);
        expect(!may_end || nb_utf8_check((nb_text){(const char *)text, i}) == NB_OK, "valid UTF-8");
        text[i] = (uint8_t)steering.data[i];
        nb_status status = take_any(matcher, &text[i]);
        expect(may_end || status != NB_ERROR_ARGUMENT, "no dead end");
        if (!succeeded(status))
            return;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    nb_text input = {(const char *)data, size};
    const char *line_end = memchr(data, '\n', size);
    size_t length = line_end ? (size_t)(line_end - input.data) : size;
    nb_regex_kind kind = size % 2 ? NB_REGEX_SEARCH : NB_REGEX_WHOLE;
    nb_spelling spelling = size / 2 % (NB_SPELL_JSON_ANY + 1);
    nb_grammar *grammar;
    nb_matcher *matcher = NULL;
    nb_rule rule;
    expect(nb_grammar_create(&grammar) == NB_OK, "a grammar");
    if (!succeeded(nb_rule_regex(grammar, nb_text_part(input, 0, length), kind, spelling, &rule)))
        nb_grammar_free(grammar);
    else if (succeeded(nb_matcher_create(grammar, rule, NULL, &matcher)))
        walk(matcher, nb_text_part(input, length, size));
    nb_matcher_free(matcher);
    return 0;
}
