/* Splits an answer into its text and its calls, a token at a time. What may be the start of a call is held
 * back until that is decided. */
#ifndef NB_TEXT_CALLS_PARSER_H
#define NB_TEXT_CALLS_PARSER_H

#include "text/calls/arguments.h"

/* More than the longest head, with its name. */
enum { NB_MAX_HELD_SYMBOLS = NB_LONGEST_TOOL_NAME + 128 };

typedef struct nb_call_parser {
    const nb_call_spec *spec;
    enum { NB_BEFORE_CALLS, NB_IN_ARGUMENTS, NB_BETWEEN_CALLS, NB_AFTER_CALLS } state;
    bool has_text;
    bool has_begun; /* a marker has come, so the rest is calls */
    nb_symbol *held;
    size_t held_count;
    size_t call_count;
    char ids[NB_MAX_CALLS][NB_CALL_ID_LENGTH + 1];
    nb_arguments arguments;

    /* What the last token gave. */
    char *text;
    size_t text_length;
    nb_call_piece pieces[NB_MAX_CALLS];
    size_t piece_count;
    nb_json_output json;    /* the pieces' arguments, then the bytes of an unfinished character */
    size_t unfinished_json; /* how many those are */
} nb_call_parser;

/* Takes all the memory that it will need. The spec must outlive it. */
nb_status nb_call_parser_create(const nb_call_spec *spec, nb_arena *arena, nb_call_parser **parser);
/* Reads a token that adds these bytes, and returns the text that is now certain; with `last`, all that is
 * left. That text and the pieces are valid until the next push. A token of -1 is no marker. */
nb_text nb_call_parser_push(nb_call_parser *parser, int32_t token, nb_text bytes, bool last);

/* Before the calls: what is held back of a marker, without the line breaks before it. */
nb_symbols nb_call_parser_partial_marker(const nb_call_parser *parser);
/* Before the calls: whether pushing this would complete a marker. */
bool nb_call_parser_would_begin(nb_call_parser *parser, int32_t token, nb_text bytes);

#endif
