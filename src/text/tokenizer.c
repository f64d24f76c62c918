#include "base/error.h"
#include "base/numbers.h"
#include "text/jinja/jinja.h"
#include "text/parts.h"
#include "text/unicode.h"

#include <stdio.h>
#include <stdlib.h>

/* Tokens that end a turn even where a file does not say so. */
static const char *const turn_enders[] = {
    "<|eot_id|>",      "<|im_end|>",
    "<|return|>",      "<|end|>",
    "<end_of_turn>",   "<turn|>",
    "<|eot|>",         "<|eom_id|>",
    "<|call|>",        "<|endoftext|>",
    "<|end_of_text|>", "</s>",
    "<eos>",           "<|tool_response>",
    "<|end_of_turn|>", "<end_of_utterance>",
    "<|EOT|>",         "<\uFF5Cend\u2581of\u2581sentence\uFF5C>",
};

int32_t nb_find_special(const nb_tokenizer *tokenizer, const char *name) {
    size_t length = 0;
    int32_t id = nb_specials_match(&tokenizer->specials, &tokenizer->vocabulary, NB_MATCH_ANY,
                                   nb_text_of(name), NULL, &length);
    return length == strlen(name) ? id : -1;
}

int32_t nb_find_token(const nb_tokenizer *tokenizer, const char *text) {
    int32_t id = nb_vocabulary_find(&tokenizer->vocabulary, nb_text_of(text));
    return id < 0 && strlen(text) == 1 ? tokenizer->vocabulary.byte_tokens[(uint8_t)text[0]] : id;
}

/* Files write "none" as -1 or as an id past the vocabulary. */
static int32_t id_at(const nb_tokenizer *tokenizer, const nb_value *value, size_t index) {
    double id = nb_value_number(value, index);
    return id >= 0 && id < tokenizer->vocabulary.size ? (int32_t)id : -1;
}

static nb_status read_id(const nb_tokenizer *tokenizer, const nb_metadata *metadata, const char *key,
                         int32_t *id) {
    const nb_value *value = nb_metadata_find(metadata, key);
    if (value && (value->is_array || value->type == NB_VALUE_STRING))
        return NB_FAIL(NB_ERROR_FORMAT, "%s is not a token id", key);
    if (value)
        *id = id_at(tokenizer, value, 0);
    return NB_OK;
}

/* `names` ends with NULL. */
static int32_t find_first_special(const nb_tokenizer *tokenizer, const char *const *names) {
    int32_t id = -1;
    while (id < 0 && *names)
        id = nb_find_special(tokenizer, *names++);
    return id;
}

static nb_status read_named_tokens(nb_tokenizer *tokenizer, const nb_metadata *metadata) {
    /* Gemma's come first, as it has "<s>" and "</s>" too, for HTML. */
    static const char *const starts[] = {"<bos>", "<|begin_of_text|>", "<s>", NULL};
    static const char *const ends[] = {"<eos>", "<|end_of_text|>", NB_END_OF_TEXT, "</s>", NULL};
    tokenizer->unknown = tokenizer->vocabulary.byte_level ? -1 : nb_find_special(tokenizer, "<unk>");
    tokenizer->bos = find_first_special(tokenizer, starts);
    tokenizer->eos = find_first_special(tokenizer, ends);
    tokenizer->padding = -1;
    NB_TRY(read_id(tokenizer, metadata, NB_KEY_UNKNOWN, &tokenizer->unknown));
    NB_TRY(read_id(tokenizer, metadata, NB_KEY_BOS, &tokenizer->bos));
    NB_TRY(read_id(tokenizer, metadata, NB_KEY_EOS, &tokenizer->eos));
    return read_id(tokenizer, metadata, NB_KEY_PADDING, &tokenizer->padding);
}

