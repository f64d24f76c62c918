/* How each family writes calls to tools. The parser and the grammar of calls are both made from this table.
 *
 *   text  gap  open  head arguments tail  separator  head arguments tail  close
 *
 * In a head or a tail, NB_CALL_NAME and NB_CALL_ID stand for the tool's name and the call's id. What the
 * vocabulary has as a special token is that token, and the rest is text. */
#ifndef NB_TEXT_CALLS_FORMAT_H
#define NB_TEXT_CALLS_FORMAT_H

#include "text/tokenizer.h"

#define NB_CALL_NAME "\1"
#define NB_CALL_ID "\2"

enum { NB_CALL_ID_LENGTH = 9, NB_MAX_CALL_VARIANTS = 4 };

typedef enum nb_call_kind {
    NB_CALLS_GENERIC,
    NB_CALLS_HERMES,
    NB_CALLS_QWEN_XML,
    NB_CALLS_LLAMA3,
    NB_CALLS_HARMONY,
    NB_CALLS_GEMMA4,
    NB_CALLS_MISTRAL_LIST,
    NB_CALLS_MISTRAL_IDS,
    NB_CALLS_MISTRAL,
    NB_CALLS_PHI,
    NB_CALLS_GRANITE3,
} nb_call_kind;

typedef enum nb_argument_syntax {
    NB_ARGUMENTS_JSON,  /* {"city": "Oslo", "days": 2} */
    NB_ARGUMENTS_XML,   /* <parameter=city>\nOslo\n</parameter>\n</function> */
    NB_ARGUMENTS_GEMMA, /* {city:<|"|>Oslo<|"|>,days:2} */
} nb_argument_syntax;

#define NB_XML_KEY_OPEN "<parameter="
#define NB_XML_KEY_CLOSE ">\n"
#define NB_XML_VALUE_CLOSE "\n</parameter>"
#define NB_XML_CLOSE "</function>"
#define NB_GEMMA_QUOTE "<|\"|>"

/* Another way in which models start their first call. It stands for `open` and `head` together. */
typedef struct nb_call_variant {
    const char *marker, *rest;
} nb_call_variant;

typedef struct nb_call_format {
    nb_call_kind kind;
    nb_argument_syntax syntax;
    const char *gap; /* line breaks, written only after text */
    const char *open, *head, *tail, *close;
    const char *separator; /* NULL if a reply has one call at most */
    /* The start of `open` and `head` that shows a call to have begun. A marker that is bare JSON counts only
     * at the start of an answer. */
    const char *marker;
    nb_call_variant variants[NB_MAX_CALL_VARIANTS];
} nb_call_format;

/* Never NULL. */
const nb_call_format *nb_call_format_of(const nb_tokenizer *tokenizer);
/* Whether, in a prompt, a space stands between a call's special token and the text after it. */
bool nb_space_follows_marker(const nb_tokenizer *tokenizer);

/* What the template writes for values that are neither strings nor inside JSON. */
typedef struct nb_value_words {
    const char *true_word, *false_word, *null_word;
} nb_value_words;

nb_value_words nb_value_words_of(const nb_tokenizer *tokenizer);

#endif
