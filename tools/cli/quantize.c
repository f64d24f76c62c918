#include "cli.h"
#include "hub.h"

#include <stdlib.h>

static const char *type = "compact";

static const option options[] = {
    {"--type TYPE", OPTION_TEXT, &type, "compact (the default; for Nibble only), q4_k_m, q8_0 or f16"},
    THREADS_OPTION,
    {0},
};

static bool print_result(const char *out, const nb_quantize_result *result) {
    double bits = 8 * (double)result->weight_bytes / (double)result->parameters;
    if (result->caveat)
        fprintf(stderr, "Note: %s.\n", result->caveat);
    if (common.json)
        return print_jansson(json_pack(
            "{s:s, s:I, s:I, s:I, s:f, s:f, s:s?}", "type", type, "bytes", (json_int_t)result->file_bytes,
            "weight_bytes", (json_int_t)result->weight_bytes, "parameters", (json_int_t)result->parameters,
            "bits_per_weight", bits, "relative_error", result->relative_error, "caveat", result->caveat));
    printf("%s: %s, %.1f MB, %.2f bits a weight, relative RMS error %.3g\n", out, type,
           (double)result->file_bytes / 1e6, bits, result->relative_error);
    return true;
}

static outcome quantize(char **arguments, size_t count) {
    (void)count;
    static const char *const types[] = {"compact", "q4_k_m", "q8_0", "f16", NULL};
    int place = find_word("--type", type, types); /* here, so that a slip does not cost a download */
    if (place < 0)
        return WRONG_USAGE;
    type = types[place];
    char *path;
    if (!resolve_model(arguments[0], false, &path))
        return FAILED;
    nb_quantize_options settings = {sizeof settings, type, common.threads, progress_bar, false};
    nb_quantize_result *result;
    catch_interrupt(true); /* so that the unfinished file is removed */
    bool done = check(nb_quantize(path, arguments[1], &settings, &result));
    catch_interrupt(false);
    done = done && print_result(arguments[1], result);
    nb_free(result);
    free(path);
    return done ? DONE : FAILED;
}

const command quantize_command = {
    .name = "quantize",
    .arguments = "MODEL OUT",
    .least_arguments = 2,
    .most_arguments = 2,
    .summary = "Write a checkpoint or an F16, BF16 or F32 GGUF file as a smaller GGUF file",
    .example = "nibble quantize HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf --type q4_k_m",
    .options = options,
    .run = quantize,
};
