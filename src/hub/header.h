/* Finds where the header of a GGUF or safetensors file ends, from the bytes that have arrived so far. What
 * the header says is for libnibble to judge. */
#ifndef NB_HUB_HEADER_H
#define NB_HUB_HEADER_H

#include "nibble/engine.h"

/* The header's length if `start` holds it all, and otherwise a larger number that it is sure to reach.
 * UINT64_MAX for a file that is neither. */
uint64_t hub_header_bytes(nb_text start);

#endif
