/* Gives each row of a table its result: makes its prompt, cuts it or notes its error, and runs the rows in
 * groups. */
#ifndef NB_ENGINE_SCORE_TABLE_H
#define NB_ENGINE_SCORE_TABLE_H

#include "engine/schedule/scoring.h"

typedef struct nb_table_job {
    nb_task task;
    const char *opening, *closing; /* as for nb_prompt_template_create */
    size_t values;                 /* in a result */

    /* Either the probabilities of the first `values` of these... */
    const nb_choices *labels;
    bool respell; /* as for nb_tokenize_choices */
    /* ...or what `convert` makes of the output at the prompt's end. */
    nb_scoring_plan plan;
    nb_status (*convert)(void *user, const float *output, float *values);
    void *user;
    nb_tokens ending;    /* ids after the text */
    uint32_t max_tokens; /* in such a prompt, as the model's max_seq_length; 0 for no limit */

    bool is_trial; /* its rows are not reported as progress */
    nb_buffer
        *first_prompt; /* unless NULL: if empty, it gets the ids that the first good row's labels follow */
} nb_table_job;

/* Checks the arguments that all calls on tables have, and reads the caller's struct. */
nb_status nb_read_table(nb_session *session, const nb_table *given, nb_row_result **results, nb_table *table);
nb_status nb_score_table(nb_session *session, const nb_table_job *job, const nb_table *table,
                         nb_row_result **results);

#endif
