#include "grammar/schema/digits.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* Enough for any 64-bit integer, and for any double that Python or JavaScript writes. */
enum { MAX_WHOLE_DIGITS = 20, MAX_FRACTION_DIGITS = 22, MAX_DIVISOR_DECIMALS = 18 };
#define WHOLE_LIMIT 1e20L

/* The locale may change the decimal point, which is skipped. */
static nb_decimal parse_scientific(const char *text) {
    nb_decimal decimal = {0};
    for (; *text != 'e'; text++)
        if (*text >= '0' && *text <= '9')
            decimal.digits[decimal.count++] = *text;
    while (decimal.count && decimal.digits[decimal.count - 1] == '0')
        decimal.digits[--decimal.count] = 0;
    decimal.point = decimal.count ? (int)strtol(text + 1, NULL, 10) + 1 : 0;
    return decimal;
}

static nb_decimal shortest(double value) {
    char text[48];
    for (int decimals = DBL_DIG - 1; decimals < DBL_DECIMAL_DIG; decimals++) {
        snprintf(text, sizeof text, "%.*e",
                 fabs(value) < DBL_MIN ? decimals * (decimals > DBL_DIG) : decimals, fabs(value));
        if (strtod(text, NULL) == fabs(value))
            break;
    }
    return parse_scientific(text);
}

static bool is_integer(nb_number value) {
    return value == floorl(value) && fabsl(value) < WHOLE_LIMIT;
}

nb_decimal nb_decimal_of(nb_number value) {
    if (!is_integer(value))
        return shortest((double)value);
    char text[48];
    snprintf(text, sizeof text, "%.*Le", MAX_WHOLE_DIGITS - 1, fabsl(value));
    return parse_scientific(text);
}

/* By its place after the point of 0.DIGITS. */
static int digit_at(const nb_decimal *decimal, int place) {
    return place >= 0 && place < decimal->count ? decimal->digits[place] - '0' : 0;
}

bool nb_split_divisor(double value, uint32_t *divisor, uint32_t *decimals) {
    nb_decimal decimal = shortest(value);
    uint64_t whole = 0;
    for (int i = 0; i < NB_MAX(decimal.count, decimal.point) && whole <= UINT32_MAX; i++)
        whole = whole * 10 + digit_at(&decimal, i);
    *divisor = (uint32_t)whole;
    *decimals = NB_MAX(decimal.count - decimal.point, 0);
    return whole <= UINT32_MAX && *decimals <= MAX_DIVISOR_DECIMALS;
}

/* ---- Ranges without a sign ---- */

typedef struct digit_range {
    nb_grammar *grammar;
    const nb_decimal *low, *high;   /* NULL where there is no bound */
    int min_fraction, max_fraction; /* digits after the point */
    int whole;                      /* digits before it */
} digit_range;

static nb_rule digit_between(nb_grammar *grammar, int first, int last) {
    if (first > last)
        return NB_RULE_NOTHING;
    return nb_rule_class(grammar, &(nb_code_range){'0' + first, '0' + last}, 1, NB_SPELL_UTF8);
}

static nb_rule any_digits(nb_grammar *grammar, int min, int max) {
    return nb_rule_repeat(grammar, digit_between(grammar, 0, 9), min, max);
}

static nb_rule any_fraction(const digit_range *range) {
    nb_grammar *grammar = range->grammar;
    if (!range->max_fraction)
        return NB_RULE_EMPTY;
    nb_rule fraction =
        NB_SEQUENCE(grammar, nb_rule_literal(grammar, "."), any_digits(grammar, 1, range->max_fraction));
    return range->min_fraction ? fraction : nb_rule_optional(grammar, fraction);
}

