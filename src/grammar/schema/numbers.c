/* The shapes of numbers. */
#include "grammar/schema/digits.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

static bool is_multiple(nb_number value, const nb_formula *atom) {
    nb_decimal decimal = nb_decimal_of(value);
    int length = decimal.point + (int)atom->decimals;
    uint64_t remainder = 0;
    for (int i = 0; i < length; i++)
        remainder = (remainder * 10 + (i < decimal.count ? decimal.digits[i] - '0' : 0)) % atom->divisor;
    return decimal.count <= length && !remainder;
}

static bool satisfies(nb_number value, const nb_formula *atom) {
    switch (atom->kind) {
    case NB_BOUND:
        return value == atom->limit ? !atom->is_exclusive : (value < atom->limit) == atom->is_upper;
    case NB_INTEGER: return value == floorl(value);
    case NB_MULTIPLE: return is_multiple(value, atom);
    case NB_NUMBERS: return bsearch(&value, atom->numbers, atom->count, sizeof value, nb_compare_numbers);
    default: return true;
    }
}

bool nb_number_has(nb_compiler *c, const nb_shape *shape, nb_number value) {
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older) {
        nb_schema_spend(c, fact->atom->kind == NB_MULTIPLE ? 50 : 1);
        if (satisfies(value, fact->atom) != fact->holds)
            return false;
    }
    return true;
}

/* INTEGER is MULTIPLE of 1. Gives 0 for any other atom, and UINT64_MAX for one that is too large. */
static uint64_t divisor_in_units(const nb_formula *atom, uint32_t decimals) {
    uint64_t divisor = atom->kind == NB_MULTIPLE ? atom->divisor : atom->kind == NB_INTEGER;
    for (uint32_t i = atom->kind == NB_MULTIPLE ? atom->decimals : 0; divisor && i < decimals; i++)
        divisor = nb_size_mul(divisor, 10);
    return divisor;
}

static uint64_t greatest_common_divisor(uint64_t a, uint64_t b) {
    while (b) {
        uint64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* Whether what must divide the number implies something that must not. A search would be slow to show it. */
static bool has_clashing_divisors(const nb_shape *shape) {
    uint32_t decimals = 0;
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older)
        if (fact->atom->kind == NB_MULTIPLE)
            decimals = NB_MAX(decimals, fact->atom->decimals);
    uint64_t common = 0; /* a multiple of those that must */
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older) {
        uint64_t divisor = fact->holds ? divisor_in_units(fact->atom, decimals) : 0;
        if (divisor == UINT64_MAX || common == UINT64_MAX)
            return false;
        if (divisor)
            common =
                common ? nb_size_mul(common / greatest_common_divisor(common, divisor), divisor) : divisor;
    }
    for (const nb_shape *fact = shape; common && common < UINT64_MAX && fact->atom; fact = fact->older) {
        uint64_t divisor = fact->holds ? 0 : divisor_in_units(fact->atom, decimals);
        if (divisor && common % divisor == 0)
            return true;
    }
    return false;
}

bool nb_number_is_possible(nb_compiler *c, const nb_shape *shape) {
    const nb_formula *listed = nb_shape_find(shape, NB_NUMBERS);
    for (size_t i = 0; listed && i < listed->count; i++)
        if (nb_number_has(c, shape, listed->numbers[i]))
            return true;
    if (listed || has_clashing_divisors(shape))
        return false;
    nb_interval range = nb_shape_interval(shape);
    return range.low < range.high || (range.low == range.high && nb_number_has(c, shape, range.low));
}

static nb_rule listed_rule(nb_compiler *c, const nb_shape *shape, const nb_formula *listed) {
    nb_rule *rules = nb_schema_allocate(c, 2 * listed->count, sizeof *rules);
    bool only_integers = nb_shape_find(shape, NB_INTEGER);
    for (size_t i = 0; i < listed->count; i++) {
        if (!nb_number_has(c, shape, listed->numbers[i]))
            continue;
        rules[2 * i] = nb_constant_rule(c, listed->numbers[i], true);
        /* Many readers refuse 1.0 where they expect 1. */
        if (!only_integers && (listed->has_whole_floats || rules[2 * i] == NB_RULE_NOTHING))
            rules[2 * i + 1] = nb_constant_rule(c, listed->numbers[i], false);
    }
    return nb_rule_choice(c->grammar, rules, 2 * listed->count);
}

