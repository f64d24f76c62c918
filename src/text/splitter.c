#include "text/splitter.h"

#include "base/error.h"
#include "base/numbers.h"
#include "text/keys.h"
#include "text/presets.h"
#include "text/unicode.h"

#include <errno.h>

/* Published patterns have under 2,000 bytes, and take under 50 steps for a byte of text. */
enum { MAX_PATTERN_BYTES = 8192, STEPS_PER_BYTE = 256, SPARE_STEPS = 16384, MAX_BACKTRACKING_KIB = 64 << 10 };

/* Verbs do work that no step shows. The rest mean one thing to PCRE2 and another to the patterns' own engine,
 * whose classes nest and intersect. */
static nb_status check_spelling(nb_text rest, bool in_class) {
    static const char *const refused[][6] = {{"(*", "(?m", "[]", "[^]", "\\h"}, {"[", "&&", "\\h"}};
    for (const char *const *part = refused[in_class]; *part; part++)
        if (nb_text_is(nb_text_part(rest, 0, NB_MIN(strlen(*part), rest.length)), *part))
            return NB_FAIL(NB_ERROR_UNSUPPORTED, "%s in a pre-tokenizer pattern%s is not supported", *part,
                           in_class ? "'s class" : "");
    return NB_OK;
}

/* PCRE2's \s takes in U+180E, which is not white space in Unicode or in the patterns' own engine. */
static nb_status spell_out_spaces(nb_text pattern, nb_buffer *spelled) {
#define WHITE "\\t-\\r\\x{85}\\p{Z}"
    bool in_class = false;
    for (size_t at = 0, step; at < pattern.length; at += step) {
        step = pattern.data[at] == '\\' && at + 1 < pattern.length ? 2 : 1;
        nb_text part = nb_text_part(pattern, at, at + step);
        NB_TRY(check_spelling(nb_text_part(pattern, at, pattern.length), in_class));
        if (nb_text_is(part, "[") || nb_text_is(part, "]"))
            in_class = part.data[0] == '[';
        else if (nb_text_is(part, "\\s"))
            part = nb_text_of(in_class ? WHITE : "[" WHITE "]");
        else if (nb_text_is(part, "\\S") && !in_class)
            part = nb_text_of("[^" WHITE "]");
        NB_TRY(nb_buffer_append(spelled, part.data, part.length));
    }
    return NB_OK;
}

static nb_status fail_with(nb_status status, const char *what, int error) {
    if (error == PCRE2_ERROR_HEAP_FAILED || error == PCRE2_ERROR_NOMEMORY)
        return NB_FAIL_MEMORY();
    PCRE2_UCHAR reason[128] = "";
    pcre2_get_error_message(error, reason, sizeof reason);
    return NB_FAIL(status, "%s: %s", what, (const char *)reason);
}

static nb_status compile(nb_splitter *splitter, nb_text pattern, uint32_t options) {
    int error;
    PCRE2_SIZE offset;
    /* \C could cut a character in two; ^ and $ mean lines in tokenizer.json. */
    options |= PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)pattern.data, pattern.length, options, &error, &offset, NULL);
    if (!code)
        return fail_with(NB_ERROR_UNSUPPORTED, "a pre-tokenizer pattern is not supported", error);
    splitter->patterns[splitter->count++] = code;
    uint32_t references = 0; /* like the verbs that start with "(*", they do work that no step shows */
    pcre2_pattern_info(code, PCRE2_INFO_BACKREFMAX, &references);
    if (references)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "a back reference in a pre-tokenizer pattern is not supported");
    /* PCRE2 reports a system that forbids generated code as it does a full one. There it interprets. */
    errno = 0;
    return pcre2_jit_compile(code, PCRE2_JIT_COMPLETE) != 0 && errno == ENOMEM ? NB_FAIL_MEMORY() : NB_OK;
}

