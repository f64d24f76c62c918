/* The shapes of arrays. An NB_ITEMS that does not hold asks for an item in its range that fails its child. */
#include "grammar/schema/container.h"

#include <math.h>

enum { MAX_UNIQUE_VALUES = 12 };

static bool covers(const nb_formula *items, uint32_t index) {
    return items->first <= index && index < items->end;
}

/* From this index on, the same is asked of each item. */
static uint32_t prefix_length(const nb_shape *shape) {
    uint32_t length = 0;
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older)
        if (fact->atom->kind == NB_ITEMS)
            length = NB_MAX(length, fact->atom->end == NB_UNBOUNDED ? fact->atom->first : fact->atom->end);
    return length;
}

/* An item that is the only one to fail needs no tally. */
static bool fails_at_one_index(const nb_shape *fact) {
    return fact->atom->kind == NB_ITEMS && !fact->holds && fact->atom->end == fact->atom->first + 1;
}

static nb_term *item_term(nb_compiler *c, const nb_shape *shape, uint32_t index) {
    size_t base = nb_stack_size(c);
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older) {
        nb_formula *atom = fact->atom;
        nb_schema_spend(c, 1);
        if (atom->kind == NB_ITEMS && covers(atom, index) && (fact->holds || fails_at_one_index(fact)))
            nb_schema_push(c, fact->holds ? atom->child : nb_formula_not(c, atom->child));
    }
    return nb_term_from_stack(c, base);
}

static bool find_lengths(const nb_shape *shape, uint32_t *min, uint32_t *max) {
    bool has_lengths = nb_shape_counts(shape, min, max);
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older)
        if (fact->atom->kind == NB_ITEMS && !fact->holds)
            *min = NB_MAX(*min, fact->atom->first + 1);
    return has_lengths && *min <= *max;
}

/* False if the fact needs no tally. */
static bool find_tally(nb_compiler *c, const nb_shape *fact, nb_tally *tally) {
    nb_formula *atom = fact->atom;
    if (atom->kind == NB_CONTAINS)
        *tally = fact->holds ? (nb_tally){atom->child, atom->first, NB_UNBOUNDED}
                             : (nb_tally){atom->child, 0, atom->first - 1};
    else if (atom->kind == NB_ITEMS && !fact->holds && !fails_at_one_index(fact))
        *tally = (nb_tally){nb_formula_not(c, atom->child), 1, NB_UNBOUNDED};
    else
        return false;
    return true;
}

bool nb_array_is_possible(nb_compiler *c, const nb_shape *shape) {
    uint32_t min, max, prefix = prefix_length(shape);
    if (!find_lengths(shape, &min, &max))
        return false;
    for (uint32_t i = 0; i < min && i <= prefix; i++)
        if (!nb_term_is_possible(c, item_term(c, shape, i)))
            return false;
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older) {
        if (fact->atom->kind == NB_UNIQUE && !fact->holds && max < 2)
            return false;
        nb_tally tally;
        if (!find_tally(c, fact, &tally) || !tally.min)
            continue;
        bool has_place = false;
        for (uint32_t i = fact->atom->kind == NB_ITEMS ? fact->atom->first : 0; i <= prefix && !has_place;
             i++)
            has_place =
                i < max && nb_term_is_possible(c, nb_term_and(c, item_term(c, shape, i), tally.value));
        if (!has_place)
            return false;
    }
    return true;
}

/* ---- Unique items ---- */

/* Scalars, each as a formula of two parts: its type, and which of that type it is. */
typedef struct value_set {
    nb_formula *values[MAX_UNIQUE_VALUES];
    size_t count;
} value_set;

static bool add_value(nb_compiler *c, value_set *set, unsigned type, nb_formula which) {
    for (size_t i = 0; i < set->count; i++) {
        const nb_formula *known = set->values[i]->parts[1];
        if (set->values[i]->parts[0]->types == type &&
            (type == NB_TYPE_STRING ? nb_compare_texts(known->texts, which.texts) == 0
                                    : type != NB_TYPE_NUMBER || known->numbers[0] == which.numbers[0]))
            return true;
    }
    if (set->count == MAX_UNIQUE_VALUES)
        return false;
    which.types = type;
    set->values[set->count++] = NB_FORMULA(c, NB_ALL, nb_formula_type(c, type), nb_formula_new(c, which));
    return true;
}

static bool add_number(nb_compiler *c, value_set *set, const nb_shape *shape, nb_number value) {
    if (!nb_number_has(c, shape, value))
        return true;
    nb_number *kept = nb_schema_allocate(c, 1, sizeof *kept);
    *kept = value;
    return add_value(c, set, NB_TYPE_NUMBER, (nb_formula){.kind = NB_NUMBERS, .count = 1, .numbers = kept});
}

