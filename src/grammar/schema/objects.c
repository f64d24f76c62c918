/* The shapes of objects. Named keys come first, in the schema's order, and then any others. An NB_PROPERTY
 * or an NB_MEMBERS that does not hold asks for a member of its kind that fails its child. */
#include "grammar/schema/container.h"

#include <stdlib.h>

enum { MAX_KEY_KINDS = 64 };

static bool has_name(const nb_formula *atom) {
    return atom->kind == NB_PROPERTY || atom->kind == NB_REQUIRED;
}

static bool requires_name(const nb_shape *fact) {
    return has_name(fact->atom) && fact->holds == (fact->atom->kind == NB_REQUIRED);
}

/* Checkers may disagree on whether a key matches a pattern. Such a key must obey an NB_MEMBERS that holds,
 * and cannot be the one to fail another. So this gives the keys that surely do not match for the first, and
 * those that surely do for the second. */
static const nb_term *sure_keys(nb_compiler *c, const nb_shape *fact) {
    nb_term *strings = nb_term_and(c, &c->any_value, c->any_string);
    nb_formula *keys = fact->atom->keys;
    return nb_term_solve(c, nb_term_and(c, strings, fact->holds ? nb_formula_not(c, keys) : keys));
}

static bool is_about(nb_compiler *c, const nb_shape *fact, nb_text name) {
    const nb_formula *members = fact->atom;
    if (nb_formula_has_text(members->names, name))
        return false;
    if (members->keys == c->anything)
        return true;
    const nb_term *keys = sure_keys(c, fact);
    for (size_t i = 0; i < keys->shape_count; i++)
        if (nb_string_has(c, keys->shapes[i], name))
            return !fact->holds;
    return fact->holds;
}

/* What the value of one named key must match. */
static nb_term *member_term(nb_compiler *c, const nb_shape *shape, nb_text name) {
    size_t base = nb_stack_size(c), length = 0;
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older, length++) {
        nb_formula *atom = fact->atom;
        if (atom->kind == NB_MEMBERS && fact->holds && is_about(c, fact, name))
            nb_schema_push(c, atom->child);
        else if (atom->kind == NB_PROPERTY && nb_same_text(atom->name, name))
            nb_schema_push(c, fact->holds ? atom->child : nb_formula_not(c, atom->child));
        else if (atom->kind == NB_REQUIRED && !fact->holds && nb_same_text(atom->name, name))
            nb_schema_push(c, c->nothing);
    }
    nb_schema_spend(c, length * (1 + name.length / 256) / 4);
    return nb_term_from_stack(c, base);
}

/* The names, if the shape has no others. */
static const nb_formula *only_names(const nb_compiler *c, const nb_shape *shape) {
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older) {
        const nb_formula *atom = fact->atom;
        if (atom->kind == NB_MEMBERS && fact->holds && atom->keys == c->anything && atom->child == c->nothing)
            return atom->names;
    }
    return NULL;
}

static bool may_fail(nb_compiler *c, const nb_shape *shape, const nb_shape *members) {
    nb_formula *failure = nb_formula_not(c, members->atom->child);
    const nb_formula *names = only_names(c, shape);
    if (!names)
        return nb_term_is_possible(c, nb_term_and(c, &c->any_value, failure));
    nb_schema_spend(c, names->count);
    for (size_t i = 0; i < names->count; i++)
        if (is_about(c, members, names->texts[i]) &&
            nb_term_is_possible(c, nb_term_and(c, member_term(c, shape, names->texts[i]), failure)))
            return true;
    return false;
}

bool nb_object_is_possible(nb_compiler *c, const nb_shape *shape) {
    uint32_t min, max;
    if (!nb_shape_counts(shape, &min, &max))
        return false;
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older) {
        if (requires_name(fact) && (!max || !nb_term_is_possible(c, member_term(c, shape, fact->atom->name))))
            return false;
        if (fact->atom->kind == NB_MEMBERS && !fact->holds && !may_fail(c, shape, fact))
            return false;
    }
    return true;
}

