#include "common/prompt.h"

#include <editline/readline.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

static prompt_flags flags;
static text_list stops;
static int64_t max_tokens, seed = -1;
static nb_generate_options asked; /* the sampling flags; only those that were given count */
static nb_generate_options sampling = {.size = sizeof sampling, .top_k = 40, .top_p = 0.95F, .min_p = 0.05F};

static const option options[] = {
    PROMPT_OPTIONS(flags),
    {"-n, --predict N", OPTION_LIMIT, &max_tokens,
     "most tokens in a reply; -1: no limit (default: the model's, or -1)"},
    {"--temp T", OPTION_REAL, &asked.temperature, "temperature; 0 is greedy (default: the model's, or 0)"},
    {"--top-k N", OPTION_COUNT, &asked.top_k,
     "keep the N likeliest; 0 keeps all (default: the model's, or 40)"},
    {"--top-p P", OPTION_FRACTION, &asked.top_p,
     "keep the likeliest up to P (default: the model's, or 0.95)"},
    {"--min-p P", OPTION_FRACTION, &asked.min_p,
     "drop under P times the likeliest (default: the model's, or 0.05)"},
    {"--repeat-penalty X", OPTION_REAL, &asked.repeat_penalty,
     "on the last 64 tokens (default: the model's, or 1)"},
    {"-s, --seed N", OPTION_LIMIT, &seed,
     "-1 is random (default: 0; random in a chat or with a sampling flag)"},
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

static bool print_reply_as_json(const reply *result, const double *prefill, double decode) {
    static const char *const finishes[] = {"interrupted", "end_of_turn", "stop", "max_tokens", "context"};
    const nb_piece *last = &result->last;
    yyjson_mut_doc *json = new_json();
    yyjson_mut_val *root = yyjson_mut_doc_get_root(json);
    yyjson_mut_obj_add_strn(json, root, "text", result->answer.text, result->answer.length);
    yyjson_mut_obj_add_strn(json, root, "reasoning", result->reasoning.text, result->reasoning.length);
    yyjson_mut_obj_add_str(json, root, "finish", finishes[last->finish]);
    yyjson_mut_obj_add_bool(json, root, "still_reasoning", last->still_reasoning);
    yyjson_mut_obj_add_uint(json, root, "prompt_tokens", last->prompt_tokens);
    yyjson_mut_obj_add_uint(json, root, "generated_tokens", last->generated_tokens);
    yyjson_mut_obj_add_uint(json, root, "seed", sampling.seed);
    if (prefill)
        yyjson_mut_obj_add_real(json, root, "prefill_tokens_per_s", *prefill);
    yyjson_mut_obj_add_real(json, root, "decode_tokens_per_s", decode);
    return print_json(json);
}

static bool report(const reply *result, bool whole_prompt_read) {
    const transcript *answer = &result->answer;
    const nb_piece *last = &result->last;
    double prefill = (double)last->prompt_tokens / result->prompt_seconds;
    double decode =
        last->generated_tokens > 1 ? (double)(last->generated_tokens - 1) / result->decode_seconds : 0;
    if (common.json)
        return print_reply_as_json(result, whole_prompt_read ? &prefill : NULL, decode);
    if (answer->length ? answer->text[answer->length - 1] != '\n' : !last->still_reasoning)
        putchar('\n');
    if (!flush_output())
        return false;
    if (whole_prompt_read)
        fprintf(stderr, "prompt: %zu tokens, %.1f tokens/s; ", last->prompt_tokens, prefill);
    fprintf(stderr, "answer: %zu tokens, %.1f tokens/s%s\n", last->generated_tokens, decode,
            last->still_reasoning ? "; it ended while still reasoning" : "");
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
    if (fine && result->last.finish == NB_FINISH_CONTEXT)
        return fail("the context is full, which cut the answer short; raise -c, or limit the answer with -n");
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
                messages[0] = (nb_message){.role = "system", .content = text_of(flags.system)};
            messages[count] = (nb_message){.role = "user", .content = text_of(line)};
            nb_prompt prompt = chat_prompt(&flags, messages, count + 1);
            bool answered = respond(session, &prompt, count == first, &result);
            forget_interrupt();
            if (answered) {
                messages[count + 1] =
                    (nb_message){.role = "assistant", .content = {result.answer.text, result.answer.length}};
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

/* ---- The prompt and the settings ---- */

static bool is_blank(const char *text, size_t length) {
    return strspn(text, " \t\r\n") == length;
}

/* `given` may be NULL. Stdin follows it after a blank line. The caller frees `*text`, whatever happens. */
static bool read_prompt(const char *given, bool reads_stdin, char **text, size_t *length) {
    if (!reads_stdin) {
        *text = format_text("%s", given);
        *length = strlen(given);
        return !is_blank(*text, *length) || flags.raw || fail("the prompt is empty");
    }
    if (!read_input(text, length))
        return false;
    if (is_blank(*text, *length))
        return fail("stdin is empty; pipe a text in, or give the prompt as an argument alone");
    if (!given)
        return true;
    static const char gap[] = "\n\n";
    size_t start = strlen(given) + strlen(gap);
    char *joined = allocated(malloc(start + *length + 1));
    snprintf(joined, start + 1, "%s%s", given, gap);
    memcpy(joined + start, *text, *length + 1);
    free(*text);
    *text = joined;
    *length += start;
    return true;
}

static void choose_seed(bool is_chat) {
    bool samples_by_flag = was_given(&asked.temperature) || was_given(&asked.top_k) ||
                           was_given(&asked.top_p) || was_given(&asked.min_p);
    bool is_random = was_given(&seed) ? seed < 0 : is_chat || samples_by_flag;
    uint32_t chosen = seed < 0 ? 0 : (uint32_t)seed;
    if (is_random && getrandom(&chosen, sizeof chosen, 0) != sizeof chosen)
        chosen = (uint32_t)getpid();
    sampling.seed = chosen;
}

/* A flag counts before what the model publishes, and that before the command's default. */
static bool settle_sampling(const nb_model *model) {
    if (!check(nb_model_get_sampling(model, &sampling)))
        return false;
    if (was_given(&asked.temperature))
        sampling.temperature = asked.temperature;
    if (was_given(&asked.top_k))
        sampling.top_k = asked.top_k;
    if (was_given(&asked.top_p))
        sampling.top_p = nb_given_top_p(asked.top_p);
    if (was_given(&asked.min_p))
        sampling.min_p = asked.min_p;
    if (was_given(&asked.repeat_penalty))
        sampling.repeat_penalty = asked.repeat_penalty;
    if (was_given(&max_tokens))
        sampling.max_tokens = max_tokens < 0 ? UINT32_MAX : (uint32_t)max_tokens;
    sampling.stop = stops.items;
    sampling.stop_count = stops.count;
    return true;
}

/* Chats if the prompt's data is NULL. */
static bool converse(const char *path, nb_text prompt) {
    nb_session_options settings = session_options();
    settings.sequences = 1;
    nb_model *model = NULL;
    nb_session *session = NULL;
    choose_seed(!prompt.data);
    bool done = open_model(path, model_options(&settings, NB_USE_SESSION), &model) &&
                settle_sampling(model) && check(nb_session_create(model, &settings, &session)) &&
                (prompt.data ? respond_once(session, prompt) : chat(session));
    nb_session_free(session);
    nb_model_close(model);
    return done;
}

static outcome run(char **arguments, size_t count) {
    if (check_prompt_flags(&flags) != DONE)
        return WRONG_USAGE;
    if (was_given(&max_tokens) && max_tokens == 0)
        return wrong_usage("-n takes 1 or more, or -1 for no limit");
    for (size_t i = 0; i < stops.count; i++)
        if (!*stops.items[i])
            return wrong_usage("--stop takes a text that is not empty");
    bool has_dash = count > 1 && strcmp(arguments[count - 1], "-") == 0;
    if (count - has_dash > 2)
        return wrong_usage("too many arguments; put quotes around the prompt");
    const char *given = count - has_dash == 2 ? arguments[1] : NULL;
    bool is_chat = count == 1 && isatty(STDIN_FILENO) && !flags.raw;

    char *text = NULL;
    size_t length = 0;
    bool done = (is_chat || read_prompt(given, has_dash || !given, &text, &length)) &&
                converse(arguments[0], (nb_text){text, length});
    free(text);
    return done ? DONE : FAILED;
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
