/* Text to ids: find the special tokens, then normalise, split and merge what lies between them. */
#include "base/error.h"
#include "text/parts.h"
#include "text/unicode.h"

#include <string.h>

/* Even after NFC has tripled it, a word's offsets fit 32 bits. */
enum { MAX_TEXT_MIB = 256 };
/* Up to this length a text is quick to encode, and one that does not fit is told its exact count. */
enum { SHORT_TEXT_BYTES = 256 << 10 };

typedef struct encoding {
    const nb_tokenizer *tokenizer;
    nb_merger merger;
    nb_buffer normal; /* the stretch of text in hand, in NFC */
    nb_buffer spaced; /* the piece of that in hand, after a spare space */
} encoding;

nb_status nb_marked_text_append(nb_marked_text *marked, nb_text text, nb_mark mark) {
    if (text.length > ((size_t)MAX_TEXT_MIB << 20) - marked->text.length)
        return NB_FAIL(NB_ERROR_LIMIT, "the text is longer than %d MiB", MAX_TEXT_MIB);
    nb_buffer *marks = &marked->is_literal;
    NB_TRY(nb_buffer_reserve(marks, text.length));
    NB_TRY(nb_buffer_append(&marked->text, text.data, text.length));
    memset(marks->data + marks->length, (int)mark, text.length);
    marks->length += text.length;
    return NB_OK;
}

nb_status nb_marked_text_copy(nb_marked_text *marked, const nb_marked_text *from, size_t start, size_t end) {
    NB_TRY(
        nb_marked_text_append(marked, nb_text_part(nb_buffer_text(&from->text), start, end), NB_MARK_NONE));
    memcpy(marked->is_literal.data + marked->is_literal.length - (end - start),
           nb_buffer_text(&from->is_literal).data + start, end - start);
    return NB_OK;
}

void nb_marked_text_cut(nb_marked_text *marked, size_t length) {
    marked->text.length = marked->is_literal.length = length;
}

size_t nb_marked_find_own(const nb_marked_text *marked, nb_text part, size_t start) {
    for (size_t at = start; at + part.length <= marked->text.length; at++) {
        size_t same = 0;
        while (same < part.length && marked->text.data[at + same] == part.data[same] &&
               !marked->is_literal.data[at + same])
            same++;
        if (same == part.length)
            return at;
    }
    return marked->text.length;
}

size_t nb_marked_length_without(const nb_marked_text *marked, char trailing) {
    size_t length = marked->text.length;
    while (length > 0 && marked->text.data[length - 1] == trailing)
        length--;
    return length;
}

void nb_marked_text_free(nb_marked_text *marked) {
    nb_buffer_free(&marked->text);
    nb_buffer_free(&marked->is_literal);
}

static nb_status merge_word(void *merger, nb_text word) {
    return nb_merge_word(merger, word);
}

typedef nb_status stretch_encoder(encoding *job, nb_text text, bool at_start);

static nb_status encode_words(encoding *job, nb_text text, bool at_start) {
    if (!text.length)
        return NB_OK;
    const nb_tokenizer *tokenizer = job->tokenizer;
    nb_buffer *spaced = &job->spaced;
    spaced->length = 0;
    NB_TRY(nb_buffer_append(spaced, " ", 1));
    NB_TRY(nb_buffer_append(spaced, text.data, text.length));
    if (!tokenizer->vocabulary.byte_level) /* SentencePiece cannot tell its mark from a space */
        spaced->length = nb_replace_by_byte(spaced->data, spaced->length, NB_SPACE_MARK, ' ');
    bool wants_space = tokenizer->adds_space && (at_start || !tokenizer->space_at_start);
    bool one_will_do = tokenizer->space_if_missing || (tokenizer->one_space_after_special && !at_start);
    bool has_own_space = one_will_do && spaced->data[1] == ' ';
    size_t first = wants_space && !has_own_space ? 0 : 1;
    nb_text words = nb_text_part(nb_buffer_text(spaced), first, spaced->length);
    return nb_split(&tokenizer->splitter, words, merge_word, &job->merger);
}

