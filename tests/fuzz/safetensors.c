/* A checkpoint's safetensors files, index and config.json, through to a generated token. */
#include "../c/uses.h"
#include "support.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    unpack(data, size);
    succeeded(use_inspect(in_folder("a.safetensors"), &(uint64_t){0}));
    use_model(".");
    return 0;
}
