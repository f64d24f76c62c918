#include "model/model.h"

#include "base/error.h"
#include "format/identify.h"
#include "model/families/family.h"
#include "model/forward/caches.h"
#include "model/load/source.h"
#include "text/tokenizer.h"

#include <stdlib.h>

enum { SHOWN_NAME_BYTES = 64 };
enum { DEFAULT_SEQUENCES = 32, TABLE_SEQUENCES = 128, SEQUENCE_STATE_BYTES = 1 << 30 };

static const nb_family *const families[] = {
    &nb_llama,      &nb_mistral3, &nb_smollm3, &nb_granite,   &nb_granite_moe, &nb_phi3,         &nb_qwen2,
    &nb_qwen2_moe,  &nb_qwen2_vl, &nb_qwen3,   &nb_qwen3_moe, &nb_qwen3_vl,    &nb_qwen3_vl_moe, &nb_qwen35,
    &nb_qwen35_moe, &nb_gpt_oss,  &nb_gemma,   &nb_gemma2,    &nb_gemma3,      &nb_gemma4,
};

static nb_status refuse_architecture(nb_text architecture) {
    nb_name_list known = {0};
    for (size_t i = 0; i < NB_COUNT(families); i++)
        nb_name_list_add(&known, families[i]->architecture);
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "unknown architecture \"%.*s\"; Nibble runs %s",
                   (int)NB_MIN(architecture.length, SHOWN_NAME_BYTES), architecture.data, known.text);
}

static nb_status describe(nb_loader *loader, nb_transformer *transformer, nb_layer_table *table) {
    nb_text architecture = nb_text_of("");
    NB_TRY(nb_metadata_get_text(&loader->store->metadata, "general.architecture", &architecture));
    for (size_t i = 0; i < NB_COUNT(families); i++) {
        if (nb_text_is(architecture, families[i]->architecture)) {
            nb_describe(loader, families[i], transformer);
            NB_TRY(nb_layer_table_open(loader, transformer, table));
            return nb_loader_check(loader);
        }
    }
    return refuse_architecture(architecture);
}

nb_status nb_model_pairs_rows(nb_store *store, bool *adjacent) {
    nb_transformer transformer = {0};
    nb_layer_table table = {0};
    nb_loader loader = {.store = store};
    nb_status status = describe(&loader, &transformer, &table);
    nb_loader_free(&loader);
    nb_layer_table_close(&table);
    free(transformer.layers);
    *adjacent = !transformer.split_halves;
    return status;
}

nb_status nb_model_check(nb_store *store) {
    bool adjacent;
    return nb_model_pairs_rows(store, &adjacent);
}

static uint64_t unchosen_expert_bytes(const nb_loader *loader, const nb_ffn_branch *branch) {
    if (branch->kind != NB_BRANCH_ROUTED)
        return 0;
    const nb_packed *matrices[] = {&branch->gate.weight, &branch->up.weight, &branch->down.weight};
    uint64_t expert_bytes = 0;
    for (size_t i = 0; i < NB_COUNT(matrices); i++)
        expert_bytes += matrices[i]->rows * nb_stored_row_bytes(loader, matrices[i]);
    return (branch->gate.weight.experts - branch->router.slots) * expert_bytes;
}

/* What a decoding step leaves unread: the tables but for a row, and the experts that are not chosen. */
static uint64_t unread_bytes(const nb_model *model, const nb_loader *loader) {
    const nb_transformer *transformer = &model->transformer;
    uint64_t bytes = model->layer_table.bytes;
    if (transformer->output.rows)
        bytes += nb_find_weight(loader, NB_NO_LAYER, "token_embd")->bytes;
    for (uint32_t i = 0; i < transformer->layer_count; i++) {
        const nb_feed_forward *feed_forward = &transformer->layers[i].feed_forward;
        for (uint32_t j = 0; j < feed_forward->branch_count; j++)
            bytes += unchosen_expert_bytes(loader, &feed_forward->branches[j]);
    }
    return bytes;
}

/* Within its original context a model with LongRoPE runs on the short factors, as it does in transformers. */
static uint32_t default_context(const nb_transformer *transformer) {
    uint32_t context = NB_MIN(transformer->trained_context, NB_MAX_DEFAULT_CONTEXT);
    return transformer->short_context ? NB_MIN(context, transformer->short_context) : context;
}

/* A server has the states of its answers, its scorers and their snapshots in one allocation. */
static uint32_t affordable_sequences(const nb_device *device, uint64_t state_bytes) {
    uint64_t bytes = NB_MIN(SEQUENCE_STATE_BYTES, nb_device_max_allocation(device) / 4);
    return (uint32_t)NB_MAX(bytes / NB_MAX(state_bytes, 1), NB_MIN_DEFAULT_SEQUENCES);
}

