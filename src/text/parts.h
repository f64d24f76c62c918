/* What a tokenizer is made of, for the files of this folder. */
#ifndef NB_TEXT_PARTS_H
#define NB_TEXT_PARTS_H

#include "text/merge.h"
#include "text/specials.h"
#include "text/splitter.h"
#include "text/tokenizer.h"

typedef struct nb_template_token {
    const char *variable;
    nb_text text;
} nb_template_token;

struct nb_tokenizer {
    nb_arena arena;
    nb_vocabulary vocabulary;
    nb_specials specials;
    nb_splitter splitter;
    nb_merge_rules rules;
    bool nfc;
    bool adds_space;
    bool space_if_missing;
    bool space_at_start;
    bool one_space_after_special; /* space_if_missing, but only there */
    bool adds_bos;
    int32_t bos; /* these five are -1 if the model has none */
    int32_t eos;
    int32_t unknown;
    int32_t padding;
    nb_text chat_template; /* a NUL follows each of these two */
    nb_text tool_template; /* for a chat with tools; most often the same */
    nb_template_token *template_tokens;
    size_t template_token_count;
    nb_arena *tries; /* see nb_tokenizer_tries_slot */
};

#endif
