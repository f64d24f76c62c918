/* Tells hub names from paths, and picks the files that a model needs. */
#include "hub.h"

#include "names/checkpoint.h"
#include "names/shards.h"
#include "parts.h"

#include <ctype.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_SHARDS = 4096, MAX_MODULES = 16, MAX_NAME_BYTES = 1024, LISTED_BYTES = 1600 };

typedef enum need { TOKENIZER, RUNNABLE_MODEL, ANY_MODEL } need;

static bool ends_with(const char *text, const char *ending) {
    size_t length = strlen(text);
    return length >= strlen(ending) && strcmp(text + length - strlen(ending), ending) == 0;
}

static bool is_repository_id(const char *id) {
    const char *slash = strchr(id, '/');
    if (!slash || strchr(slash + 1, '/') || strchr("./-", id[0]) || strchr(".-", slash[1]) ||
        strstr(id, "--") || strstr(id, ".."))
        return false;
    for (const char *c = id; *c; c++)
        if (!isalnum((unsigned char)*c) && !strchr("/._-", *c))
            return false;
    return true;
}

/* A relative path that stays inside the snapshot. */
static bool is_safe_name(const char *name) {
    for (const char *c = name; *c; c++)
        if (iscntrl((unsigned char)*c))
            return false;
    const char *framed = hub_text("/%s/", name);
    return !strstr(framed, "//") && !strstr(framed, "/./") && !strstr(framed, "/../");
}

static bool is_offline(void) {
    const char *value = hub_setting("HF_HUB_OFFLINE");
    return value && (strcmp(value, "1") == 0 || strcasecmp(value, "true") == 0 ||
                     strcasecmp(value, "yes") == 0 || strcasecmp(value, "on") == 0);
}

static bool refuse_offline(const hub_repository *repository, const char *what) {
    return fail("%s of %s is not in the cache at %s, and HF_HUB_OFFLINE is set", what, repository->id,
                repository->cache);
}

/* ---- GGUF files ---- */

/* The name of another of the model's shards, from 0. A model in one file has only its own. */
static const char *shard_name(const char *name, unsigned index) {
    nb_shard_name shard = nb_parse_shard_name(name);
    return shard.count ? hub_text(NB_SHARD_NAME, shard.prefix_length, name, index + 1, shard.count) : name;
}

static bool resolve_gguf(hub_repository *repository, const char *name, bool tokenizer_only,
                         const char **path) {
    if (strlen(name) > MAX_NAME_BYTES)
        return fail("the file's name is longer than %d bytes", MAX_NAME_BYTES);
    unsigned shard_count = nb_parse_shard_name(name).count;
    if (shard_count > MAX_SHARDS)
        return fail("%s is one of more than %d files", name, MAX_SHARDS);
    if (!ends_with(name, ".gguf") || !is_safe_name(name))
        return fail("'%s' is not the name of a GGUF file; write %s:FILE.gguf", name, repository->id);
    unsigned count = tokenizer_only || !shard_count ? 1 : shard_count;
    unsigned cached = 0;
    while (cached < count && hub_is_cached(repository, shard_name(name, cached)))
        cached++;
    if (cached < count) {
        if (is_offline())
            return refuse_offline(repository, shard_name(name, cached));
        repository->commit[0] = '\0';
        for (unsigned i = 0; i < count; i++)
            if (!hub_fetch(repository, shard_name(name, i)))
                return false;
        if (!hub_save_commit(repository))
            return false;
    }
    *path = hub_snapshot_path(repository, shard_name(name, 0));
    return true;
}

/* ---- Checkpoints ---- */

static const char no_shards[] = "does not name shards in its own folder";

/* NULL, or what is wrong with an index that names these shards. */
static const char *check_shards(const hub_names *shards) {
    if (shards->count > MAX_SHARDS)
        return hub_text("names more than %d files", MAX_SHARDS);
    for (size_t i = 0; i < shards->count; i++) {
        if (strlen(shards->names[i]) > MAX_NAME_BYTES)
            return hub_text("has a name longer than %d bytes", MAX_NAME_BYTES);
        if (strchr(shards->names[i], '/') || !is_safe_name(shards->names[i]))
            return no_shards;
    }
    return shards->count ? NULL : no_shards;
}