static const nb_text *only_text(const nb_shape *shape) {
    const nb_formula *listed = nb_shape_find(shape, NB_TEXTS);
    return listed && listed->count == 1 ? listed->texts : NULL;
}

nb_tag nb_shape_tag(nb_compiler *c, const nb_shape *shape) {
    nb_tag tag = {{"", 0}, only_text(shape)};
    for (const nb_shape *fact = shape; fact->atom && !tag.value; fact = fact->older) {
        if (!requires_name(fact))
            continue;
        nb_term *value = member_term(c, shape, fact->atom->name);
        if (nb_term_is_possible(c, value) && value->solution == NB_SOLVED && value->shape_count == 1)
            tag = (nb_tag){fact->atom->name, only_text(value->shapes[0])};
    }
    return tag;
}

/* ---- Named keys ---- */

typedef struct named_key {
    nb_text name; /* first, for nb_compare_texts */
    size_t rank;  /* lower comes earlier */
    bool is_required;
} named_key;

static int compare_ranks(const void *first, const void *second) {
    const named_key *a = first, *b = second;
    return (a->rank > b->rank) - (a->rank < b->rank);
}

static int lower_case(char byte) {
    return byte >= 'A' && byte <= 'Z' ? byte - 'A' + 'a' : (uint8_t)byte;
}

static int compare_as_dictsort(const void *first, const void *second) {
    nb_text a = ((const named_key *)first)->name, b = ((const named_key *)second)->name;
    for (size_t i = 0; i < a.length && i < b.length; i++)
        if (lower_case(a.data[i]) != lower_case(b.data[i]))
            return lower_case(a.data[i]) - lower_case(b.data[i]);
    return a.length != b.length ? (a.length > b.length) - (a.length < b.length)
                                : compare_ranks(first, second);
}

/* A key ranks where "properties" first lists it, or else after all that are listed. */
static named_key *list_keys(nb_compiler *c, const nb_shape *shape, size_t *count) {
    named_key *keys = NULL;
    size_t mentions = 0;
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older) {
        if (!has_name(fact->atom))
            continue;
        size_t last_rank = fact->atom->kind == NB_PROPERTY && fact->holds ? SIZE_MAX / 2 : SIZE_MAX;
        named_key key = {fact->atom->name, last_rank - mentions, requires_name(fact)};
        NB_APPEND(c, keys, mentions, key);
    }
    *count = 0;
    if (!mentions)
        return NULL;
    qsort(keys, mentions, sizeof *keys, nb_compare_texts);
    for (size_t i = 0; i < mentions; i++) {
        if (!*count || !nb_same_text(keys[*count - 1].name, keys[i].name))
            keys[(*count)++] = keys[i];
        named_key *kept = &keys[*count - 1];
        kept->rank = NB_MIN(kept->rank, keys[i].rank);
        kept->is_required |= keys[i].is_required;
    }
    bool is_sorted = c->options.syntax && c->options.syntax->sorted_keys;
    qsort(keys, *count, sizeof *keys, is_sorted ? compare_as_dictsort : compare_ranks);
    return keys;
}

/* ---- Rules ---- */

typedef struct object {
    nb_container container;
    const nb_shape *shape;
    const nb_shape *failing[NB_MAX_TALLIES]; /* the NB_MEMBERS of each tally */
    named_key *keys;
    size_t key_count;
} object;

static nb_spelling key_spelling(const nb_compiler *c, const nb_object_syntax *syntax) {
    return syntax->bare_keys ? NB_SPELL_UTF8 : nb_string_spelling(c);
}

static nb_place place_after(nb_compiler *c, const nb_object_syntax *syntax, nb_rule key) {
    nb_rule space =
        c->options.syntax ? NB_RULE_EMPTY : nb_rule_optional(c->grammar, nb_schema_literal(c, " "));
    return (nb_place){.before = NB_SEQUENCE(c->grammar, nb_schema_literal(c, syntax->before_key), key,
                                            nb_schema_literal(c, syntax->colon), space),
                      .after = nb_schema_literal(c, syntax->after_value)};
}

