/* What can be said of a node from its operands alone. A declared rule starts as one that matches nothing, and
 * the traits of all that use it are worked out again until none changes. */
#include "grammar/nodes.h"

#include "base/numbers.h"

/* All but what JSON must escape, and what ends a line for a pattern's dot. */
const nb_code_range nb_plain_ranges[NB_PLAIN_RANGES] = {
    {' ', '!'}, {'#', '['}, {']', '~'}, {0xa0, 0x2027}, {0x202a, 0xd7ff}, {0xe000, NB_LAST_CODE_POINT},
};
const nb_byte_set nb_plain_leads = {{
    UINT64_MAX << ' ' & ~(1ULL << '"'),
    ~(1ULL << '\\' % 64),
    0,
    ~(1ULL << NB_TOKEN_MARK % 64),
}};
const nb_byte_set nb_continuations = {{0, 0, UINT64_MAX, 0}};

static uint32_t united(nb_grammar *grammar, uint32_t first, uint32_t second) {
    if (first == second || !first || !second)
        return first | second;
    const nb_byte_set *sets = grammar->sets.items;
    nb_byte_set set = sets[first];
    nb_set_add_all(&set, &sets[second]);
    if (nb_set_equals(&set, &sets[first]))
        return first;
    return nb_set_equals(&set, &sets[second]) ? second : nb_set_number(grammar, set);
}

static uint32_t clamped(uint64_t length) {
    return (uint32_t)NB_MIN(length, UINT32_MAX);
}

static uint16_t at_least(uint64_t characters) {
    return (uint16_t)NB_MIN(characters, NB_ANY_LENGTH - 1);
}

static uint16_t at_most(uint64_t characters) {
    return (uint16_t)NB_MIN(characters, NB_ANY_LENGTH);
}

static nb_traits of_byte(const nb_grammar *grammar, uint32_t set) {
    bool starts_plain = nb_set_meets(&grammar->sets.items[set], &nb_plain_leads);
    bool continues = nb_set_meets(&grammar->sets.items[set], &nb_continuations);
    return (nb_traits){.first = set,
                       .shortest = 1,
                       .flags = NB_LIVE | NB_FINITE | (starts_plain || continues ? NB_MAY_BE_PLAIN : 0),
                       .max_plain = starts_plain};
}

static nb_traits of_declared(nb_traits body) {
    return (nb_traits){.first = body.first,
                       .shortest = 1,
                       .flags = (body.flags & (NB_LIVE | NB_NULLABLE)) | NB_RECURSIVE | NB_MAY_BE_PLAIN,
                       .max_plain = NB_ANY_LENGTH};
}

static nb_traits of_repeat(const nb_grammar *grammar, nb_rule rule, uint32_t min, uint32_t max) {
    nb_traits body = nb_node_of(grammar, rule)->traits, traits = body;
    for (size_t i = 0; i < NB_COUNT(grammar->any_character); i++)
        if (rule == grammar->any_character[i] && min == 0 && max == NB_UNBOUNDED)
            traits.flags |= NB_EVERYTHING;
    traits.shortest = clamped((uint64_t)body.shortest * min);
    if (min == 0)
        traits.flags |= NB_LIVE | NB_NULLABLE | NB_MAY_BE_PLAIN;
    if (min > 1)
        traits.flags &= ~NB_EVERY_PLAIN;
    if (max == NB_UNBOUNDED)
        traits.flags &= ~NB_FINITE;
    if (max == NB_UNBOUNDED && body.flags & NB_LIVE && !(body.flags & NB_NULLABLE))
        traits.flags |= NB_INFINITE;
    if (body.flags & NB_EVERY_PLAIN)
        traits.min_plain = max == NB_UNBOUNDED ? NB_ANY_LENGTH : NB_MAX(body.min_plain, at_least(max));
    if (body.flags & NB_MAY_BE_PLAIN)
        traits.max_plain = at_most((uint64_t)body.max_plain * max);
    return traits;
}

static nb_traits of_sequence(nb_grammar *grammar, nb_traits a, nb_traits b) {
    int both = a.flags & b.flags, either = a.flags | b.flags;
    nb_traits traits = {.flags = either & NB_RECURSIVE, .nesting = NB_MAX(a.nesting, b.nesting)};
    if (!(both & NB_LIVE))
        return traits;
    traits.flags |= (both & (NB_LIVE | NB_NULLABLE | NB_FINITE | NB_MAY_BE_PLAIN)) | (either & NB_INFINITE);
    if (both & NB_NULLABLE)
        traits.flags |= either & NB_EVERYTHING;
    traits.first = a.flags & NB_NULLABLE ? united(grammar, a.first, b.first) : a.first;
    traits.shortest = clamped((uint64_t)a.shortest + b.shortest);
    traits.min_plain = a.min_plain;
    if (a.flags & NB_NULLABLE)
        traits.min_plain = NB_MAX(a.min_plain, b.min_plain);
    if (a.flags & NB_EVERY_PLAIN) {
        uint16_t after_one = b.min_plain == NB_ANY_LENGTH ? NB_ANY_LENGTH : at_least(b.min_plain + 1U);
        traits.min_plain = NB_MAX(traits.min_plain, after_one);
    }
    traits.max_plain = a.flags & NB_MAY_BE_PLAIN ? at_most(a.max_plain + b.max_plain) : a.max_plain;
    return traits;
}

