#include "job_output.h"

#include "job_model.h"
#include "privacy/privacy.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

static bool fail_to_write(const char *path) {
    return fail("cannot write %s: %s", path ? path : "the output", strerror(errno));
}

/* ---- Permissions ---- */

/* Results hold the input's text, so they are no more open than it is. A pipe says nothing of its source,
 * which may be private. */
static void limit_to_input(const job_output *output, nb_privacy *privacy) {
    if (S_ISREG(output->input->source.st_mode))
        nb_privacy_limit(privacy, output->input->path);
    else
        privacy->mode &= S_IRWXU;
}

static int create_file(const job_output *output, const char *path, int flags) {
    nb_privacy privacy;
    if (!nb_privacy_start(&privacy, path))
        return -1;
    limit_to_input(output, &privacy);
    return open(path, O_RDWR | O_CREAT | O_APPEND | flags, privacy.mode);
}

/* The files beside OUT are no more open than it is, either. Some file systems have no modes to set. */
static void restrict_mode(const job_output *output, int file) {
    struct stat facts;
    nb_privacy privacy;
    if (fstat(file, &facts) != 0 || !nb_privacy_start(&privacy, output->direct.path))
        return;
    privacy.group = facts.st_gid; /* a file that was there before may have any */
    limit_to_input(output, &privacy);
    if (file != output->direct.file)
        nb_privacy_limit(&privacy, output->direct.path);
    if (facts.st_mode & 0077 & ~privacy.mode)
        fchmod(file, facts.st_mode & privacy.mode);
}

/* ---- Opening ---- */

static bool is_input(const job_output *output, int file, const char *name) {
    struct stat facts;
    return fstat(file, &facts) == 0 && is_same_file(&facts, &output->input->source) &&
           !fail("%s is the input; name another output", name);
}

static char *hidden_path(const char *path, const char *ending) {
    const char *name = basename(path);
    return format_text("%.*s.%s.%s", (int)(name - path), path, name, ending);
}

