/* What Gemma 4's checkpoints have in common with those of earlier Gemmas. */
#ifndef NB_MODEL_FAMILIES_GEMMA_CHECKPOINT_H
#define NB_MODEL_FAMILIES_GEMMA_CHECKPOINT_H

#include "model/checkpoint/checkpoint.h"

/* Every `period`th layer is global, unless layer_types says. */
nb_status nb_gemma_read_layer_types(nb_checkpoint *checkpoint, uint32_t period, bool **sliding);
/* That of the logits, if there is one. */
nb_status nb_gemma_add_soft_cap(nb_checkpoint *checkpoint);
/* Adds the sliding layers' rotation, and gives the global layers' parameters. */
nb_status nb_gemma_add_sliding_rope(nb_checkpoint *checkpoint, double base, yyjson_val **global);
/* Refuses all types but "default" and `other`. */
nb_status nb_gemma_check_rope_type(yyjson_val *rope, const char *other, bool *is_default);
/* Attention and the dense MLP, with a norm before and after each. */
nb_status nb_gemma_take_layer(nb_checkpoint *checkpoint, int layer, nb_attention_parts attention);

#endif
