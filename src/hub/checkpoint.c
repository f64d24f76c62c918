#include "hub/checkpoint.h"

#include "hub/choose.h"
#include "hub/json.h"
#include "names/checkpoint.h"

#include <stdlib.h>

enum { MAX_MODULES = 16 };

#define ADAPTER_PICKLE_FILE "adapter_model.bin"

/* ---- What a repository holds ---- */

static hub_names unindexed_weights(hub_call *call, const hub_names *files) {
    hub_names weights = {0};
    for (size_t i = 0; i < files->count; i++)
        if (nb_is_unindexed_weights(files->names[i]) && hub_is_safe_path(files->names[i]))
            hub_add_name(call, &weights, files->names[i]);
    return weights;
}

/* The first file that the purpose needs and that is not among `files`, or NULL. */
static const char *first_missing(hub_call *call, const hub_names *files) {
    const char *needed[2] = {NB_WEIGHTS_FILE, NB_CONFIG_FILE};
    if (call->options.purpose == NB_FOR_TOKENIZER) {
        needed[0] = needed[1] = NB_TOKENIZER_FILE;
    } else if (call->options.purpose == NB_FOR_LORA) {
        needed[0] = NB_ADAPTER_CONFIG_FILE;
        needed[1] = NB_ADAPTER_WEIGHTS_FILE;
    } else if (hub_has_name(files, NB_WEIGHTS_INDEX_FILE) || unindexed_weights(call, files).count) {
        needed[0] = NB_CONFIG_FILE;
    }
    for (size_t i = 0; i < NB_COUNT(needed); i++)
        if (!hub_has_name(files, needed[i]))
            return needed[i];
    return NULL;
}

bool hub_has_checkpoint(hub_call *call, const hub_names *files) {
    return !first_missing(call, files);
}

nb_status hub_refuse_files(const hub_repository *repository, const hub_names *files) {
    const char *id = repository->name.id;
    const char *missing = first_missing(repository->call, files);
    bool for_lora = repository->call->options.purpose == NB_FOR_LORA;
    bool is_adapter = hub_has_name(files, NB_ADAPTER_CONFIG_FILE);
    NB_REQUIRE(is_adapter || !for_lora, "%s is not a LoRA adapter: it has neither %s nor a GGUF file", id,
               missing);
    NB_REQUIRE(
        !is_adapter || for_lora,
        "%s is an adapter (" NB_ADAPTER_CONFIG_FILE "); name its base model, and give this as the lora", id);
    bool pickled = hub_has_name(files, NB_PICKLE_FILE) || hub_has_name(files, NB_PICKLE_INDEX_FILE) ||
                   hub_has_name(files, ADAPTER_PICKLE_FILE);
    return NB_FAIL(NB_ERROR_ARGUMENT, "%s has no %s%s", id, missing,
                   pickled && strstr(missing, ".safetensors") ? "; its PyTorch pickles (.bin) are not read"
                                                              : " and no GGUF model");
}

/* ---- Weights ---- */

static nb_status read_shards(hub_call *call, yyjson_val *weight_map, const char *what, hub_names *shards) {
    yyjson_obj_iter tensors = yyjson_obj_iter_with(weight_map);
    yyjson_val *tensor;
    while ((tensor = yyjson_obj_iter_next(&tensors)))
        hub_add_name(call, shards, nb_json_string(yyjson_obj_iter_get_val(tensor)).data);
    hub_sort_names(shards);
    if (shards->count > HUB_MAX_SHARDS)
        return NB_FAIL(NB_ERROR_LIMIT, "%s names more than %d files", what, HUB_MAX_SHARDS);
    bool in_own_folder = shards->count;
    for (size_t i = 0; i < shards->count; i++) {
        if (strlen(shards->names[i]) > HUB_MAX_NAME_BYTES)
            return NB_FAIL(NB_ERROR_LIMIT, "%s has a name longer than %d bytes", what, HUB_MAX_NAME_BYTES);
        in_own_folder &= !strchr(shards->names[i], '/') && hub_is_safe_path(shards->names[i]);
        shards->names[i] = hub_text(call, "%s", shards->names[i]); /* to outlive the document */
    }
    return in_own_folder ? NB_OK
                         : NB_FAIL(NB_ERROR_FORMAT, "%s does not name shards in its own folder", what);
}

static bool is_sharded(const hub_call *call, const hub_names *files) {
    nb_purpose purpose = call->options.purpose;
    return purpose != NB_FOR_TOKENIZER && purpose != NB_FOR_LORA && !hub_has_name(files, NB_WEIGHTS_FILE);
}

static nb_status read_index(const hub_repository *repository, hub_names *shards) {
    hub_call *call = repository->call;
    const char *what = hub_text(call, NB_WEIGHTS_INDEX_FILE " of %s", repository->name.id);
    yyjson_doc *index;
    NB_TRY(hub_read_json(hub_snapshot_path(repository, NB_WEIGHTS_INDEX_FILE), what, &index));
    nb_status status = read_shards(call, nb_json_get(yyjson_doc_get_root(index), "weight_map"), what, shards);
    yyjson_doc_free(index);
    return status;
}

