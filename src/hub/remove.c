/* Deletes from the two caches, and never through a link that leads out of them. */
#include "hub/checkpoint.h"
#include "hub/choose.h"
#include "hub/list.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <strings.h>
#include <sys/file.h>
#include <unistd.h>

typedef struct removal {
    hub_call *call;
    hub_copies copies; /* as they were before anything was deleted */
    bool found;
    uint64_t freed_bytes;
} removal;

/* The real path of a file itself, even if it is a link. */
static const char *place_of(hub_call *call, const char *path) {
    const char *name = hub_last_part(path);
    return hub_text(call, "%s/%s", hub_real_path(call, hub_text(call, "%.*s", (int)(name - path), path)),
                    name);
}

static nb_status delete_cached(removal *job, const hub_repository *repository, const char *path) {
    hub_call *call = job->call;
    bool is_inside = hub_is_inside(place_of(call, path), hub_real_path(call, repository->cache));
    if (call->out_of_memory)
        return NB_ERROR_MEMORY;
    if (!is_inside)
        return NB_FAIL(NB_ERROR_IO, "%s lies outside the cache, behind a link, so it was not deleted", path);
    job->found = true;
    return hub_delete(call, path, &job->freed_bytes);
}

/* Deletes the copies that were made from a real path. With `is_download`, from anything inside it too. */
static nb_status delete_copies(removal *job, const char *source, bool is_download) {
    for (size_t index = 0; index < job->copies.count; index++) {
        const nb_quantized_copy *copy = &job->copies.items[index];
        const char *sources[] = {copy->source, copy->lora};
        for (size_t i = 0; i < NB_COUNT(sources); i++) {
            if (!sources[i] ||
                (is_download ? !hub_is_inside(sources[i], source) : strcmp(sources[i], source) != 0))
                continue;
            job->found = true;
            NB_TRY(hub_delete(job->call, copy->path, &job->freed_bytes));
        }
    }
    return NB_OK;
}

/* ---- Blobs ---- */

/* Of the files that the snapshots lead to, sorted. */
static hub_names used_identities(const hub_repository *repository) {
    hub_call *call = repository->call;
    const char *folder = hub_repository_path(repository, "snapshots");
    hub_names files = hub_walk(call, folder), identities = {0};
    struct stat facts;
    for (size_t i = 0; i < files.count; i++)
        if (stat(hub_text(call, "%s/%s", folder, files.names[i]), &facts) == 0)
            hub_add_name(call, &identities, hub_identity(call, &facts));
    hub_sort_names(&identities);
    return identities;
}

/* Beside a shared blob, HASH.refs names the links that have led to it. Without that, any repository may. */
static bool may_be_in_use(const hub_repository *repository, const char *shared) {
    hub_call *call = repository->call;
    FILE *links = fopen(hub_text(call, "%s.refs", shared), "re");
    bool in_use = !links;
    for (char line[4096]; !in_use && fgets(line, sizeof line, links);) {
        const char *link = hub_text(call, "%s/%.*s", repository->cache, (int)strcspn(line, "\r\n"), line);
        in_use = strcmp(hub_real_path(call, link), shared) == 0;
    }
    if (links) {
        in_use |= ferror(links) != 0;
        fclose(links);
    }
    return in_use;
}

static nb_status delete_shared_blob(removal *job, const hub_repository *repository, const char *shared) {
    hub_call *call = job->call;
    int lock = open(hub_text(call, "%s.lock", shared), O_WRONLY | O_NOFOLLOW | O_CLOEXEC);
    bool is_being_linked = lock >= 0 && flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    nb_status status = NB_OK;
    if (!is_being_linked && !may_be_in_use(repository, shared)) {
        status = delete_cached(job, repository, shared);
        if (status == NB_OK)
            status = delete_cached(job, repository, hub_text(call, "%s.refs", shared));
    }
    if (lock >= 0)
        close(lock);
    return status;
}

static nb_status delete_blob(removal *job, const hub_repository *repository, const char *path) {
    hub_call *call = job->call;
    const char *contents = hub_real_path(call, path);
    NB_TRY(delete_copies(job, contents, false)); /* it may be a GGUF adapter */
    NB_TRY(delete_cached(job, repository, path));
    const char *store = hub_text(call, "%s/blobs", hub_real_path(call, repository->cache));
    return hub_is_inside(contents, store) ? delete_shared_blob(job, repository, contents) : NB_OK;
}