/* False if the shape has too many values. */
static bool add_values(nb_compiler *c, value_set *set, const nb_shape *shape) {
    if (shape->type & (NB_TYPE_NULL | NB_TYPE_BOOLEAN))
        return add_value(c, set, shape->type, (nb_formula){.kind = NB_ALL});
    const nb_formula *listed = nb_shape_find(shape, shape->type == NB_TYPE_STRING ? NB_TEXTS : NB_NUMBERS);
    bool fits = true;
    for (size_t i = 0; listed && fits && i < listed->count; i++)
        if (shape->type == NB_TYPE_NUMBER)
            fits = add_number(c, set, shape, listed->numbers[i]);
        else if (nb_string_has(c, shape, listed->texts[i]))
            fits = add_value(c, set, shape->type,
                             (nb_formula){.kind = NB_TEXTS, .count = 1, .texts = listed->texts + i});
    if (listed)
        return fits;
    nb_interval range = nb_shape_interval(shape);
    if (!nb_shape_find(shape, NB_INTEGER) || !(range.high - range.low <= MAX_UNIQUE_VALUES + 1))
        return false;
    for (int i = 0; fits && i <= MAX_UNIQUE_VALUES + 1; i++)
        fits = add_number(c, set, shape, ceill(range.low) + i);
    return fits;
}

/* Lists what the items can be, if they must differ. A grammar can count each of a few values, and no more. */
static void list_unique_values(nb_compiler *c, const nb_shape *shape, const nb_container *array,
                               value_set *set) {
    for (const nb_shape *fact = shape; fact->atom && !c->options.lenient; fact = fact->older)
        if (fact->atom->kind == NB_UNIQUE && !fact->holds)
            nb_schema_fail(
                c, NB_ERROR_UNSUPPORTED, fact->atom->source,
                "cannot be enforced under not or if, or where branches of oneOf overlap; remove it");
    const nb_formula *unique = nb_shape_find(shape, NB_UNIQUE);
    if (!unique || array->max < 2)
        return;
    bool fits = true;
    for (uint32_t index = 0; index <= array->slot_count && index < array->max; index++) {
        const nb_term *item = nb_term_solve(c, item_term(c, shape, index));
        for (size_t i = 0; fits && i < item->shape_count; i++)
            fits = add_values(c, set, item->shapes[i]);
    }
    if (!fits && !c->options.lenient)
        nb_schema_fail(c, NB_ERROR_UNSUPPORTED, unique->source,
                       "can be enforced only for items that are among 12 listed values; remove it, and drop "
                       "repeats from the answer");
    set->count = fits ? set->count : 0;
}

/* ---- Rules ---- */

nb_rule nb_array_rule(nb_compiler *c, const nb_shape *shape) {
    nb_container *array = nb_schema_allocate(c, 1, sizeof *array);
    if (!find_lengths(shape, &array->min, &array->max))
        return NB_RULE_NOTHING;
    array->syntax = nb_inner_syntax(c);
    array->slot_count = NB_MIN(prefix_length(shape), array->max);
    array->slots = nb_schema_allocate(c, array->slot_count, sizeof *array->slots);
    value_set unique = {0};
    list_unique_values(c, shape, array, &unique);
    for (size_t i = 0; i < unique.count; i++)
        nb_container_add_tally(c, array, (nb_tally){unique.values[i], 0, 1}, NULL);
    uint32_t starts[NB_MAX_TALLIES] = {0};
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older) {
        nb_tally tally;
        if (!find_tally(c, fact, &tally))
            continue;
        nb_container_add_tally(c, array, tally, fact->atom->source);
        starts[array->tally_count - 1] = fact->atom->kind == NB_ITEMS ? fact->atom->first : 0;
    }
    for (uint32_t index = 0; index <= array->slot_count && index < array->max; index++) {
        nb_slot *slot = index < array->slot_count ? &array->slots[index] : &array->others;
        nb_place place = {.before = NB_RULE_EMPTY, .after = NB_RULE_EMPTY};
        for (size_t i = unique.count; i < array->tally_count; i++)
            place.tallies |= (uint32_t)(index >= starts[i]) << i;
        nb_term *item = item_term(c, shape, index);
        if (!unique.count)
            nb_container_fill(c, array, slot, item, place);
        for (size_t i = 0; i < unique.count; i++) {
            place.certain = 1U << i;
            nb_container_fill(c, array, slot, nb_term_and(c, item, unique.values[i]), place);
        }
    }
    return nb_container_rule(c, array, "[", "]");
}