static nb_status read_settings(nb_tokenizer *tokenizer, const nb_metadata *metadata) {
    bool byte_level = tokenizer->vocabulary.byte_level;
    bool gemma4 = tokenizer->vocabulary.gemma4;
    nb_lineage lineage = tokenizer->vocabulary.lineage;
    bool gemma = gemma4 || lineage == NB_LINEAGE_GEMMA || lineage == NB_LINEAGE_GEMMA4;
    bool qwen = lineage == NB_LINEAGE_QWEN || lineage == NB_LINEAGE_QWEN35;
    bool sentencepiece = !byte_level && !tokenizer->vocabulary.like_gemma4;
    bool drop_unknown = byte_level;
    const struct {
        const char *key;
        bool *setting;
        bool usual;
    } settings[] = {
        {NB_KEY_ADD_BOS, &tokenizer->adds_bos, sentencepiece || tokenizer->splitter.adds_bos},
        {NB_KEY_ADD_SPACE, &tokenizer->adds_space, sentencepiece && !gemma},
        {NB_KEY_SPACE_IF_MISSING, &tokenizer->space_if_missing, byte_level},
        {NB_KEY_SPACE_AT_START, &tokenizer->space_at_start, false},
        {NB_KEY_NFC, &tokenizer->nfc, byte_level && qwen},
        {NB_KEY_WHOLE_WORDS, &tokenizer->rules.whole_words, tokenizer->splitter.whole_words},
        {NB_KEY_FUSE_UNKNOWN, &tokenizer->rules.fuse_unknown, true},
        {NB_KEY_DROP_UNKNOWN, &drop_unknown, byte_level},
    };
    for (size_t i = 0; i < NB_COUNT(settings); i++) {
        *settings[i].setting = settings[i].usual;
        NB_TRY(nb_metadata_get_bool(metadata, settings[i].key, settings[i].setting));
    }
    /* Mistral's templates write the space that SentencePiece would put after a control token. */
    tokenizer->one_space_after_special = lineage == NB_LINEAGE_MISTRAL;
    /* Early files of Gemma 4 say that it wants no BOS. It does. */
    tokenizer->adds_bos = (tokenizer->adds_bos || gemma4) && tokenizer->bos >= 0;
    tokenizer->rules.unknown = drop_unknown ? -1 : tokenizer->unknown;
    return NB_OK;
}

static nb_status read_template(nb_arena *arena, const nb_metadata *metadata, const char *key, nb_text *copy) {
    nb_text source = {0};
    NB_TRY(nb_metadata_get_text(metadata, key, &source));
    NB_TRY(nb_jinja_check_length(source));
    *copy = (nb_text){nb_arena_string(arena, source.data, source.length), source.length};
    return copy->data ? NB_OK : NB_ERROR_MEMORY;
}

static nb_status read_templates(nb_tokenizer *tokenizer, const nb_metadata *metadata) {
    NB_TRY(read_template(&tokenizer->arena, metadata, NB_KEY_CHAT_TEMPLATE, &tokenizer->chat_template));
    NB_TRY(read_template(&tokenizer->arena, metadata, NB_KEY_TOOL_TEMPLATE, &tokenizer->tool_template));
    if (!tokenizer->tool_template.length)
        tokenizer->tool_template = tokenizer->chat_template;
    return NB_OK;
}

static nb_status add_template_token(nb_tokenizer *tokenizer, nb_text variable, nb_text text) {
    if (!text.length || nb_utf8_check(variable) != NB_OK || nb_utf8_check(text) != NB_OK)
        return NB_OK;
    nb_template_token token = {nb_arena_string(&tokenizer->arena, variable.data, variable.length),
                               {nb_arena_string(&tokenizer->arena, text.data, text.length), text.length}};
    tokenizer->template_tokens[tokenizer->template_token_count++] = token;
    return token.variable && token.text.data ? NB_OK : NB_ERROR_MEMORY;
}

static nb_status read_template_tokens(nb_tokenizer *tokenizer, const nb_metadata *metadata) {
    const struct {
        const char *variable;
        int32_t id;
    } usual[] = {{"bos_token", tokenizer->bos},
                 {"eos_token", tokenizer->eos},
                 {"unk_token", tokenizer->unknown},
                 {"pad_token", tokenizer->padding}};
    const nb_value *given = NULL;
    NB_TRY(nb_metadata_get_array(metadata, NB_KEY_TEMPLATE_TOKENS, NB_VALUE_STRING, &given));
    size_t count = given ? given->count / 2 : NB_COUNT(usual);
    if (count > NB_MAX_TEMPLATE_TOKENS)
        return NB_FAIL(NB_ERROR_LIMIT, NB_KEY_TEMPLATE_TOKENS " names more than %d tokens",
                       NB_MAX_TEMPLATE_TOKENS);
    tokenizer->template_tokens = nb_arena_array(&tokenizer->arena, count, sizeof *tokenizer->template_tokens);
    if (!tokenizer->template_tokens)
        return NB_ERROR_MEMORY;
    const nb_text *texts = given ? given->items : NULL;
    for (size_t i = 0; i < count; i++)
        NB_TRY(given ? add_template_token(tokenizer, texts[2 * i], texts[2 * i + 1])
                     : add_template_token(tokenizer, nb_text_of(usual[i].variable),
                                          nb_token_text(tokenizer, usual[i].id)));
    return NB_OK;
}

