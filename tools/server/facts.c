/* The routes that do not run the model. */
#include "exchange.h"

#include "../cli/prompt.h"

#include <inttypes.h>
#include <stdlib.h>

void tokenize_route(exchange *request) {
    nb_text text = read_text(request, "content");
    uint32_t flags = read_flag(request, request->body, "add_special", false) ? NB_TOKENIZE_ADD_SPECIAL : 0;
    flags |= read_flag(request, request->body, "parse_special", true) ? NB_TOKENIZE_PARSE_SPECIAL : 0;
    int32_t *ids = NULL;
    size_t count;
    if (!request->refusal &&
        passed(request, nb_tokenize(request->engine->tokenizer, text, flags, &ids, &count)))
        request->reply = json_pack("{s:o}", "tokens", ids_as_json(ids, count));
    nb_free(ids);
}

void model_route(exchange *request) {
    request->reply =
        json_pack("{s:s, s:s, s:i, s:s, s:I}", "id", request->model_name, "object", "model", "created", 0,
                  "owned_by", "nibble", "max_model_len", (json_int_t)request->engine->settings.context);
}

void models_route(exchange *request) {
    model_route(request);
    request->reply = json_pack("{s:s, s:[o]}", "object", "list", "data", request->reply);
}

void health_route(exchange *request) {
    request->reply = json_pack("{s:s}", "status", "ok");
}

void metrics_route(exchange *request) {
    static const struct {
        const char *name, *type, *help;
    } metrics[COUNTERS] = {
        [IN_FLIGHT] = {"in_flight", "gauge", "Answers and scoring calls that wait or run."},
        [RUNNING] = {"running", "gauge", "Answers in the latest step."},
        [REQUESTS] = {"requests_total", "counter", "HTTP requests that got a reply."},
        [REFUSED] = {"refused_total", "counter", "Replies with a status of 400 or more."},
        [CANCELLED] = {"cancelled_total", "counter", "Answers and scoring calls that were stopped early."},
        [STEPS] = {"steps_total", "counter", "Steps that the answers took."},
        [PROMPT_TOKENS] = {"prompt_tokens_total", "counter", "Tokens in prompts, cached ones included."},
        [CACHED_TOKENS] = {"cached_tokens_total", "counter", "Tokens in answers' prompts that were cached."},
        [GENERATED_TOKENS] = {"generated_tokens_total", "counter", "Tokens generated."},
    };
    size_t length;
    FILE *to = open_memstream(&request->text, &length);
    for (counter i = 0; to && i < COUNTERS; i++) {
        const char *name = metrics[i].name;
        fprintf(to, "# HELP nibble_%s %s\n# TYPE nibble_%s %s\nnibble_%s %" PRIu64 "\n", name,
                metrics[i].help, name, metrics[i].type, name, (uint64_t)request->engine->counts[i]);
    }
    if (to && (ferror(to) | fclose(to)))
        refuse_for_memory(request);
}
