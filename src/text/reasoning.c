#include "text/reasoning.h"

#include "base/error.h"
#include "text/parts.h"
#include "text/unicode.h"

#include <string.h>

#define HARMONY_HEADER "<|start|>" NB_HARMONY_ROLE
#define HARMONY_FINAL "<|channel|>final<|message|>"

static const struct format {
    const char *open, *close;      /* tokens */
    const char *opening, *closing; /* together, an empty block as the family's template writes it */
} formats[] = {
    [NB_REPLY_THINK] = {"<think>", "</think>", "<think>", "\n\n</think>\n\n"},
    [NB_REPLY_MISTRAL] = {"[THINK]", "[/THINK]", "[THINK]", "[/THINK]"},
    [NB_REPLY_GEMMA] = {"<|channel>", "<channel|>", "<|channel>thought", "\n<channel|>"},
    [NB_REPLY_HARMONY] = {"<|channel|>", "<|end|>", "<|channel|>analysis<|message|>",
                          "<|end|>" HARMONY_HEADER HARMONY_FINAL},
};

nb_reply_format nb_reply_format_of(const nb_tokenizer *tokenizer) {
    if (nb_find_special(tokenizer, "<|channel|>") >= 0 && nb_find_special(tokenizer, "<|message|>") >= 0)
        return NB_REPLY_HARMONY;
    if (nb_find_special(tokenizer, "<|channel>") >= 0)
        return NB_REPLY_GEMMA;
    bool is_mistrals =
        nb_find_special(tokenizer, "[/THINK]") >= 0 && nb_find_special(tokenizer, "</think>") < 0;
    return is_mistrals ? NB_REPLY_MISTRAL : NB_REPLY_THINK;
}

/* ---- The end of a prompt ---- */

/* Whether the template's own text ends the chat with `ending`, line breaks aside. */
static bool ends_with(const nb_marked_text *chat, const char *ending) {
    size_t end = nb_marked_length_without(chat, '\n'), length = strlen(ending);
    if (end < length || memcmp(chat->text.data + end - length, ending, length) != 0)
        return false;
    for (size_t i = end - length; i < end; i++)
        if (chat->is_literal.data[i])
            return false;
    return true;
}

static nb_reply_part part_after(nb_reply_format format, const nb_marked_text *chat) {
    if (format == NB_REPLY_HARMONY && ends_with(chat, HARMONY_HEADER))
        return NB_PART_HEADER;
    return ends_with(chat, formats[format].opening) ? NB_PART_REASONING : NB_PART_ANSWER;
}

nb_status nb_close_reasoning(const nb_tokenizer *tokenizer, nb_marked_text *chat) {
    nb_reply_format format = nb_reply_format_of(tokenizer);
    nb_reply_part part = part_after(format, chat);
    if (part == NB_PART_ANSWER)
        return NB_OK;
    nb_marked_text_cut(chat, nb_marked_length_without(chat, '\n'));
    const char *closing = part == NB_PART_HEADER ? HARMONY_FINAL : formats[format].closing;
    return nb_marked_text_append(chat, nb_text_of(closing), NB_MARK_NONE);
}

nb_status nb_add_empty_reasoning(const nb_tokenizer *tokenizer, nb_marked_text *chat) {
    NB_TRY(nb_marked_text_append(chat, nb_text_of(formats[nb_reply_format_of(tokenizer)].opening),
                                 NB_MARK_NONE));
    return nb_close_reasoning(tokenizer, chat);
}

/* A template that strips past reasoning is that of a model which opens its own. */
bool nb_may_open_reasoning(const nb_tokenizer *tokenizer, const nb_marked_text *chat) {
    nb_reply_format format = nb_reply_format_of(tokenizer);
    const char *close = formats[format].close;
    return format != NB_REPLY_HARMONY && nb_find_special(tokenizer, close) >= 0 &&
           strstr(tokenizer->chat_template.data, close) && !ends_with(chat, close);
}

nb_status nb_enforce_thinking(const nb_tokenizer *tokenizer, bool on, bool has_switch, nb_marked_text *chat) {
    nb_reply_format format = nb_reply_format_of(tokenizer);
    if (has_switch || part_after(format, chat) != NB_PART_ANSWER)
        return on ? NB_OK : nb_close_reasoning(tokenizer, chat);
    bool reasons = nb_may_open_reasoning(tokenizer, chat);
    if (!on)
        return reasons ? nb_add_empty_reasoning(tokenizer, chat) : NB_OK;
    NB_REQUIRE(reasons,
               "thinking was asked for, but the model's chat template cannot turn it on; leave it unset");
    NB_TRY(nb_marked_text_append(chat, nb_text_of(formats[format].opening), NB_MARK_NONE));
    return nb_marked_text_append(chat, nb_text_of(format == NB_REPLY_MISTRAL ? "" : "\n"), NB_MARK_NONE);
}

