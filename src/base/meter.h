/* The memory that grows with a call's input passes through here, so that the thread's nb_memory_meter can
 * count it. A failure sets no message. */
#ifndef NB_BASE_METER_H
#define NB_BASE_METER_H

#include "nibble/engine.h"

void nb_use_meter(nb_memory_meter given);

void *nb_metered_calloc(size_t bytes);
/* Only to grow. */
void *nb_metered_realloc(void *memory, size_t old_bytes, size_t bytes);
void nb_metered_free(void *memory, size_t bytes);

#endif
