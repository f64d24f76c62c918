#ifndef NB_MODEL_MODEL_H
#define NB_MODEL_MODEL_H

#include "backend/device.h"
#include "model/generation_config.h"
#include "model/layer_table.h"
#include "model/load/place.h"
#include "model/pooling.h"
#include "nibble/engine.h"

enum { NB_MIN_DEFAULT_SEQUENCES = 4 };

/* What a plan decides. */
typedef struct nb_placement {
    nb_split split;
    uint64_t stream_bytes;  /* that must be free on the main device for streaming */
    uint32_t stream_tokens; /* see nb_plan */
    nb_use use;
    nb_session_options session; /* what a session gets for the fields that it leaves at 0 */
} nb_placement;

struct nb_model {
    nb_device *device; /* the main one */
    nb_memory weights;
    nb_transformer transformer;
    struct { /* the same three for a split model's other side */
        nb_device *device;
        nb_memory weights;
        nb_transformer transformer;
    } host;
    nb_placement placement;
    nb_plan plan; /* as users see it */

    /* These two are emptied after loading, unless the table or streaming needs them. */
    nb_store store;
    nb_loader loader; /* of `transformer` */

    nb_layer_table layer_table;
    nb_model_info info;
    nb_tokenizer *tokenizer;
    nb_status tokenizer_status;
    const char *tokenizer_error;
    nb_generation_config generation;
    nb_pooling pooling;
    nb_arena arena; /* for what the fields above point to */
};

static inline nb_device *nb_side_device(const nb_model *model, nb_side side) {
    return side == NB_HOST ? model->host.device : model->device;
}

/* Those that hold a part of it: the main side, and perhaps the host. */
static inline nb_side nb_side_count(const nb_model *model) {
    return nb_is_split(model->placement.split) ? NB_SIDES : 1;
}

/* Opens the device and the files of a zeroed model, and describes it. With `sizes_only`, a checkpoint is not
 * quantized, and the model can only be planned for. */
nb_status nb_model_read(nb_model *model, const char *path, const nb_model_options *options, bool sizes_only);
/* Loads the weights, as its placement says. */
nb_status nb_model_load(nb_model *model, nb_progress progress);
/* Frees what only loading needs. */
void nb_model_drop_files(nb_model *model);

/* Fails as nb_model_open would for these settings and tensors, but loads no weights. */
nb_status nb_model_check(nb_store *store);
/* The same, and says whether the rows of Q and K are in adjacent pairs, as llama.cpp orders them for Llama,
 * rather than as the checkpoint has them. */
nb_status nb_model_pairs_rows(nb_store *store, bool *adjacent);

#endif
