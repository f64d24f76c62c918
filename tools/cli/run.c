#include "prompt.h"

#include <editline/readline.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

static prompt_flags flags;
static text_list stops;
static int64_t max_tokens = -1, seed = -1;
static nb_generate_options sampling = {.size = sizeof sampling, .top_k = 40, .top_p = 0.95F, .min_p = 0.05F};

static const option options[] = {
    PROMPT_OPTIONS(flags),
    {"-n, --predict N", OPTION_LIMIT, &max_tokens, "most tokens in an answer (default -1: no limit)"},
    {"--temp T", OPTION_REAL, &sampling.temperature, "temperature (default 0: always the likeliest token)"},
    {"--top-k N", OPTION_COUNT, &sampling.top_k, "keep the N likeliest tokens (default 40; 0 keeps all)"},
    {"--top-p P", OPTION_FRACTION, &sampling.top_p, "keep the likeliest up to a total of P (default 0.95)"},
    {"--min-p P", OPTION_FRACTION, &sampling.min_p, "drop those under P times the likeliest (default 0.05)"},
    {"--repeat-penalty X", OPTION_REAL, &sampling.repeat_penalty, "on the last 64 tokens (default 1: none)"},
    {"-s, --seed N", OPTION_LIMIT, &seed, "for sampling (default -1: a random one)"},
    {"--stop TEXT", OPTION_TEXTS, &stops, "end the answer before TEXT; may be repeated"},
    {0},
};

typedef struct answer {
    char *text; /* from malloc */
    size_t length;
    nb_piece last;
    double prompt_seconds;
    double decode_seconds; /* for all tokens but the first, which comes with the prompt */
} answer;

/* Ctrl-C ends the answer early, which is no failure. */
static bool stream_answer(nb_generation *generation, FILE *copy, answer *result) {
    while (result->last.finish == NB_FINISH_NONE && !interrupted()) {
        const nb_piece *piece;
        double start = seconds();
        nb_status status = nb_generation_next(generation, &piece);
        if (status != NB_OK)
            return status == NB_ERROR_CANCELLED || check(status);
        *(piece->generated_tokens == 1 ? &result->prompt_seconds : &result->decode_seconds) +=
            seconds() - start;
        result->last = *piece;
        if (fwrite(piece->text.data, 1, piece->text.length, copy) != piece->text.length)
            return fail("out of memory");
        if (!common.json)
            fwrite(piece->text.data, 1, piece->text.length, stdout);
        if (!flush_output())
            return false;
    }
    return true;
}

static bool report(const answer *result, bool whole_prompt_read) {
    static const char *const finishes[] = {"interrupted", "end_of_turn", "stop", "max_tokens", "context"};
    const nb_piece *last = &result->last;
    double prefill = (double)last->prompt_tokens / result->prompt_seconds;
    double decode =
        last->generated_tokens > 1 ? (double)(last->generated_tokens - 1) / result->decode_seconds : 0;
    if (common.json)
        return print_json(json_pack(
            "{s:s%, s:s, s:I, s:I, s:I, s:o*, s:f}", "text", result->text, result->length, "finish",
            finishes[last->finish], "prompt_tokens", (json_int_t)last->prompt_tokens, "generated_tokens",
            (json_int_t)last->generated_tokens, "seed", (json_int_t)sampling.seed, "prefill_tokens_per_s",
            whole_prompt_read ? json_real(prefill) : NULL, "decode_tokens_per_s", decode));
    if (result->length == 0 || result->text[result->length - 1] != '\n')
        putchar('\n');
    if (!flush_output())
        return false;
    if (whole_prompt_read)
        fprintf(stderr, "prompt: %zu tokens, %.1f tokens/s; ", last->prompt_tokens, prefill);
    fprintf(stderr, "answer: %zu tokens, %.1f tokens/s%s\n", last->generated_tokens, decode,
            last->finish == NB_FINISH_CONTEXT ? "; the context is full (see -c)" : "");
    return true;
}

