#include "generation.h"

#include "request/fields.h"

#include <inttypes.h>
#include <stdlib.h>
#include <time.h>

enum { MAX_SCORED_BYTES = 32 << 20, GATHERING_MILLISECONDS = 250 };
enum { MAX_ANSWERS_BYTES = 512 << 20, MAX_COMPILING_SECONDS = 10 };

/* ---- Starting ---- */

generation *new_generation(exchange *request, const reply_writer *writer) {
    generation *run = allocate(request, 1, sizeof *run);
    nb_prompt *prompt = allocate(request, 1, sizeof *prompt);
    if (!run || !prompt)
        return NULL;
    prompt->size = sizeof *prompt;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    *run = (generation){.prompts = prompt,
                        .prompt_count = 1,
                        .copies = 1,
                        .options = request->engine->sampling,
                        .wishes = {.size = sizeof run->wishes},
                        .writer = writer,
                        .created = now.tv_sec};
    snprintf(run->id, sizeof run->id, "%08" PRIx32 "%08" PRIx32 "%x", (uint32_t)now.tv_sec,
             (uint32_t)now.tv_nsec, (unsigned)request->socket);
    return run;
}

static void end_generation(void *state) {
    generation *run = state;
    end_job(&run->work);
    for (size_t i = 0; i < run->answer_count; i++)
        free_events(run->answers[i].scored);
}

static double thread_seconds(void) {
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return (double)used.tv_sec + 1e-9 * (double)used.tv_nsec;
}

/* The library limits what one answer may cost, but each has its own tokens and compiles its own grammar. */
static void limit_answers(exchange *request, const generation *run, size_t added, double start_time) {
    bool has_grammar = run->constraint_field || run->prompts->tool_count;
    const char *field = run->copies > 1 ? "n" : "prompt";
    if (request->memory.library_bytes > MAX_ANSWERS_BYTES)
        refuse(request, MHD_HTTP_BAD_REQUEST, field,
               "the prompts and grammars of %zu choices take more than %d MiB; ask for fewer in n or prompt",
               added, MAX_ANSWERS_BYTES >> 20);
    if (has_grammar && thread_seconds() - start_time > MAX_COMPILING_SECONDS)
        refuse(request, MHD_HTTP_BAD_REQUEST, field,
               "the grammars of %zu choices take more than %d s to compile; ask for fewer in n or prompt",
               added, MAX_COMPILING_SECONDS);
}

/* The library knows no fields, but its message says which of its arguments is at fault. NULL if that is the
 * prompt. */
static const char *field_at_fault(exchange *request, const generation *run, const char *message) {
    if (strstr(message, "stop string"))
        return request->route == MESSAGES ? "stop_sequences" : "stop";
    if (strstr(message, "of the tool '"))
        return has_functions(request) ? "functions" : "tools";
    bool is_about_constraint = strstr(message, "schema") || strstr(message, "regular expression");
    return is_about_constraint ? run->constraint_field : NULL;
}

static void refuse_answer(exchange *request, const generation *run, size_t prompt, nb_status status) {
    const char *field = field_at_fault(request, run, nb_error_message());
    char message[MESSAGE_BYTES];
    snprintf(message, sizeof message, "%s: %s", field ? field : "", nb_error_message());
    if (field)
        refuse_for(request, status, field, message);
    else if (run->prompt_count > 1)
        refuse_item(request, status, "prompt", prompt, nb_error_message());
    else
        passed(request, status);
}

static void add_answers(exchange *request, generation *run) {
    double start_time = thread_seconds();
    for (size_t i = 0; i < run->answer_count; i++) {
        if (i > 0)
            limit_answers(request, run, i, start_time);
        if (client_has_left(&run->work)) /* many long prompts take a while to tokenize */
            refuse_for(request, NB_ERROR_CANCELLED, NULL, "the client has left");
        if (is_refused(request))
            return;
        nb_generate_options options = run->options;
        options.seed += i % run->copies;
        listener *own = &run->answers[i].listener;
        *own = (listener){&run->work, i};
        nb_status status = add_answer(own, &run->prompts[i / run->copies], &options, run->wishes);
        if (status != NB_OK)
            refuse_answer(request, run, i / run->copies, status);
    }
}

