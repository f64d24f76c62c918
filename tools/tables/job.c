#include "job.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* A chunk is the most that a stop can lose. A GPU needs large ones to stay busy. */
enum { CPU_CHUNK_ROWS = 32, GPU_CHUNK_ROWS = 2048, CHUNK_BYTES_PER_ROW = 1024 };
enum { ERRORS_SHOWN = 5 };

job_flags job_flag;

/* ---- Progress ---- */

static void show_rows(const job *work, uint64_t done) {
    char label[96] = "starting";
    if (done > work->resumed_rows) {
        double speed = (double)(done - work->resumed_rows) / (seconds() - work->started);
        uint64_t left = (uint64_t)((double)(work->input.rows - done) / speed);
        snprintf(label, sizeof label, "%" PRIu64 ", %.*f rows/s, %" PRIu64 ":%02d:%02d left", done,
                 speed < 100, speed, left / 3600, (int)(left / 60 % 60), (int)(left % 60));
    }
    show_progress(label, done, work->input.rows);
}

static bool report(void *user, const char *stage, uint64_t done, uint64_t total) {
    const job *work = user;
    (void)total;
    show_rows(work, work->tallies[ROWS_DONE] + (strcmp(stage, "scoring") == 0 ? done : 0));
    return !interrupted();
}

/* ---- The summary ---- */

static bool print_json_summary(const job *work, double elapsed, double speed) {
    yyjson_mut_doc *json = new_json();
    yyjson_mut_val *summary = yyjson_mut_doc_get_root(json);
    yyjson_mut_obj_add_uint(json, summary, "rows", work->tallies[ROWS_DONE]);
    yyjson_mut_obj_add_uint(json, summary, "resumed", work->resumed_rows);
    yyjson_mut_obj_add_uint(json, summary, "errors", work->tallies[ROWS_FAILED]);
    yyjson_mut_obj_add_uint(json, summary, "cut", work->tallies[ROWS_CUT]);
    yyjson_mut_val *counts = work->labels ? yyjson_mut_obj_add_obj(json, summary, "labels") : NULL;
    for (size_t i = 0; counts && i < work->labels->count; i++)
        yyjson_mut_obj_add_uint(json, counts, work->labels->cells[i].text.data,
                                work->tallies[FIRST_LABEL + i]);
    yyjson_mut_obj_add_real(json, summary, "seconds", elapsed);
    yyjson_mut_obj_add_real(json, summary, "rows_per_s", speed);
    return print_json(json);
}

bool conclude_job(const job *work, bool as_json) {
    const uint64_t *tallies = work->tallies;
    double elapsed = work->reading_seconds + seconds() - work->started;
    double speed = (double)(tallies[ROWS_DONE] - work->resumed_rows) / elapsed;
    clear_progress();
    fprintf(stderr, "%" PRIu64 " row%s", tallies[ROWS_DONE], tallies[ROWS_DONE] == 1 ? "" : "s");
    if (work->resumed_rows)
        fprintf(stderr, " (%" PRIu64 " from before)", work->resumed_rows);
    fprintf(stderr, " in %.1f s, %.1f rows/s", elapsed, speed);
    for (size_t i = 0; work->labels && i < work->labels->count; i++)
        fprintf(stderr, "%s %" PRIu64 " %s", i ? "," : ":", tallies[FIRST_LABEL + i],
                work->labels->cells[i].text.data);
    if (tallies[ROWS_CUT])
        fprintf(stderr, "; %" PRIu64 " cut to fit the context", tallies[ROWS_CUT]);
    if (tallies[ROWS_FAILED])
        fprintf(stderr, "; %" PRIu64 " with an error", tallies[ROWS_FAILED]);
    fputc('\n', stderr);
    if (as_json && !print_json_summary(work, elapsed, speed))
        return false;
    return has_results(work) || !tallies[ROWS_DONE] ||
           fail("every row of %s has failed", work->input.text.name);
}

/* ---- Opening and closing ---- */

