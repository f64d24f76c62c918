/* Reads JSON with yyjson, within limits. It needs nothing else of Nibble, so the library and the command each
 * have a copy. Calls set no message. */
#ifndef NB_JSON_READ_H
#define NB_JSON_READ_H

#include "nibble/engine.h"

#include <yyjson.h>

/* What Python's json module writes beyond the standard: NaN and Infinity. Integers past 64 bits need no flag,
 * and become reals. */
#define NB_JSON_AS_PYTHON YYJSON_READ_ALLOW_INF_AND_NAN

typedef struct nb_json_bounds {
    size_t max_depth;  /* of lists and objects inside each other */
    size_t max_values; /* at all depths, not counting keys */
} nb_json_bounds;

typedef struct nb_json_fault {
    const char *cause; /* a constant string */
    size_t line;       /* from 1 */
} nb_json_fault;

/* Parses one value of any kind, after a BOM if there is one. Fails with NB_ERROR_LIMIT, NB_ERROR_MEMORY or
 * NB_ERROR_FORMAT, and the last fills in `fault`. The document does not point into `text`; free it with
 * yyjson_doc_free. */
nb_status nb_json_read_text(nb_text text, yyjson_read_flag flags, nb_json_bounds bounds,
                            yyjson_doc **document, nb_json_fault *fault);

/* A text that was cut inside an emoji has half a surrogate pair, which JSON allows and yyjson does not. This
 * turns each such escape into that of U+FFFD, and returns whether there was one. */
bool nb_json_mend_surrogates(char *text, size_t length);

/* An object's value for a key, or NULL. Of repeated keys it takes the last, as Python and JavaScript do,
 * where yyjson_obj_get takes the first. It reads every key, so do not call it for each of a large object's.
 */
yyjson_val *nb_json_get(yyjson_val *object, const char *key);

/* Empty for anything but a string. A NUL follows the text, and may be inside it too. */
static inline nb_text nb_json_string(yyjson_val *value) {
    const char *text = yyjson_get_str(value);
    return text ? (nb_text){text, yyjson_get_len(value)} : (nb_text){"", 0};
}

#endif
