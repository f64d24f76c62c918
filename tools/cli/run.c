#include "chat/chat.h"
#include "common/prompt.h"
#include "reply.h"
#include "sampling.h"

#include <stdlib.h>
#include <unistd.h>

static prompt_flags flags;
static sampling_flags sampling_flag;
static bool no_history;

static const option options[] = {
    PROMPT_OPTIONS(flags),
    {"--reasoning-effort E", OPTION_TEXT, &flags.reasoning_effort,
     "minimal, low, medium or high, for a model that has such levels"},
    {"--chat-template-kwargs J", OPTION_TEXT, &flags.template_arguments,
     "a JSON object of further variables for the chat template"},
    SAMPLING_OPTIONS(sampling_flag),
    {"--no-history", OPTION_SWITCH, &no_history, "in a chat, neither read nor write the history file"},
    {0},
};

/* `given` may be NULL. Stdin follows it after a blank line. */
static bool read_prompt(const char *given, bool reads_stdin, text_buffer *prompt) {
    buffer_append(prompt, text_of(given ? given : ""));
    if (!reads_stdin)
        return !is_blank_text(text_in(prompt)) || flags.raw || fail("the prompt is empty");
    char *input;
    size_t length;
    bool fine = read_input(&input, &length);
    if (fine && is_blank_text((nb_text){input, length}))
        fine = fail("stdin is empty; pipe a text in, or give the prompt as an argument alone");
    if (fine) {
        buffer_append(prompt, text_of(given ? "\n\n" : ""));
        buffer_append(prompt, (nb_text){input, length});
    }
    free(input);
    return fine;
}

static bool respond_once(nb_session *session, nb_text text, const nb_generate_options *sampling) {
    nb_message messages[2];
    nb_prompt prompt = make_prompt(&flags, text, messages);
    reply result;
    catch_interrupt(true);
    bool fine = generate_reply(session, &prompt, sampling, true, &result) && check_whole(&result, sampling);
    catch_interrupt(false);
    free_reply(&result);
    return fine;
}

/* Chats if `prompt` is NULL. */
static bool converse(const char *path, const text_buffer *prompt, nb_generate_options *sampling) {
    nb_session_options settings = session_options();
    settings.sequences = 1;
    nb_model *model = NULL;
    nb_session *session = NULL;
    bool done = open_model(path, model_options(&settings, NB_USE_SESSION), &model) &&
                settle_sampling(&sampling_flag, model, sampling) &&
                check(nb_session_create(model, &settings, &session));
    if (done && prompt)
        done = respond_once(session, text_in(prompt), sampling);
    else if (done)
        done = hold_chat(&(chat_settings){model, session, &flags, sampling, .keeps_history = !no_history});
    nb_session_free(session);
    nb_model_close(model);
    return done;
}

/* To the library a budget of 0 is no limit. To llama.cpp's users it is no reasoning. */
static outcome apply_empty_budget(void) {
    if (!was_given(&sampling_flag.reasoning_budget) || sampling_flag.reasoning_budget < 0)
        return DONE;
    if (flags.raw)
        return wrong_usage("--reasoning-budget needs the chat template, which --raw turns off");
    if (sampling_flag.reasoning_budget > 0)
        return DONE;
    if (chat_prompt(&flags, NULL, 0).thinking == NB_THINKING_ON)
        return wrong_usage("--reasoning-budget 0 leaves no room for --reasoning on");
    flags.reasoning = "off";
    return DONE;
}

static outcome run(char **arguments, size_t count) {
    if (check_prompt_flags(&flags) != DONE || apply_empty_budget() != DONE)
        return WRONG_USAGE;
    bool has_dash = count > 1 && strcmp(arguments[count - 1], "-") == 0;
    if (count - has_dash > 2)
        return wrong_usage("too many arguments; put quotes around the prompt");
    const char *given = count - has_dash == 2 ? arguments[1] : NULL;
    bool is_chat = count == 1 && isatty(STDIN_FILENO) && !flags.raw;

    nb_generate_options sampling;
    text_buffer prompt = {0};
    outcome result = read_sampling_flags(&sampling_flag, is_chat, &sampling);
    if (result == DONE && !is_chat && !read_prompt(given, has_dash || !given, &prompt))
        result = FAILED;
    if (result == DONE && !converse(arguments[0], is_chat ? NULL : &prompt, &sampling))
        result = FAILED;
    free(prompt.data);
    free_sampling(&sampling);
    return result;
}

const command run_command = {
    .name = "run",
    .arguments = "MODEL [PROMPT] [-]",
    .min_arguments = 1,
    .max_arguments = 3,
    .summary = "Stream an answer, or chat on a terminal; - adds stdin to the prompt",
    .example = "nibble run HuggingFaceTB/SmolLM2-135M-Instruct 'Write a haiku about rain.' --temp 0.7 -n 64",
    .options = options,
    .runs_model = true,
    .run = run,
};
