#include "model/quantize.h"

#include "base/error.h"
#include "format/identify.h"
#include "model/checkpoint.h"
#include "model/model.h"
#include "model/source.h"
#include "text/keys.h"

#include <dirent.h>
#include <stdlib.h>
#include <sys/stat.h>

/* NULL, from a failed allocation, counts as a match: the safe answer. */
static bool is_file(const char *path, const struct stat *wanted) {
    struct stat facts;
    return !path ||
           (stat(path, &facts) == 0 && facts.st_dev == wanted->st_dev && facts.st_ino == wanted->st_ino);
}

static nb_status check_unquantized(const nb_store *source) {
    for (size_t i = 0; i < nb_store_count(source); i++) {
        const nb_tensor *tensor = nb_store_at(source, i);
        if (!tensor->supported || !(nb_is_float(tensor->rows.type) || tensor->rows.type == NB_MXFP4))
            return NB_FAIL(
                NB_ERROR_UNSUPPORTED,
                "the model is already quantized (tensor %s is %s), and a second rounding would add to the "
                "error; start from its checkpoint or an F16, BF16 or F32 GGUF file",
                tensor->name, tensor->type_name);
    }
    return NB_OK;
}

static bool is_input(const char *path, nb_store *source, const struct stat *file) {
    nb_arena *arena = &source->metadata.arena;
    bool found = is_file(path, file);
    /* The reader has checked that a first shard is named so. */
    int stem = (int)strlen(path) - (int)strlen("-00001-of-00002.gguf");
    uint32_t shards = 0;
    if (nb_metadata_get_u32(&source->metadata, "split.count", &shards) == NB_OK)
        for (uint32_t i = 2; i <= shards && !found; i++)
            found = is_file(nb_arena_format(arena, "%.*s-%05u-of-%05u.gguf", stem, path, i, shards), file);
    DIR *listing = opendir(path);
    if (!listing)
        return found;
    for (const struct dirent *entry; !found && (entry = readdir(listing));)
        found = nb_is_checkpoint_file(entry->d_name) &&
                is_file(nb_arena_format(arena, "%s/%s", path, entry->d_name), file);
    closedir(listing);
    return found;
}

static nb_status check_replaceable(const char *out, const char *path, nb_store *source) {
    struct stat facts;
    if (stat(out, &facts) != 0)
        return NB_OK;
    NB_REQUIRE(S_ISREG(facts.st_mode), "%s is not a regular file; name the file to write", out);
    NB_REQUIRE(!is_input(path, source, &facts), "%s is part of the input; write to another file", out);
    return NB_OK;
}

static bool has_rare_setting(const nb_metadata *metadata) {
    /* What llama.cpp assumes, whatever the file says. */
    static const struct {
        const char *key;
        double value;
    } fixed[] = {
        {"qwen2.attention.sliding_window", 0}, {"qwen2moe.attention.sliding_window", 0},
        {"qwen3.attention.sliding_window", 0}, {"qwen3moe.attention.sliding_window", 0},
        {"qwen2moe.expert_weights_norm", 0},   {"qwen3moe.expert_weights_norm", 1},
        {"gpt-oss.swiglu_limit", 7},
    };
    for (size_t i = 0; i < NB_COUNT(fixed); i++) {
        const nb_value *value = nb_metadata_find(metadata, fixed[i].key);
        if (value && value->count && value->type != NB_VALUE_STRING &&
            nb_value_number(value, 0) != fixed[i].value)
            return true;
    }
    return false;
}

static const char *find_caveat(nb_mix mix, const nb_metadata *metadata) {
    if (mix == NB_MIX_COMPACT)
        return "llama.cpp will not run a compact file; q4_k_m is the standard 4-bit type";
    if (!nb_metadata_find(metadata, NB_KEY_KIND))
        return "llama.cpp will not run this file: the model has no usable tokenizer";
    const nb_value *patterns = nb_metadata_find(metadata, NB_KEY_PATTERNS);
    if (patterns && patterns->count)
        return "llama.cpp may split text differently: GGUF has no name for this model's pre-tokenizer";
    if (has_rare_setting(metadata))
        return "llama.cpp ignores this model's use_sliding_window, norm_topk_prob or swiglu_limit";
    return NULL;
}

static nb_status quantize(const char *path, const char *out, const nb_quantize_options *options,
                          nb_store *source, nb_quantize_result *result) {
    nb_mix mix;
    NB_TRY(nb_mix_find(options->type ? options->type : "compact", &mix));
    NB_TRY(nb_source_read(path, source));
    NB_TRY(nb_in_file(path, check_unquantized(source)));
    /* The rules for which tensors to round hold only for the families that Nibble knows. */
    NB_TRY(nb_in_file(path, nb_model_check(source)));
    const char *part = nb_arena_format(&source->metadata.arena, "%s" NB_DRAFT_ENDING, out);
    NB_TRY(part ? check_replaceable(out, path, source) : NB_ERROR_MEMORY);
    NB_TRY(check_replaceable(part, path, source));
    nb_draft draft;
    NB_TRY(nb_draft_open(&draft, out, options->progress));
    nb_status status = nb_write_quantized(source, mix, options->threads, options->progress, &draft, result);
    if (status == NB_OK)
        status = nb_draft_publish(&draft);
    nb_draft_close(&draft);
    if (result)
        result->caveat = find_caveat(mix, &source->metadata);
    return status;
}

nb_status nb_quantize(const char *path, const char *out, const nb_quantize_options *given,
                      nb_quantize_result **result) {
    if (result)
        *result = NULL;
    NB_REQUIRE(path && out && *out, "the model's path or the output's is missing");
    nb_quantize_options options = {.size = sizeof options};
    if (given)
        NB_TRY(NB_READ_SIZED(options, given));
    nb_quantize_result *summary = result ? calloc(1, sizeof *summary) : NULL;
    if (result && !summary)
        return NB_FAIL_MEMORY();
    nb_store source = {0};
    nb_status status = quantize(path, out, &options, &source, summary);
    nb_store_close(&source);
    if (status == NB_OK && result)
        *result = summary;
    else
        free(summary);
    return status;
}
