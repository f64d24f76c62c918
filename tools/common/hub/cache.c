/* The cache that huggingface_hub keeps, with its locks, so that either program can use the other's files:
 *
 *   models--owner--name/refs/main               the commit
 *                       blobs/HASH              contents; HASH.incomplete while they arrive
 *                       snapshots/COMMIT/NAME   a link to the blob
 *                       .no_exist/COMMIT/NAME   marks a file that the commit lacks
 *   .locks/models--owner--name/HASH.lock */
#include "parts.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static char **texts;
static size_t text_count;

char *hub_text(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text;
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    texts = allocated(length < 0 ? NULL : reallocarray(texts, text_count + 1, sizeof *texts));
    texts[text_count++] = text;
    return text;
}

void hub_free_texts(void) {
    while (text_count)
        free(texts[--text_count]);
    free(texts);
    texts = NULL;
}

const char *hub_setting(const char *variable) {
    const char *value = getenv(variable);
    if (value && strncmp(value, "~/", 2) == 0 && getenv("HOME"))
        return hub_text("%s%s", getenv("HOME"), value + 1);
    return value && *value ? value : NULL;
}

const char *hub_home(void) {
    const char *folder = hub_setting("HF_HOME");
    if (folder)
        return folder;
    if ((folder = hub_setting("XDG_CACHE_HOME")))
        return hub_text("%s/huggingface", folder);
    return (folder = hub_setting("HOME")) ? hub_text("%s/.cache/huggingface", folder) : NULL;
}

char *hub_first_line(const char *path) {
    char line[4096] = "";
    FILE *file = fopen(path, "re");
    if (file && !fgets(line, sizeof line, file))
        line[0] = '\0';
    if (file)
        fclose(file);
    return hub_text("%.*s", (int)strcspn(line, "\r\n"), line);
}

bool hub_copy_hash(const char *text, char hash[HASH_BYTES]) {
    size_t length = text ? strlen(text) : 0;
    if (!length || length >= HASH_BYTES || strspn(text, "0123456789abcdefABCDEF-") != length)
        return false;
    memcpy(hash, text, length + 1);
    return true;
}

static char *repository_path(const hub_repository *repository, const char *name) {
    return hub_text("%s/%s/%s", repository->cache, repository->folder, name);
}

bool hub_open_cache(hub_repository *repository, const char *id) {
    const char *cache = hub_setting("HF_HUB_CACHE");
    if (!cache)
        cache = hub_setting("HUGGINGFACE_HUB_CACHE");
    if (!cache && hub_home())
        cache = hub_text("%s/hub", hub_home());
    if (!cache)
        return fail("there is no folder for downloads: set HF_HOME or HOME");
    int owner = (int)strcspn(id, "/");
    *repository = (hub_repository){id, cache, hub_text("models--%.*s--%s", owner, id, id + owner + 1), ""};
    hub_copy_hash(hub_first_line(repository_path(repository, "refs/main")), repository->commit);
    return true;
}

char *hub_snapshot_path(const hub_repository *repository, const char *name) {
    return repository_path(repository,
                           hub_text("snapshots/%s%s%s", repository->commit, *name ? "/" : "", name));
}

static char *absence_path(const hub_repository *repository, const char *name) {
    return repository_path(repository, hub_text(".no_exist/%s/%s", repository->commit, name));
}

bool hub_is_cached(const hub_repository *repository, const char *name) {
    return *repository->commit && access(hub_snapshot_path(repository, name), F_OK) == 0;
}

bool hub_is_absent(const hub_repository *repository, const char *name) {
    return *repository->commit && access(absence_path(repository, name), F_OK) == 0;
}

bool hub_is_writable(const hub_repository *repository) {
    return access(hub_snapshot_path(repository, ""), W_OK) == 0;
}

static bool cannot_write(const char *path) {
    return fail("cannot write %s: %s", path, strerror(errno));
}

static bool make_parents(const char *path) {
    for (const char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        const char *parent = hub_text("%.*s", (int)(slash - path), path);
        if (mkdir(parent, 0777) != 0 && errno != EEXIST)
            return cannot_write(parent);
    }
    return true;
}

static bool write_whole(const char *path, const char *text) {
    if (!make_parents(path))
        return false;
    /* Containers that share a cache often have the same process id. */
    const char *temporary = hub_text("%s.%d-%.9f.incomplete", path, getpid(), seconds());
    FILE *file = fopen(temporary, "we");
    if (!file)
        return cannot_write(temporary);
    bool written = fputs(text, file) >= 0;
    written = (fclose(file) == 0 && written && rename(temporary, path) == 0) || cannot_write(path);
    if (!written)
        unlink(temporary);
    return written;
}

bool hub_mark_absent(const hub_repository *repository, const char *name) {
    return write_whole(absence_path(repository, name), "");
}

bool hub_save_commit(const hub_repository *repository) {
    return write_whole(repository_path(repository, "refs/main"), repository->commit);
}

static bool wait_for_lock(int descriptor, const char *path, const hub_file *file) {
    if (flock(descriptor, LOCK_EX | LOCK_NB) == 0)
        return true;
    if (errno == EWOULDBLOCK)
        fprintf(stderr, "waiting for another download of %s\n", file->name);
    return flock(descriptor, LOCK_EX) == 0 || fail("cannot lock %s: %s", path, strerror(errno));
}

static bool store_blob(const hub_repository *repository, const hub_file *file) {
    const char *blob = repository_path(repository, hub_text("blobs/%s", file->blob));
    const char *partial = hub_text("%s.incomplete", blob);
    struct stat facts;
    if (stat(blob, &facts) == 0 && (uint64_t)facts.st_size == file->bytes)
        return true;
    return make_parents(blob) && hub_download(repository, file, partial) &&
           hub_verify(repository, file, partial) && (rename(partial, blob) == 0 || cannot_write(blob));
}

static bool link_blob(const hub_repository *repository, const hub_file *file) {
    const char *link = hub_snapshot_path(repository, file->name);
    const char *target = hub_text("../../blobs/%s", file->blob);
    for (const char *c = file->name; *c; c++)
        if (*c == '/')
            target = hub_text("../%s", target);
    if (hub_is_cached(repository, file->name))
        return true;
    unlink(link); /* it may dangle */
    return make_parents(link) && (symlink(target, link) == 0 || cannot_write(link));
}

bool hub_fetch(hub_repository *repository, const char *name) {
    if (hub_is_cached(repository, name))
        return true;
    hub_file file = {.name = name};
    if (!hub_describe(repository, &file))
        return false;
    memcpy(repository->commit, file.commit, HASH_BYTES);
    const char *lock_path =
        hub_text("%s/.locks/%s/%s.lock", repository->cache, repository->folder, file.blob);
    if (!make_parents(lock_path))
        return false;
    int lock = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0664);
    if (lock < 0)
        return cannot_write(lock_path);
    bool done = wait_for_lock(lock, lock_path, &file) && store_blob(repository, &file) &&
                link_blob(repository, &file);
    close(lock);
    return done;
}
