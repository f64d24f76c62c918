/* Multiplies formulas out to shapes. Applying a formula to a shape pushes the shapes whose union is those of
 * its values that match, or, for a formula that must not hold, those that do not. */
#include "grammar/schema/compiler.h"

#include <math.h>

enum {
    MAX_SHAPES = 4096,
    MAX_DEPTH = 120,      /* of formulas inside each other, which bounds the C stack */
    MAX_CHECK_DEPTH = 40, /* beyond this, members and items are taken to be possible */
};

/* ---- Reading a shape ---- */

nb_interval nb_shape_interval(const nb_shape *shape) {
    nb_interval range = {.low = -INFINITY, .high = INFINITY};
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older) {
        if (fact->atom->kind != NB_BOUND)
            continue;
        nb_number limit = fact->atom->limit;
        bool is_upper = fact->atom->is_upper == fact->holds;
        bool is_open = fact->atom->is_exclusive == fact->holds;
        if (is_upper && (limit < range.high || (limit == range.high && is_open))) {
            range.high = limit;
            range.high_is_open = is_open;
        } else if (!is_upper && (limit > range.low || (limit == range.low && is_open))) {
            range.low = limit;
            range.low_is_open = is_open;
        }
    }
    return range;
}

bool nb_shape_counts(const nb_shape *shape, uint32_t *min, uint32_t *max) {
    nb_interval range = nb_shape_interval(shape);
    double low = fmax(0, range.low_is_open ? floor((double)range.low) + 1 : ceil((double)range.low));
    double high = range.high_is_open ? ceil((double)range.high) - 1 : floor((double)range.high);
    *min = (uint32_t)fmin(low, NB_UNBOUNDED - 1);
    *max = (uint32_t)fmax(0, fmin(high, NB_UNBOUNDED));
    return low <= high && low < NB_UNBOUNDED;
}

nb_formula *nb_shape_find(const nb_shape *shape, nb_formula_kind kind) {
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older)
        if (fact->atom->kind == kind && fact->holds)
            return fact->atom;
    return NULL;
}

static bool is_possible(nb_compiler *c, nb_shape *shape) {
    if (shape->checked)
        return true;
    size_t length = 0;
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older)
        length++;
    nb_schema_spend(c, 1 + length / 4);
    shape->checked = shape->type == NB_TYPE_NUMBER   ? nb_number_is_possible(c, shape)
                     : shape->type == NB_TYPE_STRING ? nb_string_is_possible(c, shape)
                     : shape->type == NB_TYPE_ARRAY  ? nb_array_is_possible(c, shape)
                                                     : nb_object_is_possible(c, shape);
    return shape->checked;
}

/* ---- The shapes on the stack above `base` ---- */

static void apply(nb_compiler *c, nb_shape *shape, nb_formula *formula, bool holds);

static void drop_impossible(nb_compiler *c, size_t base) {
    size_t kept = base;
    for (size_t i = base; i < nb_stack_size(c); i++) {
        nb_shape *shape = nb_stack(c)[i];
        if (is_possible(c, shape))
            nb_stack(c)[kept++] = shape;
    }
    nb_stack_cut(c, kept);
}

static void limit_count(nb_compiler *c, size_t base, const nb_formula *cause) {
    if (nb_stack_size(c) - base > MAX_SHAPES)
        nb_schema_too_complex(c, cause->source);
}

/* Replaces each by what is left of it. */
static void narrow(nb_compiler *c, size_t base, nb_formula *formula, bool holds) {
    size_t end = nb_stack_size(c);
    for (size_t i = base; i < end; i++) {
        apply(c, nb_stack(c)[i], formula, holds);
        limit_count(c, end, formula);
    }
    size_t count = nb_stack_size(c) - end;
    if (count)
        memmove((void *)(nb_stack(c) + base), (void *)(nb_stack(c) + end), count * sizeof(void *));
    nb_stack_cut(c, base + count);
}

/* ---- Applying a formula ---- */

static void push_with(nb_compiler *c, nb_shape *shape, nb_formula *atom, bool holds) {
    nb_shape longer = {.older = shape, .atom = atom, .type = shape->type, .holds = holds};
    /* The branches of a long oneOf are each tried against all others, so these fail before they take memory.
     */
    if ((atom->kind == NB_TEXTS || atom->kind == NB_NUMBERS) && !is_possible(c, &longer))
        return;
    nb_schema_push(c, memcpy(nb_schema_allocate(c, 1, sizeof longer), &longer, sizeof longer));
}

