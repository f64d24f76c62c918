/* Builds a grammar out of rules. A rule stands for a set of texts, all valid UTF-8, and is a small number
 * that may be used any number of times. Building the same rule twice gives the same number.
 *
 * There is no lexer: rules mean just what they say, and may be ambiguous. A rule is regular if no
 * nb_rule_declare is inside it.
 *
 * A call that fails gives NB_RULE_NOTHING, as do all after it. So build freely, and ask nb_grammar_status at
 * the end and in long loops. */
#ifndef NB_GRAMMAR_GRAMMAR_H
#define NB_GRAMMAR_GRAMMAR_H

#include "nibble/engine.h"

typedef struct nb_grammar nb_grammar;
typedef uint32_t nb_rule;

enum {
    NB_RULE_NOTHING, /* matches no text. A regular rule that matches none is always this one. */
    NB_RULE_EMPTY,   /* matches the empty text */
};

#define NB_UNBOUNDED UINT32_MAX
enum { NB_LAST_CODE_POINT = 0x10ffff };

/* From `first` to `last`, both included. */
typedef struct nb_code_range {
    uint32_t first, last;
} nb_code_range;

/* How a character is written. The forms for JSON are those between a string's quotes. */
typedef enum nb_spelling {
    NB_SPELL_UTF8,
    NB_SPELL_JSON,     /* one form each: itself if JSON allows, else a short escape, else as in \u001f */
    NB_SPELL_JSON_ANY, /* every form: also \/, \u in either case, and surrogate pairs */
} nb_spelling;

nb_status nb_grammar_create(nb_grammar **result);
void nb_grammar_free(nb_grammar *grammar);
/* The first failure, with its message set again: NB_ERROR_LIMIT if the grammar is too large or too hard. */
nb_status nb_grammar_status(const nb_grammar *grammar);

/* These very bytes, which must be valid UTF-8. */
nb_rule nb_rule_literal(nb_grammar *grammar, const char *text);
/* The characters of `text`, each spelled so. */
nb_rule nb_rule_text(nb_grammar *grammar, nb_text text, nb_spelling spelling);
/* One character from any of the ranges, which may overlap and be in any order. Never a lone surrogate. */
nb_rule nb_rule_class(nb_grammar *grammar, const nb_code_range *ranges, size_t count, nb_spelling spelling);
nb_rule nb_rule_any_character(nb_grammar *grammar, nb_spelling spelling);
/* A control or user-defined token. Once it is named here, used or not, it never counts as text. */
nb_rule nb_rule_token(nb_grammar *grammar, int32_t token);

nb_rule nb_rule_sequence(nb_grammar *grammar, const nb_rule *rules, size_t count);
nb_rule nb_rule_choice(nb_grammar *grammar, const nb_rule *rules, size_t count);
/* From `min` to `max` times; `max` may be NB_UNBOUNDED. The counts cost nothing, whatever their size. */
nb_rule nb_rule_repeat(nb_grammar *grammar, nb_rule rule, uint32_t min, uint32_t max);

#define NB_RULE_LIST(...) (const nb_rule[]){__VA_ARGS__}, sizeof((nb_rule[]){__VA_ARGS__}) / sizeof(nb_rule)
#define NB_SEQUENCE(grammar, ...) nb_rule_sequence(grammar, NB_RULE_LIST(__VA_ARGS__))
#define NB_CHOICE(grammar, ...) nb_rule_choice(grammar, NB_RULE_LIST(__VA_ARGS__))

static inline nb_rule nb_rule_optional(nb_grammar *grammar, nb_rule rule) {
    return nb_rule_repeat(grammar, rule, 0, 1);
}

/* For recursion: a rule to use now and define later, once. It must not be able to start with itself, but as
 * a plain alternative of itself. If it has no finite text, or is never defined, it matches nothing. */
nb_rule nb_rule_declare(nb_grammar *grammar);
void nb_rule_define(nb_grammar *grammar, nb_rule declared, nb_rule rule);

/* These two take regular rules of one spelling, without tokens. They compare bytes, so mind that
 * NB_SPELL_JSON_ANY has several forms of a text.
 * They nest up to 64 deep, so exclude one choice of many texts, and not each text in turn. */
nb_rule nb_rule_both(nb_grammar *grammar, nb_rule first, nb_rule second);
nb_rule nb_rule_except(nb_grammar *grammar, nb_rule rule, nb_rule excluded);

/* Texts of digits, "-" and at most one ".", whose value is a whole multiple of divisor / 10^decimals. It is
 * lax about their form, so give it to nb_rule_both with a rule for numbers. `decimals` is at most 18. */
nb_rule nb_rule_multiple_of(nb_grammar *grammar, uint32_t divisor, uint32_t decimals);
/* Any text that does not hold `marker`. */
nb_rule nb_rule_text_without(nb_grammar *grammar, nb_text marker);

/* Whether a regular rule matches all of these bytes. */
bool nb_rule_matches(nb_grammar *grammar, nb_rule rule, nb_text text);

typedef enum nb_regex_kind {
    NB_REGEX_WHOLE,       /* a user's: it must match the whole text */
    NB_REGEX_SEARCH,      /* JSON Schema's "pattern": any text that holds a match */
    NB_REGEX_SEARCH_WIDE, /* the same, but where engines disagree on a class it takes all, to be excluded */
} nb_regex_kind;

/* A regular rule. Fails with NB_ERROR_ARGUMENT for bad syntax, and with NB_ERROR_UNSUPPORTED, naming the
 * construct, for what cannot be enforced. Neither spoils the grammar. */
nb_status nb_rule_regex(nb_grammar *grammar, nb_text pattern, nb_regex_kind kind, nb_spelling spelling,
                        nb_rule *rule);

#endif
