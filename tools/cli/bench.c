/* `bench`: prefill and decode rates of a model. As in a greedy `run`, each step's likeliest token is
 * found on the device and reaches the host before the next step starts. */
#include "bench.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t prompt_tokens = 512, generated_tokens = 128, depth, sequences = 1, repeats = 3;
static bool kernels;

static const option options[] = {
    {"-p, --n-prompt N", OPTION_COUNT, &prompt_tokens, "tokens to prefill; 0 skips it (default 512)"},
    {"-n, --n-gen N", OPTION_COUNT, &generated_tokens, "tokens to decode; 0 skips it (default 128)"},
    {"-d, --n-depth N", OPTION_COUNT, &depth, "tokens in each sequence before the timing starts (default 0)"},
    {"-np, --parallel N", OPTION_COUNT, &sequences, "sequences that decode together (default 1)"},
    {"-r, --repetitions N", OPTION_COUNT, &repeats, "timed runs, after one to warm up (default 3)"},
    {"--kernels", OPTION_SWITCH, &kernels, "time the four kernels; MODEL is then part of a name, or nothing"},
    {0},
};

typedef struct workload {
    nb_session *session;
    uint32_t vocabulary;
    int32_t *tokens;
    nb_input *inputs;
    float *logits;
    int32_t *likeliest;
} workload;

typedef struct rate {
    double mean;
    double deviation;
} rate;

static bool run_inputs(const workload *work, size_t count) {
    nb_batch batch = {.size = sizeof batch,
                      .inputs = work->inputs,
                      .input_count = count,
                      .logits = work->logits,
                      .logits_capacity = sequences,
                      .top = 1,
                      .top_ids = work->likeliest};
    return check(nb_session_run(work->session, &batch));
}

static bool prefill(const workload *work) {
    work->inputs[0] = (nb_input){0, work->tokens, prompt_tokens, 1};
    return run_inputs(work, 1);
}

static bool decode(const workload *work) {
    for (uint32_t step = 0; step < generated_tokens; step++) {
        for (uint32_t i = 0; i < sequences; i++)
            work->inputs[i] = (nb_input){i, &work->tokens[i], 1, 1};
        if (!run_inputs(work, sequences))
            return false;
        for (uint32_t i = 0; i < sequences; i++)
            work->tokens[i] = work->likeliest[i];
    }
    return true;
}

static bool measure(const workload *work, bool (*run)(const workload *), double tokens, rate *result) {
    double sum = 0, squares = 0;
    for (uint64_t round = 0; tokens > 0 && round <= repeats; round++) {
        double start = seconds();
        if (!run(work))
            return false;
        double value = round ? tokens / (seconds() - start) : 0;
        sum += value;
        squares += value * value;
        for (uint32_t i = 0; i < sequences; i++) {
            nb_session_truncate(work->session, i, depth);
            work->inputs[i] = (nb_input){.sequence = i};
        }
        /* After a cut some models read a part of their context again, which is not to be timed. */
        if (!run_inputs(work, sequences))
            return false;
    }
    *result = (rate){sum / repeats, sqrt(fmax(0, squares / repeats - sum * sum / repeats / repeats))};
    return true;
}

static bool report(const nb_model *model, double read, rate prefilling, rate decoding) {
    const nb_model_info *info = nb_model_get_info(model);
    const char *device = nb_device_description(nb_model_get_device(model));

    double state_bytes = 2.0 * (double)info->state_bytes * sequences; /* read, and written back */
    double step_bytes = (double)info->decode_bytes + state_bytes +
                        (double)info->kv_bytes_per_token * sequences * (depth + generated_tokens / 2.0);
    double share = decoding.mean / sequences * step_bytes / read;
    if (common.json) {
        yyjson_mut_doc *json = new_json();
        yyjson_mut_val *result = yyjson_mut_doc_get_root(json);
        yyjson_mut_obj_add_str(json, result, "device", device);
        yyjson_mut_obj_add_real(json, result, "prefill_tokens_per_s", prefilling.mean);
        yyjson_mut_obj_add_real(json, result, "prefill_deviation", prefilling.deviation);
        yyjson_mut_obj_add_real(json, result, "decode_tokens_per_s", decoding.mean);
        yyjson_mut_obj_add_real(json, result, "decode_deviation", decoding.deviation);
        yyjson_mut_obj_add_real(json, result, "read_gb_per_s", read / 1e9);
        yyjson_mut_obj_add_real(json, result, "decode_bandwidth_share", share);
        yyjson_mut_obj_add_uint(json, result, "prompt_tokens", prompt_tokens);
        yyjson_mut_obj_add_uint(json, result, "generated_tokens", generated_tokens);
        yyjson_mut_obj_add_uint(json, result, "depth", depth);
        yyjson_mut_obj_add_uint(json, result, "sequences", sequences);
        yyjson_mut_obj_add_uint(json, result, "repeats", repeats);
        return print_json(json);
    }
    printf("%s: %.0f M parameters in %.0f MB, depth %u\n", device, (double)info->parameters / 1e6,
           (double)info->weight_bytes / 1e6, depth);
    if (prompt_tokens)
        printf("prefill %u: %.1f +- %.1f tokens/s\n", prompt_tokens, prefilling.mean, prefilling.deviation);
    if (generated_tokens)
        printf("decode %u x %u: %.1f +- %.1f tokens/s, %.0f%% of the %.1f GB/s read bandwidth\n", sequences,
               generated_tokens, decoding.mean, decoding.deviation, share * 100, read / 1e9);
    return true;
}

