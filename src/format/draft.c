#include "format/draft.h"

#include "base/error.h"
#include "base/progress.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static nb_status wait_for_lock(const nb_draft *draft, nb_progress progress) {
    while (flock(draft->descriptor, LOCK_EX | LOCK_NB) != 0) {
        if (errno != EWOULDBLOCK)
            return NB_FAIL_SYSTEM("cannot lock %s", draft->part_path);
        NB_TRY(nb_report(progress, "quantizing", 0, 1));
        nanosleep(&(struct timespec){.tv_nsec = 50000000}, NULL);
    }
    return NB_OK;
}

static bool is_still_named(const nb_draft *draft) {
    struct stat held;
    struct stat named;
    return fstat(draft->descriptor, &held) == 0 && stat(draft->part_path, &named) == 0 &&
           held.st_ino == named.st_ino;
}

/* Only a file that we created will do: someone may hold an older one open, with more rights than ours gives.
 */
static nb_status lock_part(nb_draft *draft, mode_t mode, nb_progress progress) {
    const int flags = O_WRONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
    for (;;) {
        draft->descriptor = open(draft->part_path, flags | O_CREAT | O_EXCL, mode);
        bool exists = draft->descriptor < 0 && errno == EEXIST;
        if (exists)
            draft->descriptor = open(draft->part_path, flags);
        if (draft->descriptor < 0 && exists && errno == ENOENT)
            continue;
        if (draft->descriptor < 0)
            return NB_FAIL_SYSTEM("cannot create %s", draft->part_path);
        nb_status status = wait_for_lock(draft, progress);
        /* Whoever held the lock may have renamed or removed the file. */
        if (status == NB_OK && is_still_named(draft)) {
            if (!exists)
                return NB_OK;
            if (unlink(draft->part_path) != 0)
                status = NB_FAIL_SYSTEM("cannot remove %s", draft->part_path);
        }
        close(draft->descriptor);
        NB_TRY(status);
    }
}

nb_status nb_draft_open(nb_draft *draft, const char *path, const nb_privacy *privacy, nb_progress progress) {
    *draft = (nb_draft){.path = path};
    if (snprintf(draft->part_path, PATH_MAX, "%s" NB_DRAFT_ENDING, path) >= PATH_MAX)
        return NB_FAIL(NB_ERROR_IO, "the path is too long: %s", path);
    return lock_part(draft, privacy->mode, progress);
}

nb_status nb_draft_reserve(const nb_draft *draft, uint64_t bytes) {
    do
        errno = posix_fallocate(draft->descriptor, 0, (off_t)bytes);
    while (errno == EINTR);
    return errno ? NB_FAIL_SYSTEM("cannot write %" PRIu64 " bytes to %s", bytes, draft->path) : NB_OK;
}

nb_status nb_draft_write(const nb_draft *draft, uint64_t offset, const void *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t written =
            pwrite(draft->descriptor, (const char *)data + done, bytes - done, (off_t)(offset + done));
        if (written < 0 && errno != EINTR)
            return NB_FAIL_SYSTEM("cannot write %s", draft->path);
        done += written < 0 ? 0 : (size_t)written;
    }
    return NB_OK;
}

nb_status nb_draft_publish(nb_draft *draft) {
    draft->published = fsync(draft->descriptor) == 0 && rename(draft->part_path, draft->path) == 0;
    return draft->published ? NB_OK : NB_FAIL_SYSTEM("cannot write %s", draft->path);
}

void nb_draft_close(nb_draft *draft) {
    if (!draft->published)
        unlink(draft->part_path);
    close(draft->descriptor);
}
