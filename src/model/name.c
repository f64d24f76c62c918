#include "model/name.h"

#include <stdarg.h>
#include <stdio.h>

nb_name nb_name_of(const char *format, ...) {
    nb_name name;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name.text, sizeof name.text, format, arguments);
    va_end(arguments);
    return name;
}
