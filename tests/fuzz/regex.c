/* A regular expression, a line break, and bytes that steer a walk through the texts that it matches. */
#include "walk.h"

#include <string.h>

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
        walk_grammar(matcher, nb_text_part(input, length, size), is_text);
    nb_matcher_free(matcher);
    return 0;
}
