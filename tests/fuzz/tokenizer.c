/* The tokenizer of a checkpoint or a GGUF file, used on the input's preamble and on chats. A preamble that is
 * JSON is also rendered as a prompt. */
#include "../c/json_prompt.h"
#include "../c/uses.h"
#include "engine/prompt.h"
#include "support.h"
#include "text/unicode.h"

#include <fnmatch.h>
#include <unistd.h>

static void render_prompt(const nb_tokenizer *tokenizer, nb_text json) {
    yyjson_doc *document = yyjson_read(json.data, json.length, YYJSON_READ_ALLOW_INVALID_UNICODE);
    nb_arena arena = {0};
    nb_prompt prompt = read_prompt(yyjson_doc_get_root(document), &arena);
    nb_prompt_text text = {.tokenizer = tokenizer};
    if (succeeded(nb_prompt_write(&prompt, &text))) {
        nb_text rendered = nb_buffer_text(&text.marked.text);
        expect(nb_utf8_check(rendered) == NB_OK && text.marked.is_literal.length == rendered.length,
               "UTF-8 with a mark for each byte");
        succeeded(nb_prompt_encode(&text));
    }
    nb_prompt_text_free(&text);
    nb_arena_free(&arena);
    yyjson_doc_free(document);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    nb_text text = unpack(data, size);
    bool is_gguf = access(in_folder("model.gguf"), F_OK) == 0;
    nb_tokenizer *tokenizer;
    if (!succeeded(nb_tokenizer_open(in_folder(is_gguf ? "model.gguf" : "."), &tokenizer)))
        return 0;
    nb_status status = use_tokenizer(tokenizer, text, &(uint64_t){0});
    /* From the message's start, as a template's error may quote any text. */
    expect(fnmatch("token * is outside the vocabulary*", nb_error_message(), 0) != 0,
           "ids that the tokenizer has");
    succeeded(status);
    render_prompt(tokenizer, text);
    nb_tokenizer_close(tokenizer);
    return 0;
}
