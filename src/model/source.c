#include "model/source.h"

#include "format/gguf.h"
#include "format/identify.h"
#include "model/checkpoint.h"
#include "model/compact_cache.h"
#include "text/checkpoint_tokenizer.h"

nb_status nb_source_open(const char *path, const nb_model_options *options, nb_store *store) {
    const char *type = options->type && strcmp(options->type, "auto") != 0 ? options->type : "compact";
    bool keep = strcmp(type, "keep") == 0;
    NB_REQUIRE(keep || strcmp(type, "compact") == 0, "unknown type \"%s\"; use compact or keep", type);
    if (!nb_is_folder(path))
        return nb_gguf_read(path, store);
    return keep ? nb_checkpoint_read(path, store) : nb_compact_open_cached(path, options, store);
}

nb_status nb_source_open_tokenizer(const char *path, nb_store *store) {
    return nb_is_folder(path) ? nb_read_checkpoint_tokenizer(path, 0, &store->metadata)
                              : nb_gguf_read_metadata(path, store);
}