/* Those that the library would read. An index, if `files` has one, must be in the snapshot. */
static nb_status name_weights(const hub_repository *repository, const hub_names *files, hub_names *weights) {
    hub_call *call = repository->call;
    *weights = (hub_names){0};
    if (call->options.purpose == NB_FOR_TOKENIZER)
        return NB_OK;
    if (!is_sharded(call, files)) {
        hub_add_name(call, weights,
                     call->options.purpose == NB_FOR_LORA ? NB_ADAPTER_WEIGHTS_FILE : NB_WEIGHTS_FILE);
        return NB_OK;
    }
    if (hub_has_name(files, NB_WEIGHTS_INDEX_FILE))
        NB_TRY(read_index(repository, weights));
    for (size_t i = 0; i < weights->count; i++)
        if (hub_has_name(files, weights->names[i]))
            return NB_OK;
    hub_names unindexed = unindexed_weights(call, files);
    if (unindexed.count)
        *weights = unindexed;
    return NB_OK;
}

/* With no index of their own, only their names, as in model-00001-of-00002, say how many shards there are. */
static bool lacks_shards(const hub_names *weights) {
    const char *total = weights->count ? strstr(weights->names[0], "-of-") : NULL;
    return total && strtoul(total + strlen("-of-"), NULL, 10) > weights->count;
}

bool hub_is_checkpoint_usable(const hub_repository *repository, const hub_names *files) {
    hub_names weights, indexed = {0};
    bool usable =
        hub_has_checkpoint(repository->call, files) && name_weights(repository, files, &weights) == NB_OK;
    for (size_t i = 0; usable && i < weights.count; i++)
        usable = hub_has_name(files, weights.names[i]);
    if (!usable || !lacks_shards(&weights))
        return usable;
    /* An index may leave a shard out. */
    return read_index(repository, &indexed) == NB_OK && hub_has_name(&indexed, weights.names[0]);
}

hub_names hub_checkpoint_files(const hub_repository *repository) {
    hub_names cached = hub_cached_files(repository), weights, files = {0};
    if (name_weights(repository, &cached, &weights) != NB_OK)
        weights = (hub_names){0};
    for (size_t i = 0; i < cached.count; i++)
        if (nb_is_checkpoint_file(cached.names[i]) || hub_has_name(&weights, cached.names[i]))
            hub_add_name(repository->call, &files, cached.names[i]);
    return files;
}

/* ---- Settings ---- */

static void add_role(hub_call *call, nb_file_role role, hub_names *settings) {
    for (const nb_checkpoint_file *file = nb_checkpoint_files; file->name; file++)
        if (file->role == role)
            hub_add_name(call, settings, file->name);
}

/* The settings of sentence-transformers. The library refuses a module that has weights, so those stay. */
static nb_status add_modules(const hub_repository *repository, hub_names *settings) {
    hub_call *call = repository->call;
    add_role(call, NB_ROLE_MODULE_SETTINGS, settings);
    yyjson_doc *modules;
    NB_TRY(hub_read_json(hub_snapshot_path(repository, NB_MODULES_FILE), NB_MODULES_FILE, &modules));
    for (size_t i = 0; i < MAX_MODULES; i++) {
        nb_text path = nb_json_string(nb_json_get(yyjson_arr_get(yyjson_doc_get_root(modules), i), "path"));
        if (path.length <= HUB_MAX_NAME_BYTES && hub_is_safe_path(path.data))
            hub_add_name(call, settings, hub_text(call, "%s/" NB_CONFIG_FILE, path.data));
    }
    yyjson_doc_free(modules);
    return NB_OK;
}

/* Those that the library would read. There may be more once the snapshot has these. */
static nb_status name_settings(const hub_repository *repository, hub_names *settings) {
    hub_call *call = repository->call;
    *settings = (hub_names){0};
    if (call->options.purpose == NB_FOR_LORA) {
        hub_add_name(call, settings, NB_ADAPTER_CONFIG_FILE);
        return NB_OK;
    }
    add_role(call, NB_ROLE_SETTINGS, settings);
    add_role(call, NB_ROLE_MAIN_SETTINGS, settings);
    if (hub_is_absent(repository, NB_TOKENIZER_FILE)) /* so that the library can say what is wrong */
        add_role(call, NB_ROLE_OTHER_TOKENIZER, settings);
    return hub_is_cached(repository, NB_MODULES_FILE) ? add_modules(repository, settings) : NB_OK;
}

bool hub_has_all_settings(const hub_repository *repository) {
    hub_names settings;
    bool all = name_settings(repository, &settings) == NB_OK;
    for (size_t i = 0; all && i < settings.count; i++)
        all = hub_is_cached(repository, settings.names[i]) || hub_is_absent(repository, settings.names[i]);
    return all;
}

static nb_status fetch_settings(hub_remote *remote, const hub_names *files) {
    hub_names settings;
    NB_TRY(name_settings(&remote->repository, &settings));
    for (size_t i = 0; i < settings.count; i++) {
        if (hub_has_name(files, settings.names[i]))
            NB_TRY(hub_fetch(remote, settings.names[i]));
        else
            hub_mark_absent(&remote->repository, settings.names[i]);
    }
    return NB_OK;
}

nb_status hub_fetch_checkpoint(hub_remote *remote, const hub_names *files, bool check) {
    NB_TRY(fetch_settings(remote, files));
    if (hub_has_name(files, NB_MODULES_FILE) || !hub_has_name(files, NB_TOKENIZER_FILE))
        NB_TRY(fetch_settings(remote, files));
    if (check) /* config.json is read before the weights, and is enough for most refusals */
        NB_TRY(hub_check_snapshot(&remote->repository, ""));
    if (is_sharded(remote->link.call, files) && hub_has_name(files, NB_WEIGHTS_INDEX_FILE))
        NB_TRY(hub_fetch(remote, NB_WEIGHTS_INDEX_FILE));
    hub_names weights;
    NB_TRY(name_weights(&remote->repository, files, &weights));
    return hub_fetch_weights(remote, &weights, check ? "" : NULL);
}
