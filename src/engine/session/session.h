/* What the rest of the engine needs of a session.
 *
 * A sequence may hold more tokens than have run. A step runs the next of those in each of its sequences: it
 * is submitted, which on a GPU returns at once, and collected later. */
#ifndef NB_ENGINE_SESSION_SESSION_H
#define NB_ENGINE_SESSION_SESSION_H

#include "engine/session/pages.h"
#include "engine/session/settings.h"

/* As nb_session_create, with `scorers` further sequences, which share the cache that the others need. Unless
 * that is 0, a step is made long enough for a token of each answer to leave half of it. */
nb_status nb_session_create_for_batcher(const nb_model *model, const nb_session_options *given,
                                        uint32_t scorers, nb_session **result);

/* A session with the other's model and settings, but no memory of its own, for scoring calls that run in the
 * other's steps. NULL if there is no memory. */
nb_session *nb_session_create_stand_in(const nb_session *session);

const nb_model *nb_session_model(const nb_session *session);
uint32_t nb_session_vocabulary(const nb_session *session);
/* With the defaults filled in, and the scorers counted. */
const nb_session_options *nb_session_settings(const nb_session *session);
/* Fails if an id is outside the vocabulary. `name` is what the message calls one. */
nb_status nb_session_check_ids(const nb_session *session, const int32_t *ids, size_t count, const char *name);
/* Fails if the model lacks the head. */
nb_status nb_session_check_head(const nb_session *session, nb_head head);
/* Each public call that runs steps starts with this, so that an earlier nb_session_cancel does not end it. */
void nb_session_begin_call(nb_session *session);
bool nb_session_is_cancelled(const nb_session *session);
/* Fails if the call is cancelled, or the session's progress callback cancels it. */
nb_status nb_session_report(const nb_session *session, const char *stage, uint64_t done, uint64_t total);

/* What the layers above keep in a session. */
typedef struct nb_session_notes {
    struct nb_scheduler *scheduler; /* these three are for a session that a batcher has lent */
    struct nb_origin *origin;
    nb_loan loan;
    uint64_t passed_task; /* the hash of the last task that passed nb_check_label_mass */
} nb_session_notes;

nb_session_notes *nb_session_notes_of(nb_session *session);
/* Fails for NULL, and for a batcher's session. */
nb_status nb_session_check_own(const nb_session *session);

nb_sequence *nb_session_sequence(nb_session *session, uint32_t index);
nb_pages *nb_session_pages(nb_session *session);
/* Room for an input for each sequence. */
nb_step_input *nb_session_spare_inputs(nb_session *session);
/* Fails with NB_ERROR_CACHE_FULL if too few pages are free. */
nb_status nb_session_check_pages(nb_session *session, const nb_step_input *inputs, size_t count);

/* After a failure of either, the step's tokens may have pages that hold nothing: rewind them. */
nb_status nb_session_submit(nb_session *session, const nb_step_plan *plan);
nb_status nb_session_collect(nb_session *session);

#endif
