/* A model's large files are taken together: all are described before one is fetched, so that progress is that
 * of the whole, and so that nothing is fetched in vain. */
#include "hub/fetch.h"

/* The hub sends a larger file only through its Xet protocol. */
#define MAX_HTTP_BYTES UINT64_C(50000000000)
/* A file up to this size is not worth a request for its header alone. */
enum { SMALL_BYTES = 1 << 18 };

static nb_status refuse_xet(const hub_repository *repository, const hub_file *file) {
    const hub_name *name = &repository->name;
    return NB_FAIL(
        NB_ERROR_LIMIT,
        "%s of %s has %.1f GB, and the hub sends files over 50 GB only through Xet, which Nibble "
        "lacks; pick a smaller or a split file, or put it in the cache with: hf download %s '%s%s'%s%s",
        file->name, name->id, (double)file->bytes / 1e9, name->id, name->folder, file->name,
        *name->revision ? " --revision " : "", name->revision);
}

/* Gives the files that take a long download, and puts the others in the snapshot. */
static nb_status find_large(hub_remote *remote, const hub_names *names, hub_file *large, size_t *count) {
    const hub_repository *repository = &remote->repository;
    for (size_t i = 0; i < names->count; i++) {
        if (hub_is_cached(repository, names->names[i]))
            continue;
        hub_file *file = &large[*count];
        NB_TRY(hub_describe(remote, names->names[i], file));
        if (file->bytes <= SMALL_BYTES || hub_has_blob(repository, file))
            NB_TRY(hub_store(remote, file));
        else
            ++*count;
    }
    return NB_OK;
}

nb_status hub_fetch_weights(hub_remote *remote, const hub_names *names, const char *entry) {
    hub_file *files = hub_array(remote->link.call, names->count, sizeof *files);
    if (!files)
        return NB_ERROR_MEMORY;
    size_t count = 0;
    NB_TRY(find_large(remote, names, files, &count));
    if (entry)
        NB_TRY(count ? hub_check_preview(remote, files, count, entry)
                     : hub_check_snapshot(&remote->repository, entry));
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        if (files[i].bytes > MAX_HTTP_BYTES)
            return refuse_xet(&remote->repository, &files[i]);
        files[i].done_before = total;
        total += files[i].bytes;
    }
    for (size_t i = 0; i < count; i++) {
        files[i].total = total;
        NB_TRY(hub_store(remote, &files[i]));
    }
    return NB_OK;
}
