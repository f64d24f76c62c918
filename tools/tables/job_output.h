/* Where a job's rows go: stdout, a pipe or a device, which just take them; or a regular file OUT.
 *
 * A new or empty OUT grows in place, with its log in .OUT.resume. Rows that are to replace a file grow in
 * .OUT.draft, with their log in .OUT.draft-log, and both take the others' names once the job is done. */
#ifndef NIBBLE_TABLES_JOB_OUTPUT_H
#define NIBBLE_TABLES_JOB_OUTPUT_H

#include "journal.h"
#include "text_file.h"

typedef struct job_output {
    /* Set by the caller. */
    const char *name; /* NULL for stdout */
    bool force, resume;
    const text_file *input;
    uint64_t input_rows;
    uint64_t fingerprint[PARTS];
    uint64_t *tallies; /* saved with each chunk, and restored by going on */
    size_t tally_count;

    struct stat facts; /* of OUT or the stream */
    int stream;        /* -1 for a regular file */
    journal direct, draft;
    journal *chosen;
    bool created;     /* OUT, by this run */
    bool goes_on;     /* with an earlier run's rows */
    bool prepared;    /* `chosen` is ready for chunks */
    bool has_header;  /* something has been written, by this run or an earlier one */
    bool has_results; /* among that is a row with no error */
} job_output;

/* Opens and locks the output, and refuses the input. Close the output after a failure too. */
bool open_output(job_output *output, const char *model_path);
/* For a regular file. Refuses one that is in the way, as far as that shows before the model is loaded. */
bool check_output(job_output *output);
/* For a regular file, with the whole fingerprint: goes on with earlier rows and restores their tallies, or
 * starts anew. */
bool choose_output(job_output *output);
/* Nothing is written or replaced before the first of these. */
bool commit_chunk(job_output *output, nb_text chunk);
/* Returns `complete`, unless the last steps fail. */
bool close_output(job_output *output, bool complete);

#endif
