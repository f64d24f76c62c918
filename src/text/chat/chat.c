/* Renders a chat so that all of it counts: each message, tool and call reaches the model and thinking is as
 * asked, or the chat is refused. */
#include "base/error.h"
#include "base/numbers.h"
#include "text/chat/dropped.h"
#include "text/chat/preambles.h"
#include "text/chat/template.h"
#include "text/chat/tools.h"
#include "text/reasoning.h"
#include "text/unicode.h"

/* Ends a turn that is to be continued. Its last space tells whether the template trims. */
#define CUT_HERE "CONTINUE_FROM_HERE "

/* Where the instructions go, which are the system and developer messages. Each is tried in turn. */
typedef enum arrangement {
    AS_GIVEN,
    ALL_AS_SYSTEM,   /* each in its place */
    JOINED_AT_START, /* as one system message */
    IN_FIRST_USER_MESSAGE,
} arrangement;

typedef struct rendering {
    nb_chat given;
    nb_chat arranged;
    nb_chat_memory memory;
    bool knows_developer; /* many templates would print that role to a model that has never seen it */
    nb_buffer instructions;
    nb_buffer merged; /* the contents of the turns that were made of several */
    nb_marked_text text;
} rendering;

static size_t first_instruction(const nb_chat *chat) {
    size_t index = 0;
    while (index < chat->count && !nb_turn_is_instruction(&chat->turns[index]))
        index++;
    return index;
}

static nb_status append_paragraph(nb_buffer *text, nb_text paragraph) {
    if (text->length && paragraph.length)
        NB_TRY(nb_buffer_append(text, "\n\n", 2));
    return nb_buffer_append(text, paragraph.data, paragraph.length);
}

static nb_status join_instructions(rendering *job) {
    job->instructions.length = 0;
    for (size_t i = 0; i < job->given.count; i++)
        if (nb_turn_is_instruction(&job->given.turns[i]))
            NB_TRY(append_paragraph(&job->instructions, job->given.turns[i].content));
    return NB_OK;
}

static nb_status arrange(rendering *job, arrangement how) {
    bool joins = how >= JOINED_AT_START;
    bool awaits_user = how == IN_FIRST_USER_MESSAGE;
    nb_chat *chat = &job->arranged;
    chat->count = 0;
    if (joins)
        NB_TRY(join_instructions(job));
    if (how == JOINED_AT_START)
        chat->turns[chat->count++] =
            (nb_turn){.role = "system",
                      .origin = job->given.turns[first_instruction(&job->given)].origin,
                      .content = nb_buffer_text(&job->instructions)};
    for (size_t i = 0; i < job->given.count; i++) {
        nb_turn turn = job->given.turns[i];
        if (nb_turn_is_instruction(&turn) && joins)
            continue;
        if (nb_turn_is_instruction(&turn) && (how == ALL_AS_SYSTEM || !job->knows_developer))
            turn.role = "system";
        if (awaits_user && nb_turn_is(&turn, "user")) {
            NB_TRY(append_paragraph(&job->instructions, turn.content));
            turn.content = nb_buffer_text(&job->instructions);
            awaits_user = false;
        }
        chat->turns[chat->count++] = turn;
    }
    return NB_OK;
}

static bool repeats_role(const nb_turn *before, const nb_turn *turn) {
    return nb_turn_is(turn, before->role) && (nb_turn_is(turn, "user") || nb_turn_is(turn, "assistant")) &&
           !before->call_count && !turn->call_count;
}

/* For the templates whose roles must alternate. */
static nb_status merge_repeated_roles(rendering *job) {
    nb_chat *chat = &job->arranged;
    size_t count = 0;
    for (size_t first = 0, end; first < chat->count; first = end) {
        job->merged.length = 0;
        for (end = first;
             end < chat->count && (end == first || repeats_role(&chat->turns[first], &chat->turns[end]));
             end++)
            NB_TRY(append_paragraph(&job->merged, chat->turns[end].content));
        nb_turn *turn = &chat->turns[count++];
        *turn = chat->turns[end - 1];
        nb_text content = nb_buffer_text(&job->merged);
        if (end > first + 1)
            NB_TRY(nb_chat_join(chat, &content, 1, &turn->content));
    }
    chat->count = count;
    return NB_OK;
}

static nb_status try_arrangement(rendering *job, arrangement how, bool merges) {
    NB_TRY(arrange(job, how));
    if (merges)
        NB_TRY(merge_repeated_roles(job));
    NB_TRY(nb_run_template(&job->arranged, &job->text));
    return nb_refuse_dropped(&job->arranged, &job->text);
}

static arrangement last_arrangement(const nb_chat *chat) {
    if (first_instruction(chat) == chat->count)
        return AS_GIVEN;
    for (size_t i = 0; i < chat->count; i++)
        if (nb_turn_is(&chat->turns[i], "user"))
            return IN_FIRST_USER_MESSAGE;
    return JOINED_AT_START;
}

