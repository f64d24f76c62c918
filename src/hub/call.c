#include "hub/call.h"

#include "base/clock.h"
#include "base/progress.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

nb_status hub_end_call(hub_call *call, nb_status status) {
    nb_arena_free(&call->arena);
    return call->out_of_memory ? NB_FAIL_MEMORY() : status;
}

void *hub_array(hub_call *call, size_t count, size_t item_bytes) {
    void *array = call->out_of_memory ? NULL : nb_arena_array(&call->arena, count, item_bytes);
    call->out_of_memory = !array;
    return array;
}

char *hub_text(hub_call *call, const char *format, ...) {
    static char empty[1];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    char *text = hub_array(call, length < 0 ? SIZE_MAX : (size_t)length + 1, 1);
    if (!text)
        return empty;
    va_start(arguments, format);
    vsnprintf(text, (size_t)length + 1, format, arguments);
    va_end(arguments);
    return text;
}

void hub_note(hub_call *call, const char *note) {
    char *line = hub_text(call, "%s", note);
    for (char *c = line; *c; c++) /* the hub's text must not steer a terminal */
        if (iscntrl((unsigned char)*c))
            *c = ' ';
    if (call->options.on_note && *line)
        call->options.on_note(call->options.progress.user, line);
}

nb_status hub_wait(hub_call *call, double seconds) {
    for (double end = nb_seconds() + seconds; nb_seconds() < end;) {
        NB_TRY(nb_report(call->options.progress, "waiting", 0, 1));
        nanosleep(&(struct timespec){.tv_nsec = 50000000}, NULL);
    }
    return NB_OK;
}

/* ---- Settings ---- */

const char *hub_setting(hub_call *call, const char *variable) {
    const char *value = getenv(variable);
    if (value && hub_starts_with(value, "~/") && getenv("HOME"))
        return hub_text(call, "%s%s", getenv("HOME"), value + 1);
    return value && *value ? value : NULL;
}

bool hub_is_on(hub_call *call, const char *variable) {
    static const char *const words[] = {"1", "true", "yes", "on"};
    const char *value = hub_setting(call, variable);
    for (size_t i = 0; value && i < NB_COUNT(words); i++)
        if (strcasecmp(value, words[i]) == 0)
            return true;
    return false;
}

/* ---- Sets of names ---- */

void hub_add_name(hub_call *call, hub_names *set, const char *name) {
    if (set->count == set->capacity) {
        size_t capacity = 2 * set->capacity + 8;
        const char **names = hub_array(call, capacity, sizeof *names);
        if (!names)
            return;
        if (set->count)
            memcpy(names, set->names, set->count * sizeof *names);
        *set = (hub_names){names, set->count, capacity};
    }
    set->names[set->count++] = name;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

void hub_sort_names(hub_names *set) {
    if (!set->count)
        return;
    qsort(set->names, set->count, sizeof *set->names, compare_names);
    size_t kept = 1;
    for (size_t i = 1; i < set->count; i++)
        if (strcmp(set->names[kept - 1], set->names[i]) != 0)
            set->names[kept++] = set->names[i];
    set->count = kept;
}

bool hub_has_name(const hub_names *set, const char *name) {
    return set->count && bsearch(&name, set->names, set->count, sizeof *set->names, compare_names);
}
