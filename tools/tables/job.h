/* What `classify`, `rerank` and `embed` share: a table goes through a model, a chunk of rows at a time. */
#ifndef NIBBLE_TABLES_JOB_H
#define NIBBLE_TABLES_JOB_H

#include "job_output.h"
#include "writer.h"

typedef struct job_flags {
    const char *encoding;
    const char *quoting;
    text_list columns;
    const char *column;
    bool truncate;
    uint32_t sequences;
    const char *out;
    bool force;
    bool resume;
} job_flags;

extern job_flags job_flag;

/* clang-format off */
#define INPUT_OPTIONS                                                                                        \
    {"--encoding NAME", OPTION_TEXT, &job_flag.encoding, "of FILE, such as windows-1252 (default UTF-8)"},   \
    {"--quoting KIND", OPTION_TEXT, &job_flag.quoting,                                                       \
     "of CSV or TSV: csv, none or backslash (default: the one that fits)"},                                  \
    {"--columns A,B", OPTION_TEXTS, &job_flag.columns, "the columns' names, for a file with no header"},     \
    {"-np, --parallel N", OPTION_COUNT, &job_flag.sequences,                                                 \
     "sequences that run together (default 128; fewer if states are large)"},                                \
    {"--truncate", OPTION_SWITCH, &job_flag.truncate, "cut text that passes the context, and report it"}
#define COLUMN_OPTION                                                                                        \
    {"--column NAME", OPTION_TEXT, &job_flag.column, "of JSON, CSV or TSV: holds the text (default text)"}
#define OUTPUT_OPTIONS                                                                                       \
    {"-o, --output OUT", OPTION_TEXT, &job_flag.out, "a .csv, .tsv or .jsonl file (default: stdout)"},       \
    {"--force", OPTION_SWITCH, &job_flag.force, "replace an OUT that exists, once all rows are done"},       \
    {"--resume", OPTION_SWITCH, &job_flag.resume, "succeed if OUT is finished (an unfinished one always goes on)"}
/* clang-format on */

typedef struct job job;

struct job {
    /* Set by the command. */
    table input; /* with nothing wanted, one text: a line, or the cell that --column names */
    nb_status (*score)(job *work, const nb_table *cells); /* sets `results` */
    void (*write)(const job *work, table_writer *writer, const nb_row_result *result);
    row added;             /* names of the columns that `write` fills */
    const row *labels;     /* to be tallied and summed up, or NULL */
    bool names_all_errors; /* on stderr, since the output has no place for them */

    char *model_path;
    nb_model *model;
    nb_session *session;
    bool on_gpu;
    bool can_go_on; /* after a stop */
    uint64_t *tallies;
    uint64_t resumed_rows;
    double started;         /* once the model was loaded */
    double reading_seconds; /* before that */

    /* The latest chunk. Rows with no error have a result each, in order. */
    row *rows;
    size_t count;
    nb_text *cells;
    nb_row_result *results;
};

outcome check_input_flags(void);
/* Checks the input and finds the model. Close the job after a failure too. */
bool open_job(job *work, const char *model, const char *path);
bool load_job_model(job *work);
/* Once `model` is loaded. Skips the rows that the tallies say are done. */
bool start_job(job *work);
bool has_more_rows(const job *work);
/* Whether a row has been scored, by this run or an earlier one. */
bool has_results(const job *work);
bool score_chunk(job *work);
void close_job(job *work);

/* Adds the columns that every command ends with, and opens the writer. */
void open_job_writer(job *work, table_writer *writer, table_format format);
/* `result` is unused if the row has an error. */
void write_scored_row(const job *work, table_writer *writer, const row *source, const nb_row_result *result);
/* Prints a summary on stderr, and if asked as JSON on stdout. Fails if every row has failed. */
bool conclude_job(const job *work, bool as_json);

/* ---- The whole of a job that writes each row back (job_stream.c) ---- */

outcome check_output_flags(void);
/* `output` comes with the prompt's, the labels' and the command's own options' fingerprints. */
bool stream_rows(job *work, job_output *output, table_format default_format);

#endif
