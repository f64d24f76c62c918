/* A checkpoint folder has one entry, named by a hash of its real path, so a stale one is replaced rather
 * than left to fill the disk. The writer holds a lock on the ".part" file that it fills: a second process
 * waits for the result, and what a killed one left behind is reused. */
#include "model/compact.h"

#include "base/error.h"
#include "format/gguf.h"
#include "model/checkpoint.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* Raise this when a checkpoint should give other bytes than it did. */
enum { RECIPE = 1 };
/* A finished entry is dated at a whole minute, so that a later write shows without a pass over the file. */
enum { SEAL_SECONDS = 60 };

#define KEY_FINGERPRINT "nibble.source_fingerprint"

typedef struct entry {
    const char *folder;
    const nb_model_options *options;
    char fingerprint[17];
    char *path;
    char *part_path;
} entry;

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15U;
    return hash ^ hash >> 32;
}

static uint64_t hash_string(const char *text) {
    uint64_t hash = 1;
    while (*text)
        hash = mix(hash, (uint8_t)*text++);
    return hash;
}

static bool is_model_file(const char *name) {
    static const char *const endings[] = {".safetensors", ".json", ".jinja", ".model"};
    const char *ending = strrchr(name, '.');
    for (size_t i = 0; ending && i < NB_COUNT(endings); i++)
        if (strcmp(ending, endings[i]) == 0)
            return true;
    return false;
}

/* Hashing the weights would take as long as loading them. The change time serves instead: unlike the
 * modification time, no program can set it back. */
static nb_status take_fingerprint(entry *cached) {
    DIR *listing = opendir(cached->folder);
    if (!listing)
        return NB_FAIL_SYSTEM("cannot list %s", cached->folder);
    uint64_t sum = hash_string(nb_version()) + RECIPE;
    for (const struct dirent *file; (file = readdir(listing));) {
        struct stat facts;
        if (!is_model_file(file->d_name) || fstatat(dirfd(listing), file->d_name, &facts, 0) != 0)
            continue;
        int64_t numbers[] = {facts.st_size,         (int64_t)facts.st_ino, facts.st_mtim.tv_sec,
                             facts.st_mtim.tv_nsec, facts.st_ctim.tv_sec,  facts.st_ctim.tv_nsec};
        uint64_t hash = hash_string(file->d_name);
        for (size_t i = 0; i < NB_COUNT(numbers); i++)
            hash = mix(hash, (uint64_t)numbers[i]);
        sum += hash; /* whatever the order of the listing */
    }
    closedir(listing);
    snprintf(cached->fingerprint, sizeof cached->fingerprint, "%016" PRIx64, sum);
    return NB_OK;
}

static nb_status name_entry(entry *cached, nb_arena *arena) {
    static const char *const places[][2] = {
        {"NIBBLE_CACHE", ""}, {"XDG_CACHE_HOME", "/nibble"}, {"HOME", "/.cache/nibble"}};
    char real_folder[PATH_MAX];
    if (!realpath(cached->folder, real_folder))
        return NB_FAIL_SYSTEM("cannot open %s", cached->folder);
    for (size_t i = 0; i < NB_COUNT(places); i++) {
        const char *root = getenv(places[i][0]);
        if (!root || !*root)
            continue;
        cached->path =
            nb_arena_format(arena, "%s%s/%016" PRIx64 ".gguf", root, places[i][1], hash_string(real_folder));
        cached->part_path = cached->path ? nb_arena_format(arena, "%s.part", cached->path) : NULL;
        return cached->part_path ? take_fingerprint(cached) : NB_ERROR_MEMORY;
    }
    return NB_FAIL(NB_ERROR_IO, "there is no folder for the quantized model: set NIBBLE_CACHE or HOME");
}

static nb_status make_parents(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        nb_status status =
            mkdir(path, 0777) == 0 || errno == EEXIST
                ? NB_OK
                : NB_FAIL_SYSTEM("cannot create %s for the cache (NIBBLE_CACHE moves it)", path);
        *slash = '/';
        NB_TRY(status);
    }
    return NB_OK;
}