/* Deletes the blobs that are no longer used, of those that were. If `used_before` is NULL, all of them. */
static nb_status sweep_blobs(removal *job, const hub_repository *repository, const hub_names *used_before) {
    hub_call *call = job->call;
    const char *folder = hub_repository_path(repository, "blobs");
    hub_names blobs = hub_children(call, folder), used = used_identities(repository);
    for (size_t i = 0; i < blobs.count; i++) {
        const char *path = hub_text(call, "%s/%s", folder, blobs.names[i]);
        struct stat facts;
        const char *identity = stat(path, &facts) == 0 ? hub_identity(call, &facts) : "";
        if (!used_before || (hub_has_name(used_before, identity) && !hub_has_name(&used, identity)))
            NB_TRY(delete_blob(job, repository, path));
    }
    return NB_OK;
}

/* ---- Parts of a repository ---- */

static nb_status delete_repository(removal *job, const hub_repository *repository) {
    hub_call *call = job->call;
    const char *folder = hub_repository_path(repository, "");
    NB_TRY(delete_copies(job, hub_real_path(call, folder), true));
    struct stat facts;
    if (lstat(folder, &facts) != 0)
        return NB_OK;
    const char *blobs = hub_repository_path(repository, "blobs");
    if (S_ISDIR(facts.st_mode) && lstat(blobs, &facts) == 0 && S_ISDIR(facts.st_mode))
        NB_TRY(sweep_blobs(job, repository, NULL));
    NB_TRY(delete_cached(job, repository, folder));
    /* The locks are empty, and may be another user's. */
    delete_cached(job, repository, hub_text(call, "%s/.locks/%s", repository->cache, repository->folder));
    return NB_OK;
}

/* A commit stays while another branch or tag is at it. */
static nb_status delete_revision(removal *job, const hub_repository *repository) {
    hub_call *call = job->call;
    const char *revision = repository->name.revision;
    hub_names refs = hub_refs_to(repository, repository->commit);
    bool only_the_ref = refs.count > 1 && hub_has_name(&refs, revision);
    for (size_t i = 0; i < refs.count; i++)
        if (!only_the_ref || strcmp(refs.names[i], revision) == 0)
            NB_TRY(delete_cached(job, repository,
                                 hub_repository_path(repository, hub_text(call, "refs/%s", refs.names[i]))));
    if (only_the_ref)
        return NB_OK;
    const char *marks = hub_text(call, ".no_exist/%s", repository->commit);
    return delete_cached(job, repository, hub_repository_path(repository, marks));
}

static nb_status delete_snapshot(removal *job, const hub_repository *repository) {
    const char *snapshot = hub_snapshot_path(repository, "");
    if (!*repository->commit || !hub_exists(snapshot))
        return NB_OK;
    if (!*repository->name.folder) {
        NB_TRY(delete_revision(job, repository));
        if (hub_refs_to(repository, repository->commit).count)
            return NB_OK;
    }
    NB_TRY(delete_copies(job, hub_real_path(job->call, snapshot), true));
    return delete_cached(job, repository, snapshot);
}

/* The main branch's commit and those with no name, which are mostly its earlier ones and share its blobs. */
static hub_names commits_of_main(const hub_repository *repository) {
    hub_names all = hub_commits(repository), found = {0};
    for (size_t i = 0; i < all.count; i++) {
        hub_names refs = hub_refs_to(repository, all.names[i]);
        if (!refs.count || hub_has_name(&refs, HUB_MAIN_BRANCH))
            hub_add_name(repository->call, &found, all.names[i]);
    }
    return found;
}

static nb_status delete_gguf(removal *job, hub_repository repository) {
    hub_call *call = job->call;
    hub_names commits = {0}, files = {0}, shards;
    if (*repository.name.revision)
        hub_add_name(call, &commits, hub_text(call, "%s", repository.commit));
    else
        commits = commits_of_main(&repository);
    for (size_t i = 0; i < commits.count; i++) {
        bool is_commit = hub_copy_hash(commits.names[i], repository.commit);
        hub_names cached = is_commit ? hub_cached_files(&repository) : (hub_names){0};
        for (size_t j = 0; j < cached.count; j++)
            hub_add_name(call, &files, hub_shard_name(call, cached.names[j], 0));
    }
    hub_sort_names(&files);
    if (!files.count)
        return NB_OK;
    hub_choice choice;
    if (hub_choose_gguf(call, &repository.name, &files, &choice) != NB_OK)
        return NB_FAIL(NB_ERROR_ARGUMENT, "%s", hub_text(call, "in the cache, %s", nb_error_message()));
    NB_TRY(hub_shard_names(call, choice.file, &shards));
    for (size_t i = 0; i < commits.count; i++) {
        for (size_t j = 0; j < shards.count && hub_copy_hash(commits.names[i], repository.commit); j++) {
            const char *path = hub_snapshot_path(&repository, shards.names[j]);
            NB_TRY(delete_copies(job, place_of(call, path), false));
            NB_TRY(delete_cached(job, &repository, path));
        }
    }
    return NB_OK;
}

