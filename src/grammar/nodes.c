/* The store of nodes and of sets of bytes. Each is looked up by its hash before it is added. */
#include "grammar/nodes.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

enum { STEPS_A_NODE = 8, FIRST_INDEX_SIZE = 1024, SINGLE_BYTE_SETS = 256 };

nb_rule nb_grammar_fail(nb_grammar *grammar, nb_status status, const char *message) {
    if (grammar->status == NB_OK) {
        grammar->status = status;
        grammar->failure = message;
    }
    return NB_RULE_NOTHING;
}

void nb_grammar_fail_for_work(nb_grammar *grammar) {
    nb_grammar_fail(grammar, NB_ERROR_LIMIT,
                    grammar->is_matching
                        ? "the schema or pattern takes too much work for one token: it can read the text in "
                          "too many ways, so make its alternatives and repetitions overlap less"
                        : "the schema or pattern takes too much work to compile: make it smaller, or combine "
                          "fewer patterns and bounds");
}

nb_status nb_grammar_status(const nb_grammar *grammar) {
    return grammar->status == NB_OK ? NB_OK : NB_FAIL(grammar->status, "%s", grammar->failure);
}

static nb_rule fail_for_memory(nb_grammar *grammar) {
    return nb_grammar_fail(grammar, NB_ERROR_MEMORY, "out of memory");
}

bool nb_list_grow(nb_grammar *grammar, void *items, uint32_t *capacity, size_t item_bytes) {
    void *old;
    memcpy(&old, items, sizeof old);
    uint32_t larger = *capacity ? *capacity * 2 : 64;
    void *grown = larger ? nb_metered_realloc(old, *capacity * item_bytes, larger * item_bytes) : NULL;
    if (!grown) {
        fail_for_memory(grammar);
        return false;
    }
    memcpy(items, &grown, sizeof grown);
    *capacity = larger;
    return true;
}

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15U;
    return hash ^ hash >> 32;
}

static uint32_t *node_slot(nb_grammar *grammar, const nb_node *node) {
    const nb_index *index = &grammar->node_index;
    uint64_t hash = mix(mix(node->kind, (uint64_t)node->a << 32 | node->b), node->c);
    for (;; hash++, grammar->steps_left--) {
        uint32_t *slot = &index->slots[hash & (index->size - 1)];
        const nb_node *other = nb_node_of(grammar, *slot);
        if (!*slot ||
            (other->a == node->a && other->b == node->b && other->c == node->c && other->kind == node->kind))
            return slot;
    }
}

static uint32_t *set_slot(nb_grammar *grammar, const nb_byte_set *set) {
    const nb_index *index = &grammar->set_index;
    uint64_t hash = 0;
    for (int i = 0; i < 4; i++)
        hash = mix(mix(hash, set->words[i]), 0);
    for (;; hash++, grammar->steps_left--) {
        uint32_t *slot = &index->slots[hash & (index->size - 1)];
        if (!*slot || nb_set_equals(&grammar->sets.items[*slot], set))
            return slot;
    }
}

static void free_index(const nb_index *index) {
    nb_metered_free(index->slots, index->size * sizeof *index->slots);
}

/* Empties it, with room for twice `count`. */
static bool clear_index(nb_grammar *grammar, nb_index *index, uint32_t count) {
    uint32_t size = FIRST_INDEX_SIZE;
    while (size < 4 * count)
        size *= 2;
    uint32_t *slots = nb_metered_calloc(size * sizeof *slots);
    if (!slots) {
        fail_for_memory(grammar);
        return false;
    }
    free_index(index);
    *index = (nb_index){slots, size};
    return true;
}

static void index_nodes(nb_grammar *grammar) {
    if (clear_index(grammar, &grammar->node_index, grammar->nodes.count))
        for (nb_rule rule = NB_RULE_EMPTY + 1; rule < grammar->nodes.count; rule++)
            *node_slot(grammar, nb_node_of(grammar, rule)) = rule;
}

static void index_sets(nb_grammar *grammar) {
    if (clear_index(grammar, &grammar->set_index, grammar->sets.count))
        for (uint32_t set = 1; set < grammar->sets.count; set++)
            *set_slot(grammar, &grammar->sets.items[set]) = set;
}

static bool has_room(nb_grammar *grammar, uint32_t count) {
    if (count >= NB_MAX_NODES)
        nb_grammar_fail(grammar, NB_ERROR_LIMIT,
                        "the schema or pattern is too large: it needs more than 2,097,152 nodes");
    return nb_spend(grammar, STEPS_A_NODE);
}

uint32_t nb_set_number(nb_grammar *grammar, nb_byte_set set) {
    if (nb_set_equals(&set, &grammar->sets.items[0]))
        return 0;
    uint32_t *slot = set_slot(grammar, &set);
    if (*slot)
        return *slot;
    if (!has_room(grammar, grammar->sets.count) || !NB_ROOM(grammar, grammar->sets))
        return 0;
    uint32_t number = *slot = grammar->sets.count++;
    grammar->sets.items[number] = set;
    if (2 * grammar->sets.count >= grammar->set_index.size)
        index_sets(grammar);
    return number;
}

static uint32_t shape_of(const nb_grammar *grammar, const nb_node *node) {
    if (node->kind != NB_NODE_REPEAT && node->kind != NB_NODE_SEQUENCE)
        return grammar->nodes.count;
    uint32_t second = node->kind == NB_NODE_SEQUENCE ? nb_node_of(grammar, node->b)->shape : 0;
    return (uint32_t)mix(mix(1, nb_node_of(grammar, node->a)->shape), second);
}

