#include "hub/fetch.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <unistd.h>

const char *hub_blob_path(const hub_repository *repository, const hub_file *file) {
    return hub_repository_path(repository, hub_text(repository->call, "blobs/%s", file->blob));
}

bool hub_has_blob(const hub_repository *repository, const hub_file *file) {
    struct stat facts;
    return stat(hub_blob_path(repository, file), &facts) == 0 && (uint64_t)facts.st_size == file->bytes;
}

static bool link_symbolically(const hub_repository *repository, const hub_file *file, const char *link) {
    hub_call *call = repository->call;
    const char *target = hub_text(call, "../../blobs/%s", file->blob);
    for (const char *c = hub_text(call, "%s%s", repository->name.folder, file->name); *c; c++)
        if (*c == '/')
            target = hub_text(call, "../%s", target);
    if (hub_is_on(call, "HF_HUB_DISABLE_SYMLINKS"))
        return false;
    struct stat facts;
    if (!hub_exists(link) && lstat(link, &facts) == 0) /* it dangles */
        unlink(link);
    return symlink(target, link) == 0 || (errno == EEXIST && hub_exists(link));
}

static nb_status move(const char *from, const char *to) {
    return rename(from, to) == 0 ? NB_OK : NB_FAIL_SYSTEM("cannot write %s", to);
}

/* Without a lock, a process takes the unfinished file for itself by renaming it, and gives it back if it
 * fails. Another that comes meanwhile starts its own. */
static nb_status download(hub_remote *remote, const hub_file *file, bool is_locked, const char *to) {
    hub_call *call = remote->link.call;
    const char *blob = hub_blob_path(&remote->repository, file);
    const char *shared = hub_text(call, "%s.incomplete", blob);
    const char *own = is_locked ? shared : hub_unique_path(call, blob);
    NB_TRY(hub_make_parents(call, blob));
    if (!is_locked)
        rename(shared, own);
    nb_status status = hub_get_file(remote, file, own);
    if (status == NB_OK)
        status = hub_verify(&remote->repository, file, own);
    if (status == NB_OK)
        status = move(own, to);
    if (status != NB_OK && !is_locked)
        rename(own, shared);
    return status;
}

static nb_status place(hub_remote *remote, const hub_file *file, bool is_locked) {
    const hub_repository *repository = &remote->repository;
    if (hub_is_cached(repository, file->name)) /* another process was first */
        return NB_OK;
    const char *blob = hub_blob_path(repository, file);
    const char *link = hub_snapshot_path(repository, file->name);
    bool is_new = !hub_has_blob(repository, file);
    if (is_new)
        NB_TRY(download(remote, file, is_locked, blob));
    NB_TRY(hub_make_parents(repository->call, link));
    if (link_symbolically(repository, file, link))
        return NB_OK;
    /* The snapshot gets the file itself. An older blob must stay, as other snapshots may lead to it. */
    if (is_new && (rename(blob, link) == 0 || hub_exists(link)))
        return NB_OK;
    if (linkat(AT_FDCWD, blob, AT_FDCWD, link, AT_SYMLINK_FOLLOW) == 0)
        return NB_OK;
    return download(remote, file, is_locked, link);
}

/* Some filesystems have no locks, which is no failure. */
static nb_status wait_for_lock(hub_call *call, int descriptor, const hub_file *file, bool *is_locked) {
    for (bool first = true;; first = false) {
        *is_locked = flock(descriptor, LOCK_EX | LOCK_NB) == 0;
        if (*is_locked || errno != EWOULDBLOCK)
            return NB_OK;
        if (first)
            hub_note(call, hub_text(call, "waiting for another download of %s", file->name));
        NB_TRY(hub_wait(call, 0.05));
    }
}

nb_status hub_store(hub_remote *remote, const hub_file *file) {
    const hub_repository *repository = &remote->repository;
    hub_call *call = repository->call;
    const char *lock_path =
        hub_text(call, "%s/.locks/%s/%s.lock", repository->cache, repository->folder, file->blob);
    NB_TRY(hub_make_parents(call, lock_path));
    int lock = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0664);
    if (lock < 0)
        return NB_FAIL_SYSTEM("cannot write %s", lock_path);
    bool is_locked;
    nb_status status = wait_for_lock(call, lock, file, &is_locked);
    if (status == NB_OK)
        status = place(remote, file, is_locked);
    close(lock);
    return status;
}

nb_status hub_fetch(hub_remote *remote, const char *name) {
    if (hub_is_cached(&remote->repository, name))
        return NB_OK;
    hub_file file;
    NB_TRY(hub_describe(remote, name, &file));
    return hub_store(remote, &file);
}
