/* The stages of a tokenizer.json around its vocabulary: normalizer, pre-tokenizer, post-processor, decoder.
 */
#ifndef NB_TEXT_CHECKPOINT_PIPELINE_H
#define NB_TEXT_CHECKPOINT_PIPELINE_H

#include "text/checkpoint_files.h"
#include "text/splitter.h"

typedef struct nb_pipeline {
    bool nfc;
    bool byte_level;
    bool marks_spaces; /* spaces become SentencePiece's mark */
    bool normalizer_marks_spaces;
    bool has_own_split;
    bool adds_space;
    bool space_if_missing;
    bool space_at_start;
    nb_text patterns[NB_MAX_PATTERNS]; /* these point into the JSON */
    size_t pattern_count;
    yyjson_val *bos; /* the id that the post-processor puts first, if any */
} nb_pipeline;

/* Applies the settings that override the file. Refuses, by name, any stage or option that we lack. */
nb_status nb_pipeline_read(const nb_tokenizer_files *files, nb_pipeline *pipeline);

#endif