/* The rest of a number after `at` digits. While those equal a bound's, that bound limits the next. */
static nb_rule digits_from(const digit_range *range, int at, bool on_low, bool on_high) {
    nb_grammar *grammar = range->grammar;
    int fraction = at - range->whole;
    on_low = on_low && range->low->count && fraction + range->low->point < range->low->count;
    if (!on_low && !on_high)
        return fraction > 0
                   ? any_digits(grammar, 0, range->max_fraction - fraction)
                   : NB_SEQUENCE(grammar, any_digits(grammar, -fraction, -fraction), any_fraction(range));
    nb_rule end = fraction >= range->min_fraction && !on_low ? NB_RULE_EMPTY : NB_RULE_NOTHING;
    if (fraction == range->max_fraction)
        return end;
    int low = on_low ? digit_at(range->low, fraction + range->low->point) : -1;
    int high = on_high ? digit_at(range->high, fraction + range->high->point) : 10;
    nb_rule next[3] = {NB_RULE_NOTHING, NB_RULE_NOTHING, NB_RULE_NOTHING};
    if (on_low && low <= high)
        next[0] = NB_SEQUENCE(grammar, digit_between(grammar, low, low),
                              digits_from(range, at + 1, true, low == high));
    if (on_high && low < high)
        next[1] =
            NB_SEQUENCE(grammar, digit_between(grammar, high, high), digits_from(range, at + 1, false, true));
    next[2] = NB_SEQUENCE(grammar, digit_between(grammar, low + 1, high - 1),
                          digits_from(range, at + 1, false, false));
    nb_rule point = fraction == 0 ? nb_rule_literal(grammar, ".") : NB_RULE_EMPTY;
    return NB_CHOICE(grammar, end, NB_SEQUENCE(grammar, point, nb_rule_choice(grammar, next, 3)));
}

static nb_rule unsigned_range(digit_range range) {
    nb_grammar *grammar = range.grammar;
    int shortest_length = NB_MAX(range.low->point, 1);
    if (range.high && range.high->point > MAX_WHOLE_DIGITS)
        range.high = NULL;
    int longest_length = range.high ? NB_MAX(range.high->point, 1) : MAX_WHOLE_DIGITS;
    if (shortest_length > longest_length)
        return NB_RULE_NOTHING;
    range.whole = shortest_length;
    nb_rule first = digits_from(&range, 0, true, range.high && shortest_length == longest_length);
    int last_free_length = range.high ? longest_length - 1 : longest_length;
    nb_rule middle = NB_RULE_NOTHING, last = NB_RULE_NOTHING;
    if (shortest_length < last_free_length)
        middle =
            NB_SEQUENCE(grammar, digit_between(grammar, 1, 9),
                        any_digits(grammar, shortest_length, last_free_length - 1), any_fraction(&range));
    if (range.high && shortest_length < longest_length) {
        nb_decimal power = {"1", 1, longest_length};
        range.low = &power;
        range.whole = longest_length;
        last = digits_from(&range, 0, true, true);
    }
    return NB_CHOICE(grammar, first, middle, last);
}

static nb_rule integers(nb_grammar *grammar, nb_number low, nb_number high) {
    if (low > high || low >= WHOLE_LIMIT)
        return NB_RULE_NOTHING;
    nb_decimal first = nb_decimal_of(low), last = nb_decimal_of(fminl(high, WHOLE_LIMIT));
    return unsigned_range((digit_range){.grammar = grammar, .low = &first, .high = &last});
}

static nb_rule exponents(nb_grammar *grammar, int low, int high) {
    nb_rule zero = nb_rule_optional(grammar, nb_rule_literal(grammar, "0"));
    nb_rule plus = nb_rule_optional(grammar, nb_rule_literal(grammar, "+"));
    nb_rule negative =
        NB_SEQUENCE(grammar, nb_rule_literal(grammar, "-"), zero, integers(grammar, NB_MAX(-high, 1), -low));
    nb_rule positive = NB_SEQUENCE(grammar, plus, zero, integers(grammar, NB_MAX(low, 0), high));
    return NB_SEQUENCE(grammar,
                       NB_CHOICE(grammar, nb_rule_literal(grammar, "e"), nb_rule_literal(grammar, "E")),
                       NB_CHOICE(grammar, negative, positive));
}

static nb_rule mantissas(nb_grammar *grammar, nb_decimal low, nb_decimal high) {
    low.point = high.point = 1;
    return unsigned_range(
        (digit_range){.grammar = grammar, .low = &low, .high = &high, .max_fraction = DBL_DECIMAL_DIG - 1});
}