static nb_status add_pattern(nb_splitter *splitter, nb_text pattern, uint32_t options) {
    if (splitter->count == NB_MAX_PATTERNS)
        return NB_FAIL(NB_ERROR_LIMIT, "the pre-tokenizer has more than %d patterns", NB_MAX_PATTERNS);
    if (pattern.length > MAX_PATTERN_BYTES)
        return NB_FAIL(NB_ERROR_LIMIT, "a pre-tokenizer pattern is longer than %d bytes", MAX_PATTERN_BYTES);
    nb_buffer spelled = {0};
    nb_status status = spell_out_spaces(pattern, &spelled);
    if (status == NB_OK)
        status = compile(splitter, nb_buffer_text(&spelled), options);
    nb_buffer_free(&spelled);
    return status;
}

nb_status nb_splitter_add(nb_splitter *splitter, nb_text pattern) {
    return add_pattern(splitter, pattern, 0);
}

static const char *preset_of(nb_lineage lineage) {
    switch (lineage) {
    case NB_LINEAGE_GPT_OSS:
    case NB_LINEAGE_PHI4_MINI: return "gpt-4o";
    case NB_LINEAGE_QWEN: return "qwen2";
    case NB_LINEAGE_QWEN35: return "qwen35";
    case NB_LINEAGE_LLAMA3: return "llama-bpe";
    case NB_LINEAGE_SMOLLM: return "smollm";
    case NB_LINEAGE_MISTRAL: return "tekken";
    case NB_LINEAGE_PHI4: return "dbrx";
    case NB_LINEAGE_GRANITE33: return "gpt-2";
    default: return "default";
    }
}

static nb_status count_word(void *count, nb_text word) {
    (void)word;
    ++*(size_t *)count;
    return NB_OK;
}

/* A vocabulary is learned inside the words of its own pre-tokenizer. One that cuts a token in two is another.
 */
static nb_status check_guess(const nb_splitter *splitter, const nb_vocabulary *vocabulary) {
    for (int32_t id = 0; id < (int32_t)vocabulary->size; id++) {
        nb_text text = nb_vocabulary_text(vocabulary, id);
        size_t words = 0;
        if (vocabulary->tokens[id].type == NB_TOKEN_NORMAL && nb_utf8_check(text) == NB_OK)
            NB_TRY(nb_split(splitter, text, count_word, &words));
        if (words > 1)
            return NB_FAIL(NB_ERROR_UNSUPPORTED,
                           NB_KEY_PRE_TOKENIZER " is missing, and the default does not fit token %d; use the "
                                                "model's checkpoint, or convert it again",
                           id);
    }
    return NB_OK;
}

nb_status nb_splitter_read(nb_splitter *splitter, const nb_metadata *metadata,
                           const nb_vocabulary *vocabulary) {
    const nb_value *patterns = NULL;
    NB_TRY(nb_metadata_get_array(metadata, NB_KEY_PATTERNS, NB_VALUE_STRING, &patterns));
    for (size_t i = 0; patterns && i < patterns->count; i++)
        NB_TRY(add_pattern(splitter, ((const nb_text *)patterns->items)[i], PCRE2_AUTO_CALLOUT));
    if (patterns || !vocabulary->byte_level)
        return NB_OK;

    nb_text name = {0};
    NB_TRY(nb_metadata_get_text(metadata, NB_KEY_PRE_TOKENIZER, &name));
    bool is_missing = !name.length;
    /* Ollama writes "default" for whatever it does not recognise. */
    bool is_unknown = is_missing || nb_text_is(name, "default");
    /* llama.cpp takes Granite 3.3's for one that also splits digits off. */
    bool is_mistaken = vocabulary->lineage == NB_LINEAGE_GRANITE33 && nb_text_is(name, "refact");
    if (is_unknown || is_mistaken)
        name = nb_text_of(preset_of(vocabulary->lineage));
    const nb_preset *known = nb_preset_named(name);
    if (!known)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "the pre-tokenizer '%.*s' is not supported", NB_QUOTED(name));
    splitter->whole_words = known->flags & NB_PRESET_WHOLE_WORDS;
    splitter->adds_bos = known->flags & NB_PRESET_ADDS_BOS;
    uint32_t options = known->flags & NB_PRESET_BACKTRACKS ? PCRE2_AUTO_CALLOUT : 0;
    for (const char *const *pattern = known->patterns; *pattern; pattern++)
        NB_TRY(add_pattern(splitter, nb_text_of(*pattern), options));
    return is_missing && nb_text_is(name, "default") ? check_guess(splitter, vocabulary) : NB_OK;
}

