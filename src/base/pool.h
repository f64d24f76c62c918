#ifndef NB_BASE_POOL_H
#define NB_BASE_POOL_H

#include "nibble/kernels.h"

enum { NB_MAX_THREADS = 1024 };

typedef struct nb_pool nb_pool;
typedef void nb_pool_task(void *context, size_t item);

/* `threads` counts the caller; 0 means nb_usable_cores(). */
nb_status nb_pool_create(uint32_t threads, nb_pool **result);
void nb_pool_free(nb_pool *pool);
uint32_t nb_pool_threads(const nb_pool *pool);
/* Runs task(context, 0 .. items - 1) on any threads and returns when all are done. One caller at a time. */
void nb_pool_run(nb_pool *pool, size_t items, nb_pool_task *task, void *context);

#endif
