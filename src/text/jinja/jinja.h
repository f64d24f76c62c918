/* The Jinja that chat templates use, with the settings that transformers gives it. */
#ifndef NB_TEXT_JINJA_JINJA_H
#define NB_TEXT_JINJA_JINJA_H

#include "text/tokenizer.h"
#include "json/read.h"

/* Whether a string in the variables is users' text. `key` is the nearest object key above it. */
typedef bool nb_jinja_marker(const char *key, nb_text text);

typedef struct nb_jinja_input {
    yyjson_mut_val *variables; /* an object */
    nb_jinja_marker *is_literal;
    size_t spare_bytes; /* raises the limits as that much more text in the variables would */
} nb_jinja_input;

nb_status nb_jinja_check_length(nb_text source);
/* Appends the output. Each character keeps its mark, whatever the template does with it. */
nb_status nb_jinja_render(nb_text source, nb_jinja_input input, nb_marked_text *marked);

#endif
