/* Derivatives: what is left of a rule once a byte is read (Brzozowski, 1964).
 *
 * A derivative is a choice of parts, sorted and without repeats, so that a regular rule has only so many. A
 * part is a sequence whose first operand is the piece in hand, and whose second is all that comes after: the
 * parser's stack. A byte so costs the same at any depth, and readings that share a piece share its work.
 *
 * Each derivative is kept as an edge, with all the bytes that give it. One that needs its operands' waits on
 * a stack until those are known, so that deep rules need no deep calls. */
#include "grammar/nodes.h"

#include <stdlib.h>

enum { STEPS_AN_EDGE = 4, FEW_PARTS = 16, MAX_COMPARED_DEPTH = 16 };

/* Gives the derivative if it takes no work. */
static bool look_up(nb_grammar *grammar, nb_rule rule, uint8_t byte, nb_byte_set *same, nb_rule *result) {
    const nb_node *node = nb_node_of(grammar, rule);
    const nb_byte_set *first = nb_first_bytes(grammar, rule);
    if (!nb_set_has(first, byte)) {
        nb_set_remove(same, first);
        *result = NB_RULE_NOTHING;
        return true;
    }
    if (node->kind == NB_NODE_BYTE) {
        nb_set_keep(same, first);
        *result = NB_RULE_EMPTY;
        return true;
    }
    for (uint32_t at = node->edges; at; at = grammar->edges.items[at].older, grammar->steps_left--) {
        const nb_edge *edge = &grammar->edges.items[at];
        if (nb_set_has(&edge->bytes, byte)) {
            nb_set_keep(same, &edge->bytes);
            *result = edge->target;
            return true;
        }
    }
    return false;
}

/* An operand's derivative. If that is not known yet, it becomes pending. */
static nb_rule need(nb_grammar *grammar, nb_rule rule, uint8_t byte, nb_byte_set *same) {
    nb_rule result = NB_RULE_NOTHING;
    if (!look_up(grammar, rule, byte, same, &result))
        NB_PUSH(grammar, grammar->pending, rule);
    return result;
}

/* A sequence that keeps the piece in hand first. */
static nb_rule followed_by(nb_grammar *grammar, nb_rule rule, nb_rule rest) {
    nb_node node = *nb_node_of(grammar, rule);
    if (node.kind != NB_NODE_SEQUENCE || rest == NB_RULE_EMPTY)
        return nb_node_sequence(grammar, rule, rest);
    return nb_node_sequence(grammar, node.a, nb_node_sequence(grammar, node.b, rest));
}

/* Pops a rule that this walk has not seen. */
static bool visit_next(nb_grammar *grammar, nb_rule *rule) {
    while (grammar->unvisited.count && nb_spend(grammar, 1)) {
        *rule = grammar->unvisited.items[--grammar->unvisited.count];
        nb_node *node = nb_node_of(grammar, *rule);
        if (node->visited != grammar->walks) {
            node->visited = grammar->walks;
            return true;
        }
    }
    return false;
}

/* A part's key is its shape, and below that its number. */
static int compare_keys(const void *first, const void *second) {
    uint64_t a = *(const uint64_t *)first, b = *(const uint64_t *)second;
    return (a > b) - (a < b);
}

static void sort_keys(uint64_t *keys, uint32_t count) {
    if (count > FEW_PARTS) {
        qsort(keys, count, sizeof *keys, compare_keys);
        return;
    }
    for (uint32_t i = 1; i < count; i++) {
        uint64_t key = keys[i];
        uint32_t at = i;
        for (; at > 0 && keys[at - 1] > key; at--)
            keys[at] = keys[at - 1];
        keys[at] = key;
    }
}

/* Whether they differ only in that `wide` has wider counts. */
static bool includes(nb_grammar *grammar, nb_rule wide, nb_rule narrow, int depth) {
    if (wide == narrow)
        return true;
    const nb_node *a = nb_node_of(grammar, wide), *b = nb_node_of(grammar, narrow);
    if (a->kind != b->kind || depth == MAX_COMPARED_DEPTH || !nb_spend(grammar, 1))
        return false;
    if (a->kind == NB_NODE_REPEAT)
        return a->a == b->a && a->b <= b->b && a->c >= b->c;
    return a->kind == NB_NODE_SEQUENCE && includes(grammar, a->a, b->a, depth + 1) &&
           includes(grammar, a->b, b->b, depth + 1);
}

/* (\w+ ?){1,500} can count one word as one or as many. Only the reading with most turns left matters. */
static nb_rule choice_of_widest(nb_grammar *grammar, const uint64_t *keys, uint32_t count) {
    nb_rule choice = NB_RULE_NOTHING, widest = NB_RULE_NOTHING;
    for (uint32_t i = 0; i < count; i++) {
        nb_rule part = (nb_rule)keys[i];
        bool is_alike = i && keys[i] >> 32 == keys[i - 1] >> 32;
        if (is_alike && includes(grammar, widest, part, 0))
            continue;
        if (!is_alike || !includes(grammar, part, widest, 0))
            choice = nb_node_choice(grammar, widest, choice);
        widest = part;
    }
    return nb_node_choice(grammar, widest, choice);
}

