/* Merges a LoRA adapter into a store that has GGUF's names, so that one path serves every kind of base. The
 * matrices that it changes become computed tensors. */
#ifndef NB_MODEL_LORA_LORA_H
#define NB_MODEL_LORA_LORA_H

#include "format/store.h"

/* `path` is a PEFT folder or a GGUF adapter, whose files join the store's. A changed matrix gets `type`,
 * which is F32, F16 or Q8_0, or a finer one where that would round the change away. */
nb_status nb_lora_merge(const char *path, nb_type type, nb_store *store);

#endif
