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

/* For tests that take a software adapter too long, unless NIBBLE_SLOW_WEBGPU=1. */
#define WEBGPU_HARDWARE "webgpu:hardware"

static inline bool is_set(const char *variable) {
    const char *value = getenv(variable);
    return value && *value == '1';
}

static inline bool is_required(const char *name) {
    if (strncmp(name, "webgpu", strlen("webgpu")) == 0)
        return is_set("NIBBLE_REQUIRE_WEBGPU") && strcmp(name, WEBGPU_HARDWARE) != 0;
    return strcmp(name, "cuda") == 0 && is_set("NIBBLE_REQUIRE_CUDA");
}

/* A device that is missing skips its test, unless NIBBLE_REQUIRE_CUDA or NIBBLE_REQUIRE_WEBGPU asks for it.
 * NIBBLE_ONLY_DEVICE names one that must be there, and skips the others. */
static inline nb_device *open_or_skip(void **state) {
    if (strcmp(*state, WEBGPU_HARDWARE) == 0 && is_set("NIBBLE_SLOW_WEBGPU"))
        *state = "webgpu";
    const char *name = *state, *only = getenv("NIBBLE_ONLY_DEVICE");
    if (only && strcmp(name, only) != 0)
        skip();
    nb_device *device;
    nb_status status = nb_device_open(name, 3, &device);
    if (status == NB_ERROR_DEVICE && !only && !is_required(name)) {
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
#define ON_FAST_DEVICES(test) ON_EVERY_TIER(test), ON_DEVICE(test, "cuda"), ON_DEVICE(test, WEBGPU_HARDWARE)
#define ON_EVERY_DEVICE(test) ON_EVERY_TIER(test), ON_DEVICE(test, "cuda"), ON_DEVICE(test, "webgpu")

#endif
