/* Reading a mapped page that its file no longer has raises SIGBUS. While any file is mapped we handle that
 * signal: a fault in one of our files puts zeros in the mapping's place, and any other is passed on. */
#include "base/mapping.h"

#include "base/error.h"
#include "base/numbers.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* These are reused and never freed, so that the handler can walk them without a lock. */
typedef struct mapped_file {
    struct mapped_file *next;
    const uint8_t *_Atomic data; /* NULL while unused; set after the other fields */
    _Atomic size_t bytes;
    atomic_bool faulted;
    int descriptor;
    struct stat opened;
    char *path;
} mapped_file;

static mapped_file *_Atomic files;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* for opening and closing */
static size_t open_count;
static struct sigaction host_action;

static mapped_file *find_file(const void *address) {
    for (mapped_file *file = files; file; file = file->next) {
        const uint8_t *data = file->data;
        /* The second look at `data` sees a record that another thread has reused meanwhile. */
        if (data && (uintptr_t)address - (uintptr_t)data < file->bytes && data == file->data)
            return file;
    }
    return NULL;
}

/* ---- SIGBUS ---- */

/* The host's action gets one turn, since it may in turn pass the signal to ours. */
static void give_signal_back(void) {
    sigaction(SIGBUS, &host_action, NULL);
    host_action = (struct sigaction){.sa_handler = SIG_DFL};
}

static void on_bus_error(int number, siginfo_t *info, void *context) {
    (void)context;
    int saved_errno = errno;
    bool is_fault = info->si_code > 0; /* which comes again when we return; one that was sent does not */
    mapped_file *file = is_fault ? find_file(info->si_addr) : NULL;
    if (file)
        file->faulted = true;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    if (!file || mmap((void *)file->data, file->bytes, PROT_READ, flags, -1, 0) == MAP_FAILED)
        give_signal_back();
    if (!is_fault)
        raise(number);
    errno = saved_errno;
}

static bool handles_signal(void) {
    struct sigaction current;
    return sigaction(SIGBUS, NULL, &current) == 0 && current.sa_sigaction == on_bus_error;
}

static void take_signal(void) {
    struct sigaction ours = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    if (!handles_signal())
        sigaction(SIGBUS, &ours, &host_action);
}

/* ---- Opening and closing ---- */

static mapped_file *find_unused(void) {
    for (mapped_file *file = files; file; file = file->next)
        if (!file->data)
            return file;
    mapped_file *file = calloc(1, sizeof *file);
    if (file) {
        file->next = files;
        files = file;
    }
    return file;
}

static nb_status note_file(nb_mapping mapping, int descriptor, const struct stat *facts, const char *path) {
    char *copy = strdup(path);
    pthread_mutex_lock(&lock);
    mapped_file *file = copy ? find_unused() : NULL;
    if (file) {
        file->descriptor = descriptor;
        file->opened = *facts;
        file->path = copy;
        file->faulted = false;
        file->bytes = mapping.bytes;
        file->data = mapping.data;
        open_count++;
        take_signal();
    }
    pthread_mutex_unlock(&lock);
    if (!file)
        free(copy);
    return file ? NB_OK : NB_FAIL_MEMORY();
}

static nb_status map_descriptor(int descriptor, const char *path, nb_mapping *mapping) {
    struct stat facts;
    if (fstat(descriptor, &facts) != 0)
        return NB_FAIL_SYSTEM("cannot read %s", path);
    if (!S_ISREG(facts.st_mode))
        return NB_FAIL(NB_ERROR_IO, "%s is not a regular file", path);
    if (facts.st_size == 0)
        return NB_OK;
    size_t bytes = (size_t)facts.st_size;
    void *data = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED)
        return NB_FAIL_SYSTEM("cannot map %s", path);
    nb_status status = note_file((nb_mapping){data, bytes}, descriptor, &facts, path);
    if (status == NB_OK)
        *mapping = (nb_mapping){data, bytes};
    else
        munmap(data, bytes);
    return status;
}