nb_rule nb_node_make(nb_grammar *grammar, nb_node_kind kind, uint32_t a, uint32_t b, uint32_t c) {
    if (!nb_spend(grammar, 2))
        return NB_RULE_NOTHING;
    nb_node node = {.kind = kind, .a = a, .b = b, .c = c};
    uint32_t *slot = node_slot(grammar, &node);
    if (*slot)
        return *slot;
    node.traits = nb_traits_of(grammar, &node);
    node.shape = shape_of(grammar, &node);
    if (!has_room(grammar, grammar->nodes.count) || !NB_ROOM(grammar, grammar->nodes))
        return NB_RULE_NOTHING;
    nb_rule rule = *slot = grammar->nodes.count++;
    *nb_node_of(grammar, rule) = node;
    if (2 * grammar->nodes.count >= grammar->node_index.size)
        index_nodes(grammar);
    return rule;
}

nb_rule nb_node_byte(nb_grammar *grammar, uint8_t byte) {
    return nb_node_make(grammar, NB_NODE_BYTE, 1U + byte, 0, 0);
}

nb_rule nb_node_bytes(nb_grammar *grammar, nb_byte_set set) {
    uint32_t number = nb_set_number(grammar, set);
    return number ? nb_node_make(grammar, NB_NODE_BYTE, number, 0, 0) : NB_RULE_NOTHING;
}

nb_rule nb_node_sequence(nb_grammar *grammar, nb_rule first, nb_rule second) {
    if (first == NB_RULE_NOTHING || second == NB_RULE_EMPTY)
        return first;
    if (second == NB_RULE_NOTHING || first == NB_RULE_EMPTY)
        return second;
    return nb_node_make(grammar, NB_NODE_SEQUENCE, first, second, 0);
}

nb_rule nb_node_choice(nb_grammar *grammar, nb_rule first, nb_rule second) {
    if (first == NB_RULE_NOTHING || first == second)
        return second;
    if (second == NB_RULE_NOTHING)
        return first;
    return nb_node_make(grammar, NB_NODE_CHOICE, first, second, 0);
}

/* Operands are older than their nodes, so one pass down finds what is needed, and one pass up moves it.
 * `visited` first says whether a node is needed, and then where it went. */
nb_rule nb_nodes_collect(nb_grammar *grammar, uint32_t kept, nb_rule rule) {
    nb_node *nodes = grammar->nodes.items;
    uint32_t count = grammar->nodes.count;
    for (uint32_t i = 0; i < count; i++)
        nodes[i].visited = i == rule;
    for (uint32_t i = count; i-- > kept;) {
        if (nodes[i].visited && nodes[i].kind >= NB_NODE_REPEAT)
            nodes[nodes[i].a].visited = true;
        if (nodes[i].visited && nodes[i].kind >= NB_NODE_SEQUENCE)
            nodes[nodes[i].b].visited = true;
    }
    grammar->nodes.count = 0;
    for (uint32_t i = 0; i < count; i++) {
        nb_node node = nodes[i];
        if (i >= kept && !node.visited)
            continue;
        if (i >= kept && node.kind >= NB_NODE_REPEAT)
            node.a = nodes[node.a].visited;
        if (i >= kept && node.kind >= NB_NODE_SEQUENCE)
            node.b = nodes[node.b].visited;
        nb_rule place = grammar->nodes.count++;
        node.row = node.edges = node.searched = 0;
        node.visited = nodes[place].visited;
        nodes[place] = node;
        nodes[i].visited = place;
    }
    rule = nodes[rule].visited;
    for (uint32_t i = 0; i < grammar->nodes.count; i++)
        nodes[i].visited = 0;
    grammar->walks = grammar->searches = 0;
    grammar->edges.count = 1;
    index_nodes(grammar);
    return rule;
}

nb_status nb_grammar_create(nb_grammar **result) {
    nb_grammar *grammar = *result = calloc(1, sizeof *grammar);
    if (!grammar)
        return NB_FAIL_MEMORY();
    grammar->steps_left = NB_MAX_STEPS_TO_BUILD;
    nb_traits of_empty = {.flags = NB_LIVE | NB_NULLABLE | NB_FINITE | NB_MAY_BE_PLAIN};
    NB_PUSH(grammar, grammar->nodes, (nb_node){.kind = NB_NODE_NOTHING, .traits.flags = NB_FINITE});
    NB_PUSH(grammar, grammar->nodes, (nb_node){.kind = NB_NODE_EMPTY, .traits = of_empty});
    NB_PUSH(grammar, grammar->edges, (nb_edge){0});
    NB_PUSH(grammar, grammar->sets, (nb_byte_set){0});
    for (int byte = 0; byte < SINGLE_BYTE_SETS; byte++) {
        nb_byte_set set = {0};
        nb_set_add(&set, (uint8_t)byte);
        NB_PUSH(grammar, grammar->sets, set);
    }
    index_nodes(grammar);
    index_sets(grammar);
    nb_status status = nb_grammar_status(grammar);
    if (status != NB_OK) {
        nb_grammar_free(grammar);
        *result = NULL;
    }
    return status;
}

void nb_grammar_free(nb_grammar *grammar) {
    if (!grammar)
        return;
    NB_FREE_LIST(grammar->nodes);
    NB_FREE_LIST(grammar->sets);
    NB_FREE_LIST(grammar->edges);
    free_index(&grammar->node_index);
    free_index(&grammar->set_index);
    NB_FREE_LIST(grammar->tokens);
    NB_FREE_LIST(grammar->pending);
    NB_FREE_LIST(grammar->unvisited);
    NB_FREE_LIST(grammar->parts);
    NB_FREE_LIST(grammar->keys);
    free(grammar);
}
