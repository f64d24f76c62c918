/* A reply with tools, in any format. The input's first three bytes choose the format, the kind of its markers
 * and the options, and the rest is what the model wants to say.
 *
 * Said freely, that must do the parser no harm. Said under the masks, it must give calls that are JSON. */
#include "base/error.h"
#include "base/numbers.h"
#include "engine/generate/constraint.h"
#include "engine/generate/decoder.h"
#include "support.h"
#include "text/keys.h"
#include "text/unicode.h"
#include "json/read.h"

#include <stdio.h>

enum { MAX_TOKENS = 600, SPARE_TOKENS = 16, WORDS = 16, FIRST_WORD = 257 };

/* Enough of a template to tell the format, how its prompt ends, and its own special tokens. */
static const struct family {
    const char *template, *prompt, *specials[5];
} families[] = {
    {"", "a", {0}},
    {"<tool_call>{\"name\": </think>", "a", {"<think>", "</think>"}},
    {"<tool_call><parameter= else args_value | string", "<think>\n", {"<think>", "</think>"}},
    {"<|start_header_id|>'\"parameters\": '", "a", {0}},
    {"", "<|start|>assistant", {"<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|return|>"}},
    {"<|tool_call>call:<channel|>", "a", {"<|channel>", "<channel|>"}},
    {"[TOOL_CALLS]", "a", {0}},
    {"[TOOL_CALLS][ARGS][CALL_ID][/THINK]", "a", {"[THINK]", "[/THINK]"}},
    {"[TOOL_CALLS][ARGS]", "a", {0}},
    {"<|/tool|>", "a", {0}},
    {"<|start_of_role|><|tool_call|>", "a", {0}},
};
static const char *const markers[] = {"<tool_call>",  "</tool_call>", "<|python_tag|>", "<|constrain|>",
                                      "<|tool_call>", "<tool_call|>", "<|\"|>",         "[TOOL_CALLS]",
                                      "[CALL_ID]",    "[ARGS]",       "<|tool_call|>",  "<|/tool_call|>"};
/* Tokens that reach across the parts of a call. */
static const char *const words[] = {">\n", ">[",   ">.",  "\"}", "\"}}", "\": \"",
                                    "{\"", "\n\n", "\n<", "}]<", "é"};
static const nb_token_type marker_types[] = {NB_TOKEN_CONTROL, NB_TOKEN_USER_DEFINED, NB_TOKEN_NORMAL};

#define TEXT(literal)                                                                                        \
    { literal, sizeof(literal) - 1 }
static const nb_tool tools[] = {
    {.name = TEXT("f")},
    {.name = TEXT("fn"),
     .parameters = TEXT("{\"properties\": {\"a\": {}, \"b:\": {\"type\": [\"string\", \"null\"]}, "
                        "\"c\": {\"type\": \"number\"}}, \"additionalProperties\": true}")},
};

typedef struct vocabulary {
    nb_text tokens[WORDS * 32];
    int32_t types[WORDS * 32];
    float scores[WORDS * 32];
    size_t count;
} vocabulary;

static void add_tokens(vocabulary *list, const char *const *names, size_t count, nb_token_type type) {
    for (size_t i = 0; i < count && names[i]; i++) {
        list->tokens[list->count] = nb_text_of(names[i]);
        list->types[list->count++] = (int32_t)type;
    }
}

static nb_tokenizer *make_tokenizer(const struct family *family, nb_token_type marker_type, bool adds_space) {
    vocabulary list = {0};
    nb_metadata metadata = {0};
    add_tokens(&list, (const char *[]){"<|call|>"}, 1, NB_TOKEN_CONTROL);
    for (int byte = 0; byte < 256; byte++)
        add_tokens(&list, (const char *[]){nb_arena_format(&metadata.arena, "<0x%02X>", byte)}, 1,
                   NB_TOKEN_BYTE);
    add_tokens(&list, words, NB_COUNT(words), NB_TOKEN_NORMAL);
    add_tokens(&list, markers, NB_COUNT(markers), marker_type);
    add_tokens(&list, family->specials, NB_COUNT(family->specials), NB_TOKEN_USER_DEFINED);
    nb_metadata_add_text(&metadata, NB_KEY_KIND, nb_text_of("llama"));
    nb_metadata_add_text(&metadata, NB_KEY_CHAT_TEMPLATE, nb_text_of(family->template));
    nb_metadata_add_bool(&metadata, NB_KEY_ADD_SPACE, adds_space);
    nb_metadata_add(&metadata, (nb_value){NB_KEY_TOKENS, NB_VALUE_STRING, true, list.count, list.tokens});
    nb_metadata_add(&metadata, (nb_value){NB_KEY_TOKEN_TYPES, NB_VALUE_I32, true, list.count, list.types});
    nb_metadata_add(&metadata, (nb_value){NB_KEY_SCORES, NB_VALUE_F32, true, list.count, list.scores});
    nb_tokenizer *tokenizer;
    expect(nb_tokenizer_create(&metadata, &tokenizer) == NB_OK, "a tokenizer");
    nb_metadata_free(&metadata);
    return tokenizer;
}