/* The library refuses a blank question, as it is most often a slip. But frameworks send one to run an agent
 * on its instructions alone, and chat pages to ask for more. */
static void drop_blank_question(nb_prompt *prompt) {
    if (prompt->message_count < 2)
        return;
    const nb_message *last = &prompt->messages[prompt->message_count - 1], *before = last - 1;
    bool follows_question = strcmp(before->role, "user") == 0 || strcmp(before->role, "tool") == 0;
    if (strcmp(last->role, "user") == 0 && is_blank_text(last->content) && !follows_question)
        prompt->message_count--;
}

static bool start(exchange *request, generation *run) {
    size_t count = run->prompt_count * run->copies;
    refuse_fields_of_other_routes(request);
    if (is_refused(request))
        return false;
    drop_blank_question(run->prompts);
    run->answers = allocate(request, count, sizeof *run->answers);
    if (!queue_job(request, &run->work, count, run->stream))
        return false;
    run->answer_count = count;
    request->state = run;
    request->release = end_generation;
    add_answers(request, run);
    if (is_refused(request))
        run->work.abandoned = true;
    return !is_refused(request);
}

size_t count_prompt_tokens(exchange *request, const generation *run) {
    refuse_fields_of_other_routes(request);
    if (is_refused(request))
        return 0;
    drop_blank_question(run->prompts);
    int32_t *ids = NULL;
    size_t count = 0;
    passed(request, nb_tokenize_prompt(request->engine->tokenizer, run->prompts, &ids, &count));
    nb_free(ids);
    return count;
}

/* ---- Gathering ---- */

/* The hooks that are due: none for a whole reply, and none after a refusal. */
static const reply_writer *hooks(const exchange *request, const generation *run) {
    static const reply_writer none;
    return run->stream && !is_refused(request) ? run->writer : &none;
}

static void close_part(exchange *request, generation *run, const answer *of) {
    if (of->part_count && hooks(request, run)->close_part)
        run->writer->close_part(request, run, of);
}

static bool open_part(exchange *request, generation *run, answer *of, answer_part part) {
    close_part(request, run, of);
    answer_part *parts = reallocate(request, of->parts, (of->part_count + 1) * sizeof *parts);
    if (!parts)
        return false;
    of->parts = parts;
    parts[of->part_count++] = part;
    if (hooks(request, run)->open_part)
        run->writer->open_part(request, run, of);
    return true;
}

static void extend_part(exchange *request, generation *run, const answer *of, nb_text text) {
    if (text.length && append_text(request, &last_part(of)->text, text) && hooks(request, run)->extend_part)
        run->writer->extend_part(request, run, of, text);
}

static void gather_text(exchange *request, generation *run, answer *of, part_kind kind, nb_text text) {
    bool is_open = of->part_count && last_part(of)->kind == kind;
    if (text.length && (is_open || open_part(request, run, of, (answer_part){.kind = kind})))
        extend_part(request, run, of, text);
}

static void gather_call(exchange *request, generation *run, answer *of, const nb_tool_call *call) {
    if (call->name.length)
        open_part(request, run, of,
                  (answer_part){.kind = CALL_PART,
                                .call_id = keep_text(request, call->id),
                                .name = keep_text(request, call->name)});
    if (!is_refused(request))
        extend_part(request, run, of, call->arguments);
}

/* A token that ends one call may go on with text, and then begin another call. */
static void gather_piece(exchange *request, generation *run, answer *of, const nb_piece *piece) {
    size_t i = 0;
    for (; i < piece->call_count && !piece->calls[i].call.name.length; i++)
        gather_call(request, run, of, &piece->calls[i].call);
    if (!run->hides_reasoning)
        gather_text(request, run, of, REASONING_PART, piece->reasoning);
    gather_text(request, run, of, TEXT_PART, piece->text);
    for (; i < piece->call_count; i++)
        gather_call(request, run, of, &piece->calls[i].call);
    of->finish = piece->finish;
    if (piece->finish == NB_FINISH_STOP)
        of->stop = keep_text(request, piece->stop);
    if (piece->finish)
        close_part(request, run, of);
}

