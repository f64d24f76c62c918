/* Embedding: a text's vector, from the last layer's state. */
#include "base/error.h"
#include "engine/score/table.h"
#include "engine/session/session.h"
#include "model/model.h"

#include <stdlib.h>

typedef struct last_norm {
    const nb_model *model;
    float *weights;
    bool has_weights;
    size_t width;
    float epsilon;
    bool to_unit_length;
} last_norm;

/* This waits for the first output, so that it comes between steps: another thread may be running them. */
static nb_status fetch_weights(last_norm *norm) {
    size_t bytes = norm->has_weights ? 0 : norm->width * sizeof(float);
    norm->has_weights = true;
    return nb_device_copy(norm->model->device, nb_host(norm->weights, bytes),
                          nb_on_device(norm->model->transformer.output_norm, bytes));
}

/* Scaling to length 1 undoes the norm's own scaling, which leaves its weights. */
static nb_status make_vector(void *user, const float *state, float *vector) {
    last_norm *norm = user;
    NB_TRY(fetch_weights(norm));
    double state_squares = 0, squares = 0;
    for (size_t i = 0; i < norm->width; i++) {
        double value = (double)state[i] * norm->weights[i];
        state_squares += (double)state[i] * state[i];
        squares += value * value;
    }
    if (!isfinite(squares))
        return NB_FAIL(NB_ERROR_FORMAT,
                       "the model gave a state that is not finite; are its weights damaged?");
    double divisor =
        sqrt(norm->to_unit_length ? squares : state_squares / (double)norm->width + norm->epsilon);
    double scale = divisor > 0 ? 1 / divisor : 0;
    for (size_t i = 0; i < norm->width; i++)
        vector[i] = (float)((double)state[i] * norm->weights[i] * scale);
    return NB_OK;
}

nb_status nb_embed(nb_session *session, const nb_table *texts, nb_row_result **results) {
    nb_table table;
    NB_TRY(nb_read_table(session, texts, results, &table));
    NB_REQUIRE(table.columns == 1, "texts are a table of one column, not %zu", table.columns);
    const nb_model *model = nb_session_model(session);
    const nb_pooling *pooling = &model->pooling;
    if (pooling->refusal)
        return NB_FAIL(pooling->is_missing ? NB_ERROR_NO_POOLING : NB_ERROR_UNSUPPORTED, "%s",
                       pooling->refusal);
    const nb_tokenizer *tokenizer;
    NB_TRY(nb_model_get_tokenizer(model, &tokenizer));
    int32_t end =
        pooling->end_token == NB_END_OF_TEXT_TOKEN ? nb_end_of_text_token(tokenizer) : pooling->end_token;
    if (end < 0 && pooling->end_token != NB_NO_END_TOKEN)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "the model has no end-of-text token to read a vector at");
    size_t width = model->info.width;
    last_norm norm = {.model = model,
                      .weights = malloc(width * sizeof(float)),
                      .width = width,
                      .epsilon = model->transformer.epsilon,
                      .to_unit_length = pooling->normalizes};
    if (!norm.weights)
        return NB_FAIL_MEMORY();
    const nb_text parts[2] = {nb_text_of(pooling->prompt), {"", 0}};
    nb_table_job job = {.task = {.parts = parts, .raw = true},
                        .values = width,
                        .plan = {.head = NB_HEAD_NONE, .width = width},
                        .convert = make_vector,
                        .user = &norm,
                        .ending = {&end, end >= 0},
                        .max_tokens = pooling->max_tokens};
    nb_status status = nb_score_table(session, &job, &table, results);
    free(norm.weights);
    return status;
}
