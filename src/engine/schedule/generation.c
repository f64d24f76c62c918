/* A lone answer: one job, on a scheduler that has only sequence 0 of the caller's session. */
#include "engine/schedule/answer.h"
#include "engine/schedule/scheduler.h"
#include "engine/session/session.h"

#include <stdlib.h>

struct nb_generation {
    nb_scheduler *scheduler;
    nb_answer *answer;
    size_t pieces_given;
};

static nb_status start(nb_generation *generation, nb_session *session, const nb_prompt *prompt,
                       const nb_generate_options *options) {
    NB_TRY(nb_answer_create(session, prompt, options, NULL, &generation->answer));
    NB_TRY(nb_scheduler_create(session, 1, 0, &generation->scheduler));
    nb_run *run = &generation->answer->run;
    nb_scheduler_add(generation->scheduler, run);
    return nb_scheduler_read(generation->scheduler, run);
}

nb_status nb_generation_create(nb_session *session, const nb_prompt *prompt,
                               const nb_generate_options *options, nb_generation **generation) {
    NB_REQUIRE(session && generation, "session or generation is NULL");
    *generation = NULL;
    NB_TRY(nb_session_check_own(session));
    nb_session_begin_call(session);
    nb_generation *made = calloc(1, sizeof *made);
    if (!made)
        return NB_FAIL_MEMORY();
    nb_status status = start(made, session, prompt, options);
    if (status == NB_OK)
        *generation = made;
    else
        nb_generation_free(made);
    return status;
}

nb_status nb_generation_next(nb_generation *generation, const nb_piece **piece) {
    NB_REQUIRE(generation && piece, "generation or piece is NULL");
    const nb_job *job = &generation->answer->job;
    const nb_piece *next = &generation->answer->decoder.piece;
    while (next->generated_tokens == generation->pieces_given && !next->finish && job->runs)
        if (!nb_answer_decode_forced(generation->answer))
            nb_scheduler_step(generation->scheduler);
    if (next->generated_tokens == generation->pieces_given) {
        NB_TRY(nb_job_status(job));
        return NB_FAIL(NB_ERROR_ARGUMENT, "the generation has finished");
    }
    generation->pieces_given++;
    *piece = next;
    return NB_OK;
}

void nb_generation_free(nb_generation *generation) {
    if (!generation)
        return;
    nb_scheduler_free(generation->scheduler, NULL);
    if (generation->answer)
        nb_answer_free(&generation->answer->job);
    free(generation);
}
