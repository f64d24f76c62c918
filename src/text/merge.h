/* Byte-pair merging of one word, for both kinds of vocabulary. */
#ifndef NB_TEXT_MERGE_H
#define NB_TEXT_MERGE_H

#include "text/vocabulary.h"

typedef struct nb_merge_rules {
    bool whole_words;  /* a word that is a token skips merging */
    int32_t unknown;   /* for a character that has no token and no byte tokens; -1 drops it */
    bool fuse_unknown; /* one `unknown` for a run of such characters */
} nb_merge_rules;

typedef struct nb_merger {
    const nb_vocabulary *vocabulary;
    nb_merge_rules rules;
    nb_buffer *ids;
    nb_buffer *spans;   /* unless NULL, gets an nb_token_span for each id: see spans.h */
    const char *origin; /* which those count from */
    uint32_t context;   /* unless 0, merging fails once the ids are sure to be well past it */
    nb_buffer scratch;  /* kept from word to word; the caller frees it */
} nb_merger;

/* Appends the word's ids. */
nb_status nb_merge_word(nb_merger *merger, nb_text word);

#endif
