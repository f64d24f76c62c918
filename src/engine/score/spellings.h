/* The ways in which a model may write a label. */
#ifndef NB_ENGINE_SCORE_SPELLINGS_H
#define NB_ENGINE_SCORE_SPELLINGS_H

#include "base/buffer.h"
#include "nibble/engine.h"

/* How a spelling differs from its label, as bits. */
enum {
    NB_OTHER_CASE = 1,  /* of the first letter */
    NB_OTHER_SPACE = 2, /* a leading space is added, or taken away */
    NB_SPELLINGS = 4,
};

/* Replaces `spelling`, which is left empty if the label has none of that kind. The label is UTF-8. */
nb_status nb_respell(nb_text label, unsigned differences, nb_buffer *spelling);

#endif
