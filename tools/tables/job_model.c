#include "job_model.h"

#include "names/checkpoint.h"
#include "names/shards.h"
#include "row.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>

enum { BLOCK_BYTES = 1 << 18 };

/* ---- Listing ---- */

/* Those of sentence-transformers' modules, as 1_Pooling, and of chat templates; not a trainer's checkpoints.
 */
static bool is_model_folder(const char *name) {
    return fnmatch("@(+([0-9])_*|*[Pp]ooling*|" NB_TEMPLATES_FOLDER ")", name, FNM_EXTMATCH) == 0;
}

static void list_checkpoint(const char *path, bool at_top, row *files) {
    struct dirent **entries = NULL;
    int count = scandir(path, &entries, NULL, alphasort);
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        char *inner = format_text("%s/%s", path, name);
        if (nb_is_checkpoint_file(name))
            add_name(files, inner);
        else if (at_top && is_model_folder(name))
            list_checkpoint(inner, false, files);
        free(inner);
        free(entries[i]);
    }
    free(entries);
}

static void list_shards(const char *path, row *files) {
    add_name(files, path);
    nb_shard_name first = nb_parse_shard_name(path);
    for (unsigned number = 2; number <= first.count; number++) {
        char *other = format_text(NB_SHARD_NAME, first.prefix_length, path, number, first.count);
        add_name(files, other);
        free(other);
    }
}

/* The files' paths, in an order that their names settle. Returns whether `path` is a folder. */
static bool list_part(const char *path, row *files) {
    struct stat facts;
    bool is_folder = stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
    if (is_folder)
        list_checkpoint(path, true, files);
    else
        list_shards(path, files);
    return is_folder;
}

static void list_model(const char *path, row *files) {
    list_part(path, files);
    if (common.lora)
        list_part(common.lora, files);
}

/* ---- Telling files apart ---- */

bool is_same_file(const struct stat *a, const struct stat *b) {
    return S_ISREG(a->st_mode) && a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

bool is_part_of_model(const char *model_path, const struct stat *file) {
    row files = {0};
    list_model(model_path, &files);
    bool found = false;
    struct stat facts;
    for (size_t i = 0; i < files.count; i++)
        found |= stat(files.cells[i].text.data, &facts) == 0 && is_same_file(&facts, file);
    clear_row(&files);
    return found;
}

uint64_t stamp_model(const char *model_path) {
    row files = {0};
    list_model(model_path, &files);
    uint64_t stamp = 0;
    struct stat facts;
    for (size_t i = 0; i < files.count; i++)
        if (stat(files.cells[i].text.data, &facts) == 0)
            stamp = hash_stamp(stamp, &facts);
    clear_row(&files);
    return stamp;
}

static bool hash_file(const char *path, uint64_t *hash) {
    static char block[BLOCK_BYTES];
    struct stat facts;
    if (stat(path, &facts) != 0 || !S_ISREG(facts.st_mode))
        return true; /* the model was loaded without it */
    FILE *file = fopen(path, "rb");
    uint64_t done = 0;
    for (size_t got; file && !interrupted() && (got = fread(block, 1, sizeof block, file)) > 0;) {
        *hash = hash_text(*hash, (nb_text){block, got});
        show_progress("checking the model", done += got, (uint64_t)facts.st_size);
    }
    bool readable = (file && !ferror(file)) || fail("cannot read %s: %s", path, strerror(errno));
    if (file)
        fclose(file);
    return readable && (!interrupted() || fail("interrupted"));
}

static bool hash_part(const char *part, uint64_t *hash) {
    row files = {0};
    bool is_folder = list_part(part, &files);
    bool readable = true;
    for (size_t i = 0; readable && i < files.count; i++) {
        const char *path = files.cells[i].text.data;
        if (is_folder)
            *hash = hash_text(*hash, text_of(path + strlen(part)));
        readable = hash_file(path, hash);
    }
    clear_row(&files);
    return readable;
}

bool hash_model(const char *model_path, uint64_t *hash) {
    *hash = 0;
    return hash_part(model_path, hash) && (!common.lora || hash_part(common.lora, hash));
}
