/* A GGUF file or two shards, from the container to a generated token. */
#include "support.h"

#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    unpack(data, size);
    bool single = access(in_folder("model.gguf"), F_OK) == 0;
    use_model(single ? "model.gguf" : "model-00001-of-00002.gguf");
    return 0;
}
