/* Forced tokens. The bytes that must come next are tokenized as a prompt would be. Their end is held back
 * from wherever a longer token could start, since the model is used to seeing that one. */
#include "grammar/masks.h"

#include "base/error.h"
#include "base/numbers.h"
#include "text/tokenizer.h"
#include "text/unicode.h"

enum { MAX_FORCED_BYTES = 256 };

/* The one byte that must come next, or -1. It moves `*rule` past that byte. */
static int forced_byte(nb_grammar *grammar, nb_rule *rule) {
    if (nb_rule_is(grammar, *rule, NB_NULLABLE))
        return -1;
    nb_byte_set left = *nb_first_bytes(grammar, *rule);
    nb_rule after = NB_RULE_NOTHING;
    int forced = -1;
    for (int byte; (byte = nb_set_pop(&left)) >= 0;) {
        nb_rule next = nb_derive(grammar, *rule, (uint8_t)byte, &(nb_byte_set){0});
        if (next == NB_RULE_NOTHING)
            continue;
        if (forced >= 0)
            return -1;
        forced = byte;
        after = next;
    }
    if (forced >= 0)
        *rule = after;
    return forced;
}

/* Tokens that must come next, as they are found. */
typedef struct forcing {
    nb_masker *masker;
    nb_rule state; /* after them */
    int32_t *tokens;
    size_t count, capacity;
} forcing;

static bool force_named(forcing *job) {
    nb_grammar *grammar = job->masker->grammar;
    nb_rule state = job->state;
    if (forced_byte(grammar, &state) != NB_TOKEN_MARK)
        return false;
    uint32_t token = 0;
    for (int i = 0; i < NB_TOKEN_CODE_BYTES - 1; i++) {
        int byte = forced_byte(grammar, &state);
        if (byte < 0)
            return false;
        token |= (uint32_t)byte << 8 * i;
    }
    if (nb_token_ends_turn(job->masker->tokenizer, (int32_t)token))
        return false;
    job->tokens[job->count++] = (int32_t)token;
    job->state = state;
    return true;
}

/* The bytes of `text` before the first place where a token could start and run past its end. */
static size_t settled_length(nb_masker *masker, nb_text text, nb_rule after) {
    size_t start = text.length - NB_MIN(text.length, nb_longest_token_bytes(masker->tokenizer));
    while (start < text.length && !nb_masker_extends(masker, nb_text_part(text, start, text.length), after))
        start++;
    return start;
}

/* Adds tokens while they spell the start of `text`. A tokenizer that normalizes may stray from it. */
static void add_tokens(forcing *job, const nb_buffer *ids, nb_text text) {
    nb_masker *masker = job->masker;
    for (size_t at = 0; at < ids->length && job->count < job->capacity; at += sizeof(int32_t)) {
        int32_t token;
        memcpy(&token, ids->data + at, sizeof token);
        nb_text bytes = nb_token_bytes(masker->tokenizer, token);
        if (!bytes.length || bytes.length > text.length || memcmp(bytes.data, text.data, bytes.length) != 0 ||
            nb_grammar_names(masker->grammar, token) || nb_token_ends_turn(masker->tokenizer, token))
            return;
        text = nb_text_part(text, bytes.length, text.length);
        job->tokens[job->count++] = token;
        job->state = nb_derive_text(masker->grammar, job->state, bytes);
    }
}

static nb_status force_text(forcing *job) {
    char bytes[MAX_FORCED_BYTES];
    nb_text text = {bytes, 0};
    nb_rule after = job->state;
    for (nb_rule next = after; text.length < MAX_FORCED_BYTES; after = next) {
        int byte = forced_byte(job->masker->grammar, &next);
        if (byte < 0 || byte == NB_TOKEN_MARK)
            break;
        bytes[text.length++] = (char)byte;
    }
    size_t settled = settled_length(job->masker, text, after), valid = 0;
    for (size_t length; valid < text.length && (length = nb_utf8_read(text, valid, &(uint32_t){0}));)
        valid += length;
    if (!settled || !valid)
        return NB_OK;
    nb_buffer ids = {0};
    nb_status status = nb_encode_continuation(job->masker->tokenizer, nb_text_part(text, 0, valid), &ids);
    if (status == NB_OK)
        add_tokens(job, &ids, nb_text_part(text, 0, settled));
    nb_buffer_free(&ids);
    return status;
}

nb_status nb_masker_forced(nb_masker *masker, nb_rule rule, int32_t *tokens, size_t capacity, size_t *count) {
    forcing job = {masker, rule, tokens, 0, capacity};
    do
        NB_TRY(force_text(&job));
    while (job.count < capacity && force_named(&job));
    *count = job.count;
    return nb_grammar_status(masker->grammar);
}
