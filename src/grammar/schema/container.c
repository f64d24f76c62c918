/* A container is read as a machine whose state is the next slot, the count of entries and the tallies. No
 * step lowers a state, so the states are found in rising order, and get their rules in falling order. */
#include "grammar/schema/container.h"

enum { MAX_STATES = 20000, MAX_CHOSEN_TALLIES = 6 };

typedef struct state {
    uint32_t slot;
    uint32_t count;   /* of entries, as far as it matters */
    uint64_t tallies; /* a digit for each, in a mixed radix */
    nb_rule more;     /* one or more entries, and the end */
    bool may_end;
} state;

typedef struct machine {
    nb_compiler *c;
    const nb_container *container;
    state *states; /* sorted */
    size_t count;
    nb_rule comma, close;
} machine;

/* The count beyond which nothing changes, or nothing is allowed. */
static uint32_t ceiling(uint32_t min, uint32_t max) {
    return max == NB_UNBOUNDED ? min : max;
}

uint32_t nb_container_add_tally(nb_compiler *c, nb_container *container, nb_tally tally, yyjson_val *source) {
    uint64_t combinations = ceiling(tally.min, tally.max) + 1ULL;
    for (unsigned i = 0; i < container->tally_count; i++)
        combinations =
            nb_size_mul(combinations, ceiling(container->tallies[i].min, container->tallies[i].max) + 1ULL);
    if (container->tally_count == NB_MAX_TALLIES || combinations == UINT64_MAX)
        nb_schema_too_complex(c, source);
    container->tallies[container->tally_count] = tally;
    return 1U << container->tally_count++;
}

void nb_container_fill(nb_compiler *c, nb_container *container, nb_slot *slot, nb_term *term,
                       nb_place place) {
    uint32_t chosen = 0;
    for (unsigned i = 0; i < container->tally_count; i++)
        if (place.tallies >> i & 1)
            *(container->tallies[i].value == c->anything ? &place.certain : &chosen) |= 1U << i;
    if (__builtin_popcount(chosen) > MAX_CHOSEN_TALLIES)
        nb_schema_too_complex(c, NULL);
    uint32_t subset = 0;
    do {
        nb_term *value = term;
        for (unsigned i = 0; i < container->tally_count; i++) {
            const nb_tally *tally = &container->tallies[i];
            if (subset >> i & 1)
                value = nb_term_and(c, value, tally->value);
            else if (chosen >> i & 1 && tally->max != NB_UNBOUNDED)
                value = nb_term_and(c, value, nb_formula_not(c, tally->value));
        }
        nb_rule rule = nb_value_rule(c, value, container->syntax, place.key);
        nb_entry entry = {NB_SEQUENCE(c->grammar, place.before, rule, place.after), subset | place.certain,
                          /* A later member could repeat its key, and so take its place. */
                          .is_last = subset && container->is_object && slot == &container->others};
        if (entry.rule != NB_RULE_NOTHING)
            NB_APPEND(c, slot->entries, slot->count, entry);
        subset = (subset - chosen) & chosen;
    } while (subset);
}

/* ---- States ---- */

static int compare(const state *a, const state *b) {
    if (a->slot != b->slot)
        return a->slot < b->slot ? -1 : 1;
    if (a->count != b->count)
        return a->count < b->count ? -1 : 1;
    return (a->tallies > b->tallies) - (a->tallies < b->tallies);
}

