#include "common/common.h"

#include <sys/stat.h>

static const char *type;
static bool force;

static const option options[] = {
    {"--type TYPE", OPTION_TEXT, &type, "compact, q4_k_m, q8_0, f16 or auto (q8_0 under 3B, else compact)"},
    {"--force", OPTION_SWITCH, &force, "replace OUT if it exists"},
    LORA_OPTION,
    THREADS_OPTION,
    {0},
};

static bool print_as_json(const nb_quantize_result *result, double bits) {
    yyjson_mut_doc *json = new_json();
    yyjson_mut_val *root = yyjson_mut_doc_get_root(json);
    yyjson_mut_obj_add_str(json, root, "type", result->type);
    yyjson_mut_obj_add_uint(json, root, "bytes", result->file_bytes);
    yyjson_mut_obj_add_uint(json, root, "weight_bytes", result->weight_bytes);
    yyjson_mut_obj_add_uint(json, root, "parameters", result->parameters);
    yyjson_mut_obj_add_real(json, root, "bits_per_weight", bits);
    yyjson_mut_obj_add_real(json, root, "relative_error", result->relative_error);
    yyjson_mut_obj_add_val(json, root, "caveat",
                           result->caveat ? yyjson_mut_str(json, result->caveat) : yyjson_mut_null(json));
    return print_json(json);
}

static bool print_result(const char *out, const nb_quantize_result *result) {
    double bits = 8 * (double)result->weight_bytes / (double)result->parameters;
    if (strcmp(type, "auto") == 0 && strcmp(result->type, "q8_0") == 0)
        fputs("type: q8_0, for a model under 3 billion parameters; --type compact is smaller, and --type f16 "
              "is more "
              "exact\n",
              stderr);
    if (result->caveat)
        fprintf(stderr, "Note: %s.\n", result->caveat);
    if (common.json)
        return print_as_json(result, bits);
    printf("%s: %s, %.1f MB, %.2f bits a weight, relative RMS error %.3g\n", out, result->type,
           (double)result->file_bytes / 1e6, bits, result->relative_error);
    return true;
}

/* The library would refuse it too, but only after a download. */
static bool is_free(const char *out) {
    struct stat facts;
    return force || stat(out, &facts) != 0 || !S_ISREG(facts.st_mode) ||
           fail("%s exists; name another file, or replace it with --force", out);
}

static outcome quantize(char **arguments, size_t count) {
    (void)count;
    static const char *const types[] = {"auto", "compact", "q4_k_m", "q8_0", "f16", NULL};
    int place = find_word("--type", type, types); /* here, so that a slip does not cost a download */
    if (place < 0)
        return WRONG_USAGE;
    type = types[place];
    char *path;
    if (!is_free(arguments[1]) || !resolve_model(arguments[0], NB_FOR_MODEL, false, &path))
        return FAILED;
    nb_quantize_options settings = {sizeof settings, type, common.threads, progress_bar, force, common.lora};
    nb_quantize_result *result;
    catch_interrupt(true); /* so that the unfinished file is removed */
    bool done = check(nb_quantize(path, arguments[1], &settings, &result));
    catch_interrupt(false);
    done = done && print_result(arguments[1], result);
    nb_free(result);
    nb_free(path);
    return done ? DONE : FAILED;
}

const command quantize_command = {
    .name = "quantize",
    .arguments = "MODEL OUT",
    .min_arguments = 2,
    .max_arguments = 2,
    .summary = "Write a checkpoint or an F16, BF16 or F32 GGUF file as a smaller GGUF file",
    .example = "nibble quantize HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf",
    .options = options,
    .run = quantize,
};
