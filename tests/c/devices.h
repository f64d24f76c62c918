/* Runs a test body on every tier and back end that this machine has. */
#ifndef NIBBLE_TESTS_DEVICES_H
#define NIBBLE_TESTS_DEVICES_H

#include "nibble/kernels.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#define assert_ok(call)                                                                                      \
    do {                                                                                                     \
        if ((call) != NB_OK)                                                                                 \
            fail_msg("%s", nb_error_message());                                                              \
    } while (0)

/* A device that is missing skips its test, unless NIBBLE_REQUIRE_CUDA says that CUDA must be there.
 * NIBBLE_ONLY_DEVICE names one that must be there, and skips the others. */
static inline nb_device *open_or_skip(void **state) {
    const char *name = *state, *required = getenv("NIBBLE_REQUIRE_CUDA"),
               *only = getenv("NIBBLE_ONLY_DEVICE");
    if (only && strcmp(name, only) != 0)
        skip();
    nb_device *device;
    nb_status status = nb_device_open(name, 3, &device);
    if (status == NB_ERROR_DEVICE && !only && !(required && *required == '1' && strcmp(name, "cuda") == 0)) {
        print_message("%s\n", nb_error_message());
        skip();
    }
    assert_ok(status);
    return device;
}

#define ON_DEVICE(test, device)                                                                              \
    { #test " on " device, test, NULL, NULL, device }
#define ON_EVERY_TIER(test)                                                                                  \
    ON_DEVICE(test, "cpu:portable"), ON_DEVICE(test, "cpu:avx2"), ON_DEVICE(test, "cpu:avx512"),             \
        ON_DEVICE(test, "cpu:avx512vnni"), ON_DEVICE(test, "cpu:neon")
#define ON_EVERY_DEVICE(test) ON_EVERY_TIER(test), ON_DEVICE(test, "cuda")

#endif