/* A marker is a tag that a template spells. Gemma's tags of HTML, which none does, are ordinary text. */
static void study_spelled_tokens(nb_tokenizer *tokenizer, nb_text source, bool guards) {
    for (size_t at = 0; at < source.length; at++) {
        size_t length = 0;
        int32_t id = -1;
        if (tokenizer->specials.starts[(uint8_t)source.data[at]])
            id = nb_specials_match(&tokenizer->specials, &tokenizer->vocabulary, NB_MATCH_ANY,
                                   nb_text_part(source, at, source.length), NULL, &length);
        if (id < 0)
            continue;
        nb_token *token = &tokenizer->vocabulary.tokens[id];
        bool is_tag = length > 2 && (source.data[at] == '<' || source.data[at] == '[');
        token->is_marker |= is_tag && !nb_token_is_control(*token);
        if (guards && nb_trim_start(nb_text_part(source, at, at + length)).length)
            token->flags |= NB_TOKEN_GUARDED;
    }
}

static nb_status find_markers(nb_tokenizer *tokenizer, const nb_metadata *metadata) {
    /* A model may write these, or be given them, though its template does not spell them. */
    static const char usual[] = "<think></think>[THINK][/THINK]<tool_call></tool_call>"
                                "<tool_response></tool_response>[TOOL_CALLS][ARGS][CALL_ID]";
    bool guards = false;
    NB_TRY(nb_metadata_get_bool(metadata, NB_KEY_GUARD_TEMPLATE, &guards));
    study_spelled_tokens(tokenizer, nb_text_of(usual), false);
    study_spelled_tokens(tokenizer, tokenizer->chat_template, guards);
    if (tokenizer->tool_template.data != tokenizer->chat_template.data)
        study_spelled_tokens(tokenizer, tokenizer->tool_template, guards);
    return NB_OK;
}

/* Some files call these tokens user-defined, which would let a message end its own turn. */
static void mark_turn_ender(nb_tokenizer *tokenizer, int32_t id) {
    if (id < 0)
        return;
    nb_token *token = &tokenizer->vocabulary.tokens[id];
    token->ends_turn = true;
    if (token->type == NB_TOKEN_USER_DEFINED)
        token->type = NB_TOKEN_CONTROL;
}

/* In Harmony <|end|> closes a message, and the turn goes on. To Gemma, "</s>" is HTML. */
static bool has_another_meaning(const nb_tokenizer *tokenizer, const char *name) {
    if (strcmp(name, "<|end|>") == 0)
        return nb_find_special(tokenizer, "<|return|>") >= 0 && nb_find_special(tokenizer, "<|call|>") >= 0;
    return strcmp(name, "</s>") == 0 && nb_find_special(tokenizer, "<eos>") >= 0;
}

static nb_status read_list_of_enders(nb_tokenizer *tokenizer, const nb_metadata *metadata, const char *key) {
    const nb_value *ids = nb_metadata_find(metadata, key);
    if (ids && ids->type == NB_VALUE_STRING)
        return NB_FAIL(NB_ERROR_FORMAT, "%s is not a list of token ids", key);
    for (size_t i = 0; ids && i < ids->count; i++)
        mark_turn_ender(tokenizer, id_at(tokenizer, ids, i));
    return NB_OK;
}

