/* The kind of job that generates an answer: one run, which grows by each token that is picked. */
#ifndef NB_ENGINE_SCHEDULE_ANSWER_H
#define NB_ENGINE_SCHEDULE_ANSWER_H

#include "engine/generate/decoder.h"
#include "engine/generate/edits.h"
#include "engine/schedule/job.h"

typedef struct nb_answer {
    nb_job job; /* first, so that each is found from the other */
    nb_run run;
    nb_request request;          /* zeroed for a lone generation, which reads the decoder's piece itself */
    nb_generate_options options; /* but for the stop strings */
    uint32_t vocabulary;
    nb_arena arena;
    nb_buffer ids; /* the prompt and the answer so far, with room for the rest */
    nb_editor editor;
    nb_decoder decoder;

    /* The outputs whose events have not been sent. */
    const nb_sample *unsent;
    size_t unsent_count;
    size_t unsent_position; /* of the first */
} nb_answer;

/* Of the session, only the model and the settings are read. An answer that has a `request` sends it events,
 * and frees itself after the last. */
nb_status nb_answer_create(const nb_session *session, const nb_prompt *prompt,
                           const nb_generate_options *options, const nb_request *request, nb_answer **answer);
void nb_answer_free(nb_job *job);

#endif