static nb_rule named_key_rule(nb_compiler *c, const nb_object_syntax *syntax, nb_text name) {
    nb_schema_spend(c, name.length);
    nb_rule key = nb_rule_text(c->grammar, name, key_spelling(c, syntax));
    if (!syntax->bare_keys)
        return nb_string_quoted(c, key);
    if (c->options.syntax->quote)
        return name.length && strcspn(name.data, ",:{}[]<") == name.length ? key : nb_string_quoted(c, key);
    return strlen(name.data) < name.length || strstr(name.data, syntax->colon) ? NB_RULE_NOTHING : key;
}

static void fill_named(nb_compiler *c, object *o) {
    nb_container *container = &o->container;
    container->slots = nb_schema_allocate(c, o->key_count, sizeof *container->slots);
    for (size_t i = 0; i < o->key_count; i++) {
        nb_text name = o->keys[i].name;
        nb_place place = place_after(c, container->syntax, named_key_rule(c, container->syntax, name));
        place.key = name;
        for (unsigned j = 0; j < container->tally_count; j++)
            place.tallies |= (uint32_t)is_about(c, o->failing[j], name) << j;
        nb_slot slot = {.is_required = o->keys[i].is_required};
        nb_container_fill(c, container, &slot, member_term(c, o->shape, name), place);
        if (slot.count || slot.is_required)
            container->slots[container->slot_count++] = slot;
    }
}

/* Unnamed keys of which the same is asked. */
typedef struct key_kind {
    nb_rule keys;
    nb_term *value;
    uint32_t tallies;
} key_kind;

static nb_rule sure_keys_rule(nb_compiler *c, const nb_shape *fact, nb_spelling spelling) {
    const nb_term *keys = sure_keys(c, fact);
    nb_rule rule = NB_RULE_NOTHING;
    for (size_t i = 0; i < keys->shape_count; i++)
        rule = NB_CHOICE(c->grammar, rule, nb_string_contents(c, keys->shapes[i], spelling));
    /* If it holds, then so do the properties beside it, and its names are all named keys. */
    const nb_formula *names = fact->holds ? NULL : fact->atom->names;
    return names ? nb_rule_except(c->grammar, rule, nb_texts_rule(c, names->texts, names->count, spelling))
                 : rule;
}

/* Splits each kind in two: the keys that an NB_MEMBERS is about, and the rest. `tally` is 0 if it holds. */
static void split_kinds(nb_compiler *c, key_kind *kinds, size_t *count, const nb_shape *fact, uint32_t tally,
                        nb_spelling spelling) {
    nb_formula *members = fact->atom;
    nb_rule sure = sure_keys_rule(c, fact, spelling);
    for (size_t i = *count; i > 0; i--) {
        key_kind *kind = &kinds[i - 1];
        nb_schema_spend(c, 100);
        nb_rule inside = (fact->holds ? nb_rule_except : nb_rule_both)(c->grammar, kind->keys, sure);
        if (inside == NB_RULE_NOTHING)
            continue;
        nb_rule outside = (fact->holds ? nb_rule_both : nb_rule_except)(c->grammar, kind->keys, sure);
        if (outside != NB_RULE_NOTHING) {
            if (*count == MAX_KEY_KINDS)
                nb_schema_too_complex(c, members->source);
            kinds[(*count)++] = (key_kind){outside, kind->value, kind->tallies};
            kind->keys = inside;
        }
        kind->tallies |= tally;
        kind->value = tally ? kind->value : nb_term_and(c, kind->value, members->child);
        if (!nb_term_is_possible(c, kind->value))
            *kind = kinds[--*count];
    }
}

static bool has_other_keys(const nb_compiler *c, const nb_shape *shape) {
    return !only_names(c, shape) && (!nb_shape_find(shape, NB_LISTED) || nb_shape_find(shape, NB_MEMBERS));
}

