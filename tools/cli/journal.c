#include "journal.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { BLOCK_BYTES = 1 << 15, WHOLE_BLOCKS = 512, SAMPLED_BLOCKS = 1024 };
enum { ENTRY_BYTES, ENTRY_HASH, ENTRY_TALLIES }; /* an entry's words */

/* ---- Fingerprints ---- */

uint64_t hash_text(uint64_t hash, nb_text text) {
    hash += text.length + 1;
    for (size_t at = 0; at <= text.length; at += sizeof(uint64_t)) {
        uint64_t word = 0;
        if (at + sizeof word <= text.length)
            memcpy(&word, text.data + at, sizeof word);
        else if (at < text.length)
            memcpy(&word, text.data + at, text.length - at);
        hash = (hash ^ word) * 0xd6e8feb86659fd93U;
        hash ^= hash >> 29;
    }
    return hash;
}

/* With `sampled`, only the first 16 MiB and 32 MiB spread over the rest: a model would take seconds. */
static uint64_t hash_file(int file, bool sampled) {
    static char block[BLOCK_BYTES];
    struct stat facts = {0};
    fstat(file, &facts);
    uint64_t hash = (uint64_t)facts.st_size;
    off_t blocks = facts.st_size / BLOCK_BYTES + 1, stride = sampled ? blocks / SAMPLED_BLOCKS + 1 : 1;
    for (off_t i = 0; i < blocks; i += i < WHOLE_BLOCKS ? 1 : stride) {
        ssize_t got = pread(file, block, sizeof block, i * BLOCK_BYTES);
        hash = hash_text(hash, (nb_text){block, got > 0 ? (size_t)got : 0});
    }
    return hash;
}

static bool is_same_file(int a, int b) {
    struct stat first, second;
    return fstat(a, &first) == 0 && fstat(b, &second) == 0 && S_ISREG(first.st_mode) &&
           first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

/* Of a checkpoint if `gguf` is NULL, and otherwise that file or another of its shards. */
static bool is_model_file(const char *name, const char *gguf) {
    if (!gguf)
        return fnmatch("@(*.safetensors?(.index.json)|*.jinja|*config.json|*token*.json|chat_template.json)",
                       name, FNM_EXTMATCH) == 0;
    const char *shard = strstr(gguf, "-00001-of-");
    return shard
               ? strncmp(name, gguf, (size_t)(shard + 1 - gguf)) == 0 && fnmatch("*-of-*.gguf", name, 0) == 0
               : strcmp(name, gguf) == 0;
}

static bool fingerprint_model(journal *output, const char *path) {
    const char *gguf = NULL;
    DIR *folder = opendir(path);
    if (!folder) {
        gguf = basename(path);
        char *parent = format_text("%.*s.", (int)(gguf - path), path);
        folder = opendir(parent);
        free(parent);
    }
    if (!folder)
        return fail("cannot list the folder of %s: %s", path, strerror(errno));
    bool apart = true;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        int file = is_model_file(entry->d_name, gguf) ? openat(dirfd(folder), entry->d_name, O_RDONLY) : -1;
        if (file < 0)
            continue;
        apart &= !is_same_file(file, output->out);
        output->fingerprint[OF_MODEL] += hash_file(file, true); /* whatever the order of the listing */
        close(file);
    }
    closedir(folder);
    return apart || fail("%s is part of the model; name another output", output->path);
}

/* ---- Resuming ---- */

static size_t entry_bytes(const journal *output) {
    return (ENTRY_TALLIES + output->tally_count) * sizeof(uint64_t);
}

static bool check_fingerprint(const journal *output) {
    static const char *const parts[PARTS] = {"input has", "model has", "prompt has", "labels have",
                                             "options have"};
    uint64_t saved[PARTS];
    if (pread(output->log, saved, sizeof saved, 0) != sizeof saved)
        return fail("cannot resume: %s, which says how %s was made, is missing or empty", output->log_path,
                    output->path);
    for (int i = 0; i < PARTS; i++)
        if (saved[i] != output->fingerprint[i])
            return fail(
                "cannot resume: the %s changed since %s was begun; without --resume the job starts over",
                parts[i], output->path);
    return true;
}

static bool fail_as_changed(const journal *output) {
    return fail(
        "cannot resume: %s has been changed since it was written; without --resume the job starts over",
        output->path);
}

static bool holds_next(const journal *output, size_t length, uint64_t hash) {
    char *chunk = allocated(malloc(length));
    bool same = pread(output->out, chunk, length, (off_t)output->out_bytes) == (ssize_t)length &&
                hash_text(0, (nb_text){chunk, length}) == hash;
    free(chunk);
    return same;
}

static bool find_last_chunk(journal *output, uint64_t out_size) {
    size_t size = entry_bytes(output);
    uint64_t *entry = allocated(malloc(size));
    bool intact = true;
    output->log_bytes = sizeof output->fingerprint;
    while (intact && pread(output->log, entry, size, (off_t)output->log_bytes) == (ssize_t)size &&
           entry[ENTRY_BYTES]) {
        if (entry[ENTRY_BYTES] > out_size - output->out_bytes) {
            output->doubtful_bytes = out_size - output->out_bytes;
            break;
        }
        intact = holds_next(output, entry[ENTRY_BYTES], entry[ENTRY_HASH]);
        output->out_bytes += entry[ENTRY_BYTES];
        output->log_bytes += size;
        memcpy(output->tallies, entry + ENTRY_TALLIES, output->tally_count * sizeof *entry);
    }
    free(entry);
    return intact || fail_as_changed(output);
}

