/* Many allocations that are freed together. A zeroed nb_arena is empty and ready. */
#ifndef NB_BASE_ARENA_H
#define NB_BASE_ARENA_H

#include <stddef.h>
#include <stdint.h>

typedef struct nb_arena {
    struct nb_arena_block *newest;
    size_t bytes; /* handed out so far, for callers that set a budget */
} nb_arena;

/* Zeroed and 16-byte aligned. Each returns NULL, with the message set, when memory runs out. */
void *nb_arena_array(nb_arena *arena, uint64_t count, size_t item_bytes);
char *nb_arena_string(nb_arena *arena, const char *text, size_t length);
char *nb_arena_format(nb_arena *arena, const char *format, ...) __attribute__((format(printf, 2, 3)));
void nb_arena_free(nb_arena *arena);

#endif
