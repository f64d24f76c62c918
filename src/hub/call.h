/* What one call of the library carries: its memory and its callbacks. */
#ifndef NB_HUB_CALL_H
#define NB_HUB_CALL_H

#include "base/arena.h"
#include "base/error.h"
#include "base/numbers.h"
#include "nibble/hub.h"

/* A zeroed hub_call is ready. */
typedef struct hub_call {
    nb_arena arena; /* holds every text and list until the call ends */
    /* From then on every new text is empty, so no file is touched under half a path, and the call fails. */
    bool out_of_memory;
    nb_download_options options;
} hub_call;

/* Frees the call's memory, and passes its status on. */
nb_status hub_end_call(hub_call *call, nb_status status);

char *hub_text(hub_call *call, const char *format, ...)
    __attribute__((format(printf, 2, 3), returns_nonnull));
/* Zeroed; NULL if memory has run out. */
void *hub_array(hub_call *call, size_t count, size_t item_bytes);
void hub_note(hub_call *call, const char *note);
/* Sleeps, and fails if the caller cancels meanwhile. */
nb_status hub_wait(hub_call *call, double seconds);

/* An environment variable; NULL if it is unset or empty. */
const char *hub_setting(hub_call *call, const char *variable);
bool hub_is_on(hub_call *call, const char *variable);

static inline bool hub_starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

/* What follows a path's last slash. */
static inline const char *hub_last_part(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* Names of files. A zeroed hub_names is empty and ready. */
typedef struct hub_names {
    const char **names;
    size_t count;
    size_t capacity;
} hub_names;

/* The name must last as long as the call. */
void hub_add_name(hub_call *call, hub_names *set, const char *name);
/* Sorts the names, and drops repeats. */
void hub_sort_names(hub_names *set);
/* For a sorted set. */
bool hub_has_name(const hub_names *set, const char *name);

#endif
