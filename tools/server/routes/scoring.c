/* The routes that score: embeddings, reranking and choosing. */
#include "routes.h"

#include "common/prompt.h"
#include "server/request/fields.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct scoring {
    nb_text *texts; /* the table's cells, or the choices */
    nb_table table;
    nb_text query, instruction;
    nb_row_result *rows;
    size_t tokens;

    const nb_prompt *prompt;
    nb_choices choices;
    nb_score *scores;
} scoring;

static void free_scoring(scoring *task) {
    nb_free(task->rows);
    nb_free(task->scores);
}

static nb_text read_item(exchange *request, const char *name, size_t index, yyjson_val *item) {
    if (!yyjson_is_obj(item))
        return read_text_item(request, name, index, item);
    section body = body_of(request), document = read_item_in(request, &body, name, index, item);
    refuse_unsupported_content(request, &document);
    return read_text_in(request, &document, "text");
}

/* A string, or a list of strings or of objects with a `text`. */
static void read_texts(exchange *request, const char *name, scoring *task) {
    yyjson_val *given = field_of(request, name);
    bool alone = yyjson_is_str(given);
    size_t count = alone ? 1 : read_length(request, given, name, MAX_ROWS);
    task->texts = allocate(request, count, sizeof *task->texts);
    yyjson_arr_iter each = yyjson_arr_iter_with(given);
    for (size_t i = 0; task->texts && i < count; i++)
        task->texts[i] = read_item(request, name, i, alone ? given : yyjson_arr_iter_next(&each));
    task->table = (nb_table){.size = sizeof(nb_table), .cells = task->texts, .rows = count, .columns = 1};
}

static bool run(exchange *request, scoring_call *score, scoring *task) {
    refuse_fields_of_other_routes(request);
    job work;
    if (!queue_job(request, &work, 1, false))
        return false;
    run_scoring(&work, score, task);
    if (work.status != NB_OK)
        refuse_for(request, work.status, NULL, work.message);
    end_job(&work);
    return !is_refused(request);
}

/* A row that fails, fails the request. */
static bool run_rows(exchange *request, scoring_call *score, const char *name, scoring *task) {
    task->table.truncate = read_flag(request, "truncate", false);
    if (!run(request, score, task))
        return false;
    for (size_t i = 0; i < task->table.rows; i++) {
        if (task->rows[i].status != NB_OK)
            return refuse_item(request, task->rows[i].status, name, i, task->rows[i].error);
        task->tokens += task->rows[i].tokens;
    }
    request->engine->counts[PROMPT_TOKENS] += task->tokens;
    return true;
}

/* Returns the reply's list, which is named `key`. */
static yyjson_mut_val *begin_list_reply(exchange *request, const scoring *task, const char *key) {
    yyjson_mut_val *root = begin_reply(request);
    yyjson_mut_doc *json = request->reply;
    yyjson_mut_obj_add_str(json, root, "object", "list");
    yyjson_mut_obj_add_str(json, root, "model", request->model_name);
    yyjson_mut_val *list = yyjson_mut_obj_add_arr(json, root, key);
    yyjson_mut_val *usage = yyjson_mut_obj_add_obj(json, root, "usage");
    yyjson_mut_obj_add_uint(json, usage, "prompt_tokens", task->tokens);
    yyjson_mut_obj_add_uint(json, usage, "total_tokens", task->tokens);
    return list;
}

/* ---- Embeddings ---- */

static nb_status embed(nb_session *session, void *argument) {
    scoring *task = argument;
    return nb_embed(session, &task->table, &task->rows);
}

/* The values that these fields may have all ask for length 1, which not every model's vectors have. */
static bool asks_for_unit_length(exchange *request) {
    return field_of(request, "normalize") || field_of(request, "normalized") ||
           field_of(request, "use_activation") || field_of(request, "embd_normalize");
}