/* The shape's interval, cut at each number that it excludes. */
static nb_rule interval_rule(nb_compiler *c, const nb_shape *shape, unsigned forms) {
    nb_interval range = nb_shape_interval(shape);
    nb_number *cuts = NULL;
    size_t count = 0;
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older)
        for (size_t i = 0; fact->atom->kind == NB_NUMBERS && i < fact->atom->count; i++)
            if (range.low <= fact->atom->numbers[i] && fact->atom->numbers[i] <= range.high)
                NB_APPEND(c, cuts, count, fact->atom->numbers[i]);
    if (count)
        qsort(cuts, count, sizeof *cuts, nb_compare_numbers);
    nb_rule *pieces = nb_schema_allocate(c, count + 1, sizeof *pieces);
    for (size_t i = 0; i < count; i++) {
        pieces[i] = nb_range_rule(c, (nb_interval){range.low, cuts[i], range.low_is_open, true}, forms);
        range.low = cuts[i];
        range.low_is_open = true;
    }
    pieces[count] = nb_range_rule(c, range, forms);
    return nb_rule_choice(c->grammar, pieces, count + 1);
}

/* Numbers of at most DBL_DIG digits, which a double tells apart. A fraction ends with `last`. */
static nb_rule short_decimals(nb_compiler *c, const char *last) {
    nb_grammar *grammar = c->grammar;
    nb_rule digit = nb_schema_regex(c, "[0-9]"), last_digit = nb_schema_regex(c, last);
    nb_rule lengths[DBL_DIG - 1];
    for (uint32_t whole = 1; whole < DBL_DIG; whole++)
        lengths[whole - 1] =
            NB_SEQUENCE(grammar, nb_rule_repeat(grammar, digit, whole, whole), nb_rule_literal(grammar, "."),
                        nb_rule_repeat(grammar, digit, 0, DBL_DIG - whole - 1), last_digit);
    return nb_rule_choice(grammar, lengths, NB_COUNT(lengths));
}

static nb_rule with_sign(nb_compiler *c, nb_rule rule) {
    return NB_SEQUENCE(c->grammar, nb_schema_regex(c, "-?"), rule);
}

/* The numbers that Python reads, and writes again as they were. */
static nb_rule stable_numbers(nb_compiler *c) {
    nb_rule plain =
        nb_rule_except(c->grammar, short_decimals(c, "[1-9]"), nb_schema_regex(c, "0\\.0000[0-9]*"));
    nb_rule others = nb_schema_regex(c, "[0-9]{1,18}|[0-9]{1,15}\\.0|[1-9](\\.[0-9]{0,13}[1-9])?e"
                                        "(-0[5-9]|\\+1[6-9]|-1[0-9]|[+-]([2-9][0-9]|[12][0-9][0-9]))");
    return with_sign(c, NB_CHOICE(c->grammar, plain, others));
}

/* Whether the fact is about what divides the number, and says more than that an integer is one. */
static bool is_about_divisors(const nb_shape *fact, bool only_integers) {
    if (fact->atom->kind == NB_INTEGER)
        return !fact->holds;
    return fact->atom->kind == NB_MULTIPLE && !(only_integers && fact->holds && fact->atom->divisor == 1);
}

nb_rule nb_number_rule(nb_compiler *c, const nb_shape *shape) {
    nb_grammar *grammar = c->grammar;
    const nb_formula *listed = nb_shape_find(shape, NB_NUMBERS);
    if (listed)
        return listed_rule(c, shape, listed);
    bool only_integers = nb_shape_find(shape, NB_INTEGER);
    bool has_divisors = false;
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older)
        has_divisors |= is_about_divisors(fact, only_integers);
    unsigned forms = NB_AS_INTEGER;
    if (!only_integers)
        forms |= has_divisors ? NB_WITH_FRACTION : NB_WITH_FRACTION | NB_WITH_EXPONENT;
    nb_rule rule = interval_rule(c, shape, forms);
    if (c->options.syntax)
        rule = nb_rule_both(grammar, rule, stable_numbers(c));
    if (!has_divisors)
        return rule;
    /* With more digits, parsing could round a number onto a multiple, or off one. */
    nb_rule exact = NB_CHOICE(grammar, nb_schema_regex(c, "[0-9]{1,15}"), short_decimals(c, "[0-9]"));
    rule = nb_rule_both(grammar, rule, with_sign(c, exact));
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older) {
        if (!is_about_divisors(fact, only_integers))
            continue;
        const nb_formula *atom = fact->atom;
        nb_rule multiples = atom->kind == NB_INTEGER
                                ? nb_rule_multiple_of(grammar, 1, 0)
                                : nb_rule_multiple_of(grammar, atom->divisor, atom->decimals);
        rule = (fact->holds ? nb_rule_both : nb_rule_except)(grammar, rule, multiples);
    }
    return rule;
}
