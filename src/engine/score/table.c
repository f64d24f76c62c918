#include "engine/score/table.h"

#include "base/error.h"
#include "engine/score/prompt_template.h"
#include "engine/score/tree.h"
#include "engine/session/session.h"
#include "text/unicode.h"

enum {
    MAX_COLUMNS = 4096,
    GROUP_ROWS = 4096,
    GROUP_VALUES = 1 << 20, /* of its tokens, and of its labels' scores */
    SETTLED_TOKENS = 2,     /* before those that the labels change */
};

/* How the labels follow a prompt. */
typedef struct label_tree {
    nb_tree tree;
    size_t dropped; /* tokens of the prompt that became part of the labels' */
} label_tree;

/* Rows that are ready to run. */
typedef struct group {
    nb_arena arena;
    size_t count;
    size_t rows[GROUP_ROWS];
    nb_tokens prompts[GROUP_ROWS];
} group;

typedef struct scorer {
    nb_session *session;
    const nb_table_job *job;
    const nb_table *table;
    nb_arena arena;
    nb_prompt_template prompt_template;
    nb_buffer results; /* the rows, then their values; the errors follow at the end */
    nb_buffer errors;
    size_t rows_done;
    group *waiting;

    /* Labels are tokenized once, after a sample row. Nearly every row ends as that does. */
    bool reasons;
    label_tree usual;
    nb_buffer usual_end;
    size_t usual_spaces;

    /* The row in hand. */
    nb_text *cells;
    nb_prompt_text prompt;
    size_t tokens, spaces;
    const label_tree *labels;
    label_tree unusual;
    nb_arena row_arena;
} scorer;

static nb_row_result *result_of(const scorer *work, size_t row) {
    return (nb_row_result *)(void *)work->results.data + row;
}

static float *values_of(const scorer *work, size_t row) {
    return (float *)result_of(work, work->table->rows) + row * work->job->values;
}

/* ---- A row's prompt ---- */

static nb_status encode_cells(scorer *work) {
    NB_TRY(nb_prompt_template_write(&work->prompt_template, work->cells, &work->prompt));
    if (work->job->labels)
        NB_TRY(nb_reach_answer(&work->prompt, work->reasons, &work->spaces));
    NB_TRY(nb_prompt_template_encode(&work->prompt_template, &work->prompt));
    NB_TRY(nb_buffer_append(&work->prompt.ids, work->job->ending.ids,
                            work->job->ending.count * sizeof(int32_t)));
    work->tokens = nb_id_count(&work->prompt.ids);
    return NB_OK;
}

static bool is_same_path(const nb_path *a, const nb_path *b) {
    return a->choice == b->choice && a->borrowed == b->borrowed && a->length == b->length &&
           memcmp(a->tokens, b->tokens, a->length * sizeof *a->tokens) == 0;
}

static nb_status join_labels(scorer *work, nb_arena *arena, label_tree *joined) {
    const nb_table_job *job = work->job;
    nb_paths paths;
    NB_TRY(nb_tokenize_choices(&work->prompt, work->spaces, job->labels, job->respell, arena, &paths));
    joined->dropped = work->tokens - nb_id_count(&work->prompt.ids);
    const nb_tree *usual = &work->usual.tree;
    bool same = paths.count == usual->count;
    for (size_t i = 0; same && i < paths.count; i++)
        same = is_same_path(&paths.items[i], &usual->paths[i]);
    if (!same)
        return nb_tree_create(&joined->tree, paths, job->labels->exact, nb_session_vocabulary(work->session),
                              arena);
    joined->tree = *usual;
    return NB_OK;
}

static bool ends_as_usual(const scorer *work) {
    const nb_buffer *ids = &work->prompt.ids, *end = &work->usual_end;
    return work->spaces == work->usual_spaces && ids->length >= end->length &&
           memcmp(ids->data + ids->length - end->length, end->data, end->length) == 0;
}

static nb_status check_max_tokens(const scorer *work) {
    if (work->job->max_tokens && work->tokens > work->job->max_tokens)
        return NB_FAIL(NB_ERROR_CONTEXT, "the text has %zu tokens, past the model's max_seq_length of %u",
                       work->tokens, work->job->max_tokens);
    return NB_OK;
}

static nb_status make_prompt(scorer *work) {
    NB_TRY(encode_cells(work));
    NB_TRY(check_max_tokens(work));
    if (!work->job->labels)
        return nb_check_fit(work->session, work->tokens, 0);
    work->labels = ends_as_usual(work) ? &work->usual : &work->unusual;
    nb_arena_free(&work->row_arena);
    if (work->labels == &work->unusual)
        NB_TRY(join_labels(work, &work->row_arena, &work->unusual));
    const nb_tree *tree = &work->labels->tree;
    work->prompt.ids.length = (work->tokens - work->labels->dropped) * sizeof(int32_t);
    NB_TRY(nb_check_fit(work->session, nb_id_count(&work->prompt.ids), tree->plan.shared + tree->plan.reach));
    return nb_tree_end_prompt(tree, &work->prompt.ids);
}

