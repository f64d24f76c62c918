/* The text that surrounds a table's cells. The chat template is run, and the text before the first cell is
 * tokenized, once for all rows. */
#ifndef NB_ENGINE_SCORE_PROMPT_TEMPLATE_H
#define NB_ENGINE_SCORE_PROMPT_TEMPLATE_H

#include "engine/score/suffix.h"

typedef struct nb_prompt_template {
    nb_task task;
    size_t columns;
    nb_prompt_text start; /* before the first cell */
    nb_marked_text end;   /* after the last */
    /* Which rows the chat template would not put between those two as they are. */
    enum { NB_RENDER_NONE, NB_RENDER_PADDED, NB_RENDER_ALL } rendered;
    nb_suffix_encoder suffixes;
    nb_marked_text message;
} nb_prompt_template;

/* `prompt_template` is zeroed; free it whether or not this succeeds. If they are given, `opening` and
 * `closing` take the place of the chat template. */
nb_status nb_prompt_template_create(nb_prompt_template *prompt_template, const nb_tokenizer *tokenizer,
                                    const nb_task *task, size_t columns, const char *opening,
                                    const char *closing);
void nb_prompt_template_free(nb_prompt_template *prompt_template);

/* Replaces the prompt's text by that of a row, whose cells are UTF-8. */
nb_status nb_prompt_template_write(nb_prompt_template *prompt_template, const nb_text *cells,
                                   nb_prompt_text *prompt);
/* As nb_prompt_encode, but quicker for a text that still starts as the template does. */
nb_status nb_prompt_template_encode(nb_prompt_template *prompt_template, nb_prompt_text *prompt);

#endif
