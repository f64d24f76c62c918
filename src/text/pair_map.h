/* A hash table of fixed size, from two numbers to two numbers. */
#ifndef NB_TEXT_PAIR_MAP_H
#define NB_TEXT_PAIR_MAP_H

#include "base/arena.h"
#include "nibble/engine.h"

typedef struct nb_pair_entry {
    uint64_t key;
    uint32_t number; /* counts entries from 1 in the order they were added; 0 in a free slot */
    int32_t token;
} nb_pair_entry;

typedef struct nb_pair_map {
    nb_pair_entry *entries;
    uint32_t slots;
    uint32_t count;
} nb_pair_map;

static inline uint64_t nb_hash_mix(uint64_t bits) {
    bits *= 0x9e3779b97f4a7c15;
    return (bits ^ bits >> 32) * 0xd6e8feb86659fd93;
}

static inline uint64_t nb_hash_text(nb_text text, const void *seed) {
    uint64_t hash = (uintptr_t)seed;
    for (size_t i = 0; i < text.length; i++)
        hash = (hash ^ (uint8_t)text.data[i]) * 0x100000001b3;
    return hash;
}

/* The table's address seeds the hash, so that a file cannot choose keys which collide. */
static inline uint32_t nb_hash_slot(uint64_t hash, const void *table, uint32_t slots) {
    return (uint32_t)((nb_hash_mix(hash ^ (uintptr_t)table) >> 32) * slots >> 32);
}

static inline nb_status nb_pair_map_create(nb_pair_map *map, nb_arena *arena, uint32_t capacity) {
    map->slots = capacity + capacity / 2 + 1;
    map->entries = nb_arena_array(arena, map->slots, sizeof *map->entries);
    return map->entries ? NB_OK : NB_ERROR_MEMORY;
}

/* The pair's entry, or the free slot where it belongs. */
static inline nb_pair_entry *nb_pair_map_find(const nb_pair_map *map, uint32_t first, uint32_t second) {
    uint64_t key = (uint64_t)first << 32 | second;
    uint32_t slot = nb_hash_slot(key, map->entries, map->slots);
    while (map->entries[slot].number && map->entries[slot].key != key)
        slot = slot + 1 == map->slots ? 0 : slot + 1;
    return &map->entries[slot];
}

/* The pair's entry; a new one has token -1. */
static inline nb_pair_entry *nb_pair_map_add(nb_pair_map *map, uint32_t first, uint32_t second) {
    nb_pair_entry *entry = nb_pair_map_find(map, first, second);
    if (!entry->number)
        *entry = (nb_pair_entry){(uint64_t)first << 32 | second, ++map->count, -1};
    return entry;
}

#endif