/* Whoever held the lock before may have replaced or removed the file. Some file systems have no locks. */
static bool lock(job_output *output, int file) {
    struct stat named;
    if ((flock(file, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) && fstat(file, &output->facts) == 0 &&
        stat(output->name, &named) == 0 && is_same_file(&named, &output->facts))
        return true;
    output->created = false;
    return fail("another process is writing %s", output->name);
}

static bool open_regular_file(job_output *output) {
    int file = create_file(output, output->name, 0);
    char *path = file < 0 ? NULL : realpath(output->name, NULL);
    if (!path)
        return fail_to_write(output->name);
    if (is_input(output, file, output->name) || !lock(output, file)) {
        free(path);
        close(file);
        return false;
    }
    char *draft = hidden_path(path, "draft");
    open_journal(&output->direct, file, path, hidden_path(path, "resume"));
    open_journal(&output->draft, open(draft, O_RDWR | O_APPEND | O_NOFOLLOW | O_NONBLOCK), draft,
                 hidden_path(path, "draft-log"));
    return !is_input(output, output->direct.log, output->direct.log_path) &&
           !is_input(output, output->draft.file, output->draft.path) &&
           !is_input(output, output->draft.log, output->draft.log_path);
}

static bool open_stream(job_output *output) {
    if (output->resume)
        return fail("--resume needs -o with a regular file");
    output->stream = output->name ? open(output->name, O_WRONLY) : STDOUT_FILENO;
    if (output->stream < 0 || fstat(output->stream, &output->facts) != 0)
        return fail_to_write(output->name);
    return !is_input(output, output->stream, "stdout");
}

bool open_output(job_output *output, const char *model_path) {
    output->stream = -1;
    output->created = output->name && stat(output->name, &output->facts) != 0;
    bool regular = output->name && (output->created || S_ISREG(output->facts.st_mode));
    if (!(regular ? open_regular_file(output) : open_stream(output)))
        return false;
    return !is_part_of_model(model_path, &output->facts) ||
           fail("%s is part of the model; name another output", output->name ? output->name : "stdout");
}

/* ---- Going on, starting anew, or refusing ---- */

/* Frees `reason`. */
static bool refuse(const char *name, char *reason) {
    fail("%s %s. Name another output, or give --force: the file is replaced once all rows are done", name,
         reason);
    free(reason);
    return false;
}

static bool may_replace(const job_output *output) {
    return output->force || !output->direct.file_bytes;
}

/* The consent that began a draft holds while the file that it was given for is as it was. */
static bool has_own_draft(const job_output *output, fingerprint_part parts) {
    char *difference = compare_journal(&output->draft, output->fingerprint, parts);
    bool same = !difference && output->draft.file_bytes;
    free(difference);
    return same &&
           (may_replace(output) || output->draft.header.replaced_stamp == hash_stamp(0, &output->facts));
}

bool check_output(job_output *output) {
    if (may_replace(output) || has_own_draft(output, OF_MODEL))
        return true;
    char *difference = compare_journal(&output->direct, output->fingerprint, OF_MODEL);
    return !difference || refuse(output->name, difference);
}

/* NULL if the job can go on in OUT. Otherwise why not, from malloc. */
static char *replay_direct(job_output *output) {
    char *difference = compare_journal(&output->direct, output->fingerprint, PARTS);
    if (difference)
        return difference;
    if (!replay_journal(&output->direct, output->tallies, output->tally_count))
        return describe_edit(&output->direct);
    bool finished = output->direct.kept_bytes && output->direct.kept_rows == output->input_rows;
    return finished && !output->resume
               ? format_text("has all of this job's rows already (with --resume, that is success)")
               : NULL;
}

static bool go_on(job_output *output, journal *rows) {
    output->chosen = rows;
    output->goes_on = true;
    output->has_header = rows->kept_bytes > 0;
    output->has_results = output->tallies[ROWS_DONE] > output->tallies[ROWS_FAILED];
    return true;
}

bool choose_output(job_output *output) {
    if (has_own_draft(output, PARTS)) {
        replay_journal(&output->draft, output->tallies, output->tally_count);
        return (cut_journal(&output->draft) || fail_to_write(output->draft.path)) &&
               go_on(output, &output->draft);
    }
    if (!output->direct.file_bytes) {
        output->chosen = &output->direct;
        return true;
    }
    char *obstacle = replay_direct(output);
    if (!obstacle)
        return go_on(output, &output->direct);
    if (!output->force)
        return refuse(output->name, obstacle);
    free(obstacle);
    memset(output->tallies, 0, output->tally_count * sizeof *output->tallies);
    output->chosen = &output->draft;
    return true;
}

/* ---- Writing ---- */

static bool prepare(job_output *output) {
    journal *rows = output->chosen;
    if (rows->file < 0 && (rows->file = create_file(output, rows->path, O_NOFOLLOW)) < 0)
        return fail_to_write(rows->path);
    if (rows->log < 0 && (rows->log = create_file(output, rows->log_path, O_NOFOLLOW)) < 0)
        return fail_to_write(rows->log_path);
    restrict_mode(output, rows->file);
    restrict_mode(output, rows->log);
    output->prepared = true;
    return output->goes_on || begin_journal(rows, output->fingerprint, hash_stamp(0, &output->facts)) ||
           fail_to_write(output->name);
}

static bool append_to_file(job_output *output, nb_text chunk) {
    journal *rows = output->chosen;
    if (!output->prepared && !prepare(output))
        return false;
    bool agrees = agrees_with_rest(rows, chunk);
    if (!agrees && !output->force)
        return refuse(output->name, describe_edit(rows));
    return ((agrees || cut_journal(rows)) &&
            append_chunk(rows, chunk, output->tallies, output->tally_count)) ||
           fail("cannot write %s: %s; once that is mended, the same command goes on", output->name,
                strerror(errno));
}

bool commit_chunk(job_output *output, nb_text chunk) {
    if (output->chosen ? !append_to_file(output, chunk)
                       : !write_all(output->stream, chunk.data, chunk.length) && !fail_to_write(output->name))
        return false;
    output->has_header = true;
    output->has_results = output->tallies[ROWS_DONE] > output->tallies[ROWS_FAILED];
    return true;
}

/* ---- Closing ---- */

static bool publish_draft(job_output *output) {
    const journal *draft = &output->draft, *direct = &output->direct;
    flock(draft->file, LOCK_EX | LOCK_NB); /* it is about to be OUT, whose lock guards the logs */
    if (fsync(draft->file) != 0 || rename(draft->path, direct->path) != 0)
        return fail("cannot replace %s: %s; the new rows are in %s", output->name, strerror(errno),
                    draft->path);
    output->created = false;
    return rename(draft->log_path, direct->log_path) == 0 || fail_to_write(direct->log_path);
}

/* A network file system may report a failed write no sooner than at a close. */
static bool check_writes(const job_output *output) {
    return close(dup(output->direct.file)) == 0 || fail_to_write(output->name);
}

static bool close_file(job_output *output, bool complete) {
    journal *rows = output->chosen;
    bool is_draft = rows == &output->draft;
    bool all_failed = output->input_rows && !output->has_results;
    if (complete && !is_draft)
        return check_writes(output);
    if (complete && !all_failed)
        return publish_draft(output);
    if (complete)
        fprintf(stderr, "Note: %s is left as it was, since no row has a result.\n", output->name);
    /* A job that has no result leaves nothing in the next one's way. */
    if (output->prepared && !output->has_results && (is_draft || !output->goes_on)) {
        rows->kept_bytes = 0;
        cut_journal(rows);
        unlink(rows->log_path);
        if (is_draft)
            unlink(rows->path);
    }
    if (output->created && !output->direct.file_bytes)
        unlink(output->direct.path);
    return complete;
}

bool close_output(job_output *output, bool complete) {
    if (output->direct.path)
        complete = close_file(output, complete);
    close_journal(&output->draft);
    close_journal(&output->direct);
    if (output->name && output->stream >= 0)
        close(output->stream);
    return complete;
}
