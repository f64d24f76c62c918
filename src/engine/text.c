/* The public calls on tokenizers. */
#include "base/error.h"
#include "engine/generate/stream.h"
#include "engine/prompt.h"
#include "format/identify.h"
#include "model/load/source.h"
#include "text/tokenizer.h"
#include "text/unicode.h"

nb_status nb_tokenizer_open(const char *path, nb_tokenizer **tokenizer) {
    NB_REQUIRE(path && tokenizer, "path or tokenizer is NULL");
    *tokenizer = NULL;
    nb_store store = {0};
    nb_status status = nb_source_open_tokenizer(path, &store);
    if (status == NB_OK)
        status = nb_in_file(path, nb_tokenizer_create(&store.metadata, tokenizer));
    nb_store_close(&store);
    return status;
}

/* Frees the text, and its ids or spans too unless `status` says that they were made. */
static nb_status keep_result(nb_status status, nb_prompt_text *text) {
    if (status == NB_OK)
        status = nb_buffer_reserve(&text->ids, 0);
    if (status != NB_OK)
        nb_buffer_free(&text->ids);
    nb_marked_text_free(&text->marked);
    return status;
}

static nb_status hand_over(nb_status status, nb_prompt_text *text, int32_t **ids, size_t *count) {
    status = keep_result(status, text);
    *ids = (int32_t *)text->ids.data;
    *count = nb_id_count(&text->ids);
    return status;
}

static nb_status mark_text(nb_text text, uint32_t flags, nb_marked_text *marked) {
    NB_REQUIRE(flags <= (NB_TOKENIZE_ADD_SPECIAL | NB_TOKENIZE_PARSE_SPECIAL), "unknown flags in %#x", flags);
    return nb_marked_text_append(marked, text,
                                 flags & NB_TOKENIZE_PARSE_SPECIAL ? NB_MARK_NONE : NB_MARK_MESSAGE);
}

nb_status nb_tokenize(const nb_tokenizer *tokenizer, nb_text text, uint32_t flags, int32_t **ids,
                      size_t *count) {
    NB_REQUIRE(tokenizer && ids && count && (text.data || !text.length),
               "tokenizer, text, ids or count is NULL");
    nb_prompt_text given = {0};
    nb_status status = mark_text(text, flags, &given.marked);
    if (status == NB_OK)
        status = nb_encode(tokenizer, &given.marked, flags & NB_TOKENIZE_ADD_SPECIAL, &given.ids);
    return hand_over(status, &given, ids, count);
}

nb_status nb_tokenize_spans(const nb_tokenizer *tokenizer, nb_text text, uint32_t flags,
                            nb_token_span **spans, size_t *count) {
    NB_REQUIRE(tokenizer && spans && count && (text.data || !text.length),
               "tokenizer, text, spans or count is NULL");
    nb_prompt_text given = {0};
    nb_status status = mark_text(text, flags, &given.marked);
    if (status == NB_OK)
        status = nb_encode_spans(tokenizer, &given.marked, flags & NB_TOKENIZE_ADD_SPECIAL, &given.ids);
    status = keep_result(status, &given);
    *spans = (nb_token_span *)(void *)given.ids.data;
    *count = given.ids.length / sizeof **spans;
    return status;
}

nb_status nb_tokenize_prompt(const nb_tokenizer *tokenizer, const nb_prompt *prompt, int32_t **ids,
                             size_t *count) {
    NB_REQUIRE(tokenizer && ids && count, "tokenizer, ids or count is NULL");
    nb_prompt_text text = {.tokenizer = tokenizer};
    nb_status status = nb_prompt_write(prompt, &text);
    if (status == NB_OK)
        status = nb_prompt_encode(&text);
    return hand_over(status, &text, ids, count);
}

typedef nb_text token_speller(const nb_tokenizer *tokenizer, int32_t id);

static nb_status join_tokens(const nb_tokenizer *tokenizer, token_speller *spell, const int32_t *ids,
                             size_t count, nb_buffer *bytes) {
    for (size_t i = 0; i < count; i++) {
        NB_REQUIRE((uint32_t)ids[i] < nb_tokenizer_size(tokenizer),
                   "token %d is outside the vocabulary of %u", ids[i], nb_tokenizer_size(tokenizer));
        nb_text piece = spell(tokenizer, ids[i]);
        NB_TRY(nb_buffer_append(bytes, piece.data, piece.length));
    }
    return NB_OK;
}

/* Ids may start or end inside a character. That is repaired as in generated text. */
static nb_status append_repaired(nb_buffer *text, nb_text bytes) {
    nb_arena arena = {0};
    nb_stream stream;
    nb_status status = nb_stream_init(&stream, NULL, 0, bytes.length, &arena);
    if (status == NB_OK) {
        nb_text repaired = nb_stream_push(&stream, bytes, true);
        status = nb_buffer_append(text, repaired.data, repaired.length);
    }
    nb_arena_free(&arena);
    return status;
}

static nb_status detokenize(const nb_tokenizer *tokenizer, token_speller *spell, const int32_t *ids,
                            size_t count, char **text, size_t *length) {
    NB_REQUIRE(tokenizer && text && (ids || !count), "tokenizer, ids or text is NULL");
    nb_buffer joined = {0};
    nb_buffer result = {0};
    nb_status status = join_tokens(tokenizer, spell, ids, count, &joined);
    nb_text bytes = nb_buffer_text(&joined);
    bool added_space = nb_tokenizer_adds_space(tokenizer) && bytes.data[0] == ' ';
    if (status == NB_OK)
        status = append_repaired(&result, nb_text_part(bytes, added_space, bytes.length));
    if (status != NB_OK)
        nb_buffer_free(&result);
    nb_buffer_free(&joined);
    *text = result.data;
    if (length)
        *length = result.length;
    return status;
}

nb_status nb_detokenize(const nb_tokenizer *tokenizer, const int32_t *ids, size_t count, char **text,
                        size_t *length) {
    return detokenize(tokenizer, nb_token_bytes, ids, count, text, length);
}

nb_status nb_detokenize_special(const nb_tokenizer *tokenizer, const int32_t *ids, size_t count, char **text,
                                size_t *length) {
    return detokenize(tokenizer, nb_token_text, ids, count, text, length);
}