static nb_status study_labels(scorer *work) {
    for (size_t i = 0; i < work->table->columns; i++)
        work->cells[i] = nb_text_of(".");
    NB_TRY(nb_prompt_template_write(&work->prompt_template, work->cells, &work->prompt));
    NB_TRY(nb_would_reason(work->session, &work->prompt, &work->reasons));
    NB_TRY(encode_cells(work));
    size_t bytes = work->prompt.ids.length;
    NB_TRY(join_labels(work, &work->arena, &work->usual));
    work->usual_spaces = work->spaces;
    size_t end = NB_MIN((work->usual.dropped + SETTLED_TOKENS) * sizeof(int32_t), bytes);
    NB_TRY(nb_buffer_append(&work->usual_end, work->prompt.ids.data + bytes - end, end));
    return make_prompt(work); /* a prompt that leaves no room for a row fails the call */
}

/* Takes at most `max_bytes` bytes of each cell, and returns how many that leaves out. */
static size_t take_cells(scorer *work, const nb_text *cells, size_t max_bytes) {
    size_t left_out = 0;
    for (size_t i = 0; i < work->table->columns; i++) {
        nb_text cell = nb_without_bom(cells[i]);
        size_t length = NB_MIN(cell.length, max_bytes);
        while (length < cell.length && (cell.data[length] & 0xc0) == 0x80)
            length--;
        work->cells[i] = (nb_text){length ? cell.data : "", length};
        left_out += cell.length - length;
    }
    return left_out;
}

static bool is_blank_row(const nb_text *cells, size_t columns) {
    for (size_t i = 0; i < columns; i++)
        if (!nb_is_blank(cells[i]))
            return false;
    return true;
}

static bool shorter_may_do(nb_status status) {
    return status == NB_ERROR_CONTEXT || status == NB_ERROR_LIMIT;
}

/* Cells of `too_long` bytes do not fit. */
static nb_status cut_to_fit(scorer *work, const nb_text *cells, size_t too_long, size_t *cut_bytes) {
    size_t fits = 0;
    while (fits + 1 < too_long) {
        size_t middle = fits + (too_long - fits) / 2;
        take_cells(work, cells, middle);
        nb_status status = make_prompt(work);
        if (status != NB_OK && !shorter_may_do(status))
            return status;
        *(status == NB_OK ? &fits : &too_long) = middle;
    }
    *cut_bytes = take_cells(work, cells, fits);
    if (is_blank_row(work->cells, work->table->columns))
        return NB_FAIL(NB_ERROR_CONTEXT, "none of the text fits the context of %u tokens",
                       work->prompt.context);
    return make_prompt(work);
}

static nb_status prepare_row(scorer *work, size_t row) {
    const nb_text *cells = work->table->cells + row * work->table->columns;
    size_t longest = 0;
    for (size_t i = 0; i < work->table->columns; i++) {
        NB_REQUIRE(cells[i].data || !cells[i].length, "a cell is NULL");
        NB_TRY(nb_utf8_check(cells[i]));
        longest = NB_MAX(longest, cells[i].length);
    }
    NB_REQUIRE(!is_blank_row(cells, work->table->columns), "the text is empty");
    uint32_t context = nb_session_settings(work->session)->context;
    size_t hopeless = (size_t)context * nb_longest_token_bytes(work->prompt_template.start.tokenizer) + 1;
    take_cells(work, cells, longest);
    nb_status status = longest < hopeless ? make_prompt(work)
                                          : NB_FAIL(NB_ERROR_CONTEXT,
                                                    "a text of %zu bytes cannot fit the context of %u tokens",
                                                    longest, context);
    if (!shorter_may_do(status) || !work->table->truncate)
        return status;
    return cut_to_fit(work, cells, NB_MIN(longest, hopeless), &result_of(work, row)->cut_bytes);
}

/* ---- A row of ids ---- */

static bool take_start(nb_text *cell, const void *ids, size_t bytes) {
    bool is_there = bytes && cell->length >= bytes && memcmp(cell->data, ids, bytes) == 0;
    if (is_there)
        *cell = nb_text_part(*cell, bytes, cell->length);
    return is_there;
}

