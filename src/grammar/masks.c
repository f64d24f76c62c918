/* A mask is a walk over the tries that leaves out all below a byte that the rule cannot take. Rules that the
 * walk meets become rows of a table, filled in as they are needed, so most bytes cost one look-up:
 *
 *     path[depth + 1] = rows[path[depth]].next[byte]
 *
 * A rule holds the parser's whole stack, so the table serves past the end of a string as well as inside it,
 * and the same rule always has the same mask. */
#include "grammar/masks.h"

#include "base/error.h"
#include "base/numbers.h"
#include "text/tokenizer.h"

#include <stdlib.h>

/* The first two rows are not used, as their numbers mean this. */
enum { DEAD, UNKNOWN, FIRST_ROW };
enum { STEPS_A_ROW = 16, NODES_WORTH_KEEPING = 256, MANY_FIRST_BYTES = 24 };
/* Few tokens are longer than this. */
enum { ALIKE_LENGTH = 18, MAX_COMPARISONS = 3 };

nb_status nb_masker_init(nb_masker *masker, nb_grammar *grammar, const nb_tokenizer *tokenizer) {
    masker->grammar = grammar;
    masker->tokenizer = tokenizer;
    NB_TRY(nb_token_tries_of(tokenizer, &masker->tries));
    masker->path = malloc((nb_longest_token_bytes(tokenizer) + 1) * sizeof *masker->path);
    masker->masks = malloc(NB_KEPT_MASKS * (masker->tries->words + 1UL) * sizeof *masker->masks);
    if (!masker->path || !masker->masks)
        return NB_FAIL_MEMORY();
    for (int row = 0; row < FIRST_ROW; row++) {
        NB_PUSH(grammar, masker->rows, (nb_row){0});
        NB_PUSH(grammar, masker->rules, NB_RULE_NOTHING);
    }
    nb_masker_forget(masker);
    return nb_grammar_status(grammar);
}

void nb_masker_free(nb_masker *masker) {
    NB_FREE_LIST(masker->rows);
    NB_FREE_LIST(masker->rules);
    free(masker->path);
    free(masker->masks);
}

void nb_masker_forget(nb_masker *masker) {
    masker->rows.count = masker->rules.count = FIRST_ROW;
    for (size_t i = 0; i < NB_KEPT_MASKS; i++)
        masker->kept[i] = (nb_kept_mask){.slot = (uint8_t)i};
}

static uint16_t row_of(nb_masker *masker, nb_rule rule) {
    nb_grammar *grammar = masker->grammar;
    nb_node *node = nb_node_of(grammar, rule);
    if (node->row || rule == NB_RULE_NOTHING)
        return node->row;
    if (masker->rows.count > UINT16_MAX)
        nb_grammar_fail_for_work(grammar);
    if (!nb_spend(grammar, STEPS_A_ROW) || !NB_ROOM(grammar, masker->rows) ||
        !NB_ROOM(grammar, masker->rules))
        return DEAD;
    node->row = (uint16_t)masker->rows.count++;
    masker->rules.items[masker->rules.count++] = rule;
    nb_row *row = &masker->rows.items[node->row];
    *row = (nb_row){{DEAD}};
    nb_set_store(nb_first_bytes(grammar, rule), row->next, UNKNOWN);
    return node->row;
}

static __attribute__((noinline)) uint16_t fill_in(nb_masker *masker, uint16_t row, uint8_t byte) {
    nb_byte_set same = NB_ALL_BYTES;
    uint16_t next = row_of(masker, nb_derive(masker->grammar, masker->rules.items[row], byte, &same));
    nb_set_store(&same, masker->rows.items[row].next, next);
    return next;
}

static uint16_t step(nb_masker *masker, const nb_trie_node *node) {
    uint16_t row = masker->path[node->depth];
    uint16_t next = masker->rows.items[row].next[node->byte];
    return masker->path[node->depth + 1] = next == UNKNOWN ? fill_in(masker, row, node->byte) : next;
}

/* Allows the tokens of more than `known` characters, and gives how many nodes that took. */
static size_t walk(nb_masker *masker, const nb_trie *trie, nb_byte_set first, uint8_t known, uint32_t *mask) {
    const nb_trie_node *nodes = trie->nodes;
    size_t visited = 0;
    for (int byte; (byte = nb_set_pop(&first)) >= 0;) {
        for (uint32_t at = trie->starts[byte], end = trie->starts[byte + 1]; at < end; visited++) {
            const nb_trie_node *node = &nodes[at];
            if (node->longest <= known || step(masker, node) == DEAD) {
                at = node->end;
            } else {
                nb_mask_allow(mask, node->token);
                at++;
            }
        }
    }
    return visited;
}

