#include "hub/list.h"

#include "hub/checkpoint.h"
#include "hub/choose.h"
#include "names/checkpoint.h"
#include "names/shards.h"

#include <search.h>
#include <stdlib.h>

nb_status hub_find_repositories(hub_call *call, hub_repository **repositories, size_t *count) {
    const char *cache;
    NB_TRY(hub_find_cache(call, &cache));
    hub_names folders = hub_children(call, cache);
    *count = 0;
    *repositories = hub_array(call, folders.count, sizeof **repositories);
    if (!*repositories)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < folders.count; i++)
        *count += hub_open_folder(call, cache, folders.names[i], &(*repositories)[*count]);
    return NB_OK;
}

nb_status hub_find_copies(hub_call *call, const char *own_folder, hub_copies *copies) {
    hub_repository *repositories;
    size_t repository_count;
    NB_TRY(hub_find_repositories(call, &repositories, &repository_count));
    hub_names folders = {0};
    if (own_folder)
        hub_add_name(call, &folders, own_folder);
    for (size_t i = 0; i < repository_count; i++) {
        const char *snapshots = hub_real_path(call, hub_repository_path(&repositories[i], "snapshots"));
        hub_names commits = hub_children(call, snapshots);
        for (size_t j = 0; j < commits.count; j++)
            hub_add_name(call, &folders, hub_text(call, "%s/%s", snapshots, commits.names[j]));
    }
    return nb_list_quantized(folders.names, folders.count, &copies->items, &copies->count);
}

typedef struct listing {
    hub_call *call;
    nb_buffer models; /* of nb_cached_model */
    void *counted;    /* a search tree of the identities of the files so far */
    hub_copies copies;
    const char **copy_names; /* for each copy, the name of the download that it serves, or NULL */
} listing;

static void add(listing *list, nb_cached_model model) {
    list->call->out_of_memory |= nb_buffer_append(&list->models, &model, sizeof model) != NB_OK;
}

static int compare_texts(const void *a, const void *b) {
    return strcmp(a, b);
}

/* The file's size the first time that it is met, under any name. */
static uint64_t count_once(listing *list, const char *path) {
    struct stat facts;
    if (stat(path, &facts) != 0)
        return 0;
    const char *identity = hub_identity(list->call, &facts);
    const char *const *found = tsearch(identity, &list->counted, compare_texts);
    list->call->out_of_memory |= !found;
    return found && *found == identity ? (uint64_t)facts.st_size : 0;
}

/* ---- Downloads ---- */

/* The shortest selector that means this file and no other. */
static const char *selector_of(const hub_repository *repository, const hub_names *files, const char *file) {
    enum { MAX_TAGGED_FILES = 256 }; /* each is compared with all */
    hub_name name = repository->name;
    name.selector = hub_tag_of(repository->call, file);
    hub_choice choice;
    bool serves = files->count <= MAX_TAGGED_FILES && strpbrk(name.selector, "0123456789") &&
                  hub_choose_gguf(repository->call, &name, files, &choice) == NB_OK &&
                  strcmp(choice.file, file) == 0;
    return serves ? name.selector : file;
}

static const char *kind_of(const hub_repository *repository, const hub_names *files) {
    if (hub_has_name(files, NB_ADAPTER_WEIGHTS_FILE))
        return "adapter";
    if (hub_has_name(files, NB_WEIGHTS_FILE) || hub_is_checkpoint_usable(repository, files))
        return "checkpoint";
    return hub_has_checkpoint(repository->call, files) ? "unfinished" : "other";
}

static void name_copies(listing *list, const hub_repository *repository, const char *name) {
    const char *folder = hub_real_path(list->call, hub_copied_snapshot(repository, list->copies));
    for (size_t i = 0; i < list->copies.count; i++) {
        const char *source = list->copies.items[i].source;
        if (!list->copy_names[i] && source && strcmp(source, folder) == 0)
            list->copy_names[i] = name;
    }
}

/* A snapshot has an entry for each GGUF model, and one for its other files. An older commit has none that
 * would add nothing. */
