/* The kind of job that generates an answer: one run, which grows by each token that is picked.
 *
 * A constraint may force the tokens that follow a pick. They join the run with it, so that one step reads
 * them all, and their pieces are made before that step is collected. Where logprobs are wanted they take a
 * step each instead, which gives the same text. */
#ifndef NB_ENGINE_SCHEDULE_ANSWER_H
#define NB_ENGINE_SCHEDULE_ANSWER_H

#include "engine/generate/constraint.h"
#include "engine/generate/decoder.h"
#include "engine/generate/edits.h"
#include "engine/schedule/job.h"

enum { NB_MAX_FORCED_TOKENS = 32 };

typedef struct nb_answer {
    nb_job job; /* first, so that each is found from the other */
    nb_run run;
    nb_request request;          /* zeroed for a lone generation, which reads the decoder's piece itself */
    nb_generate_options options; /* but for what they point to */
    const nb_session *session;
    uint32_t vocabulary;
    nb_arena arena;
    nb_buffer ids;     /* the prompt and the answer so far, with room for the rest */
    size_t max_length; /* of those */
    nb_editor editor;
    nb_decoder decoder;

    nb_constraint *constraint; /* or NULL */
    uint32_t *mask;
    bool is_masked; /* the next pick */
    int32_t forced[NB_MAX_FORCED_TOKENS];
    size_t forced_count;
    size_t next_forced; /* the first of them that is not in `ids` */

    /* The outputs whose events have not been sent. */
    const nb_sample *unsent;
    size_t unsent_count;
    size_t unsent_position; /* of the first */
} nb_answer;

/* Of the session, only the model and the settings are read, and whether it is cancelled. An answer that has a
 * `request` sends it events, and frees itself after the last. */
nb_status nb_answer_create(const nb_session *session, const nb_prompt *prompt,
                           const nb_generate_options *options, const nb_request *request, nb_answer **answer);
/* If a forced token has no piece yet, makes it the decoder's, and returns true. */
bool nb_answer_decode_forced(nb_answer *answer);
void nb_answer_free(nb_job *job);

#endif
