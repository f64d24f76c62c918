#include "tables/job.h"

#include <ctype.h>
#include <stdlib.h>

static const char *query, *instruction = "";
static uint32_t top;

static const option options[] = {
    {"--instruction TEXT", OPTION_TEXT, &instruction, "what makes a passage relevant (default: web search)"},
    {"--top N", OPTION_COUNT, &top, "print only the N best (default 0: all)"},
    COLUMN_OPTION,
    INPUT_OPTIONS,
    {0},
};

typedef struct passage {
    row source;
    uint64_t index;
    float score; /* -1 with an error */
    size_t cut_bytes;
} passage;

typedef struct ranking {
    passage *passages;
    size_t count, capacity;
} ranking;

static nb_status score(job *work, const nb_table *passages) {
    return nb_rerank(work->session, text_of(query), text_of(instruction), passages, &work->results);
}

static int best_first(const void *left, const void *right) {
    const passage *a = left, *b = right;
    if (a->score != b->score)
        return a->score > b->score ? -1 : 1;
    return a->index < b->index ? -1 : 1;
}

static void keep_best(ranking *list, size_t count) {
    if (list->count)
        qsort(list->passages, list->count, sizeof *list->passages, best_first);
    while (list->count > count)
        clear_row(&list->passages[--list->count].source);
}

/* Takes over the chunk's rows. With --top, the list never grows much past twice that. */
static void add_chunk(ranking *list, job *work) {
    if (top && list->count > 2 * (size_t)top)
        keep_best(list, top);
    if (list->count + work->count > list->capacity) {
        list->capacity = 2 * list->count + work->count;
        list->passages = allocated(reallocarray(list->passages, list->capacity, sizeof *list->passages));
    }
    const nb_row_result *result = work->results;
    for (size_t i = 0; i < work->count; i++) {
        passage next = {work->rows[i], work->tallies[ROWS_DONE] - work->count + i, -1, 0};
        if (!next.source.error) {
            next.score = result->values[0];
            next.cut_bytes = result++->cut_bytes;
        }
        list->passages[list->count++] = next;
        work->rows[i] = (row){0};
    }
}

static void print_lines(const job *work, const ranking *list) {
    for (size_t i = 0; i < list->count && !list->passages[i].source.error; i++) {
        nb_text text = wanted_text(&work->input, &list->passages[i].source, 0);
        printf("%.4f  ", (double)list->passages[i].score);
        for (size_t at = 0; at < text.length; at++)
            putchar(iscntrl((unsigned char)text.data[at]) ? ' ' : text.data[at]);
        putchar('\n');
    }
}

static void write_score(const job *work, table_writer *writer, const nb_row_result *result) {
    (void)work;
    write_real(writer, result->values[0]);
}

static void print_results(job *work, const ranking *list) {
    add_name(&work->added, "index");
    add_name(&work->added, "score");
    table_writer writer;
    open_job_writer(work, &writer, FORMAT_JSON);
    writer.to = stdout;
    fputs("{\"results\": [", stdout);
    for (size_t i = 0; i < list->count; i++) {
        const passage *entry = &list->passages[i];
        fputs(i ? ", " : "", stdout);
        begin_row(&writer, &entry->source);
        write_count(&writer, entry->index);
        write_scored_row(work, &writer, &entry->source,
                         &(nb_row_result){.values = &entry->score, .cut_bytes = entry->cut_bytes});
    }
    puts("]}");
    close_writer(&writer);
}

static outcome rerank(char **arguments, size_t count) {
    (void)count;
    query = without_bom(text_of(arguments[1])).data;
    instruction = without_bom(text_of(instruction)).data;
    if (!trimmed(text_of(query)).length)
        return wrong_usage("the query is empty");
    if (!is_utf8(query) || !is_utf8(instruction))
        return wrong_usage("%s is not UTF-8", is_utf8(query) ? "--instruction" : "the query");
    if (check_input_flags() != DONE)
        return WRONG_USAGE;
    job work = {.score = score, .write = write_score, .names_all_errors = !common.json || top};
    ranking list = {0};
    bool fine = open_job(&work, arguments[0], arguments[2]) && load_job_model(&work) && start_job(&work);
    while (fine && has_more_rows(&work) && (fine = score_chunk(&work)))
        add_chunk(&list, &work);
    if (fine) {
        keep_best(&list, top ? top : SIZE_MAX);
        if (common.json)
            print_results(&work, &list);
        else
            print_lines(&work, &list);
        fine = flush_output() && conclude_job(&work, false);
    }
    keep_best(&list, 0);
    free(list.passages);
    close_job(&work);
    return fine ? DONE : FAILED;
}

const command rerank_command = {
    .name = "rerank",
    .arguments = "MODEL QUERY FILE",
    .min_arguments = 3,
    .max_arguments = 3,
    .summary = "Sort a file's passages by how well they answer a query, best first",
    .example = "nibble rerank Qwen/Qwen3-Reranker-0.6B 'How do bees find flowers?' passages.txt --top 5",
    .options = options,
    .runs_model = true,
    .run = rerank,
};
