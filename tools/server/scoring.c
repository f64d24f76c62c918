/* The routes that score: embeddings, reranking and choosing. */
#include "exchange.h"

#include "../cli/prompt.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct scoring {
    nb_text *texts; /* the table's cells, or the choices */
    nb_table table;
    nb_text query, instruction;
    nb_row_result *rows;
    json_int_t tokens;

    nb_prompt prompt;
    nb_choices choices;
    nb_score *scores;
} scoring;

static void free_scoring(scoring *task) {
    free(task->texts);
    free((void *)task->prompt.messages);
    nb_free(task->rows);
    nb_free(task->scores);
}

/* A string, or a list of strings or of objects with a `text`. */
static void read_texts(exchange *request, const char *name, scoring *task) {
    const json_t *given = field_of(request->body, name);
    size_t count = json_is_string(given) ? 1 : read_length(request, given, name, MOST_ROWS);
    task->texts = calloc(count + 1, sizeof *task->texts);
    for (size_t i = 0; task->texts && i < count; i++) {
        const json_t *item = json_array_get(given, i);
        task->texts[i] = json_is_object(item)
                             ? read_inner_text(request, field_of(item, "text"), name, "%s[%zu].text", name, i)
                             : read_text_item(request, name, i);
    }
    if (!task->texts)
        refuse_for_memory(request);
    task->table = (nb_table){.size = sizeof(nb_table), .cells = task->texts, .rows = count, .columns = 1};
}

static bool run(exchange *request, scoring_call *score, scoring *task) {
    job work;
    if (!queue_job(request, &work, 1, false))
        return false;
    add_scoring(&work, score, task);
    await_job(&work, &(event *){NULL});
    if (work.status != NB_OK)
        refuse_for(request, work.status, NULL, work.message);
    end_job(&work);
    return !request->refusal;
}

/* A row that fails, fails the request. */
static bool run_rows(exchange *request, scoring_call *score, const char *name, scoring *task) {
    if (!run(request, score, task))
        return false;
    for (size_t i = 0; i < task->table.rows; i++) {
        if (task->rows[i].status != NB_OK)
            return refuse_item(request, task->rows[i].status, name, i, task->rows[i].error);
        task->tokens += (json_int_t)task->rows[i].tokens;
    }
    request->engine->counts[PROMPT_TOKENS] += (uint64_t)task->tokens;
    return true;
}

static json_t *list_reply(const exchange *request, const scoring *task, const char *key, json_t *list) {
    return json_pack("{s:s, s:s, s:o, s:{s:I, s:I}}", "object", "list", "model", request->model_name, key,
                     list, "usage", "prompt_tokens", task->tokens, "total_tokens", task->tokens);
}

/* ---- Embeddings ---- */

static nb_status embed(nb_session *session, void *argument) {
    scoring *task = argument;
    return nb_embed(session, &task->table, &task->rows);
}

static json_t *as_base64(const uint8_t *bytes, size_t count) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    size_t length = (count + 2) / 3 * 4;
    char *text = malloc(length + 1);
    for (size_t i = 0; text && i < length; i++) {
        size_t at = i * 6 / 8;
        unsigned pair = (at < count ? bytes[at] << 8 : 0) | (at + 1 < count ? bytes[at + 1] : 0);
        text[i] = at < count ? digits[pair >> (10 - i * 6 % 8) & 63] : '=';
    }
    json_t *string = json_stringn(text, length);
    free(text);
    return string;
}

/* A shortened vector is scaled to length 1 again. */
static json_t *as_vector(const float *values, size_t count, bool shortened, bool base64) {
    double squares = 0;
    for (size_t i = 0; shortened && i < count; i++)
        squares += (double)values[i] * values[i];
    float *scaled = calloc(count + 1, sizeof *scaled);
    if (!scaled)
        return NULL;
    for (size_t i = 0; i < count; i++)
        scaled[i] = squares > 0 ? (float)(values[i] / sqrt(squares)) : values[i];
    json_t *vector = base64 ? as_base64((const uint8_t *)scaled, count * sizeof *scaled) : json_array();
    for (size_t i = 0; !base64 && i < count; i++)
        vector = append(vector, json_real(scaled[i]));
    free(scaled);
    return vector;
}

