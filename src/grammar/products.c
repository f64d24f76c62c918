/* Intersections and differences. Either may match nothing though its operands match much, and a token that
 * led there would be a dead end. So each is searched for a match before it is used: through the pairs of its
 * operands' derivatives, those that seem nearest to an end first. What a search learns is kept in flags. */
#include "grammar/nodes.h"

#include "base/numbers.h"

#include <stdlib.h>

typedef struct found_pair {
    nb_rule rule;
    uint32_t parent; /* the pair that it was derived from */
    nb_byte_set untried;
} found_pair;

typedef struct search {
    nb_grammar *grammar;
    uint32_t number;
    NB_LIST(found_pair) found;
    NB_LIST(uint64_t) heap; /* a distance, and below it a place in `found` */
} search;

static nb_rule unsearched(nb_grammar *grammar, nb_node_kind kind, nb_rule a, nb_rule b) {
    bool both = kind == NB_NODE_BOTH;
    if (a == NB_RULE_NOTHING || b == (both ? NB_RULE_NOTHING : a))
        return NB_RULE_NOTHING;
    if (b == (both ? a : NB_RULE_NOTHING))
        return a;
    if (nb_rule_is(grammar, b, NB_EVERYTHING))
        return both ? a : NB_RULE_NOTHING;
    if (both && nb_rule_is(grammar, a, NB_EVERYTHING))
        return b;
    if (both && nb_remainder_outruns(grammar, b, a))
        return NB_RULE_NOTHING;
    if (a == NB_RULE_EMPTY)
        return nb_rule_is(grammar, b, NB_NULLABLE) == both ? NB_RULE_EMPTY : NB_RULE_NOTHING;
    nb_rule rule = nb_node_make(grammar, kind, a, b, 0);
    return nb_rule_is(grammar, rule, NB_DEAD) ? NB_RULE_NOTHING : rule;
}

static void add_pair(search *job, nb_rule rule, uint32_t parent) {
    nb_grammar *grammar = job->grammar;
    nb_node *node = nb_node_of(grammar, rule);
    if (node->searched == job->number || !NB_ROOM(grammar, job->found) || !NB_ROOM(grammar, job->heap))
        return;
    node->searched = job->number;
    uint64_t distance = nb_node_of(grammar, node->a)->traits.shortest;
    if (node->kind == NB_NODE_BOTH)
        distance += nb_node_of(grammar, node->b)->traits.shortest;
    uint64_t key = NB_MIN(distance, UINT32_MAX) << 32 | job->found.count;
    job->found.items[job->found.count++] = (found_pair){rule, parent, *nb_first_bytes(grammar, rule)};
    uint64_t *heap = job->heap.items;
    uint32_t at = job->heap.count++;
    for (; at > 0 && heap[(at - 1) / 2] > key; at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = key;
}

static void drop_nearest(search *job) {
    uint64_t *heap = job->heap.items;
    uint32_t count = --job->heap.count, at = 0;
    for (uint32_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (heap[count] <= heap[child])
            break;
        heap[at] = heap[child];
    }
    heap[at] = heap[count];
}

/* Tries one more byte on the nearest pair. Gives whether that leads to a rule that is known to be live. */
static bool advance(search *job, uint32_t place) {
    nb_grammar *grammar = job->grammar;
    found_pair *pair = &job->found.items[place];
    nb_node node = *nb_node_of(grammar, pair->rule);
    int byte = nb_set_pop(&pair->untried);
    if (byte < 0) {
        drop_nearest(job);
        return false;
    }
    nb_byte_set same = NB_ALL_BYTES;
    nb_rule a = nb_derive(grammar, node.a, (uint8_t)byte, &same);
    nb_rule b = nb_derive(grammar, node.b, (uint8_t)byte, &same);
    nb_set_remove(&pair->untried, &same);
    nb_rule next = unsearched(grammar, node.kind, a, b);
    if (nb_rule_is(grammar, next, NB_LIVE))
        return true;
    if (next != NB_RULE_NOTHING)
        add_pair(job, next, place);
    return false;
}

static void set_flag(search *job, uint32_t place, nb_node_flag flag) {
    nb_node_of(job->grammar, job->found.items[place].rule)->traits.flags |= flag;
}

static bool find_match(search *job, nb_rule rule) {
    add_pair(job, rule, 0);
    while (job->heap.count && nb_spend(job->grammar, 4)) {
        uint32_t place = (uint32_t)job->heap.items[0];
        if (!advance(job, place))
            continue;
        for (; place; place = job->found.items[place].parent)
            set_flag(job, place, NB_LIVE);
        set_flag(job, 0, NB_LIVE);
        return true;
    }
    for (uint32_t place = 0; place < job->found.count; place++)
        set_flag(job, place, NB_DEAD);
    return false;
}

nb_rule nb_live_product(nb_grammar *grammar, nb_node_kind kind, nb_rule a, nb_rule b) {
    nb_rule rule = unsearched(grammar, kind, a, b);
    if (rule == NB_RULE_NOTHING || nb_rule_is(grammar, rule, NB_LIVE))
        return rule;
    search job = {.grammar = grammar, .number = ++grammar->searches};
    bool is_live = find_match(&job, rule);
    NB_FREE_LIST(job.found);
    NB_FREE_LIST(job.heap);
    return is_live ? rule : NB_RULE_NOTHING;
}
