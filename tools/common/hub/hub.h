#ifndef NIBBLE_COMMON_HUB_HUB_H
#define NIBBLE_COMMON_HUB_HUB_H

#include <stdbool.h>

/* Turns a path or a hub name into a local path, from malloc, downloading what the Hugging Face cache
 * lacks. Prints one line on failure. */
bool resolve_model(const char *name, bool tokenizer_only, char **path);
/* The same, but it also downloads the weights of a checkpoint that Nibble cannot run. */
bool resolve_any_model(const char *name, char **path);

#endif
