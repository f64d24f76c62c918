#include "model/gguf/read.h"

#include "format/gguf.h"
#include "format/identify.h"
#include "model/gguf/ollama.h"
#include "model/gguf/prediction_layers.h"
#include "model/gguf/purpose.h"
#include "text/keys.h"

/* The encoders of images and sound, and what joins them to the text model. "mtp." is Ollama's name for the
 * layers of multi-token prediction. */
static bool is_never_run(const char *name) {
    static const char *const prefixes[] = {"v.", "a.", "mm.", "model.vision_tower.", "mtp."};
    for (size_t i = 0; i < NB_COUNT(prefixes); i++)
        if (strncmp(name, prefixes[i], strlen(prefixes[i])) == 0)
            return true;
    return false;
}

/* Some have no row in the embedding, such as the image token of a model without vision. */
static void drop_added_tokens_without_rows(nb_store *store) {
    static const char *const columns[] = {NB_KEY_TOKENS, NB_KEY_SCORES, NB_KEY_TOKEN_TYPES,
                                          NB_KEY_TOKEN_FLAGS};
    const nb_tensor *embedding = nb_store_find(store, "token_embd.weight");
    const nb_value *types = nb_metadata_find(&store->metadata, NB_KEY_TOKEN_TYPES);
    if (!embedding || !types || types->type == NB_VALUE_STRING)
        return;
    uint64_t rows = embedding->shape[1], tokens = types->count;
    for (uint64_t id = rows; id < tokens; id++)
        if (nb_value_number(types, id) == NB_TOKEN_NORMAL)
            return;
    for (size_t i = 0; i < NB_COUNT(columns); i++) {
        nb_value *column = nb_metadata_edit(&store->metadata, columns[i]);
        if (column && column->is_array && column->count == tokens)
            column->count = NB_MIN(tokens, rows);
    }
}

nb_status nb_gguf_model_read(const char *path, nb_store *store) {
    nb_status status = nb_gguf_read_without(path, is_never_run, store);
    /* What the file is for says more than that its tensors are strange. */
    NB_TRY(nb_check_stated_purpose(path, &store->metadata));
    NB_TRY(status);
    NB_TRY(nb_check_contents(path, store));
    NB_TRY(nb_in_file(path, nb_translate_ollama_keys(&store->metadata)));
    NB_TRY(nb_in_file(path, nb_translate_ollama_tensors(store)));
    NB_TRY(nb_in_file(path, nb_drop_prediction_layers(store)));
    drop_added_tokens_without_rows(store);
    return NB_OK;
}

nb_status nb_gguf_model_read_metadata(const char *path, nb_store *store) {
    NB_TRY(nb_gguf_read_metadata(path, store));
    /* The tokenizer of a model that we do not run is still of use. */
    if (!nb_metadata_find(&store->metadata, NB_KEY_TOKENS))
        NB_TRY(nb_check_stated_purpose(path, &store->metadata));
    return nb_in_file(path, nb_translate_ollama_keys(&store->metadata));
}