/* -1 after wrong usage. */
static int given_quoting(void) {
    static const char *const words[] = {"csv", "none", "backslash", NULL};
    if (!job_flag.quoting)
        return QUOTING_UNKNOWN;
    int place = find_word("--quoting", job_flag.quoting, words);
    return place < 0 ? -1 : QUOTING_CSV + place;
}

outcome check_input_flags(void) {
    if (job_flag.column && !is_utf8(job_flag.column))
        return wrong_usage("--column is not UTF-8");
    for (size_t i = 0; i < job_flag.columns.count; i++)
        if (!is_utf8(job_flag.columns.items[i]))
            return wrong_usage("--columns is not UTF-8");
    if (job_flag.encoding && !is_encoding(job_flag.encoding))
        return wrong_usage(
            "--encoding %s is unknown; the names are those that 'iconv -l' lists, and not always "
            "Python's. UTF-8, with or without a BOM, needs no --encoding",
            job_flag.encoding);
    return given_quoting() < 0 ? WRONG_USAGE : DONE;
}

bool open_job(job *work, const char *model, const char *path) {
    work->tallies =
        allocated(calloc(FIRST_LABEL + (work->labels ? work->labels->count : 0), sizeof(uint64_t)));
    work->rows = allocated(calloc(GPU_CHUNK_ROWS, sizeof *work->rows));
    if (!work->input.wanted.count) {
        work->input.wanted = (text_list){&job_flag.column, 1};
        work->input.plain_lines = !job_flag.column;
        job_flag.column = job_flag.column ? job_flag.column : "text";
    }
    work->cells = allocated(calloc(GPU_CHUNK_ROWS * work->input.wanted.count, sizeof *work->cells));
    work->input.encoding = job_flag.encoding;
    work->input.quoting = (quoting)given_quoting();
    for (size_t i = 0; i < job_flag.columns.count; i++)
        add_list(&work->input.given_names, job_flag.columns.items[i]);
    double start = seconds();
    bool readable = open_table(&work->input, path);
    work->reading_seconds = seconds() - start;
    return readable && resolve_model(model, NB_FOR_TEXT, false, &work->model_path);
}

bool load_job_model(job *work) {
    nb_session_options settings = session_options();
    settings.sequences = job_flag.sequences;
    nb_model_options options = model_options(&settings, NB_USE_TABLE);
    options.longest_context = !job_flag.truncate; /* where rows are cut must not depend on free memory */
    return load_model(work->model_path, options, &work->model);
}

bool start_job(job *work) {
    work->resumed_rows = work->tallies[ROWS_DONE];
    if (has_more_rows(work)) {
        for (uint64_t i = 0; i < work->resumed_rows; i++)
            if (!read_row(&work->input, &work->rows[0]))
                return false;
        nb_session_options settings = session_options();
        settings.sequences = nb_model_get_plan(work->model)->session.sequences;
        settings.progress = (nb_progress){report, work};
        if (!check(nb_session_create(work->model, &settings, &work->session)))
            return false;
        work->on_gpu = nb_device_is_gpu(nb_model_get_device(work->model));
    }
    catch_interrupt(true);
    work->started = seconds();
    return true;
}

void close_job(job *work) {
    for (size_t i = 0; work->rows && i < GPU_CHUNK_ROWS; i++)
        clear_row(&work->rows[i]);
    free(work->rows);
    free(work->cells);
    free(work->tallies);
    nb_free(work->model_path);
    nb_free(work->results);
    nb_session_free(work->session);
    nb_model_close(work->model);
    clear_row(&work->added);
    close_table(&work->input);
}

/* ---- Chunks ---- */

bool has_more_rows(const job *work) {
    return work->tallies[ROWS_DONE] < work->input.rows;
}

bool has_results(const job *work) {
    return work->tallies[ROWS_DONE] > work->tallies[ROWS_FAILED];
}