/* A client's tokenizer may or may not have added the tokens that the model wants around a text. */
static nb_text without_added_ids(const scorer *work, nb_text cell) {
    const nb_prompt_text *start = &work->prompt_template.start;
    nb_tokens before = nb_tokens_of(&start->ids), after = work->job->ending;
    bool has_bos = before.count && !nb_token_bytes(start->tokenizer, before.ids[0]).length;
    if (!take_start(&cell, before.ids, start->ids.length) && has_bos)
        take_start(&cell, before.ids, sizeof *before.ids);
    size_t end_bytes = after.count * sizeof *after.ids;
    if (end_bytes && cell.length >= end_bytes &&
        memcmp(cell.data + cell.length - end_bytes, after.ids, end_bytes) == 0)
        cell.length -= end_bytes;
    return cell;
}

static nb_status prepare_row_of_ids(scorer *work, size_t row) {
    nb_text cell = work->table->cells[row];
    NB_REQUIRE(cell.data || !cell.length, "a cell is NULL");
    NB_REQUIRE(cell.length % sizeof(int32_t) == 0, "%zu bytes are not a whole number of ids", cell.length);
    cell = without_added_ids(work, cell);
    NB_REQUIRE(cell.length, "the text is empty");
    const nb_buffer *start = &work->prompt_template.start.ids;
    nb_tokens ending = work->job->ending;
    size_t count = cell.length / sizeof(int32_t), added = nb_id_count(start) + ending.count;
    size_t max_tokens =
        NB_MIN(work->prompt.context, work->job->max_tokens ? work->job->max_tokens : UINT32_MAX);
    if (work->table->truncate && added < max_tokens)
        count = NB_MIN(count, max_tokens - added);
    result_of(work, row)->cut_bytes = cell.length - count * sizeof(int32_t);
    work->tokens = added + count;
    NB_TRY(check_max_tokens(work));
    NB_TRY(nb_check_fit(work->session, work->tokens, 0));
    nb_buffer *ids = &work->prompt.ids;
    ids->length = 0;
    NB_TRY(nb_buffer_append(ids, start->data, start->length));
    NB_TRY(nb_buffer_append(ids, cell.data, count * sizeof(int32_t)));
    NB_TRY(nb_buffer_append(ids, ending.ids, ending.count * sizeof(int32_t)));
    return nb_session_check_ids(work->session, nb_tokens_of(ids).ids, work->tokens, "token");
}

/* ---- Running ---- */

static nb_status convert_output(void *user, size_t prompt, size_t path, size_t depth, const float *output) {
    (void)path, (void)depth;
    const scorer *work = user;
    return work->job->convert(work->job->user, output, values_of(work, work->waiting->rows[prompt]));
}

static nb_status score_labels(scorer *work, const nb_tree *tree, const nb_prompts *prompts,
                              const size_t *rows, nb_arena *arena) {
    nb_path_score *scores = nb_arena_array(arena, prompts->count * tree->count, sizeof *scores);
    double *shares = nb_arena_array(arena, tree->count, sizeof *shares);
    if (!scores || !shares)
        return NB_ERROR_MEMORY;
    NB_TRY(nb_tree_score(tree, work->session, prompts, scores));
    for (size_t i = 0; i < prompts->count; i++) {
        result_of(work, rows[i])->mass = nb_tree_shares(tree, scores + i * tree->count, shares);
        float *values = values_of(work, rows[i]);
        memset(values, 0, work->job->values * sizeof *values);
        for (size_t j = 0; j < tree->count; j++) {
            size_t label = tree->paths[j].choice;
            if (label < work->job->values)
                values[label] = (float)fmin(values[label] + shares[j], 1);
        }
    }
    return NB_OK;
}

/* What progress is reported against; 0 for no report. */
static size_t total_rows(const scorer *work) {
    return work->job->is_trial ? 0 : work->table->rows;
}

static nb_status run_waiting(scorer *work) {
    group *waiting = work->waiting;
    nb_prompts prompts = {waiting->prompts, waiting->count, work->rows_done, total_rows(work)};
    NB_TRY(work->job->labels
               ? score_labels(work, &work->usual.tree, &prompts, waiting->rows, &waiting->arena)
               : nb_run_prompts(work->session, &prompts, &work->job->plan, convert_output, work));
    work->rows_done += waiting->count;
    waiting->count = 0;
    nb_arena_free(&waiting->arena);
    return NB_OK;
}

static nb_status add_row(scorer *work, size_t row) {
    nb_tokens prompt = nb_tokens_of(&work->prompt.ids);
    nb_buffer *first_prompt = work->job->first_prompt;
    if (first_prompt && !first_prompt->length) {
        size_t count = work->tokens - work->labels->dropped;
        NB_TRY(nb_buffer_append(first_prompt, prompt.ids, count * sizeof *prompt.ids));
    }
    if (work->labels && work->labels->tree.paths != work->usual.tree.paths) {
        nb_prompts alone = {&prompt, 1, work->rows_done++, total_rows(work)};
        return score_labels(work, &work->labels->tree, &alone, &row, &work->row_arena);
    }
    group *waiting = work->waiting;
    int32_t *ids = nb_arena_array(&waiting->arena, prompt.count, sizeof *ids);
    if (!ids)
        return NB_ERROR_MEMORY;
    memcpy(ids, prompt.ids, prompt.count * sizeof *ids);
    waiting->rows[waiting->count] = row;
    waiting->prompts[waiting->count++] = (nb_tokens){ids, prompt.count};
    bool full = waiting->count == GROUP_ROWS || waiting->arena.bytes / sizeof *ids >= GROUP_VALUES ||
                waiting->count * work->usual.tree.count >= GROUP_VALUES;
    return full ? run_waiting(work) : NB_OK;
}

