/* Values as text, as Python's str and json.dumps write them. */
#ifndef NB_TEXT_JINJA_PRINT_H
#define NB_TEXT_JINJA_PRINT_H

#include "text/jinja/value.h"

typedef struct jinja_style {
    bool json;
    bool ascii;
    bool sort_keys;
    jinja_value indent; /* a string; undefined for one line */
    jinja_value comma;
    jinja_value colon;
} jinja_style;

jinja_value jinja_format(jinja_run *run, jinja_value value, const jinja_style *style);
jinja_value jinja_string(jinja_run *run, jinja_value value);

#endif