/* This depends on the input alone, so a job that goes on has the chunks of an unbroken one. */
static bool is_chunk_full(const job *work, const nb_table *cells, size_t bytes) {
    if (work->count == GPU_CHUNK_ROWS || work->tallies[ROWS_DONE] + work->count == work->input.rows)
        return true;
    size_t max_rows = work->on_gpu ? GPU_CHUNK_ROWS : CPU_CHUNK_ROWS;
    if (work->labels && !has_results(work) && cells->rows < NB_MASS_CHECK_ROWS)
        return bytes >= (size_t)NB_MASS_CHECK_ROWS * MAX_ROW_BYTES;
    return work->count >= max_rows || bytes >= max_rows * CHUNK_BYTES_PER_ROW;
}

static bool read_chunk(job *work, nb_table *cells) {
    while (work->count)
        clear_row(&work->rows[--work->count]);
    for (size_t bytes = 0; !is_chunk_full(work, cells, bytes); work->count++) {
        row *next = &work->rows[work->count];
        if (!read_row(&work->input, next))
            return false;
        for (size_t i = 0; !next->error && i < cells->columns; i++)
            work->cells[cells->rows * cells->columns + i] = wanted_text(&work->input, next, i);
        cells->rows += !next->error;
        bytes += row_bytes(next);
    }
    return true;
}

/* Moves errors from the results to their rows, and closes the gaps. */
static void settle_results(job *work) {
    const nb_row_result *result = work->results;
    nb_row_result *kept = work->results;
    for (row *source = work->rows; source < work->rows + work->count; source++) {
        const nb_row_result *own = source->error ? NULL : result++;
        if (own && own->error) {
            source->error = format_text("%s", own->error);
        } else if (own) {
            work->tallies[ROWS_CUT] += own->cut_bytes > 0;
            *kept++ = *own;
        }
        if (source->error && (work->tallies[ROWS_FAILED]++ < ERRORS_SHOWN || work->names_all_errors))
            fail("%s, %s %" PRIu64 ": %s", work->input.text.name, place_unit(&work->input), source->place,
                 source->error);
    }
    work->tallies[ROWS_DONE] += work->count;
}

bool score_chunk(job *work) {
    nb_table cells = {.size = sizeof cells,
                      .truncate = job_flag.truncate,
                      .cells = work->cells,
                      .columns = work->input.wanted.count};
    nb_free(work->results);
    work->results = NULL;
    if (!read_chunk(work, &cells))
        return false;
    /* A GPU's rounding depends on what the cache holds, which a resumed job could not repeat. */
    nb_status status = work->on_gpu ? nb_session_truncate(work->session, 0, 0) : NB_OK;
    if (status == NB_OK && cells.rows)
        status = work->score(work, &cells);
    if (interrupted())
        return fail("interrupted after %" PRIu64 " of %" PRIu64 " rows%s", work->tallies[ROWS_DONE],
                    work->input.rows, work->can_go_on ? "; the same command goes on" : "");
    if (status == NB_ERROR_LOW_MASS)
        return fail("%s; --min-mass sets that minimum, and 0 turns the check off", nb_error_message());
    if (status == NB_ERROR_NO_POOLING)
        return fail("%s (give --pooling last)", nb_error_message());
    if (!check(status))
        return false;
    settle_results(work);
    show_rows(work, work->tallies[ROWS_DONE]);
    return true;
}

/* ---- Writing ---- */

void open_job_writer(job *work, table_writer *writer, table_format format) {
    if (job_flag.truncate)
        add_name(&work->added, "cut_bytes");
    add_name(&work->added, "error");
    open_writer(writer, format, &work->input.header, &work->added);
}

void write_scored_row(const job *work, table_writer *writer, const row *source, const nb_row_result *result) {
    if (!source->error) {
        work->write(work, writer, result);
        if (job_flag.truncate)
            write_count(writer, result->cut_bytes);
    }
    while (writer->next_added + 1 < writer->names.count)
        write_text(writer, NULL);
    write_text(writer, source->error);
}
