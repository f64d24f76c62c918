/* Mistral Small 3.1 and Ministral 3, text. Earlier Mistral models are stored as Llama. */
#include "model/families/family.h"

const nb_family nb_mistral3 = {
    .architecture = "mistral3",
    .describe_model = nb_describe_llama,
    .describe_layer = nb_describe_llama_layer,
    .yarn_log_multiplier = true,
};
