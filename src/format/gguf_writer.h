#ifndef NB_FORMAT_GGUF_WRITER_H
#define NB_FORMAT_GGUF_WRITER_H

#include "format/store.h"

/* Appends all that comes before the data of a GGUF file with the store's keys and tensors, where tensor i
 * is to have `types[i]` and rows of nb_trimmed_row_bytes. The caller then writes the tensors in order,
 * each padded to NB_GGUF_ALIGNMENT. */
nb_status nb_gguf_header(const nb_store *store, const nb_type *types, nb_buffer *header);

#endif
