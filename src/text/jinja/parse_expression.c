/* Recursive descent, from the tightest binding to the loosest. */
#include "base/numbers.h"
#include "text/jinja/strings.h"
#include "text/jinja/syntax.h"

#include <stdio.h>

jinja_node *jinja_new_node(jinja_parser *in, jinja_node_kind kind, jinja_node *left) {
    jinja_node *node = jinja_allocate(in->run, 1, sizeof *node);
    *node = (jinja_node){.kind = kind, .line = in->run->line, .left = left};
    return node;
}

static jinja_value advance(jinja_parser *in) {
    in->run->line = in->token->line;
    return in->token++->value;
}

static bool is_word(const jinja_token *token, const char *word) {
    return (token->kind == JINJA_TOKEN_NAME || token->kind == JINJA_TOKEN_SYMBOL) &&
           jinja_spells(token->value, word);
}

bool jinja_sees(const jinja_parser *in, const char *word) {
    return is_word(in->token, word);
}

bool jinja_takes(jinja_parser *in, const char *word) {
    bool found = jinja_sees(in, word);
    if (found)
        advance(in);
    return found;
}

static _Noreturn void fail_expecting(jinja_parser *in, const char *expected) {
    if (in->token->kind == JINJA_TOKEN_END)
        JINJA_FAIL(in->run, "expected %s, but the template ends", expected);
    jinja_value found = advance(in);
    JINJA_FAIL(in->run, "expected %s, not '%s'", expected,
               found.kind == JINJA_STRING ? jinja_utf8(in->run, found).data : "a number");
}

void jinja_needs(jinja_parser *in, const char *word) {
    if (jinja_takes(in, word))
        return;
    char quoted[32];
    snprintf(quoted, sizeof quoted, "'%s'", word);
    fail_expecting(in, quoted);
}

jinja_value jinja_parse_name(jinja_parser *in) {
    if (in->token->kind != JINJA_TOKEN_NAME)
        fail_expecting(in, "a name");
    return advance(in);
}

static jinja_node *new_constant(jinja_parser *in, jinja_value value) {
    jinja_node *node = jinja_new_node(in, JINJA_NODE_CONSTANT, NULL);
    node->value = value;
    return node;
}

static jinja_node *new_named(jinja_parser *in, jinja_node_kind kind, jinja_node *left) {
    jinja_node *node = jinja_new_node(in, kind, left);
    node->value = jinja_parse_name(in);
    return node;
}

jinja_node *jinja_parse_items(jinja_parser *in, jinja_rule *item, const char *closer) {
    jinja_node *first = NULL;
    for (jinja_node **end = &first; !jinja_sees(in, closer);) {
        *end = item(in);
        while (*end)
            end = &(*end)->next;
        if (!jinja_takes(in, ","))
            break;
    }
    jinja_needs(in, closer);
    return first;
}

jinja_node *jinja_parse_tuple(jinja_parser *in, jinja_rule *item) {
    jinja_node *last = item(in);
    if (!jinja_sees(in, ","))
        return last;
    jinja_node *tuple = jinja_new_node(in, JINJA_NODE_TUPLE, NULL);
    tuple->items = last;
    while (jinja_takes(in, ",") && !jinja_sees(in, ")") && !jinja_sees(in, "}}") && !jinja_sees(in, "%}"))
        last = last->next = item(in);
    return tuple;
}

static jinja_node *parse_pair(jinja_parser *in) {
    jinja_node *key = jinja_parse_expression(in);
    jinja_needs(in, ":");
    key->next = jinja_parse_expression(in);
    return key;
}

static jinja_node *parse_argument(jinja_parser *in) {
    if (jinja_sees(in, "*") || jinja_sees(in, "**"))
        JINJA_REFUSE(in->run, "unpacking arguments with * or **");
    if (in->token->kind != JINJA_TOKEN_NAME || !is_word(in->token + 1, "="))
        return jinja_parse_expression(in);
    jinja_node *keyword = new_named(in, JINJA_NODE_KEYWORD, NULL);
    advance(in);
    keyword->left = jinja_parse_expression(in);
    return keyword;
}

static jinja_node *parse_container(jinja_parser *in, jinja_node_kind kind, jinja_rule *item,
                                   const char *closer) {
    jinja_node *node = jinja_new_node(in, kind, NULL);
    node->items = jinja_parse_items(in, item, closer);
    return node;
}

