#include "base/error.h"
#include "base/meter.h"
#include "nibble/engine.h"

void nb_set_error_message(const char *message) {
    nb_set_error("%s", message ? message : "");
}

void nb_set_memory_meter(nb_memory_meter meter) {
    nb_use_meter(meter);
}