nb_status nb_mapping_open(const char *path, nb_mapping *mapping) {
    *mapping = (nb_mapping){0};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO must not hang */
    if (descriptor < 0)
        return NB_FAIL_SYSTEM("cannot open %s", path);
    nb_status status = map_descriptor(descriptor, path, mapping);
    if (!mapping->data)
        close(descriptor);
    return status;
}

void nb_mapping_close(nb_mapping *mapping) {
    mapped_file *file = find_file(mapping->data);
    if (file) {
        pthread_mutex_lock(&lock);
        file->data = NULL;
        close(file->descriptor);
        free(file->path);
        if (--open_count == 0 && handles_signal())
            give_signal_back();
        pthread_mutex_unlock(&lock);
        munmap((void *)mapping->data, mapping->bytes);
    }
    *mapping = (nb_mapping){0};
}

void nb_mapping_release(const nb_mapping *mapping, const void *start, size_t bytes) {
    size_t offset = (uintptr_t)start - (uintptr_t)mapping->data;
    if (offset >= mapping->bytes || bytes > mapping->bytes - offset)
        return;
    /* The kernel may cache a file in pieces this large, as it does one that was just downloaded. Touching a
     * byte then maps its whole piece, which would bring back neighbours that were released before. */
    const size_t piece = 2 << 20;
    size_t first = offset / piece * piece;
    size_t end = NB_MIN(nb_round_up(offset + bytes, piece), mapping->bytes);
    madvise((void *)(mapping->data + first), end - first, MADV_DONTNEED);
}

/* ---- Changes ---- */

static bool same_time(struct timespec a, struct timespec b) {
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

/* Whether the file has been given other links, permissions or names, all of which move its change time. */
static bool is_relabelled(const mapped_file *file, const struct stat *now) {
    const struct stat *then = &file->opened;
    bool has_other_owner = now->st_uid != then->st_uid || now->st_gid != then->st_gid;
    if (has_other_owner || now->st_mode != then->st_mode || now->st_nlink != then->st_nlink)
        return true;
    struct stat named;
    return stat(file->path, &named) != 0 || named.st_ino != then->st_ino;
}

/* `cp -p` sets the modification time back, and then only the change time tells. */
static bool is_unchanged(const mapped_file *file) {
    const struct stat *then = &file->opened;
    struct stat now;
    return fstat(file->descriptor, &now) == 0 && now.st_size == then->st_size &&
           same_time(now.st_mtim, then->st_mtim) &&
           (same_time(now.st_ctim, then->st_ctim) || is_relabelled(file, &now));
}

static nb_status check_file(mapped_file *file) {
    if (!file->faulted && is_unchanged(file))
        return NB_OK;
    file->faulted = true; /* a later rename must not make it look sound again */
    return NB_FAIL(NB_ERROR_IO, "%s changed or became unreadable while it was in use; open it again",
                   file->path);
}

nb_status nb_mapping_check(const void *address) {
    mapped_file *file = find_file(address);
    return file ? check_file(file) : NB_OK;
}

nb_status nb_mapping_copy(void *to, const void *address, size_t bytes) {
    mapped_file *file = find_file(address);
    if (!file) {
        memcpy(to, address, bytes);
        return NB_OK;
    }
    off_t offset = (const uint8_t *)address - file->data;
    for (size_t done = 0; done < bytes && !file->faulted;) {
        ssize_t count = pread(file->descriptor, (char *)to + done, bytes - done, offset + (off_t)done);
        if (count > 0)
            done += (size_t)count;
        else if (count == 0)
            file->faulted = true;
        else if (errno != EINTR)
            return NB_FAIL_SYSTEM("cannot read %s", file->path);
    }
    return check_file(file);
}

const char *nb_mapping_path(const void *address) {
    const mapped_file *file = find_file(address);
    return file ? file->path : NULL;
}