/* The plan adds kv_bytes_per_token, which depends on the cache's type. */
static nb_model_info summarize(const nb_model *model, const nb_loader *loader) {
    const nb_transformer *transformer = &model->transformer;
    uint64_t state_bytes = nb_state_bytes(transformer, nb_all_layers(transformer));
    uint32_t sequences = affordable_sequences(model->device, state_bytes);
    nb_model_info info = {.architecture = loader->architecture,
                          .vocabulary = transformer->vocabulary,
                          .width = transformer->width,
                          .layers = transformer->layer_count,
                          .trained_context = transformer->trained_context,
                          .default_context = default_context(transformer),
                          .state_bytes = state_bytes,
                          .default_sequences = NB_MIN(sequences, DEFAULT_SEQUENCES),
                          .table_sequences = NB_MIN(sequences, TABLE_SEQUENCES),
                          .parameters = nb_store_parameters(loader->store)};
    for (size_t i = 0; i < nb_store_count(loader->store); i++)
        info.weight_bytes += nb_store_at(loader->store, i)->bytes;
    const nb_int4_table *int4 = &model->layer_table.int4; /* above, only its scales were counted */
    info.parameters += int4->rows * int4->width - int4->scales.bytes / sizeof(uint16_t);
    info.decode_bytes = info.weight_bytes - unread_bytes(model, loader);
    return info;
}

/* A model without a usable tokenizer still takes ids, so the reason is kept for whoever asks for text. */
static nb_status open_tokenizer(nb_model *model, const nb_metadata *metadata) {
    model->tokenizer_status = nb_tokenizer_create(metadata, &model->tokenizer);
    if (model->tokenizer_status == NB_OK || model->tokenizer_status == NB_ERROR_MEMORY)
        return model->tokenizer_status;
    model->tokenizer_error = nb_arena_format(&model->arena, "%s", nb_error_message());
    return model->tokenizer_error ? NB_OK : NB_ERROR_MEMORY;
}

nb_status nb_model_read(nb_model *model, const char *path, const nb_model_options *options, bool sizes_only) {
    nb_store *store = &model->store;
    nb_loader *loader = &model->loader;
    NB_TRY(nb_pooling_check_name(options->pooling));
    NB_TRY(nb_device_open(options->device, options->threads, &model->device));
    const char *type;
    NB_TRY(nb_source_open(path, options, sizes_only, store, &type));
    *loader = (nb_loader){.store = store};
    NB_TRY(nb_in_file(path, describe(loader, &model->transformer, &model->layer_table)));
    NB_TRY(nb_check_layouts(loader, model->device));
    model->info = summarize(model, loader);
    model->info.type = type;
    if (sizes_only)
        return NB_OK;
    NB_TRY(nb_generation_config_read(&store->metadata, model->info.vocabulary, &model->arena,
                                     &model->generation));
    NB_TRY(nb_pooling_read(loader, options->pooling != NULL, &model->arena, &model->pooling));
    return open_tokenizer(model, &store->metadata);
}

/* The host gets a description of its own, to point into its own memory. */
static nb_status load_host_side(nb_model *model, nb_progress progress, uint64_t *done) {
    nb_loader loader = {.store = &model->store};
    nb_layer_table table = {0};
    nb_share share = {&loader, &model->host.transformer, model->placement.split, NB_HOST, model->host.device};
    nb_status status = describe(&loader, &model->host.transformer, &table);
    if (status == NB_OK)
        status = nb_place_share(share, progress, done, &model->host.weights);
    nb_layer_table_close(&table);
    nb_loader_free(&loader);
    return status;
}

nb_status nb_model_load(nb_model *model, nb_progress progress) {
    nb_split split = model->placement.split;
    nb_share share = {&model->loader, &model->transformer, split, NB_MAIN, model->device};
    uint64_t done = 0;
    NB_TRY(nb_place_share(share, progress, &done, &model->weights));
    return nb_is_split(split) ? load_host_side(model, progress, &done) : NB_OK;
}

void nb_model_drop_files(nb_model *model) {
    if (model->placement.stream_tokens)
        return;
    nb_loader_free(&model->loader);
    if (!model->layer_table.width)
        nb_store_close(&model->store);
}

void nb_model_close(nb_model *model) {
    if (!model)
        return;
    nb_tokenizer_close(model->tokenizer);
    nb_layer_table_close(&model->layer_table);
    nb_loader_free(&model->loader);
    nb_store_close(&model->store);
    nb_device_deallocate(model->host.device, model->host.weights);
    nb_device_close(model->host.device);
    free(model->host.transformer.layers);
    nb_device_deallocate(model->device, model->weights);
    nb_device_close(model->device);
    free(model->transformer.layers);
    nb_arena_free(&model->arena);
    free(model);
}

const nb_model_info *nb_model_get_info(const nb_model *model) {
    return model ? &model->info : NULL;
}

const nb_plan *nb_model_get_plan(const nb_model *model) {
    return model ? &model->plan : NULL;
}

nb_status nb_model_get_sampling(const nb_model *model, nb_generate_options *options) {
    NB_REQUIRE(model && options, "model or options is NULL");
    nb_generate_options settings;
    NB_TRY(nb_read_sized(&settings, sizeof settings, options, "options"));
    nb_generation_config_apply(&model->generation, options);
    return NB_OK;
}

nb_device *nb_model_get_device(const nb_model *model) {
    return model ? model->device : NULL;
}

nb_status nb_model_get_tokenizer(const nb_model *model, const nb_tokenizer **tokenizer) {
    NB_REQUIRE(model && tokenizer, "model or tokenizer is NULL");
    *tokenizer = model->tokenizer;
    return model->tokenizer ? NB_OK : NB_FAIL(model->tokenizer_status, "%s", model->tokenizer_error);
}
