#ifndef NB_FORMAT_JANSSON_FILE_H
#define NB_FORMAT_JANSSON_FILE_H

#include "nibble/engine.h"

#include <jansson.h>

/* Jansson refuses NUL in keys, which vocabularies have. In such a file each NUL reads as this
 * noncharacter. */
#define NB_JSON_NUL "\uFDD0"

/* Parses an object with Jansson's `flags`, within limits and safely when memory runs out. `name` is for
 * messages. */
nb_status nb_jansson_parse(const char *name, nb_text text, size_t flags, json_t **json);

/* Reads the JSON object in `folder`/`name`, for the caller to json_decref. `*json` is NULL if the file
 * is absent and not required. */
nb_status nb_jansson_read(const char *folder, const char *name, bool required, json_t **json);

/* A list that would take several times its size if it were parsed whole. */
typedef struct nb_json_list {
    const char *key; /* with its quotes */
    nb_status (*visit)(void *user, const json_t *item);
    void *user;
} nb_json_list;

/* Reads a file that is not required. The first array under `list->key` is visited an item at a time, and
 * is empty in `*json`. */
nb_status nb_jansson_read_around(const char *folder, const char *name, const nb_json_list *list,
                                 json_t **json);

/* Empty for anything but a string. */
static inline nb_text nb_json_text(const json_t *json) {
    return (nb_text){json_is_string(json) ? json_string_value(json) : "", json_string_length(json)};
}

#endif
