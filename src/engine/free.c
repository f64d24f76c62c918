#include "nibble/engine.h"

#include <stdlib.h>

void nb_free(void *result) {
    free(result);
}
