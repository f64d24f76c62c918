/* What a grammar is made of, for the files of this folder.
 *
 * A rule is a node of an expression over bytes. Equal nodes are stored once, so a number names a set of
 * texts. The derivative of a rule by a byte is the rule for what may follow that byte, and is again a node.
 * So the same nodes serve as the grammar, as the parser's stack, and as the states of an automaton that is
 * built only as far as it is used.
 *
 * A token is the byte NB_TOKEN_MARK, which UTF-8 never has, and the four bytes of its id. */
#ifndef NB_GRAMMAR_NODES_H
#define NB_GRAMMAR_NODES_H

#include "base/meter.h"
#include "grammar/byte_set.h"
#include "grammar/grammar.h"

enum {
    NB_MAX_NODES = 1 << 21,
    NB_MAX_EDGES = 1 << 21,
    NB_MAX_PRODUCT_NESTING = 64,
    /* A step of work is about that of looking at one node. */
    NB_MAX_STEPS_TO_BUILD = 30 * 1000 * 1000,
    NB_MAX_STEPS_A_TOKEN = 4 * 1000 * 1000,
    NB_TOKEN_MARK = 0xff,
    NB_TOKEN_CODE_BYTES = 5,
    NB_ANY_LENGTH = UINT8_MAX,
};

typedef enum nb_node_kind {
    NB_NODE_NOTHING,
    NB_NODE_EMPTY,
    NB_NODE_BYTE,      /* one of set `a` */
    NB_NODE_REMAINDER, /* the rest of a multiple of `a`, whose digits so far leave `b`; `c` is below */
    NB_NODE_DECLARED,  /* stands for `a`, the only operand that may be newer than its node */
    NB_NODE_REPEAT,    /* `a`, from `b` to `c` times */
    NB_NODE_SEQUENCE,  /* `a`, then `b` */
    NB_NODE_CHOICE,    /* `a` or `b` */
    NB_NODE_BOTH,      /* `a` and `b`. This and the next are called products. */
    NB_NODE_EXCEPT,    /* `a` and not `b` */
} nb_node_kind;

/* A remainder's `c` is the count of decimals to come, and this once the point is past. */
enum { NB_PAST_POINT = 0x100 };

/* A plain character is one that nearly all free text admits: see nb_plain_ranges. */
typedef enum nb_node_flag {
    NB_LIVE = 1,           /* it matches some text. For a product, that is unknown until it is searched. */
    NB_DEAD = 2,           /* a product that was searched in vain */
    NB_NULLABLE = 4,       /* it matches the empty text */
    NB_RECURSIVE = 8,      /* a declared rule is inside */
    NB_FINITE = 16,        /* surely so many texts */
    NB_INFINITE = 32,      /* likewise */
    NB_EVERY_PLAIN = 64,   /* it surely matches each plain character */
    NB_MAY_BE_PLAIN = 128, /* it may match some text of plain characters alone */
    NB_EVERYTHING = 256,   /* it surely matches every text of some spelling */
} nb_node_flag;

/* What follows from a node's operands. */
typedef struct nb_traits {
    uint32_t first;    /* the set of bytes that may start it; more than that if a product is first */
    uint32_t shortest; /* about the bytes of its shortest text, to guide searches */
    uint16_t flags;
    uint16_t nesting;   /* of products */
    uint16_t min_plain; /* any so many plain characters can start it; NB_ANY_LENGTH if there is no end */
    uint16_t max_plain; /* no more of them can; NB_ANY_LENGTH if unknown */
} nb_traits;

typedef struct nb_node {
    uint16_t kind;
    uint16_t row; /* in the matcher's table, or 0 */
    uint32_t a, b, c;
    nb_traits traits;
    uint32_t shape;    /* a hash that leaves out the counts of repeats */
    uint32_t edges;    /* its newest edge, or 0 */
    uint32_t visited;  /* the last walk that came by */
    uint32_t searched; /* the last search that did */
} nb_node;

/* A known derivative, and all the bytes that give it. */
typedef struct nb_edge {
    nb_byte_set bytes;
    nb_rule target;
    uint32_t older; /* the same node's edge before it, or 0 */
} nb_edge;

#define NB_LIST(type)                                                                                        \
    struct {                                                                                                 \
        type *items;                                                                                         \
        uint32_t count, capacity;                                                                            \
    }
/* False if the grammar has failed for want of memory. */
#define NB_ROOM(grammar, list)                                                                               \
    ((list).count < (list).capacity ||                                                                       \
     nb_list_grow(grammar, &(list).items, &(list).capacity, sizeof *(list).items))
#define NB_PUSH(grammar, list, ...)                                                                          \
    ((void)(NB_ROOM(grammar, list) && ((list).items[(list).count++] = (__VA_ARGS__), true)))
#define NB_FREE_LIST(list) nb_metered_free((list).items, (list).capacity * sizeof *(list).items)

typedef NB_LIST(uint32_t) nb_numbers;

/* Numbers of nodes or sets, placed by their hashes. 0 is a free slot. */
typedef struct nb_index {
    uint32_t *slots;
    uint32_t size;
} nb_index;

