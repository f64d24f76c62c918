#include "model/name.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

nb_name nb_name_of(const char *format, ...) {
    nb_name name;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name.text, sizeof name.text, format, arguments);
    va_end(arguments);
    return name;
}

void nb_name_list_add(nb_name_list *list, const char *name) {
    size_t used = strlen(list->text);
    snprintf(list->text + used, sizeof list->text - used, "%s%s", used ? ", " : "", name);
}
