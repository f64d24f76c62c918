/* Jansson's parser, within limits and safe when memory runs out. It needs nothing else of Nibble, so the
 * library and the command each have a copy. Calls set no message. */
#ifndef NB_JSON_GUARD_H
#define NB_JSON_GUARD_H

#include "nibble/engine.h"

#include <jansson.h>

/* Checked before Jansson sees the text, as its tree takes up to 250 bytes for a value. */
typedef struct nb_json_limits {
    size_t depth, values;
} nb_json_limits;

/* The limits that a text needs. Counting stops soon past `most_values`. */
nb_json_limits nb_json_measure(nb_text text, size_t most_values);

/* Parses one value of any kind. Fails with NB_ERROR_LIMIT, NB_ERROR_MEMORY or NB_ERROR_FORMAT. The last
 * fills in the text and the line of `error`. */
nb_status nb_json_load(nb_text text, size_t flags, nb_json_limits most, json_t **value, json_error_t *error);

/* The bytes that a list's next `count` items take, or all that it has left. They need not be valid. */
size_t nb_json_span(nb_text list, size_t count);
/* As nb_json_load, but of such a span. Gives an array. */
nb_status nb_json_load_span(nb_text span, size_t flags, nb_json_limits most, json_t **array);

#endif
