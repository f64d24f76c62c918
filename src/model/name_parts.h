/* Takes apart the names of a file's tensors. */
#ifndef NB_MODEL_NAME_PARTS_H
#define NB_MODEL_NAME_PARTS_H

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

static inline bool nb_ends_with(const char *name, const char *ending) {
    size_t length = strlen(name);
    return length >= strlen(ending) && strcmp(name + length - strlen(ending), ending) == 0;
}

/* If `*name` starts with `prefix`, a number and a dot, moves past them and returns the number. Otherwise -1.
 */
static inline int nb_take_index(const char **name, const char *prefix) {
    enum { MAX_DIGITS = 6 };
    if (strncmp(*name, prefix, strlen(prefix)) != 0)
        return -1;
    const char *number = *name + strlen(prefix);
    size_t digits = strspn(number, "0123456789");
    if (!digits || digits > MAX_DIGITS || number[digits] != '.')
        return -1;
    *name = number + digits + 1;
    return (int)strtol(number, NULL, 10);
}

#endif
