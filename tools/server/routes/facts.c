/* The routes that do not run the model. */
#include "routes.h"

#include "common/prompt.h"
#include "server/request/fields.h"

#include <inttypes.h>
#include <stdlib.h>

void tokenize_route(exchange *request) {
    nb_text text = without_bom(read_text(request, "content"));
    bool adds = read_flag(request, "add_special", read_flag(request, "add_special_tokens", false));
    if (adds != read_flag(request, "add_special_tokens", adds))
        refuse(request, MHD_HTTP_BAD_REQUEST, "add_special_tokens",
               "add_special_tokens and add_special differ");
    uint32_t flags = adds ? NB_TOKENIZE_ADD_SPECIAL : 0;
    flags |= read_flag(request, "parse_special", true) ? NB_TOKENIZE_PARSE_SPECIAL : 0;
    refuse_fields_of_other_routes(request);
    int32_t *ids = NULL;
    size_t count;
    if (!is_refused(request) &&
        passed(request, nb_tokenize(request->engine->tokenizer, text, flags, &ids, &count))) {
        yyjson_mut_val *root = begin_reply(request);
        yyjson_mut_obj_add_val(request->reply, root, "tokens", json_of_ids(request->reply, ids, count));
    }
    nb_free(ids);
}

/* llama-server calls the text `content`, and vLLM `prompt`. */
void detokenize_route(exchange *request) {
    section body = body_of(request);
    yyjson_val *list = field_of(request, "tokens");
    if (!yyjson_is_arr(list))
        refuse_field(request, &body, "tokens", list ? "must be a list of token ids" : "is missing");
    size_t count;
    const int32_t *ids = read_ids(request, "tokens", list, &count);
    refuse_fields_of_other_routes(request);
    nb_text text = text_of_ids(request, ids, count, true);
    yyjson_mut_val *root = begin_reply(request);
    add_text(request->reply, root, "content", text);
    add_text(request->reply, root, "prompt", text);
}

/* With the fields of both OpenAI's API and Anthropic's. */
static void describe_model(const exchange *request, yyjson_mut_val *model) {
    yyjson_mut_doc *json = request->reply;
    yyjson_mut_obj_add_str(json, model, "id", request->model_name);
    yyjson_mut_obj_add_str(json, model, "object", "model");
    yyjson_mut_obj_add_uint(json, model, "created", 0);
    yyjson_mut_obj_add_str(json, model, "owned_by", "nibble");
    yyjson_mut_obj_add_uint(json, model, "max_model_len", request->engine->settings.context);
    yyjson_mut_obj_add_str(json, model, "type", "model");
    yyjson_mut_obj_add_str(json, model, "display_name", request->model_name);
    yyjson_mut_obj_add_str(json, model, "created_at", "1970-01-01T00:00:00Z");
    yyjson_mut_obj_add_str(json, model, "lifecycle", "active");
    yyjson_mut_obj_add_uint(json, model, "max_input_tokens", request->engine->settings.context);
}

void model_route(exchange *request) {
    describe_model(request, begin_reply(request));
}

void models_route(exchange *request) {
    yyjson_mut_val *root = begin_reply(request);
    yyjson_mut_doc *json = request->reply;
    yyjson_mut_obj_add_str(json, root, "object", "list");
    describe_model(request, yyjson_mut_arr_add_obj(json, yyjson_mut_obj_add_arr(json, root, "data")));
    yyjson_mut_obj_add_false(json, root, "has_more");
    yyjson_mut_obj_add_str(json, root, "first_id", request->model_name);
    yyjson_mut_obj_add_str(json, root, "last_id", request->model_name);
}

/* It needs no key, so it says nothing of the model or the load. */
void health_route(exchange *request) {
    yyjson_mut_val *root = begin_reply(request);
    yyjson_mut_obj_add_str(request->reply, root, "status", "ok");
}

static void add_metric(exchange *request, const char *name, const char *type, const char *help,
                       uint64_t value) {
    char lines[MESSAGE_BYTES];
    snprintf(lines, sizeof lines, "# HELP nibble_%s %s\n# TYPE nibble_%s %s\nnibble_%s %" PRIu64 "\n", name,
             help, name, type, name, value);
    append_text(request, &request->text, text_of(lines));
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
    for (counter i = 0; i < COUNTERS; i++)
        add_metric(request, metrics[i].name, metrics[i].type, metrics[i].help, request->engine->counts[i]);
    add_metric(request, "request_memory_bytes", "gauge", "What requests have taken of --request-memory.",
               request->memory.budget->taken_bytes);
}
