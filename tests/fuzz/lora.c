/* A PEFT or GGUF adapter, through its merging into a checkpoint to a generated token. */
#include "support.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    unpack(data, size);
    use_adapter("lora");
    use_adapter("lora/adapter.gguf");
    return 0;
}
