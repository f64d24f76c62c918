/* Text to ids: find the special tokens, then normalise, split and merge what lies between them. */
#include "base/error.h"
#include "text/parts.h"
#include "text/spans.h"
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

static size_t span_count(const encoding *job) {
    return job->merger.spans ? job->merger.spans->length / sizeof(nb_token_span) : 0;
}

/* None, unless the caller wants spans. */
static nb_spans spans_from(const encoding *job, size_t first) {
    size_t count = span_count(job) - first;
    return (nb_spans){count ? (nb_token_span *)(void *)job->merger.spans->data + first : NULL, count};
}

/* The spans that it adds count from the start of `text`. */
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
    size_t first_span = span_count(job);
    job->merger.origin = spaced->data;
    NB_TRY(nb_split(&tokenizer->splitter, words, merge_word, &job->merger));
    nb_spans_undo_spaces(spans_from(job, first_span), text, !tokenizer->vocabulary.byte_level);
    return NB_OK;
}

static nb_status encode_part(encoding *job, stretch_encoder *encode, nb_text text, size_t start, size_t end,
                             bool at_start) {
    size_t first_span = span_count(job);
    NB_TRY(encode(job, nb_text_part(text, start, end), at_start && start == 0));
    nb_spans_shift(spans_from(job, first_span), start);
    return NB_OK;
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
        nb_text after = nb_text_part(text, at + length, text.length);
        if (flags & NB_TOKEN_STRIPS_RIGHT)
            after = nb_trim_start(after);
        nb_token_span span = {id, done + before.length, text.length - after.length - 1};
        NB_TRY(encode_part(job, encode_rest, text, done, span.start, at_start));
        NB_TRY(nb_buffer_append(job->merger.ids, &id, sizeof id));
        if (job->merger.spans)
            NB_TRY(nb_buffer_append(job->merger.spans, &span, sizeof span));
        at = done = span.end + 1;
    }
    return encode_part(job, encode_rest, text, done, text.length, at_start);
}

static nb_status encode_normalized(encoding *job, nb_text text, bool at_start) {
    nb_text normal = text;
    if (job->tokenizer->nfc) {
        job->normal.length = 0;
        NB_TRY(nb_append_nfc(&job->normal, text));
        normal = nb_buffer_text(&job->normal);
    }
    size_t first_span = span_count(job);
    NB_TRY(job->tokenizer->specials.any_normalized
               ? encode_specials(job, NB_MATCH_NORMALIZED, normal, NULL, at_start, encode_words)
               : encode_words(job, normal, at_start));
    return job->merger.spans ? nb_spans_undo_nfc(spans_from(job, first_span), text, normal) : NB_OK;
}

static nb_status encode_all(encoding *job, const nb_marked_text *marked) {
    nb_text text = nb_buffer_text(&marked->text);
    NB_TRY(nb_utf8_check(text));
    job->merger.vocabulary = &job->tokenizer->vocabulary;
    job->merger.rules = job->tokenizer->rules;
    nb_status status =
        encode_specials(job, NB_MATCH_RAW, text, marked->is_literal.data, true, encode_normalized);
    nb_buffer_free(&job->merger.scratch);
    nb_buffer_free(&job->normal);
    nb_buffer_free(&job->spaced);
    return status;
}

/* The items from `start` on are ids or spans, and so is `bos`. A template or a raw prompt may have written
 * the BOS itself. */
static nb_status start_with_bos(nb_buffer *items, size_t start, const void *bos, size_t item_bytes) {
    size_t bytes = items->length - start;
    if (bytes && memcmp(items->data + start, bos, sizeof(int32_t)) == 0)
        return NB_OK;
    NB_TRY(nb_buffer_append(items, bos, item_bytes));
    memmove(items->data + start + item_bytes, items->data + start, bytes);
    memcpy(items->data + start, bos, item_bytes);
    return NB_OK;
}

nb_status nb_encode(const nb_tokenizer *tokenizer, const nb_marked_text *marked, bool add_bos,
                    nb_buffer *ids) {
    return nb_encode_within(tokenizer, marked, add_bos, 0, ids);
}

nb_status nb_encode_within(const nb_tokenizer *tokenizer, const nb_marked_text *marked, bool add_bos,
                           uint32_t context, nb_buffer *ids) {
    size_t start = ids->length;
    encoding job = {.tokenizer = tokenizer, .merger.ids = ids};
    job.merger.context = marked->text.length > SHORT_TEXT_BYTES ? context : 0;
    NB_TRY(encode_all(&job, marked));
    return add_bos && tokenizer->adds_bos ? start_with_bos(ids, start, &tokenizer->bos, sizeof(int32_t))
                                          : NB_OK;
}

nb_status nb_encode_spans(const nb_tokenizer *tokenizer, const nb_marked_text *marked, bool add_bos,
                          nb_buffer *spans) {
    nb_buffer ids = {0};
    encoding job = {.tokenizer = tokenizer, .merger = {.ids = &ids, .spans = spans}};
    nb_status status = encode_all(&job, marked);
    nb_buffer_free(&ids);
    NB_TRY(status);
    nb_spans_finish(spans_from(&job, 0), nb_buffer_text(&marked->text));
    nb_token_span bos = {.token = tokenizer->bos};
    return add_bos && tokenizer->adds_bos ? start_with_bos(spans, 0, &bos, sizeof bos) : NB_OK;
}

nb_status nb_encode_continuation(const nb_tokenizer *tokenizer, nb_text text, nb_buffer *ids) {
    nb_merger merger = {.vocabulary = &tokenizer->vocabulary, .rules = tokenizer->rules, .ids = ids};
    nb_status status = nb_split(&tokenizer->splitter, text, merge_word, &merger);
    nb_buffer_free(&merger.scratch);
    return status;
}
