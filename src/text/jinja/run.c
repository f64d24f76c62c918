#include "text/jinja/run.h"

#include "base/numbers.h"

enum { MAX_DEPTH = 300, STEPS_PER_BYTE = 64, MEMORY_PER_BYTE = 256 };

void jinja_leave(jinja_run *run, nb_status status) {
    run->status = status;
    longjmp(run->exit, 1);
}

void jinja_allow(jinja_run *run, size_t bytes) {
    run->max_steps += STEPS_PER_BYTE * (uint64_t)bytes;
    run->max_bytes += MEMORY_PER_BYTE * bytes;
}

void jinja_spend(jinja_run *run, uint64_t steps) {
    run->steps = nb_size_add(run->steps, steps);
    if (run->steps > run->max_steps)
        jinja_leave(run, NB_FAIL(NB_ERROR_LIMIT, "it takes more than %llu steps",
                                 (unsigned long long)run->max_steps));
}

void jinja_descend(jinja_run *run) {
    jinja_spend(run, 1);
    if (++run->depth > MAX_DEPTH)
        jinja_leave(run, NB_FAIL(NB_ERROR_LIMIT, "it nests more than %d deep", MAX_DEPTH));
}

void jinja_ascend(jinja_run *run) {
    run->depth--;
}

void *jinja_allocate(jinja_run *run, size_t count, size_t item_bytes) {
    if (nb_size_add(run->arena.bytes, nb_size_mul(count, item_bytes)) > run->max_bytes)
        jinja_leave(run,
                    NB_FAIL(NB_ERROR_LIMIT, "it needs more than %zu MiB of memory", run->max_bytes >> 20));
    void *memory = nb_arena_array(&run->arena, count, item_bytes);
    if (!memory)
        jinja_leave(run, NB_ERROR_MEMORY);
    return memory;
}

void jinja_append(jinja_run *run, jinja_vector *vector, const void *items, size_t count, size_t item_bytes) {
    if (!count)
        return;
    if (count > vector->capacity - vector->count) {
        size_t needed = vector->count + count; /* a long message has a short ending, which must not move it */
        vector->capacity = NB_MAX(2 * vector->capacity, needed + needed / 8);
        void *data = jinja_allocate(run, vector->capacity, item_bytes);
        vector->data = vector->count ? memcpy(data, vector->data, vector->count * item_bytes) : data;
    }
    memcpy((char *)vector->data + vector->count * item_bytes, items, count * item_bytes);
    vector->count += count;
}
