/* Renders a chat so that all of it counts: each message reaches the model and thinking is as asked, or the
 * chat is refused. */
#include "base/error.h"
#include "base/numbers.h"
#include "text/dropped.h"
#include "text/parts.h"
#include "text/reasoning.h"
#include "text/unicode.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_CHAT_MIB = 32, MAX_MESSAGES = 100000 };

/* Where the instructions go, which are the system and developer messages. Each is tried in turn. */
typedef enum arrangement {
    AS_GIVEN,
    ALL_AS_SYSTEM,   /* each in its place */
    JOINED_AT_START, /* as one system message */
    IN_FIRST_USER_MESSAGE,
} arrangement;

typedef struct rendering {
    const nb_tokenizer *tokenizer;
    bool knows_developer; /* many templates would print that role to a model that has never seen it */
    nb_chat given;
    nb_chat arranged;
    nb_message *messages; /* those of `arranged` */
    size_t *origins;      /* for each of them, its place in `given` */
    nb_buffer instructions;
    nb_marked_text text;
} rendering;

static nb_status check_messages(const nb_message *messages, size_t count) {
    NB_REQUIRE(messages && count, "there are no messages");
    if (count > MAX_MESSAGES)
        return NB_FAIL(NB_ERROR_LIMIT, "there are more than %d messages", MAX_MESSAGES);
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        nb_text content = messages[i].content;
        NB_REQUIRE(messages[i].role && (content.data || !content.length),
                   "message %zu has no role or no content", i);
        bytes = nb_size_add(bytes + strlen(messages[i].role), content.length);
        if (bytes > MAX_CHAT_MIB << 20)
            return NB_FAIL(NB_ERROR_LIMIT, "the messages have more than %d MiB", MAX_CHAT_MIB);
        if (nb_utf8_check(nb_text_of(messages[i].role)) != NB_OK || nb_utf8_check(content) != NB_OK) {
            nb_prefix_error("message %zu", i);
            return NB_ERROR_ARGUMENT;
        }
    }
    return NB_OK;
}

static bool has_role(nb_message message, const char *role) {
    return strcmp(message.role, role) == 0;
}

static bool is_instruction(nb_message message) {
    return has_role(message, "system") || has_role(message, "developer");
}

static bool names_developer(nb_text source) {
    static const char single[] = "'developer'", doubled[] = "\"developer\"";
    return memmem(source.data, source.length, single, strlen(single)) ||
           memmem(source.data, source.length, doubled, strlen(doubled));
}

static size_t first_instruction(nb_chat chat) {
    size_t index = 0;
    while (index < chat.count && !is_instruction(chat.messages[index]))
        index++;
    return index;
}

static nb_status append_paragraph(nb_buffer *text, nb_text paragraph) {
    if (text->length && paragraph.length)
        NB_TRY(nb_buffer_append(text, "\n\n", 2));
    return nb_buffer_append(text, paragraph.data, paragraph.length);
}

static void add_message(rendering *job, nb_message message, size_t origin) {
    job->origins[job->arranged.count] = origin;
    job->messages[job->arranged.count++] = message;
}

static nb_status join_instructions(rendering *job) {
    job->instructions.length = 0;
    for (size_t i = 0; i < job->given.count; i++)
        if (is_instruction(job->given.messages[i]))
            NB_TRY(append_paragraph(&job->instructions, job->given.messages[i].content));
    return NB_OK;
}

static nb_status arrange(rendering *job, arrangement how) {
    bool joins = how >= JOINED_AT_START;
    bool awaits_user = how == IN_FIRST_USER_MESSAGE;
    job->arranged.count = 0;
    if (joins)
        NB_TRY(join_instructions(job));
    if (how == JOINED_AT_START)
        add_message(job, (nb_message){.role = "system", .content = nb_buffer_text(&job->instructions)},
                    first_instruction(job->given));
    for (size_t i = 0; i < job->given.count; i++) {
        nb_message message = job->given.messages[i];
        if (is_instruction(message) && joins)
            continue;
        if (is_instruction(message) && (how == ALL_AS_SYSTEM || !job->knows_developer))
            message.role = "system";
        if (awaits_user && has_role(message, "user")) {
            NB_TRY(append_paragraph(&job->instructions, message.content));
            message.content = nb_buffer_text(&job->instructions);
            awaits_user = false;
        }
        add_message(job, message, i);
    }
    return NB_OK;
}