/* A crash of the machine may have cut that chunk short, or a person edited it. Only making it again tells. */
static bool settle_doubt(journal *output, nb_text chunk) {
    chunk.length = output->doubtful_bytes < chunk.length ? output->doubtful_bytes : chunk.length;
    output->doubtful_bytes = 0;
    return !chunk.length || holds_next(output, chunk.length, hash_text(0, chunk)) || fail_as_changed(output);
}

/* ---- Writing ---- */

static bool fail_to_write(const char *path) {
    return fail("cannot write %s: %s", path ? path : "the output", strerror(errno));
}

static bool write_all(int file, const void *data, size_t length) {
    for (ssize_t done; length; length -= (size_t)done, data = (const char *)data + done)
        if ((done = write(file, data, length)) < 0)
            return false;
    return true;
}

static bool open_output(journal *output, int input, struct stat *facts) {
    if (output->path) {
        output->created = lstat(output->path, facts) != 0;
        bool regular = stat(output->path, facts) != 0 || S_ISREG(facts->st_mode);
        output->out = open(output->path, (regular ? O_RDWR : O_WRONLY) | O_CREAT | O_APPEND, 0666);
    }
    if (output->out < 0 || fstat(output->out, facts) != 0)
        return fail_to_write(output->path);
    return !is_same_file(input, output->out) ||
           fail("%s is the input; name another output", output->path ? output->path : "stdout");
}

bool open_journal(journal *output, int input, const char *model_path, bool resume) {
    output->out = STDOUT_FILENO;
    output->log = -1;
    struct stat facts;
    if (!open_output(output, input, &facts))
        return false;
    if (!output->path || !S_ISREG(facts.st_mode))
        return !resume || fail("--resume needs -o with a regular file");
    if (flock(output->out, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return fail("another process is writing %s", output->path);
    output->fingerprint[OF_INPUT] = hash_file(input, false);
    if (!fingerprint_model(output, model_path))
        return false;
    char *real = realpath(output->path, NULL);
    if (!real)
        return fail_to_write(output->path);
    output->log_path = format_text("%.*s.%s.resume", (int)(basename(real) - real), real, basename(real));
    free(real);
    output->log = open(output->log_path, O_RDWR | O_CREAT | O_APPEND | O_NOFOLLOW, 0666);
    if (output->log < 0)
        return fail_to_write(output->log_path);
    if (is_same_file(input, output->log))
        return fail("%s is the input; name another output", output->log_path);
    return !resume || !facts.st_size ||
           (check_fingerprint(output) && find_last_chunk(output, (uint64_t)facts.st_size));
}

/* Drops all that follows the last whole chunk: the output first, so that no old row outlives its fingerprint.
 */
static bool cut_back(const journal *output) {
    return ftruncate(output->out, (off_t)output->out_bytes) == 0 &&
           ftruncate(output->log, (off_t)output->log_bytes) == 0;
}

static bool begin(journal *output) {
    bool fresh = !output->log_bytes;
    output->begun = cut_back(output) &&
                    (!fresh || write_all(output->log, output->fingerprint, sizeof output->fingerprint));
    if (output->begun && fresh)
        output->log_bytes = sizeof output->fingerprint;
    return output->begun;
}

bool commit_chunk(journal *output, nb_text chunk) {
    if (output->log < 0) {
        output->out_bytes += chunk.length;
        return write_all(output->out, chunk.data, chunk.length) || fail_to_write(output->path);
    }
    if (!settle_doubt(output, chunk))
        return false;
    uint64_t *entry = allocated(malloc(entry_bytes(output)));
    entry[ENTRY_BYTES] = chunk.length;
    entry[ENTRY_HASH] = hash_text(0, chunk);
    memcpy(entry + ENTRY_TALLIES, output->tallies, output->tally_count * sizeof *entry);
    bool written = (output->begun || begin(output)) && write_all(output->out, chunk.data, chunk.length) &&
                   (!chunk.length || write_all(output->log, entry, entry_bytes(output)));
    if (written) {
        output->out_bytes += chunk.length;
        output->log_bytes += chunk.length ? entry_bytes(output) : 0;
    } else {
        fail("cannot write %s: %s; once that is mended, --resume goes on", output->path, strerror(errno));
        cut_back(output);
    }
    free(entry);
    return written;
}

bool close_journal(journal *output, bool complete) {
    if (output->log >= 0) {
        if (lseek(output->log, 0, SEEK_END) == 0)
            unlink(output->log_path);
        close(output->log);
    }
    free(output->log_path);
    if (!output->path || output->out < 0)
        return complete;
    if (output->created && !output->begun)
        unlink(output->path);
    return close(output->out) == 0 ? complete : complete && fail_to_write(output->path);
}
