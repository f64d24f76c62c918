/* The calls that one reply may hold: a format as its vocabulary spells it, and the tools. */
#ifndef NB_TEXT_CALLS_SPEC_H
#define NB_TEXT_CALLS_SPEC_H

#include "text/calls/format.h"

enum { NB_MAX_CALLS = 64, NB_LONGEST_TOOL_NAME = 128, NB_MAX_CALL_MARKERS = 8 };

/* A byte, or one of these. */
typedef int32_t nb_symbol;
enum { NB_SYMBOL_NAME = -2, NB_SYMBOL_ID = -1, NB_SYMBOL_TOKEN = 256 /* plus its id */ };

typedef struct nb_symbols {
    const nb_symbol *data;
    size_t count;
} nb_symbols;

/* A way to start the first call. */
typedef struct nb_call_opening {
    nb_symbols pattern;
    size_t marker; /* after this many of its symbols, a call has begun */
    bool is_bare;  /* it counts only at the start of an answer */
} nb_call_opening;

/* An XML parameter's text does not show its type, so its schema must. */
typedef struct nb_parameter {
    const struct nb_parameter *next;
    nb_text key;    /* without data, any key that is not listed */
    unsigned types; /* NB_TYPE_ bits */
} nb_parameter;

typedef struct nb_callable {
    nb_text name;
    const nb_parameter *parameters;
} nb_callable;

typedef enum nb_call_place {
    NB_CALLS_AFTER_TEXT, /* the reply is any text, and then maybe calls */
    NB_CALLS_OR_ANSWER,  /* it is calls, or an answer that is held to a grammar */
    NB_CALLS_ONLY,
} nb_call_place;

/* The openings and `next` reach to the arguments, and take in their first `overlap` symbols. Only those show
 * where a name ends in Gemma's calls. */
typedef struct nb_call_spec {
    const nb_tokenizer *tokenizer;
    const nb_call_format *format;
    nb_call_place place;
    /* No call may come. A model that is stopped only at a marker's end would write something like it, so at
     * the start of an answer the first symbol counts as the marker. */
    bool is_barred;
    nb_value_words words;
    nb_call_opening openings[1 + NB_MAX_CALL_VARIANTS]; /* the template's own is first */
    size_t opening_count;
    nb_symbols next; /* from one call's arguments to the next one's; empty if the format has no next */
    nb_symbols last; /* from the last call's arguments to the end */
    size_t overlap;
    nb_symbols string_end;                /* in XML and in Gemma's syntax */
    int32_t markers[NB_MAX_CALL_MARKERS]; /* the special tokens in all of those */
    size_t marker_count;
    nb_callable *tools;
    size_t tool_count;
    uint64_t id_seed;
} nb_call_spec;

/* Fills in all but the seed and the tools' parameters, and copies what it keeps to `arena`. */
nb_status nb_call_spec_init(nb_call_spec *spec, const nb_tokenizer *tokenizer, const nb_tool *tools,
                            size_t tool_count, nb_call_place place, nb_arena *arena);
/* Turns text of a format into symbols, and notes its special tokens as markers. */
nb_status nb_call_spec_spell(nb_call_spec *spec, const char *text, nb_arena *arena, nb_symbols *symbols);
bool nb_call_spec_is_marker(const nb_call_spec *spec, int32_t token);
/* Letters and digits, with no NUL after them. */
void nb_call_id(const nb_call_spec *spec, size_t index, char id[NB_CALL_ID_LENGTH]);

typedef enum nb_call_match { NB_MATCHES_NOT, NB_MATCHES_SO_FAR, NB_MATCHES_WHOLE } nb_call_match;

/* Whether `text` starts with `pattern`, or could come to. If it does, `*tool` is the one that it names. */
nb_call_match nb_call_spec_match(const nb_call_spec *spec, nb_symbols pattern, nb_symbols text, size_t *tool);

static inline nb_symbols nb_symbols_from(nb_symbols symbols, size_t start) {
    return (nb_symbols){symbols.data + start, symbols.count - start};
}

#endif