static nb_rule choice_of_parts(nb_grammar *grammar) {
    nb_numbers *parts = &grammar->parts;
    if (parts->count <= 1)
        return parts->count ? parts->items[0] : NB_RULE_NOTHING;
    grammar->walks++;
    grammar->keys.count = 0;
    while (parts->count)
        NB_PUSH(grammar, grammar->unvisited, parts->items[--parts->count]);
    for (nb_rule rule; visit_next(grammar, &rule);) {
        const nb_node *node = nb_node_of(grammar, rule);
        if (node->kind == NB_NODE_CHOICE) {
            NB_PUSH(grammar, grammar->unvisited, node->a);
            NB_PUSH(grammar, grammar->unvisited, node->b);
        } else if (node->traits.flags & NB_LIVE) {
            NB_PUSH(grammar, grammar->keys, (uint64_t)node->shape << 32 | rule);
        }
    }
    sort_keys(grammar->keys.items, grammar->keys.count);
    nb_spend(grammar, 4 * (size_t)grammar->keys.count);
    return choice_of_widest(grammar, grammar->keys.items, grammar->keys.count);
}

static void add_part(nb_grammar *grammar, nb_rule part) {
    if (part != NB_RULE_NOTHING)
        NB_PUSH(grammar, grammar->parts, part);
}

/* Goes through choices and past what may be empty, to each piece that can take the byte. */
static nb_rule derive_pieces(nb_grammar *grammar, nb_rule rule, uint8_t byte, nb_byte_set *same) {
    uint32_t pending = grammar->pending.count;
    grammar->walks++;
    grammar->parts.count = grammar->unvisited.count = 0;
    NB_PUSH(grammar, grammar->unvisited, rule);
    while (visit_next(grammar, &rule)) {
        nb_node node = *nb_node_of(grammar, rule);
        const nb_byte_set *first = nb_first_bytes(grammar, rule);
        if (!nb_set_has(first, byte)) {
            nb_set_remove(same, first);
        } else if (node.kind == NB_NODE_SEQUENCE) {
            add_part(grammar, followed_by(grammar, need(grammar, node.a, byte, same), node.b));
            if (nb_rule_is(grammar, node.a, NB_NULLABLE))
                NB_PUSH(grammar, grammar->unvisited, node.b);
        } else if (node.kind == NB_NODE_CHOICE) {
            NB_PUSH(grammar, grammar->unvisited, node.b);
            NB_PUSH(grammar, grammar->unvisited, node.a);
        } else if (node.kind == NB_NODE_DECLARED) {
            NB_PUSH(grammar, grammar->unvisited, node.a);
        } else {
            add_part(grammar, need(grammar, rule, byte, same));
        }
    }
    return grammar->pending.count == pending ? choice_of_parts(grammar) : NB_RULE_NOTHING;
}

static nb_rule derive_repeat(nb_grammar *grammar, nb_node node, uint8_t byte, nb_byte_set *same) {
    nb_rule started = need(grammar, node.a, byte, same);
    if (started == NB_RULE_NOTHING)
        return NB_RULE_NOTHING;
    uint32_t min = node.b ? node.b - 1 : 0;
    uint32_t max = node.c == NB_UNBOUNDED ? NB_UNBOUNDED : node.c - 1;
    return followed_by(grammar, started, nb_rule_repeat(grammar, node.a, min, max));
}

static nb_rule derive_product(nb_grammar *grammar, nb_node node, uint8_t byte, nb_byte_set *same) {
    uint32_t pending = grammar->pending.count;
    nb_rule a = need(grammar, node.a, byte, same);
    nb_rule b = need(grammar, node.b, byte, same);
    return grammar->pending.count == pending ? nb_live_product(grammar, node.kind, a, b) : NB_RULE_NOTHING;
}

/* Adds an edge, unless something else became pending. */
static void try_edge(nb_grammar *grammar, nb_rule rule, uint8_t byte) {
    uint32_t pending = grammar->pending.count;
    nb_node node = *nb_node_of(grammar, rule);
    nb_edge edge = {.bytes = *nb_first_bytes(grammar, rule)};
    if (node.kind == NB_NODE_REMAINDER) {
        edge.bytes = grammar->sets.items[1 + byte];
        edge.target = nb_remainder_derive(grammar, node, byte);
    } else if (node.kind == NB_NODE_REPEAT) {
        edge.target = derive_repeat(grammar, node, byte, &edge.bytes);
    } else if (nb_is_product(&node)) {
        edge.target = derive_product(grammar, node, byte, &edge.bytes);
    } else {
        edge.target = derive_pieces(grammar, rule, byte, &edge.bytes);
    }
    if (grammar->edges.count >= NB_MAX_EDGES)
        nb_grammar_fail_for_work(grammar);
    if (grammar->pending.count != pending || !nb_spend(grammar, STEPS_AN_EDGE) ||
        !NB_ROOM(grammar, grammar->edges))
        return;
    edge.older = nb_node_of(grammar, rule)->edges;
    nb_node_of(grammar, rule)->edges = grammar->edges.count;
    grammar->edges.items[grammar->edges.count++] = edge;
    grammar->pending.count--;
}

nb_rule nb_derive(nb_grammar *grammar, nb_rule rule, uint8_t byte, nb_byte_set *same) {
    uint32_t outer = grammar->pending.count; /* a product's search comes back here */
    nb_rule result = need(grammar, rule, byte, same);
    if (grammar->pending.count == outer)
        return result;
    while (grammar->pending.count > outer && nb_spend(grammar, 1)) {
        nb_rule next = grammar->pending.items[grammar->pending.count - 1];
        if (look_up(grammar, next, byte, &(nb_byte_set){0}, &result))
            grammar->pending.count--;
        else
            try_edge(grammar, next, byte);
    }
    grammar->pending.count = outer;
    return look_up(grammar, rule, byte, same, &result) ? result : NB_RULE_NOTHING;
}

nb_rule nb_derive_text(nb_grammar *grammar, nb_rule rule, nb_text text) {
    for (size_t i = 0; i < text.length && rule != NB_RULE_NOTHING; i++)
        rule = nb_derive(grammar, rule, (uint8_t)text.data[i], &(nb_byte_set){0});
    return rule;
}