static uint32_t *mask_in(const nb_masker *masker, size_t slot) {
    return masker->masks + slot * (masker->tries->words + 1);
}

/* Allows the plain tokens of up to `characters`. */
static void start_with_all(const nb_token_tries *tries, uint8_t characters, uint32_t *mask) {
    size_t words = tries->words;
    memcpy(mask, tries->plain_masks + NB_MIN(characters, NB_PLAIN_MASKS - 1) * words, words * sizeof *mask);
    for (uint32_t i = 0; characters >= NB_PLAIN_MASKS && i < tries->long_plain_count; i++)
        if (characters == NB_ANY_LENGTH || tries->long_plain[i].characters <= characters)
            nb_mask_allow(mask, tries->long_plain[i].token);
}

/* Where only a count has changed, as in [a-z]{1,500}, a kept mask is right for all but the longest tokens.
 * Copies those of up to some length, and gives that length, unless it is no more than `known`. */
static uint8_t start_with_alike(nb_masker *masker, nb_rule rule, uint8_t known, uint32_t *mask) {
    const nb_token_tries *tries = masker->tries;
    int comparisons_left = known + 1 < ALIKE_LENGTH ? MAX_COMPARISONS : 0;
    for (size_t i = 0; i < NB_KEPT_MASKS && masker->kept[i].rule != NB_RULE_NOTHING && comparisons_left;
         i++) {
        if (!masker->kept[i].has_many_first)
            continue;
        comparisons_left--;
        uint8_t length = nb_alike_length(masker->grammar, rule, masker->kept[i].rule, ALIKE_LENGTH);
        if (length <= known + 1)
            continue;
        const uint32_t *kept = mask_in(masker, masker->kept[i].slot);
        const uint32_t *short_enough = tries->plain_masks + (size_t)length * tries->words;
        for (size_t word = 0; word < tries->words; word++)
            mask[word] = kept[word] & short_enough[word];
        return length;
    }
    return known;
}

/* Gives whether it is worth keeping. */
static bool make_mask(nb_masker *masker, nb_kept_mask *made) {
    const nb_token_tries *tries = masker->tries;
    nb_traits traits = nb_node_of(masker->grammar, made->rule)->traits;
    nb_byte_set first = *nb_first_bytes(masker->grammar, made->rule);
    uint32_t *mask = mask_in(masker, made->slot);
    uint8_t known = (uint8_t)traits.min_plain;
    start_with_all(tries, known, mask);
    mask[tries->words] = 0;
    made->has_many_first = traits.max_plain > known && nb_set_count(&first) >= MANY_FIRST_BYTES;
    if (made->has_many_first)
        known = start_with_alike(masker, made->rule, known, mask);
    masker->path[0] = row_of(masker, made->rule);
    size_t visited = walk(masker, &tries->others, first, 0, mask);
    if (traits.max_plain > known)
        visited += walk(masker, &tries->plain, first, known, mask);
    return visited >= NODES_WORTH_KEEPING || made->has_many_first;
}

const uint32_t *nb_masker_mask(nb_masker *masker, nb_rule rule) {
    nb_kept_mask *kept = masker->kept;
    size_t place = 0;
    while (place < NB_KEPT_MASKS - 1 && kept[place].rule != rule && kept[place].rule != NB_RULE_NOTHING)
        place++;
    nb_kept_mask used = kept[place];
    if (used.rule != rule) {
        used.rule = rule;
        kept[place].rule = NB_RULE_NOTHING;
        if (!make_mask(masker, &used))
            return mask_in(masker, used.slot);
    }
    memmove(kept + 1, kept, place * sizeof *kept);
    kept[0] = used;
    return mask_in(masker, used.slot);
}

static bool extends_in(nb_masker *masker, const nb_trie *trie, nb_text start, uint16_t row) {
    const nb_trie_node *nodes = trie->nodes;
    uint32_t at = trie->starts[(uint8_t)start.data[0]], end = trie->starts[(uint8_t)start.data[0] + 1];
    for (size_t i = 0; i < start.length; i++) {
        while (at < end && (nodes[at].byte != (uint8_t)start.data[i] || nodes[at].end == at + 1))
            at = nodes[at].end;
        if (at == end)
            return false;
        end = nodes[at++].end;
    }
    masker->path[start.length] = row;
    while (at < end) {
        if (step(masker, &nodes[at]) == DEAD)
            at = nodes[at].end;
        else if (nodes[at++].token < masker->tries->words * 32)
            return true;
    }
    return false;
}

bool nb_masker_extends(nb_masker *masker, nb_text start, nb_rule rule) {
    uint16_t row = row_of(masker, rule);
    return extends_in(masker, &masker->tries->others, start, row) ||
           extends_in(masker, &masker->tries->plain, start, row);
}
