#include "text/checkpoint_pipeline.h"

#include "base/error.h"
#include "text/keys.h"
#include "text/unicode.h"

typedef nb_status stage_reader(const json_t *stage, nb_pipeline *pipeline);

static nb_text text_at(const json_t *object, const char *key) {
    return nb_json_text(json_object_get(object, key));
}

static bool has(const json_t *object, const char *key, const char *value) {
    return nb_text_is(text_at(object, key), value);
}

static nb_status refuse(const char *kind, const json_t *stage, const char *detail) {
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "the %s '%.*s'%s is not supported", kind,
                   NB_QUOTED(text_at(stage, "type")), detail);
}

/* Jansson limits how deep sequences nest. */
static nb_status read_stages(const json_t *stage, const char *list, stage_reader *read,
                             nb_pipeline *pipeline) {
    if (!stage || json_is_null(stage))
        return NB_OK;
    if (!has(stage, "type", "Sequence"))
        return read(stage, pipeline);
    const json_t *stages = json_object_get(stage, list);
    for (size_t i = 0; i < json_array_size(stages); i++)
        NB_TRY(read_stages(json_array_get(stages, i), list, read, pipeline));
    return NB_OK;
}

static nb_status read_normalizer(const json_t *stage, nb_pipeline *pipeline) {
    if (has(stage, "type", "NFC"))
        pipeline->nfc = true;
    else if (has(stage, "type", "Prepend") && has(stage, "prepend", NB_SPACE_MARK) && !pipeline->adds_space)
        pipeline->adds_space = true;
    else if (has(stage, "type", "Replace") && has(json_object_get(stage, "pattern"), "String", " ") &&
             has(stage, "content", NB_SPACE_MARK))
        pipeline->marks_spaces = true;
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

static nb_status read_byte_level(const json_t *stage, nb_pipeline *pipeline) {
    pipeline->byte_level = true;
    if (json_is_true(json_object_get(stage, "add_prefix_space"))) {
        if (pipeline->pattern_count)
            return refuse("pre-tokenizer", stage, " with add_prefix_space after a split");
        pipeline->adds_space = pipeline->space_if_missing = true;
    }
    return json_is_false(json_object_get(stage, "use_regex"))
               ? NB_OK
               : add_pattern(pipeline, nb_text_of(NB_PATTERN_GPT2));
}

static nb_status read_metaspace(const json_t *stage, nb_pipeline *pipeline) {
    if (pipeline->pattern_count)
        return refuse("pre-tokenizer", stage, " after a split");
    if (!has(stage, "replacement", NB_SPACE_MARK))
        return refuse("pre-tokenizer", stage, " with another replacement than U+2581");
    pipeline->marks_spaces = true;
    if (!pipeline->adds_space && !has(stage, "prepend_scheme", "never") &&
        !json_is_false(json_object_get(stage, "add_prefix_space"))) {
        pipeline->adds_space = pipeline->space_if_missing = true;
        pipeline->space_at_start = has(stage, "prepend_scheme", "first");
    }
    return json_is_false(json_object_get(stage, "split")) ? NB_OK
                                                          : add_pattern(pipeline, nb_text_of(" [^ ]*"));
}

static nb_status read_split(const json_t *stage, nb_pipeline *pipeline) {
    nb_text pattern = text_at(json_object_get(stage, "pattern"), "Regex");
    if (!pattern.length || !has(stage, "behavior", "Isolated"))
        return refuse("pre-tokenizer", stage, " other than a Regex with the behavior Isolated");
    return add_pattern(pipeline, pattern);
}

static nb_status read_pre_tokenizer(const json_t *stage, nb_pipeline *pipeline) {
    /* We split the text itself, so no pattern may depend on how bytes or spaces are respelled. */
    if (pipeline->byte_level)
        return refuse("pre-tokenizer", stage, " after ByteLevel");
    if (has(stage, "type", "Metaspace"))
        return read_metaspace(stage, pipeline);
    if (has(stage, "type", "Digits"))
        return add_pattern(pipeline, nb_text_of(json_is_true(json_object_get(stage, "individual_digits"))
                                                    ? NB_PATTERN_DIGIT
                                                    : NB_PATTERN_NUMBER));
    /* Gemma splits at spaces once none is left. */
    if (pipeline->marks_spaces && has(stage, "type", "Split") &&
        has(json_object_get(stage, "pattern"), "String", " ") &&
        !json_is_true(json_object_get(stage, "invert")))
        return NB_OK;
    if (pipeline->marks_spaces || pipeline->adds_space)
        return refuse("pre-tokenizer", stage, " on text whose spaces are U+2581");
    if (has(stage, "type", "ByteLevel"))
        return read_byte_level(stage, pipeline);
    if (has(stage, "type", "Split"))
        return read_split(stage, pipeline);
    return refuse("pre-tokenizer", stage, "");
}

static nb_status read_post_processor(const json_t *stage, nb_pipeline *pipeline) {
    if (has(stage, "type", "ByteLevel")) /* it changes only offsets */
        return NB_OK;
    if (!has(stage, "type", "TemplateProcessing"))
        return refuse("post-processor", stage, "");
    const json_t *pieces = json_object_get(stage, "single");
    const json_t *first = json_object_get(json_array_get(pieces, 0), "SpecialToken");
    nb_text name = text_at(first, "id");
    const json_t *ids = json_object_get(
        json_object_getn(json_object_get(stage, "special_tokens"), name.data, name.length), "ids");
    /* An embedding model closes each text with this token, as nb_embed does. */
    const json_t *last = json_object_get(json_array_get(pieces, json_array_size(pieces) - 1), "SpecialToken");
    size_t count = 1U + (first != NULL) + has(last, "id", NB_END_OF_TEXT);
    if (json_array_size(pieces) != count || (first && (json_array_size(ids) != 1 || pipeline->bos)))
        return refuse("post-processor", stage, " that adds anything but one token before the text");
    if (first)
        pipeline->bos = json_array_get(ids, 0);
    return NB_OK;
}

static nb_status check_model(const json_t *model) {
    /* Early files leave the type out. */
    if (json_object_get(model, "type") && !has(model, "type", "BPE"))
        return refuse("tokenizer model", model, "");
    if (json_number_value(json_object_get(model, "dropout")) != 0)
        return refuse("tokenizer model", model, " with dropout");
    if (text_at(model, "continuing_subword_prefix").length)
        return refuse("tokenizer model", model, " with a continuing_subword_prefix");
    if (text_at(model, "end_of_word_suffix").length)
        return refuse("tokenizer model", model, " with an end_of_word_suffix");
    return NB_OK;
}

nb_status nb_pipeline_read(const json_t *tokenizer, nb_pipeline *pipeline) {
    *pipeline = (nb_pipeline){0};
    NB_TRY(check_model(json_object_get(tokenizer, "model")));
    NB_TRY(read_stages(json_object_get(tokenizer, "normalizer"), "normalizers", read_normalizer, pipeline));
    NB_TRY(read_stages(json_object_get(tokenizer, "pre_tokenizer"), "pretokenizers", read_pre_tokenizer,
                       pipeline));
    if (!pipeline->byte_level && !pipeline->marks_spaces)
        return NB_FAIL(NB_ERROR_UNSUPPORTED,
                       "a tokenizer with neither ByteLevel nor Metaspace is not supported");
    return read_stages(json_object_get(tokenizer, "post_processor"), "processors", read_post_processor,
                       pipeline);
}
