#include "model/load/source.h"

#include "format/identify.h"
#include "model/checkpoint/checkpoint.h"
#include "model/gguf/read.h"
#include "model/load/cache.h"
#include "model/load/fold_orders.h"
#include "model/lora/lora.h"
#include "model/model.h"
#include "text/checkpoint_tokenizer.h"

static nb_status read_checkpoint(const char *folder, nb_store *store, nb_fingerprint *fingerprint) {
    NB_TRY(nb_fingerprint_take(folder, fingerprint));
    return nb_fingerprint_check(folder, *fingerprint, nb_checkpoint_read(folder, store));
}

/* Adds the adapter's files to a checkpoint's `fingerprint`. The cache adds any single file itself. */
static nb_status merge_adapter(const char *path, nb_type type, nb_store *store, nb_fingerprint *fingerprint) {
    if (!nb_is_folder(path))
        return nb_lora_merge(path, type, store);
    nb_fingerprint own;
    NB_TRY(nb_fingerprint_take(path, &own));
    fingerprint->sum += own.sum;
    fingerprint->last_change = NB_MAX(fingerprint->last_change, own.last_change);
    return nb_fingerprint_check(path, own, nb_lora_merge(path, type, store));
}

nb_status nb_source_merge(const char *lora, nb_store *store) {
    return merge_adapter(lora, NB_F32, store, &(nb_fingerprint){0});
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

/* A quantized model's weights stay as they are, so its type only says what an adapter's matrices become. */
static nb_status open_quantized(const char *path, const char *lora, run_type chosen, nb_store *store) {
    if (store->packing && (chosen == COMPACT || (chosen == Q8_0 && !lora)))
        return NB_FAIL(NB_ERROR_ARGUMENT,
                       "%s is already quantized (%s), and type %s would round it again; use auto or keep",
                       path, store->packing, type_names[chosen]);
    bool is_fine = chosen == KEEP || (chosen == AUTO && !nb_bears_four_bits(store));
    if (lora)
        NB_TRY(merge_adapter(lora, is_fine ? NB_F16 : NB_Q8_0, store, &(nb_fingerprint){0}));
    return nb_fold_orders(store);
}

/* Gives the matrices the types that the mix would. They can then be measured, but not read. */
static nb_status pretend_to_quantize(nb_mix mix, nb_store *store) {
    size_t count = nb_store_count(store);
    nb_tensor_plan *plans = nb_arena_array(&store->metadata.arena, count, sizeof *plans);
    NB_TRY(plans ? nb_mix_plan(mix, store, plans) : NB_ERROR_MEMORY);
    for (size_t i = 0; i < count; i++) {
        nb_tensor *tensor = nb_store_change(store, nb_store_at(store, i));
        if (nb_is_float(plans[i].type))
            continue;
        tensor->rows.type = plans[i].type;
        tensor->recipe = NULL;
    }
    return NB_OK;
}

nb_status nb_source_open(const char *path, const nb_model_options *options, bool sizes_only, nb_store *store,
                         const char **type) {
    run_type chosen;
    *type = NULL;
    NB_TRY(find_type(options->type, &chosen));
    bool is_checkpoint = nb_is_folder(path);
    nb_fingerprint fingerprint = {0};
    NB_TRY(is_checkpoint ? read_checkpoint(path, store, &fingerprint) : nb_gguf_model_read(path, store));
    store->threads = options->threads;
    if (!is_checkpoint || store->packing) {
        *type = is_checkpoint ? "packed" : NULL;
        return open_quantized(path, options->lora, chosen, store);
    }
    /* Even Q8_0 weights, with exact activations, move a small model's label probabilities by 0.02. */
    if (chosen == AUTO)
        chosen = nb_bears_four_bits(store) ? COMPACT : KEEP;
    *type = type_names[chosen];
    if (options->lora)
        NB_TRY(merge_adapter(options->lora, chosen == KEEP ? NB_F16 : NB_F32, store, &fingerprint));
    if (chosen == KEEP)
        return nb_fold_orders(store);
    nb_mix mix = chosen == Q8_0 ? NB_MIX_Q8_0 : NB_MIX_COMPACT;
    if (!sizes_only)
        return nb_cache_use(path, fingerprint, mix, options, store);
    NB_TRY(nb_in_file(path, nb_model_check(store))); /* the mix's rules hold only for a known family */
    return pretend_to_quantize(mix, store);
}

nb_status nb_source_open_tokenizer(const char *path, nb_store *store) {
    if (!nb_is_folder(path))
        return nb_gguf_model_read_metadata(path, store);
    nb_fingerprint fingerprint;
    NB_TRY(nb_fingerprint_take(path, &fingerprint));
    return nb_fingerprint_check(path, fingerprint, nb_read_checkpoint_tokenizer(path, 0, &store->metadata));
}
