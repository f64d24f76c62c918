/* Turns a request's settings into what the SAMPLE operation needs for each of its tokens. */
#ifndef NB_ENGINE_GENERATE_SAMPLER_H
#define NB_ENGINE_GENERATE_SAMPLER_H

#include "backend/ops.h"
#include "nibble/engine.h"

nb_status nb_check_sampling(const nb_generate_options *options);
/* For the token after `generated` others. It has no edits, and depends on nothing else, so a step that is run
 * again draws the same. */
nb_sampling nb_sampling_for(const nb_generate_options *options, uint32_t vocabulary, size_t generated);

#endif
