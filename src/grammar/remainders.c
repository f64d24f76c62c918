/* Multiples of a decimal number. The digits are read as a whole number of its last decimal place, and a node
 * holds only their remainder and how many decimals are still to come. Past those, only zeros may follow. */
#include "grammar/nodes.h"

enum { MAX_DECIMALS = 18 };

/* The least number that makes a multiple when it is written, in `digits` digits, after `remainder`. */
static uint64_t shortfall(uint32_t divisor, uint64_t remainder, uint32_t digits) {
    for (uint32_t i = 0; i < digits; i++)
        remainder = remainder * 10 % divisor;
    return (divisor - remainder) % divisor;
}

static bool can_finish_in(uint32_t divisor, uint32_t remainder, uint32_t digits) {
    uint64_t bound = 1;
    for (uint32_t i = 0; i < digits; i++)
        bound *= 10;
    return shortfall(divisor, remainder, digits) < bound;
}

nb_traits nb_remainder_traits(nb_grammar *grammar, const nb_node *node) {
    nb_byte_set first = {0};
    for (const char *byte = node->c & NB_PAST_POINT ? "0123456789" : "-.0123456789"; *byte; byte++)
        nb_set_add(&first, (uint8_t)*byte);
    nb_traits traits = {.first = nb_set_number(grammar, first),
                        .flags = NB_LIVE | NB_INFINITE | NB_MAY_BE_PLAIN,
                        .max_plain = NB_ANY_LENGTH};
    if (shortfall(node->a, node->b, node->c & ~NB_PAST_POINT) == 0)
        traits.flags |= NB_NULLABLE;
    while (!can_finish_in(node->a, node->b, traits.shortest))
        traits.shortest++;
    nb_spend(grammar, 16);
    return traits;
}

bool nb_remainder_outruns(const nb_grammar *grammar, nb_rule rule, nb_rule other) {
    const nb_node *node = nb_node_of(grammar, rule);
    uint32_t unwritten_zeros = node->c & ~NB_PAST_POINT;
    return node->kind == NB_NODE_REMAINDER &&
           node->traits.shortest > nb_node_of(grammar, other)->traits.max_plain + unwritten_zeros;
}

nb_rule nb_remainder_derive(nb_grammar *grammar, nb_node node, uint8_t byte) {
    uint32_t divisor = node.a, remainder = node.b, place = node.c;
    if (byte == '.') {
        place |= NB_PAST_POINT;
    } else if (place == NB_PAST_POINT) {
        if (byte != '0')
            return NB_RULE_NOTHING;
    } else if (byte != '-') {
        remainder = (uint32_t)(((uint64_t)remainder * 10 + byte - '0') % divisor);
        place -= place > NB_PAST_POINT;
    }
    if (place & NB_PAST_POINT && !can_finish_in(divisor, remainder, place & ~NB_PAST_POINT))
        return NB_RULE_NOTHING;
    return nb_node_make(grammar, NB_NODE_REMAINDER, divisor, remainder, place);
}

nb_rule nb_rule_multiple_of(nb_grammar *grammar, uint32_t divisor, uint32_t decimals) {
    if (!divisor || decimals > MAX_DECIMALS)
        return nb_grammar_fail(grammar, NB_ERROR_ARGUMENT,
                               "a divisor must be above 0, with at most 18 decimals");
    return nb_node_make(grammar, NB_NODE_REMAINDER, divisor, 0, decimals);
}
