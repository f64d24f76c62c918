/* Building and searching strings. Marks are copied, and never compared. */
#ifndef NB_TEXT_JINJA_STRINGS_H
#define NB_TEXT_JINJA_STRINGS_H

#include "text/jinja/value.h"
#include "text/tokenizer.h"

static inline uint32_t jinja_code(jinja_value string, size_t index) {
    return string.chars[index] & ~JINJA_LITERAL;
}

static inline nb_mark jinja_mark(jinja_value string, size_t index) {
    return (nb_mark)(string.chars[index] >> JINJA_MARK_SHIFT);
}

jinja_value jinja_from_utf8(jinja_run *run, nb_text text, nb_mark mark);
/* The same for a string among the variables, which may have switches: see jinja.h. */
jinja_value jinja_from_switched(jinja_run *run, nb_text text);
/* NUL-terminated. */
nb_text jinja_utf8(jinja_run *run, jinja_value string);

void jinja_put(jinja_run *run, jinja_vector *text, jinja_value string);
void jinja_put_char(jinja_run *run, jinja_vector *text, jinja_char character);
void jinja_put_ascii(jinja_run *run, jinja_vector *text, const char *ascii);
jinja_value jinja_concatenate(jinja_run *run, jinja_value a, jinja_value b);

bool jinja_is_space(uint32_t code);
/* Whether the string is `ascii`, or has it at `index`. */
bool jinja_spells(jinja_value string, const char *ascii);
bool jinja_has_at(jinja_value string, size_t index, const char *ascii);
/* The first place from `start` on, or with `backward` the last, where `part` is found. -1 if none. */
int64_t jinja_search(jinja_run *run, jinja_value string, jinja_value part, size_t start, bool backward);

enum { JINJA_LEFT = 1, JINJA_RIGHT = 2, JINJA_BOTH = 3 };
/* Strips white space unless `characters` is given. */
jinja_value jinja_strip(jinja_run *run, jinja_value string, jinja_value characters, int sides);
jinja_value jinja_lines(jinja_run *run, jinja_value string);

#endif