/* Emits the special tokens of one pass, and gives what lies between them to `encode_rest`. */
static nb_status encode_specials(encoding *job, nb_match_pass pass, nb_text text, const char *is_literal,
                                 bool at_start, stretch_encoder *encode_rest) {
    const nb_tokenizer *tokenizer = job->tokenizer;
    size_t done = 0;
    for (size_t at = 0; at < text.length;) {
        size_t length = 0;
        int32_t id = -1;
        if (tokenizer->specials.starts[(uint8_t)text.data[at]])
            id = nb_specials_match(&tokenizer->specials, &tokenizer->vocabulary, pass,
                                   nb_text_part(text, at, text.length), is_literal ? is_literal + at : NULL,
                                   &length);
        if (id < 0) {
            at++;
            continue;
        }
        int flags = tokenizer->vocabulary.tokens[id].flags;
        nb_text before = nb_text_part(text, done, at);
        if (flags & NB_TOKEN_STRIPS_LEFT)
            before = nb_trim_end(before);
        NB_TRY(encode_rest(job, before, at_start && done == 0));
        NB_TRY(nb_buffer_append(job->merger.ids, &id, sizeof id));
        nb_text after = nb_text_part(text, at + length, text.length);
        if (flags & NB_TOKEN_STRIPS_RIGHT)
            after = nb_trim_start(after);
        done = text.length - after.length;
        at = done;
    }
    return encode_rest(job, nb_text_part(text, done, text.length), at_start && done == 0);
}

static nb_status encode_normalized(encoding *job, nb_text text, bool at_start) {
    if (job->tokenizer->nfc) {
        job->normal.length = 0;
        NB_TRY(nb_append_nfc(&job->normal, text));
        text = nb_buffer_text(&job->normal);
    }
    if (!job->tokenizer->specials.any_normalized)
        return encode_words(job, text, at_start);
    return encode_specials(job, NB_MATCH_NORMALIZED, text, NULL, at_start, encode_words);
}

/* A template or a raw prompt may have written the BOS itself. */
static nb_status start_with_bos(int32_t bos, nb_buffer *ids, size_t start) {
    size_t bytes = ids->length - start;
    if (bytes && memcmp(ids->data + start, &bos, sizeof bos) == 0)
        return NB_OK;
    NB_TRY(nb_buffer_append(ids, &bos, sizeof bos));
    memmove(ids->data + start + sizeof bos, ids->data + start, bytes);
    memcpy(ids->data + start, &bos, sizeof bos);
    return NB_OK;
}

nb_status nb_encode(const nb_tokenizer *tokenizer, const nb_marked_text *marked, bool add_bos,
                    nb_buffer *ids) {
    return nb_encode_within(tokenizer, marked, add_bos, 0, ids);
}

nb_status nb_encode_within(const nb_tokenizer *tokenizer, const nb_marked_text *marked, bool add_bos,
                           uint32_t context, nb_buffer *ids) {
    nb_text text = nb_buffer_text(&marked->text);
    NB_TRY(nb_utf8_check(text));
    size_t start = ids->length;
    encoding job = {.tokenizer = tokenizer,
                    .merger = {.vocabulary = &tokenizer->vocabulary, .rules = tokenizer->rules, .ids = ids}};
    job.merger.context = text.length > SHORT_TEXT_BYTES ? context : 0;
    nb_status status =
        encode_specials(&job, NB_MATCH_RAW, text, marked->is_literal.data, true, encode_normalized);
    nb_buffer_free(&job.merger.scratch);
    nb_buffer_free(&job.normal);
    nb_buffer_free(&job.spaced);
    NB_TRY(status);
    return add_bos && tokenizer->adds_bos ? start_with_bos(tokenizer->bos, ids, start) : NB_OK;
}

nb_status nb_encode_continuation(const nb_tokenizer *tokenizer, nb_text text, nb_buffer *ids) {
    nb_merger merger = {.vocabulary = &tokenizer->vocabulary, .rules = tokenizer->rules, .ids = ids};
    nb_status status = nb_split(&tokenizer->splitter, text, merge_word, &merger);
    nb_buffer_free(&merger.scratch);
    return status;
}