static nb_status read_turn_enders(nb_tokenizer *tokenizer, const nb_metadata *metadata) {
    for (size_t i = 0; i < NB_COUNT(turn_enders); i++)
        if (!has_another_meaning(tokenizer, turn_enders[i]))
            mark_turn_ender(tokenizer, nb_find_special(tokenizer, turn_enders[i]));
    int32_t end_of_turn = -1, end_of_message = -1;
    NB_TRY(read_id(tokenizer, metadata, NB_KEY_EOT, &end_of_turn));
    NB_TRY(read_id(tokenizer, metadata, NB_KEY_EOM, &end_of_message));
    mark_turn_ender(tokenizer, tokenizer->eos);
    mark_turn_ender(tokenizer, end_of_turn);
    mark_turn_ender(tokenizer, end_of_message);
    NB_TRY(read_list_of_enders(tokenizer, metadata, NB_KEY_EOS_LIST));
    return read_list_of_enders(tokenizer, metadata, NB_KEY_END_TOKENS);
}

static bool names_phi3(nb_text name) {
    for (size_t at = 0; at + 4 <= name.length; at++) {
        const char *part = name.data + at;
        size_t digit = part[3] == '-' && at + 4 < name.length ? 4 : 3;
        if ((part[0] | ' ') == 'p' && (part[1] | ' ') == 'h' && (part[2] | ' ') == 'i' && part[digit] == '3')
            return true;
    }
    return false;
}

/* Phi's special tokens swallow the white space after them, and Phi-4's that before them too. GGUF has no key
 * for it. */
static nb_status infer_strips(nb_tokenizer *tokenizer, const nb_metadata *metadata) {
    nb_text model = {0};
    NB_TRY(nb_metadata_get_text(metadata, "general.name", &model));
    nb_vocabulary *vocabulary = &tokenizer->vocabulary;
    nb_lineage lineage = vocabulary->lineage;
    bool strips_right = lineage == NB_LINEAGE_PHI3 || lineage == NB_LINEAGE_PHI4_MINI || names_phi3(model);
    if (nb_metadata_find(metadata, NB_KEY_TOKEN_FLAGS) || (!strips_right && lineage != NB_LINEAGE_PHI4))
        return NB_OK;
    for (int32_t id = 0; id < (int32_t)vocabulary->size; id++) {
        nb_text name = nb_vocabulary_text(vocabulary, id);
        if (!nb_token_is_special(vocabulary->tokens[id]))
            continue;
        if (lineage == NB_LINEAGE_PHI4)
            vocabulary->tokens[id].flags |= NB_TOKEN_STRIPS_LEFT | NB_TOKEN_STRIPS_RIGHT;
        else if (!nb_text_is_word_of(name, " <unk> <s> <|endoftext|> <|endofprompt|> "))
            vocabulary->tokens[id].flags |= NB_TOKEN_STRIPS_RIGHT;
    }
    return NB_OK;
}

/* SentencePiece merges a whole text at once. Cutting it before each space that no token can reach from
 * the character before gives the same ids and keeps the heap in cache. Gemma has one such token, "> </". */
static nb_status split_words_if_harmless(nb_tokenizer *tokenizer) {
    const nb_vocabulary *vocabulary = &tokenizer->vocabulary;
    if (tokenizer->splitter.count || tokenizer->rules.whole_words || tokenizer->rules.unknown < 0 ||
        nb_vocabulary_find(vocabulary, nb_text_of(" ")) < 0)
        return NB_OK;
    char joiner = ' ';
    for (int32_t id = 0; id < (int32_t)vocabulary->size; id++) {
        nb_text text = nb_vocabulary_text(vocabulary, id);
        for (size_t i = 1; i < text.length; i++) {
            char before = text.data[i - 1];
            if (text.data[i] != ' ' || before == ' ' || before == joiner)
                continue;
            if (joiner != ' ' || before & 0x80)
                return NB_OK;
            joiner = before;
        }
    }
    char pattern[64];
    snprintf(pattern, sizeof pattern, "(?s).+?(?:(?= )(?<![ \\x%02x])|\\z)", (unsigned)joiner);
    return nb_splitter_add(&tokenizer->splitter, nb_text_of(pattern));
}