/* One digit from 1 to 9 before the point, so that the exponent alone orders most numbers. */
static nb_rule scientific(nb_grammar *grammar, double low, double high) {
    low = fmax(low, DBL_TRUE_MIN);
    if (low > high)
        return NB_RULE_NOTHING;
    nb_decimal first = shortest(low), last = shortest(high);
    nb_decimal one = {"1", 1, 1}, nines = {"99999999999999999", DBL_DECIMAL_DIG, 1};
    int min = first.point - 1, max = last.point - 1;
    if (min == max)
        return NB_SEQUENCE(grammar, mantissas(grammar, first, last), exponents(grammar, min, min));
    return NB_CHOICE(
        grammar, NB_SEQUENCE(grammar, mantissas(grammar, first, nines), exponents(grammar, min, min)),
        NB_SEQUENCE(grammar, mantissas(grammar, one, nines), exponents(grammar, min + 1, max - 1)),
        NB_SEQUENCE(grammar, mantissas(grammar, one, last), exponents(grammar, max, max)));
}

/* ---- Ranges ---- */

/* Parsing rounds in order, so a decimal that is no less than this double's digits is read as no less. */
static double first_double(nb_number low, bool is_open) {
    double value = (double)fminl(fmaxl(low, -DBL_MAX), DBL_MAX);
    return value < low || (value == low && is_open) ? nextafter(value, INFINITY) : value;
}

static nb_number first_integer(nb_number low, bool is_open) {
    nb_number first = ceill(low);
    return first == low && is_open ? fmaxl(first + 1, ceill(nextafterl(first, INFINITY))) : first;
}

/* The part of a range that is not below 0. Integers start at `least`, so that there is no "-0". */
static nb_rule magnitudes(nb_grammar *grammar, nb_interval range, unsigned forms, int least) {
    nb_rule rules[3] = {NB_RULE_NOTHING, NB_RULE_NOTHING, NB_RULE_NOTHING};
    if (forms & NB_AS_INTEGER)
        rules[0] = integers(grammar, fmaxl(first_integer(range.low, range.low_is_open), least),
                            -first_integer(-range.high, range.high_is_open));
    double low = fmax(first_double(range.low, range.low_is_open), 0);
    double high = -first_double(-range.high, range.high_is_open);
    if (forms & NB_WITH_FRACTION && low <= high) {
        nb_decimal first = shortest(low), last = shortest(high);
        rules[1] = unsigned_range((digit_range){grammar, &first, &last, 1, MAX_FRACTION_DIGITS, 0});
    }
    if (forms & NB_WITH_EXPONENT)
        rules[2] = scientific(grammar, low, high);
    return nb_rule_choice(grammar, rules, 3);
}

nb_rule nb_range_rule(nb_compiler *c, nb_interval range, unsigned forms) {
    char name[128];
    nb_text key = {name, (size_t)snprintf(name, sizeof name, "%La %d %La %d %u", range.low, range.low_is_open,
                                          range.high, range.high_is_open, forms)};
    nb_rule rule;
    if (nb_schema_recall(c, key, 0, &rule))
        return rule;
    nb_schema_spend(c, forms == NB_AS_INTEGER ? 200 : 1000);
    nb_grammar *grammar = c->grammar;
    nb_interval mirrored = {-range.high, -range.low, range.high_is_open, range.low_is_open};
    nb_rule negative = range.low < 0 ? magnitudes(grammar, mirrored, forms, 1) : NB_RULE_NOTHING;
    rule = NB_CHOICE(grammar, magnitudes(grammar, range, forms, 0),
                     NB_SEQUENCE(grammar, nb_rule_literal(grammar, "-"), negative));
    return nb_schema_remember(c, key, 0, rule);
}

nb_rule nb_constant_rule(nb_compiler *c, nb_number value, bool as_integer) {
    nb_schema_spend(c, 50);
    if (as_integer ? !is_integer(value) : (double)value != value)
        return NB_RULE_NOTHING;
    nb_decimal decimal = as_integer ? nb_decimal_of(value) : shortest((double)value);
    bool has_exponent = !as_integer && (decimal.point < -3 || decimal.point > 16);
    int point = has_exponent ? 1 : decimal.point;
    int end = NB_MAX(decimal.count, as_integer || has_exponent ? point : point + 1);
    char text[48];
    size_t length = 0;
    if (value < 0)
        text[length++] = '-';
    for (int place = NB_MIN(point - 1, 0); place < end; place++) {
        if (place == point)
            text[length++] = '.';
        text[length++] = (char)('0' + digit_at(&decimal, place));
    }
    text[length] = 0;
    if (has_exponent)
        snprintf(text + length, sizeof text - length, "e%+03d", decimal.point - 1);
    return nb_rule_literal(c->grammar, text);
}