/* Each has one spelling, so that none can be a named key in disguise. */
static nb_rule unnamed_keys(nb_compiler *c, const object *o) {
    const nb_object_syntax *syntax = o->container.syntax;
    nb_spelling spelling = key_spelling(c, syntax);
    nb_rule any = syntax->bare_keys ? nb_schema_regex(c, "[A-Za-z0-9_.$@-]+") : nb_any_text(c, spelling);
    nb_text *names = nb_schema_allocate(c, o->key_count, sizeof *names);
    for (size_t i = 0; i < o->key_count; i++)
        names[i] = o->keys[i].name;
    return o->key_count ? nb_rule_except(c->grammar, any, nb_texts_rule(c, names, o->key_count, spelling))
                        : any;
}

static void fill_others(nb_compiler *c, object *o) {
    nb_container *container = &o->container;
    nb_spelling spelling = key_spelling(c, container->syntax);
    key_kind *kinds = nb_schema_allocate(c, MAX_KEY_KINDS, sizeof *kinds);
    kinds[0] = (key_kind){unnamed_keys(c, o), &c->any_value, 0};
    size_t count = 1, base = nb_stack_size(c);
    for (const nb_shape *fact = o->shape; fact->atom; fact = fact->older)
        if (fact->atom->kind == NB_MEMBERS && fact->holds && fact->atom->child != c->anything)
            nb_schema_push(c, (void *)fact);
    for (size_t i = nb_stack_size(c); i > base; i--)
        split_kinds(c, kinds, &count, nb_stack(c)[i - 1], 0, spelling);
    nb_stack_cut(c, base);
    for (unsigned i = 0; i < container->tally_count; i++)
        split_kinds(c, kinds, &count, o->failing[i], 1U << i, spelling);
    for (size_t i = 0; i < count; i++) {
        nb_rule key = container->syntax->bare_keys ? kinds[i].keys : nb_string_quoted(c, kinds[i].keys);
        nb_place place = place_after(c, container->syntax, key);
        place.tallies = kinds[i].tallies;
        nb_container_fill(c, container, &container->others, kinds[i].value, place);
    }
}

/* Drops the counts that follow from the slots, and refuses one that needs unnamed keys to differ. */
static void settle_counts(nb_compiler *c, object *o) {
    nb_container *container = &o->container;
    size_t required = 0;
    for (size_t i = 0; i < container->slot_count; i++)
        required += container->slots[i].is_required;
    if (container->min <= required)
        container->min = 0;
    if (!container->others.count && container->max >= container->slot_count)
        container->max = NB_UNBOUNDED;
    if (!container->others.count || container->min <= container->slot_count + 1)
        return;
    const nb_shape *bound = o->shape;
    while (bound->atom->kind != NB_BOUND || bound->atom->is_upper == bound->holds)
        bound = bound->older;
    if (!c->options.lenient)
        nb_schema_fail(c, NB_ERROR_UNSUPPORTED, bound->atom->source,
                       "cannot be enforced, as keys that the schema does not name could repeat; name them "
                       "under properties, or ask for a list");
    container->min = 0;
}

nb_rule nb_object_rule(nb_compiler *c, const nb_shape *shape, const nb_object_syntax *syntax) {
    object *o = nb_schema_allocate(c, 1, sizeof *o);
    nb_container *container = &o->container;
    if (!nb_shape_counts(shape, &container->min, &container->max))
        return NB_RULE_NOTHING;
    container->is_object = true;
    container->syntax = syntax;
    o->shape = shape;
    o->keys = list_keys(c, shape, &o->key_count);
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older) {
        if (fact->atom->kind != NB_MEMBERS || fact->holds)
            continue;
        nb_tally tally = {nb_formula_not(c, fact->atom->child), 1, NB_UNBOUNDED};
        nb_container_add_tally(c, container, tally, fact->atom->source);
        o->failing[container->tally_count - 1] = fact;
    }
    fill_named(c, o);
    if (has_other_keys(c, shape))
        fill_others(c, o);
    settle_counts(c, o);
    return nb_container_rule(c, container, syntax->open, syntax->close);
}
