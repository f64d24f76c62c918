#include "tables/job.h"

static const option options[] = {COLUMN_OPTION, POOLING_OPTION, OUTPUT_OPTIONS, INPUT_OPTIONS, {0}};

static nb_status score(job *work, const nb_table *texts) {
    return nb_embed(work->session, texts, &work->results);
}

static void write_embedding(const job *work, table_writer *writer, const nb_row_result *result) {
    write_vector(writer, result->values, nb_model_get_info(work->model)->width);
}

static outcome embed(char **arguments, size_t count) {
    (void)count;
    if (check_input_flags() != DONE || check_output_flags() != DONE)
        return WRONG_USAGE;
    job work = {.score = score, .write = write_embedding};
    job_output output = {0};
    add_name(&work.added, "embedding");
    bool done = open_job(&work, arguments[0], arguments[1]) && stream_rows(&work, &output, FORMAT_JSON);
    close_job(&work);
    return done ? DONE : FAILED;
}

const command embed_command = {
    .name = "embed",
    .arguments = "MODEL FILE",
    .min_arguments = 2,
    .max_arguments = 2,
    .summary = "Write a vector for each line of a file, as JSON Lines",
    .example = "nibble embed Qwen/Qwen3-Embedding-0.6B passages.txt -o vectors.jsonl",
    .options = options,
    .runs_model = true,
    .run = embed,
};
