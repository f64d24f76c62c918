/* What generating and scoring need to know about a session. */
#ifndef NB_ENGINE_SESSION_SESSION_H
#define NB_ENGINE_SESSION_SESSION_H

#include "model/transformer.h"
#include "nibble/engine.h"

/* As nb_session_run, but the batch's `logits` get the values of `head`. */
nb_status nb_session_read(nb_session *session, const nb_batch *given, nb_head head);
/* As nb_session_run, with a draw for each output, or NULL. With `top`, a row's first token is the drawn one,
 * if its draw asks for that. Whole rows are left for the caller to draw from. */
nb_status nb_session_draw(nb_session *session, const nb_batch *given, const nb_draw *draws);
/* Empties all sequences but 0. */
void nb_session_clear_others(nb_session *session);
/* Fails if the session's progress callback cancels. */
nb_status nb_session_report(const nb_session *session, const char *stage, uint64_t done, uint64_t total);

const nb_model *nb_session_model(const nb_session *session);
uint32_t nb_session_vocabulary(const nb_session *session);
/* With the defaults filled in. */
const nb_session_options *nb_session_settings(const nb_session *session);
/* How many tokens at the start of a sequence equal those of `tokens`, in whole pages if the settings say so.
 */
size_t nb_session_common_prefix(const nb_session *session, uint32_t index, const int32_t *tokens,
                                size_t count);
/* How many tokens of a sequence have pages, and so will not run again. */
size_t nb_session_cached(const nb_session *session, uint32_t index);
/* Fails if an id is outside the vocabulary. `name` is what the message calls one. */
nb_status nb_session_check_ids(const nb_session *session, const int32_t *ids, size_t count, const char *name);
size_t nb_session_free_pages(const nb_session *session);
/* Where the hash of the last task that passed nb_check_label_mass is kept. */
uint64_t *nb_session_passed_task(nb_session *session);

#endif
