/* Classifying and reranking: the prompt of each, and what it reads of the model. */
#include "base/error.h"
#include "engine/score/choice_tokens.h"
#include "engine/score/label_mass.h"
#include "engine/score/table.h"
#include "engine/session/session.h"
#include "model/model.h"
#include "text/unicode.h"

#include <stdlib.h>

nb_status nb_classify(nb_session *session, const nb_task *task, const nb_choices *labels,
                      const nb_table *given, nb_row_result **results) {
    nb_table table;
    nb_choices choices;
    NB_TRY(nb_read_table(session, given, results, &table));
    NB_TRY(nb_read_choices(labels, &choices));
    nb_table_job job = {.values = choices.count, .labels = &choices, .respell = true};
    NB_TRY(nb_read_sized(&job.task, sizeof job.task, task, "task"));
    NB_REQUIRE(job.task.parts, "the prompt's parts are NULL");
    NB_TRY(nb_check_label_mass(session, &job, &table));
    return nb_score_table(session, &job, &table, results);
}

/* ---- Reranking ---- */

/* Qwen3-Reranker was trained on exactly these words, which its files do not hold. */
#define WEB_SEARCH "Given a web search query, retrieve relevant passages that answer the query"
#define QWEN_OPENING                                                                                         \
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "      \
    "Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n"
#define QWEN_CLOSING "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"

typedef struct wording {
    const char *opening, *closing; /* NULL for the chat template */
    const char *before_instruction, *before_query, *before_passage, *after_passage;
    const char *yes, *no;
} wording;

static const wording qwen = {
    QWEN_OPENING, QWEN_CLOSING, "<Instruct>: ", "\n<Query>: ", "\n<Document>: ", "", "yes", "no"};
static const wording plain = {NULL,
                              NULL,
                              "Task: ",
                              "\n\nQuery: ",
                              "\n\nPassage: ",
                              "\n\nIs the passage what the task asks for? Answer Yes or No.",
                              "Yes",
                              "No"};

static nb_status yes_against_no(void *user, const float *logits, float *probability) {
    (void)user;
    NB_TRY(nb_check_logits(logits, 2));
    *probability = (float)(1 / (1 + exp((double)logits[1] - logits[0])));
    return NB_OK;
}

static nb_status rerank(nb_session *session, nb_text query, nb_text instruction, const nb_table *table,
                        nb_buffer *start, nb_row_result **results) {
    const nb_model *model = nb_session_model(session);
    const nb_tokenizer *tokenizer;
    NB_TRY(nb_model_get_tokenizer(model, &tokenizer));
    /* Nothing tells the reranker from a Qwen3 that chats, and its prompt suits both. */
    bool is_qwen =
        strcmp(model->info.architecture, "qwen3") == 0 && nb_find_special(tokenizer, "<|im_start|>") >= 0;
    const wording *words = is_qwen ? &qwen : &plain;
    const nb_text pieces[] = {nb_text_of(words->before_instruction),
                              nb_is_blank(instruction) ? nb_text_of(WEB_SEARCH) : instruction,
                              nb_text_of(words->before_query), query, nb_text_of(words->before_passage)};
    for (size_t i = 0; i < NB_COUNT(pieces); i++)
        NB_TRY(nb_buffer_append(start, pieces[i].data, pieces[i].length));
    const nb_text parts[] = {nb_buffer_text(start), nb_text_of(words->after_passage)};
    const nb_text answers[] = {nb_text_of(words->yes), nb_text_of(words->no)};
    nb_choices labels = {.texts = answers, .count = 2};
    nb_table_job job = {.task = {.parts = parts},
                        .opening = words->opening,
                        .closing = words->closing,
                        .values = 1,
                        .labels = model->transformer.head == NB_HEAD_YES_NO ? NULL : &labels,
                        .plan = {.head = NB_HEAD_YES_NO, .width = 2},
                        .convert = yes_against_no};
    return nb_score_table(session, &job, table, results);
}

nb_status nb_rerank(nb_session *session, nb_text query, nb_text instruction, const nb_table *passages,
                    nb_row_result **results) {
    nb_table table;
    NB_TRY(nb_read_table(session, passages, results, &table));
    NB_REQUIRE(table.columns == 1, "passages are a table of one column, not %zu", table.columns);
    NB_REQUIRE(query.data && !nb_is_blank(query), "the query is empty");
    NB_REQUIRE(instruction.data || !instruction.length, "the instruction is NULL");
    nb_buffer start = {0};
    nb_status status =
        rerank(session, nb_without_bom(query), nb_without_bom(instruction), &table, &start, results);
    nb_buffer_free(&start);
    return status;
}
