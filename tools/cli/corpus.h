/* Tokenizes a text of any size in bounded memory. */
#ifndef NIBBLE_CLI_CORPUS_H
#define NIBBLE_CLI_CORPUS_H

#include "common/common.h"

typedef struct corpus {
    const char *name;
    const nb_tokenizer *tokenizer;
    const nb_tokenizer *reference; /* if set, it must give the ids the same meaning */
    uint64_t max_tokens;           /* reading stops soon after this many */
    /* Results: */
    FILE *ids; /* a temporary file of int32_t, for the caller to close */
    uint64_t tokens;
    int32_t bos; /* the first of them, or -1 if the model wants none */
} corpus;

/* Prints one line on failure. */
bool read_corpus(corpus *text, FILE *file);

#endif
