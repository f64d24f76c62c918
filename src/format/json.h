#ifndef NB_FORMAT_JSON_H
#define NB_FORMAT_JSON_H

#include "nibble/engine.h"

#include <jansson.h>

/* Jansson refuses NUL in keys, which vocabularies have. In such a file each NUL reads as this
 * noncharacter. */
#define NB_JSON_NUL "\uFDD0"

/* Reads the JSON object in `folder`/`name`, for the caller to json_decref. `*json` is NULL if the file
 * is absent and not required. */
nb_status nb_json_read(const char *folder, const char *name, bool required, json_t **json);

/* Empty for anything but a string. */
static inline nb_text nb_json_text(const json_t *json) {
    return (nb_text){json_is_string(json) ? json_string_value(json) : "", json_string_length(json)};
}

#endif