/* Gives the shards that the cached index names. Returns NULL, or the index's fault. */
static const char *find_shards(const hub_repository *repository, hub_names *shards) {
    const char *fault;
    yyjson_doc *index = hub_read_json(repository, NB_WEIGHTS_INDEX_FILE, &fault);
    yyjson_val *weight_map = nb_json_get(yyjson_doc_get_root(index), "weight_map"), *tensor, *shard;
    *shards = (hub_names){allocated(calloc(yyjson_obj_size(weight_map) + 1, sizeof *shards->names)), 0};
    size_t place, count;
    yyjson_obj_foreach (weight_map, place, count, tensor, shard) {
        shards->names[shards->count++] = nb_json_string(shard).data;
    }
    hub_sort_names(shards);
    if (!fault)
        fault = check_shards(shards);
    if (fault)
        shards->count = 0;
    for (size_t i = 0; i < shards->count; i++)
        shards->names[i] = hub_text("%s", shards->names[i]);
    yyjson_doc_free(index);
    return fault;
}

static bool has_weights(const hub_repository *repository) {
    if (hub_is_cached(repository, NB_WEIGHTS_FILE))
        return true;
    hub_names shards;
    bool all = !find_shards(repository, &shards);
    for (size_t i = 0; all && i < shards.count; i++)
        all = hub_is_cached(repository, shards.names[i]);
    free(shards.names);
    return all;
}

/* Other programs leave partial snapshots, and do not always note which files a commit lacks. One counts as
 * usable once it has the main settings, which is why those are fetched after the others. */
static bool has_main_settings(const hub_repository *repository) {
    for (const nb_checkpoint_file *file = nb_checkpoint_files; file->name; file++) {
        if (file->role != NB_ROLE_MAIN_SETTINGS)
            continue;
        if (!hub_is_cached(repository, file->name) && !hub_is_absent(repository, file->name))
            return false;
    }
    return true;
}

static bool fetch_shards(hub_repository *repository) {
    if (!hub_fetch(repository, NB_WEIGHTS_INDEX_FILE))
        return false;
    hub_names shards;
    const char *fault = find_shards(repository, &shards);
    bool done = !fault || fail(NB_WEIGHTS_INDEX_FILE " of %s %s", repository->id, fault);
    for (size_t i = 0; done && i < shards.count; i++)
        done = hub_fetch(repository, shards.names[i]);
    free(shards.names);
    return done;
}

/* Fetches a file, or notes that the commit lacks it. Without a list of `files`, it asks the hub. */
static bool fetch_if_there(hub_repository *repository, const hub_names *files, const char *name) {
    if (files)
        return hub_has_name(files, name) ? hub_fetch(repository, name) : hub_mark_absent(repository, name);
    if (hub_is_cached(repository, name) || hub_is_absent(repository, name))
        return true;
    hub_answer answer = hub_ask(repository, name);
    if (answer == HUB_NO_ANSWER) {
        fprintf(stderr, "Note: the hub did not say whether %s has a %s, so it runs from the cached files.\n",
                repository->id, name);
        return false;
    }
    return answer == HUB_PRESENT ? hub_fetch(repository, name) : hub_mark_absent(repository, name);
}

static bool fetch_role(hub_repository *repository, const hub_names *files, nb_file_role role) {
    for (const nb_checkpoint_file *file = nb_checkpoint_files; file->name; file++)
        if (file->role == role && !fetch_if_there(repository, files, file->name))
            return false;
    return true;
}

/* The settings of sentence-transformers. The library refuses a module that has weights, so those stay. */
static bool fetch_modules(hub_repository *repository, const hub_names *files) {
    if (!hub_is_cached(repository, NB_MODULES_FILE))
        return true;
    bool done = fetch_role(repository, files, NB_ROLE_MODULE_SETTINGS);
    yyjson_doc *modules = hub_read_json(repository, NB_MODULES_FILE, &(const char *){NULL});
    for (size_t i = 0; done && i < MAX_MODULES; i++) {
        nb_text path = nb_json_string(nb_json_get(yyjson_arr_get(yyjson_doc_get_root(modules), i), "path"));
        if (path.length <= MAX_NAME_BYTES && is_safe_name(path.data))
            done = fetch_if_there(repository, files, hub_text("%s/" NB_CONFIG_FILE, path.data));
    }
    yyjson_doc_free(modules);
    return done;
}

static bool fetch_small_files(hub_repository *repository, const hub_names *files) {
    return fetch_role(repository, files, NB_ROLE_SETTINGS) &&
           fetch_role(repository, files, NB_ROLE_MAIN_SETTINGS) && fetch_modules(repository, files);
}

