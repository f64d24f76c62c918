/* A JSON Schema, a line break, and bytes that steer a walk through the texts that it allows. */
#include "grammar/schema/schema.h"
#include "walk.h"
#include "json/read.h"

#include <string.h>

static const nb_object_syntax tags = {.close = "</f>",
                                      .before_key = "<p=",
                                      .colon = ">",
                                      .after_value = "</p>",
                                      .bare_keys = true,
                                      .raw_string_end = "</p>",
                                      .null_word = "None"};

/* The first is JSON. */
static const nb_value_syntax syntaxes[] = {
    {.object = {"{", "}", ", ", .colon = ": "}},
    {.object = {"{", "}", ", ", .colon = ": "}, .top = &tags},
    {.object = {"{", "}", ",", .colon = ":", .bare_keys = true}, .quote = "<q>", .sorted_keys = true},
};

static bool is_json(nb_text text) {
    yyjson_doc *document = yyjson_read(text.data, text.length, 0);
    yyjson_doc_free(document);
    return document;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    nb_text input = {(const char *)data, size};
    const char *line_end = memchr(data, '\n', size);
    size_t length = line_end ? (size_t)(line_end - input.data) : size;
    size_t style = size % 4;
    nb_schema_options options = {.syntax = style ? &syntaxes[style - 1] : NULL,
                                 .object_only = style > 1,
                                 .closed = size / 4 % 2,
                                 .lenient = size / 8 % 2};
    nb_grammar *grammar;
    nb_matcher *matcher = NULL;
    nb_rule rule;
    expect(nb_grammar_create(&grammar) == NB_OK, "a grammar");
    if (!succeeded(nb_schema_compile(grammar, nb_text_part(input, 0, length), options, &rule)))
        nb_grammar_free(grammar);
    else if (succeeded(nb_matcher_create(grammar, rule, NULL, &matcher)))
        walk_grammar(matcher, nb_text_part(input, length, size), style < 2 ? is_json : is_text);
    nb_matcher_free(matcher);
    return 0;
}
