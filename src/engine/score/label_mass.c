#include "engine/score/label_mass.h"

#include "base/error.h"
#include "text/unicode.h"

#include <stdio.h>
#include <string.h>

#define DEFAULT_MIN_MASS 0.001

enum { SHOWN_TOKENS = 8 };

/* ---- Knowing a task again ---- */

/* FNV-1a. The length goes in too, so that neighbouring texts cannot trade bytes. */
static uint64_t hash_text(uint64_t hash, nb_text text) {
    const uint64_t prime = 0x100000001b3;
    for (size_t i = 0; text.data && i < text.length; i++)
        hash = (hash ^ (uint8_t)text.data[i]) * prime;
    return (hash ^ text.length) * prime;
}

static uint64_t hash_task(const nb_table_job *job, size_t columns) {
    char settings[80];
    snprintf(settings, sizeof settings, "%a %d %zu", job->task.min_mass, job->task.raw, columns);
    uint64_t hash = hash_text(0xcbf29ce484222325, nb_text_of(settings));
    hash = hash_text(hash, job->task.system);
    for (size_t i = 0; i <= columns; i++)
        hash = hash_text(hash, job->task.parts[i]);
    for (size_t i = 0; i < job->labels->count; i++)
        hash = hash_text(hash, job->labels->texts[i]);
    return hash;
}

/* ---- The message ---- */

/* Extends `ids` greedily. */
static nb_status refuse(nb_session *session, nb_buffer *ids, double mean, size_t rows, double min_mass) {
    const nb_tokenizer *tokenizer;
    NB_TRY(nb_model_get_tokenizer(nb_session_model(session), &tokenizer));
    size_t prompt_tokens = nb_id_count(ids);
    size_t end = NB_MIN(prompt_tokens + SHOWN_TOKENS, (size_t)nb_session_settings(session)->context + 1);
    while (nb_id_count(ids) < end) {
        int32_t token;
        NB_TRY(nb_likeliest_after(session, nb_tokens_of(ids), &token));
        if ((uint32_t)token >= nb_tokenizer_size(tokenizer) || nb_token_ends_turn(tokenizer, token))
            break;
        NB_TRY(nb_buffer_append(ids, &token, sizeof token));
    }
    char *said;
    NB_TRY(
        nb_detokenize(tokenizer, nb_ids(ids) + prompt_tokens, nb_id_count(ids) - prompt_tokens, &said, NULL));
    char where[32] = "row";
    if (rows > 1)
        snprintf(where, sizeof where, "%zu rows", rows);
    nb_set_error("the model would not say these labels: they have %.2g of its probability on the first %s, "
                 "under the minimum mass of %g. Its first answer would start \"%.200s\". Use its words as "
                 "labels, or name yours in the prompt",
                 mean, where, min_mass, said ? said : "");
    nb_free(said);
    return NB_ERROR_LOW_MASS;
}

/* ---- Measuring ---- */

typedef struct sample {
    size_t rows; /* that could be scored */
    double mass; /* their sum */
    nb_buffer first_prompt;
} sample;

/* Stops once the sum is `enough`. Fitting labels get there with the first row, so that goes alone. */
static nb_status measure(nb_session *session, const nb_table_job *job, const nb_table *table, double enough,
                         sample *seen) {
    nb_choices labels = *job->labels;
    labels.exact = true;
    nb_table_job trial = *job;
    trial.labels = &labels;
    trial.is_trial = true;
    trial.first_prompt = &seen->first_prompt;
    for (size_t next = 0; next < table->rows && seen->rows < NB_MASS_CHECK_ROWS && seen->mass < enough;) {
        nb_table some = *table;
        some.cells += next * table->columns;
        /* After many rows that fail, longer strides keep the number of calls small. */
        size_t stride = next == 0 ? 1 : NB_MAX(NB_MASS_CHECK_ROWS - seen->rows, next - seen->rows);
        some.rows = NB_MIN(stride, table->rows - next);
        nb_row_result *results;
        NB_TRY(nb_score_table(session, &trial, &some, &results));
        for (size_t i = 0; i < some.rows && seen->rows < NB_MASS_CHECK_ROWS; i++) {
            if (results[i].status == NB_OK) {
                seen->rows++;
                seen->mass += results[i].mass;
            }
        }
        nb_free(results);
        next += some.rows;
    }
    return NB_OK;
}

nb_status nb_check_label_mass(nb_session *session, const nb_table_job *job, const nb_table *table) {
    double min_mass = job->task.min_mass == 0 ? DEFAULT_MIN_MASS : job->task.min_mass;
    NB_REQUIRE(min_mass <= 1, "the minimum mass is a probability, so it cannot be %g", min_mass);
    uint64_t task = hash_task(job, table->columns);
    uint64_t *passed = &nb_session_notes_of(session)->passed_task;
    if (min_mass < 0 || task == *passed)
        return NB_OK;

    sample seen = {0};
    nb_status status = measure(session, job, table, min_mass * NB_MASS_CHECK_ROWS, &seen);
    if (status == NB_OK && seen.rows > 0) {
        double mean = seen.mass / (double)seen.rows;
        if (mean < min_mass)
            status = refuse(session, &seen.first_prompt, mean, seen.rows, min_mass);
        else
            *passed = task;
    }
    nb_buffer_free(&seen.first_prompt);
    return status;
}
