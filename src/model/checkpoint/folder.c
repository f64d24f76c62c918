/* The files of a checkpoint's folder, taken together. */
#include "model/checkpoint/checkpoint.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>

nb_status nb_checkpoint_visit(const char *folder, nb_file_visitor *visit, void *user) {
    DIR *listing = opendir(folder);
    if (!listing)
        return NB_FAIL_SYSTEM("cannot list %s", folder);
    for (const struct dirent *file; (file = readdir(listing));) {
        char path[PATH_MAX];
        struct stat facts;
        if (nb_is_checkpoint_file(file->d_name) &&
            snprintf(path, sizeof path, "%s/%s", folder, file->d_name) < PATH_MAX && stat(path, &facts) == 0)
            visit(user, path, &facts);
    }
    closedir(listing);
    return NB_OK;
}

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15U;
    return hash ^ hash >> 32;
}

uint64_t nb_hash_name(const char *name) {
    uint64_t hash = 1;
    while (*name)
        hash = mix(hash, (uint8_t)*name++);
    return hash;
}

/* Hashing the weights would take as long as loading them. The change time serves instead: unlike the
 * modification time, no program can set it back. */
void nb_fingerprint_add(void *user, const char *path, const struct stat *facts) {
    nb_fingerprint *fingerprint = user;
    int64_t numbers[] = {facts->st_size,         (int64_t)facts->st_ino, facts->st_mtim.tv_sec,
                         facts->st_mtim.tv_nsec, facts->st_ctim.tv_sec,  facts->st_ctim.tv_nsec};
    const char *slash = strrchr(path, '/');
    uint64_t hash = nb_hash_name(slash ? slash + 1 : path);
    for (size_t i = 0; i < NB_COUNT(numbers); i++)
        hash = mix(hash, (uint64_t)numbers[i]);
    fingerprint->sum += hash; /* whatever the order of the listing */
    double changed = (double)facts->st_ctim.tv_sec + 1e-9 * (double)facts->st_ctim.tv_nsec;
    fingerprint->last_change = NB_MAX(fingerprint->last_change, changed);
}

nb_status nb_fingerprint_take(const char *folder, nb_fingerprint *fingerprint) {
    *fingerprint = (nb_fingerprint){0};
    return nb_checkpoint_visit(folder, nb_fingerprint_add, fingerprint);
}

nb_status nb_fingerprint_check(const char *folder, nb_fingerprint before, nb_status status) {
    nb_fingerprint after;
    NB_TRY(nb_fingerprint_take(folder, &after));
    if (after.sum != before.sum)
        return NB_FAIL(NB_ERROR_IO, "the files of %s changed while they were read; try again", folder);
    return status;
}