static nb_status fail_row(scorer *work, size_t row) {
    result_of(work, row)->cut_bytes = 0;
    for (size_t i = 0; i < work->job->values; i++)
        values_of(work, row)[i] = NAN;
    NB_TRY(nb_buffer_append(&work->errors, nb_error_message(), strlen(nb_error_message()) + 1));
    work->rows_done++;
    return total_rows(work) ? nb_session_report(work->session, "scoring", work->rows_done, total_rows(work))
                            : NB_OK;
}

static nb_status finish_results(scorer *work) {
    NB_TRY(nb_buffer_append(&work->results, work->errors.data, work->errors.length));
    const char *error = work->results.data + work->results.length - work->errors.length;
    for (size_t row = 0; row < work->table->rows; row++) {
        nb_row_result *result = result_of(work, row);
        result->values = values_of(work, row);
        if (result->status != NB_OK) {
            result->error = error;
            error += strlen(error) + 1;
        }
    }
    return NB_OK;
}

static nb_status score_rows(scorer *work) {
    const nb_table_job *job = work->job;
    NB_REQUIRE(!work->table->has_ids || !job->labels, "only embedding takes token ids");
    const nb_tokenizer *tokenizer;
    NB_TRY(nb_model_get_tokenizer(nb_session_model(work->session), &tokenizer));
    work->prompt_template.start.context = work->prompt.context = nb_session_settings(work->session)->context;
    NB_TRY(nb_prompt_template_create(&work->prompt_template, tokenizer, &job->task, work->table->columns,
                                     job->opening, job->closing));
    size_t bytes = nb_size_mul(work->table->rows, sizeof(nb_row_result) + job->values * sizeof(float));
    NB_TRY(nb_buffer_reserve(&work->results, bytes));
    work->results.length = bytes;
    work->cells = nb_arena_array(&work->arena, work->table->columns, sizeof *work->cells);
    work->waiting = nb_arena_array(&work->arena, 1, sizeof *work->waiting);
    if (!work->cells || !work->waiting)
        return NB_ERROR_MEMORY;
    if (job->labels)
        NB_TRY(study_labels(work));
    for (size_t row = 0; row < work->table->rows; row++) {
        *result_of(work, row) = (nb_row_result){.mass = NAN};
        work->tokens = 0;
        nb_status status = work->table->has_ids ? prepare_row_of_ids(work, row) : prepare_row(work, row);
        result_of(work, row)->status = status;
        result_of(work, row)->tokens = work->tokens;
        NB_TRY(status == NB_OK             ? add_row(work, row)
               : status == NB_ERROR_MEMORY ? status
                                           : fail_row(work, row));
    }
    NB_TRY(run_waiting(work));
    return finish_results(work);
}

nb_status nb_read_table(nb_session *session, const nb_table *given, nb_row_result **results,
                        nb_table *table) {
    NB_REQUIRE(session && results, "session or results is NULL");
    *results = NULL;
    nb_session_begin_call(session);
    NB_TRY(nb_read_sized(table, sizeof *table, given, "table"));
    NB_REQUIRE(table->cells || !table->rows, "the cells are NULL");
    NB_REQUIRE(table->columns > 0, "the table has no columns");
    if (table->columns > MAX_COLUMNS)
        return NB_FAIL(NB_ERROR_LIMIT, "the table has %zu columns; the limit is %d", table->columns,
                       MAX_COLUMNS);
    return NB_OK;
}

nb_status nb_score_table(nb_session *session, const nb_table_job *job, const nb_table *table,
                         nb_row_result **results) {
    scorer work = {.session = session, .job = job, .table = table};
    nb_status status = score_rows(&work);
    if (status == NB_OK)
        *results = result_of(&work, 0);
    else
        nb_buffer_free(&work.results);
    if (work.waiting)
        nb_arena_free(&work.waiting->arena);
    nb_arena_free(&work.row_arena);
    nb_prompt_text_free(&work.prompt);
    nb_buffer_free(&work.usual_end);
    nb_buffer_free(&work.errors);
    nb_prompt_template_free(&work.prompt_template);
    nb_arena_free(&work.arena);
    return status;
}
