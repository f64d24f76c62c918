/* A checkpoint folder has one entry for each type and adapter, named by a hash of the real paths, so a stale
 * one is replaced rather than left to fill the disk. A second process waits for the first one's result. */
#include "model/load/cache.h"

#include "base/error.h"
#include "format/gguf.h"
#include "format/identify.h"
#include "model/model.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* Raise this when a checkpoint should give other tensors than it did. */
#define RECIPE UINT64_C(0x13f068b14fac857b)
/* A finished entry is dated at a whole minute, so that a later write shows without a pass over the file. */
enum { SEAL_SECONDS = 60 };

typedef struct entry {
    const char *folder;
    nb_mix mix;
    const nb_model_options *options;
    char fingerprint[17];
    double last_change;
    const char *real_folder;
    const char *real_lora; /* NULL without an adapter */
    const char *root;
    char *path;
} entry;

/* The folder's fingerprint leaves out a GGUF adapter, and any shard that an index gives an unusual ending. */
static nb_status add_other_files(const nb_store *source, const char *lora, nb_fingerprint *fingerprint) {
    for (size_t i = 0; i < nb_store_file_count(source); i++) {
        const char *path = nb_store_path(source, i);
        struct stat facts;
        bool is_adapter = path && lora && strcmp(path, lora) == 0;
        if (!path || (nb_is_checkpoint_file(path) && !is_adapter))
            continue;
        if (stat(path, &facts) != 0)
            return NB_FAIL_SYSTEM("cannot read %s", path);
        nb_fingerprint_add(fingerprint, path, &facts);
    }
    return NB_OK;
}

/* A write within one tick of the last leaves a file's times as they were, so we let that tick pass before we
 * read. Some filesystems count whole seconds, or two. */
static void let_writes_show(double last_change) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    double tick = last_change == floor(last_change) ? 2 : 0.02;
    double age = (double)now.tv_sec + 1e-9 * (double)now.tv_nsec - last_change;
    double left = tick - fmax(age, 0);
    if (left > 0)
        nanosleep(&(struct timespec){(time_t)left, (long)(1e9 * fmod(left, 1))}, NULL);
}

nb_status nb_cache_folder(nb_arena *arena, const char **folder) {
    static const char *const places[][2] = {
        {"NIBBLE_CACHE", ""}, {"XDG_CACHE_HOME", "/nibble"}, {"HOME", "/.cache/nibble"}};
    for (size_t i = 0; i < NB_COUNT(places); i++) {
        const char *root = getenv(places[i][0]);
        if (!root || !*root)
            continue;
        *folder = nb_arena_format(arena, "%s%s", root, places[i][1]);
        return *folder ? NB_OK : NB_ERROR_MEMORY;
    }
    return NB_FAIL(NB_ERROR_IO, "there is no folder for the quantized model: set NIBBLE_CACHE or HOME");
}

static nb_status find_real_path(const char *path, nb_arena *arena, const char **result) {
    char real_path[PATH_MAX];
    if (!realpath(path, real_path))
        return NB_FAIL_SYSTEM("cannot open %s", path);
    *result = nb_arena_format(arena, "%s", real_path);
    return *result ? NB_OK : NB_ERROR_MEMORY;
}

static nb_status name_entry(entry *cached, nb_arena *arena) {
    NB_TRY(find_real_path(cached->folder, arena, &cached->real_folder));
    uint64_t hash = nb_hash_name(cached->real_folder);
    if (cached->options->lora) {
        NB_TRY(find_real_path(cached->options->lora, arena, &cached->real_lora));
        hash += 3 * nb_hash_name(cached->real_lora); /* so that the two paths do not count alike */
    }
    NB_TRY(nb_cache_folder(arena, &cached->root));
    const char *ending = cached->mix == NB_MIX_COMPACT ? ".gguf" : "-q8_0.gguf";
    cached->path = nb_arena_format(arena, "%s/%016" PRIx64 "%s", cached->root, hash, ending);
    return cached->path ? NB_OK : NB_ERROR_MEMORY;
}

