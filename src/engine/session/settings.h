/* Fills in a session's options from its model's plan, and checks them. */
#ifndef NB_ENGINE_SESSION_SETTINGS_H
#define NB_ENGINE_SESSION_SETTINGS_H

#include "engine/session/capacity.h"
#include "model/model.h"

enum { NB_MAX_SEQUENCES = 4096, NB_MAX_CONTEXT = 1 << 22, NB_MAX_CACHE_TOKENS = 1 << 28 };

/* `scorers` are as for nb_session_create_for_batcher. They are not added to the settings' sequences. */
nb_status nb_settle_session(const nb_model *model, nb_session_options *settings, uint32_t scorers,
                            nb_capacity *room);

#endif
