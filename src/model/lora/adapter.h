/* What the readers of adapters and the merging have in common. */
#ifndef NB_MODEL_LORA_ADAPTER_H
#define NB_MODEL_LORA_ADAPTER_H

#include "base/error.h"
#include "format/computed.h"
#include "model/name.h"
#include "model/name_parts.h"
#include "model/value_heads.h"

#define NB_OTHER_MODEL "; the adapter is for another model"

enum { NB_ALL_EXPERTS = -1 };

/* An adapter on its way into a base model. */
typedef struct nb_adapter {
    nb_store tensors;
    nb_store *base;
    nb_arena *arena; /* the base's */
    nb_text architecture;
    nb_type type;    /* as for nb_lora_merge */
    bool pairs_rows; /* the base has the rows of Q and K in adjacent pairs */
    bool is_qwen35;  /* dense or routed */
    bool is_tied;    /* the base's embedding was its output layer too */
} nb_adapter;

/* What an adapter does to one module. Each part is absent if it has no data.
 *
 *   row = (weight, or the base's) + scale * b a,  then stretched to the length that `magnitudes` gives
 *   bias = (bias, or the base's) + scale * b_bias */
typedef struct nb_change {
    nb_rows weight;
    nb_rows a;            /* [rank][inputs] */
    nb_rows b;            /* [outputs][rank] */
    bool a_is_transposed; /* then it is [inputs][rank] */
    float scale;
    nb_rows magnitudes;
    nb_rows bias;
    nb_rows b_bias;
    float weight_offset; /* added to a norm's `weight` */
    uint32_t pair_size;  /* if set, the base's Q and K have each head of this size as adjacent pairs */
    bool alternating;    /* the rows of fused parts take turns */
    /* If set, the change has a delta net's value heads in a checkpoint's order along that side. */
    nb_value_heads row_heads;
    nb_value_heads column_heads;
} nb_change;

/* Where a change goes, by GGUF's name for the module. The base may have it fused with others, or split. */
typedef struct nb_target {
    int layer;
    nb_name name;
    int expert;
} nb_target;

/* ---- Finding a module in the base (lora.c) ---- */

/* NULL if absent. */
const nb_tensor *nb_adapter_find(const nb_adapter *adapter, int layer, const char *name, const char *suffix);
/* The `rows` of a module, in the tensor that holds them. */
typedef struct nb_place {
    const nb_tensor *tensor; /* NULL if the base has no such module */
    const char *name;
    const char *stored_name; /* of that tensor */
    uint32_t first;
    uint32_t rows;
} nb_place;

nb_place nb_adapter_place(const nb_adapter *adapter, int layer, const char *name);
/* `source` names the change in messages. */
nb_status nb_adapter_apply(nb_adapter *adapter, const char *source, nb_target target,
                           const nb_change *change);

/* ---- Arithmetic (merge.c) ---- */

/* Row `first + i` of a matrix, for i below `count`, takes row `source_first + step * i` of a change, but for
 * that change's pair_size and row_heads. */
typedef struct nb_patch {
    nb_change change;
    int expert;
    uint32_t first;
    uint32_t count;
    uint32_t source_first;
    uint32_t step;
    const struct nb_patch *next; /* merge.c's */
} nb_patch;

uint32_t nb_patch_source_row(const nb_patch *patch, uint32_t index);
/* Makes the matrix a computed one of that type, if no patch has yet. */
nb_status nb_patch_matrix(nb_tensor *matrix, nb_type type, nb_patch patch, nb_arena *arena);

/* ---- Readers (peft.c, gguf.c). They fill `tensors`, and apply each change. ---- */

nb_status nb_adapter_read_peft(const char *folder, nb_adapter *adapter);
nb_status nb_adapter_read_gguf(const char *path, nb_adapter *adapter);

/* ---- PEFT's settings (peft_config.c) ---- */

typedef struct nb_peft_config {
    double rank;
    double alpha;
    bool stabilized; /* rsLoRA */
    bool dora;
    bool keeps_tying;   /* a saved embedding is the output layer too */
    bool every_layer;   /* its targets are plain names, and no layer is left out */
    nb_buffer patterns; /* that give some modules another rank or alpha */
} nb_peft_config;

/* Refuses the variants that are not implemented. Free it whether or not this succeeds. */
nb_status nb_peft_config_read(const char *folder, nb_peft_config *config);
/* What multiplies a module's product. Fails if the settings give that module another rank. */
nb_status nb_peft_scale(const nb_peft_config *config, const char *module, uint32_t rank, float *scale);
void nb_peft_config_free(nb_peft_config *config);

#endif
