#include "reply.h"

#include "sampling.h"

#include <stdlib.h>
#include <unistd.h>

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
        print_safely(stderr, reasoning);
        fputs(faint ? "\033[22m" : "", stderr);
        result->line_is_open = reasoning.data[reasoning.length - 1] != '\n';
    }
    if (piece->text.length)
        end_reasoning_line(result);
    print_safely(stdout, piece->text);
    return flush_output();
}

static bool stream(nb_generation *generation, reply *result) {
    while (result->last.finish == NB_FINISH_NONE && !interrupted()) {
        const nb_piece *piece;
        double start = seconds();
        nb_status status = nb_generation_next(generation, &piece);
        if (status != NB_OK)
            return status == NB_ERROR_CANCELLED || check(status);
        *(piece->generated_tokens == 1 ? &result->prompt_seconds : &result->decode_seconds) +=
            seconds() - start;
        result->last = *piece;
        buffer_append(&result->answer, piece->text);
        buffer_append(&result->reasoning, piece->reasoning);
        if (!common.json && !show(piece, result))
            return false;
    }
    return true;
}

static bool print_as_json(const reply *result, uint64_t seed, const double *prefill, double decode) {
    static const char *const finishes[] = {"interrupted", "end_of_turn", "stop",
                                           "max_tokens",  "context",     "tool_calls"};
    const nb_piece *last = &result->last;
    nb_text answer = text_in(&result->answer), reasoning = text_in(&result->reasoning);
    yyjson_mut_doc *json = new_json();
    yyjson_mut_val *root = yyjson_mut_doc_get_root(json);
    yyjson_mut_obj_add_strn(json, root, "text", answer.data, answer.length);
    yyjson_mut_obj_add_strn(json, root, "reasoning", reasoning.data, reasoning.length);
    yyjson_mut_obj_add_str(json, root, "finish", finishes[last->finish]);
    yyjson_mut_obj_add_bool(json, root, "still_reasoning", last->still_reasoning);
    yyjson_mut_obj_add_uint(json, root, "prompt_tokens", last->prompt_tokens);
    yyjson_mut_obj_add_uint(json, root, "generated_tokens", last->generated_tokens);
    yyjson_mut_obj_add_uint(json, root, "seed", seed);
    if (prefill)
        yyjson_mut_obj_add_real(json, root, "prefill_tokens_per_s", *prefill);
    yyjson_mut_obj_add_real(json, root, "decode_tokens_per_s", decode);
    return print_json(json);
}

static bool report(const reply *result, uint64_t seed, bool whole_prompt_read) {
    const text_buffer *answer = &result->answer;
    const nb_piece *last = &result->last;
    double prefill = (double)last->prompt_tokens / result->prompt_seconds;
    double decode =
        last->generated_tokens > 1 ? (double)(last->generated_tokens - 1) / result->decode_seconds : 0;
    if (common.json)
        return print_as_json(result, seed, whole_prompt_read ? &prefill : NULL, decode);
    if (answer->length ? answer->data[answer->length - 1] != '\n' : !last->still_reasoning)
        putchar('\n');
    if (!flush_output())
        return false;
    if (whole_prompt_read)
        fprintf(stderr, "prompt: %zu tokens, %.1f tokens/s; ", last->prompt_tokens, prefill);
    fprintf(stderr, "answer: %zu tokens, %.1f tokens/s%s\n", last->generated_tokens, decode,
            last->still_reasoning ? "; it ended while still reasoning" : "");
    return true;
}

bool generate_reply(nb_session *session, const nb_prompt *prompt, const nb_generate_options *sampling,
                    bool is_uncached, reply *result) {
    *result = (reply){0};
    nb_generation *generation = NULL;
    double start = seconds();
    bool fine = check(nb_generation_create(session, prompt, sampling, &generation));
    result->prompt_seconds = seconds() - start;
    fine = fine && stream(generation, result);
    end_reasoning_line(result);
    nb_generation_free(generation);
    return fine && report(result, sampling->seed, is_uncached && result->last.generated_tokens > 0);
}

bool check_whole(const reply *result, const nb_generate_options *sampling) {
    nb_finish finish = result->last.finish;
    if (finish == NB_FINISH_CONTEXT)
        return fail("the context is full, which cut the answer short; raise -c%s",
                    is_constrained(sampling) ? "" : ", or limit the answer with -n");
    if (!is_constrained(sampling) || (finish == NB_FINISH_END_OF_TURN && !result->last.still_reasoning))
        return true;
    return fail("the answer was cut short, so it may not match the %s%s",
                sampling->regex.data ? "pattern" : "schema",
                finish == NB_FINISH_MAX_TOKENS ? "; raise -n" : "");
}

void free_reply(reply *result) {
    free(result->answer.data);
    free(result->reasoning.data);
}