static nb_status read_tokenizer(nb_tokenizer *tokenizer, const nb_metadata *metadata) {
    nb_text refusal = {0};
    NB_TRY(nb_metadata_get_text(metadata, NB_KEY_REFUSAL, &refusal));
    if (refusal.length)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "%.*s", NB_QUOTED(refusal));
    NB_TRY(nb_vocabulary_read(&tokenizer->vocabulary, metadata, &tokenizer->arena));
    NB_TRY(nb_splitter_read(&tokenizer->splitter, metadata, &tokenizer->vocabulary));
    NB_TRY(nb_specials_create(&tokenizer->specials, &tokenizer->vocabulary,
                              nb_metadata_find(metadata, NB_KEY_TOKENS)->items, &tokenizer->arena));
    NB_TRY(read_named_tokens(tokenizer, metadata));
    NB_TRY(read_settings(tokenizer, metadata));
    NB_TRY(read_templates(tokenizer, metadata));
    NB_TRY(read_template_tokens(tokenizer, metadata));
    NB_TRY(find_markers(tokenizer, metadata));
    NB_TRY(read_turn_enders(tokenizer, metadata));
    NB_TRY(split_words_if_harmless(tokenizer));
    return infer_strips(tokenizer, metadata);
}

nb_status nb_tokenizer_create(const nb_metadata *metadata, nb_tokenizer **tokenizer) {
    *tokenizer = calloc(1, sizeof **tokenizer);
    if (!*tokenizer)
        return NB_FAIL_MEMORY();
    nb_status status = read_tokenizer(*tokenizer, metadata);
    if (status != NB_OK) {
        nb_tokenizer_close(*tokenizer);
        *tokenizer = NULL;
    }
    return status;
}

nb_status nb_tokenizer_check(const nb_metadata *metadata) {
    if (!nb_metadata_find(metadata, NB_KEY_KIND) && !nb_metadata_find(metadata, NB_KEY_REFUSAL))
        return NB_OK;
    nb_tokenizer *tokenizer;
    nb_status status = nb_tokenizer_create(metadata, &tokenizer);
    nb_tokenizer_close(tokenizer);
    return status;
}

void nb_tokenizer_close(nb_tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    if (tokenizer->tries)
        nb_arena_free(&(nb_arena){tokenizer->tries->newest, 0});
    nb_splitter_free(&tokenizer->splitter);
    nb_arena_free(&tokenizer->arena);
    free(tokenizer);
}

uint32_t nb_tokenizer_size(const nb_tokenizer *tokenizer) {
    return tokenizer->vocabulary.size;
}

nb_text nb_token_bytes(const nb_tokenizer *tokenizer, int32_t id) {
    const nb_vocabulary *vocabulary = &tokenizer->vocabulary;
    if ((uint32_t)id >= vocabulary->size || nb_token_is_control(vocabulary->tokens[id]) ||
        vocabulary->tokens[id].type == NB_TOKEN_UNUSED)
        return nb_text_of("");
    return nb_vocabulary_text(vocabulary, id);
}

nb_text nb_token_text(const nb_tokenizer *tokenizer, int32_t id) {
    bool known = tokenizer && (uint32_t)id < tokenizer->vocabulary.size;
    return known ? nb_vocabulary_text(&tokenizer->vocabulary, id) : nb_text_of("");
}

size_t nb_longest_token_bytes(const nb_tokenizer *tokenizer) {
    return tokenizer->vocabulary.max_token_bytes;
}

bool nb_token_is_marker(const nb_tokenizer *tokenizer, int32_t id) {
    return (uint32_t)id < tokenizer->vocabulary.size && tokenizer->vocabulary.tokens[id].is_marker;
}

bool nb_token_ends_turn(const nb_tokenizer *tokenizer, int32_t id) {
    return (uint32_t)id < tokenizer->vocabulary.size && tokenizer->vocabulary.tokens[id].ends_turn;
}

/* Qwen3-Embedding's checkpoint names another token as its EOS, but appends this one. */
int32_t nb_end_of_text_token(const nb_tokenizer *tokenizer) {
    int32_t token = nb_find_special(tokenizer, NB_END_OF_TEXT);
    return token >= 0 ? token : tokenizer->eos;
}

bool nb_tokenizer_adds_space(const nb_tokenizer *tokenizer) {
    return tokenizer->adds_space;
}

nb_arena **nb_tokenizer_tries_slot(const nb_tokenizer *tokenizer) {
    return (nb_arena **)&tokenizer->tries;
}
