#include "model/load/source.h"

#include "format/identify.h"
#include "model/checkpoint/checkpoint.h"
#include "model/gguf/read.h"
#include "model/load/cache.h"
#include "text/checkpoint_tokenizer.h"

static nb_status read_checkpoint(const char *folder, nb_store *store, nb_fingerprint *fingerprint) {
    NB_TRY(nb_fingerprint_take(folder, fingerprint));
    return nb_fingerprint_check(folder, *fingerprint, nb_checkpoint_read(folder, store));
}

nb_status nb_source_read(const char *path, nb_store *store) {
    return nb_is_folder(path) ? read_checkpoint(path, store, &(nb_fingerprint){0})
                              : nb_gguf_model_read(path, store);
}

typedef enum run_type { AUTO, KEEP, Q8_0, COMPACT } run_type;
static const char *const type_names[] = {"auto", "keep", "q8_0", "compact"};

static nb_status find_type(const char *name, run_type *type) {
    for (*type = AUTO; *type < NB_COUNT(type_names); ++*type)
        if (!name || strcmp(name, type_names[*type]) == 0)
            return NB_OK;
    return NB_FAIL(NB_ERROR_ARGUMENT, "unknown type \"%s\"; use auto, keep, q8_0 or compact", name);
}

nb_status nb_source_open(const char *path, const nb_model_options *options, nb_store *store,
                         const char **type) {
    run_type chosen;
    *type = NULL;
    NB_TRY(find_type(options->type, &chosen));
    if (!nb_is_folder(path))
        return nb_gguf_model_read(path, store);
    nb_fingerprint fingerprint;
    NB_TRY(read_checkpoint(path, store, &fingerprint));
    /* Even Q8_0 weights, with exact activations, move a small model's label probabilities by 0.02. */
    if (chosen == AUTO)
        chosen = nb_bears_four_bits(store) ? COMPACT : KEEP;
    *type = type_names[chosen];
    if (chosen == KEEP)
        return NB_OK;
    return nb_cache_use(path, fingerprint, chosen == Q8_0 ? NB_MIX_Q8_0 : NB_MIX_COMPACT, options, store);
}

nb_status nb_source_open_tokenizer(const char *path, nb_store *store) {
    if (!nb_is_folder(path))
        return nb_gguf_model_read_metadata(path, store);
    nb_fingerprint fingerprint;
    NB_TRY(nb_fingerprint_take(path, &fingerprint));
    return nb_fingerprint_check(path, fingerprint, nb_read_checkpoint_tokenizer(path, 0, &store->metadata));
}
