#include "job.h"
#include "job_model.h"

#include <ctype.h>
#include <stdio_ext.h>
#include <stdlib.h>
#include <string.h>

outcome check_output_flags(void) {
    /* A file that stdout appends to is the shell's, and no job's to refuse or replace. */
    static const char *const stdout_names[] = {"-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1", NULL};
    for (const char *const *name = stdout_names; job_flag.out && *name; name++)
        if (strcmp(job_flag.out, *name) == 0)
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
    return common.json && !job_flag.out ? FORMAT_JSON : otherwise;
}

/* "utf8" is "UTF-8". */
static uint64_t hash_encoding(uint64_t hash, const char *name) {
    for (; *name; name++)
        if (isalnum((unsigned char)*name))
            hash = hash_number(hash, (uint64_t)tolower((unsigned char)*name));
    return hash;
}

/* Those that can change the output. The device, the threads and the batch size only change its rounding. */
static uint64_t hash_options(uint64_t hash, const table *input) {
    char *options = format_text("%d %s %d %d", job_flag.truncate, common.pooling ? common.pooling : "",
                                input->format, input->quoting);
    hash = hash_encoding(hash_text(hash, text_of(options)), input->text.encoding);
    free(options);
    for (size_t i = 0; i < input->header.count; i++)
        hash = hash_text(hash, input->header.cells[i].text);
    return hash_number(hash_number(hash, input->picked[0]), input->rows);
}

static void describe_job(const job *work, job_output *output) {
    output->name = job_flag.out;
    output->force = job_flag.force;
    output->resume = job_flag.resume;
    output->input = &work->input.text;
    output->input_rows = work->input.rows;
    output->tallies = work->tallies;
    output->tally_count = FIRST_LABEL + (work->labels ? work->labels->count : 0);
    output->fingerprint[OF_VERSION] = hash_text(0, text_of(nb_version()));
    output->fingerprint[OF_INPUT] = hash_content(&work->input.text);
    output->fingerprint[OF_OPTIONS] = hash_options(output->fingerprint[OF_OPTIONS], &work->input);
}

/* The stamp shows that the bytes which are hashed are the ones that were loaded. */
static bool load_and_fingerprint(job *work, uint64_t *fingerprint) {
    uint64_t stamp = stamp_model(work->model_path);
    if (!load_job_model(work))
        return false;
    const nb_model_info *info = nb_model_get_info(work->model);
    uint64_t of_cache =
        hash_text(info->weight_bytes, text_of(nb_model_get_plan(work->model)->session.cache_type));
    fingerprint[OF_TYPE] = hash_text(of_cache, text_of(info->type ? info->type : ""));
    /* A default that depends on free memory changes no result, and must not stop a job from going on. */
    bool is_open = !common.context && !job_flag.truncate;
    fingerprint[OF_CONTEXT] = is_open ? info->trained_context : info->default_context;
    catch_interrupt(true);
    return hash_model(work->model_path, &fingerprint[OF_MODEL]) &&
           (stamp_model(work->model_path) == stamp ||
            fail("%s has changed while it was read", work->model_path));
}

static bool start_with_output(job *work, job_output *output) {
    describe_job(work, output);
    if (!open_output(output, work->model_path))
        return false;
    work->can_go_on = output->stream < 0;
    if (!work->can_go_on)
        return load_job_model(work) && start_job(work);
    return check_output(output) && load_and_fingerprint(work, output->fingerprint) && choose_output(output) &&
           start_job(work);
}

/* The header goes with the first chunk, so that a job that cannot run writes nothing. */
static bool write_chunk(const job *work, table_writer *writer, job_output *output) {
    char *text = NULL;
    size_t length = 0;
    writer->to = allocated(open_memstream(&text, &length));
    __fsetlocking(writer->to, FSETLOCKING_BYCALLER); /* libcsv writes a byte at a time */
    if (!output->has_header)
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

bool stream_rows(job *work, job_output *output, table_format default_format) {
    table_writer writer = {0};
    bool fine = start_with_output(work, output);
    bool finished_before = output->has_header && !has_more_rows(work);
    if (fine && !finished_before) {
        open_job_writer(work, &writer, output_format(default_format));
        do
            fine = (!has_more_rows(work) || score_chunk(work)) && write_chunk(work, &writer, output);
        while (fine && has_more_rows(work));
    }
    close_writer(&writer);
    return close_output(output, fine) && conclude_job(work, common.json && job_flag.out);
}
