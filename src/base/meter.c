#include "base/meter.h"

#include <stdlib.h>

static _Thread_local nb_memory_meter meter;

void nb_use_meter(nb_memory_meter given) {
    meter = given;
}

static bool take(size_t bytes) {
    return !meter.take || meter.take(meter.user, bytes);
}

static void give_back(size_t bytes) {
    if (meter.give_back && bytes)
        meter.give_back(meter.user, bytes);
}

void *nb_metered_calloc(size_t bytes) {
    if (!take(bytes))
        return NULL;
    void *memory = calloc(1, bytes);
    if (!memory)
        give_back(bytes);
    return memory;
}

void *nb_metered_realloc(void *memory, size_t old_bytes, size_t bytes) {
    if (!take(bytes - old_bytes))
        return NULL;
    void *moved = realloc(memory, bytes);
    if (!moved)
        give_back(bytes - old_bytes);
    return moved;
}

void nb_metered_free(void *memory, size_t bytes) {
    free(memory);
    give_back(bytes);
}