void embeddings_route(exchange *request) {
    scoring task = {0};
    const json_t *first = json_array_get(field_of(request->body, "input"), 0);
    if (json_is_number(first) || json_is_array(first))
        refuse(request, MHD_HTTP_BAD_REQUEST, "input", "input must be text; token ids are not supported");
    read_texts(request, "input", &task);
    size_t width = nb_model_get_info(request->engine->model)->width;
    size_t kept = (size_t)read_whole(request, "dimensions", (int64_t)width, 1, (int64_t)width);
    const json_t *given = field_of(request->body, "encoding_format");
    const char *format = given ? read_text(request, "encoding_format").data : "float";
    bool base64 = strcmp(format, "base64") == 0;
    if (!base64 && strcmp(format, "float") != 0)
        refuse(request, MHD_HTTP_BAD_REQUEST, "encoding_format", "encoding_format must be float or base64");
    if (run_rows(request, embed, "input", &task)) {
        json_t *list = json_array();
        for (size_t i = 0; i < task.table.rows; i++)
            list =
                append(list, json_pack("{s:s, s:i, s:o}", "object", "embedding", "index", (int)i, "embedding",
                                       as_vector(task.rows[i].values, kept, kept < width, base64)));
        request->reply = list_reply(request, &task, "data", list);
    }
    free_scoring(&task);
}

/* ---- Reranking ---- */

static nb_status rerank(nb_session *session, void *argument) {
    scoring *task = argument;
    return nb_rerank(session, task->query, task->instruction, &task->table, &task->rows);
}

typedef struct ranked {
    float score;
    int index;
} ranked;

static int best_first(const void *left, const void *right) {
    const ranked *a = left, *b = right;
    return a->score != b->score ? (a->score > b->score ? -1 : 1) : a->index - b->index;
}

static json_t *as_ranking(const scoring *task, size_t top, bool with_texts) {
    ranked order[MOST_ROWS];
    for (size_t i = 0; i < task->table.rows; i++)
        order[i] = (ranked){task->rows[i].values[0], (int)i};
    qsort(order, task->table.rows, sizeof *order, best_first);
    json_t *list = json_array();
    for (size_t i = 0; i < task->table.rows && i < top; i++) {
        nb_text text = task->texts[order[i].index];
        json_t *result =
            json_pack("{s:i, s:f}", "index", order[i].index, "relevance_score", (double)order[i].score);
        if (with_texts)
            result = with_member(result, "document", json_pack("{s:s%}", "text", text.data, text.length));
        list = append(list, result);
    }
    return list;
}

void rerank_route(exchange *request) {
    scoring task = {.query = read_text(request, "query")};
    if (field_of(request->body, "instruction"))
        task.instruction = read_text(request, "instruction");
    read_texts(request, "documents", &task);
    size_t top = (size_t)read_whole(request, "top_n", MOST_ROWS, 1, UINT32_MAX);
    bool with_texts = read_flag(request, request->body, "return_documents", false);
    if (run_rows(request, rerank, "documents", &task))
        request->reply = list_reply(request, &task, "results", as_ranking(&task, top, with_texts));
    free_scoring(&task);
}

/* ---- Choosing ---- */

static nb_status choose(nb_session *session, void *argument) {
    scoring *task = argument;
    return nb_choose(session, &task->prompt, &task->choices, &task->scores);
}

void choose_route(exchange *request) {
    scoring task = {.prompt = {.size = sizeof(nb_prompt)}};
    refuse_missing_features(request);
    bool raw = field_of(request->body, "prompt") != NULL;
    if (raw == (field_of(request->body, "messages") != NULL))
        refuse(request, MHD_HTTP_BAD_REQUEST, "messages", "give either messages or prompt");
    if (raw)
        task.prompt.text = read_text(request, "prompt");
    else
        read_chat(request, &task.prompt);
    read_texts(request, "choices", &task);
    task.choices = (nb_choices){.size = sizeof(nb_choices),
                                .exact = read_flag(request, request->body, "exact", false),
                                .texts = task.texts,
                                .count = task.table.rows};
    if (run(request, choose, &task))
        request->reply = scores_as_json(&task.choices, task.scores);
    free_scoring(&task);
}
