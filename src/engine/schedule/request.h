/* One request of a batcher: its tokens, and the events that their logits give. */
#ifndef NB_ENGINE_SCHEDULE_REQUEST_H
#define NB_ENGINE_SCHEDULE_REQUEST_H

#include "engine/generate/decoder.h"
#include "engine/schedule/reuse.h"

#include <sys/queue.h>

typedef struct nb_pending {
    nb_request request;
    nb_arena arena;
    nb_decoder decoder;
    nb_buffer ids;    /* the prompt and the answer so far, with room for the rest */
    size_t rows_read; /* positions whose logits have been used, or are not needed */
    size_t cached_tokens;
    nb_origin *origin;

    /* The batcher's. */
    TAILQ_ENTRY(nb_pending) link;
    uint32_t sequence;
    bool has_run;
} nb_pending;

/* `sampler` lends its memory. */
nb_status nb_pending_create(const nb_session *session, const nb_sampler *sampler, const nb_prompt *prompt,
                            const nb_generate_options *options, const nb_request *request,
                            nb_pending **pending);
void nb_pending_free(nb_pending *pending);

/* How many of the largest logits its next row must have; 0 for all. */
uint32_t nb_pending_top(const nb_pending *pending);
/* Takes the logits of position `rows_read`, as nb_decoder_pick does, and sends their events. `spare` has room
 * for a whole row. */
nb_status nb_pending_read(nb_pending *pending, float *logits, const int32_t *top_ids, float *spare);

#endif