static yyjson_mut_val *as_base64(exchange *request, const float *values, size_t count) {
    gnutls_datum_t bytes = {(unsigned char *)values, (unsigned)(count * sizeof *values)}, text;
    if (gnutls_base64_encode2(&bytes, &text) != 0) {
        refuse_for_memory(request);
        return NULL;
    }
    yyjson_mut_val *string = yyjson_mut_strncpy(request->reply, (const char *)text.data, text.size);
    gnutls_free(text.data);
    return string;
}

static yyjson_mut_val *as_numbers(yyjson_mut_doc *json, const float *values, size_t count) {
    yyjson_mut_val *list = yyjson_mut_arr(json);
    for (size_t i = 0; i < count; i++)
        yyjson_mut_arr_append(list, json_of_float(json, values[i]));
    return list;
}

/* Keeps the first `count` values, and scales them to length 1. */
static const float *to_unit_length(const float *values, size_t count, float *scaled) {
    double squares = 0;
    for (size_t i = 0; i < count; i++)
        squares += (double)values[i] * values[i];
    for (size_t i = 0; i < count; i++)
        scaled[i] = squares > 0 ? (float)(values[i] / sqrt(squares)) : values[i];
    return scaled;
}

static void reply_with_vectors(exchange *request, const scoring *task, size_t dimensions, bool base64) {
    bool is_scaled =
        dimensions < nb_model_get_info(request->engine->model)->width || asks_for_unit_length(request);
    float *scaled = allocate(request, dimensions, sizeof *scaled);
    yyjson_mut_val *list = begin_list_reply(request, task, "data");
    yyjson_mut_doc *json = request->reply;
    for (size_t i = 0; i < task->table.rows && !is_refused(request); i++) {
        const float *values = task->rows[i].values;
        if (is_scaled)
            values = to_unit_length(values, dimensions, scaled);
        yyjson_mut_val *entry = yyjson_mut_arr_add_obj(json, list);
        yyjson_mut_obj_add_str(json, entry, "object", "embedding");
        yyjson_mut_obj_add_uint(json, entry, "index", i);
        yyjson_mut_obj_add_val(json, entry, "embedding",
                               base64 ? as_base64(request, values, dimensions)
                                      : as_numbers(json, values, dimensions));
    }
}

/* LangChain sends the ids of OpenAI's tokenizer, which may all lie within this model's vocabulary. */
static void refuse_ids_for_openais_models(exchange *request) {
    static const char family[] = "text-embedding-";
    const char *model = nb_json_string(field_of(request, "model")).data;
    if (strncmp(model, family, strlen(family)) == 0 && strcmp(model, request->model_name) != 0)
        refuse(request, MHD_HTTP_BAD_REQUEST, "input", "input has token ids for %.40s%s", model,
               foreign_ids_advice);
}

/* One list, or a list of them. */
static void read_lists_of_ids(exchange *request, scoring *task) {
    refuse_ids_for_openais_models(request);
    yyjson_val *given = field_of(request, "input");
    bool alone = yyjson_is_num(yyjson_arr_get_first(given));
    size_t count = alone ? 1 : read_length(request, given, "input", MAX_ROWS);
    task->texts = allocate(request, count, sizeof *task->texts);
    yyjson_arr_iter each = yyjson_arr_iter_with(given);
    for (size_t i = 0; i < count && !is_refused(request); i++) {
        yyjson_val *list = alone ? given : yyjson_arr_iter_next(&each);
        if (!yyjson_is_arr(list))
            refuse(request, MHD_HTTP_BAD_REQUEST, "input", "input[%zu] must be token ids, as the first is",
                   i);
        size_t length;
        const int32_t *ids = read_ids(request, "input", list, &length);
        task->texts[i] = (nb_text){(const char *)ids, length * sizeof *ids};
    }
    task->table = (nb_table){
        .size = sizeof(nb_table), .cells = task->texts, .rows = count, .columns = 1, .has_ids = true};
}

