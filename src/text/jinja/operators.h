#ifndef NB_TEXT_JINJA_OPERATORS_H
#define NB_TEXT_JINJA_OPERATORS_H

#include "text/jinja/value.h"

typedef enum jinja_operation {
    JINJA_ADD,
    JINJA_SUBTRACT,
    JINJA_MULTIPLY,
    JINJA_DIVIDE,
    JINJA_FLOOR_DIVIDE,
    JINJA_MODULO,
    JINJA_POWER,
    JINJA_JOIN,
    JINJA_EQUAL,
    JINJA_UNEQUAL,
    JINJA_LESS,
    JINJA_LESS_EQUAL,
    JINJA_GREATER,
    JINJA_GREATER_EQUAL,
    JINJA_IN,
    JINJA_NOT_IN,
} jinja_operation;

jinja_value jinja_operate(jinja_run *run, jinja_operation operation, jinja_value a, jinja_value b);
/* a.b looks for a method and then an item; a[b] does it the other way round. */
jinja_value jinja_attribute(jinja_run *run, jinja_value subject, jinja_value name);
jinja_value jinja_item(jinja_run *run, jinja_value subject, jinja_value key);
/* `bounds` are the start, the stop and the step. */
jinja_value jinja_slice(jinja_run *run, jinja_value subject, const jinja_value *bounds);

#endif
