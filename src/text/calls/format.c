#include "text/calls/format.h"

#include "text/parts.h"
#include "text/reasoning.h"

#include <string.h>

#define NAME NB_CALL_NAME
#define ID NB_CALL_ID
#define JSON_HEAD "{\"name\": \"" NAME "\", \"arguments\": "
#define LLAMA_HEAD "{\"name\": \"" NAME "\", \"parameters\": "
#define RECIPIENT " to=functions." NAME
/* Small models leave out the marker. Only a tool's name tells such a list from an answer. */
#define BARE_LIST                                                                                            \
    { "[{\"name\": \"" NAME "\"", ", \"arguments\": " }

static const nb_call_format formats[] = {
    [NB_CALLS_GENERIC] = {.kind = NB_CALLS_GENERIC,
                          .gap = "\n",
                          .marker = "<tool_call>",
                          .open = "<tool_call>[",
                          .head = JSON_HEAD,
                          .tail = "}",
                          .separator = ", ",
                          .close = "]</tool_call>",
                          .variants = {BARE_LIST}},
    [NB_CALLS_HERMES] = {.kind = NB_CALLS_HERMES,
                         .gap = "\n",
                         .marker = "<tool_call>",
                         .open = "",
                         .head = "<tool_call>\n" JSON_HEAD,
                         .tail = "}\n</tool_call>",
                         .separator = "\n",
                         .close = ""},
    [NB_CALLS_QWEN_XML] = {.kind = NB_CALLS_QWEN_XML,
                           .syntax = NB_ARGUMENTS_XML,
                           .gap = "\n\n",
                           .marker = "<tool_call>",
                           .open = "",
                           .head = "<tool_call>\n<function=" NAME ">\n",
                           .tail = "\n</tool_call>",
                           .separator = "\n",
                           .close = "",
                           .variants = {{"<function=", NAME ">\n"}}},
    [NB_CALLS_LLAMA3] = {.kind = NB_CALLS_LLAMA3,
                         .gap = "",
                         .marker = "{\"name\": \"",
                         .open = "",
                         .head = LLAMA_HEAD,
                         .tail = "}",
                         .close = "",
                         .variants = {{"<|python_tag|>", LLAMA_HEAD},
                                      {"{\"type\": \"function\"",
                                       ", \"name\": \"" NAME "\", \"parameters\": "}}},
    [NB_CALLS_HARMONY] =
        {.kind = NB_CALLS_HARMONY,
         .gap = "",
         .marker = " to=",
         .open = "",
         .head = RECIPIENT "<|channel|>commentary json<|message|>",
         .tail = "",
         .close = "",
         .variants = {{" to=", "functions." NAME "<|channel|>commentary <|constrain|>json<|message|>"},
                      {"<|channel|>commentary to=", "functions." NAME " <|constrain|>json<|message|>"},
                      {"<|channel|>commentary to=", "functions." NAME "<|constrain|>json<|message|>"},
                      {"<|channel|>commentary to=", "functions." NAME "<|message|>"}}},
    [NB_CALLS_GEMMA4] = {.kind = NB_CALLS_GEMMA4,
                         .syntax = NB_ARGUMENTS_GEMMA,
                         .gap = "",
                         .marker = "<|tool_call>",
                         .open = "",
                         .head = "<|tool_call>call:" NAME,
                         .tail = "<tool_call|>",
                         .separator = "",
                         .close = ""},
    [NB_CALLS_MISTRAL_LIST] = {.kind = NB_CALLS_MISTRAL_LIST,
                               .gap = "",
                               .marker = "[TOOL_CALLS]",
                               .open = "[TOOL_CALLS][",
                               .head = JSON_HEAD,
                               .tail = ", \"id\": \"" ID "\"}",
                               .separator = ", ",
                               .close = "]",
                               .variants = {BARE_LIST}},
    [NB_CALLS_MISTRAL_IDS] = {.kind = NB_CALLS_MISTRAL_IDS,
                              .gap = "",
                              .marker = "[TOOL_CALLS]",
                              .open = "",
                              .head = "[TOOL_CALLS]" NAME "[CALL_ID]" ID "[ARGS]",
                              .tail = "",
                              .separator = "",
                              .close = ""},
    [NB_CALLS_MISTRAL] = {.kind = NB_CALLS_MISTRAL,
                          .gap = "",
                          .marker = "[TOOL_CALLS]",
                          .open = "",
                          .head = "[TOOL_CALLS]" NAME "[ARGS]",
                          .tail = "",
                          .separator = "",
                          .close = ""},
    [NB_CALLS_PHI] = {.kind = NB_CALLS_PHI,
                      .gap = "",
                      .marker = "<|tool_call|>",
                      .open = "<|tool_call|>[",
                      .head = JSON_HEAD,
                      .tail = "}",
                      .separator = ", ",
                      .close = "]<|/tool_call|>",
                      .variants = {BARE_LIST}},
    [NB_CALLS_GRANITE3] = {.kind = NB_CALLS_GRANITE3,
                           .gap = "",
                           .marker = "<|tool_call|>",
                           .open = "<|tool_call|>[",
                           .head = JSON_HEAD,
                           .tail = "}",
                           .separator = ", ",
                           .close = "]",
                           .variants = {BARE_LIST}},
};

