/* A file of rows that grows by chunks, and can go on after any kind of stop.
 *
 * Beside it lies its log: the job's fingerprint, then an entry for each chunk with its size, its hash and the
 * job's tallies. Going on keeps the chunks that the file still holds, so nothing needs a sync. Whatever
 * follows them is kept too if the job makes the same bytes again, and is otherwise taken for a person's edit.
 */
#ifndef NIBBLE_TABLES_JOURNAL_H
#define NIBBLE_TABLES_JOURNAL_H

#include "hash.h"

enum { ROWS_DONE, ROWS_FAILED, ROWS_CUT, FIRST_LABEL }; /* places among the tallies */

/* All that decides a job's results. The parts from OF_MODEL on are known once the model is loaded. */
typedef enum fingerprint_part {
    OF_VERSION,
    OF_INPUT,
    OF_PROMPT,
    OF_LABELS,
    OF_OPTIONS,
    OF_MODEL,
    OF_TYPE,
    OF_CONTEXT,
    PARTS
} fingerprint_part;

typedef struct log_header {
    uint64_t signature;
    uint64_t fingerprint[PARTS];
    uint64_t replaced_stamp; /* of the file whose place these rows are to take */
} log_header;

typedef struct journal {
    char *path, *log_path; /* from malloc */
    int file, log;         /* -1 while there is none */
    log_header header;     /* zeroed if the log has none */
    uint64_t file_bytes;
    uint64_t kept_bytes, log_bytes; /* of each file, what belongs to whole chunks */
    uint64_t kept_rows;
} journal;

/* Takes over the paths and `file`, which may be -1, and reads the log's header. Changes nothing. */
void open_journal(journal *rows, int file, char *path, char *log_path);
void close_journal(journal *rows);

/* NULL if the rows were begun by a job that has the first `parts` of this fingerprint. Otherwise why not,
 * from malloc, to follow the file's name. */
char *compare_journal(const journal *rows, const uint64_t *fingerprint, fingerprint_part parts);
/* Finds the whole chunks, and restores the tallies from after them. False if one has been edited. */
bool replay_journal(journal *rows, uint64_t *tallies, size_t tally_count);
/* What to say of an edit, from malloc, to follow the file's name. */
char *describe_edit(const journal *rows);

/* These three leave the cause in errno. The first empties both files, which must be open. */
bool begin_journal(journal *rows, const uint64_t *fingerprint, uint64_t replaced_stamp);
/* Drops what follows the whole chunks. */
bool cut_journal(journal *rows);
/* Only after agrees_with_rest. */
bool append_chunk(journal *rows, nb_text chunk, const uint64_t *tallies, size_t tally_count);
/* Whether whatever follows the whole chunks matches this one, as far as both go. */
bool agrees_with_rest(const journal *rows, nb_text chunk);

bool write_all(int file, const void *data, size_t length);

#endif