/* The longest token that starts what is left to say. After that, the turn would end. */
static int32_t next_wish(const nb_tokenizer *tokenizer, nb_text *wishes) {
    if (!wishes->length)
        return 0;
    int32_t wish = 1 + (uint8_t)wishes->data[0];
    size_t longest = 1;
    for (int32_t token = FIRST_WORD, size = (int32_t)nb_tokenizer_size(tokenizer); token < size; token++) {
        nb_text text = nb_token_text(tokenizer, token);
        if (text.data[0] == wishes->data[0] && text.length > longest && text.length <= wishes->length &&
            !memcmp(text.data, wishes->data, text.length)) {
            wish = token;
            longest = text.length;
        }
    }
    *wishes = nb_text_part(*wishes, longest, wishes->length);
    return wish;
}

/* The nearest token that the constraint allows. */
static int32_t allowed_token(nb_constraint *constraint, int32_t wish, uint32_t size) {
    uint32_t mask[WORDS];
    uint32_t token = (uint32_t)wish;
    if (nb_constraint_restricts(constraint)) {
        expect(nb_constraint_mask(constraint, mask, WORDS) == NB_OK, "a mask");
        for (uint32_t tried = 0; !(mask[token / 32] >> token % 32 & 1); token = (token + 1) % size)
            expect(++tried < size, "a token in the mask");
        int32_t forced;
        size_t count;
        expect(nb_constraint_forced(constraint, &forced, 1, &count) == NB_OK, "forced tokens");
        expect(!count || mask[forced / 32] >> forced % 32 & 1, "a forced token that the mask allows");
    }
    expect(nb_constraint_take(constraint, (int32_t)token) == NB_OK, "that an allowed token is taken");
    return (int32_t)token;
}

static void expect_object(const nb_buffer *text) {
    yyjson_doc *document = yyjson_read(text->data, text->length, YYJSON_READ_NUMBER_AS_RAW);
    expect(yyjson_is_obj(yyjson_doc_get_root(document)), nb_buffer_text(text).data);
    yyjson_doc_free(document);
}

static void collect(const nb_piece *piece, nb_buffer *json) {
    for (size_t i = 0; i < piece->call_count; i++) {
        nb_call_piece part = piece->calls[i];
        if (part.call.name.length && part.index)
            expect_object(json);
        if (part.call.name.length)
            json->length = 0;
        expect(nb_utf8_check(part.call.arguments) == NB_OK, "whole characters");
        nb_buffer_append(json, part.call.arguments.data, part.call.arguments.length);
    }
}

static void say(const nb_prompt_text *text, const nb_generate_options *options, nb_constraint *constraint,
                nb_text wishes, bool is_masked) {
    nb_arena arena = {0};
    nb_buffer json = {0};
    nb_decoder decoder = {0};
    const nb_reply_form *form = nb_constraint_form(constraint);
    expect(nb_decoder_start(&decoder, &(nb_generation_config){0}, options, text, form, &arena) == NB_OK,
           "a decoder");
    while (!decoder.piece.finish) {
        int32_t token = next_wish(text->tokenizer, &wishes);
        nb_decoder_take(&decoder, is_masked
                                      ? allowed_token(constraint, token, nb_tokenizer_size(text->tokenizer))
                                      : token);
        if (!is_masked)
            continue;
        nb_buffer_append(&json, decoder.piece.text.data, decoder.piece.text.length);
        collect(&decoder.piece, &json);
    }
    nb_finish finish = is_masked ? decoder.piece.finish : NB_FINISH_NONE;
    if (finish == NB_FINISH_TOOL_CALLS || (finish == NB_FINISH_END_OF_TURN && form->holds_answer))
        expect_object(&json);
    expect(finish != NB_FINISH_TOOL_CALLS || options->tool_choice != NB_TOOLS_NONE, "no call");
    expect(finish != NB_FINISH_END_OF_TURN || options->tool_choice != NB_TOOLS_REQUIRED, "a call");
    nb_buffer_free(&json);
    nb_arena_free(&arena);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static nb_tokenizer *tokenizers[NB_COUNT(families)][2 * NB_COUNT(marker_types)];
    if (size < 3)
        return 0;
    size_t family = data[0] % NB_COUNT(families), kind = data[1] % NB_COUNT(tokenizers[0]);
    if (!tokenizers[family][kind])
        tokenizers[family][kind] = make_tokenizer(&families[family], marker_types[kind / 2], kind % 2);
    nb_generate_options options = {.max_tokens = (uint32_t)NB_MIN(size + SPARE_TOKENS, MAX_TOKENS),
                                   .tool_choice = (nb_tool_choice)((data[2] & 3) % 3),
                                   .single_call = data[2] & 4,
                                   .json_schema =
                                       data[2] & 8 ? nb_text_of("{\"type\": \"object\"}") : (nb_text){0},
                                   .reasoning_budget = data[2] >> 4};
    nb_prompt prompt = {.messages = &(nb_message){0}, .tools = tools, .tool_count = NB_COUNT(tools)};
    nb_prompt_text text = {.tokenizer = tokenizers[family][kind], .context = UINT32_MAX};
    nb_marked_text_append(&text.marked, nb_text_of(families[family].prompt), NB_MARK_NONE);
    nb_constraint *constraint;
    expect(nb_constraint_create(&prompt, &text, &options, &constraint) == NB_OK, "a constraint");
    nb_text wishes = {(const char *)data + 3, size - 3};
    say(&text, &options, constraint, wishes, false);
    say(&text, &options, constraint, wishes, true);
    nb_constraint_free(constraint);
    nb_prompt_text_free(&text);
    return 0;
}