static bool explain_no_checkpoint(const hub_repository *repository, const hub_names *files,
                                  const char *missing) {
    const char *listed = "";
    for (size_t i = 0; i < files->count; i++) {
        const char *name = files->names[i];
        if (ends_with(name, ".gguf") && strlen(listed) < LISTED_BYTES &&
            strcmp(name, shard_name(name, 0)) == 0)
            listed = hub_text("%s%s%s", listed, *listed ? ", " : "", name);
    }
    if (!*listed && hub_has_name(files, NB_ADAPTER_CONFIG_FILE))
        return fail("%s is an adapter (adapter_config.json), which is not supported; merge it into its model",
                    repository->id);
    if (*listed)
        return fail("%s has GGUF files; pick one, as %s:FILE, from %s%s", repository->id, repository->id,
                    listed, strlen(listed) < LISTED_BYTES ? "" : ", ...");
    bool pickled = hub_has_name(files, NB_PICKLE_FILE) || hub_has_name(files, NB_PICKLE_INDEX_FILE);
    return fail("%s has no %s%s", repository->id, missing,
                pickled && strcmp(missing, NB_WEIGHTS_FILE) == 0 ? "; its PyTorch pickles (.bin) are not read"
                                                                 : "");
}

/* The library looks at config.json before the weights, so it can refuse a model ahead of a long download. */
static bool may_run(const hub_repository *repository) {
    if (has_weights(repository))
        return true;
    nb_model *model = NULL;
    nb_model_options options = {.size = sizeof options, .device = "cpu", .threads = 1, .type = "keep"};
    nb_status status = nb_model_open(hub_snapshot_path(repository, ""), &options, &model);
    nb_model_close(model);
    return status != NB_ERROR_UNSUPPORTED || check(status);
}

static bool fetch_checkpoint(hub_repository *repository, const hub_names *files, need wanted) {
    bool tokenizer_only = wanted == TOKENIZER;
    bool single = hub_has_name(files, NB_WEIGHTS_FILE);
    const char *needed = tokenizer_only ? NB_TOKENIZER_FILE : NB_CONFIG_FILE;
    if (!tokenizer_only && !single && !hub_has_name(files, NB_WEIGHTS_INDEX_FILE))
        return explain_no_checkpoint(repository, files, NB_WEIGHTS_FILE);
    if (!hub_has_name(files, needed))
        return explain_no_checkpoint(repository, files, needed);
    if (!fetch_small_files(repository, files))
        return false;
    if (wanted == RUNNABLE_MODEL && !may_run(repository))
        return false;
    return (tokenizer_only || (single ? hub_fetch(repository, NB_WEIGHTS_FILE) : fetch_shards(repository))) &&
           hub_save_commit(repository);
}

static bool resolve_checkpoint(hub_repository *repository, need wanted, const char **path) {
    bool tokenizer_only = wanted == TOKENIZER;
    bool usable = tokenizer_only ? hub_is_cached(repository, NB_TOKENIZER_FILE)
                                 : hub_is_cached(repository, NB_CONFIG_FILE) && has_weights(repository);
    if (is_offline() && !usable)
        return refuse_offline(repository, tokenizer_only ? "the tokenizer" : "the checkpoint");
    bool done = true;
    if (!is_offline() && !(usable && has_main_settings(repository))) {
        hub_names files = {0};
        done = hub_list(repository, &files) && fetch_checkpoint(repository, &files, wanted);
        free(files.names);
    } else if (!is_offline() && hub_is_writable(repository)) {
        /* Whoever made the snapshot may have wanted fewer files. It still runs if we cannot get the rest. */
        fetch_small_files(repository, NULL);
    }
    *path = hub_snapshot_path(repository, "");
    return done;
}

static bool locate(const char *name, need wanted, const char **path) {
    *path = name;
    if (access(name, F_OK) == 0)
        return true;
    int reason = errno;
    const char *colon = strchr(name, ':');
    const char *id = hub_text("%.*s", (int)strcspn(name, ":"), name);
    bool looks_like_file =
        !colon && fnmatch("*.@(gguf|safetensors|tflite|litertlm)", name, FNM_EXTMATCH) == 0;
    if (looks_like_file || !is_repository_id(id))
        return fail("cannot open %s: %s", name, strerror(reason));
    hub_repository repository;
    return hub_open_cache(&repository, id) &&
           (colon ? resolve_gguf(&repository, colon + 1, wanted == TOKENIZER, path)
                  : resolve_checkpoint(&repository, wanted, path));
}

static bool resolve(const char *name, need wanted, char **path) {
    const char *found;
    *path = NULL;
    if (locate(name, wanted, &found) && !(*path = strdup(found)))
        fail("out of memory");
    hub_free_texts();
    return *path != NULL;
}

bool resolve_model(const char *name, bool tokenizer_only, char **path) {
    return resolve(name, tokenizer_only ? TOKENIZER : RUNNABLE_MODEL, path);
}

bool resolve_any_model(const char *name, char **path) {
    return resolve(name, ANY_MODEL, path);
}