struct nb_grammar {
    NB_LIST(nb_node) nodes;
    NB_LIST(nb_byte_set) sets; /* the empty set, then each single byte, then the others */
    NB_LIST(nb_edge) edges;
    nb_index node_index, set_index;
    nb_numbers tokens; /* those that rules name */
    uint32_t declared_count;
    nb_rule any_character[NB_SPELL_JSON_ANY + 1];

    nb_numbers pending, unvisited, parts; /* derive.c's stacks */
    NB_LIST(uint64_t) keys;
    uint32_t walks, searches;

    int64_t steps_left;
    bool is_matching; /* and no longer being built */
    nb_status status;
    const char *failure;
};

/* Only the first failure is kept. Gives NB_RULE_NOTHING. */
nb_rule nb_grammar_fail(nb_grammar *grammar, nb_status status, const char *message);
void nb_grammar_fail_for_work(nb_grammar *grammar);
bool nb_list_grow(nb_grammar *grammar, void *items, uint32_t *capacity, size_t item_bytes);

/* False if the grammar has failed, now or before. */
static inline bool nb_spend(nb_grammar *grammar, size_t steps) {
    grammar->steps_left -= (int64_t)steps;
    if (grammar->steps_left < 0)
        nb_grammar_fail_for_work(grammar);
    return grammar->status == NB_OK;
}

/* Making a node may move all nodes and sets. */
static inline nb_node *nb_node_of(const nb_grammar *grammar, nb_rule rule) {
    return &grammar->nodes.items[rule];
}

static inline bool nb_rule_is(const nb_grammar *grammar, nb_rule rule, nb_node_flag flag) {
    return nb_node_of(grammar, rule)->traits.flags & flag;
}

static inline const nb_byte_set *nb_first_bytes(const nb_grammar *grammar, nb_rule rule) {
    return &grammar->sets.items[nb_node_of(grammar, rule)->traits.first];
}

static inline bool nb_is_product(const nb_node *node) {
    return node->kind == NB_NODE_BOTH || node->kind == NB_NODE_EXCEPT;
}

/* nodes.c */
uint32_t nb_set_number(nb_grammar *grammar, nb_byte_set set);
nb_rule nb_node_make(nb_grammar *grammar, nb_node_kind kind, uint32_t a, uint32_t b, uint32_t c);
nb_rule nb_node_byte(nb_grammar *grammar, uint8_t byte);
nb_rule nb_node_bytes(nb_grammar *grammar, nb_byte_set set);
nb_rule nb_node_sequence(nb_grammar *grammar, nb_rule first, nb_rule second);
nb_rule nb_node_choice(nb_grammar *grammar, nb_rule first, nb_rule second);
/* Frees all edges and rows, and the nodes past the first `kept` that `rule` does not need. Gives its new
 * number. */
nb_rule nb_nodes_collect(nb_grammar *grammar, uint32_t kept, nb_rule rule);

/* traits.c */
enum { NB_PLAIN_RANGES = 6 };
extern const nb_code_range nb_plain_ranges[NB_PLAIN_RANGES];
/* The bytes that may start a plain character, and those that may go on with one. */
extern const nb_byte_set nb_plain_leads, nb_continuations;
nb_traits nb_traits_of(nb_grammar *grammar, const nb_node *node);
/* Brings the traits of recursive rules up to date with all definitions. */
void nb_traits_settle(nb_grammar *grammar);

/* derive.c: the result is live, or NB_RULE_NOTHING. `same` loses the bytes that may give another. */
nb_rule nb_derive(nb_grammar *grammar, nb_rule rule, uint8_t byte, nb_byte_set *same);
nb_rule nb_derive_text(nb_grammar *grammar, nb_rule rule, nb_text text);

/* products.c: the result is live, or NB_RULE_NOTHING. */
nb_rule nb_live_product(nb_grammar *grammar, nb_node_kind kind, nb_rule a, nb_rule b);

/* remainders.c */
nb_traits nb_remainder_traits(nb_grammar *grammar, const nb_node *node);
/* Whether `rule` is a remainder that needs more digits than any text of `other` has. */
bool nb_remainder_outruns(const nb_grammar *grammar, nb_rule rule, nb_rule other);
nb_rule nb_remainder_derive(nb_grammar *grammar, nb_node node, uint8_t byte);

static inline nb_text nb_token_code(int32_t token, uint8_t code[NB_TOKEN_CODE_BYTES]) {
    code[0] = NB_TOKEN_MARK;
    for (int i = 1; i < NB_TOKEN_CODE_BYTES; i++)
        code[i] = (uint8_t)((uint32_t)token >> 8 * (i - 1));
    return (nb_text){(const char *)code, NB_TOKEN_CODE_BYTES};
}

static inline bool nb_grammar_names(const nb_grammar *grammar, int32_t token) {
    for (uint32_t i = 0; i < grammar->tokens.count; i++)
        if (grammar->tokens.items[i] == (uint32_t)token)
            return true;
    return false;
}

#endif
