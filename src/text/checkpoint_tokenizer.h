#ifndef NB_TEXT_CHECKPOINT_TOKENIZER_H
#define NB_TEXT_CHECKPOINT_TOKENIZER_H

#include "format/metadata.h"

/* Adds "tokenizer." keys for a checkpoint's tokenizer, chat template and end-of-turn tokens. A folder
 * with no tokenizer adds none, and one that we cannot use adds the reason, which nb_tokenizer_create
 * then reports: such a model still takes ids. The tokens are fitted to the `rows` of the model's embedding,
 * unless that is 0. */
nb_status nb_read_checkpoint_tokenizer(const char *folder, size_t rows, nb_metadata *metadata);

#endif
