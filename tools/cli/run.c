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
    {"-n, --predict N", OPTION_LIMIT, &max_tokens, "most tokens in a reply (default -1: no limit)"},
    {"--temp T", OPTION_REAL, &sampling.temperature, "temperature (default 0: always the likeliest token)"},
    {"--top-k N", OPTION_COUNT, &sampling.top_k, "keep the N likeliest tokens (default 40; 0 keeps all)"},
    {"--top-p P", OPTION_FRACTION, &sampling.top_p, "keep the likeliest up to a total of P (default 0.95)"},
    {"--min-p P", OPTION_FRACTION, &sampling.min_p, "drop those under P times the likeliest (default 0.05)"},
    {"--repeat-penalty X", OPTION_REAL, &sampling.repeat_penalty, "on the last 64 tokens (default 1: none)"},
    {"-s, --seed N", OPTION_LIMIT, &seed, "for sampling (default -1: a random one)"},
    {"--stop TEXT", OPTION_TEXTS, &stops, "end the answer before TEXT; may be repeated"},
    {0},
};

typedef struct transcript {
    FILE *copy;
    char *text; /* from malloc; whole once `copy` is closed */
    size_t length;
} transcript;

typedef struct reply {
    transcript answer, reasoning;
    bool line_is_open; /* on stderr, after reasoning */
    nb_piece last;
    double prompt_seconds;
    double decode_seconds; /* for all tokens but the first, which comes with the prompt */
} reply;

static bool record(transcript *kept, nb_text text) {
    return fwrite(text.data, 1, text.length, kept->copy) == text.length || fail("out of memory");
}

static bool close_transcript(transcript *kept) {
    return kept->copy && fclose(kept->copy) == 0 && kept->text;
}

static void end_reasoning_line(reply *result) {
    if (result->line_is_open)
        fputc('\n', stderr);
    result->line_is_open = false;
}

/* On a terminal the reasoning is faint. */
static bool show(const nb_piece *piece, reply *result) {
    nb_text reasoning = piece->reasoning;
    if (reasoning.length) {
        bool faint = isatty(STDERR_FILENO);
        fputs(faint ? "\033[2m" : "", stderr);
        fwrite(reasoning.data, 1, reasoning.length, stderr);
        fputs(faint ? "\033[22m" : "", stderr);
        result->line_is_open = reasoning.data[reasoning.length - 1] != '\n';
    }
    if (piece->text.length)
        end_reasoning_line(result);
    fwrite(piece->text.data, 1, piece->text.length, stdout);
    return flush_output();
}

/* Ctrl-C ends the answer early, which is no failure. */
static bool stream_reply(nb_generation *generation, reply *result) {
    while (result->last.finish == NB_FINISH_NONE && !interrupted()) {
        const nb_piece *piece;
        double start = seconds();
        nb_status status = nb_generation_next(generation, &piece);
        if (status != NB_OK)
            return status == NB_ERROR_CANCELLED || check(status);
        *(piece->generated_tokens == 1 ? &result->prompt_seconds : &result->decode_seconds) +=
            seconds() - start;
        result->last = *piece;
        if (!record(&result->answer, piece->text) || !record(&result->reasoning, piece->reasoning) ||
            (!common.json && !show(piece, result)))
            return false;
    }
    return true;
}

static bool report(const reply *result, bool whole_prompt_read) {
    static const char *const finishes[] = {"interrupted", "end_of_turn", "stop", "max_tokens", "context"};
    const transcript *answer = &result->answer;
    const nb_piece *last = &result->last;
    double prefill = (double)last->prompt_tokens / result->prompt_seconds;
    double decode =
        last->generated_tokens > 1 ? (double)(last->generated_tokens - 1) / result->decode_seconds : 0;
    if (common.json)
        return print_jansson(
            json_pack("{s:s%, s:s%, s:s, s:b, s:I, s:I, s:I, s:o*, s:f}", "text", answer->text,
                      answer->length, "reasoning", result->reasoning.text, result->reasoning.length, "finish",
                      finishes[last->finish], "still_reasoning", last->still_reasoning, "prompt_tokens",
                      (json_int_t)last->prompt_tokens, "generated_tokens", (json_int_t)last->generated_tokens,
                      "seed", (json_int_t)sampling.seed, "prefill_tokens_per_s",
                      whole_prompt_read ? json_real(prefill) : NULL, "decode_tokens_per_s", decode));
    if (answer->length ? answer->text[answer->length - 1] != '\n' : !last->still_reasoning)
        putchar('\n');
    if (!flush_output())
        return false;
    if (whole_prompt_read)
        fprintf(stderr, "prompt: %zu tokens, %.1f tokens/s; ", last->prompt_tokens, prefill);
    fprintf(stderr, "answer: %zu tokens, %.1f tokens/s%s%s\n", last->generated_tokens, decode,
            last->still_reasoning ? "; it ended while still reasoning" : "",
            last->finish == NB_FINISH_CONTEXT ? "; the context is full (see -c)" : "");
    return true;
}

/* The caller frees the answer's text, whatever happens. */
static bool respond(nb_session *session, const nb_prompt *prompt, bool first_turn, reply *result) {
    *result = (reply){0};
    result->answer.copy = open_memstream(&result->answer.text, &result->answer.length);
    result->reasoning.copy = open_memstream(&result->reasoning.text, &result->reasoning.length);
    bool fine = (result->answer.copy && result->reasoning.copy) || fail("out of memory");
    catch_interrupt(true);
    nb_generation *generation = NULL;
    double start = seconds();
    fine = fine && check(nb_generation_create(session, prompt, &sampling, &generation));
    result->prompt_seconds = seconds() - start;
    fine = fine && stream_reply(generation, result);
    end_reasoning_line(result);
    nb_generation_free(generation);
    catch_interrupt(false);
    bool whole = close_transcript(&result->answer);
    whole = close_transcript(&result->reasoning) && whole;
    if (fine)
        fine =
            whole ? report(result, first_turn && result->last.generated_tokens > 0) : fail("out of memory");
    free(result->reasoning.text);
    return fine;
}

static bool respond_once(nb_session *session, nb_text text) {
    nb_message messages[2];
    nb_prompt prompt = make_prompt(&flags, text, messages);
    reply result;
    bool fine = respond(session, &prompt, true, &result);
    free(result.answer.text);
    return fine;
}

/* Each turn gives the engine the whole conversation, of which it runs only what is new. Reasoning is
 * forgotten, and so is a turn that fails. */
static bool chat(nb_session *session) {
    setlocale(LC_CTYPE, "");
    rl_outstream = stderr;
    fputs("Ctrl-C ends an answer, and Ctrl-D the chat.\n", stderr);
    nb_message *messages = NULL;
    size_t first = flags.system != NULL, count = first;
    bool fine = true;
    for (char *line; fine && (line = readline("> "));) {
        messages = allocated(reallocarray(messages, count + 2, sizeof *messages));
        reply result = {0};
        if (*line) {
            add_history(line);
            if (flags.system)
                messages[0] = (nb_message){"system", text_of(flags.system)};
            messages[count] = (nb_message){"user", text_of(line)};
            nb_prompt prompt = chat_prompt(&flags, messages, count + 1);
            bool answered = respond(session, &prompt, count == first, &result);
            forget_interrupt();
            if (answered) {
                messages[count + 1] = (nb_message){"assistant", {result.answer.text, result.answer.length}};
                count += 2;
                continue;
            }
            fine = !ferror(stdout);
        }
        free(result.answer.text);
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
    for (size_t i = 0; i < stops.count; i++)
        if (!*stops.items[i])
            return wrong_usage("--stop takes a text that is not empty");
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