static void count_tokens(generation *run, answer *of, const event *heard) {
    const nb_piece *piece = &heard->piece;
    if (!of->tokens && heard->choice % run->copies == 0) {
        run->usage.prompt += piece->prompt_tokens;
        run->usage.cached += heard->cached_tokens;
    }
    if (run->prompt_only)
        return;
    run->usage.generated += piece->generated_tokens - of->tokens;
    of->tokens = piece->generated_tokens;
    if (piece->reasoning.length) { /* so the tokens before it, such as a marker, were reasoning too */
        run->usage.reasoning += of->tokens - of->reasoning_tokens;
        of->reasoning_tokens = of->tokens;
    }
}

static size_t size_of_event(const event *heard) {
    return sizeof *heard + heard->top_count * sizeof *heard->top;
}

static void keep_scored(exchange *request, generation *run, answer *of, event *heard) {
    heard->next = NULL;
    if (of->scored)
        of->last_scored->next = heard;
    else
        of->scored = heard;
    of->last_scored = heard;
    if (reserve_memory(request, size_of_event(heard)))
        run->scored_bytes += size_of_event(heard);
    if (run->scored_bytes > MAX_SCORED_BYTES)
        refuse(request, MHD_HTTP_BAD_REQUEST, "logprobs",
               "more than %d MiB of logprobs wait to be sent: ask for fewer, or stream",
               MAX_SCORED_BYTES >> 20);
}

void drop_scored(exchange *request, generation *run, answer *of) {
    size_t bytes = 0;
    for (const event *heard = of->scored; heard; heard = heard->next)
        bytes += size_of_event(heard);
    free_events(of->scored);
    of->scored = NULL;
    run->scored_bytes -= bytes;
    return_memory(request, bytes);
}

static void gather_token(exchange *request, generation *run, answer *of, const event *heard) {
    count_tokens(run, of, heard);
    if (!run->begun && hooks(request, run)->begin)
        run->writer->begin(request, run);
    run->begun = true;
    if (run->prompt_only)
        of->finish = NB_FINISH_MAX_TOKENS;
    else
        gather_piece(request, run, of, &heard->piece);
    if (hooks(request, run)->token)
        run->writer->token(request, run, of);
}

/* Waits for events, and gathers them. Returns whether the job is over. */
static bool gather(exchange *request, generation *run, int milliseconds) {
    event *events;
    bool over = await_job(&run->work, milliseconds, &events);
    while (events && !is_refused(request)) {
        event *heard = events;
        events = heard->next;
        answer *of = &run->answers[heard->choice];
        bool is_scored = run->wishes.logprobs && (heard->in_prompt || !run->prompt_only);
        if (is_scored)
            keep_scored(request, run, of, heard);
        if (!heard->in_prompt && !is_refused(request)) /* a writer may drop the events that are scored */
            gather_token(request, run, of, heard);
        if (!is_scored)
            free(heard);
    }
    free_events(events);
    if (over && run->work.status != NB_OK)
        refuse_for(request, run->work.status, NULL, run->work.message);
    return over;
}

/* ---- Replying ---- */

static bool send_next_events(exchange *request, int milliseconds) {
    generation *run = request->state;
    bool over = gather(request, run, milliseconds);
    if (over && hooks(request, run)->end)
        run->writer->end(request, run);
    if (!is_refused(request))
        return !over;
    run->work.abandoned = true;
    if (run->writer->fail) {
        refusal cause = request->refused;
        request->refused = (refusal){0}; /* or no event could be written */
        run->writer->fail(request, run, &cause);
    }
    return false;
}

static void send_ping(exchange *request) {
    generation *run = request->state;
    if (hooks(request, run)->ping)
        run->writer->ping(request, run);
}

yyjson_doc *read_arguments(exchange *request, const answer_part *call) {
    yyjson_alc allocator = json_allocator(request);
    return yyjson_read_opts(call->text.data, call->text.length, YYJSON_READ_NUMBER_AS_RAW, &allocator, NULL);
}

void run_generation(exchange *request, generation *run) {
    if (!start(request, run))
        return;
    if (run->stream) {
        request->next_events = send_next_events;
        request->ping = send_ping;
        return;
    }
    /* What has been gathered counts against the budget, and what waits does not. */
    while (!gather(request, run, GATHERING_MILLISECONDS) && !is_refused(request))
        continue;
    if (is_refused(request))
        run->work.abandoned = true;
    else
        run->writer->whole(request, run);
}