static jinja_node *parse_primary(jinja_parser *in) {
    if (jinja_takes(in, "true") || jinja_takes(in, "True"))
        return new_constant(in, jinja_boolean(true));
    if (jinja_takes(in, "false") || jinja_takes(in, "False"))
        return new_constant(in, jinja_boolean(false));
    if (jinja_takes(in, "none") || jinja_takes(in, "None"))
        return new_constant(in, JINJA_VALUE(JINJA_NONE));
    if (in->token->kind == JINJA_TOKEN_NAME)
        return new_named(in, JINJA_NODE_NAME, NULL);
    if (jinja_takes(in, "["))
        return parse_container(in, JINJA_NODE_LIST, jinja_parse_expression, "]");
    if (jinja_takes(in, "{"))
        return parse_container(in, JINJA_NODE_DICT, parse_pair, "}");
    if (jinja_takes(in, "(")) {
        jinja_node *inner = jinja_sees(in, ")") ? jinja_new_node(in, JINJA_NODE_TUPLE, NULL)
                                                : jinja_parse_tuple(in, jinja_parse_expression);
        jinja_needs(in, ")");
        return inner;
    }
    if (in->token->kind != JINJA_TOKEN_CONSTANT)
        fail_expecting(in, "a value");
    jinja_value value = advance(in);
    while (value.kind == JINJA_STRING && in->token->kind == JINJA_TOKEN_CONSTANT &&
           in->token->value.kind == JINJA_STRING)
        value = jinja_concatenate(in->run, value, advance(in));
    return new_constant(in, value);
}

static jinja_node *parse_bound(jinja_parser *in) {
    return jinja_sees(in, ":") || jinja_sees(in, "]") ? new_constant(in, JINJA_VALUE(JINJA_NONE))
                                                      : jinja_parse_expression(in);
}

static jinja_node *parse_subscript(jinja_parser *in, jinja_node *subject) {
    jinja_node *node = jinja_new_node(in, JINJA_NODE_ITEM, subject);
    jinja_node *start = jinja_sees(in, ":") ? parse_bound(in) : jinja_parse_expression(in);
    node->right = start;
    if (jinja_takes(in, ":")) {
        node->kind = JINJA_NODE_SLICE;
        node->right = jinja_new_node(in, JINJA_NODE_TUPLE, NULL);
        node->right->items = start;
        start->next = parse_bound(in);
        start->next->next =
            jinja_takes(in, ":") ? parse_bound(in) : new_constant(in, JINJA_VALUE(JINJA_NONE));
    }
    jinja_needs(in, "]");
    return node;
}

static jinja_node *parse_postfix(jinja_parser *in, jinja_node *node) {
    for (;;) {
        if (jinja_takes(in, "[")) {
            node = parse_subscript(in, node);
        } else if (jinja_takes(in, "(")) {
            node = jinja_new_node(in, JINJA_NODE_CALL, node);
            node->items = jinja_parse_items(in, parse_argument, ")");
        } else if (!jinja_takes(in, ".")) {
            return node;
        } else if (in->token->value.kind == JINJA_INTEGER) {
            node = jinja_new_node(in, JINJA_NODE_ITEM, node);
            node->right = new_constant(in, advance(in));
        } else {
            node = new_named(in, JINJA_NODE_ATTRIBUTE, node);
        }
    }
}

jinja_node *jinja_parse_filter(jinja_parser *in, jinja_node *subject) {
    jinja_node *node = new_named(in, JINJA_NODE_FILTER, subject);
    if (jinja_takes(in, "("))
        node->items = jinja_parse_items(in, parse_argument, ")");
    return node;
}

static bool sees_bare_argument(jinja_parser *in) {
    if (in->token->kind == JINJA_TOKEN_NAME)
        return !jinja_sees(in, "else") && !jinja_sees(in, "or") && !jinja_sees(in, "and");
    return in->token->kind == JINJA_TOKEN_CONSTANT || jinja_sees(in, "[") || jinja_sees(in, "{");
}

/* One argument may go without brackets: `is equalto 3`. */
static jinja_node *parse_test(jinja_parser *in, jinja_node *subject) {
    bool negated = jinja_takes(in, "not");
    jinja_node *node = new_named(in, JINJA_NODE_TEST, subject);
    bool has_argument = sees_bare_argument(in);
    if (jinja_takes(in, "("))
        node->items = jinja_parse_items(in, parse_argument, ")");
    else if (has_argument)
        node->items = parse_postfix(in, parse_primary(in));
    return negated ? jinja_new_node(in, JINJA_NODE_NOT, node) : node;
}

/* A sign is a product with 1 or -1, which gives -0.0 as Python does. */
static jinja_node *parse_signed(jinja_parser *in) {
    int sign = jinja_takes(in, "-") ? -1 : jinja_takes(in, "+");
    jinja_descend(in->run);
    jinja_node *node = sign ? jinja_new_node(in, JINJA_NODE_BINARY, parse_signed(in)) : parse_primary(in);
    if (sign) {
        node->operation = JINJA_MULTIPLY;
        node->right = new_constant(in, jinja_integer(sign));
    }
    node = parse_postfix(in, node);
    jinja_ascend(in->run);
    return node;
}