static nb_traits of_choice(nb_grammar *grammar, nb_traits a, nb_traits b) {
    return (nb_traits){.first = united(grammar, a.first, b.first),
                       .shortest = NB_MIN(a.shortest, b.shortest),
                       .flags = ((a.flags | b.flags) & ~NB_FINITE) | (a.flags & b.flags & NB_FINITE),
                       .nesting = NB_MAX(a.nesting, b.nesting),
                       .min_plain = NB_MAX(a.min_plain, b.min_plain),
                       .max_plain = NB_MAX(a.max_plain, b.max_plain)};
}

static nb_traits of_both(nb_grammar *grammar, nb_traits a, nb_traits b) {
    nb_byte_set first = grammar->sets.items[a.first];
    nb_set_keep(&first, &grammar->sets.items[b.first]);
    int both = a.flags & b.flags, either = a.flags | b.flags;
    return (nb_traits){.first = nb_set_number(grammar, first),
                       .shortest = NB_MAX(a.shortest, b.shortest),
                       .flags = (both & NB_NULLABLE ? NB_LIVE | NB_NULLABLE : 0) | (both & NB_MAY_BE_PLAIN) |
                                (either & NB_FINITE),
                       .nesting = NB_MAX(a.nesting, b.nesting) + 1,
                       .max_plain = NB_MIN(a.max_plain, b.max_plain)};
}

static nb_traits of_except(nb_traits a, nb_traits b) {
    nb_traits traits = a;
    traits.flags &= NB_FINITE | NB_MAY_BE_PLAIN;
    traits.nesting = NB_MAX(a.nesting, b.nesting) + 1;
    if (a.flags & ~b.flags & NB_NULLABLE)
        traits.flags |= NB_LIVE | NB_NULLABLE;
    /* Taking a few texts from endlessly many leaves endlessly many. */
    if (a.flags & NB_INFINITE && b.flags & NB_FINITE)
        traits.flags |= NB_LIVE | NB_INFINITE;
    if (a.min_plain != NB_ANY_LENGTH || !(b.flags & NB_FINITE))
        traits.min_plain = 0;
    return traits;
}

nb_traits nb_traits_of(nb_grammar *grammar, const nb_node *node) {
    if (node->kind == NB_NODE_BYTE)
        return of_byte(grammar, node->a);
    if (node->kind == NB_NODE_REMAINDER)
        return nb_remainder_traits(grammar, node);
    nb_traits a = nb_node_of(grammar, node->a)->traits;
    if (node->kind == NB_NODE_DECLARED)
        return of_declared(a);
    if (node->kind == NB_NODE_REPEAT)
        return of_repeat(grammar, node->a, node->b, node->c);
    nb_traits b = nb_node_of(grammar, node->b)->traits;
    if (node->kind == NB_NODE_SEQUENCE)
        return of_sequence(grammar, a, b);
    if (node->kind == NB_NODE_CHOICE)
        return of_choice(grammar, a, b);
    return node->kind == NB_NODE_BOTH ? of_both(grammar, a, b) : of_except(a, b);
}

/* Updates a recursive rule and those inside it, operands first. Gives whether any changed. */
static bool update(nb_grammar *grammar, nb_rule root, uint32_t walk) {
    nb_numbers *stack = &grammar->unvisited;
    bool changed = false;
    stack->count = 0;
    NB_PUSH(grammar, *stack, root);
    while (stack->count && nb_spend(grammar, 1)) {
        nb_node *node = nb_node_of(grammar, stack->items[stack->count - 1]);
        node->visited = walk;
        nb_rule next = node->a;
        if (!nb_rule_is(grammar, next, NB_RECURSIVE) || nb_node_of(grammar, next)->visited == walk)
            next = node->kind >= NB_NODE_SEQUENCE ? node->b : NB_RULE_NOTHING;
        if (nb_rule_is(grammar, next, NB_RECURSIVE) && nb_node_of(grammar, next)->visited != walk) {
            NB_PUSH(grammar, *stack, next);
            continue;
        }
        nb_traits traits = nb_traits_of(grammar, node);
        changed |= memcmp(&traits, &node->traits, sizeof traits) != 0;
        node->traits = traits;
        stack->count--;
    }
    return changed;
}

void nb_traits_settle(nb_grammar *grammar) {
    for (bool changed = grammar->declared_count; changed && nb_spend(grammar, grammar->nodes.count / 4);) {
        changed = false;
        uint32_t walk = ++grammar->walks;
        for (nb_rule rule = 0; rule < grammar->nodes.count; rule++)
            if (nb_rule_is(grammar, rule, NB_RECURSIVE) && nb_node_of(grammar, rule)->visited != walk)
                changed |= update(grammar, rule, walk);
    }
}
