/* Turns a call's arguments into JSON as they come. The grammar has seen to their form: for any other input
 * the output is of no use, but stays within its bounds. */
#ifndef NB_TEXT_CALLS_ARGUMENTS_H
#define NB_TEXT_CALLS_ARGUMENTS_H

#include "text/calls/spec.h"

/* A word is a key, or a value that may yet prove to be a number, a boolean or null. */
enum { NB_LONGEST_WORD = 512 };
/* A run of symbols adds at most NB_JSON_PER_SYMBOL bytes for each, and NB_JSON_HELD for those before it. */
enum { NB_JSON_PER_SYMBOL = 16, NB_JSON_HELD = 6 * (NB_LONGEST_WORD + 16) };

/* The caller has made room. */
typedef struct nb_json_output {
    char *data;
    size_t length;
} nb_json_output;

/* Zeroed but for the first three fields, it is at the start. */
typedef struct nb_arguments {
    const nb_call_spec *spec;
    const nb_callable *tool;
    nb_json_output *output;
    enum { NB_IN_STRUCTURE, NB_IN_KEY, NB_IN_WORD, NB_IN_STRING, NB_IN_ESCAPE, NB_IN_JSON } state;
    size_t depth;   /* of open brackets */
    size_t matched; /* symbols of the delimiter that may be coming */
    unsigned types; /* that the XML parameter in hand may have */
    char word[NB_LONGEST_WORD + 1];
    size_t word_length;
    bool word_overflowed; /* so it is being written as a string */
} nb_arguments;

/* Returns whether this symbol was their last. */
bool nb_arguments_push(nb_arguments *arguments, nb_symbol symbol);

#endif
