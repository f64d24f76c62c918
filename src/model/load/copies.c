/* Lists the cache of quantized checkpoints. Its folder may hold a user's own files too, so a file counts only
 * if it has an entry's name and, once finished, an entry's key. */
#include "format/draft.h"
#include "format/gguf.h"
#include "model/load/cache.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <sys/stat.h>

enum { HASH_DIGITS = 16 };

typedef struct listing {
    nb_arena arena;
    nb_buffer copies; /* of nb_quantized_copy */
    size_t text_bytes;
    const char *const *folders;
    size_t folder_count;
} listing;

static int has_entry_name(const struct dirent *file) {
    return strspn(file->d_name, "0123456789abcdef") == HASH_DIGITS &&
           fnmatch("?(-*).gguf?(" NB_DRAFT_ENDING ")", file->d_name + HASH_DIGITS, FNM_EXTMATCH) == 0;
}

static nb_status keep_text(listing *list, nb_text text, const char **kept) {
    if (!text.length)
        return NB_OK;
    list->text_bytes += text.length + 1;
    *kept = nb_arena_string(&list->arena, text.data, text.length);
    return *kept ? NB_OK : NB_ERROR_MEMORY;
}

/* An entry with no adapter is named by the hash of its checkpoint's path. */
static nb_text guess_source(const listing *list, const char *name) {
    uint64_t hash = strtoull(name, NULL, 16);
    for (size_t i = 0; i < list->folder_count; i++)
        if (nb_hash_name(list->folders[i]) == hash)
            return nb_text_of(list->folders[i]);
    return (nb_text){0};
}

static nb_status add_copy(listing *list, const char *path, nb_store *store) {
    struct stat facts;
    if (lstat(path, &facts) != 0 || !S_ISREG(facts.st_mode))
        return NB_OK;
    nb_quantized_copy copy = {.bytes = (uint64_t)facts.st_size,
                              .unfinished = strcmp(strrchr(path, '.'), NB_DRAFT_ENDING) == 0};
    nb_text source = guess_source(list, strrchr(path, '/') + 1), lora = {0};
    if (!copy.unfinished) {
        nb_status status = nb_gguf_read_metadata(path, store);
        if (status != NB_OK || !nb_metadata_find(&store->metadata, NB_KEY_FINGERPRINT))
            return status == NB_ERROR_MEMORY ? status : NB_OK;
        nb_metadata_get_text(&store->metadata, NB_KEY_SOURCE, &source);
        nb_metadata_get_text(&store->metadata, NB_KEY_SOURCE_LORA, &lora);
    }
    NB_TRY(keep_text(list, nb_text_of(path), &copy.path));
    NB_TRY(keep_text(list, source, &copy.source));
    NB_TRY(keep_text(list, lora, &copy.lora));
    return nb_buffer_append(&list->copies, &copy, sizeof copy);
}

static nb_status add_folder(listing *list, const char *folder) {
    struct dirent **files = NULL;
    int count = scandir(folder, &files, has_entry_name, alphasort);
    if (count < 0)
        return errno == ENOENT ? NB_OK : NB_FAIL_SYSTEM("cannot list %s", folder);
    nb_status status = NB_OK;
    for (int i = 0; i < count; i++) {
        if (status == NB_OK) {
            const char *path = nb_arena_format(&list->arena, "%s/%s", folder, files[i]->d_name);
            nb_store store = {0};
            status = path ? add_copy(list, path, &store) : NB_ERROR_MEMORY;
            nb_store_close(&store);
        }
        free(files[i]);
    }
    free(files);
    return status;
}

/* One allocation: the copies, and then their texts. */
static nb_status hand_over(const listing *list, nb_quantized_copy **result, size_t *count) {
    nb_quantized_copy *copies = malloc(list->copies.length + list->text_bytes + 1);
    if (!copies)
        return NB_FAIL_MEMORY();
    *result = copies;
    *count = list->copies.length / sizeof *copies;
    char *end = (char *)(copies + *count);
    for (size_t i = 0; i < *count; i++) {
        copies[i] = ((const nb_quantized_copy *)list->copies.data)[i];
        const char **texts[] = {&copies[i].path, &copies[i].source, &copies[i].lora};
        for (size_t j = 0; j < NB_COUNT(texts); j++) {
            if (!*texts[j])
                continue;
            size_t bytes = strlen(*texts[j]) + 1;
            *texts[j] = memcpy(end, *texts[j], bytes);
            end += bytes;
        }
    }
    return NB_OK;
}

nb_status nb_list_quantized(const char *const *folders, size_t folder_count, nb_quantized_copy **copies,
                            size_t *count) {
    NB_REQUIRE(copies && count && (folders || !folder_count), "folders, copies or count is NULL");
    *copies = NULL;
    *count = 0;
    listing list = {.folders = folders, .folder_count = folder_count};
    const char *folder;
    nb_status status = nb_cache_folder(&list.arena, &folder);
    if (status == NB_OK)
        status = add_folder(&list, folder);
    else if (status == NB_ERROR_IO) /* with no home there is no cache */
        status = NB_OK;
    if (status == NB_OK)
        status = hand_over(&list, copies, count);
    nb_buffer_free(&list.copies);
    nb_arena_free(&list.arena);
    return status;
}
