#include "journal.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

/* Change it when the log's layout or the meaning of a result does, so that unlike rows are never mixed. */
static const uint64_t signature = 0x32626f6a2e626eU; /* "nb.job2" */

enum { ENTRY_BYTES, ENTRY_HASH, ENTRY_TALLIES }; /* an entry's words */

void open_journal(journal *rows, int file, char *path, char *log_path) {
    *rows = (journal){.path = path, .log_path = log_path, .file = file};
    struct stat facts;
    if (file >= 0 && fstat(file, &facts) == 0)
        rows->file_bytes = (uint64_t)facts.st_size;
    rows->log = open(log_path, O_RDWR | O_APPEND | O_NOFOLLOW | O_NONBLOCK);
    if (rows->log >= 0 && pread(rows->log, &rows->header, sizeof rows->header, 0) < 0)
        rows->header = (log_header){0};
}

void close_journal(journal *rows) {
    if (!rows->path)
        return;
    if (rows->log >= 0)
        close(rows->log);
    if (rows->file >= 0)
        close(rows->file);
    free(rows->path);
    free(rows->log_path);
}

/* ---- Going on ---- */

char *compare_journal(const journal *rows, const uint64_t *fingerprint, fingerprint_part parts) {
    static const char *const names[PARTS] = {
        [OF_INPUT] = "input has",      [OF_PROMPT] = "prompt has", [OF_LABELS] = "labels have",
        [OF_OPTIONS] = "options have", [OF_MODEL] = "model has",   [OF_TYPE] = "model's type has",
        [OF_CONTEXT] = "context has"};
    const log_header *saved = &rows->header;
    if (!saved->signature)
        return format_text("exists, and no record says that it is this job's");
    if (saved->signature != signature || saved->fingerprint[OF_VERSION] != fingerprint[OF_VERSION])
        return format_text(
            "was written by another version of Nibble, whose scores cannot be mixed with these; "
            "only that version can finish it");
    for (size_t i = OF_INPUT; i < parts; i++) {
        if (saved->fingerprint[i] == fingerprint[i])
            continue;
        if (i == OF_CONTEXT) /* which the user may never have chosen */
            return format_text("is another job's: the %s changed since it was begun, from %llu", names[i],
                               (unsigned long long)saved->fingerprint[i]);
        return format_text("is another job's: the %s changed since it was begun", names[i]);
    }
    return NULL;
}

static size_t entry_bytes(size_t tally_count) {
    return (ENTRY_TALLIES + tally_count) * sizeof(uint64_t);
}

static bool holds_next(const journal *rows, size_t length, uint64_t hash) {
    char *chunk = allocated(malloc(length + 1));
    bool same = pread(rows->file, chunk, length, (off_t)rows->kept_bytes) == (ssize_t)length &&
                hash_text(0, (nb_text){chunk, length}) == hash;
    free(chunk);
    return same;
}

bool replay_journal(journal *rows, uint64_t *tallies, size_t tally_count) {
    size_t size = entry_bytes(tally_count);
    uint64_t *entry = allocated(malloc(size));
    bool intact = true;
    rows->log_bytes = sizeof rows->header;
    while (pread(rows->log, entry, size, (off_t)rows->log_bytes) == (ssize_t)size) {
        uint64_t bytes = entry[ENTRY_BYTES];
        if (!bytes || bytes > rows->file_bytes - rows->kept_bytes)
            break;
        intact = holds_next(rows, bytes, entry[ENTRY_HASH]);
        if (!intact)
            break;
        rows->kept_bytes += bytes;
        rows->log_bytes += size;
        memcpy(tallies, entry + ENTRY_TALLIES, tally_count * sizeof *entry);
        rows->kept_rows = tallies[ROWS_DONE];
    }
    free(entry);
    return intact;
}

char *describe_edit(const journal *rows) {
    if (!rows->kept_rows)
        return format_text("has been changed since it was written");
    return format_text("has been changed after row %" PRIu64 " (cut to its first %" PRIu64
                       " bytes, it goes on)",
                       rows->kept_rows, rows->kept_bytes);
}

/* How much of the next chunk the file has already. */
static size_t overlap(const journal *rows, nb_text chunk) {
    uint64_t rest = rows->file_bytes - rows->kept_bytes;
    return rest < chunk.length ? (size_t)rest : chunk.length;
}

bool agrees_with_rest(const journal *rows, nb_text chunk) {
    size_t length = overlap(rows, chunk);
    return holds_next(rows, length, hash_text(0, (nb_text){chunk.data, length}));
}

/* ---- Writing ---- */

bool write_all(int file, const void *data, size_t length) {
    for (ssize_t done; length; length -= (size_t)done, data = (const char *)data + done)
        if ((done = write(file, data, length)) < 0)
            return false;
    return true;
}

bool cut_journal(journal *rows) {
    rows->file_bytes = rows->kept_bytes;
    return ftruncate(rows->file, (off_t)rows->kept_bytes) == 0;
}

bool begin_journal(journal *rows, const uint64_t *fingerprint, uint64_t replaced_stamp) {
    rows->header = (log_header){.signature = signature, .replaced_stamp = replaced_stamp};
    memcpy(rows->header.fingerprint, fingerprint, sizeof rows->header.fingerprint);
    rows->kept_bytes = rows->kept_rows = 0;
    rows->log_bytes = sizeof rows->header;
    /* The rows go first, so that none outlives its fingerprint. */
    return cut_journal(rows) && ftruncate(rows->log, 0) == 0 &&
           write_all(rows->log, &rows->header, sizeof rows->header);
}

bool append_chunk(journal *rows, nb_text chunk, const uint64_t *tallies, size_t tally_count) {
    size_t size = entry_bytes(tally_count), present = overlap(rows, chunk);
    uint64_t *entry = allocated(malloc(size));
    entry[ENTRY_BYTES] = chunk.length;
    entry[ENTRY_HASH] = hash_text(0, chunk);
    memcpy(entry + ENTRY_TALLIES, tallies, tally_count * sizeof *entry);
    /* The entry goes first: an entry with no chunk is ignored, but a chunk with no entry must be made again.
     */
    bool written = ftruncate(rows->log, (off_t)rows->log_bytes) == 0 && write_all(rows->log, entry, size) &&
                   write_all(rows->file, chunk.data + present, chunk.length - present);
    int cause = errno;
    free(entry);
    if (written) {
        rows->file_bytes += chunk.length - present;
        rows->kept_bytes += chunk.length;
        rows->log_bytes += size;
        rows->kept_rows = tallies[ROWS_DONE];
    } else if (ftruncate(rows->file, (off_t)rows->file_bytes) == 0) { /* leaves no half row */
        errno = cause;
    }
    return written;
}
