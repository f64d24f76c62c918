/* SmolLM3: Llama, with no rotation in every fourth layer. */
#include "model/families/family.h"

static void describe_layer(nb_loader *loader, const nb_transformer *model, int index, nb_layer *layer) {
    bool usually_rotates = (index + 1) % 4 != 0;
    layer->mixer.attention.unrotated = !nb_load_number(loader, index, "rope.layers", usually_rotates, 1);
    nb_describe_llama_layer(loader, model, index, layer);
}

const nb_family nb_smollm3 = {
    .architecture = "smollm3",
    .describe_model = nb_describe_llama,
    .describe_layer = describe_layer,
    .window_period = 1,
};