void embeddings_route(exchange *request) {
    scoring task = {0};
    yyjson_val *first = yyjson_arr_get_first(field_of(request, "input"));
    if (yyjson_is_num(first) || yyjson_is_arr(first))
        read_lists_of_ids(request, &task);
    else
        read_texts(request, "input", &task);
    int64_t width = nb_model_get_info(request->engine->model)->width;
    size_t dimensions = (size_t)read_whole(request, "dimensions", width, 1, width);
    yyjson_val *format = field_of(request, "encoding_format");
    bool base64 = yyjson_equals_str(format, "base64");
    if (format && !base64 && !yyjson_equals_str(format, "float"))
        refuse(request, MHD_HTTP_BAD_REQUEST, "encoding_format", "encoding_format must be float or base64");
    if (run_rows(request, embed, "input", &task))
        reply_with_vectors(request, &task, dimensions, base64);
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

static void reply_with_ranking(exchange *request, const scoring *task, size_t top, bool with_texts) {
    ranked order[MAX_ROWS];
    for (size_t i = 0; i < task->table.rows; i++)
        order[i] = (ranked){task->rows[i].values[0], (int)i};
    qsort(order, task->table.rows, sizeof *order, best_first);
    yyjson_mut_val *list = begin_list_reply(request, task, "results");
    yyjson_mut_doc *json = request->reply;
    for (size_t i = 0; i < task->table.rows && i < top; i++) {
        nb_text text = task->texts[order[i].index];
        yyjson_mut_val *result = yyjson_mut_arr_add_obj(json, list);
        yyjson_mut_obj_add_int(json, result, "index", order[i].index);
        yyjson_mut_obj_add_val(json, result, "relevance_score", json_of_float(json, order[i].score));
        if (with_texts)
            yyjson_mut_obj_add_strn(json, yyjson_mut_obj_add_obj(json, result, "document"), "text", text.data,
                                    text.length);
    }
}

void rerank_route(exchange *request) {
    scoring task = {.query = read_text(request, "query")};
    if (field_of(request, "instruction"))
        task.instruction = read_text(request, "instruction");
    read_texts(request, "documents", &task);
    size_t top = (size_t)read_whole(request, "top_n", MAX_ROWS, 1, UINT32_MAX);
    bool with_texts = read_flag(request, "return_documents", false);
    if (run_rows(request, rerank, "documents", &task))
        reply_with_ranking(request, &task, top, with_texts);
    free_scoring(&task);
}

/* ---- Choosing ---- */

static nb_status choose(nb_session *session, void *argument) {
    scoring *task = argument;
    return nb_choose(session, task->prompt, &task->choices, &task->scores);
}

/* It has the form of one to generate from. NULL if there is no memory. */
static const nb_prompt *read_prompt(exchange *request) {
    generation *run = new_generation(request, NULL);
    if (!run)
        return NULL;
    nb_prompt *prompt = run->prompts;
    bool raw = field_of(request, "prompt") != NULL;
    if (raw == (field_of(request, "messages") != NULL))
        refuse(request, MHD_HTTP_BAD_REQUEST, "messages", "give either messages or prompt");
    read_thinking(request, run);
    if (!raw) {
        read_messages(request, prompt);
        read_continuation(request, prompt);
        return prompt;
    }
    if (prompt->thinking == NB_THINKING_ON || prompt->template_arguments.length ||
        read_flag(request, "continue_final_message", false))
        refuse(request, MHD_HTTP_BAD_REQUEST, "prompt",
               "thinking, chat_template_kwargs and continue_final_message are for the chat template, so they "
               "need messages");
    *prompt = (nb_prompt){.size = sizeof *prompt, .text = read_text(request, "prompt")};
    return prompt;
}

void choose_route(exchange *request) {
    scoring task = {.prompt = read_prompt(request)};
    read_texts(request, "choices", &task);
    task.choices = (nb_choices){.size = sizeof(nb_choices),
                                .exact = read_flag(request, "exact", false),
                                .texts = task.texts,
                                .count = task.table.rows};
    if (run(request, choose, &task) && begin_reply(request))
        yyjson_mut_doc_set_root(request->reply, json_of_scores(request->reply, &task.choices, task.scores));
    free_scoring(&task);
}
