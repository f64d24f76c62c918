/* Numbers in decimal, and rules for those in a range. */
#ifndef NB_GRAMMAR_SCHEMA_DIGITS_H
#define NB_GRAMMAR_SCHEMA_DIGITS_H

#include "grammar/schema/compiler.h"

/* 0.DIGITS times ten to the power `point`. There is no sign, and no digit at either end is 0. */
typedef struct nb_decimal {
    char digits[24];
    int count, point;
} nb_decimal;

/* An integer that could be written as one keeps all its digits. Any other number gets the fewest that are
 * read back as the same double. */
nb_decimal nb_decimal_of(nb_number value);
/* As divisor / 10^decimals. False if it has too many digits for nb_rule_multiple_of. */
bool nb_split_divisor(double value, uint32_t *divisor, uint32_t *decimals);

enum { NB_AS_INTEGER = 1, NB_WITH_FRACTION = 2, NB_WITH_EXPONENT = 4 };

/* The numbers, in any of these forms, that are still in the range once they have been parsed. */
nb_rule nb_range_rule(nb_compiler *c, nb_interval range, unsigned forms);
/* One number as Python writes it: an integer, or a float. NB_RULE_NOTHING if it cannot be one. */
nb_rule nb_constant_rule(nb_compiler *c, nb_number value, bool as_integer);

#endif
