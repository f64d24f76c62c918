/* What a user probably meant by a word that is no command or option. */
#include "common.h"

#include <ctype.h>

enum { MAX_WORD_BYTES = 40 };

/* The letters to add, drop, change or swap with a neighbour. Letter case does not count, and _ is -. */
static size_t edit_distance(nb_text a, nb_text b) {
    size_t cost[MAX_WORD_BYTES + 1][MAX_WORD_BYTES + 1];
    for (size_t i = 0; i <= a.length; i++) {
        for (size_t j = 0; j <= b.length; j++) {
            if (!i || !j) {
                cost[i][j] = i + j;
                continue;
            }
            char x = a.data[i - 1], y = b.data[j - 1];
            bool same = (x == '_' ? '-' : tolower((unsigned char)x)) == y;
            size_t changed = cost[i - 1][j - 1] + !same;
            size_t resized = 1 + (cost[i - 1][j] < cost[i][j - 1] ? cost[i - 1][j] : cost[i][j - 1]);
            cost[i][j] = changed < resized ? changed : resized;
            bool swapped = i > 1 && j > 1 && x == b.data[j - 2] && y == a.data[i - 2];
            if (swapped && cost[i - 2][j - 2] + 1 < cost[i][j])
                cost[i][j] = cost[i - 2][j - 2] + 1;
        }
    }
    return cost[a.length][b.length];
}

static nb_text without_dashes(nb_text word) {
    size_t dashes = strspn(word.data, "-");
    return (nb_text){word.data + dashes, word.length - dashes};
}

void consider_word(nearest_word *nearest, const char *typed, nb_text known) {
    nb_text a = without_dashes(text_of(typed)), b = without_dashes(known);
    if (a.length > MAX_WORD_BYTES || b.length > MAX_WORD_BYTES)
        return;
    size_t distance = edit_distance(a, b);
    size_t shorter = a.length < b.length ? a.length : b.length;
    bool is_slip = distance <= (shorter + 1) / 3 && (shorter > 2 || !distance);
    bool has_same_start = shorter >= 3 && memcmp(a.data, b.data, shorter) == 0; /* --temperature, --ctx */
    if ((is_slip || has_same_start) && (!nearest->word.data || distance < nearest->distance))
        *nearest = (nearest_word){known, distance};
}

const char *find_synonym(const synonym *synonyms, const char *typed) {
    for (; synonyms->theirs; synonyms++)
        if (strcmp(synonyms->theirs, typed) == 0)
            return synonyms->ours;
    return NULL;
}
