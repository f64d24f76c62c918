/* The public calls that follow a load, made as a user would, for the fuzzers and for probe_allocations. Each
 * frees what it gets, and folds it into a digest. */
#ifndef NB_TESTS_USES_H
#define NB_TESTS_USES_H

#include "base/error.h"
#include "base/numbers.h"
#include "format/metadata.h"
#include "nibble/litert.h"

#include <stdlib.h>

static const nb_text texts[] = {{"a", 1}, {"b a", 3}, {"ab e\xcc\x81", 6}};
static const nb_message chat[] = {{.role = "system", .content = {"a", 1}},
                                  {.role = "user", .content = {"b<|im_end|>e\xcc\x81", 14}}};
static const nb_prompt chat_prompt = {.size = sizeof(nb_prompt), .messages = chat, .message_count = 2};
static const nb_tool one_tool = {.name = {"a", 1}, .parameters = {"{\"b\": [1]}", 10}};
static const nb_tool_call one_call = {.name = {"a", 1}, .arguments = {"{\"b\": 1.0}", 10}};
static const nb_message tool_chat[] = {{.role = "user", .content = {"a", 1}},
                                       {.role = "assistant", .tool_calls = &one_call, .tool_call_count = 1},
                                       {.role = "tool", .content = {"b", 1}},
                                       {.role = "assistant", .content = {"a", 1}}};
static const nb_prompt tool_prompt = {.size = sizeof(nb_prompt),
                                      .messages = tool_chat,
                                      .message_count = 4,
                                      .tools = &one_tool,
                                      .tool_count = 1,
                                      .template_arguments = {"{\"b\": 1}", 8},
                                      .continue_last = true};
static const nb_choices choices = {.size = sizeof(nb_choices), .texts = texts, .count = 3};
static const nb_table rows = {.size = sizeof(nb_table), .cells = texts, .rows = 3, .columns = 1};
static const nb_generate_options sampling = {.size = sizeof(nb_generate_options),
                                             .max_tokens = 3,
                                             .temperature = 1,
                                             .top_p = 0.9F,
                                             .repeat_penalty = 1.1F,
                                             .stop = (const char *const[]){"bbb"},
                                             .stop_count = 1};
static const nb_session_options small_session = {
    .size = sizeof(nb_session_options), .context = 96, .sequences = 4, .cache_tokens = 256, .batch = 8};

static inline void fold(uint64_t *digest, const void *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i++)
        *digest = *digest * 0x100000001b3 + ((const uint8_t *)data)[i] + 1;
}

static inline nb_status use_inspect(const char *path, uint64_t *digest) {
    char *json;
    NB_TRY(nb_inspect(path, &json));
    fold(digest, json, strlen(json));
    nb_free(json);
    return NB_OK;
}

static inline nb_status use_ids(const nb_tokenizer *tokenizer, int32_t *ids, size_t count, uint64_t *digest) {
    char *text;
    size_t length;
    fold(digest, ids, count * sizeof *ids);
    nb_status status = nb_detokenize(tokenizer, ids, count, &text, &length);
    nb_free(ids);
    NB_TRY(status);
    fold(digest, text, length);
    nb_free(text);
    return NB_OK;
}

static inline nb_status use_tokenizer(const nb_tokenizer *tokenizer, nb_text text, uint64_t *digest) {
    int32_t *ids;
    size_t count;
    NB_TRY(nb_tokenize(tokenizer, text, NB_TOKENIZE_ADD_SPECIAL | NB_TOKENIZE_PARSE_SPECIAL, &ids, &count));
    NB_TRY(use_ids(tokenizer, ids, count, digest));
    nb_token_span *spans;
    NB_TRY(nb_tokenize_spans(tokenizer, text, NB_TOKENIZE_ADD_SPECIAL, &spans, &count));
    for (size_t i = 0; i < count; i++)
        fold(digest, text.data + spans[i].start, spans[i].end - spans[i].start);
    nb_free(spans);
    nb_prompt prompt = chat_prompt;
    prompt.thinking = NB_THINKING_OFF;
    NB_TRY(nb_tokenize_prompt(tokenizer, &prompt, &ids, &count));
    NB_TRY(use_ids(tokenizer, ids, count, digest));
    NB_TRY(nb_tokenize_prompt(tokenizer, &tool_prompt, &ids, &count));
    return use_ids(tokenizer, ids, count, digest);
}

/* Gathers the first and last rows. */
static inline nb_status use_table(const nb_int4_table *table, nb_device *device, uint64_t *digest) {
    uint32_t ids[] = {0, (uint32_t)table->rows - 1};
    size_t bytes = NB_COUNT(ids) * table->width * sizeof(float);
    void *values = malloc(bytes);
    nb_gather gather = {.size = sizeof gather,
                        .ids = nb_host(ids, sizeof ids),
                        .count = NB_COUNT(ids),
                        .columns = table->width,
                        .output = nb_host(values, bytes)};
    nb_status status = values ? nb_int4_gather(device, table, &gather) : NB_FAIL_MEMORY();
    fold(digest, values, status == NB_OK ? bytes : 0);
    free(values);
    return status;
}

/* Skips those that are refused. */
static inline nb_status use_tables(const nb_litert *file, nb_device *device, uint64_t *digest) {
    const char *name;
    for (size_t i = 0; (name = nb_litert_table_name(file, i)); i++) {
        const nb_int4_table *table;
        nb_status status = nb_litert_get_table(file, name, &table);
        fold(digest, name, strlen(name));
        if (status == NB_ERROR_UNSUPPORTED)
            continue;
        NB_TRY(status);
        NB_TRY(use_table(table, device, digest));
    }
    return NB_OK;
}

static inline nb_status use_generation(nb_session *session, const nb_prompt *prompt, uint64_t *digest) {
    nb_generation *generation;
    NB_TRY(nb_generation_create(session, prompt, &sampling, &generation));
    nb_status status;
    const nb_piece *piece;
    while ((status = nb_generation_next(generation, &piece)) == NB_OK) {
        fold(digest, &piece->token, sizeof piece->token);
        fold(digest, piece->text.data, piece->text.length);
        if (piece->finish)
            break;
    }
    nb_generation_free(generation);
    return status;
}

static inline nb_status use_choice(nb_session *session, const nb_prompt *prompt, uint64_t *digest) {
    nb_score *scores;
    NB_TRY(nb_choose(session, prompt, &choices, &scores));
    for (size_t i = 0; i < choices.count; i++)
        fold(digest, &scores[i].probability, sizeof scores[i].probability);
    nb_free(scores);
    return NB_OK;
}

#endif
