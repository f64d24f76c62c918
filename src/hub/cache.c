#include "hub/cache.h"

#include <strings.h>

static const char hex_digits[] = "0123456789abcdef";

const char *hub_home(hub_call *call) {
    const char *folder = hub_setting(call, "HF_HOME");
    if (folder)
        return folder;
    if ((folder = hub_setting(call, "XDG_CACHE_HOME")))
        return hub_text(call, "%s/huggingface", folder);
    return (folder = hub_setting(call, "HOME")) ? hub_text(call, "%s/.cache/huggingface", folder) : NULL;
}

nb_status hub_find_cache(hub_call *call, const char **cache) {
    *cache = hub_setting(call, "HF_HUB_CACHE");
    if (!*cache)
        *cache = hub_setting(call, "HUGGINGFACE_HUB_CACHE");
    if (!*cache && hub_home(call))
        *cache = hub_text(call, "%s/hub", hub_home(call));
    return *cache ? NB_OK : NB_FAIL(NB_ERROR_IO, "there is no folder for downloads: set HF_HOME or HOME");
}

bool hub_copy_hash(const char *text, char hash[HUB_HASH_BYTES]) {
    size_t length = text ? strlen(text) : 0;
    if (!length || length >= HUB_HASH_BYTES || strspn(text, "0123456789abcdefABCDEF-") != length)
        return false;
    memcpy(hash, text, length + 1);
    return true;
}

bool hub_is_commit(const char *revision) {
    return strlen(revision) == 40 && strspn(revision, hex_digits) == 40;
}

/* ---- A repository's folder ---- */

const char *hub_revision(const hub_repository *repository) {
    return *repository->name.revision ? repository->name.revision : HUB_MAIN_BRANCH;
}

const char *hub_repository_path(const hub_repository *repository, const char *name) {
    return hub_text(repository->call, "%s/%s%s%s", repository->cache, repository->folder, *name ? "/" : "",
                    name);
}

static const char *ref_path(const hub_repository *repository, const char *revision) {
    return hub_repository_path(repository, hub_text(repository->call, "refs/%s", revision));
}

/* The hub ignores a name's letter case, so another spelling need not cost another download. */
static const char *folder_in_any_case(const hub_repository *repository) {
    if (hub_exists(hub_repository_path(repository, "")))
        return repository->folder;
    hub_names folders = hub_children(repository->call, repository->cache);
    for (size_t i = 0; i < folders.count; i++)
        if (strcasecmp(folders.names[i], repository->folder) == 0)
            return folders.names[i];
    return repository->folder;
}

nb_status hub_open_repository(hub_call *call, hub_name name, hub_repository *repository) {
    *repository = (hub_repository){.call = call, .name = name};
    NB_TRY(hub_find_cache(call, &repository->cache));
    const char *last = hub_last_part(name.id);
    repository->folder =
        hub_text(call, HUB_MODELS_PREFIX "%.*s--%s", (int)strcspn(name.id, "/"), name.id, last);
    repository->folder = folder_in_any_case(repository);
    const char *revision = hub_revision(repository);
    hub_copy_hash(hub_is_commit(revision) ? revision : hub_first_line(call, ref_path(repository, revision)),
                  repository->commit);
    return NB_OK;
}

bool hub_open_folder(hub_call *call, const char *cache, const char *folder, hub_repository *repository) {
    if (!hub_starts_with(folder, HUB_MODELS_PREFIX))
        return false;
    const char *id = folder + strlen(HUB_MODELS_PREFIX);
    const char *gap = strstr(id, "--"); /* the hub's oldest models have no owner */
    if (gap)
        id = hub_text(call, "%.*s/%s", (int)(gap - id), id, gap + strlen("--"));
    *repository =
        (hub_repository){.call = call, .name = {id, "", "", "", false}, .cache = cache, .folder = folder};
    return true;
}

hub_names hub_commits(const hub_repository *repository) {
    return hub_children(repository->call, hub_repository_path(repository, "snapshots"));
}

hub_names hub_refs_to(const hub_repository *repository, const char *commit) {
    hub_call *call = repository->call;
    hub_names all = hub_walk(call, hub_repository_path(repository, "refs")), found = {0};
    for (size_t i = 0; i < all.count; i++)
        if (strcmp(hub_first_line(call, ref_path(repository, all.names[i])), commit) == 0)
            hub_add_name(call, &found, all.names[i]);
    return found;
}

nb_status hub_save_commit(const hub_repository *repository) {
    const char *path = ref_path(repository, hub_revision(repository));
    if (hub_is_commit(hub_revision(repository)) ||
        strcmp(hub_first_line(repository->call, path), repository->commit) == 0)
        return NB_OK;
    return hub_write_file(repository->call, path, repository->commit);
}

/* ---- A commit's files ---- */

static const char *path_under(const hub_repository *repository, const char *part, const char *name) {
    const char *path =
        hub_text(repository->call, "%s/%s/%s%s", part, repository->commit, repository->name.folder, name);
    size_t length = strlen(path) - (*path && !*name); /* less the folder's slash */
    return hub_repository_path(repository, hub_text(repository->call, "%.*s", (int)length, path));
}

const char *hub_snapshot_path(const hub_repository *repository, const char *name) {
    return path_under(repository, "snapshots", name);
}

bool hub_is_cached(const hub_repository *repository, const char *name) {
    return *repository->commit && hub_exists(hub_snapshot_path(repository, name));
}

hub_names hub_cached_files(const hub_repository *repository) {
    hub_names found = {0};
    if (!*repository->commit)
        return found;
    hub_names links = hub_walk(repository->call, hub_snapshot_path(repository, ""));
    for (size_t i = 0; i < links.count; i++)
        if (hub_is_cached(repository, links.names[i]))
            hub_add_name(repository->call, &found, links.names[i]);
    return found;
}

bool hub_is_absent(const hub_repository *repository, const char *name) {
    return *repository->commit && hub_exists(path_under(repository, ".no_exist", name));
}

void hub_mark_absent(const hub_repository *repository, const char *name) {
    if (!hub_is_absent(repository, name))
        hub_write_file(repository->call, path_under(repository, ".no_exist", name), "");
}
