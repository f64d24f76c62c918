/* A choice of many rules. Those that start with the same piece share it, as in a trie, so that a byte of an
 * enum costs little however many texts it has. The rest form a balanced tree, whose halves a byte can skip.
 */
#include "grammar/nodes.h"

#include <stdlib.h>
#include <string.h>

enum { FEW_RULES = 16, MAX_SHARED_PIECES = 64 };

typedef struct split_rule {
    nb_rule head, tail;
} split_rule;

static nb_rule balanced(nb_grammar *grammar, const nb_rule *rules, size_t count) {
    if (count <= 1)
        return count ? rules[0] : NB_RULE_NOTHING;
    nb_rule first = balanced(grammar, rules, count / 2);
    return nb_node_choice(grammar, first, balanced(grammar, rules + count / 2, count - count / 2));
}

static int compare_heads(const void *first, const void *second) {
    const split_rule *a = first, *b = second;
    if (a->head != b->head)
        return a->head > b->head ? 1 : -1;
    return (a->tail > b->tail) - (a->tail < b->tail);
}

/* It overwrites both arrays. */
static nb_rule shared(nb_grammar *grammar, nb_rule *rules, split_rule *splits, size_t count, int depth) {
    if (count <= FEW_RULES || depth == MAX_SHARED_PIECES || !nb_spend(grammar, count))
        return balanced(grammar, rules, count);
    bool have_one_head = true;
    for (size_t i = 0; i < count; i++) {
        const nb_node *node = nb_node_of(grammar, rules[i]);
        bool is_sequence = node->kind == NB_NODE_SEQUENCE;
        splits[i] = is_sequence ? (split_rule){node->a, node->b} : (split_rule){rules[i], NB_RULE_EMPTY};
        have_one_head &= splits[i].head == splits[0].head;
    }
    if (!have_one_head && nb_spend(grammar, 8 * count))
        qsort(splits, count, sizeof *splits, compare_heads);
    size_t groups = 0;
    for (size_t start = 0, end = 0; start < count; start = end) {
        nb_rule head = splits[start].head;
        for (; end < count && splits[end].head == head; end++)
            rules[end] = splits[end].tail;
        nb_rule tails = shared(grammar, rules + start, splits + start, end - start, depth + 1);
        rules[groups++] = nb_node_sequence(grammar, head, tails);
    }
    return balanced(grammar, rules, groups);
}

nb_rule nb_rule_choice(nb_grammar *grammar, const nb_rule *rules, size_t count) {
    if (count <= FEW_RULES)
        return balanced(grammar, rules, count);
    nb_rule *copy = calloc(count, sizeof *copy);
    split_rule *splits = calloc(count, sizeof *splits);
    nb_rule choice = copy && splits
                         ? shared(grammar, memcpy(copy, rules, count * sizeof *copy), splits, count, 0)
                         : nb_grammar_fail(grammar, NB_ERROR_MEMORY, "out of memory");
    free(copy);
    free(splits);
    return choice;
}