/* `*dropped` is a place among the given messages, or their count. */
static nb_status try_arrangement(rendering *job, arrangement how, size_t *dropped) {
    size_t index;
    NB_TRY(arrange(job, how));
    NB_TRY(nb_run_template(job->tokenizer, job->arranged, &job->text));
    NB_TRY(nb_find_dropped(job->tokenizer, job->arranged, &job->text, &index));
    *dropped = index < job->arranged.count ? job->origins[index] : job->given.count;
    return NB_OK;
}

static nb_status refuse_dropped(const rendering *job, size_t dropped) {
    return NB_FAIL(
        NB_ERROR_ARGUMENT,
        "the chat template would leave out message %zu, whose role is '%.*s'; use the roles and the "
        "order that the model knows, or give the prompt as raw text",
        dropped, NB_QUOTED(nb_text_of(job->given.messages[dropped].role)));
}

static arrangement last_arrangement(nb_chat chat) {
    if (first_instruction(chat) == chat.count)
        return AS_GIVEN;
    for (size_t i = 0; i < chat.count; i++)
        if (has_role(chat.messages[i], "user"))
            return IN_FIRST_USER_MESSAGE;
    return JOINED_AT_START;
}

/* Whether the template raised an error or stumbled over its input, so that other input may suit it. */
static bool is_objection(nb_status status) {
    return status == NB_ERROR_ARGUMENT || status == NB_ERROR_FORMAT;
}

/* If no arrangement will do, an objection to the first is reported, as that is the chat which the caller
 * knows. */
static nb_status render_every_message(rendering *job) {
    nb_status objection = NB_OK;
    char reason[1024] = "";
    size_t dropped = 0;
    for (arrangement how = AS_GIVEN, last = last_arrangement(job->given); how <= last; how++) {
        nb_status status = try_arrangement(job, how, &dropped);
        if (status == NB_OK ? dropped == job->given.count : !is_objection(status))
            return status;
        if (status != NB_OK && how == AS_GIVEN) {
            objection = status;
            snprintf(reason, sizeof reason, "%s", nb_error_message());
        }
    }
    return objection != NB_OK ? NB_FAIL(objection, "%s", reason) : refuse_dropped(job, dropped);
}

static nb_status has_thinking_switch(const rendering *job, bool *has_switch) {
    nb_chat opposite = job->arranged;
    opposite.thinking = opposite.thinking == NB_THINKING_ON ? NB_THINKING_OFF : NB_THINKING_ON;
    nb_marked_text other = {0};
    nb_status status = nb_run_template(job->tokenizer, opposite, &other);
    nb_text ours = nb_buffer_text(&job->text.text), theirs = nb_buffer_text(&other.text);
    *has_switch =
        status != NB_OK || ours.length != theirs.length || memcmp(ours.data, theirs.data, ours.length) != 0;
    nb_marked_text_free(&other);
    return is_objection(status) ? NB_OK : status;
}

static nb_status render(rendering *job, nb_marked_text *marked) {
    NB_TRY(render_every_message(job));
    if (job->given.thinking != NB_THINKING_DEFAULT) {
        bool has_switch;
        NB_TRY(has_thinking_switch(job, &has_switch));
        NB_TRY(nb_enforce_thinking(job->tokenizer, job->given.thinking == NB_THINKING_ON, has_switch,
                                   &job->text));
    }
    return nb_marked_text_copy(marked, &job->text, 0, job->text.text.length);
}

nb_status nb_render_chat(const nb_tokenizer *tokenizer, const nb_message *messages, size_t count,
                         nb_thinking thinking, nb_marked_text *marked) {
    NB_REQUIRE((unsigned)thinking <= NB_THINKING_OFF, "thinking has the unknown value %d", (int)thinking);
    NB_TRY(check_messages(messages, count));
    if (!tokenizer->chat_template.length)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "the model has no chat template; give the prompt as raw text");
    rendering job = {.tokenizer = tokenizer,
                     .knows_developer = names_developer(tokenizer->chat_template),
                     .given = {.messages = messages, .count = count, .thinking = thinking},
                     .messages = calloc(count, sizeof *job.messages),
                     .origins = calloc(count, sizeof *job.origins)};
    job.arranged = (nb_chat){.messages = job.messages, .thinking = thinking};
    nb_status status = job.messages && job.origins ? render(&job, marked) : NB_FAIL_MEMORY();
    free(job.messages);
    free(job.origins);
    nb_buffer_free(&job.instructions);
    nb_marked_text_free(&job.text);
    return status;
}
