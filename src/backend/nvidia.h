/* What NVIDIA's driver tells without a context, and so without the toolkit. */
#ifndef NB_BACKEND_NVIDIA_H
#define NB_BACKEND_NVIDIA_H

#include <stdbool.h>
#include <stdint.h>

enum { NB_NVIDIA_VENDOR = 0x10de, NB_UUID_BYTES = 16 };

/* What CUDA_VISIBLE_DEVICES does. Only the last of these starts the driver. */
bool nb_nvidia_may_hide(void);
bool nb_nvidia_hides_all(void);
bool nb_nvidia_hides(const uint8_t uuid[NB_UUID_BYTES]);
/* The number of the card on which the host program's thread has a context, or -1. */
int nb_nvidia_current_card(void);
/* Of the card with this PCI address; 0 if it cannot be learnt. */
uint64_t nb_nvidia_free_bytes(const char *bus_id);

#endif