static bool has_repeated_role(const nb_chat *chat) {
    for (size_t i = 1; i < chat->count; i++)
        if (repeats_role(&chat->turns[i - 1], &chat->turns[i]))
            return true;
    return false;
}

/* Whether the template raised an error, stumbled over its input or dropped some, so that other input may suit
 * it. */
static bool is_objection(nb_status status) {
    return status == NB_ERROR_ARGUMENT || status == NB_ERROR_FORMAT;
}

/* If no arrangement will do, the objection to the last is reported: it is the one that Nibble cannot mend. */
static nb_status render_every_message(rendering *job) {
    nb_status status = NB_OK;
    for (arrangement how = AS_GIVEN, last = last_arrangement(&job->given); how <= last; how++) {
        status = try_arrangement(job, how, false);
        if (is_objection(status) && has_repeated_role(&job->arranged))
            status = try_arrangement(job, how, true);
        if (!is_objection(status))
            break;
    }
    return status;
}

static nb_status has_thinking_switch(const rendering *job, bool *has_switch) {
    nb_chat opposite = job->arranged;
    opposite.thinking = opposite.thinking == NB_THINKING_ON ? NB_THINKING_OFF : NB_THINKING_ON;
    nb_marked_text other = {0};
    nb_status status = nb_run_template(&opposite, &other);
    nb_text ours = nb_buffer_text(&job->text.text), theirs = nb_buffer_text(&other.text);
    *has_switch =
        status != NB_OK || ours.length != theirs.length || memcmp(ours.data, theirs.data, ours.length) != 0;
    nb_marked_text_free(&other);
    return is_objection(status) ? NB_OK : status;
}

static nb_status enforce_thinking(rendering *job) {
    /* Harmony's calls are outside the final channel, so there the constraint keeps the reasoning out. */
    if (job->given.tools && job->given.format->kind == NB_CALLS_HARMONY)
        return NB_OK;
    bool has_switch;
    NB_TRY(has_thinking_switch(job, &has_switch));
    return nb_enforce_thinking(job->given.tokenizer, job->given.thinking == NB_THINKING_ON, has_switch,
                               &job->text);
}

static nb_status mark_cut(nb_chat *chat) {
    nb_text *content = &chat->turns[chat->count - 1].content;
    const nb_text pieces[] = {*content, nb_text_of(NB_AS_TEMPLATE CUT_HERE)};
    return nb_chat_join(chat, pieces, NB_COUNT(pieces), content);
}

/* As in transformers, a template that trims messages trims this one too. */
static nb_status cut_at_mark(nb_marked_text *chat) {
    nb_text whole = nb_text_of(CUT_HERE), word = nb_trim_end(whole);
    size_t cut = chat->text.length;
    for (size_t at = 0; (at = nb_marked_find_own(chat, word, at)) < chat->text.length; at++)
        cut = at;
    NB_REQUIRE(cut < chat->text.length, "the chat template does not show the end of the last message, so it "
                                        "cannot be continued");
    nb_text before = nb_text_part(nb_buffer_text(&chat->text), 0, cut);
    bool keeps_spaces = nb_marked_find_own(chat, whole, cut) == cut;
    nb_marked_text_cut(chat, keeps_spaces ? cut : nb_trim_end(before).length);
    return NB_OK;
}

static nb_status render(rendering *job, const nb_prompt *prompt, nb_marked_text *marked) {
    nb_chat *given = &job->given;
    NB_TRY(nb_chat_read(prompt, given));
    if (!given->source.length)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "the model has no chat template; give the prompt as raw text");
    if (given->continues)
        NB_TRY(mark_cut(given));
    if (given->format)
        NB_TRY(nb_fit_tools(given));
    job->knows_developer =
        nb_template_mentions(given, "'developer'") || nb_template_mentions(given, "\"developer\"");
    job->arranged = *given;
    job->arranged.turns = nb_arena_array(&job->memory.arena, given->count, sizeof *given->turns);
    if (!job->arranged.turns)
        return NB_ERROR_MEMORY;

    nb_status status = render_every_message(job);
    if (is_objection(status) && nb_detach_preambles(given))
        status = render_every_message(job);
    NB_TRY(status);
    if (given->continues)
        NB_TRY(cut_at_mark(&job->text));
    else if (given->thinking != NB_THINKING_DEFAULT)
        NB_TRY(enforce_thinking(job));
    return nb_copy_with_preambles(&job->arranged, &job->text, marked);
}

nb_status nb_render_chat(const nb_tokenizer *tokenizer, const nb_prompt *prompt, nb_marked_text *marked) {
    rendering job = {.given = {.tokenizer = tokenizer, .memory = &job.memory}};
    nb_status status = render(&job, prompt, marked);
    nb_chat_memory_free(&job.memory);
    nb_buffer_free(&job.instructions);
    nb_buffer_free(&job.merged);
    nb_marked_text_free(&job.text);
    return status;
}