static void add_snapshot(listing *list, const hub_repository *repository, const hub_names *refs) {
    hub_call *call = list->call;
    const char *name = repository->name.id;
    if (!hub_has_name(refs, HUB_MAIN_BRANCH))
        name = hub_text(call, "%s@%s", name, refs->count ? refs->names[0] : repository->commit);
    name_copies(list, repository, name);
    hub_names files = hub_cached_files(repository);
    nb_cached_model rest = {name, kind_of(repository, &files), hub_snapshot_path(repository, ""), 0, false};
    bool has_rest = false;
    for (size_t i = 0; i < files.count;) {
        const char *file = files.names[i];
        if (!hub_is_gguf(file)) {
            rest.bytes += count_once(list, hub_snapshot_path(repository, files.names[i++]));
            has_rest = true;
            continue;
        }
        const char *first = hub_shard_name(call, file, 0);
        nb_cached_model model = {.name =
                                     hub_text(call, "%s:%s", name, selector_of(repository, &files, first)),
                                 .path = hub_snapshot_path(repository, first)};
        unsigned shards = 0;
        do
            model.bytes += count_once(list, hub_snapshot_path(repository, files.names[i + shards++]));
        while (i + shards < files.count &&
               strcmp(hub_shard_name(call, files.names[i + shards], 0), first) == 0);
        i += shards;
        model.kind = shards < nb_parse_shard_name(file).count ? "unfinished" : "gguf";
        if (model.bytes || refs->count)
            add(list, model);
    }
    if (rest.bytes || (has_rest && refs->count))
        add(list, rest);
}

static void add_repository(listing *list, hub_repository repository) {
    hub_call *call = list->call;
    hub_names commits = hub_commits(&repository);
    enum { OF_MAIN, OF_OTHER_REF, UNNAMED }; /* shared files count for the first of these */
    for (int turn = OF_MAIN; turn <= UNNAMED; turn++) {
        for (size_t i = 0; i < commits.count; i++) {
            hub_names refs = hub_refs_to(&repository, commits.names[i]);
            int own_turn = hub_has_name(&refs, HUB_MAIN_BRANCH) ? OF_MAIN
                           : refs.count                         ? OF_OTHER_REF
                                                                : UNNAMED;
            if (own_turn == turn && hub_copy_hash(commits.names[i], repository.commit))
                add_snapshot(list, &repository, &refs);
        }
    }
    const char *folder = hub_repository_path(&repository, "blobs");
    hub_names blobs = hub_children(call, folder);
    for (size_t i = 0; i < blobs.count; i++) {
        const char *path = hub_text(call, "%s/%s", folder, blobs.names[i]);
        uint64_t bytes = count_once(list, path);
        if (bytes)
            add(list, (nb_cached_model){repository.name.id, "unfinished", path, bytes, false});
    }
}

/* ---- Quantized copies ---- */

static void add_copies(listing *list) {
    for (size_t i = 0; i < list->copies.count; i++) {
        const nb_quantized_copy *copy = &list->copies.items[i];
        const char *source = list->copy_names[i] ? list->copy_names[i] : copy->source;
        bool gone = (copy->source && !hub_exists(copy->source)) || (copy->lora && !hub_exists(copy->lora));
        add(list,
            (nb_cached_model){source ? source : copy->path, copy->unfinished ? "unfinished" : "quantized",
                              copy->path, copy->bytes, gone});
    }
}

/* ---- The result ---- */

/* One allocation: the entries, and then their names and paths. */
static nb_status hand_over(const listing *list, nb_cached_model **result, size_t *result_count) {
    const nb_cached_model *found = (const nb_cached_model *)list->models.data;
    size_t count = list->models.length / sizeof *found, bytes = list->models.length + 1;
    for (size_t i = 0; i < count; i++)
        bytes += strlen(found[i].name) + strlen(found[i].path) + 2;
    nb_cached_model *models = list->call->out_of_memory ? NULL : malloc(bytes);
    if (!models)
        return NB_FAIL_MEMORY();
    char *end = (char *)(models + count);
    for (size_t i = 0; i < count; i++) {
        models[i] = found[i];
        models[i].name = end;
        end = stpcpy(end, found[i].name) + 1;
        models[i].path = end;
        end = stpcpy(end, found[i].path) + 1;
    }
    *result = models;
    *result_count = count;
    return NB_OK;
}

static nb_status gather(listing *list) {
    hub_repository *repositories;
    size_t count;
    NB_TRY(hub_find_repositories(list->call, &repositories, &count));
    NB_TRY(hub_find_copies(list->call, NULL, &list->copies));
    list->copy_names = hub_array(list->call, list->copies.count, sizeof *list->copy_names);
    if (!list->copy_names)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < count; i++)
        add_repository(list, repositories[i]);
    add_copies(list);
    return NB_OK;
}

static void leave_to_arena(void *identity) {
    (void)identity;
}

nb_status nb_list(nb_cached_model **models, size_t *count) {
    NB_REQUIRE(models && count, "models or count is NULL");
    *models = NULL;
    *count = 0;
    hub_call call = {0};
    listing list = {.call = &call};
    nb_status status = gather(&list);
    if (status == NB_OK)
        status = hand_over(&list, models, count);
    tdestroy(list.counted, leave_to_arena);
    nb_buffer_free(&list.models);
    nb_free(list.copies.items);
    return hub_end_call(&call, status);
}
