/* Tells hub names from paths, and picks the files that a model needs. */
#include "hub.h"

#include "hub_parts.h"

#include <ctype.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_SHARDS = 4096, MAX_NAME_BYTES = 1024, LISTED_BYTES = 1600 };

typedef enum need { TOKENIZER, RUNNABLE_MODEL, ANY_MODEL } need;

#define WEIGHTS "model.safetensors"
#define INDEX "model.safetensors.index.json"

/* Other programs leave partial snapshots, and do not always note which files a commit lacks. One counts as
 * whole once it has the `telling` files, which is why those are fetched last. */
static const struct {
    const char *name;
    bool telling;
} small_files[] = {
    {"chat_template.jinja", false},
    {"chat_template.json", false},
    {"generation_config.json", false},
    {"special_tokens_map.json", false},
    {"tokenizer_config.json", true},
    {"tokenizer.json", true},
    {"config.json", true},
};

enum { SMALL_FILES = sizeof small_files / sizeof small_files[0] };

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

/* The number of shards, if the name ends as in "-00001-of-00003.gguf"; otherwise 0. */
static unsigned shard_count(const char *name) {
    static const char pattern[] = "-#####-of-#####.gguf";
    if (strlen(name) < strlen(pattern))
        return 0;
    const char *ending = name + strlen(name) - strlen(pattern);
    for (size_t i = 0; pattern[i]; i++)
        if (pattern[i] == '#' ? !isdigit((unsigned char)ending[i]) : ending[i] != pattern[i])
            return 0;
    return (unsigned)strtoul(ending + strlen("-#####-of-"), NULL, 10);
}

static const char *shard_name(const char *name, unsigned index) {
    int stem = (int)strlen(name) - (int)strlen("#####-of-#####.gguf");
    return shard_count(name) ? hub_text("%.*s%05u%s", stem, name, index + 1, name + stem + 5) : name;
}

