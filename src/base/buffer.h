/* A growing run of bytes, also used for arrays. A zeroed nb_buffer is empty and ready. */
#ifndef NB_BASE_BUFFER_H
#define NB_BASE_BUFFER_H

#include "nibble/kernels.h"

typedef struct nb_buffer {
    char *data; /* from malloc; a NUL follows the last byte appended */
    size_t length;
    size_t capacity;
} nb_buffer;

/* After this, appending up to `bytes` more allocates nothing. */
nb_status nb_buffer_reserve(nb_buffer *buffer, size_t bytes);
nb_status nb_buffer_append(nb_buffer *buffer, const void *data, size_t bytes);
void nb_buffer_free(nb_buffer *buffer);

#endif
