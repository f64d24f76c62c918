/* One rendering: its memory, its limits and its way out. All that it allocates is in one arena, so a
 * failure jumps straight back to nb_jinja_render and no function in this folder returns a status. */
#ifndef NB_TEXT_JINJA_RUN_H
#define NB_TEXT_JINJA_RUN_H

#include "base/arena.h"
#include "base/error.h"

#include <setjmp.h>

/* A zeroed vector is empty. Growing moves it, but the old items stay readable. */
typedef struct jinja_vector {
    void *data;
    size_t count;
    size_t capacity;
} jinja_vector;

typedef struct jinja_run {
    nb_arena arena;
    size_t max_bytes;
    uint64_t steps;
    uint64_t max_steps;
    uint32_t depth;
    uint32_t line;        /* of the template, for messages; 0 for none */
    jinja_vector *output; /* of jinja_char */
    bool adds_anything;   /* see nb_jinja_input */
    nb_status status;
    jmp_buf exit;
} jinja_run;

/* Ends the run with the message that is set. */
_Noreturn void jinja_leave(jinja_run *run, nb_status status);
#define JINJA_FAIL(run, ...) jinja_leave(run, NB_FAIL(NB_ERROR_FORMAT, __VA_ARGS__))
#define JINJA_REFUSE(run, format, ...)                                                                       \
    jinja_leave(run, NB_FAIL(NB_ERROR_UNSUPPORTED, format " is not supported", ##__VA_ARGS__))

/* Raises the limits to suit this much input. */
void jinja_allow(jinja_run *run, size_t bytes);
void jinja_spend(jinja_run *run, uint64_t steps);
/* Every recursion goes through these. */
void jinja_descend(jinja_run *run);
void jinja_ascend(jinja_run *run);

void *jinja_allocate(jinja_run *run, size_t count, size_t item_bytes);
void jinja_append(jinja_run *run, jinja_vector *vector, const void *items, size_t count, size_t item_bytes);

#endif
