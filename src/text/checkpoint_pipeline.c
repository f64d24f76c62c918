#include "text/checkpoint_pipeline.h"

#include "base/error.h"
#include "text/keys.h"
#include "text/presets.h"
#include "text/unicode.h"

typedef nb_status stage_reader(yyjson_val *stage, nb_pipeline *pipeline);

static nb_text text_at(yyjson_val *object, const char *key) {
    return nb_json_string(nb_json_get(object, key));
}

static bool has(yyjson_val *object, const char *key, const char *value) {
    return nb_text_is(text_at(object, key), value);
}

static nb_status refuse(const char *kind, yyjson_val *stage, const char *detail) {
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "the %s '%.*s'%s is not supported", kind,
                   NB_QUOTED(text_at(stage, "type")), detail);
}

/* The parser limits how deep sequences nest. */
static nb_status read_stages(yyjson_val *stage, const char *list, stage_reader *read, nb_pipeline *pipeline) {
    if (!stage || yyjson_is_null(stage))
        return NB_OK;
    if (!has(stage, "type", "Sequence"))
        return read(stage, pipeline);
    yyjson_arr_iter stages = yyjson_arr_iter_with(nb_json_get(stage, list));
    for (yyjson_val *each; (each = yyjson_arr_iter_next(&stages));)
        NB_TRY(read_stages(each, list, read, pipeline));
    return NB_OK;
}

static nb_status read_normalizer(yyjson_val *stage, nb_pipeline *pipeline) {
    if (has(stage, "type", "NFC"))
        pipeline->nfc = true;
    else if (has(stage, "type", "Prepend") && has(stage, "prepend", NB_SPACE_MARK) && !pipeline->adds_space)
        pipeline->adds_space = true;
    else if (has(stage, "type", "Replace") && has(nb_json_get(stage, "pattern"), "String", " ") &&
             has(stage, "content", NB_SPACE_MARK))
        pipeline->marks_spaces = pipeline->normalizer_marks_spaces = true;
    else
        return refuse("normalizer", stage, "");
    return NB_OK;
}

static nb_status add_pattern(nb_pipeline *pipeline, nb_text pattern) {
    if (pipeline->pattern_count == NB_MAX_PATTERNS)
        return NB_FAIL(NB_ERROR_LIMIT, "the pre-tokenizer has more than %d patterns", NB_MAX_PATTERNS);
    pipeline->patterns[pipeline->pattern_count++] = pattern;
    return NB_OK;
}

static nb_status read_byte_level(yyjson_val *stage, nb_pipeline *pipeline) {
    pipeline->byte_level = true;
    if (yyjson_is_true(nb_json_get(stage, "add_prefix_space"))) {
        if (pipeline->pattern_count)
            return refuse("pre-tokenizer", stage, " with add_prefix_space after a split");
        pipeline->adds_space = pipeline->space_if_missing = true;
    }
    return yyjson_is_false(nb_json_get(stage, "use_regex"))
               ? NB_OK
               : add_pattern(pipeline, nb_text_of(NB_PATTERN_GPT2));
}

static nb_status read_metaspace(yyjson_val *stage, nb_pipeline *pipeline) {
    if (pipeline->pattern_count)
        return refuse("pre-tokenizer", stage, " after a split");
    if (!has(stage, "replacement", NB_SPACE_MARK))
        return refuse("pre-tokenizer", stage, " with another replacement than U+2581");
    pipeline->marks_spaces = true;
    if (!pipeline->adds_space && !has(stage, "prepend_scheme", "never") &&
        !yyjson_is_false(nb_json_get(stage, "add_prefix_space"))) {
        pipeline->adds_space = pipeline->space_if_missing = true;
        pipeline->space_at_start = has(stage, "prepend_scheme", "first");
    }
    return yyjson_is_false(nb_json_get(stage, "split")) ? NB_OK : add_pattern(pipeline, nb_text_of(" [^ ]*"));
}