static uint64_t longest_sequence(void) {
    return (uint64_t)depth + (prompt_tokens > generated_tokens ? prompt_tokens : generated_tokens);
}

static nb_session_options workload_settings(void) {
    nb_session_options settings = session_options();
    if (!settings.context)
        settings.context = longest_sequence() < UINT32_MAX ? (uint32_t)longest_sequence() : UINT32_MAX;
    settings.sequences = sequences;
    settings.cache_tokens = sequences * ((uint64_t)depth + generated_tokens) + prompt_tokens;
    return settings;
}

static bool bench_workload(const nb_model *model, double read, workload *work) {
    nb_session_options settings = workload_settings();
    uint64_t longest = longest_sequence();
    if (!check(nb_session_create(model, &settings, &work->session)))
        return false;
    if (longest > settings.context)
        return fail("%llu tokens do not fit the context of %u", (unsigned long long)longest,
                    settings.context);
    work->tokens = allocated(calloc(longest + sequences, sizeof *work->tokens));
    work->inputs = allocated(calloc(sequences, sizeof *work->inputs));
    work->logits = allocated(calloc(sequences, sizeof *work->logits));
    work->likeliest = allocated(calloc(sequences, sizeof *work->likeliest));
    for (uint64_t i = 0; i < longest + sequences; i++)
        work->tokens[i] = (int32_t)((i + 1) * 2654435761U % work->vocabulary);
    for (uint32_t i = 0; i < sequences; i++)
        work->inputs[i] = (nb_input){i, work->tokens + i, depth, 0};
    rate prefilling, decoding;
    return run_inputs(work, sequences) && measure(work, prefill, prompt_tokens, &prefilling) &&
           measure(work, decode, (double)generated_tokens * sequences, &decoding) &&
           report(model, read, prefilling, decoding);
}

static bool measure_read_bandwidth(const char *name, double *read, bool *is_gpu) {
    nb_device *device = NULL;
    double copy;
    bool done = check(nb_device_open(name, common.threads, &device)) &&
                check(nb_device_bandwidth(device, read, &copy));
    *is_gpu = nb_device_is_gpu(device);
    nb_device_close(device);
    return done;
}

/* The device's bandwidth is measured first, so that the memory which that takes does not add to the model's.
 * If the host has a part, `read` is the rate at which the two, one after the other, could read a step's
 * weights. */
static bool load_and_measure(const char *path, nb_model **model, double *read) {
    nb_session_options settings = workload_settings();
    bool is_gpu;
    if (!measure_read_bandwidth(common.device, read, &is_gpu) ||
        !load_model(path, model_options(&settings, NB_USE_SESSION), model))
        return false;
    const nb_plan *plan = nb_model_get_plan(*model);
    double on_gpu = (double)plan->gpu.decode_bytes, on_host = (double)plan->host.decode_bytes, host_read;
    if (!is_gpu || on_host == 0)
        return true;
    if (!measure_read_bandwidth("cpu", &host_read, &is_gpu))
        return false;
    *read = (on_gpu + on_host) / (on_gpu / *read + on_host / host_read);
    return true;
}

static outcome bench(char **arguments, size_t count) {
    if (kernels && common.lora)
        return wrong_usage("--kernels runs no model, so --lora would have no effect");
    if (kernels)
        return bench_kernels(count ? arguments[0] : NULL) ? DONE : FAILED;
    if (!count)
        return wrong_usage("bench needs a MODEL, or --kernels");
    if (!sequences || !repeats || (!prompt_tokens && !generated_tokens))
        return wrong_usage("-np, -r and one of -p and -n must be above 0");
    char *path;
    nb_model *model = NULL;
    double read = 0;
    bool loaded =
        resolve_model(arguments[0], NB_FOR_MODEL, false, &path) && load_and_measure(path, &model, &read);
    nb_free(path);
    if (!loaded) {
        nb_model_close(model);
        return FAILED;
    }
    workload work = {.vocabulary = nb_model_get_info(model)->vocabulary};
    bool done = bench_workload(model, read, &work);
    free(work.tokens);
    free(work.inputs);
    free(work.logits);
    free(work.likeliest);
    nb_session_free(work.session);
    nb_model_close(model);
    return done ? DONE : FAILED;
}

const command bench_command = {
    .name = "bench",
    .arguments = "[MODEL]",
    .max_arguments = 1,
    .summary = "Time a model, or the four kernels",
    .example = "nibble bench HuggingFaceTB/SmolLM2-135M-Instruct -p 512 -n 128",
    .options = options,
    .runs_model = true,
    .run = bench,
};
