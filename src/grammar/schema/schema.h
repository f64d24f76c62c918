/* Compiles a JSON Schema to rules of a grammar. Whatever the rules match is valid. See docs/schemas.md. */
#ifndef NB_GRAMMAR_SCHEMA_SCHEMA_H
#define NB_GRAMMAR_SCHEMA_SCHEMA_H

#include "grammar/grammar.h"
#include "json/types.h"

/* How an object is written: open, then its members with commas between them, then close. A member is
 * before_key, the key, colon, the value and after_value. NULL stands for no text. */
typedef struct nb_object_syntax {
    const char *open, *close, *comma;
    const char *before_key, *colon, *after_value;
    /* Keys have no quotes, and one that the schema does not name has only letters, digits and _-.$@. Where
     * the syntax has a `quote`, that stands around a named key which is empty or holds one of ,:{}[]< */
    bool bare_keys;
    /* Only for the outermost object. If set, a member that is a string has no quotes or escapes, does not
     * hold this text, and cannot be taken for another type that the member may have. */
    const char *raw_string_end;
    const char *true_word, *false_word, *null_word; /* for its members; NULL for JSON's */
} nb_object_syntax;

/* One exact spelling of values, as a chat template writes them. Strings have the escapes of Python's
 * json.dumps with ensure_ascii off, and numbers are written as Python writes them. */
typedef struct nb_value_syntax {
    nb_object_syntax object;     /* its comma and its words serve arrays too */
    const nb_object_syntax *top; /* if the outermost object is written otherwise */
    const char *quote;           /* if set, it stands around strings, which lack it and have no escapes */
    nb_rule quote_rule;          /* if set, it is written for `quote`, which may be a token */
    bool sorted_keys;            /* named keys come in the order of Jinja's dictsort, not the schema's */
} nb_value_syntax;

typedef struct nb_schema_options {
    const nb_value_syntax *syntax; /* NULL for JSON with a little free whitespace */
    bool object_only;              /* the outermost value must be an object */
    bool closed;  /* an object that lists properties, and says nothing of other keys, has no others */
    bool lenient; /* a keyword that cannot be enforced is passed over, and so the result may be invalid */

    /* The work done so far, from 0, by schemas that share one budget. NULL for a budget of its own. */
    uint64_t *work;

    /* With raw strings: is told the types that each member of the outermost object may have. A key whose
     * `data` is NULL stands for all that are not named. A key may come more than once. */
    void (*on_member)(void *user, nb_text key, unsigned types);
    void *user;
} nb_schema_options;

/* Adds the schema in `text` to `grammar`, which may take many. A schema that is malformed or allows no value
 * gives NB_ERROR_ARGUMENT, one that cannot be enforced NB_ERROR_UNSUPPORTED, and one that is too costly
 * NB_ERROR_LIMIT. */
nb_status nb_schema_compile(nb_grammar *grammar, nb_text text, nb_schema_options options, nb_rule *rule);

#endif
