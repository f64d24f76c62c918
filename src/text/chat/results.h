/* Pairs the results of tools with their calls. */
#ifndef NB_TEXT_CHAT_RESULTS_H
#define NB_TEXT_CHAT_RESULTS_H

#include "text/chat/turns.h"

/* Gives each result the id and the name of its call, and puts the results that follow a turn in the order of
 * its calls, which is all that most templates show of the pairing. A result with no id is for the first call
 * that has none yet. Every call gets an id, and with `short_ids` one of nine letters and digits. */
nb_status nb_pair_results(nb_chat *chat, bool short_ids);
/* After that, makes each call a turn of its own, which its result follows. */
nb_status nb_separate_calls(nb_chat *chat);

#endif
