/* The tree of a template, and its parser. */
#ifndef NB_TEXT_JINJA_SYNTAX_H
#define NB_TEXT_JINJA_SYNTAX_H

#include "text/jinja/lexer.h"
#include "text/jinja/operators.h"

/* In the comments, a field in brackets may be NULL. */
typedef enum jinja_node_kind {
    JINJA_NODE_CONSTANT,  /* value */
    JINJA_NODE_NAME,      /* value */
    JINJA_NODE_LIST,      /* items */
    JINJA_NODE_TUPLE,     /* items */
    JINJA_NODE_DICT,      /* items: a key, its value, a key, ... */
    JINJA_NODE_ATTRIBUTE, /* left.value */
    JINJA_NODE_ITEM,      /* left[right] */
    JINJA_NODE_SLICE,     /* left[right], where right is a tuple of start, stop and step */
    JINJA_NODE_CALL,      /* left(items) */
    JINJA_NODE_KEYWORD,   /* value=[left], among arguments or parameters */
    JINJA_NODE_FILTER,    /* left | value(items) */
    JINJA_NODE_TEST,      /* left is value(items) */
    JINJA_NODE_NOT,       /* not left */
    JINJA_NODE_AND,       /* left and right */
    JINJA_NODE_OR,        /* left or right */
    JINJA_NODE_BINARY,    /* left operation right */
    JINJA_NODE_CHAIN,     /* left, then items, each with an operation and a right: a < b < c */
    JINJA_NODE_CHOICE,    /* left if test else [right] */
    JINJA_NODE_CAPTURE,   /* the output of the statements in [items] */

    JINJA_NODE_OUTPUT, /* {{ left }} */
    JINJA_NODE_IF,     /* if [test]: [items]; [right] is the next branch */
    JINJA_NODE_FOR,    /* for left in right if [test]: [items] else [otherwise] */
    JINJA_NODE_SET,    /* set left = right */
    JINJA_NODE_MACRO,  /* macro value(items): left, a capture */
    JINJA_NODE_BREAK,
    JINJA_NODE_CONTINUE,
} jinja_node_kind;

typedef struct jinja_node {
    jinja_node_kind kind;
    jinja_operation operation;
    uint32_t line;
    jinja_value value;
    struct jinja_node *left;
    struct jinja_node *right;
    struct jinja_node *test;
    struct jinja_node *items;
    struct jinja_node *otherwise;
    struct jinja_node *next; /* in a list of items */
} jinja_node;

/* The template's statements. */
const jinja_node *jinja_parse(jinja_run *run, nb_text source);

/* The rest is shared by the parser's two files. */

typedef struct jinja_parser {
    jinja_run *run;
    const jinja_token *token;
    bool in_loop;
} jinja_parser;

jinja_node *jinja_new_node(jinja_parser *in, jinja_node_kind kind, jinja_node *left);
/* These are about a name or a symbol. */
bool jinja_sees(const jinja_parser *in, const char *word);
bool jinja_takes(jinja_parser *in, const char *word);
void jinja_needs(jinja_parser *in, const char *word);
jinja_value jinja_parse_name(jinja_parser *in);

typedef jinja_node *jinja_rule(jinja_parser *in);
jinja_rule jinja_parse_expression;
/* Stops before `if`. */
jinja_rule jinja_parse_or;
/* One item, or a tuple if there are commas. */
jinja_node *jinja_parse_tuple(jinja_parser *in, jinja_rule *item);
/* Items with commas between, up to and with `closer`. */
jinja_node *jinja_parse_items(jinja_parser *in, jinja_rule *item, const char *closer);
/* From the filter's name on. */
jinja_node *jinja_parse_filter(jinja_parser *in, jinja_node *subject);

#endif