static nb_status read_split(yyjson_val *stage, nb_pipeline *pipeline) {
    nb_text pattern = text_at(nb_json_get(stage, "pattern"), "Regex");
    /* Tokenizers that come from tiktoken, such as Phi-4's, remove what lies between matches, which is
     * nothing. */
    bool keeps_matches = has(stage, "behavior", "Removed") && nb_json_is_set(stage, "invert");
    bool isolates = has(stage, "behavior", "Isolated") || (keeps_matches && nb_pattern_matches_all(pattern));
    if (!pattern.length || !isolates)
        return refuse("pre-tokenizer", stage, " other than a Regex with the behavior Isolated");
    pipeline->has_own_split = true;
    return add_pattern(pipeline, pattern);
}

static nb_status read_pre_tokenizer(yyjson_val *stage, nb_pipeline *pipeline) {
    /* We split the text itself, so no pattern may depend on how bytes or spaces are respelled. */
    if (pipeline->byte_level)
        return refuse("pre-tokenizer", stage, " after ByteLevel");
    if (has(stage, "type", "Metaspace"))
        return read_metaspace(stage, pipeline);
    if (has(stage, "type", "Digits"))
        return add_pattern(pipeline, nb_text_of(yyjson_is_true(nb_json_get(stage, "individual_digits"))
                                                    ? NB_PATTERN_DIGIT
                                                    : NB_PATTERN_NUMBER));
    /* Gemma splits at spaces once none is left. */
    if (pipeline->marks_spaces && has(stage, "type", "Split") &&
        has(nb_json_get(stage, "pattern"), "String", " ") && !yyjson_is_true(nb_json_get(stage, "invert")))
        return NB_OK;
    if (pipeline->marks_spaces || pipeline->adds_space)
        return refuse("pre-tokenizer", stage, " on text whose spaces are U+2581");
    if (has(stage, "type", "ByteLevel"))
        return read_byte_level(stage, pipeline);
    if (has(stage, "type", "Split"))
        return read_split(stage, pipeline);
    return refuse("pre-tokenizer", stage, "");
}

static nb_status read_post_processor(yyjson_val *stage, nb_pipeline *pipeline) {
    if (has(stage, "type", "ByteLevel")) /* it changes only offsets */
        return NB_OK;
    if (!has(stage, "type", "TemplateProcessing"))
        return refuse("post-processor", stage, "");
    yyjson_val *pieces = nb_json_get(stage, "single");
    yyjson_val *first = nb_json_get(yyjson_arr_get(pieces, 0), "SpecialToken");
    nb_text name = text_at(first, "id");
    yyjson_val *ids =
        nb_json_get(yyjson_obj_getn(nb_json_get(stage, "special_tokens"), name.data, name.length), "ids");
    /* An embedding model closes each text with this token, as nb_embed does. */
    yyjson_val *last = nb_json_get(yyjson_arr_get(pieces, yyjson_arr_size(pieces) - 1), "SpecialToken");
    size_t count = 1U + (first != NULL) + has(last, "id", NB_END_OF_TEXT);
    if (yyjson_arr_size(pieces) != count || (first && (yyjson_arr_size(ids) != 1 || pipeline->bos)))
        return refuse("post-processor", stage, " that adds anything but one token before the text");
    if (first)
        pipeline->bos = yyjson_arr_get(ids, 0);
    return NB_OK;
}

/* Tokens become the bytes that they stand for, less the space that tokenizing adds. A decoder may do no more.
 */
static nb_status read_decoder(yyjson_val *stage, nb_pipeline *pipeline) {
    if (has(stage, "type", "Fuse") || has(stage, "type", "ByteFallback"))
        return NB_OK;
    if (pipeline->byte_level)
        return has(stage, "type", "ByteLevel") ? NB_OK
                                               : refuse("decoder", stage, " for a ByteLevel tokenizer");
    bool unmarks =
        (has(stage, "type", "Metaspace") && has(stage, "replacement", NB_SPACE_MARK)) ||
        (has(stage, "type", "Replace") && has(nb_json_get(stage, "pattern"), "String", NB_SPACE_MARK) &&
         has(stage, "content", " "));
    bool strips_one_space = has(stage, "type", "Strip") && has(stage, "content", " ") &&
                            yyjson_get_num(nb_json_get(stage, "start")) <= 1 &&
                            yyjson_get_num(nb_json_get(stage, "stop")) == 0;
    return unmarks || strips_one_space ? NB_OK : refuse("decoder", stage, " with these settings");
}

