#include "base/arena.h"

#include "base/error.h"
#include "base/meter.h"
#include "base/numbers.h"

#include <stdarg.h>
#include <stdio.h>

#ifdef __SANITIZE_ADDRESS__
enum { BLOCK_BYTES = 0 }; /* a block for each allocation, so that overruns are seen */
#else
enum { BLOCK_BYTES = 64 << 10 };
#endif

struct nb_arena_block {
    struct nb_arena_block *older;
    size_t used;
    size_t capacity;
    _Alignas(16) char data[];
};

void *nb_arena_array(nb_arena *arena, uint64_t count, size_t item_bytes) {
    uint64_t bytes = nb_size_mul(count, item_bytes);
    struct nb_arena_block *block = arena->newest;
    if (!block || nb_size_add(block->used, bytes) > block->capacity) {
        uint64_t capacity = NB_MAX(bytes, BLOCK_BYTES);
        block = capacity < SIZE_MAX / 4 ? nb_metered_calloc(sizeof *block + capacity) : NULL;
        if (!block) {
            nb_set_error("out of memory for %llu bytes", (unsigned long long)bytes);
            return NULL;
        }
        block->older = arena->newest;
        block->capacity = capacity;
        arena->newest = block;
    }
    void *result = block->data + block->used;
    block->used += nb_round_up(bytes, 16);
    arena->bytes += nb_round_up(bytes, 16);
    return result;
}

char *nb_arena_string(nb_arena *arena, const char *text, size_t length) {
    char *copy = nb_arena_array(arena, nb_size_add(length, 1), 1);
    if (copy && length)
        memcpy(copy, text, length);
    return copy;
}

char *nb_arena_format(nb_arena *arena, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    size_t bytes = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    char *text = nb_arena_array(arena, bytes ? bytes : UINT64_MAX, 1); /* 0 if it passes INT_MAX */
    va_start(arguments, format);
    if (text)
        vsnprintf(text, bytes, format, arguments);
    va_end(arguments);
    return text;
}

void nb_arena_free(nb_arena *arena) {
    while (arena->newest) {
        struct nb_arena_block *older = arena->newest->older;
        nb_metered_free(arena->newest, sizeof *older + arena->newest->capacity);
        arena->newest = older;
    }
    arena->bytes = 0;
}
