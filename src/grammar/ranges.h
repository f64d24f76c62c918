/* Sets of code points, as lists of ranges. A list is tidy if its ranges are sorted and none touch. */
#ifndef NB_GRAMMAR_RANGES_H
#define NB_GRAMMAR_RANGES_H

#include "grammar/nodes.h"

typedef NB_LIST(nb_code_range) nb_ranges;

void nb_ranges_add(nb_grammar *grammar, nb_ranges *ranges, const nb_code_range *added, size_t count);
void nb_ranges_tidy(nb_grammar *grammar, nb_ranges *ranges);
/* The result is tidy. */
void nb_ranges_invert(nb_grammar *grammar, nb_ranges *ranges);

/* These take a tidy list. The range that has `code`, or else the next one, or NULL. */
const nb_code_range *nb_ranges_find(const nb_ranges *ranges, uint32_t code);
bool nb_ranges_hold(const nb_ranges *ranges, uint32_t first, uint32_t last);

#endif