static void apply_each(nb_compiler *c, nb_shape *shape, const nb_formula *list, bool holds) {
    size_t base = nb_stack_size(c);
    nb_schema_push(c, shape);
    for (size_t i = 0; i < list->count && nb_stack_size(c) > base; i++)
        narrow(c, base, list->parts[i], holds);
}

static void apply_either(nb_compiler *c, nb_shape *shape, const nb_formula *list, bool holds) {
    size_t base = nb_stack_size(c);
    for (size_t i = 0; i < list->count; i++) {
        size_t first = nb_stack_size(c);
        apply(c, shape, list->parts[i], holds);
        if (nb_stack_size(c) > first && nb_stack(c)[first] == shape) { /* the others can add nothing */
            nb_stack_cut(c, base);
            nb_schema_push(c, shape);
            return;
        }
        drop_impossible(c, first);
        limit_count(c, base, list);
    }
}

/* False only if no value of the shape matches. */
static bool overlaps(nb_compiler *c, nb_shape *shape, nb_formula *formula) {
    size_t base = nb_stack_size(c);
    apply(c, shape, formula, true);
    bool found = false;
    for (size_t i = base; i < nb_stack_size(c) && !found; i++)
        found = is_possible(c, nb_stack(c)[i]);
    nb_stack_cut(c, base);
    return found;
}

static bool are_told_apart(nb_tag a, nb_tag b) {
    return a.value && b.value && nb_same_text(a.key, b.key) && !nb_same_text(*a.value, *b.value);
}

/* Each branch less all others. A long oneOf mostly has tags, which spare trying each pair. */
static void apply_one(nb_compiler *c, nb_shape *shape, const nb_formula *list) {
    size_t base = nb_stack_size(c);
    nb_tag *tags = nb_schema_allocate(c, list->count, sizeof *tags);
    for (size_t i = 0; i < list->count && list->count > 2; i++) {
        apply(c, shape, list->parts[i], true);
        if (nb_stack_size(c) == base + 1)
            tags[i] = nb_shape_tag(c, nb_stack(c)[base]);
        nb_stack_cut(c, base);
    }
    for (size_t i = 0; i < list->count; i++) {
        size_t first = nb_stack_size(c);
        apply(c, shape, list->parts[i], true);
        drop_impossible(c, first);
        nb_schema_spend(c, tags[i].value ? list->count * (1 + tags[i].value->length / 64) / 2 : 0);
        for (size_t other = 0; other < list->count && nb_stack_size(c) > first; other++)
            if (other != i && !are_told_apart(tags[i], tags[other]))
                narrow(c, first, list->parts[other], false);
        limit_count(c, base, list);
    }
}

static void apply_none_or_two(nb_compiler *c, nb_shape *shape, const nb_formula *list) {
    size_t base = nb_stack_size(c);
    apply_each(c, shape, list, false);
    for (size_t i = 0; i < list->count; i++)
        for (size_t other = 0; other < i; other++) {
            size_t first = nb_stack_size(c);
            apply(c, shape, list->parts[other], true);
            narrow(c, first, list->parts[i], true);
            drop_impossible(c, first);
            limit_count(c, base, list);
        }
}

/* A shape remembers the references that hold for it. So one that is met again costs nothing, and a recursive
 * schema is known to contradict its own negation. */
static void apply_reference(nb_compiler *c, nb_shape *shape, nb_formula *reference, bool holds) {
    size_t length = 0;
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older, length++)
        if (fact->atom->kind == NB_REFERENCE && fact->atom->child == reference->child) {
            if (holds)
                nb_schema_push(c, shape);
            return;
        }
    nb_schema_spend(c, length / 4);
    size_t base = nb_stack_size(c);
    apply(c, shape, reference->child, holds);
    for (size_t i = base; holds && i < nb_stack_size(c); i++) {
        nb_shape *result = nb_stack(c)[i];
        if (result == shape)
            continue;
        push_with(c, result, reference, true);
        nb_stack_cut(c, nb_stack_size(c) - 1);
        nb_shape *marked = nb_stack(c)[nb_stack_size(c)];
        marked->checked = result->checked;
        nb_stack(c)[i] = marked;
    }
}

static void apply_atom(nb_compiler *c, nb_shape *shape, nb_formula *atom, bool holds) {
    bool applies = atom->types & shape->type;
    if (applies && atom->kind == NB_REFUSED) {
        if (!c->options.lenient)
            nb_schema_fail(c, atom->status, atom->source, atom->reason);
        nb_schema_push(c, shape);
    } else if (applies && (holds || atom->kind != NB_LISTED)) {
        push_with(c, shape, atom, holds);
    } else if (holds) {
        nb_schema_push(c, shape);
    }
}

