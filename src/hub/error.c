/* base/error.h for this library. The message itself stays in libnibble, so a program reads only one. */
#include "base/error.h"
#include "nibble/engine.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void nb_set_error(const char *format, ...) {
    char text[NB_MESSAGE_BYTES] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    nb_set_error_message(text);
}

void nb_set_system_error(const char *format, ...) {
    int number = errno;
    char context[NB_MESSAGE_BYTES] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    char buffer[128];
    nb_set_error("%s: %s", context, strerror_r(number, buffer, sizeof buffer));
}
