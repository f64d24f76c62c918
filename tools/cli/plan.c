/* `plan`: what would go where, without loading the model. */
#include "common/common.h"

#include <inttypes.h>

static const char *purpose;
static uint32_t sequences, cache_tokens;

static const option options[] = {
    {"--for COMMAND", OPTION_TEXT, &purpose, "run (the default), serve or classify"},
    {"-np, --parallel N", OPTION_COUNT, &sequences, "as for serve or classify"},
    {"--cache-tokens N", OPTION_COUNT, &cache_tokens, "as for serve"},
    {0},
};

static void print_part(const char *name, const nb_plan_part *part) {
    if (!*part->device)
        return;
    uint64_t total = part->weight_bytes + part->cache_bytes + part->state_bytes + part->work_bytes;
    const uint64_t sizes[] = {part->weight_bytes, part->cache_bytes, part->state_bytes, part->work_bytes,
                              total};
    printf("%-4s", name);
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
        printf(" %10s", format_size(sizes[i]).text);
    printf(" %10s\n", part->free_bytes == UINT64_MAX ? "unknown" : format_size(part->free_bytes).text);
}

static void print_plan(const nb_plan *plan) {
    const nb_session_options *session = &plan->session;
    printf("%s\n\n", plan->summary);
    printf("%-4s %10s %10s %10s %10s %10s %10s\n", "", "weights", "KV cache", "states", "work", "total",
           "free");
    print_part("GPU", &plan->gpu);
    print_part("host", &plan->host);
    printf("\ncontext    %u tokens\n", session->context);
    printf("KV cache   %" PRIu64 " tokens, %s\n", session->cache_tokens, session->cache_type);
    printf("sequences  %u\n", session->sequences);
    printf("batch      %u tokens", session->batch);
    if (plan->stream_tokens)
        printf("; from %u on, the host's weights are streamed to the GPU", plan->stream_tokens);
    putchar('\n');
    if (plan->decode_rate > 0)
        printf("decoding   about %.*f tokens/s\n", plan->decode_rate < 10, plan->decode_rate);
}

static void add_part(yyjson_mut_doc *json, const char *name, const nb_plan_part *part) {
    yyjson_mut_val *root = yyjson_mut_doc_get_root(json);
    if (!*part->device) {
        yyjson_mut_obj_add_null(json, root, name);
        return;
    }
    yyjson_mut_val *object = yyjson_mut_obj_add_obj(json, root, name);
    yyjson_mut_obj_add_str(json, object, "device", part->device);
    if (part->free_bytes == UINT64_MAX)
        yyjson_mut_obj_add_null(json, object, "free_bytes");
    else
        yyjson_mut_obj_add_uint(json, object, "free_bytes", part->free_bytes);
    yyjson_mut_obj_add_uint(json, object, "weight_bytes", part->weight_bytes);
    yyjson_mut_obj_add_uint(json, object, "cache_bytes", part->cache_bytes);
    yyjson_mut_obj_add_uint(json, object, "state_bytes", part->state_bytes);
    yyjson_mut_obj_add_uint(json, object, "work_bytes", part->work_bytes);
    yyjson_mut_obj_add_uint(json, object, "decode_bytes", part->decode_bytes);
}

static bool print_plan_as_json(const nb_plan *plan) {
    yyjson_mut_doc *json = new_json();
    yyjson_mut_val *root = yyjson_mut_doc_get_root(json);
    yyjson_mut_obj_add_str(json, root, "summary", plan->summary);
    add_part(json, "gpu", &plan->gpu);
    add_part(json, "host", &plan->host);
    yyjson_mut_obj_add_uint(json, root, "layers", plan->layers);
    yyjson_mut_obj_add_bool(json, root, "host_embedding", plan->host_embedding);
    yyjson_mut_obj_add_uint(json, root, "host_layers", plan->host_layers);
    yyjson_mut_obj_add_uint(json, root, "host_feed_forwards", plan->host_feed_forwards);
    yyjson_mut_obj_add_uint(json, root, "stream_tokens", plan->stream_tokens);
    yyjson_mut_obj_add_uint(json, root, "context", plan->session.context);
    yyjson_mut_obj_add_uint(json, root, "cache_tokens", plan->session.cache_tokens);
    yyjson_mut_obj_add_str(json, root, "cache_type", plan->session.cache_type);
    yyjson_mut_obj_add_uint(json, root, "sequences", plan->session.sequences);
    yyjson_mut_obj_add_uint(json, root, "batch", plan->session.batch);
    yyjson_mut_obj_add_real(json, root, "decode_rate", plan->decode_rate);
    return print_json(json);
}

static struct {
    nb_model_options options;
    nb_plan plan;
    bool is_made, was_refused; /* from a preview */
} planning = {.plan.size = sizeof(nb_plan)};

static nb_status make_plan(const char *path) {
    planning.options.lora = common.lora; /* which is a path by now */
    return nb_plan_model(path, &planning.options, &planning.plan);
}

/* Goes on to the download only if the missing values made the files look damaged, as GPTQ's orders do. */
static bool plan_from_headers(void *user, const char *path) {
    (void)user;
    nb_status status = make_plan(path);
    planning.is_made = status == NB_OK;
    if (status != NB_OK && status != NB_ERROR_FORMAT)
        planning.was_refused = !check(status);
    return !planning.is_made && !planning.was_refused;
}

static bool plan_for(const char *name) {
    char *path;
    nb_status status = fetch_model(
        name, (nb_download_options){.purpose = NB_FOR_MODEL, .on_preview = plan_from_headers}, &path);
    if (planning.is_made || planning.was_refused)
        return planning.is_made;
    bool done = check(status) && check(make_plan(path));
    nb_free(path);
    return done;
}

static outcome show_plan(char **arguments, size_t count) {
    (void)count;
    static const char *const commands[] = {"run", "serve", "classify", NULL};
    static const nb_use uses[] = {NB_USE_SESSION, NB_USE_BATCHER, NB_USE_TABLE};
    bool is_for_server = sequences || cache_tokens;
    int found = find_word("--for", !purpose && is_for_server ? "serve" : purpose, commands);
    if (found < 0)
        return WRONG_USAGE;
    if ((sequences && uses[found] == NB_USE_SESSION) || (cache_tokens && uses[found] != NB_USE_BATCHER))
        return wrong_usage("-np goes with --for serve or classify, and --cache-tokens with --for serve");
    nb_session_options settings = session_options();
    settings.sequences = uses[found] == NB_USE_SESSION ? 1 : sequences;
    settings.cache_tokens = cache_tokens;

    planning.options = model_options(&settings, uses[found]);
    bool done = plan_for(arguments[0]);
    if (done && common.json)
        done = print_plan_as_json(&planning.plan);
    else if (done)
        print_plan(&planning.plan);
    return done ? DONE : FAILED;
}

const command plan_command = {
    .name = "plan",
    .arguments = "MODEL",
    .min_arguments = 1,
    .max_arguments = 1,
    .summary = "Show how a model would use the GPU and the host, without loading it",
    .example = "nibble plan model.gguf --gpu-memory 8",
    .options = options,
    .runs_model = true,
    .run = show_plan,
};