static void apply(nb_compiler *c, nb_shape *shape, nb_formula *formula, bool holds) {
    nb_schema_spend(c, 1);
    if (++c->depth > MAX_DEPTH)
        nb_schema_fail(c, NB_ERROR_LIMIT, formula->source,
                       "nests too deep, or refers to itself with no property or item between");
    if (formula->kind == NB_UNREAD)
        nb_schema_read(c, formula);
    switch (formula->kind) {
    case NB_ALL:
        if (holds)
            apply_each(c, shape, formula, true);
        else if (formula->count > 1 && shape->type != NB_TYPE_STRING && !overlaps(c, shape, formula))
            nb_schema_push(c, shape);
        else
            apply_either(c, shape, formula, false);
        break;
    case NB_ANY: (holds ? apply_either : apply_each)(c, shape, formula, holds); break;
    case NB_ONE: (holds ? apply_one : apply_none_or_two)(c, shape, formula); break;
    case NB_NOT: apply(c, shape, formula->child, !holds); break;
    case NB_REFERENCE: apply_reference(c, shape, formula, holds); break;
    case NB_IS_TYPE:
        if ((bool)(formula->types & shape->type) == holds)
            nb_schema_push(c, shape);
        break;
    default: apply_atom(c, shape, formula, holds);
    }
    c->depth--;
}

/* ---- Terms ---- */

nb_term *nb_term_and(nb_compiler *c, nb_term *term, nb_formula *formula) {
    if (formula == c->anything)
        return term;
    for (const nb_term *part = term; part->last; part = part->earlier) {
        nb_schema_spend(c, 1);
        if (part->last == formula)
            return term;
    }
    if (formula == c->nothing)
        term = &c->any_value;
    for (nb_term *known = formula->terms; known; known = known->sibling) {
        nb_schema_spend(c, 1);
        if (known->earlier == term)
            return known;
    }
    nb_term *longer = nb_schema_allocate(c, 1, sizeof *longer);
    *longer = (nb_term){.earlier = term, .last = formula, .sibling = formula->terms};
    return formula->terms = longer;
}

nb_term *nb_term_from_stack(nb_compiler *c, size_t base) {
    nb_term *term = &c->any_value;
    for (size_t i = nb_stack_size(c); i > base; i--)
        term = nb_term_and(c, term, nb_stack(c)[i - 1]);
    nb_stack_cut(c, base);
    return term;
}

nb_term *nb_term_solve(nb_compiler *c, nb_term *term) {
    if (term->solution == NB_SOLVED)
        return term;
    if (term->solution == NB_SOLVING)
        nb_schema_fail(c, NB_ERROR_LIMIT, term->last->source, "refers to itself through propertyNames");
    term->solution = NB_SOLVING;
    size_t first_formula = nb_stack_size(c);
    for (nb_term *part = term; part->last; part = part->earlier)
        nb_schema_push(c, part->last);
    size_t base = nb_stack_size(c);
    for (size_t i = 0; i < NB_COUNT(c->whole_types); i++)
        nb_schema_push(c, &c->whole_types[i]);
    /* Negations come last, when the most is known against them. */
    for (int negations = 0; negations < 2; negations++)
        for (size_t i = base; i > first_formula; i--) {
            nb_formula *formula = nb_stack(c)[i - 1];
            if ((formula->kind == NB_NOT) == negations)
                narrow(c, base, formula, true);
        }
    drop_impossible(c, base);
    term->shape_count = nb_stack_size(c) - base;
    term->shapes = nb_schema_allocate(c, term->shape_count, sizeof(nb_shape *));
    for (size_t i = 0; i < term->shape_count; i++)
        term->shapes[i] = nb_stack(c)[base + i];
    nb_stack_cut(c, first_formula);
    term->solution = NB_SOLVED;
    return term;
}

bool nb_term_is_possible(nb_compiler *c, nb_term *term) {
    if (term->solution == NB_SOLVING || (term->solution == NB_UNSOLVED && c->depth > MAX_CHECK_DEPTH))
        return true;
    c->depth += 4; /* for the frames between here and the next formula */
    bool has_shapes = nb_term_solve(c, term)->shape_count;
    c->depth -= 4;
    return has_shapes;
}