static bool mentions(const nb_tokenizer *tokenizer, const char *text) {
    return strstr(tokenizer->tool_template.data, text) != NULL;
}

/* Many templates have a <tool_call> tag, with other things inside it. */
static bool is_hermes(const nb_tokenizer *tokenizer) {
    bool has_json_head = mentions(tokenizer, "{\"name\": ") || mentions(tokenizer, "{\\\"name\\\": ");
    bool has_list = mentions(tokenizer, "<tool_call>[") || mentions(tokenizer, "<tool_calls>");
    return mentions(tokenizer, "<tool_call>") && has_json_head && !has_list;
}

static nb_call_kind kind_of(const nb_tokenizer *tokenizer) {
    if (nb_reply_format_of(tokenizer) == NB_REPLY_HARMONY)
        return NB_CALLS_HARMONY;
    if (mentions(tokenizer, "<|tool_call>call:"))
        return NB_CALLS_GEMMA4;
    if (mentions(tokenizer, "[TOOL_CALLS]") && mentions(tokenizer, "[ARGS]"))
        return mentions(tokenizer, "[CALL_ID]") ? NB_CALLS_MISTRAL_IDS : NB_CALLS_MISTRAL;
    if (mentions(tokenizer, "[TOOL_CALLS]"))
        return NB_CALLS_MISTRAL_LIST;
    if (mentions(tokenizer, "<tool_call>") && mentions(tokenizer, NB_XML_KEY_OPEN))
        return NB_CALLS_QWEN_XML;
    if (is_hermes(tokenizer))
        return NB_CALLS_HERMES;
    if (mentions(tokenizer, "<|start_header_id|>") && mentions(tokenizer, "'\"parameters\": '"))
        return NB_CALLS_LLAMA3;
    if (mentions(tokenizer, "<|/tool|>"))
        return NB_CALLS_PHI;
    if (mentions(tokenizer, "<|start_of_role|>") && mentions(tokenizer, "<|tool_call|>"))
        return NB_CALLS_GRANITE3;
    return NB_CALLS_GENERIC;
}

const nb_call_format *nb_call_format_of(const nb_tokenizer *tokenizer) {
    return &formats[kind_of(tokenizer)];
}

/* Either the tokenizer puts it there, or the template of Mistral 7B. */
bool nb_space_follows_marker(const nb_tokenizer *tokenizer) {
    return (tokenizer->adds_space && !tokenizer->space_at_start) || mentions(tokenizer, "[TOOL_CALLS] [");
}

/* A template that prints a value with Jinja's own `string` spells it as Python does. */
nb_value_words nb_value_words_of(const nb_tokenizer *tokenizer) {
    nb_call_kind kind = kind_of(tokenizer);
    if (kind == NB_CALLS_QWEN_XML && mentions(tokenizer, "else args_value | string"))
        return (nb_value_words){"True", "False", "None"};
    bool prints_none = kind == NB_CALLS_GEMMA4 && !mentions(tokenizer, "'null'");
    return (nb_value_words){"true", "false", prints_none ? "None" : "null"};
}
