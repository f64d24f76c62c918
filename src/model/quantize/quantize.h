/* Writes a store as a quantized GGUF file, for nb_quantize and the cache alike. */
#ifndef NB_MODEL_QUANTIZE_QUANTIZE_H
#define NB_MODEL_QUANTIZE_QUANTIZE_H

#include "format/draft.h"
#include "format/store.h"

/* ---- Which tensor gets which type (mix.c) ---- */

typedef enum nb_mix { NB_MIX_COMPACT, NB_MIX_Q4_K_M, NB_MIX_Q8_0, NB_MIX_F16 } nb_mix;

/* What a matrix does with the residual stream. */
typedef enum nb_stream_use { NB_STREAM_UNKNOWN, NB_STREAM_READS, NB_STREAM_WRITES } nb_stream_use;

typedef struct nb_tensor_plan {
    nb_type type;
    bool int4_table; /* Q4_0's codes and scales, as two tensors for the gather kernel */
    nb_stream_use use;
} nb_tensor_plan;

nb_status nb_mix_find(const char *name, nb_mix *mix);
const char *nb_mix_name(nb_mix mix);
/* Whether the model is large enough to be given four bits unasked. */
bool nb_bears_four_bits(const nb_store *source);
/* Fills a plan for each tensor, which must be floats or MXFP4, and adds the keys that name the mix. */
nb_status nb_mix_plan(nb_mix mix, nb_store *source, nb_tensor_plan *plans);

/* ---- Files (quantize.c) ---- */

/* What a file at `out` may allow, if it is made from the model that was read from `path`, and any adapter. */
nb_status nb_source_privacy(const char *path, const char *lora, const nb_store *source, const char *out,
                            nb_privacy *privacy);

/* ---- Writing (writer.c) ---- */

/* Works a slice at a time. Without a `result`, it saves the time of measuring the error. */
nb_status nb_write_quantized(nb_store *source, nb_mix mix, uint32_t threads, nb_progress progress,
                             const nb_draft *draft, nb_quantize_result *result);

#endif
