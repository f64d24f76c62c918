/* Writes an array or an object as a rule. Both are a row of slots, each filled at most once and in order,
 * and then any number of others. Tallies count the entries that match something, as "contains" does. */
#ifndef NB_GRAMMAR_SCHEMA_CONTAINER_H
#define NB_GRAMMAR_SCHEMA_CONTAINER_H

#include "grammar/schema/compiler.h"

enum { NB_MAX_TALLIES = 32 };

typedef struct nb_tally {
    nb_formula *value; /* what an entry's value must match to count */
    uint32_t min, max;
} nb_tally;

/* One way to fill a slot. */
typedef struct nb_entry {
    nb_rule rule;
    uint32_t tallies; /* a bit for each that it counts in */
    bool is_last;     /* nothing may follow it */
} nb_entry;

typedef struct nb_slot {
    nb_entry *entries;
    size_t count;
    bool is_required;
} nb_slot;

typedef struct nb_container {
    bool is_object; /* so a slot may be skipped, and the others count as one towards `min`: they may repeat */
    const nb_object_syntax *syntax;
    nb_slot *slots;
    size_t slot_count;
    nb_slot others;
    uint32_t min, max; /* of entries */
    nb_tally tallies[NB_MAX_TALLIES];
    unsigned tally_count;
} nb_container;

/* Where an entry's value stands. */
typedef struct nb_place {
    nb_rule before, after;
    nb_text key;      /* for nb_value_rule */
    uint32_t tallies; /* those that it counts in if it matches */
    uint32_t certain; /* those that it counts in whatever it is */
} nb_place;

/* Gives its bit. */
uint32_t nb_container_add_tally(nb_compiler *c, nb_container *container, nb_tally tally, yyjson_val *source);
/* Adds an entry for each set of tallies that a value of `term` can count in. */
void nb_container_fill(nb_compiler *c, nb_container *container, nb_slot *slot, nb_term *term, nb_place place);
nb_rule nb_container_rule(nb_compiler *c, const nb_container *container, const char *open, const char *close);

#endif
