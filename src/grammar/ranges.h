/* Sets of code points, as lists of ranges. A list is tidy if its ranges are sorted and none touch. */
#ifndef NB_GRAMMAR_RANGES_H
#define NB_GRAMMAR_RANGES_H

#include "grammar/nodes.h"

typedef NB_LIST(nb_code_range) nb_ranges;
typedef enum nb_coverage { NB_COVERS_NONE, NB_COVERS_SOME, NB_COVERS_ALL } nb_coverage;

void nb_ranges_add(nb_grammar *grammar, nb_ranges *ranges, const nb_code_range *added, size_t count);
void nb_ranges_tidy(nb_grammar *grammar, nb_ranges *ranges);
/* The result is tidy. */
void nb_ranges_invert(nb_grammar *grammar, nb_ranges *ranges);
/* Takes a tidy list. */
nb_coverage nb_ranges_cover(const nb_ranges *ranges, uint32_t first, uint32_t last);

#endif