static bool open_if_current(const entry *cached, nb_store *store) {
    struct stat facts;
    nb_text fingerprint = {0};
    if (stat(cached->path, &facts) == 0 && facts.st_mtim.tv_sec % SEAL_SECONDS == 0 &&
        !facts.st_mtim.tv_nsec && nb_gguf_read(cached->path, store) == NB_OK &&
        nb_metadata_get_text(&store->metadata, KEY_FINGERPRINT, &fingerprint) == NB_OK &&
        nb_text_is(fingerprint, cached->fingerprint))
        return true;
    nb_store_close(store);
    return false;
}

static nb_status wait_for_lock(const entry *cached, int descriptor) {
    while (flock(descriptor, LOCK_EX | LOCK_NB) != 0) {
        if (errno != EWOULDBLOCK)
            return NB_FAIL_SYSTEM("cannot lock %s", cached->part_path);
        NB_TRY(nb_report_quantizing(cached->options->progress, 0, 1));
        nanosleep(&(struct timespec){.tv_nsec = 50000000}, NULL);
    }
    return NB_OK;
}

static nb_status lock_part(const entry *cached, FILE **part) {
    NB_TRY(make_parents(cached->part_path));
    for (;;) {
        *part = fopen(cached->part_path, "ae");
        if (!*part)
            return NB_FAIL_SYSTEM("cannot create %s (NIBBLE_CACHE moves the cache)", cached->part_path);
        nb_status status = wait_for_lock(cached, fileno(*part));
        /* Whoever held the lock may have renamed or removed the file. */
        struct stat held;
        struct stat named;
        if (status == NB_OK && fstat(fileno(*part), &held) == 0 && stat(cached->part_path, &named) == 0 &&
            held.st_ino == named.st_ino)
            return NB_OK;
        fclose(*part);
        NB_TRY(status);
    }
}

static nb_status write_entry(const entry *cached, nb_store *source, FILE *part) {
    if (ftruncate(fileno(part), 0) != 0)
        return NB_FAIL_SYSTEM("cannot write %s", cached->part_path);
    NB_TRY(nb_metadata_add_text(&source->metadata, KEY_FINGERPRINT, nb_text_of(cached->fingerprint)));
    NB_TRY(nb_compact_write(source, cached->options, part, cached->part_path));
    struct timespec seal = {.tv_sec = time(NULL) / SEAL_SECONDS * SEAL_SECONDS};
    if (fflush(part) != 0 || futimens(fileno(part), (struct timespec[]){seal, seal}) != 0 ||
        fsync(fileno(part)) != 0 || rename(cached->part_path, cached->path) != 0)
        return NB_FAIL_SYSTEM("cannot write %s", cached->path);
    return NB_OK;
}

static nb_status build_entry(const entry *cached, nb_store *source, nb_store *store) {
    FILE *part;
    NB_TRY(nb_checkpoint_read(cached->folder, source));
    NB_TRY(lock_part(cached, &part));
    bool built_meanwhile = open_if_current(cached, store);
    nb_status status = built_meanwhile ? NB_OK : write_entry(cached, source, part);
    bool renamed = !built_meanwhile && status == NB_OK;
    if (!renamed)
        unlink(cached->part_path);
    fclose(part);
    return renamed ? nb_gguf_read(cached->path, store) : status;
}

nb_status nb_compact_open_cached(const char *folder, const nb_model_options *options, nb_store *store) {
    nb_arena arena = {0};
    nb_store source = {0};
    entry cached = {.folder = folder, .options = options};
    nb_status status = name_entry(&cached, &arena);
    if (status == NB_OK && !open_if_current(&cached, store))
        status = build_entry(&cached, &source, store);
    nb_store_close(&source);
    nb_arena_free(&arena);
    return status;
}