/* Removes the drafts of entries whose writers were killed. */
static nb_status sweep_drafts(const char *root) {
    DIR *listing = opendir(root);
    if (!listing) /* a folder that cannot be listed may still take an entry */
        return errno == ENOMEM ? NB_FAIL_MEMORY() : NB_OK;
    for (const struct dirent *file; (file = readdir(listing));) {
        size_t digits = strspn(file->d_name, "0123456789abcdef");
        const char *ending = file->d_name + digits;
        bool is_draft = digits == 16 && (strcmp(ending, ".gguf" NB_DRAFT_ENDING) == 0 ||
                                         strcmp(ending, "-q8_0.gguf" NB_DRAFT_ENDING) == 0);
        char path[PATH_MAX];
        if (is_draft && snprintf(path, sizeof path, "%s/%s", root, file->d_name) < PATH_MAX)
            nb_draft_remove_abandoned(path);
    }
    closedir(listing);
    return NB_OK;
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

static bool has_fingerprint(const entry *cached, const nb_store *store) {
    nb_text fingerprint = {0};
    return nb_metadata_get_text(&store->metadata, NB_KEY_FINGERPRINT, &fingerprint) == NB_OK &&
           nb_text_is(fingerprint, cached->fingerprint);
}

static bool open_if_current(const entry *cached, nb_store *store) {
    struct stat facts;
    if (stat(cached->path, &facts) == 0 && facts.st_mtim.tv_sec % SEAL_SECONDS == 0 &&
        !facts.st_mtim.tv_nsec && nb_gguf_read(cached->path, store) == NB_OK &&
        has_fingerprint(cached, store))
        return true;
    nb_store_close(store);
    return false;
}

static nb_status write_entry(const entry *cached, nb_store *source, nb_draft *draft) {
    const nb_model_options *options = cached->options;
    NB_TRY(nb_metadata_add_text(&source->metadata, NB_KEY_FINGERPRINT, nb_text_of(cached->fingerprint)));
    NB_TRY(nb_metadata_add_text(&source->metadata, NB_KEY_SOURCE, nb_text_of(cached->real_folder)));
    if (cached->real_lora)
        NB_TRY(nb_metadata_add_text(&source->metadata, NB_KEY_SOURCE_LORA, nb_text_of(cached->real_lora)));
    let_writes_show(cached->last_change);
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
    NB_TRY(sweep_drafts(cached->root));
    nb_privacy privacy;
    nb_status status =
        nb_source_privacy(cached->folder, cached->options->lora, source, cached->path, &privacy);
    if (status == NB_OK)
        status = nb_draft_open(&draft, cached->path, &privacy, cached->options->progress);
    if (status != NB_OK) {
        nb_prefix_error("the cache (NIBBLE_CACHE moves it)");
        return status;
    }
    bool built_meanwhile = open_if_current(cached, store);
    status = built_meanwhile ? NB_OK : write_entry(cached, source, &draft);
    nb_draft_close(&draft);
    return built_meanwhile || status != NB_OK ? status : nb_gguf_read(cached->path, store);
}

/* The checkpoint may be more private than when its entry was made. Another user's entry is not ours to
 * change. */
static void close_up(const entry *cached, const nb_store *source) {
    nb_privacy privacy;
    struct stat facts;
    if (stat(cached->path, &facts) == 0 &&
        nb_source_privacy(cached->folder, cached->options->lora, source, cached->path, &privacy) == NB_OK &&
        facts.st_mode & 0666 & ~privacy.mode)
        chmod(cached->path, facts.st_mode & privacy.mode);
}

static nb_status use_entry(entry *cached, nb_fingerprint fingerprint, nb_store *source, nb_store *quantized) {
    NB_TRY(add_other_files(source, cached->options->lora, &fingerprint));
    snprintf(cached->fingerprint, sizeof cached->fingerprint, "%016" PRIx64, RECIPE + fingerprint.sum);
    cached->last_change = fingerprint.last_change;
    NB_TRY(name_entry(cached, &source->metadata.arena));
    close_up(cached, source);
    if (!open_if_current(cached, quantized))
        NB_TRY(build_entry(cached, source, quantized));
    if (!has_fingerprint(cached, quantized)) /* another process has seen a later checkpoint */
        return NB_FAIL(NB_ERROR_IO, "the files of %s changed while they were read; try again",
                       cached->folder);
    NB_TRY(nb_store_check(source, NB_OK));
    return nb_store_take_tensors(source, quantized);
}

nb_status nb_cache_use(const char *folder, nb_fingerprint fingerprint, nb_mix mix,
                       const nb_model_options *options, nb_store *store) {
    nb_store quantized = {0};
    entry cached = {.folder = folder, .mix = mix, .options = options};
    nb_status status = use_entry(&cached, fingerprint, store, &quantized);
    nb_store_close(&quantized);
    return status;
}
