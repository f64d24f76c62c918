#include "chat.h"

#include "cli/reply.h"
#include "cli/sampling.h"
#include "commands.h"
#include "editor.h"
#include "history.h"

#include <stdlib.h>

#define QUOTES "\"\"\""

enum { QUOTES_LENGTH = sizeof QUOTES - 1 };

/* ---- Messages of several lines ---- */

/* Where the text has its opening quotes: first, or after /system. NULL if it has none. */
static char *opening_quotes(char *text) {
    static const char prefix[] = "/system ";
    if (strncmp(text, prefix, strlen(prefix)) == 0)
        text += strlen(prefix) + strspn(text + strlen(prefix), " ");
    return strncmp(text, QUOTES, QUOTES_LENGTH) == 0 ? text : NULL;
}

static void trim_end(text_buffer *text, const char *spaces) {
    while (text->length && strchr(spaces, text->data[text->length - 1]))
        buffer_cut(text, text->length - 1);
}

/* Whether it ends with quotes that start at `from` or later. */
static bool is_closed(const text_buffer *text, size_t from) {
    size_t end = text->length;
    while (end > from && strchr(" \n", text->data[end - 1]))
        end--;
    return end >= from + QUOTES_LENGTH &&
           memcmp(text->data + end - QUOTES_LENGTH, QUOTES, QUOTES_LENGTH) == 0;
}

/* Reads on until open quotes are closed. Pasted code may start with a docstring, whose quotes stay. */
static entry read_message(text_buffer *text, bool *is_quoted) {
    buffer_cut(text, 0);
    entry result = read_entry(false, text);
    const char *opening = result == ENTRY_TEXT ? opening_quotes(text->data) : NULL;
    *is_quoted = false;
    if (!opening)
        return result;
    size_t inside = (size_t)(opening - text->data) + QUOTES_LENGTH;
    const char *closing = strstr(text->data + inside, QUOTES);
    if (closing && closing[strspn(closing, "\" \n")])
        return result;
    while (result == ENTRY_TEXT && !is_closed(text, inside)) {
        buffer_append(text, text_of("\n"));
        result = read_entry(true, text);
    }
    *is_quoted = true;
    return result;
}

static void remove_quotes(text_buffer *text) {
    trim_end(text, " \n");
    buffer_cut(text, text->length - QUOTES_LENGTH);
    char *opening = opening_quotes(text->data);
    const char *inside = opening + QUOTES_LENGTH + strspn(opening + QUOTES_LENGTH, "\n");
    memmove(opening, inside, strlen(inside) + 1);
    buffer_cut(text, strlen(text->data));
}

/* ---- Turns ---- */

static void tell_of_cut(const conversation *talk, size_t first) {
    size_t dropped = first - talk->first_seen;
    if (dropped)
        tell("The context is full, so the oldest %zu messages are dropped from it.%s", dropped,
             talk->system.length ? " The system message stays." : "");
}

/* The engine gets all that fits, and runs only what is new. Reasoning is forgotten. So is a turn that fails,
 * or that is stopped before its answer starts. */
static void take_turn(conversation *talk, nb_text message, bool *is_first) {
    const chat_settings *settings = talk->settings;
    size_t attached = talk->attached.length, before = talk->count, first;
    buffer_append(&talk->attached, message);
    add_message(talk, "user", text_in(&talk->attached));
    buffer_cut(&talk->attached, attached);
    if (!find_first_seen(talk, &first)) {
        keep_messages(talk, before);
        buffer_cut(&talk->attached, 0); /* or they might leave room for no message at all */
        if (attached)
            tell("The files that went with it are dropped too.");
        return;
    }
    tell_of_cut(talk, first);
    talk->first_seen = first;

    nb_prompt prompt = conversation_prompt(talk, first);
    reply result;
    bool answered = generate_reply(settings->session, &prompt, settings->sampling, *is_first, &result);
    *is_first = false;
    if (answered)
        check_whole(&result, settings->sampling);
    if (answered && (result.last.finish || result.answer.length)) {
        add_message(talk, "assistant", text_in(&result.answer));
        buffer_cut(&talk->attached, 0);
    } else {
        keep_messages(talk, before);
    }
    free_reply(&result);
    free((void *)prompt.messages);
}

static void converse(conversation *talk, FILE *history) {
    text_buffer text = {0};
    bool is_first = true, is_quoted;
    for (entry kind; !ferror(stdout) && (kind = read_message(&text, &is_quoted)) != ENTRY_END;) {
        if (kind == ENTRY_INTERRUPT)
            tell("To leave, press Ctrl-D or enter /bye.");
        if (kind != ENTRY_TEXT || is_blank_text(text_in(&text)))
            continue;
        trim_end(&text, "\n");
        remember_entry(text.data);
        add_to_history(history, text_in(&text));
        bool obeys = is_command(text.data);
        if (is_quoted)
            remove_quotes(&text);
        trim_end(&text, "\n");
        if (obeys && !obey(text.data, talk))
            break;
        if (!obeys && !is_blank_text(text_in(&text)))
            take_turn(talk, text_in(&text), &is_first);
        forget_interrupt();
    }
    free(text.data);
}

/* What every turn would fail on should fail now. Only generating judges a constraint and the biases. */
static bool check_settings(conversation *talk) {
    const chat_settings *settings = talk->settings;
    if (!check_can_go_on(talk, "the system message"))
        return false;
    if (!is_constrained(settings->sampling) && !settings->sampling->logit_bias_count)
        return true;
    nb_message question = {.role = "user", .content = text_of("?")};
    nb_prompt prompt = chat_prompt(settings->flags, &question, 1);
    nb_generation *generation = NULL;
    bool fine = check(nb_generation_create(settings->session, &prompt, settings->sampling, &generation));
    nb_generation_free(generation);
    return fine;
}

bool hold_chat(const chat_settings *settings) {
    conversation talk = {.settings = settings};
    if (settings->flags->system)
        buffer_append(&talk.system, text_of(settings->flags->system));
    catch_every_interrupt();
    bool fine = check_settings(&talk) && open_editor();
    if (fine) {
        const char *unwanted = getenv("NIBBLE_NO_HISTORY");
        bool keeps_history = settings->keeps_history && !(unwanted && *unwanted);
        FILE *history = keeps_history ? open_history(remember_entry) : NULL;
        tell("Enter a message, or /help. Ctrl-D leaves.");
        converse(&talk, history);
        if (history)
            fclose(history);
        close_editor();
        forget_interrupt();
    }
    catch_interrupt(false);
    free_conversation(&talk);
    return fine && !ferror(stdout);
}
