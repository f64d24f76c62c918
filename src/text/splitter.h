/* The pre-tokenizer: patterns that cut text into the words inside which tokens merge. */
#ifndef NB_TEXT_SPLITTER_H
#define NB_TEXT_SPLITTER_H

#include "text/vocabulary.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum { NB_MAX_PATTERNS = 8 };

/* Each pattern cuts the pieces that the one before left. Matches and the gaps between them are pieces. */
typedef struct nb_splitter {
    pcre2_code *patterns[NB_MAX_PATTERNS];
    size_t count;
    bool whole_words; /* these two are the defaults that come with a GGUF name */
    bool adds_bos;
} nb_splitter;

/* Free the splitter whether or not this succeeds. */
nb_status nb_splitter_read(nb_splitter *splitter, const nb_metadata *metadata,
                           const nb_vocabulary *vocabulary);
/* For a pattern of our own, which is known to take linear time. */
nb_status nb_splitter_add(nb_splitter *splitter, nb_text pattern);
void nb_splitter_free(nb_splitter *splitter);

typedef nb_status nb_word_visitor(void *user, nb_text word);
/* `text` is valid UTF-8. No word is empty. */
nb_status nb_split(const nb_splitter *splitter, nb_text text, nb_word_visitor *visit, void *user);

#endif
