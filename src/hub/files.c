#include "hub/files.h"

#include "base/clock.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

bool hub_exists(const char *path) {
    return access(path, F_OK) == 0;
}

const char *hub_first_line(hub_call *call, const char *path) {
    char line[4096] = "";
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return "";
    ssize_t bytes = read(descriptor, line, sizeof line - 1);
    close(descriptor);
    return bytes > 0 ? hub_text(call, "%.*s", (int)strcspn(line, "\r\n"), line) : "";
}

const char *hub_real_path(hub_call *call, const char *path) {
    char real[PATH_MAX];
    const char *missing = path + strlen(path);
    while (!realpath(missing > path ? hub_text(call, "%.*s", (int)(missing - path), path) : ".", real)) {
        if (missing == path || call->out_of_memory)
            return path;
        const char *slash = memrchr(path, '/', (size_t)(missing - path));
        if (slash == path)
            return path;
        missing = slash ? slash : path;
    }
    size_t length = strlen(missing);
    while (length && missing[length - 1] == '/')
        length--;
    return hub_text(call, "%s%s%.*s", real, length && *missing != '/' ? "/" : "", (int)length, missing);
}

bool hub_is_inside(const char *path, const char *folder) {
    return *folder && hub_starts_with(path, folder) && strchr("/", path[strlen(folder)]);
}

/* ---- Listing ---- */

hub_names hub_children(hub_call *call, const char *folder) {
    hub_names children = {0};
    DIR *listing = opendir(folder);
    if (!listing) {
        call->out_of_memory |= errno == ENOMEM;
        return children;
    }
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            hub_add_name(call, &children, hub_text(call, "%s", entry->d_name));
    closedir(listing);
    hub_sort_names(&children);
    return children;
}

/* PATH_MAX bounds the depth. */
static void walk(hub_call *call, const char *top, const char *inner, hub_names *found) {
    hub_names children = hub_children(call, hub_text(call, "%s/%s", top, inner));
    for (size_t i = 0; i < children.count; i++) {
        const char *name = hub_text(call, "%s%s", inner, children.names[i]);
        struct stat facts;
        if (lstat(hub_text(call, "%s/%s", top, name), &facts) != 0)
            continue;
        if (S_ISDIR(facts.st_mode))
            walk(call, top, hub_text(call, "%s/", name), found);
        else
            hub_add_name(call, found, name);
    }
}

hub_names hub_walk(hub_call *call, const char *folder) {
    hub_names found = {0};
    walk(call, folder, "", &found);
    hub_sort_names(&found);
    return found;
}

const char *hub_identity(hub_call *call, const struct stat *facts) {
    return hub_text(call, "%jx:%jx", (uintmax_t)facts->st_dev, (uintmax_t)facts->st_ino);
}

/* ---- Writing ---- */

nb_status hub_make_parents(hub_call *call, const char *path) {
    for (const char *slash = path; *slash && (slash = strchr(slash + 1, '/'));) {
        const char *parent = hub_text(call, "%.*s", (int)(slash - path), path);
        if (mkdir(parent, 0777) != 0 && errno != EEXIST)
            return NB_FAIL_SYSTEM("cannot write %s", parent);
    }
    return NB_OK;
}

const char *hub_unique_path(hub_call *call, const char *path) {
    /* Containers that share a cache often have the same ids. */
    return hub_text(call, "%s.%d-%.0f.incomplete", path, gettid(), nb_seconds() * 1e9);
}

nb_status hub_write_all(int descriptor, const char *data, size_t bytes, const char *path) {
    for (size_t done = 0; done < bytes;) {
        ssize_t written = write(descriptor, data + done, bytes - done);
        if (written < 0 && errno != EINTR)
            return NB_FAIL_SYSTEM("cannot write %s", path);
        done += written < 0 ? 0 : (size_t)written;
    }
    return NB_OK;
}

nb_status hub_write_file(hub_call *call, const char *path, const char *text) {
    NB_TRY(hub_make_parents(call, path));
    const char *temporary = hub_unique_path(call, path);
    int descriptor = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor < 0)
        return NB_FAIL_SYSTEM("cannot write %s", path);
    nb_status status = hub_write_all(descriptor, text, strlen(text), path);
    if (close(descriptor) != 0 || status != NB_OK || rename(temporary, path) != 0) {
        status = status == NB_OK ? NB_FAIL_SYSTEM("cannot write %s", path) : status;
        unlink(temporary);
    }
    return status;
}

nb_status hub_delete(hub_call *call, const char *path, uint64_t *freed_bytes) {
    struct stat facts;
    if (lstat(path, &facts) != 0)
        return errno == ENOENT ? NB_OK : NB_FAIL_SYSTEM("cannot delete %s", path);
    hub_names children = S_ISDIR(facts.st_mode) ? hub_children(call, path) : (hub_names){0};
    for (size_t i = 0; i < children.count; i++)
        NB_TRY(hub_delete(call, hub_text(call, "%s/%s", path, children.names[i]), freed_bytes));
    if (remove(path) != 0 && errno != ENOENT)
        return NB_FAIL_SYSTEM("cannot delete %s", path);
    if (S_ISREG(facts.st_mode) && facts.st_nlink == 1)
        *freed_bytes += (uint64_t)facts.st_size;
    return NB_OK;
}
