#include "format/draft.h"

#include "base/error.h"
#include "base/numbers.h"
#include "base/progress.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { OPEN_FLAGS = O_WRONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK };

static bool has_name(int descriptor, const char *path) {
    struct stat held;
    struct stat named;
    return fstat(descriptor, &held) == 0 && stat(path, &named) == 0 && held.st_ino == named.st_ino;
}

static void remove_part(const nb_draft *draft) {
    if (has_name(draft->descriptor, draft->part_path))
        unlink(draft->part_path);
}

/* ---- Signals. While a draft is open, we take those that the host program leaves to end it. ---- */

static const int fatal_signals[] = {SIGHUP,  SIGINT,  SIGQUIT, SIGTERM, SIGPIPE,
                                    SIGALRM, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ};

static const nb_draft *_Atomic watched[64]; /* any more at once are left for the next writer to remove */
static size_t open_count;
static pthread_mutex_t watch_lock = PTHREAD_MUTEX_INITIALIZER; /* which the handler does without */

static void on_fatal_signal(int number) {
    struct sigaction current;
    sigaction(number, NULL, &current);
    if (current.sa_handler != on_fatal_signal) /* a later handler passes it on, and the process may live */
        return;
    for (size_t i = 0; i < NB_COUNT(watched); i++) {
        const nb_draft *draft = watched[i];
        if (draft && draft->owner == getpid())
            remove_part(draft);
    }
    signal(number, SIG_DFL);
    raise(number);
}

static void replace_handlers(void (*from)(int), void (*to)(int)) {
    for (size_t i = 0; i < NB_COUNT(fatal_signals); i++) {
        struct sigaction current;
        if (sigaction(fatal_signals[i], NULL, &current) == 0 && current.sa_handler == from)
            sigaction(fatal_signals[i], &(struct sigaction){.sa_handler = to}, NULL);
    }
}

/* Either is NULL: a draft comes, or goes. */
static void replace_watched(const nb_draft *from, const nb_draft *to) {
    pthread_mutex_lock(&watch_lock);
    size_t slot = 0;
    while (slot < NB_COUNT(watched) && watched[slot] != from)
        slot++;
    if (slot < NB_COUNT(watched))
        watched[slot] = to;
    if (to && open_count++ == 0)
        replace_handlers(SIG_DFL, on_fatal_signal);
    if (from && --open_count == 0)
        replace_handlers(on_fatal_signal, SIG_DFL);
    pthread_mutex_unlock(&watch_lock);
}

/* ---- Writing ---- */

/* On a filesystem without locks nobody waits. The later writer replaces the draft, and the earlier one fails
 * when it comes to publish. */
static nb_status wait_for_lock(const nb_draft *draft, nb_progress progress) {
    while (flock(draft->descriptor, LOCK_EX | LOCK_NB) != 0) {
        if (errno == ENOSYS || errno == ENOLCK || errno == EOPNOTSUPP)
            break;
        if (errno != EWOULDBLOCK)
            return NB_FAIL_SYSTEM("cannot lock %s", draft->part_path);
        NB_TRY(nb_report(progress, "quantizing", 0, 1));
        nanosleep(&(struct timespec){.tv_nsec = 50000000}, NULL);
    }
    return NB_OK;
}

/* Only a file that we created will do: someone may hold an older one open, with more rights than ours gives.
 */
static nb_status lock_part(nb_draft *draft, mode_t mode, nb_progress progress) {
    for (;;) {
        draft->descriptor = open(draft->part_path, OPEN_FLAGS | O_CREAT | O_EXCL, mode);
        bool exists = draft->descriptor < 0 && errno == EEXIST;
        if (exists)
            draft->descriptor = open(draft->part_path, OPEN_FLAGS);
        if (draft->descriptor < 0 && exists && errno == ENOENT)
            continue;
        if (draft->descriptor < 0)
            return NB_FAIL_SYSTEM("cannot create %s", draft->part_path);
        nb_status status = wait_for_lock(draft, progress);
        /* Whoever held the lock may have renamed or removed the file. */
        if (status == NB_OK && has_name(draft->descriptor, draft->part_path)) {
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
    *draft = (nb_draft){.path = path, .owner = getpid()};
    if (snprintf(draft->part_path, PATH_MAX, "%s" NB_DRAFT_ENDING, path) >= PATH_MAX)
        return NB_FAIL(NB_ERROR_IO, "the path is too long: %s", path);
    NB_TRY(lock_part(draft, privacy->mode, progress));
    replace_watched(NULL, draft);
    return NB_OK;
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
    if (fsync(draft->descriptor) != 0)
        return NB_FAIL_SYSTEM("cannot write %s", draft->path);
    if (!has_name(draft->descriptor, draft->part_path))
        return NB_FAIL(NB_ERROR_IO, "%s was removed or replaced while it was written; try again",
                       draft->part_path);
    return rename(draft->part_path, draft->path) == 0 ? NB_OK
                                                      : NB_FAIL_SYSTEM("cannot write %s", draft->path);
}

void nb_draft_close(nb_draft *draft) {
    remove_part(draft);
    replace_watched(draft, NULL);
    close(draft->descriptor);
}

void nb_draft_remove_abandoned(const char *part_path) {
    int descriptor = open(part_path, OPEN_FLAGS);
    if (descriptor < 0)
        return;
    if (flock(descriptor, LOCK_EX | LOCK_NB) == 0 && has_name(descriptor, part_path))
        unlink(part_path);
    close(descriptor);
}
