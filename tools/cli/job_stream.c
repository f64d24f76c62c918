#include "job.h"

#include <stdio_ext.h>
#include <stdlib.h>
#include <string.h>

outcome check_output_flags(void) {
    /* Opened by name, a file that stdout appends to would be emptied. */
    if (job_flag.out && (strcmp(job_flag.out, "-") == 0 || strcmp(job_flag.out, "/dev/stdout") == 0))
        job_flag.out = NULL;
    if (job_flag.resume && !job_flag.out)
        return wrong_usage("--resume needs -o with a file");
    if (job_flag.out && format_of_path(job_flag.out) == FORMAT_BINARY)
        return wrong_usage("cannot write %s: the formats are .csv, .tsv and .jsonl", job_flag.out);
    return DONE;
}

static table_format output_format(table_format otherwise) {
    table_format named = job_flag.out ? format_of_path(job_flag.out) : FORMAT_UNKNOWN;
    if (named != FORMAT_UNKNOWN && named != FORMAT_LINES)
        return named;
    return common.json && !job_flag.out ? FORMAT_JSON_LINES : otherwise;
}

/* Those that can change the output. */
static uint64_t hash_options(uint64_t hash, const job *work) {
    char *options =
        format_text("%s %s %u %d %s %d %s", nb_version(), common.type, common.context, job_flag.truncate,
                    work->input.text.encoding, work->input.format, work->input.wanted.items[0]);
    hash = hash_text(hash, text_of(options));
    free(options);
    return hash;
}

/* The header goes with the first chunk, so that a job that cannot run overwrites nothing. */
static bool write_chunk(const job *work, table_writer *writer, journal *output) {
    char *text = NULL;
    size_t length = 0;
    writer->to = allocated(open_memstream(&text, &length));
    __fsetlocking(writer->to, FSETLOCKING_BYCALLER); /* libcsv writes a byte at a time */
    if (!output->out_bytes)
        write_header(writer);
    const nb_row_result *result = work->results;
    for (const row *source = work->rows; source < work->rows + work->count; source++) {
        begin_row(writer, source);
        write_scored_row(work, writer, source, source->error ? NULL : result++);
        fputc('\n', writer->to);
    }
    bool whole = !ferror(writer->to);
    allocated(fclose(writer->to) == 0 && whole ? text : NULL);
    bool written = commit_chunk(output, (nb_text){text, length});
    free(text);
    return written;
}

bool stream_rows(job *work, journal *output, table_format default_format) {
    output->path = job_flag.out;
    output->tallies = work->tallies;
    output->tally_count = FIRST_LABEL + (work->labels ? work->labels->count : 0);
    output->fingerprint[OF_OPTIONS] = hash_options(output->fingerprint[OF_OPTIONS], work);
    table_writer writer = {0};
    bool fine = open_journal(output, fileno(work->input.text.file), work->model_path, job_flag.resume) &&
                start_job(work);
    bool finished_before = output->out_bytes && !has_more_rows(work);
    if (fine && !finished_before) {
        open_job_writer(work, &writer, output_format(default_format));
        do
            fine = (!has_more_rows(work) || score_chunk(work)) && write_chunk(work, &writer, output);
        while (fine && has_more_rows(work));
    }
    close_writer(&writer);
    return close_journal(output, fine) && print_summary(work, common.json && job_flag.out);
}
