/* Chooses a back end, by name or as the best that works. */
#ifndef NB_BACKEND_CHOICE_H
#define NB_BACKEND_CHOICE_H

#include "backend/device.h"

/* Sets the device's back end, state and description, and for "auto" what was passed over. `root` is that of
 * nb_gpu_signs. */
nb_status nb_open_backend(nb_device *device, const char *name, uint32_t threads, const char *root);

#endif