/* The caller frees the answer's text, whatever happens. */
static bool respond(nb_session *session, const nb_prompt *prompt, bool first_turn, answer *result) {
    *result = (answer){0};
    FILE *copy = open_memstream(&result->text, &result->length);
    if (!copy)
        return fail("out of memory");
    catch_interrupt(true);
    nb_generation *generation = NULL;
    double start = seconds();
    bool fine = check(nb_generation_create(session, prompt, &sampling, &generation));
    result->prompt_seconds = seconds() - start;
    fine = fine && stream_answer(generation, copy, result);
    nb_generation_free(generation);
    catch_interrupt(false);
    if (fclose(copy) != 0 || !result->text) {
        if (fine)
            fail("out of memory");
        return false;
    }
    return fine && report(result, first_turn && result->last.generated_tokens > 0);
}

static bool respond_once(nb_session *session, nb_text text) {
    nb_message messages[2];
    nb_prompt prompt = make_prompt(&flags, text, messages);
    answer result;
    bool fine = respond(session, &prompt, true, &result);
    free(result.text);
    return fine;
}

/* Each turn gives the engine the whole conversation, of which it runs only what is new. A turn that
 * fails is forgotten. */
static bool chat(nb_session *session) {
    setlocale(LC_CTYPE, "");
    rl_outstream = stderr;
    fputs("Ctrl-C ends an answer, and Ctrl-D the chat.\n", stderr);
    nb_message *messages = NULL;
    size_t first = flags.system != NULL, count = first;
    bool fine = true;
    for (char *line; fine && (line = readline("> "));) {
        nb_message *more = reallocarray(messages, count + 2, sizeof *messages);
        messages = more ? more : messages;
        answer result = {0};
        if (!more) {
            fine = fail("out of memory");
        } else if (*line) {
            add_history(line);
            if (flags.system)
                messages[0] = (nb_message){"system", text_of(flags.system)};
            messages[count] = (nb_message){"user", text_of(line)};
            nb_prompt prompt = {.size = sizeof prompt, .messages = messages, .message_count = count + 1};
            bool answered = respond(session, &prompt, count == first, &result);
            forget_interrupt();
            if (answered) {
                messages[count + 1] = (nb_message){"assistant", {result.text, result.length}};
                count += 2;
                continue;
            }
            fine = !ferror(stdout);
        }
        free(result.text);
        free(line);
    }
    fputc('\n', stderr);
    for (size_t i = first; i < count; i++)
        free((char *)messages[i].content.data);
    free(messages);
    return fine;
}

static bool converse(nb_session *session, const char *prompt) {
    if (prompt)
        return respond_once(session, text_of(prompt));
    if (isatty(STDIN_FILENO) && !flags.raw)
        return chat(session);
    char *text;
    size_t length;
    bool fine = read_input(&text, &length) && respond_once(session, (nb_text){text, length});
    free(text);
    return fine;
}

static outcome run(char **arguments, size_t count) {
    if (check_prompt_flags(&flags) != DONE)
        return WRONG_USAGE;
    if (max_tokens == 0)
        return wrong_usage("-n takes 1 or more, or -1 for no limit");
    sampling.max_tokens = max_tokens < 0 ? 0 : (uint32_t)max_tokens;
    sampling.stop = stops.items;
    sampling.stop_count = stops.count;
    if (sampling.top_p == 0) /* to the library, 0 is no limit */
        sampling.top_k = 1;
    uint32_t chosen = (uint32_t)seed;
    if (seed < 0 && getrandom(&chosen, sizeof chosen, 0) != sizeof chosen)
        chosen = (uint32_t)getpid();
    sampling.seed = chosen;
    nb_session_options settings = session_options();
    settings.sequences = 1;
    nb_model *model = NULL;
    nb_session *session = NULL;
    bool done = open_model(arguments[0], &model) && check(nb_session_create(model, &settings, &session)) &&
                converse(session, count > 1 ? arguments[1] : NULL);
    nb_session_free(session);
    nb_model_close(model);
    return done ? DONE : FAILED;
}

const command run_command = {
    .name = "run",
    .arguments = "MODEL [PROMPT]",
    .least_arguments = 1,
    .most_arguments = 2,
    .summary = "Stream an answer; with no prompt, read stdin or chat on a terminal",
    .example = "nibble run HuggingFaceTB/SmolLM2-135M-Instruct 'Write a haiku about rain.' --temp 0.7 -n 64",
    .options = options,
    .runs_model = true,
    .run = run,
};
