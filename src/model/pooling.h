/* How a model's files say to make one vector of a text. */
#ifndef NB_MODEL_POOLING_H
#define NB_MODEL_POOLING_H

#include "model/load/loader.h"

/* What GGUF's "pooling_type" cannot say. */
#define NB_KEY_POOLING_REFUSAL "nibble.pooling.refusal" /* why the model cannot embed */
#define NB_KEY_POOLING_NORMALIZES "nibble.pooling.normalize"
#define NB_KEY_POOLING_PROMPT "nibble.pooling.prompt"
#define NB_KEY_POOLING_MAX_TOKENS "nibble.pooling.max_seq_length"
#define NB_KEY_POOLING_ADDS_END "nibble.pooling.add_end_token"

enum { NB_NO_END_TOKEN = -1, NB_END_OF_TEXT_TOKEN = -2 };

typedef struct nb_pooling {
    const char *refusal; /* NULL if the model can embed, from the state at its last token */
    bool is_missing;     /* the refusal is that its files give none, which the caller may mend */
    bool normalizes;
    const char *prompt;  /* goes before each text */
    int32_t end_token;   /* goes after it: an id, or one of the above */
    uint32_t max_tokens; /* of all three; 0 for no limit but the context */
} nb_pooling;

/* Checks nb_model_options.pooling. */
nb_status nb_pooling_check_name(const char *name);
/* With `last`, the caller has chosen that pooling over the model's own. Fails only for lack of memory: any
 * other fault becomes the refusal. */
nb_status nb_pooling_read(const nb_loader *loader, bool last, nb_arena *arena, nb_pooling *pooling);

#endif
