#include "base/error.h"
#include "nibble/engine.h"

void nb_set_error_message(const char *message) {
    nb_set_error("%s", message ? message : "");
}
