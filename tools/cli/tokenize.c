#include "common/prompt.h"

#include <stdlib.h>

static bool plain;

static const option options[] = {
    {"--no-parse-special", OPTION_SWITCH, &plain,
     "read <|im_end|> and the like as text, not as control tokens"},
    {0},
};

static bool print_ids(const int32_t *ids, size_t count) {
    yyjson_mut_doc *json = new_json();
    yyjson_mut_doc_set_root(json, json_of_ids(json, ids, count));
    return print_json(json);
}

static outcome tokenize(char **arguments, size_t count) {
    (void)count;
    char *path = NULL, *text = NULL;
    nb_tokenizer *tokenizer = NULL;
    int32_t *ids = NULL;
    size_t length, id_count;
    bool done = resolve_model(arguments[0], NB_FOR_TOKENIZER, false, &path) &&
                check(nb_tokenizer_open(path, &tokenizer)) && read_input(&text, &length) &&
                check(nb_tokenize(tokenizer, (nb_text){text, length}, plain ? 0 : NB_TOKENIZE_PARSE_SPECIAL,
                                  &ids, &id_count)) &&
                print_ids(ids, id_count);
    nb_free(ids);
    nb_tokenizer_close(tokenizer);
    free(text);
    nb_free(path);
    return done ? DONE : FAILED;
}

const command tokenize_command = {
    .name = "tokenize",
    .arguments = "MODEL",
    .min_arguments = 1,
    .max_arguments = 1,
    .summary = "Turn the text on stdin into a JSON array of ids, with no token added",
    .example = "printf 'Hello world' | nibble tokenize HuggingFaceTB/SmolLM2-135M-Instruct",
    .options = options,
    .run = tokenize,
};
