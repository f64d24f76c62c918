/* Phi-3, Phi-3.5 and Phi-4: fused tensors, LongRoPE, and one window for all layers. */
#include "model/families/family.h"

enum { FIRST_MODELS_CONTEXT = 4096, FIRST_MODELS_WINDOW = 2047 };

/* The earliest files, of the 4k models, state neither their window nor their base. */
static void describe_model(nb_loader *loader, nb_transformer *model) {
    if (model->trained_context != FIRST_MODELS_CONTEXT)
        nb_load_positive(loader, "rope.freq_base", 0);
    else if (!nb_find_setting(loader, "attention.sliding_window"))
        model->window = FIRST_MODELS_WINDOW;
    /* The 128k models state a window that nothing can leave. */
    if (model->window >= model->trained_context && !nb_find_setting(loader, "rope.scaling.factor"))
        model->window = 0;
}

const nb_family nb_phi3 = {
    .architecture = "phi3",
    .describe_model = describe_model,
    .describe_layer = nb_describe_llama_layer,
    .rope_base = 1e4F,
    .partial_rotation = true,
};
