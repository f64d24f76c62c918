/* Most often the output shows every message as it was given. Otherwise the template has dropped something, or
 * has edited it on purpose, as when it strips past reasoning or writes a call in its own way. To tell which,
 * it runs again with a tag such as "(7)" for each text: no edit harms a tag, so a missing one was dropped. */
#include "text/chat/dropped.h"

#include "base/error.h"
#include "text/chat/template.h"
#include "text/unicode.h"

#include <stdlib.h>

typedef struct tag {
    const nb_turn *turn; /* NULL for a tool's */
    const char *part;    /* as an error names it, before "message 3" */
    bool is_found;
} tag;

typedef struct tagging {
    nb_chat chat;
    nb_chat_memory memory;
    nb_buffer tags;
    nb_marked_text rendered;
} tagging;

static bool is_space(char byte) {
    return byte == ' ' || (byte >= '\t' && byte <= '\r');
}

/* The place of the next byte that came from a message and is not white space. */
static size_t next_literal(const nb_marked_text *rendered, size_t at) {
    while (at < rendered->text.length &&
           (!rendered->is_literal.data[at] || is_space(rendered->text.data[at])))
        at++;
    return at;
}

static bool shows_every_message(const nb_chat *chat, const nb_marked_text *rendered) {
    size_t at = next_literal(rendered, 0);
    for (size_t i = 0; i < chat->count; i++) {
        nb_text content = chat->turns[i].content;
        for (size_t k = 0; k < content.length; k++) {
            if (is_space(content.data[k]) || nb_is_switch(content.data[k]))
                continue;
            if (at == rendered->text.length || rendered->text.data[at] != content.data[k])
                return false;
            at = next_literal(rendered, at + 1);
        }
    }
    return at == rendered->text.length;
}

static nb_status replace_by_tag(tagging *job, const nb_turn *turn, const char *part, nb_text *text) {
    const char *name = nb_arena_format(&job->memory.arena, "(%zu)", job->tags.length / sizeof(tag));
    if (!name)
        return NB_ERROR_MEMORY;
    *text = nb_text_of(name);
    return nb_buffer_append(&job->tags, &(tag){.turn = turn, .part = part}, sizeof(tag));
}

/* The tag stands in the arguments, as a result may repeat the name. */
static nb_status tag_calls(tagging *job, nb_turn *turn) {
    nb_past_call *calls = nb_arena_array(&job->memory.arena, turn->call_count, sizeof *calls);
    if (!calls)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < turn->call_count; i++) {
        nb_text value = {0};
        NB_TRY(replace_by_tag(job, turn, "a tool call of ", &value));
        calls[i] = turn->calls[i];
        calls[i].arguments = yyjson_mut_obj(job->memory.json);
        if (!nb_add_text(job->memory.json, calls[i].arguments, "value", value))
            return NB_FAIL_MEMORY();
    }
    turn->calls = calls;
    return NB_OK;
}

/* A blank message has nothing to lose, and stays as it is, unless it is the result of a call. */
static nb_status tag_turns(tagging *job) {
    nb_turn *turns = nb_arena_array(&job->memory.arena, job->chat.count, sizeof *turns);
    if (!turns)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < job->chat.count; i++) {
        nb_turn *turn = &turns[i];
        *turn = job->chat.turns[i];
        if (turn->reasoning.length)
            turn->reasoning = nb_text_of("reasoning"); /* which may be dropped, but might look like a tag */
        if (turn->call_id.length || !nb_content_is_blank(turn->content))
            NB_TRY(replace_by_tag(job, turn, "", &turn->content));
        if (turn->call_count)
            NB_TRY(tag_calls(job, turn));
    }
    job->chat.turns = turns;
    return NB_OK;
}

static nb_status tag_tools(tagging *job) {
    yyjson_mut_doc *json = job->memory.json;
    size_t count = yyjson_mut_arr_size(job->chat.tools);
    job->chat.tools = count ? yyjson_mut_arr(json) : NULL;
    for (size_t i = 0; i < count; i++) {
        nb_text name = {0};
        NB_TRY(replace_by_tag(job, NULL, NULL, &name));
        yyjson_mut_val *entry = yyjson_mut_arr_add_obj(json, job->chat.tools);
        yyjson_mut_val *function = yyjson_mut_obj_add_obj(json, entry, "function");
        yyjson_mut_val *parameters = yyjson_mut_obj_add_obj(json, function, "parameters");
        if (!yyjson_mut_obj_add_str(json, entry, "type", "function") ||
            !nb_add_text(json, function, "name", name) ||
            !yyjson_mut_obj_add_str(json, function, "description", "") ||
            !yyjson_mut_obj_add_str(json, parameters, "type", "object") ||
            !yyjson_mut_obj_add_obj(json, parameters, "properties"))
            return NB_FAIL_MEMORY();
    }
    return NB_OK;
}

static void note_tags(const nb_marked_text *rendered, tag *tags, size_t count) {
    const char *text = rendered->text.data; /* a NUL follows it */
    for (size_t at = 0; at < rendered->text.length; at++) {
        if (text[at] != '(' || !rendered->is_literal.data[at])
            continue;
        char *end;
        unsigned long index = strtoul(text + at + 1, &end, 10);
        if (end > text + at + 1 && *end == ')' && index < count)
            tags[index].is_found = true;
    }
}

static nb_status refuse_missing_tag(tagging *job) {
    NB_TRY(tag_turns(job));
    NB_TRY(tag_tools(job));
    NB_TRY(nb_run_template(&job->chat, &job->rendered));
    tag *tags = (tag *)(void *)job->tags.data;
    size_t count = job->tags.length / sizeof *tags;
    note_tags(&job->rendered, tags, count);
    for (size_t i = 0; i < count; i++) {
        const nb_turn *turn = tags[i].turn;
        if (tags[i].is_found)
            continue;
        NB_REQUIRE(turn,
                   "the chat template would leave out the tools; it may need a user's message for them");
        return NB_FAIL(NB_ERROR_ARGUMENT,
                       "the chat template would leave out %smessage %zu, whose role is '%.*s'; use the roles "
                       "and the order that the model knows, or give the prompt as raw text",
                       tags[i].part, turn->origin, NB_QUOTED(nb_text_of(turn->role)));
    }
    return NB_OK;
}

nb_status nb_refuse_dropped(const nb_chat *chat, const nb_marked_text *rendered) {
    if (!chat->format && shows_every_message(chat, rendered))
        return NB_OK;
    tagging job = {.chat = *chat, .memory.json = yyjson_mut_doc_new(NULL)};
    job.chat.spare_bytes = chat->bytes;
    nb_status status = job.memory.json ? refuse_missing_tag(&job) : NB_FAIL_MEMORY();
    nb_marked_text_free(&job.rendered);
    nb_buffer_free(&job.tags);
    nb_chat_memory_free(&job.memory);
    return status;
}
