#ifndef NB_BASE_ERROR_H
#define NB_BASE_ERROR_H

#include "nibble/kernels.h"

enum { NB_MESSAGE_BYTES = 1024 };

void nb_set_error(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Puts "context: " before the current message. */
void nb_prefix_error(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Sets "context: reason" from errno. */
void nb_set_system_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Macros, so that analysers see which status comes back. */
#define NB_FAIL(status, ...) (nb_set_error(__VA_ARGS__), (status))
#define NB_FAIL_SYSTEM(...) (nb_set_system_error(__VA_ARGS__), NB_ERROR_IO)
#define NB_FAIL_MEMORY() NB_FAIL(NB_ERROR_MEMORY, "out of memory")

#define NB_TRY(call)                                                                                         \
    do {                                                                                                     \
        nb_status tried_ = (call);                                                                           \
        if (tried_ != NB_OK)                                                                                 \
            return tried_;                                                                                   \
    } while (0)

#define NB_REQUIRE(condition, ...)                                                                           \
    do {                                                                                                     \
        if (!(condition))                                                                                    \
            return NB_FAIL(NB_ERROR_ARGUMENT, __VA_ARGS__);                                                  \
    } while (0)

/* Copies a caller's struct that starts with its size, which must be the library's. */
nb_status nb_read_sized(void *to, size_t known_size, const void *from, const char *name);
#define NB_READ_SIZED(to, from) nb_read_sized(&(to), sizeof(to), from, #to)

#endif
