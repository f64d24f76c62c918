#ifndef NIBBLE_TABLES_HASH_H
#define NIBBLE_TABLES_HASH_H

#include "common/common.h"

#include <sys/stat.h>

/* These notice accidents, not forgeries. Each goes on from `hash`. */
uint64_t hash_text(uint64_t hash, nb_text text);
uint64_t hash_number(uint64_t hash, uint64_t number);
/* Of what changes when a file is written or replaced, which takes no reading. */
uint64_t hash_stamp(uint64_t hash, const struct stat *facts);

#endif