/* Adds it if it is new. */
static state *find(machine *m, state wanted) {
    size_t low = 0;
    for (size_t high = m->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (compare(&m->states[middle], &wanted) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    nb_schema_spend(m->c, 4);
    if (low == m->count || compare(&m->states[low], &wanted) != 0) {
        if (m->count == MAX_STATES)
            nb_schema_fail(m->c, NB_ERROR_LIMIT, NULL,
                           "has too much to count in one array or object; lower or remove its maxItems, "
                           "maxProperties, minContains or maxContains");
        nb_schema_spend(m->c, (m->count - low) / 32);
        m->states = nb_schema_grow(m->c, m->states, m->count, sizeof *m->states);
        memmove(m->states + low + 1, m->states + low, (m->count++ - low) * sizeof *m->states);
        m->states[low] = (state){wanted.slot, wanted.count, wanted.tallies, NB_RULE_NOTHING, false};
    }
    return &m->states[low];
}

/* With `for_good`, also that no further entry can break one. */
static bool has_met_tallies(const nb_container *container, uint64_t tallies, bool for_good) {
    for (unsigned i = 0; i < container->tally_count; i++) {
        nb_tally tally = container->tallies[i];
        uint64_t radix = ceiling(tally.min, tally.max) + 1ULL;
        if (tallies % radix < tally.min || (for_good && tally.max != NB_UNBOUNDED))
            return false;
        tallies /= radix;
    }
    return true;
}

/* Then only the others' number matters. */
static bool is_plain(const nb_container *container, const state *at) {
    return at->slot == container->slot_count && has_met_tallies(container, at->tallies, true);
}

static const nb_slot *slot_of(const nb_container *container, const state *at) {
    return at->slot < container->slot_count ? &container->slots[at->slot] : &container->others;
}

static bool may_skip(const nb_container *container, const state *at) {
    return container->is_object && at->slot < container->slot_count && !slot_of(container, at)->is_required;
}

static state skipped(state at) {
    at.slot++;
    return at;
}

static bool has_room(const nb_container *container, const state *at) {
    bool is_other_key = container->is_object && at->slot == container->slot_count;
    return at->count < container->max && !(is_other_key && at->count + 1 < container->min);
}

/* False if the entry may not come next. */
static bool step(const nb_container *container, state *at, const nb_entry *entry) {
    if (!has_room(container, at))
        return false;
    at->slot += at->slot < container->slot_count;
    at->count += at->count < ceiling(container->min, container->max);
    uint64_t unit = 1;
    for (unsigned i = 0; i < container->tally_count; i++) {
        nb_tally tally = container->tallies[i];
        uint64_t radix = ceiling(tally.min, tally.max) + 1ULL;
        bool is_full = at->tallies / unit % radix == radix - 1;
        if (entry->tallies >> i & 1 && is_full && tally.max != NB_UNBOUNDED)
            return false;
        at->tallies += entry->tallies >> i & 1 && !is_full ? unit : 0;
        unit *= radix;
    }
    return true;
}

static void find_states(machine *m) {
    find(m, (state){0});
    for (size_t i = 0; i < m->count; i++) {
        state at = m->states[i];
        const nb_slot *slot = slot_of(m->container, &at);
        if (may_skip(m->container, &at))
            find(m, skipped(at));
        for (size_t j = 0; j < slot->count && !is_plain(m->container, &at); j++) {
            state next = at;
            nb_schema_spend(m->c, 1 + m->container->tally_count);
            if (step(m->container, &next, &slot->entries[j]))
                find(m, next);
        }
    }
}

/* ---- Rules ---- */

static nb_rule plain_rule(const machine *m, const state *at) {
    const nb_container *container = m->container;
    nb_grammar *grammar = m->c->grammar;
    if (!has_room(container, at))
        return NB_RULE_NOTHING;
    nb_rule entry = NB_RULE_NOTHING;
    for (size_t i = 0; i < container->others.count; i++)
        if (!container->others.entries[i].is_last)
            entry = NB_CHOICE(grammar, entry, container->others.entries[i].rule);
    uint32_t min = container->min > at->count ? container->min - at->count - 1 : 0;
    uint32_t max = container->max == NB_UNBOUNDED ? NB_UNBOUNDED : container->max - at->count - 1;
    return NB_SEQUENCE(grammar, entry,
                       nb_rule_repeat(grammar, NB_SEQUENCE(grammar, m->comma, entry), min, max), m->close);
}

static nb_rule stepping_rule(machine *m, const state *at, nb_rule *ways) {
    nb_grammar *grammar = m->c->grammar;
    const nb_slot *slot = slot_of(m->container, at);
    size_t count = 0;
    nb_rule loop = NB_RULE_NOTHING; /* the entries that leave the state as it is */
    for (const nb_entry *entry = slot->entries; entry && entry < slot->entries + slot->count; entry++) {
        state stepped = *at;
        if (!step(m->container, &stepped, entry))
            continue;
        const state *next = find(m, stepped);
        if (next == at) {
            loop = entry->is_last ? loop : NB_CHOICE(grammar, loop, entry->rule);
            continue;
        }
        nb_rule end = next->may_end ? m->close : NB_RULE_NOTHING;
        nb_rule more = entry->is_last ? NB_RULE_NOTHING : NB_SEQUENCE(grammar, m->comma, next->more);
        ways[count++] = NB_SEQUENCE(grammar, entry->rule, NB_CHOICE(grammar, end, more));
    }
    if (may_skip(m->container, at))
        ways[count++] = find(m, skipped(*at))->more;
    if (loop == NB_RULE_NOTHING)
        return nb_rule_choice(grammar, ways, count);
    if (at->may_end)
        ways[count++] = NB_SEQUENCE(grammar, loop, m->close);
    nb_rule loops = nb_rule_repeat(grammar, NB_SEQUENCE(grammar, loop, m->comma), 0, NB_UNBOUNDED);
    return NB_SEQUENCE(grammar, loops, nb_rule_choice(grammar, ways, count));
}

nb_rule nb_container_rule(nb_compiler *c, const nb_container *container, const char *open,
                          const char *close) {
    nb_grammar *grammar = c->grammar;
    nb_rule space = nb_schema_whitespace(c), closing = nb_schema_literal(c, close);
    machine m = {.c = c,
                 .container = container,
                 .comma = NB_SEQUENCE(grammar, nb_schema_literal(c, container->syntax->comma), space),
                 .close = NB_SEQUENCE(grammar, space, closing)};
    find_states(&m);
    size_t slots_needed = 0, most_entries = container->others.count;
    for (size_t i = 0; i < container->slot_count; i++) {
        slots_needed = container->slots[i].is_required ? i + 1 : slots_needed;
        most_entries = NB_MAX(most_entries, container->slots[i].count);
    }
    nb_rule *ways = nb_schema_allocate(c, most_entries + 2, sizeof *ways);
    for (size_t i = m.count; i > 0; i--) {
        state *at = &m.states[i - 1];
        at->may_end = at->slot >= slots_needed && at->count >= container->min &&
                      has_met_tallies(container, at->tallies, false);
        at->more = is_plain(container, at) ? plain_rule(&m, at) : stepping_rule(&m, at, ways);
    }
    nb_rule inside = NB_CHOICE(grammar, m.states[0].may_end ? closing : NB_RULE_NOTHING, m.states[0].more);
    return NB_SEQUENCE(grammar, nb_schema_literal(c, open), space, inside);
}