static jinja_node *parse_filtered(jinja_parser *in) {
    jinja_node *node = parse_signed(in);
    for (;;) {
        if (jinja_takes(in, "|"))
            node = jinja_parse_filter(in, node);
        else if (jinja_takes(in, "is"))
            node = parse_test(in, node);
        else
            return node;
    }
}

enum { COMPARING, ADDING, JOINING, MULTIPLYING, RAISING, LEVEL_COUNT };

/* Takes an operator of this level, if one is next. */
static bool take_operator(jinja_parser *in, int level, jinja_operation *operation) {
    static const struct {
        const char *word;
        int level;
    } operators[] = {
        [JINJA_ADD] = {"+", ADDING},
        [JINJA_SUBTRACT] = {"-", ADDING},
        [JINJA_MULTIPLY] = {"*", MULTIPLYING},
        [JINJA_DIVIDE] = {"/", MULTIPLYING},
        [JINJA_FLOOR_DIVIDE] = {"//", MULTIPLYING},
        [JINJA_MODULO] = {"%", MULTIPLYING},
        [JINJA_POWER] = {"**", RAISING},
        [JINJA_JOIN] = {"~", JOINING},
        [JINJA_EQUAL] = {"==", COMPARING},
        [JINJA_UNEQUAL] = {"!=", COMPARING},
        [JINJA_LESS] = {"<", COMPARING},
        [JINJA_LESS_EQUAL] = {"<=", COMPARING},
        [JINJA_GREATER] = {">", COMPARING},
        [JINJA_GREATER_EQUAL] = {">=", COMPARING},
        [JINJA_IN] = {"in", COMPARING},
        [JINJA_NOT_IN] = {"not", COMPARING},
    };
    for (size_t i = 0; i < NB_COUNT(operators); i++) {
        if (operators[i].level != level || !jinja_takes(in, operators[i].word))
            continue;
        *operation = (jinja_operation)i;
        if (*operation == JINJA_NOT_IN)
            jinja_needs(in, "in");
        return true;
    }
    return false;
}

static jinja_node *parse_binary(jinja_parser *in, int level) {
    if (level == LEVEL_COUNT)
        return parse_filtered(in);
    jinja_node *node = parse_binary(in, level + 1);
    for (jinja_operation operation; take_operator(in, level, &operation);) {
        node = jinja_new_node(in, JINJA_NODE_BINARY, node);
        node->operation = operation;
        node->right = parse_binary(in, level + 1);
    }
    return node;
}

static jinja_node *parse_comparison(jinja_parser *in) {
    jinja_node *first = parse_binary(in, ADDING);
    jinja_node *links = NULL;
    jinja_node **end = &links;
    for (jinja_operation operation; take_operator(in, COMPARING, &operation); end = &(*end)->next) {
        *end = jinja_new_node(in, JINJA_NODE_BINARY, NULL);
        (*end)->operation = operation;
        (*end)->right = parse_binary(in, ADDING);
    }
    if (!links)
        return first;
    jinja_node *chain = jinja_new_node(in, JINJA_NODE_CHAIN, first);
    chain->items = links;
    return chain;
}

static jinja_node *parse_not(jinja_parser *in) {
    jinja_descend(in->run);
    jinja_node *node =
        jinja_takes(in, "not") ? jinja_new_node(in, JINJA_NODE_NOT, parse_not(in)) : parse_comparison(in);
    jinja_ascend(in->run);
    return node;
}

static jinja_node *parse_logical(jinja_parser *in, const char *word, jinja_node_kind kind,
                                 jinja_rule *operand) {
    jinja_node *node = operand(in);
    while (jinja_takes(in, word)) {
        node = jinja_new_node(in, kind, node);
        node->right = operand(in);
    }
    return node;
}

static jinja_node *parse_and(jinja_parser *in) {
    return parse_logical(in, "and", JINJA_NODE_AND, parse_not);
}

jinja_node *jinja_parse_or(jinja_parser *in) {
    return parse_logical(in, "or", JINJA_NODE_OR, parse_and);
}

jinja_node *jinja_parse_expression(jinja_parser *in) {
    jinja_descend(in->run);
    jinja_node *node = jinja_parse_or(in);
    while (jinja_takes(in, "if")) {
        node = jinja_new_node(in, JINJA_NODE_CHOICE, node);
        node->test = jinja_parse_or(in);
        if (jinja_takes(in, "else"))
            node->right = jinja_parse_expression(in);
    }
    jinja_ascend(in->run);
    return node;
}
