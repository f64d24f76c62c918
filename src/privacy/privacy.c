#include "privacy/privacy.h"

#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

bool nb_privacy_start(nb_privacy *privacy, const char *path) {
    char copy[PATH_MAX], folder[PATH_MAX];
    struct stat facts;
    snprintf(copy, sizeof copy, "%s", path);
    if (!realpath(dirname(copy), folder) || stat(folder, &facts) != 0)
        return false;
    if (snprintf(privacy->folder, PATH_MAX, "%s%s", folder, folder[1] ? "/" : "") >= PATH_MAX) {
        errno = ENAMETOOLONG;
        return false;
    }
    privacy->group = facts.st_mode & S_ISGID ? facts.st_gid : getegid();
    privacy->mode = 0666;
    return true;
}

/* What `path` allows everyone in the new file's group, and everyone outside it, as the bits of a mode. */
static mode_t allowed_by(const char *path, gid_t group) {
    struct stat facts;
    /* With an access list, the mode no longer says who may read. */
    if (stat(path, &facts) != 0 || getxattr(path, "system.posix_acl_access", NULL, 0) > 0)
        return 0;
    if (facts.st_gid == group)
        return facts.st_mode & (S_IRWXG | S_IRWXO);
    mode_t everyone = facts.st_mode >> 3 & facts.st_mode & S_IRWXO;
    return everyone << 3 | everyone;
}

/* Cuts `path` down, a folder at a time. */
static void limit_to_parents(nb_privacy *privacy, char *path) {
    for (char *slash; (slash = strrchr(path, '/')); *slash = '\0') {
        slash[1] = '\0';
        if (strncmp(privacy->folder, path, strlen(path)) == 0) /* it guards both files alike */
            break;
        mode_t allowed = allowed_by(path, privacy->group);
        if (!(allowed & S_IXGRP))
            privacy->mode &= S_IRWXU | S_IRWXO;
        if (!(allowed & S_IXOTH))
            privacy->mode &= S_IRWXU | S_IRWXG;
    }
}

void nb_privacy_limit(nb_privacy *privacy, const char *source) {
    char path[PATH_MAX];
    bool found = realpath(source, path);
    privacy->mode &= S_IRWXU | (found ? allowed_by(path, privacy->group) : 0);
    if (found)
        limit_to_parents(privacy, path);
}

void nb_privacy_limit_to_folder(nb_privacy *privacy, const char *folder) {
    char path[PATH_MAX + 1];
    if (!realpath(folder, path)) {
        privacy->mode &= S_IRWXU;
        return;
    }
    memcpy(path + strlen(path), "/", sizeof "/");
    limit_to_parents(privacy, path);
}
