/* Sets of bytes, a bit for each. */
#ifndef NB_GRAMMAR_BYTE_SET_H
#define NB_GRAMMAR_BYTE_SET_H

#include <stdbool.h>
#include <stdint.h>

typedef struct nb_byte_set {
    uint64_t words[4];
} nb_byte_set;

#define NB_ALL_BYTES ((nb_byte_set){{UINT64_MAX, UINT64_MAX, UINT64_MAX, UINT64_MAX}})

static inline bool nb_set_has(const nb_byte_set *set, uint8_t byte) {
    return set->words[byte / 64] >> byte % 64 & 1;
}

static inline void nb_set_add(nb_byte_set *set, uint8_t byte) {
    set->words[byte / 64] |= 1ULL << byte % 64;
}

static inline void nb_set_add_all(nb_byte_set *set, const nb_byte_set *other) {
    for (int i = 0; i < 4; i++)
        set->words[i] |= other->words[i];
}

static inline void nb_set_keep(nb_byte_set *set, const nb_byte_set *other) {
    for (int i = 0; i < 4; i++)
        set->words[i] &= other->words[i];
}

static inline void nb_set_remove(nb_byte_set *set, const nb_byte_set *other) {
    for (int i = 0; i < 4; i++)
        set->words[i] &= ~other->words[i];
}

static inline bool nb_set_equals(const nb_byte_set *set, const nb_byte_set *other) {
    uint64_t difference = 0;
    for (int i = 0; i < 4; i++)
        difference |= set->words[i] ^ other->words[i];
    return !difference;
}

static inline bool nb_set_meets(const nb_byte_set *set, const nb_byte_set *other) {
    uint64_t shared = 0;
    for (int i = 0; i < 4; i++)
        shared |= set->words[i] & other->words[i];
    return shared;
}

static inline int nb_set_count(const nb_byte_set *set) {
    int count = 0;
    for (int i = 0; i < 4; i++)
        count += __builtin_popcountll(set->words[i]);
    return count;
}

/* Writes `value` at each of its bytes. */
static inline void nb_set_store(const nb_byte_set *set, uint16_t table[256], uint16_t value) {
    for (int i = 0; i < 4; i++)
        for (uint64_t word = set->words[i]; word; word &= word - 1)
            table[i * 64 + __builtin_ctzll(word)] = value;
}

/* Removes the least byte and gives it, or -1. */
static inline int nb_set_pop(nb_byte_set *set) {
    for (int i = 0; i < 4; i++) {
        uint64_t word = set->words[i];
        if (word) {
            set->words[i] = word & (word - 1);
            return i * 64 + __builtin_ctzll(word);
        }
    }
    return -1;
}

#endif
