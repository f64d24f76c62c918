#ifndef NB_BASE_MEMORY_H
#define NB_BASE_MEMORY_H

#include <stdint.h>

/* The bytes that this process can still take without swapping, being killed or being refused. Cached files
 * count as free, mapped ones too. UINT64_MAX if the system does not say. */
uint64_t nb_usable_memory(void);
/* The same, from the folder `proc` and the groups that `membership` lists under `root`. */
uint64_t nb_usable_memory_in(const char *proc, const char *membership, const char *root);

#endif
