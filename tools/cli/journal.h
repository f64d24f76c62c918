/* An output that grows by chunks and can be resumed after any kind of stop.
 *
 * Beside OUT lies .OUT.resume: the job's fingerprint, then an entry for each chunk with its size, its hash
 * and the job's tallies. A chunk is written before its entry, and resuming keeps only the chunks that OUT
 * still holds, so nothing needs a sync. */
#ifndef NIBBLE_CLI_JOURNAL_H
#define NIBBLE_CLI_JOURNAL_H

#include "cli.h"

typedef enum fingerprint_part {
    OF_INPUT,
    OF_MODEL,
    OF_PROMPT,
    OF_LABELS,
    OF_OPTIONS,
    PARTS
} fingerprint_part;

typedef struct journal {
    /* Set by the caller. */
    const char *path; /* NULL for stdout */
    uint64_t fingerprint[PARTS];
    uint64_t *tallies; /* saved with each chunk, and restored by resuming */
    size_t tally_count;

    int out, log; /* no log unless the output is a regular file */
    char *log_path;
    bool created, begun;
    uint64_t out_bytes, log_bytes;
    uint64_t doubtful_bytes; /* what OUT has of a chunk that the log knows to have been longer */
} journal;

/* Refuses to write to the input or the model, and fingerprints them. Nothing is overwritten before the first
 * commit. Close the journal after a failure too. */
bool open_journal(journal *output, int input, const char *model_path, bool resume);
bool commit_chunk(journal *output, nb_text chunk);
/* Returns `complete`, unless the last writes turn out to have failed. */
bool close_journal(journal *output, bool complete);

/* Notices accidents, not forgeries. */
uint64_t hash_text(uint64_t hash, nb_text text);

#endif
