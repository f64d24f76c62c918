/* The text that surrounds a table's cells. The chat template is run, and the text before the first cell is
 * tokenized, once for all rows. */
#ifndef NB_ENGINE_SCORE_FRAME_H
#define NB_ENGINE_SCORE_FRAME_H

#include "engine/score/tail.h"

typedef struct nb_frame {
    nb_task task;
    size_t columns;
    nb_prompt_text start; /* before the first cell */
    nb_marked_text end;   /* after the last */
    /* Which rows the chat template would not put between those two as they are. */
    enum { NB_RENDER_NONE, NB_RENDER_PADDED, NB_RENDER_ALL } rendered;
    nb_tail tail;
    nb_marked_text message;
} nb_frame;

/* `frame` is zeroed; free it whether or not this succeeds. If they are given, `opening` and `closing` take
 * the place of the chat template. */
nb_status nb_frame_create(nb_frame *frame, const nb_tokenizer *tokenizer, const nb_task *task, size_t columns,
                          const char *opening, const char *closing);
void nb_frame_free(nb_frame *frame);

/* Replaces the prompt's text by that of a row, whose cells are UTF-8. */
nb_status nb_frame_write(nb_frame *frame, const nb_text *cells, nb_prompt_text *prompt);
/* As nb_prompt_encode, but quicker for a text that still starts as the frame does. */
nb_status nb_frame_encode(nb_frame *frame, nb_prompt_text *prompt);

#endif
