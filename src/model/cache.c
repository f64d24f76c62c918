/* A checkpoint folder has one entry for each type, named by a hash of its real path, so a stale one is
 * replaced rather than left to fill the disk. A second process waits for the first one's result. */
#include "model/cache.h"

#include "base/error.h"
#include "format/gguf.h"
#include "format/identify.h"
#include "model/checkpoint.h"
#include "model/model.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* Raise this when a checkpoint should give other tensors than it did. */
#define RECIPE UINT64_C(0x13f068b14fac857b)
/* A finished entry is dated at a whole minute, so that a later write shows without a pass over the file. */
enum { SEAL_SECONDS = 60 };

#define KEY_FINGERPRINT "nibble.source_fingerprint"

typedef struct entry {
    const char *folder;
    nb_mix mix;
    const nb_model_options *options;
    char fingerprint[17];
    char *path;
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

/* Hashing the weights would take as long as loading them. The change time serves instead: unlike the
 * modification time, no program can set it back. */
static nb_status take_fingerprint(entry *cached) {
    DIR *listing = opendir(cached->folder);
    if (!listing)
        return NB_FAIL_SYSTEM("cannot list %s", cached->folder);
    uint64_t sum = RECIPE;
    for (const struct dirent *file; (file = readdir(listing));) {
        struct stat facts;
        if (!nb_is_checkpoint_file(file->d_name) || fstatat(dirfd(listing), file->d_name, &facts, 0) != 0)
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
        const char *ending = cached->mix == NB_MIX_COMPACT ? ".gguf" : "-q8_0.gguf";
        cached->path = nb_arena_format(arena, "%s%s/%016" PRIx64 "%s", root, places[i][1],
                                       hash_string(real_folder), ending);
        return cached->path ? take_fingerprint(cached) : NB_ERROR_MEMORY;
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

static nb_status write_entry(const entry *cached, nb_store *source, nb_draft *draft) {
    const nb_model_options *options = cached->options;
    NB_TRY(nb_metadata_add_text(&source->metadata, KEY_FINGERPRINT, nb_text_of(cached->fingerprint)));
    NB_TRY(nb_write_quantized(source, cached->mix, options->threads, options->progress, draft, NULL));
    struct timespec seal = {.tv_sec = time(NULL) / SEAL_SECONDS * SEAL_SECONDS};
    if (futimens(draft->descriptor, (struct timespec[]){seal, seal}) != 0)
        return NB_FAIL_SYSTEM("cannot write %s", cached->path);
    return nb_draft_publish(draft);
}

static nb_status build_entry(const entry *cached, nb_store *source, nb_store *store) {
    nb_draft draft;
    NB_TRY(nb_in_file(cached->folder, nb_model_check(source)));
    NB_TRY(make_parents(cached->path));
    nb_status status = nb_draft_open(&draft, cached->path, cached->options->progress);
    if (status != NB_OK) {
        nb_prefix_error("the cache (NIBBLE_CACHE moves it)");
        return status;
    }
    bool built_meanwhile = open_if_current(cached, store);
    status = built_meanwhile ? NB_OK : write_entry(cached, source, &draft);
    nb_draft_close(&draft);
    return built_meanwhile || status != NB_OK ? status : nb_gguf_read(cached->path, store);
}

nb_status nb_cache_use(const char *folder, nb_mix mix, const nb_model_options *options, nb_store *store) {
    nb_store quantized = {0};
    entry cached = {.folder = folder, .mix = mix, .options = options};
    nb_status status = name_entry(&cached, &store->metadata.arena);
    if (status == NB_OK && !open_if_current(&cached, &quantized))
        status = build_entry(&cached, store, &quantized);
    if (status == NB_OK)
        status = nb_store_take_tensors(store, &quantized);
    nb_store_close(&quantized);
    return status;
}
