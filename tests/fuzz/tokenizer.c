/* The tokenizer of a checkpoint or a GGUF file, used on the input's preamble and on a chat. */
#include "../c/uses.h"
#include "support.h"

#include <fnmatch.h>
#include <unistd.h>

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
    nb_tokenizer_close(tokenizer);
    return 0;
}
