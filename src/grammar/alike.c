/* How far two rules agree. Both are derived by the same bytes, a character at a time and breadth first, until
 * one takes a byte that the other does not. Bytes that give the same derivatives are tried as one. */
#include "grammar/masks.h"

/* Past these it would be no quicker than a walk. */
enum { MAX_PAIRS = 1024, SEEN_BITS = 11 };

typedef struct comparison {
    nb_grammar *grammar;
    nb_rule pairs[MAX_PAIRS][2];
    uint16_t count;
    uint16_t seen[1 << SEEN_BITS]; /* by its hash, the place of a pair; another may take its slot */
} comparison;

static bool add_pair(comparison *job, nb_rule a, nb_rule b) {
    uint16_t *place = &job->seen[(a * 0x9e3779b1U + b) * 0x85ebca6bU >> (32 - SEEN_BITS)];
    if (a == b || (job->pairs[*place][0] == a && job->pairs[*place][1] == b))
        return true;
    if (a == NB_RULE_NOTHING || b == NB_RULE_NOTHING || job->count == MAX_PAIRS)
        return false;
    *place = job->count++;
    job->pairs[*place][0] = a;
    job->pairs[*place][1] = b;
    return true;
}

/* Adds the pairs that these bytes lead to. False if the two differ, or may. */
static bool follow(comparison *job, size_t place, const nb_byte_set *bytes) {
    nb_grammar *grammar = job->grammar;
    nb_rule a = job->pairs[place][0], b = job->pairs[place][1];
    nb_byte_set left = *nb_first_bytes(grammar, a);
    nb_set_add_all(&left, nb_first_bytes(grammar, b));
    nb_set_keep(&left, bytes);
    for (int byte; (byte = nb_set_pop(&left)) >= 0;) {
        nb_byte_set same = NB_ALL_BYTES;
        nb_rule after_a = nb_derive(grammar, a, (uint8_t)byte, &same);
        if (!add_pair(job, after_a, nb_derive(grammar, b, (uint8_t)byte, &same)))
            return false;
        nb_set_remove(&left, &same);
    }
    return true;
}

uint8_t nb_alike_length(nb_grammar *grammar, nb_rule a, nb_rule b, uint8_t max) {
    comparison job = {.grammar = grammar, .pairs = {{a, b}}, .count = 1};
    size_t start = 0;
    for (uint8_t length = 0; length < max; length++) {
        size_t end = job.count;
        for (size_t i = start; i < end; i++)
            if (!follow(&job, i, &nb_plain_leads))
                return length;
        for (size_t i = end; i < job.count; i++)
            if (!follow(&job, i, &nb_continuations))
                return length;
        start = end;
    }
    return max;
}
