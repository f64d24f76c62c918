/* Measures how fast a device reads and copies its own memory. */
#include "backend/call.h"
#include "base/clock.h"
#include "base/error.h"

#include <math.h>

/* The quick size is past the caches of all but the largest server processors. */
enum { FULL_BYTES = 1 << 30, QUICK_BYTES = 1 << 28, LEAST_BYTES = 1 << 20 };
enum { ROUNDS = 9, GPU_PASSES = 16 /* enough that a launch costs nothing */ };
static const double QUICK_SECONDS = 0.1;

typedef struct trial {
    nb_device *device;
    char *memory;
    uint64_t bytes; /* a power of two */
    int passes;
    bool copies;
} trial;

/* Fills the memory by doubling. The trial keeps to what is filled once a doubling takes `patience` seconds.
 */
static nb_status prepare(nb_call *call, uint64_t bytes, double patience, trial *made) {
    nb_device *device = call->device;
    char *memory;
    NB_TRY(nb_call_scratch(call, bytes, (void **)&memory));
    *made = (trial){device, memory, 0, device->backend->uses_host_memory ? 1 : GPU_PASSES, false};
    /* Untouched pages are all one page, and zeros may move faster than data. */
    uint32_t noise[1024];
    for (uint32_t i = 0; i < NB_COUNT(noise); i++)
        noise[i] = (i + 1) * (i + 7) * 2654435761U;
    NB_TRY(device->backend->copy(device->state, memory, noise, sizeof noise, false));
    bool is_slow = false;
    for (made->bytes = sizeof noise; made->bytes < bytes && !is_slow; made->bytes *= 2) {
        double start = nb_seconds();
        NB_TRY(device->backend->copy(device->state, memory + made->bytes, memory, made->bytes, false));
        NB_TRY(device->backend->wait(device->state));
        is_slow = made->bytes >= LEAST_BYTES && nb_seconds() - start > patience;
    }
    return NB_OK;
}

static nb_status time_round(const trial *test, int passes, double *seconds) {
    const nb_backend *backend = test->device->backend;
    void *state = test->device->state;
    uint64_t half = test->bytes / 2;
    double start = nb_seconds();
    for (int pass = 0; pass < passes; pass++)
        NB_TRY(test->copies ? backend->copy(state, test->memory + half, test->memory, half, false)
                            : backend->scan(state, test->memory, test->bytes));
    NB_TRY(backend->wait(state));
    *seconds = nb_seconds() - start;
    return NB_OK;
}

/* The median, as for the times that it is compared with. No round but the first starts after the deadline. */
static nb_status measure(const trial *test, double deadline, double *rate) {
    double sorted[ROUNDS];
    int rounds = 0;
    do {
        double seconds;
        NB_TRY(time_round(test, test->passes, &seconds));
        int at = rounds++;
        for (; at > 0 && sorted[at - 1] > seconds; at--)
            sorted[at] = sorted[at - 1];
        sorted[at] = seconds;
    } while (rounds < ROUNDS && nb_seconds() < deadline);
    *rate = (double)test->bytes * test->passes / sorted[rounds / 2];
    return NB_OK;
}

static nb_status measure_both(nb_call *call, double *read, double *copy) {
    trial test;
    NB_TRY(prepare(call, FULL_BYTES, INFINITY, &test));
    NB_TRY(measure(&test, INFINITY, read));
    test.copies = true;
    return measure(&test, INFINITY, copy);
}

nb_status nb_device_bandwidth(nb_device *device, double *read, double *copy) {
    NB_REQUIRE(device && read && copy, "device, read or copy is NULL");
    nb_call call = nb_call_begin(device);
    return nb_call_end(&call, measure_both(&call, read, copy));
}

static nb_status measure_quickly(nb_call *call, uint64_t bytes, double *rate) {
    trial test;
    double seconds;
    /* A software adapter would take seconds. The CPU is slow only for its page faults, and must pass its
     * cache. */
    double patience = call->device->backend->uses_host_memory ? INFINITY : QUICK_SECONDS / 2;
    NB_TRY(prepare(call, bytes, patience, &test));
    NB_TRY(time_round(&test, 1, &seconds)); /* which may compile a shader */
    double deadline = nb_seconds() + QUICK_SECONDS;
    NB_TRY(time_round(&test, 1, &seconds));
    while (test.passes > 1 && test.passes * seconds > QUICK_SECONDS / 3)
        test.passes /= 2;
    return measure(&test, deadline, rate);
}

nb_status nb_device_read_rate(nb_device *device, uint64_t max_bytes, double *bytes_per_second) {
    NB_REQUIRE(max_bytes >= LEAST_BYTES, "measuring a device needs 1 MiB");
    uint64_t bytes = QUICK_BYTES;
    while (bytes > max_bytes || bytes > nb_device_max_allocation(device))
        bytes /= 2;
    nb_call call = nb_call_begin(device);
    return nb_call_end(&call, measure_quickly(&call, bytes, bytes_per_second));
}
