/* The Jinja that chat templates use, with the settings that transformers gives it. */
#ifndef NB_TEXT_JINJA_JINJA_H
#define NB_TEXT_JINJA_JINJA_H

#include "text/tokenizer.h"
#include "json/read.h"

/* Every string among the variables, and every key, is marked as data. Within one, each of these switches
 * gives another mark to what follows it. UTF-8 has no such bytes, so a caller's text cannot hold one. */
#define NB_AS_TEMPLATE "\375"
#define NB_AS_MESSAGE "\376"
#define NB_AS_DATA "\377"

static inline bool nb_is_switch(char byte) {
    return (uint8_t)byte >= (uint8_t)NB_AS_TEMPLATE[0];
}

typedef struct nb_jinja_input {
    yyjson_mut_val *variables; /* an object; a raw number in it is printed as it is spelled */
    size_t spare_bytes;        /* raises the limits as that much more text in the variables would */
    bool adds_anything;        /* `+` with a string on one side is `~`, where jinja2 would fail */
} nb_jinja_input;

nb_status nb_jinja_check_length(nb_text source);
/* Appends the output. Each character keeps its mark, whatever the template does with it. */
nb_status nb_jinja_render(nb_text source, nb_jinja_input input, nb_marked_text *marked);

#endif
