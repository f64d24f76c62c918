#ifndef NB_TEXT_CHECKPOINT_TEMPLATE_H
#define NB_TEXT_CHECKPOINT_TEMPLATE_H

#include "text/checkpoint_files.h"

/* Adds the keys for a checkpoint's chat template, if it has one, and for the tokens that the template may
 * name. */
nb_status nb_write_chat_template(const char *folder, const nb_tokenizer_files *files, nb_metadata *metadata);

#endif
