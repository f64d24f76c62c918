/* The calls that combine rules. */
#include "grammar/nodes.h"

#include "base/numbers.h"

enum { MAX_TOKENS = 256 };

nb_rule nb_rule_token(nb_grammar *grammar, int32_t token) {
    if (token < 0)
        return NB_RULE_NOTHING;
    if (!nb_grammar_names(grammar, token))
        NB_PUSH(grammar, grammar->tokens, (uint32_t)token);
    if (grammar->tokens.count > MAX_TOKENS)
        return nb_grammar_fail(grammar, NB_ERROR_LIMIT, "a grammar names more than 256 tokens");
    uint8_t code[NB_TOKEN_CODE_BYTES];
    nb_rule rule = NB_RULE_EMPTY;
    for (size_t i = nb_token_code(token, code).length; i-- > 0;)
        rule = nb_node_sequence(grammar, nb_node_byte(grammar, code[i]), rule);
    return rule;
}

nb_rule nb_rule_sequence(nb_grammar *grammar, const nb_rule *rules, size_t count) {
    nb_rule sequence = NB_RULE_EMPTY;
    while (count)
        sequence = nb_node_sequence(grammar, rules[--count], sequence);
    return sequence;
}

nb_rule nb_rule_repeat(nb_grammar *grammar, nb_rule rule, uint32_t min, uint32_t max) {
    if (min > max)
        return NB_RULE_NOTHING;
    if (nb_rule_is(grammar, rule, NB_NULLABLE))
        min = 0;
    if (max == 0 || rule <= NB_RULE_EMPTY)
        return min == 0 ? NB_RULE_EMPTY : NB_RULE_NOTHING;
    if (min == 1 && max == 1)
        return rule;
    return nb_node_make(grammar, NB_NODE_REPEAT, rule, min, max);
}

nb_rule nb_rule_declare(nb_grammar *grammar) {
    return nb_node_make(grammar, NB_NODE_DECLARED, NB_RULE_NOTHING, ++grammar->declared_count, 0);
}

void nb_rule_define(nb_grammar *grammar, nb_rule declared, nb_rule rule) {
    nb_node *node = nb_node_of(grammar, declared);
    if (node->kind != NB_NODE_DECLARED || node->a != NB_RULE_NOTHING) {
        nb_grammar_fail(grammar, NB_ERROR_ARGUMENT, "a rule was defined twice, or never declared");
        return;
    }
    node->a = rule;
    node->traits = nb_traits_of(grammar, node);
}

static bool is_regular(nb_grammar *grammar, nb_rule rule) {
    if (nb_rule_is(grammar, rule, NB_RECURSIVE))
        nb_grammar_fail(grammar, NB_ERROR_ARGUMENT, "a recursive rule stands where a regular one must");
    return grammar->status == NB_OK;
}

static nb_rule product(nb_grammar *grammar, nb_node_kind kind, nb_rule a, nb_rule b) {
    if (!is_regular(grammar, a) || !is_regular(grammar, b))
        return NB_RULE_NOTHING;
    int nesting = NB_MAX(nb_node_of(grammar, a)->traits.nesting, nb_node_of(grammar, b)->traits.nesting);
    if (nesting >= NB_MAX_PRODUCT_NESTING)
        return nb_grammar_fail(grammar, NB_ERROR_LIMIT,
                               "more than 64 patterns, bounds and lookaheads apply to one text");
    return nb_live_product(grammar, kind, a, b);
}

nb_rule nb_rule_both(nb_grammar *grammar, nb_rule first, nb_rule second) {
    return product(grammar, NB_NODE_BOTH, first, second);
}

nb_rule nb_rule_except(nb_grammar *grammar, nb_rule rule, nb_rule excluded) {
    return product(grammar, NB_NODE_EXCEPT, rule, excluded);
}

nb_rule nb_rule_text_without(nb_grammar *grammar, nb_text marker) {
    nb_rule any = nb_rule_repeat(grammar, nb_rule_any_character(grammar, NB_SPELL_UTF8), 0, NB_UNBOUNDED);
    nb_rule with_marker = NB_SEQUENCE(grammar, any, nb_rule_text(grammar, marker, NB_SPELL_UTF8), any);
    return nb_rule_except(grammar, any, with_marker);
}

bool nb_rule_matches(nb_grammar *grammar, nb_rule rule, nb_text text) {
    return is_regular(grammar, rule) && nb_spend(grammar, text.length) &&
           nb_rule_is(grammar, nb_derive_text(grammar, rule, text), NB_NULLABLE);
}
