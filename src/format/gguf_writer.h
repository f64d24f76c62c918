#ifndef NB_FORMAT_GGUF_WRITER_H
#define NB_FORMAT_GGUF_WRITER_H

#include "format/store.h"

/* A tensor to be written, with rows of nb_trimmed_row_bytes. */
typedef struct nb_gguf_entry {
    const char *name;
    nb_type type; /* or NB_GGUF_I8 */
    uint32_t rank;
    uint64_t shape[NB_MAX_RANK];
    uint64_t offset; /* in the file; nb_gguf_header sets these two */
    uint64_t bytes;
} nb_gguf_entry;

/* Fills an empty buffer with the start of a GGUF file, leaving out the keys that told how the source was laid
 * out. What the header and the tensors do not cover must be zeros. */
nb_status nb_gguf_header(const nb_metadata *metadata, nb_gguf_entry *entries, size_t count, nb_buffer *header,
                         uint64_t *file_bytes);

#endif
