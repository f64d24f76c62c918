/* The state of reading a regular expression, for the files of this folder.
 *
 * Engines disagree on classes: \w is ASCII to ECMAScript and PCRE, and all of Unicode's letters to Python.
 * So each class is worked out both ways, and a text must match in both, whoever checks it afterwards. */
#ifndef NB_GRAMMAR_REGEX_READER_H
#define NB_GRAMMAR_REGEX_READER_H

#include "grammar/ranges.h"

typedef enum nb_reading { NB_READ_ASCII, NB_READ_UNICODE, NB_READINGS } nb_reading;

typedef struct nb_regex_flags {
    bool ignores_case;
    bool dot_takes_all;
    bool is_negated; /* within a negative lookahead, where to be safe is to match more */
} nb_regex_flags;

typedef struct nb_regex_reader {
    nb_grammar *grammar;
    nb_text pattern;
    size_t at;
    nb_regex_kind kind;
    nb_spelling spelling;
    nb_regex_flags flags;
    nb_ranges codes[NB_READINGS], scratch; /* of the class in hand */
} nb_regex_reader;

/* These give the status, and say where in the pattern it is. */
nb_status nb_regex_malformed(const nb_regex_reader *reader, const char *fault);
nb_status nb_regex_refuse(const nb_regex_reader *reader, const char *construct);

/* -1 at the end. */
static inline int nb_regex_peek(const nb_regex_reader *reader) {
    return reader->at < reader->pattern.length ? (uint8_t)reader->pattern.data[reader->at] : -1;
}

/* Moves past `text` if it is next. */
bool nb_regex_skip(nb_regex_reader *reader, const char *text);
/* Reads a character, a dot, an escape or a class in brackets. */
nb_status nb_regex_read_class(nb_regex_reader *reader, nb_rule *rule);

/* properties.c. `name` is that of \p{name}; false if it is unknown. */
bool nb_add_property(nb_grammar *grammar, nb_ranges *ranges, nb_text name);
/* Adds each character's other cases. */
void nb_add_other_cases(nb_grammar *grammar, nb_ranges *ranges, nb_reading reading);

#endif
