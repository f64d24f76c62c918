/* Whether a model would open, without the time and memory that its weights take. */
#include "format/identify.h"
#include "model/load/source.h"
#include "model/model.h"
#include "text/tokenizer.h"

static nb_status check(const char *path, bool with_tokenizer, nb_store *store) {
    NB_TRY(nb_source_read(path, store));
    NB_TRY(nb_in_file(path, nb_model_check(store)));
    nb_tokenizer *tokenizer = NULL;
    nb_status status = with_tokenizer ? nb_tokenizer_create(&store->metadata, &tokenizer) : NB_OK;
    nb_tokenizer_close(tokenizer);
    return status == NB_OK || status == NB_ERROR_MEMORY ? status : NB_ERROR_UNSUPPORTED;
}

nb_status nb_check_model(const char *path, bool with_tokenizer) {
    NB_REQUIRE(path, "path is NULL");
    nb_store store = {0};
    nb_status status = nb_store_check(&store, check(path, with_tokenizer, &store));
    nb_store_close(&store);
    return status;
}
