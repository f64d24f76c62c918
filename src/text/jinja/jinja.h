/* The Jinja that chat templates use, with the settings that transformers gives it. */
#ifndef NB_TEXT_JINJA_JINJA_H
#define NB_TEXT_JINJA_JINJA_H

#include "format/jansson_file.h"
#include "text/tokenizer.h"

/* Whether a string in the variables is users' text. `key` is the nearest object key above it. */
typedef bool nb_jinja_marker(const char *key, nb_text text);

nb_status nb_jinja_check_length(nb_text source);
/* Appends the output. Each character keeps its mark, whatever the template does with it. */
nb_status nb_jinja_render(nb_text source, json_t *variables, nb_jinja_marker *is_literal,
                          nb_marked_text *marked);

#endif
