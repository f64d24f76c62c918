/* The stages of a tokenizer.json around its vocabulary: normalizer, pre-tokenizer, post-processor. */
#ifndef NB_TEXT_CHECKPOINT_PIPELINE_H
#define NB_TEXT_CHECKPOINT_PIPELINE_H

#include "format/jansson_file.h"
#include "text/splitter.h"

typedef struct nb_pipeline {
    bool nfc;
    bool byte_level;
    bool marks_spaces; /* spaces become SentencePiece's mark */
    bool adds_space;
    bool space_if_missing;
    bool space_at_start;
    nb_text patterns[NB_MAX_PATTERNS]; /* these point into the JSON */
    size_t pattern_count;
    const json_t *bos; /* the id that the post-processor puts first, if any */
} nb_pipeline;

/* Refuses, by name, any stage or option that would change ids and that we lack. */
nb_status nb_pipeline_read(const json_t *tokenizer, nb_pipeline *pipeline);

#endif