static bool resolve_gguf(hub_repository *repository, const char *name, bool tokenizer_only,
                         const char **path) {
    if (strlen(name) > MAX_NAME_BYTES)
        return fail("the file's name is longer than %d bytes", MAX_NAME_BYTES);
    if (shard_count(name) > MAX_SHARDS)
        return fail("%s is one of more than %d files", name, MAX_SHARDS);
    if (!ends_with(name, ".gguf") || !is_safe_name(name))
        return fail("'%s' is not the name of a GGUF file; write %s:FILE.gguf", name, repository->id);
    unsigned count = tokenizer_only || !shard_count(name) ? 1 : shard_count(name);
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

/* NULL if the cached index is missing or not JSON, or if it passes a limit: `*excess` then says which. */
static json_t *read_index(const hub_repository *repository, const char **excess) {
    *excess = NULL;
    FILE *file = fopen(hub_snapshot_path(repository, INDEX), "re");
    if (!file)
        return NULL;
    char *text = allocated(malloc(MAX_LIST_BYTES + 1));
    size_t length = fread(text, 1, MAX_LIST_BYTES + 1, file);
    fclose(file);
    *excess = length > MAX_LIST_BYTES ? hub_text("is larger than %d MiB", MAX_LIST_BYTES >> 20)
                                      : json_excess((nb_text){text, length});
    json_t *index = *excess ? NULL : json_loadb(text, length, 0, NULL);
    free(text);
    return index;
}

/* NULL, or what is wrong with an index that names this shard. */
static const char *add_shard(json_t *shards, const char *name) {
    if (name && strlen(name) > MAX_NAME_BYTES)
        return hub_text("has a name longer than %d bytes", MAX_NAME_BYTES);
    if (!name || strchr(name, '/') || !is_safe_name(name))
        return no_shards;
    set_member(shards, name, json_true());
    return json_object_size(shards) > MAX_SHARDS ? hub_text("names more than %d files", MAX_SHARDS) : NULL;
}

/* An object with a key for each shard that the cached index names; or NULL, and the index's fault. */
static json_t *indexed_shards(const hub_repository *repository, const char **fault) {
    json_t *index = read_index(repository, fault);
    if (*fault)
        return NULL;
    json_t *weight_map = json_object_get(index, "weight_map");
    json_t *shards = allocated(json_object());
    *fault = json_object_size(weight_map) ? NULL : no_shards;
    const char *tensor;
    json_t *value;
    json_object_foreach (weight_map, tensor, value) {
        const char *name = json_string_value(value);
        if (!*fault && !json_object_get(shards, name))
            *fault = add_shard(shards, name);
    }
    json_decref(index);
    if (*fault)
        json_decref(shards);
    return *fault ? NULL : shards;
}

static bool has_weights(const hub_repository *repository) {
    if (hub_is_cached(repository, WEIGHTS))
        return true;
    const char *fault, *name;
    json_t *shards = indexed_shards(repository, &fault);
    bool all = shards != NULL;
    json_t *value;
    json_object_foreach (shards, name, value) {
        all = all && hub_is_cached(repository, name);
    }
    json_decref(shards);
    return all;
}

static bool has_small_files(const hub_repository *repository) {
    for (size_t i = 0; i < SMALL_FILES; i++)
        if (small_files[i].telling && !hub_is_cached(repository, small_files[i].name) &&
            !hub_is_absent(repository, small_files[i].name))
            return false;
    return true;
}

static bool fetch_shards(hub_repository *repository) {
    if (!hub_fetch(repository, INDEX))
        return false;
    const char *fault, *name;
    json_t *shards = indexed_shards(repository, &fault);
    bool done = shards || fail(INDEX " of %s %s", repository->id, fault);
    json_t *value;
    json_object_foreach (shards, name, value) {
        done = done && hub_fetch(repository, name);
    }
    json_decref(shards);
    return done;
}

static bool explain_no_checkpoint(const hub_repository *repository, json_t *files, const char *missing) {
    const char *listed = "";
    const char *name;
    json_t *value;
    json_object_foreach (files, name, value) {
        if (ends_with(name, ".gguf") && strlen(listed) < LISTED_BYTES &&
            strcmp(name, shard_name(name, 0)) == 0)
            listed = hub_text("%s%s%s", listed, *listed ? ", " : "", name);
    }
    if (*listed)
        return fail("%s has GGUF files; pick one, as %s:FILE, from %s%s", repository->id, repository->id,
                    listed, strlen(listed) < LISTED_BYTES ? "" : ", ...");
    bool pickled =
        json_object_get(files, "pytorch_model.bin") || json_object_get(files, "pytorch_model.bin.index.json");
    return fail("%s has no %s%s", repository->id, missing,
                pickled && strcmp(missing, WEIGHTS) == 0 ? "; its PyTorch pickles (.bin) are not read" : "");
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

static bool fetch_checkpoint(hub_repository *repository, json_t *files, need wanted) {
    bool tokenizer_only = wanted == TOKENIZER;
    bool single = json_object_get(files, WEIGHTS);
    const char *needed = tokenizer_only ? "tokenizer.json" : "config.json";
    if (!tokenizer_only && !single && !json_object_get(files, INDEX))
        return explain_no_checkpoint(repository, files, WEIGHTS);
    if (!json_object_get(files, needed))
        return explain_no_checkpoint(repository, files, needed);
    for (size_t i = 0; i < SMALL_FILES; i++) {
        const char *name = small_files[i].name;
        if (!(json_object_get(files, name) ? hub_fetch(repository, name) : hub_mark_absent(repository, name)))
            return false;
    }
    if (wanted == RUNNABLE_MODEL && !may_run(repository))
        return false;
    return (tokenizer_only || (single ? hub_fetch(repository, WEIGHTS) : fetch_shards(repository))) &&
           hub_save_commit(repository);
}

static bool resolve_checkpoint(hub_repository *repository, need wanted, const char **path) {
    bool tokenizer_only = wanted == TOKENIZER;
    bool usable = tokenizer_only ? hub_is_cached(repository, "tokenizer.json")
                                 : hub_is_cached(repository, "config.json") && has_weights(repository);
    if (is_offline() && !usable)
        return refuse_offline(repository, tokenizer_only ? "the tokenizer" : "the checkpoint");
    bool done = true;
    if (!is_offline() && !(usable && has_small_files(repository))) {
        json_t *files = NULL;
        done = hub_list(repository, &files) && fetch_checkpoint(repository, files, wanted);
        json_decref(files);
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