/* ---- Reading a reply ---- */

static void enter(nb_reply *reply, nb_reply_part part) {
    reply->part = part;
    reply->breaks = SIZE_MAX;
    if (part == NB_PART_ANSWER && reply->keeps_breaks)
        reply->breaks = reply->format == NB_REPLY_THINK ? NB_BREAKS_AFTER_THINK : 0;
}

nb_reply nb_reply_after(const nb_tokenizer *tokenizer, const nb_marked_text *chat) {
    nb_reply_format format = nb_reply_format_of(tokenizer);
    bool harmony = format == NB_REPLY_HARMONY;
    nb_reply reply = {.format = format,
                      .open = nb_find_special(tokenizer, formats[format].open),
                      .close = nb_find_special(tokenizer, formats[format].close),
                      .start = harmony ? nb_find_special(tokenizer, "<|start|>") : -1,
                      .message = harmony ? nb_find_special(tokenizer, "<|message|>") : -1};
    reply.splits = reply.close >= 0;
    enter(&reply, reply.splits ? part_after(format, chat) : NB_PART_ANSWER);
    return reply;
}

/* The line breaks around the tags are the format's. Once the answer has begun, the tags are its text. */
static nb_text read_think(nb_reply *reply, int32_t token, nb_text bytes) {
    if (!reply->has_answer && (token == reply->open || token == reply->close)) {
        if (token == reply->close || reply->part == NB_PART_ANSWER)
            enter(reply, token == reply->open ? NB_PART_REASONING : NB_PART_ANSWER);
        return (nb_text){0};
    }
    for (; reply->breaks && bytes.length && bytes.data[0] == '\n'; reply->breaks--)
        bytes = nb_text_part(bytes, 1, bytes.length);
    return bytes;
}

/* The header is the channel's name, which a line break ends. */
static nb_text read_gemma(nb_reply *reply, int32_t token, nb_text bytes) {
    if (token == reply->open || token == reply->close) {
        enter(reply, token == reply->open ? NB_PART_HEADER : NB_PART_ANSWER);
        return (nb_text){0};
    }
    if (reply->part != NB_PART_HEADER)
        return bytes;
    const char *end = memchr(bytes.data, '\n', bytes.length);
    if (!end)
        return (nb_text){0};
    enter(reply, NB_PART_REASONING);
    return nb_text_part(bytes, (size_t)(end - bytes.data) + 1, bytes.length);
}

/* A space or a control token ends the name, as in "commentary to=browser" or "final<|constrain|>json". */
static void read_channel_name(nb_reply *reply, nb_text bytes) {
    size_t length = strlen(reply->channel);
    reply->in_name = reply->in_name && bytes.length;
    for (size_t i = 0; i < bytes.length && reply->in_name; i++) {
        if ((uint8_t)bytes.data[i] <= ' ')
            reply->in_name = length == 0;
        else if (length + 1 < sizeof reply->channel)
            reply->channel[length++] = bytes.data[i];
    }
}

static nb_text read_harmony(nb_reply *reply, int32_t token, nb_text bytes) {
    if (token == reply->open || token == reply->close || token == reply->start) {
        enter(reply, NB_PART_HEADER);
        memset(reply->channel, 0, sizeof reply->channel);
        reply->in_name = token == reply->open;
        return (nb_text){0};
    }
    if (reply->part != NB_PART_HEADER)
        return bytes;
    if (token != reply->message) {
        read_channel_name(reply, bytes);
        return (nb_text){0};
    }
    bool is_answer = strcmp(reply->channel, "final") == 0 ||
                     (reply->has_preambles && strcmp(reply->channel, "commentary") == 0);
    enter(reply, is_answer ? NB_PART_ANSWER : NB_PART_REASONING);
    bool follows_another = is_answer ? reply->has_preambles && reply->has_answer : reply->has_reasoning;
    return nb_text_of(follows_another ? "\n" : ""); /* keeps messages apart */
}

nb_text nb_reply_read(nb_reply *reply, int32_t token, nb_text bytes) {
    if (!reply->splits)
        return bytes;
    switch (reply->format) {
    case NB_REPLY_THINK:
    case NB_REPLY_MISTRAL: bytes = read_think(reply, token, bytes); break;
    case NB_REPLY_GEMMA: bytes = read_gemma(reply, token, bytes); break;
    case NB_REPLY_HARMONY: bytes = read_harmony(reply, token, bytes); break;
    }
    if (bytes.length) {
        reply->breaks = 0;
        *(reply->part == NB_PART_ANSWER ? &reply->has_answer : &reply->has_reasoning) = true;
    }
    return bytes;
}

bool nb_reply_is_reasoning(const nb_reply *reply) {
    return reply->part == NB_PART_REASONING || (reply->part == NB_PART_HEADER && !reply->has_answer);
}
