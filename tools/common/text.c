/* Text in memory, and reading it in. */
#include "common.h"

#include <errno.h>
#include <stdlib.h>

enum { MAX_JSON_DEPTH = 512, MAX_JSON_VALUES = 1 << 20 };

void buffer_append(text_buffer *buffer, nb_text text) {
    size_t length = buffer->length + text.length;
    if (length >= buffer->capacity) {
        buffer->capacity = length + length / 2 + 64;
        buffer->data = allocated(realloc(buffer->data, buffer->capacity));
    }
    if (text.length)
        memcpy(buffer->data + buffer->length, text.data, text.length);
    buffer->length = length;
    buffer->data[length] = '\0';
}

void buffer_cut(text_buffer *buffer, size_t length) {
    buffer->length = length;
    buffer_append(buffer, text_of(""));
}

bool is_blank_text(nb_text text) {
    for (size_t i = 0; i < text.length; i++)
        if (!text.data[i] || !strchr(" \t\r\n", text.data[i]))
            return false;
    return true;
}

bool read_stream(FILE *file, const char *name, size_t max_mib, char **data, size_t *length) {
    size_t max_bytes = max_mib << 20;
    *data = NULL;
    *length = 0;
    for (size_t room = 0; *length == room && room <= max_bytes;) {
        room = 2 * room + BUFSIZ < max_bytes ? 2 * room + BUFSIZ : max_bytes + 1;
        *data = allocated(realloc(*data, room + 1));
        *length += fread(*data + *length, 1, room - *length, file);
    }
    (*data)[*length] = '\0';
    if (*length > max_bytes)
        return fail("%s is longer than %zu MiB", name, max_mib);
    if (ferror(file))
        return fail("cannot read %s: %s", name, strerror(errno));
    nb_text text = without_bom((nb_text){*data, *length});
    memmove(*data, text.data, text.length + 1);
    *length = text.length;
    return true;
}

bool read_json_text(nb_text text, const char *name, yyjson_doc **document) {
    *document = NULL;
    nb_json_fault fault;
    nb_json_bounds bounds = {MAX_JSON_DEPTH, MAX_JSON_VALUES};
    nb_status status = nb_json_read_text(text, NB_JSON_AS_PYTHON, bounds, document, &fault);
    if (status == NB_ERROR_FORMAT)
        return fail("%s is not JSON: %s, in line %zu", name, fault.cause, fault.line);
    if (status == NB_ERROR_LIMIT)
        return fail("%s has more than %d values, or %d levels", name, MAX_JSON_VALUES, MAX_JSON_DEPTH);
    return status == NB_OK || fail("out of memory");
}