static nb_status delete_download(removal *job, hub_name name) {
    hub_call *call = job->call;
    hub_repository repository;
    NB_TRY(hub_open_repository(call, name, &repository));
    hub_names files = hub_cached_files(&repository);
    bool names_gguf = *name.selector || (name.is_latest && !hub_has_checkpoint(call, &files));
    if (!names_gguf && !*name.revision)
        return delete_repository(job, &repository);
    hub_names used = used_identities(&repository);
    NB_TRY(names_gguf ? delete_gguf(job, repository) : delete_snapshot(job, &repository));
    if (!job->found)
        return NB_OK;
    NB_TRY(sweep_blobs(job, &repository, &used));
    bool is_empty = !hub_walk(call, hub_repository_path(&repository, "snapshots")).count &&
                    !hub_children(call, hub_repository_path(&repository, "blobs")).count;
    return is_empty ? delete_repository(job, &repository) : NB_OK;
}

/* ---- What a name means ---- */

/* `inner` is a path in a repository's folder. */
static nb_status delete_in_repository(removal *job, const hub_repository *repository, const char *inner) {
    hub_call *call = job->call;
    hub_name name = repository->name;
    const char *path = hub_repository_path(repository, inner);
    struct stat facts;
    if (!*inner)
        return delete_repository(job, repository);
    if (hub_starts_with(inner, "blobs/") && stat(path, &facts) == 0) {
        hub_names used = used_identities(repository);
        return hub_has_name(&used, hub_identity(call, &facts)) ? NB_OK : delete_blob(job, repository, path);
    }
    if (!hub_starts_with(inner, "snapshots/"))
        return NB_OK;
    const char *commit = inner + strlen("snapshots/");
    const char *rest = commit + strcspn(commit, "/");
    if (*rest && !hub_is_gguf(rest))
        return NB_OK;
    name.selector = *rest ? rest + 1 : "";
    name.revision = hub_text(call, "%.*s", (int)(rest - commit), commit);
    return delete_download(job, name);
}

static nb_status delete_by_path(removal *job, const char *path, const hub_repository *repositories,
                                size_t count) {
    hub_call *call = job->call;
    const char *real = hub_real_path(call, path);
    const char *place = hub_is_gguf(path) ? place_of(call, path) : real; /* not its blob */
    for (size_t i = 0; i < job->copies.count; i++) {
        if (strcmp(hub_real_path(call, job->copies.items[i].path), place) == 0) {
            job->found = true;
            return hub_delete(call, job->copies.items[i].path, &job->freed_bytes);
        }
    }
    for (size_t i = 0; i < count; i++) {
        const char *folder = place_of(call, hub_repository_path(&repositories[i], ""));
        if (hub_is_inside(place, folder)) {
            const char *inner = place + strlen(folder);
            NB_TRY(delete_in_repository(job, &repositories[i], inner + (*inner == '/')));
        }
    }
    return job->found ? NB_OK : delete_copies(job, real, false);
}

static nb_status delete_by_name(removal *job, const char *text, const hub_repository *repositories,
                                size_t count) {
    hub_name name;
    NB_TRY(hub_parse_name(job->call, text, &name));
    if (*name.id)
        return delete_download(job, name);
    for (size_t i = 0; i < count; i++) /* the hub's oldest models have no owner */
        if (strcmp(repositories[i].name.id, text) == 0)
            return delete_repository(job, &repositories[i]);
    return NB_OK;
}

static nb_status remove_model(removal *job, const char *text) {
    hub_call *call = job->call;
    hub_repository *repositories;
    size_t count;
    NB_TRY(hub_find_repositories(call, &repositories, &count));
    NB_TRY(hub_find_copies(call, hub_real_path(call, text), &job->copies));
    NB_TRY(delete_by_path(job, text, repositories, count));
    /* As for a download, a path that exists is no hub name. */
    if (!job->found && !hub_exists(text))
        NB_TRY(delete_by_name(job, text, repositories, count));
    if (job->found)
        return NB_OK;
    return NB_FAIL(NB_ERROR_ARGUMENT,
                   hub_exists(text)
                       ? "%s is not a downloaded model, and has no quantized copy; nothing was deleted"
                       : "%s is not in the cache",
                   text);
}

nb_status nb_remove(const char *name, uint64_t *freed_bytes) {
    NB_REQUIRE(name && *name, "name is NULL or empty");
    hub_call call = {0};
    removal job = {.call = &call};
    nb_status status = remove_model(&job, name);
    nb_free(job.copies.items);
    if (freed_bytes)
        *freed_bytes = job.freed_bytes;
    return hub_end_call(&call, status);
}
