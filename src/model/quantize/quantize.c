#include "model/quantize/quantize.h"

#include "base/error.h"
#include "format/identify.h"
#include "model/checkpoint/checkpoint.h"
#include "model/gguf/ollama.h"
#include "model/load/source.h"
#include "model/model.h"
#include "text/keys.h"
#include "text/tokenizer.h"

#include <math.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>

/* Some files come twice. */
static nb_status visit_inputs(const char *path, const char *lora, const nb_store *source,
                              nb_file_visitor *visit, void *user) {
    for (size_t i = 0; i < nb_store_file_count(source); i++) {
        const char *file = nb_store_path(source, i);
        struct stat facts = {0};
        if (file) {
            stat(file, &facts);
            visit(user, file, &facts);
        }
    }
    if (lora && nb_is_folder(lora))
        NB_TRY(nb_checkpoint_visit(lora, visit, user));
    return nb_is_folder(path) ? nb_checkpoint_visit(path, visit, user) : NB_OK;
}

static void limit_privacy(void *privacy, const char *path, const struct stat *facts) {
    (void)facts;
    nb_privacy_limit(privacy, path);
}

nb_status nb_source_privacy(const char *path, const char *lora, const nb_store *source, const char *out,
                            nb_privacy *privacy) {
    if (!nb_privacy_start(privacy, out))
        return NB_FAIL_SYSTEM("cannot create %s", out);
    if (nb_is_folder(path)) /* its files may be links that lead out of it */
        nb_privacy_limit_to_folder(privacy, path);
    if (lora && nb_is_folder(lora))
        nb_privacy_limit_to_folder(privacy, lora);
    return visit_inputs(path, lora, source, limit_privacy, privacy);
}

