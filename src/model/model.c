#include "model/model.h"

#include "base/error.h"
#include "model/loader.h"
#include "model/source.h"
#include "text/tokenizer.h"

#include <stdlib.h>

enum { SHOWN_NAME_BYTES = 64 };

static const struct family {
    const char *architecture;
    void (*describe)(nb_loader *loader, nb_transformer *model);
} families[] = {
    {"llama", nb_describe_llama},
};

static nb_status describe(nb_loader *loader, nb_transformer *transformer) {
    nb_text architecture = nb_text_of("");
    NB_TRY(nb_metadata_get_text(&loader->store->metadata, "general.architecture", &architecture));
    for (size_t i = 0; i < NB_COUNT(families); i++) {
        if (nb_text_is(architecture, families[i].architecture)) {
            loader->architecture = families[i].architecture;
            families[i].describe(loader, transformer);
            return nb_loader_check(loader);
        }
    }
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "unknown architecture \"%.*s\"; Nibble runs llama",
                   (int)NB_MIN(architecture.length, SHOWN_NAME_BYTES), architecture.data);
}

static nb_model_info summarize(const nb_loader *loader, const nb_transformer *transformer) {
    nb_model_info info = {.architecture = loader->architecture,
                          .vocabulary = transformer->vocabulary,
                          .width = transformer->width,
                          .layers = transformer->layer_count,
                          .trained_context = transformer->trained_context,
                          .kv_bytes_per_token = nb_kv_page_bytes(transformer) / NB_PAGE_TOKENS};
    for (size_t i = 0; i < nb_store_count(loader->store); i++) {
        const nb_tensor *tensor = nb_store_at(loader->store, i);
        info.parameters += (uint64_t)tensor->rows.rows * tensor->rows.columns;
        info.weight_bytes += tensor->bytes;
    }
    bool tied = !transformer->output.rows;
    info.decode_bytes = info.weight_bytes - (tied ? 0 : nb_find_weight(loader, "token_embd")->bytes);
    return info;
}

/* A model without a usable tokenizer still takes ids, so the reason is kept for whoever asks for text. */
static nb_status open_tokenizer(nb_model *model, const nb_metadata *metadata) {
    model->tokenizer_status = nb_tokenizer_create(metadata, &model->tokenizer);
    if (model->tokenizer_status == NB_OK || model->tokenizer_status == NB_ERROR_MEMORY)
        return model->tokenizer_status;
    model->tokenizer_error = strdup(nb_error_message());
    return model->tokenizer_error ? NB_OK : NB_FAIL_MEMORY();
}

static nb_status load(nb_model *model, const char *path, const nb_model_options *options, nb_store *store,
                      nb_loader *loader) {
    NB_TRY(nb_device_open(options->device, options->threads, &model->device));
    NB_TRY(nb_source_open(path, options, store));
    nb_status status = describe(loader, &model->transformer);
    if (status != NB_OK) {
        nb_prefix_error("%s", path);
        return status;
    }
    model->info = summarize(loader, &model->transformer);
    NB_TRY(open_tokenizer(model, &store->metadata));
    return nb_loader_place(loader, model->device, options->progress, &model->weights);
}

nb_status nb_model_open(const char *path, const nb_model_options *given, nb_model **result) {
    NB_REQUIRE(path && result, "path or model is NULL");
    *result = NULL;
    nb_model_options options = {.size = sizeof options};
    if (given)
        NB_TRY(NB_READ_SIZED(options, given));
    nb_model *model = calloc(1, sizeof *model);
    if (!model)
        return NB_FAIL_MEMORY();
    nb_store store = {0};
    nb_loader loader = {.store = &store};
    nb_status status = load(model, path, &options, &store, &loader);
    nb_loader_free(&loader);
    nb_store_close(&store);
    if (status == NB_OK)
        *result = model;
    else
        nb_model_close(model);
    return status;
}

void nb_model_close(nb_model *model) {
    if (!model)
        return;
    nb_tokenizer_close(model->tokenizer);
    nb_device_free(model->device, model->weights);
    nb_device_close(model->device);
    free(model->transformer.layers);
    free(model->tokenizer_error);
    free(model);
}

const nb_model_info *nb_model_get_info(const nb_model *model) {
    return model ? &model->info : NULL;
}

nb_device *nb_model_get_device(const nb_model *model) {
    return model ? model->device : NULL;
}

nb_status nb_model_get_tokenizer(const nb_model *model, const nb_tokenizer **tokenizer) {
    NB_REQUIRE(model && tokenizer, "model or tokenizer is NULL");
    *tokenizer = model->tokenizer;
    return model->tokenizer ? NB_OK : NB_FAIL(model->tokenizer_status, "%s", model->tokenizer_error);
}
