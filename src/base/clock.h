#ifndef NB_BASE_CLOCK_H
#define NB_BASE_CLOCK_H

#include <time.h>

static inline double nb_seconds_of(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static inline double nb_seconds(void) {
    return nb_seconds_of(CLOCK_MONOTONIC);
}

/* The processor's time that this thread has had. */
static inline double nb_thread_seconds(void) {
    return nb_seconds_of(CLOCK_THREAD_CPUTIME_ID);
}

#endif
