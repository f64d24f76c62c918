/* A job ends when its items are done, not when every thread has checked in. A thread that the system
 * has put aside therefore delays nobody unless it holds an item, so more threads than cores cost little.
 * Workers spin through the short gaps inside a step, and sleep between steps that are far apart. */
#include "base/pool.h"

#include "base/clock.h"
#include "base/cores.h"
#include "base/error.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CACHE_LINE = 64, SPINS_BETWEEN_YIELDS = 256 };
static const double SPIN_SECONDS = 1e-3;

struct nb_pool {
    /* A claimed item keeps the job alive, so these three are read only after a claim. */
    nb_pool_task *task;
    void *context;
    size_t items;
    atomic_ptrdiff_t unclaimed; /* threads that come too late take it below 0 */
    _Alignas(CACHE_LINE) atomic_size_t unfinished;
    _Alignas(CACHE_LINE) atomic_uint sleepers;
    atomic_bool closing;
    uint32_t threads;
    pid_t owner;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    pthread_t workers[NB_MAX_THREADS];
};

/* Returns true after a yield, which is a good time to read the clock. */
static bool relax(unsigned *spins) {
    if (++*spins % SPINS_BETWEEN_YIELDS == 0) {
        sched_yield();
        return true;
    }
#ifdef __x86_64__
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    return false;
}

/* A claim is one subtraction, which cannot fail and be tried again as many threads' exchanges would. */
static void run_items(nb_pool *pool) {
    size_t finished = 0;
    for (ptrdiff_t left; (left = atomic_fetch_sub(&pool->unclaimed, 1)) > 0; finished++)
        pool->task(pool->context, pool->items - (size_t)left);
    if (finished)
        atomic_fetch_sub(&pool->unfinished, finished);
}

static bool called(nb_pool *pool) {
    return atomic_load(&pool->unclaimed) > 0 || atomic_load(&pool->closing);
}

static void await_call(nb_pool *pool) {
    double deadline = nb_seconds() + SPIN_SECONDS;
    for (unsigned spins = 0; !called(pool);) {
        if (!relax(&spins) || nb_seconds() < deadline)
            continue;
        pthread_mutex_lock(&pool->lock);
        atomic_fetch_add(&pool->sleepers, 1);
        if (!called(pool))
            pthread_cond_wait(&pool->wake, &pool->lock);
        atomic_fetch_sub(&pool->sleepers, 1);
        pthread_mutex_unlock(&pool->lock);
        return;
    }
}

static void *work(void *argument) {
    nb_pool *pool = argument;
    while (!atomic_load(&pool->closing)) {
        await_call(pool);
        run_items(pool);
    }
    return NULL;
}

/* After a fork the workers are gone, and the caller runs every item itself. */
static bool has_workers(const nb_pool *pool) {
    return pool->owner == getpid();
}

static void wake_sleepers(nb_pool *pool) {
    if (!atomic_load(&pool->sleepers) || !has_workers(pool))
        return;
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

void nb_pool_run(nb_pool *pool, size_t items, nb_pool_task *task, void *context) {
    if (items <= 1 || pool->threads == 1) {
        for (size_t item = 0; item < items; item++)
            task(context, item);
        return;
    }
    pool->task = task;
    pool->context = context;
    pool->items = items;
    atomic_store_explicit(&pool->unfinished, items, memory_order_relaxed);
    atomic_store(&pool->unclaimed, (ptrdiff_t)items);
    wake_sleepers(pool);
    run_items(pool);
    for (unsigned spins = 0; atomic_load(&pool->unfinished);)
        relax(&spins);
}

nb_status nb_pool_create(uint32_t threads, nb_pool **result) {
    *result = NULL;
    if (threads > NB_MAX_THREADS)
        return NB_FAIL(NB_ERROR_LIMIT, "%u threads are past the limit of %d", threads, NB_MAX_THREADS);
    if (!threads)
        threads = nb_usable_cores();
    void *memory;
    if (posix_memalign(&memory, CACHE_LINE, sizeof(nb_pool)) != 0)
        return NB_FAIL_MEMORY();
    nb_pool *pool = memset(memory, 0, sizeof *pool);
    pool->owner = getpid();
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);

    /* Workers inherit this mask, so the host program's signals never land on them. */
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGBUS); /* blocked, it would kill: see mapping.c */
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pool->threads = 1;
    while (pool->threads < threads && pthread_create(&pool->workers[pool->threads], NULL, work, pool) == 0)
        pool->threads++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (pool->threads < threads) {
        nb_pool_free(pool);
        return NB_FAIL(NB_ERROR_MEMORY, "cannot start %u threads", threads);
    }
    *result = pool;
    return NB_OK;
}

void nb_pool_free(nb_pool *pool) {
    if (pool && has_workers(pool)) {
        atomic_store(&pool->closing, true);
        wake_sleepers(pool);
        for (uint32_t i = 1; i < pool->threads; i++)
            pthread_join(pool->workers[i], NULL);
        pthread_cond_destroy(&pool->wake);
        pthread_mutex_destroy(&pool->lock);
    }
    free(pool);
}

uint32_t nb_pool_threads(const nb_pool *pool) {
    return pool->threads;
}
