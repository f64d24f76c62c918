/* Where a model's reasoning ends and its answer stands. Four formats are known, each by its tokens:
 *
 *   <think>reasoning</think>answer
 *   [THINK]reasoning[/THINK]answer
 *   <|channel>thought\nreasoning<channel|>answer
 *   <|channel|>analysis<|message|>reasoning<|end|><|start|>assistant<|channel|>final<|message|>answer
 *
 * The last three are Mistral's, Gemma 4's and Harmony. Only tokens are markers, never text that spells one.
 */
#ifndef NB_TEXT_REASONING_H
#define NB_TEXT_REASONING_H

#include "text/tokenizer.h"

typedef enum nb_reply_format {
    NB_REPLY_THINK,
    NB_REPLY_MISTRAL,
    NB_REPLY_GEMMA,
    NB_REPLY_HARMONY
} nb_reply_format;
typedef enum nb_reply_part { NB_PART_ANSWER, NB_PART_REASONING, NB_PART_HEADER } nb_reply_part;

#define NB_HARMONY_ROLE "assistant"
enum { NB_BREAKS_AFTER_THINK = 2 };

/* Reads a reply, a token at a time. To a zeroed one everything is the answer. */
typedef struct nb_reply {
    bool splits;
    nb_reply_format format;
    int32_t open, close, start, message; /* the markers; -1 for those that the format lacks */
    nb_reply_part part;
    size_t breaks;      /* how many line breaks may yet be dropped at the start of the part */
    bool keeps_breaks;  /* of the answer, but for those that NB_BREAKS_AFTER_THINK counts */
    bool has_preambles; /* Harmony's commentary is for the user, as it is beside tools */
    bool has_answer, has_reasoning;
    bool in_name;     /* of a Harmony channel */
    char channel[12]; /* the name's start, enough to tell "final" and "commentary" */
} nb_reply;

nb_reply_format nb_reply_format_of(const nb_tokenizer *tokenizer);

/* Prepares to read what follows a rendered chat. */
nb_reply nb_reply_after(const nb_tokenizer *tokenizer, const nb_marked_text *chat);
/* Moves to the part that a token belongs to, and returns what it adds there of its `bytes`. */
nb_text nb_reply_read(nb_reply *reply, int32_t token, nb_text bytes);
/* Whether the model is reasoning, or has yet to reach its answer. */
bool nb_reply_is_reasoning(const nb_reply *reply);

/* Whether the model is one that opens its own reasoning, and the chat has not closed that already. */
bool nb_may_open_reasoning(const nb_tokenizer *tokenizer, const nb_marked_text *chat);

/* Makes a chat that ends in reasoning or in a header go on to where the answer stands. */
nb_status nb_close_reasoning(const nb_tokenizer *tokenizer, nb_marked_text *chat);
/* Appends a block of reasoning with nothing in it. */
nb_status nb_add_empty_reasoning(const nb_tokenizer *tokenizer, nb_marked_text *chat);
/* Finishes a chat that was rendered with thinking on or off, for a template that does not see to that itself.
 * Fails if the model is asked to think and cannot. */
nb_status nb_enforce_thinking(const nb_tokenizer *tokenizer, bool on, bool has_switch, nb_marked_text *chat);

#endif
