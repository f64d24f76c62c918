#include "model/gguf/purpose.h"

#include "base/error.h"
#include "text/keys.h"

#define NAME_THE_MODEL "; name the model's own GGUF file"
#define NOT_RUN ", which Nibble does not run"

typedef struct purpose {
    const char *description;
    const char *names; /* as general.type or general.architecture has them, each between spaces */
} purpose;

static const char diffusion[] = "part of a diffusion model for images or video" NOT_RUN;

static const purpose purposes[] = {
    {"a projector (mmproj), the part of a model that takes images or sound" NAME_THE_MODEL,
     " mmproj projector clip-vision clip "},
    {"an importance matrix, which guides a quantizer" NAME_THE_MODEL, " imatrix "},
    {"a LoRA adapter; name its base model, and give this file as the LoRA", " adapter "},
    {"a control vector, which Nibble does not apply" NAME_THE_MODEL, " controlvector "},
    {"a draft head for speculative decoding, which cannot run alone" NAME_THE_MODEL,
     " eagle3 dflash gemma4-assistant "},
    {diffusion, " flux sd1 sd3 sdxl aura hidream cosmos ltxv hyvid wan lumina2 qwen_image "},
    {"the text encoder of a T5 model" NOT_RUN, " t5encoder "},
    {"a speech model" NOT_RUN, " whisper wavtokenizer-dec qwen3tts pockettts "},
};

static bool is_named(const nb_metadata *metadata, const char *key, const char *names) {
    const nb_value *value = nb_metadata_find(metadata, key);
    if (!value || value->is_array || value->type != NB_VALUE_STRING)
        return false;
    return nb_text_is_word_of(*(const nb_text *)value->items, names);
}

static nb_status refuse(const char *path, const char *description) {
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "%s is not a language model: it is %s", path, description);
}

nb_status nb_check_stated_purpose(const char *path, const nb_metadata *metadata) {
    for (const purpose *each = purposes; each < purposes + NB_COUNT(purposes); each++)
        if (is_named(metadata, "general.type", each->names) ||
            is_named(metadata, "general.architecture", each->names))
            return refuse(path, each->description);
    return NB_OK;
}

/* stable-diffusion.cpp writes no keys at all. */
static bool has_diffusion_tensors(const nb_store *store) {
    static const char *const parts[] = {"diffusion_model.", "double_blocks.", "first_stage_model.",
                                        "input_blocks.", "transformer_blocks."};
    for (size_t i = 0; i < nb_store_count(store); i++)
        for (size_t j = 0; j < NB_COUNT(parts); j++)
            if (strstr(nb_store_at(store, i)->name, parts[j]))
                return true;
    return false;
}

nb_status nb_check_contents(const char *path, const nb_store *store) {
    const nb_metadata *metadata = &store->metadata;
    if (!nb_store_count(store) && nb_metadata_find(metadata, NB_KEY_TOKENS))
        return refuse(path, "only a vocabulary, with no weights; it can tokenize text, and do no more");
    if (!nb_store_find(store, "token_embd.weight") && has_diffusion_tensors(store))
        return refuse(path, diffusion);
    if (!nb_metadata_find(metadata, "general.architecture"))
        return refuse(path, "a GGUF file with no general.architecture, so some other program's data");
    return NB_OK;
}
