#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[NB_MESSAGE_BYTES];

const char *nb_error_message(void) {
    return message;
}

const char *nb_version(void) {
    return NB_VERSION;
}

__attribute__((format(printf, 1, 0))) static void compose(const char *format, va_list arguments,
                                                          const char *cause) {
    char text[NB_MESSAGE_BYTES] = "";
    vsnprintf(text, sizeof text, format, arguments);
    size_t length = strlen(text);
    if (cause && snprintf(text + length, sizeof text - length, ": %s", cause) < 0)
        text[length] = '\0';
    /* Names come from files; the message stays one line and cannot steer a terminal. */
    for (char *c = text; *c; c++)
        if ((unsigned char)*c < ' ' || *c == 0x7f)
            *c = ' ';
    memcpy(message, text, sizeof message);
}

void nb_set_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    compose(format, arguments, NULL);
    va_end(arguments);
}

void nb_prefix_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    compose(format, arguments, message);
    va_end(arguments);
}

void nb_set_system_error(const char *format, ...) {
    char buffer[128];
    const char *reason = strerror_r(errno, buffer, sizeof buffer);
    va_list arguments;
    va_start(arguments, format);
    compose(format, arguments, reason);
    va_end(arguments);
}

nb_status nb_read_sized(void *to, size_t known_size, const void *from, const char *name) {
    memset(to, 0, known_size);
    NB_REQUIRE(from, "%s is NULL", name);
    size_t size = *(const size_t *)from;
    NB_REQUIRE(size == known_size,
               "%s.size is %zu, not %zu; set it to the struct's sizeof, and compile with Nibble %s's headers",
               name, size, known_size, NB_VERSION);
    memcpy(to, from, size);
    return NB_OK;
}
