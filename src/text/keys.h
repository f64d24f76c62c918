/* The metadata keys of a tokenizer. The "nibble" ones say what GGUF's own cannot. */
#ifndef NB_TEXT_KEYS_H
#define NB_TEXT_KEYS_H

/* "gpt2" is byte-level; "llama" is SentencePiece-style; "gemma4" is that with a list of merges. */
#define NB_KEY_KIND "tokenizer.ggml.model"
#define NB_KEY_PRE_TOKENIZER "tokenizer.ggml.pre"
#define NB_KEY_TOKENS "tokenizer.ggml.tokens"
#define NB_KEY_TOKEN_TYPES "tokenizer.ggml.token_type"
#define NB_KEY_SCORES "tokenizer.ggml.scores"
#define NB_KEY_MERGES "tokenizer.ggml.merges"
#define NB_KEY_BOS "tokenizer.ggml.bos_token_id"
#define NB_KEY_EOS "tokenizer.ggml.eos_token_id"
#define NB_KEY_EOS_LIST "tokenizer.ggml.eos_token_ids" /* Ollama's */
#define NB_KEY_EOT "tokenizer.ggml.eot_token_id"
#define NB_KEY_EOM "tokenizer.ggml.eom_token_id"
#define NB_KEY_UNKNOWN "tokenizer.ggml.unknown_token_id"
#define NB_KEY_PADDING "tokenizer.ggml.padding_token_id"
#define NB_KEY_ADD_BOS "tokenizer.ggml.add_bos_token"
#define NB_KEY_ADD_SPACE "tokenizer.ggml.add_space_prefix"
#define NB_KEY_CHAT_TEMPLATE "tokenizer.chat_template"
#define NB_KEY_TOOL_TEMPLATE "tokenizer.chat_template.tool_use"

#define NB_KEY_REFUSAL "tokenizer.nibble.refusal"   /* why a checkpoint's tokenizer cannot be used */
#define NB_KEY_PATTERNS "tokenizer.nibble.patterns" /* for a pre-tokenizer that has no GGUF name */
#define NB_KEY_NFC "tokenizer.nibble.nfc"
#define NB_KEY_RANKED "tokenizer.nibble.ranked"           /* merge by the list of merges, not by scores */
#define NB_KEY_WHOLE_WORDS "tokenizer.nibble.whole_words" /* a word that is a token skips merging */
#define NB_KEY_SPACE_IF_MISSING "tokenizer.nibble.space_if_missing" /* no prefix before a space */
#define NB_KEY_SPACE_AT_START "tokenizer.nibble.space_at_start"     /* no prefix after a special token */
#define NB_KEY_DROP_UNKNOWN "tokenizer.nibble.drop_unknown"
#define NB_KEY_FUSE_UNKNOWN "tokenizer.nibble.fuse_unknown"
#define NB_KEY_TOKEN_FLAGS "tokenizer.nibble.strips" /* for each token, nb_token_flag bits */
#define NB_KEY_ADDED "tokenizer.nibble.added_ids"    /* user-defined, whatever their type says */
#define NB_KEY_END_TOKENS "tokenizer.nibble.end_ids" /* more tokens that end a turn */
/* The chat template's variables that hold tokens: a name, its text, the next name, and so on. */
#define NB_KEY_TEMPLATE_TOKENS "tokenizer.nibble.template_tokens"
/* Whether each added token that the template spells is NB_TOKEN_GUARDED. */
#define NB_KEY_GUARD_TEMPLATE "tokenizer.nibble.guard_template"

/* GGUF's numbers. */
typedef enum nb_token_type {
    NB_TOKEN_NORMAL = 1,
    NB_TOKEN_UNKNOWN,
    NB_TOKEN_CONTROL,
    NB_TOKEN_USER_DEFINED,
    NB_TOKEN_UNUSED,
    NB_TOKEN_BYTE,
} nb_token_type;

/* How a special token is found in text. */
typedef enum nb_token_flag {
    NB_TOKEN_STRIPS_LEFT = 1, /* it swallows the white space beside it */
    NB_TOKEN_STRIPS_RIGHT = 2,
    NB_TOKEN_NORMALIZED = 4, /* in what the other tokens leave, once that is normalized */
    NB_TOKEN_GUARDED = 8,    /* never in a message, though it is no control token */
    NB_ALL_TOKEN_FLAGS = 15,
} nb_token_flag;

enum { NB_MAX_TOKENS = 1 << 22, NB_MAX_TEMPLATE_TOKENS = 256 };

#define NB_END_OF_TEXT "<|endoftext|>"
#define NB_SPACE_MARK "\u2581" /* SentencePiece's spelling of a space */

#endif