static nb_status check_unquantized(const nb_store *source) {
    if (source->packing)
        return NB_FAIL(
            NB_ERROR_UNSUPPORTED,
            "the model is already quantized (%s), and a second rounding would add to the error; run it "
            "as it is, or start from its original checkpoint",
            source->packing);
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

/* The file would be of no use for text, and nothing would say so until it was run. */
static nb_status check_tokenizer(const nb_store *source) {
    nb_status status = nb_tokenizer_check(&source->metadata);
    if (status != NB_OK && status != NB_ERROR_MEMORY)
        nb_prefix_error(
            "the tokenizer cannot be kept (for a file that takes only ids, quantize a copy of the "
            "folder without the tokenizer's files)");
    return status;
}

typedef struct search {
    struct stat wanted;
    bool found;
} search;

static void compare_file(void *user, const char *path, const struct stat *facts) {
    (void)path;
    search *file = user;
    file->found |= facts->st_dev == file->wanted.st_dev && facts->st_ino == file->wanted.st_ino;
}

static nb_status check_replaceable(const char *out, const char *path, const char *lora,
                                   const nb_store *source) {
    search file = {0};
    if (stat(out, &file.wanted) != 0)
        return NB_OK;
    NB_REQUIRE(S_ISREG(file.wanted.st_mode), "%s is not a regular file; name the file to write", out);
    NB_TRY(visit_inputs(path, lora, source, compare_file, &file));
    NB_REQUIRE(!file.found, "%s is part of the input; write to another file", out);
    return NB_OK;
}

static bool exists(const char *path) {
    struct stat facts;
    return lstat(path, &facts) == 0;
}

static nb_status check_free(const char *out, bool force) {
    if (!force && exists(out))
        return NB_FAIL(NB_ERROR_IO, "%s exists; name another file, or use force to replace it", out);
    return NB_OK;
}

static bool has_rare_setting(const nb_metadata *metadata) {
    /* What llama.cpp assumes, whatever the file says. */
    static const struct {
        const char *key;
        double value;
    } fixed[] = {
        {"qwen2.attention.sliding_window", 0},
        {"qwen2moe.attention.sliding_window", 0},
        {"qwen3.attention.sliding_window", 0},
        {"qwen3moe.attention.sliding_window", 0},
        {"qwen2moe.expert_weights_norm", 0},
        {"qwen3moe.expert_weights_norm", 1},
        {"gpt-oss.swiglu_limit", 7},
        {"llama.attention.sliding_window", 0},
        {"mistral3.attention.sliding_window", 0},
        {"phi3.attention.sliding_window", 0},
        {"smollm3.attention.sliding_window", 0},
    };
    for (size_t i = 0; i < NB_COUNT(fixed); i++) {
        const nb_value *value = nb_metadata_find(metadata, fixed[i].key);
        if (value && value->count && value->type != NB_VALUE_STRING &&
            nb_value_number(value, 0) != fixed[i].value)
            return true;
    }
    return nb_metadata_find(metadata, "smollm3.rope.layers"); /* which is written only if it is unusual */
}

/* llama.cpp takes a delta net's value heads to be as large as its key heads. */
static bool has_uneven_delta_heads(const nb_metadata *metadata) {
    double value_size =
        nb_setting_number(metadata, "ssm.inner_size") / nb_setting_number(metadata, "ssm.time_step_rank");
    return isfinite(value_size) && value_size != nb_setting_number(metadata, "ssm.state_size");
}

static bool has_key_under(const nb_metadata *metadata, const char *prefix) {
    for (size_t i = 0; i < nb_metadata_count(metadata); i++)
        if (strncmp(nb_metadata_at(metadata, i)->key, prefix, strlen(prefix)) == 0)
            return true;
    return false;
}

static const char *find_caveat(nb_mix mix, const nb_metadata *metadata) {
    if (mix == NB_MIX_COMPACT)
        return "llama.cpp will not run a compact file; q4_k_m is the standard 4-bit type";
    if (!nb_metadata_find(metadata, NB_KEY_KIND))
        return "llama.cpp will not run this file: the model has no usable tokenizer";
    if (has_uneven_delta_heads(metadata))
        return "llama.cpp will not run this file: linear_key_head_dim and linear_value_head_dim differ";
    if (nb_metadata_find(metadata, nb_setting_key(metadata, "attention.recurrent_layers").text))
        return "older versions of llama.cpp will not run this file: its layer_types are irregular";
    const nb_value *patterns = nb_metadata_find(metadata, NB_KEY_PATTERNS);
    if (patterns && patterns->count)
        return "llama.cpp may split text differently: GGUF has no name for this model's pre-tokenizer";
    if (has_rare_setting(metadata))
        return "llama.cpp ignores this model's sliding window, norm_topk_prob, swiglu_limit or "
               "no_rope_layers";
    if (has_key_under(metadata, "nibble.generation."))
        return "llama.cpp ignores some of this model's generation settings, for which GGUF has no keys";
    if (has_key_under(metadata, "nibble.pooling."))
        return "llama.cpp may embed differently: GGUF has no keys for the settings of sentence-transformers";
    return NULL;
}

/* The name may be taken while we wait for another writer, or while we work. */
static nb_status write_draft(nb_draft *draft, nb_store *source, nb_mix mix,
                             const nb_quantize_options *options, nb_quantize_result *result) {
    NB_TRY(check_free(draft->path, options->force));
    NB_TRY(nb_write_quantized(source, mix, options->threads, options->progress, draft, result));
    NB_TRY(check_free(draft->path, options->force));
    return nb_draft_publish(draft);
}

static nb_status open_draft(const char *path, const char *out, const nb_quantize_options *options,
                            nb_store *source, nb_draft *draft) {
    const char *part = nb_arena_format(&source->metadata.arena, "%s" NB_DRAFT_ENDING, out);
    NB_TRY(part ? check_replaceable(out, path, options->lora, source) : NB_ERROR_MEMORY);
    NB_TRY(check_replaceable(part, path, options->lora, source));
    nb_privacy privacy;
    NB_TRY(nb_source_privacy(path, options->lora, source, out, &privacy));
    if (exists(out))
        nb_privacy_limit(&privacy, out);
    return nb_draft_open(draft, out, &privacy, options->progress);
}

static nb_status quantize(const char *path, const char *out, const nb_quantize_options *options,
                          nb_store *source, nb_quantize_result *result) {
    bool automatic = !options->type || strcasecmp(options->type, "auto") == 0;
    nb_mix mix = NB_MIX_COMPACT;
    if (!automatic)
        NB_TRY(nb_mix_find(options->type, &mix));
    NB_TRY(nb_source_read(path, source));
    NB_TRY(nb_in_file(path, check_unquantized(source)));
    /* The rules for which tensors to round hold only for the families that Nibble knows. */
    NB_TRY(nb_in_file(path, nb_model_check(source)));
    if (nb_is_folder(path))
        NB_TRY(check_tokenizer(source));
    if (automatic && !nb_bears_four_bits(source))
        mix = NB_MIX_Q8_0;
    if (options->lora)
        NB_TRY(nb_source_merge(options->lora, source));
    nb_draft draft;
    NB_TRY(open_draft(path, out, options, source, &draft));
    nb_status status = write_draft(&draft, source, mix, options, result);
    nb_draft_close(&draft);
    if (result) {
        result->caveat = find_caveat(mix, &source->metadata);
        result->type = nb_mix_name(mix);
    }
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