/* transformers' Llama class builds its own Metaspace from the settings. Other classes read only
 * add_prefix_space. */
static nb_status apply_settings(const nb_tokenizer_files *files, nb_pipeline *pipeline) {
    yyjson_val *prefix = nb_tokenizer_setting(files, "add_prefix_space");
    nb_tokenizer_class tokenizer_class = files->tokenizer_class;
    if (tokenizer_class == NB_CLASS_LLAMA && !pipeline->byte_level)
        *pipeline = (nb_pipeline){.marks_spaces = true,
                                  .adds_space = !yyjson_is_false(prefix),
                                  .space_if_missing = true,
                                  .space_at_start = !yyjson_is_true(nb_tokenizer_setting(files, "legacy"))};
    bool reads_prefix = tokenizer_class == NB_CLASS_GPT2 || tokenizer_class == NB_CLASS_QWEN2 ||
                        tokenizer_class == NB_CLASS_OTHER;
    if (!reads_prefix || !yyjson_is_bool(prefix) || yyjson_is_true(prefix) == pipeline->adds_space)
        return NB_OK;
    if (pipeline->has_own_split)
        return NB_FAIL(NB_ERROR_UNSUPPORTED,
                       "a Split with tokenizer_config.json's add_prefix_space is not supported");
    pipeline->adds_space = pipeline->space_if_missing = yyjson_is_true(prefix);
    return NB_OK;
}

/* Some of Mistral's checkpoints were published with Llama 3's pattern in place of their own. */
static nb_status fix_mistral_regex(nb_pipeline *pipeline) {
    if (!pipeline->byte_level || !pipeline->has_own_split)
        return NB_FAIL(
            NB_ERROR_UNSUPPORTED,
            "tokenizer_config.json's fix_mistral_regex is supported only with a Split and ByteLevel");
    pipeline->patterns[0] = nb_tekken_pattern();
    return NB_OK;
}

static nb_status check_model(yyjson_val *model) {
    /* Early files leave the type out. */
    if (nb_json_get(model, "type") && !has(model, "type", "BPE"))
        return refuse("tokenizer model", model, "");
    if (yyjson_get_num(nb_json_get(model, "dropout")) != 0)
        return refuse("tokenizer model", model, " with dropout");
    if (text_at(model, "continuing_subword_prefix").length)
        return refuse("tokenizer model", model, " with a continuing_subword_prefix");
    if (text_at(model, "end_of_word_suffix").length)
        return refuse("tokenizer model", model, " with an end_of_word_suffix");
    return NB_OK;
}

nb_status nb_pipeline_read(const nb_tokenizer_files *files, nb_pipeline *pipeline) {
    yyjson_val *tokenizer = yyjson_doc_get_root(files->documents[NB_TOKENIZER_JSON]);
    *pipeline = (nb_pipeline){0};
    NB_TRY(check_model(nb_json_get(tokenizer, "model")));
    NB_TRY(read_stages(nb_json_get(tokenizer, "normalizer"), "normalizers", read_normalizer, pipeline));
    NB_TRY(
        read_stages(nb_json_get(tokenizer, "pre_tokenizer"), "pretokenizers", read_pre_tokenizer, pipeline));
    if (!pipeline->byte_level && !pipeline->marks_spaces)
        return NB_FAIL(NB_ERROR_UNSUPPORTED,
                       "a tokenizer with neither ByteLevel nor Metaspace is not supported");
    NB_TRY(apply_settings(files, pipeline));
    if (files->fixes_mistral_regex)
        NB_TRY(fix_mistral_regex(pipeline));
    NB_TRY(read_stages(nb_json_get(tokenizer, "decoder"), "decoders", read_decoder, pipeline));
    return read_stages(nb_json_get(tokenizer, "post_processor"), "processors", read_post_processor, pipeline);
}