void nb_splitter_free(nb_splitter *splitter) {
    while (splitter->count)
        pcre2_code_free(splitter->patterns[--splitter->count]);
}

typedef struct splitting {
    const nb_splitter *splitter;
    pcre2_match_data *match;
    pcre2_match_context *limits;
    nb_word_visitor *visit;
    void *user;
    PCRE2_SPTR place;
    int64_t steps_left;
} splitting;

/* PCRE2's own limit starts afresh at each place in the text, so a file's pattern could take quadratic time.
 * This is called before each item of such a pattern, and also counts the bytes that the last one passed. */
static int take_step(pcre2_callout_block *step, void *user) {
    splitting *job = user;
    PCRE2_SPTR place = step->subject + step->current_position;
    job->steps_left -= 1 + (place > job->place ? place - job->place : 0);
    job->place = place;
    return job->steps_left < 0 ? PCRE2_ERROR_MATCHLIMIT : 0;
}

static nb_status split_from(const splitting *job, size_t level, nb_text text) {
    if (!text.length)
        return NB_OK;
    if (level == job->splitter->count)
        return job->visit(job->user, text);
    size_t done = 0;
    for (size_t from = 0; from < text.length;) {
        int result = pcre2_match(job->splitter->patterns[level], (PCRE2_SPTR)text.data, text.length, from,
                                 PCRE2_NO_UTF_CHECK, job->match, job->limits);
        if (result == PCRE2_ERROR_NOMATCH)
            break;
        if (result < 0)
            return fail_with(NB_ERROR_LIMIT, "the pre-tokenizer cannot split this text", result);
        size_t start = pcre2_get_ovector_pointer(job->match)[0];
        size_t end = pcre2_get_ovector_pointer(job->match)[1];
        NB_TRY(split_from(job, level + 1, nb_text_part(text, done, start)));
        NB_TRY(split_from(job, level + 1, nb_text_part(text, start, end)));
        from = done = end;
        /* An empty match cuts the text too, and the search goes on from the next character. */
        if (start == end && end < text.length)
            from += nb_utf8_read(text, end, &(uint32_t){0});
    }
    return split_from(job, level + 1, nb_text_part(text, done, text.length));
}

nb_status nb_split(const nb_splitter *splitter, nb_text text, nb_word_visitor *visit, void *user) {
    splitting job = {.splitter = splitter,
                     .match = pcre2_match_data_create(1, NULL),
                     .limits = pcre2_match_context_create(NULL),
                     .visit = visit,
                     .user = user,
                     .place = (PCRE2_SPTR)text.data,
                     .steps_left = SPARE_STEPS + STEPS_PER_BYTE * (int64_t)text.length};
    nb_status status;
    if (job.match && job.limits) {
        /* The known patterns go back over a word a few times at most. */
        pcre2_set_match_limit(job.limits, (uint32_t)NB_MIN(100000 + 16 * (uint64_t)text.length, UINT32_MAX));
        pcre2_set_heap_limit(job.limits, MAX_BACKTRACKING_KIB);
        pcre2_set_callout(job.limits, take_step, &job);
        status = split_from(&job, 0, text);
    } else {
        status = NB_FAIL_MEMORY();
    }
    pcre2_match_data_free(job.match);
    pcre2_match_context_free(job.limits);
    return status;
}
