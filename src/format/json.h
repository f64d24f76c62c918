/* The JSON in a model's files. */
#ifndef NB_FORMAT_JSON_H
#define NB_FORMAT_JSON_H

#include "base/arena.h"
#include "json/read.h"

/* Parses an object, as Python's json module would. `name` is for messages. Free `*document` with
 * yyjson_doc_free. */
nb_status nb_json_parse(const char *name, nb_text text, yyjson_doc **document);

/* The same for the file `folder`/`name`. `*document` is NULL if the file is absent and not required. */
nb_status nb_json_read(const char *folder, const char *name, bool required, yyjson_doc **document);

typedef struct nb_json_member {
    nb_text key;
    yyjson_val *value;
} nb_json_member;

/* An object's members, sorted by key. Of repeated keys only the last is left, as in Python. Anything but an
 * object has none. */
nb_status nb_json_members(yyjson_val *object, nb_arena *arena, nb_json_member **members, size_t *count);

#endif
