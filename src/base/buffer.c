#include "base/buffer.h"

#include "base/error.h"
#include "base/meter.h"
#include "base/numbers.h"

nb_status nb_buffer_reserve(nb_buffer *buffer, size_t bytes) {
    uint64_t needed = nb_size_add(buffer->length + 1, bytes);
    if (buffer->data && needed <= buffer->capacity)
        return NB_OK;
    size_t capacity = NB_MAX(needed, 2 * buffer->capacity + 64);
    char *data = needed < SIZE_MAX / 4 ? nb_metered_realloc(buffer->data, buffer->capacity, capacity) : NULL;
    if (!data)
        return NB_FAIL_MEMORY();
    data[buffer->length] = '\0';
    buffer->data = data;
    buffer->capacity = capacity;
    return NB_OK;
}

nb_status nb_buffer_append(nb_buffer *buffer, const void *data, size_t bytes) {
    NB_TRY(nb_buffer_reserve(buffer, bytes));
    if (bytes)
        memcpy(buffer->data + buffer->length, data, bytes);
    buffer->length += bytes;
    buffer->data[buffer->length] = '\0';
    return NB_OK;
}

void nb_buffer_free(nb_buffer *buffer) {
    nb_metered_free(buffer->data, buffer->capacity);
    *buffer = (nb_buffer){0};
}
