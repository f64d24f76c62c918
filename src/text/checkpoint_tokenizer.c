#include "text/checkpoint_tokenizer.h"

#include "base/error.h"
#include "base/numbers.h"
#include "names/checkpoint.h"
#include "text/checkpoint_pipeline.h"
#include "text/checkpoint_template.h"
#include "text/checkpoint_tokens.h"
#include "text/presets.h"
#include "text/unicode.h"
#include "text/vocabulary.h"

#include <unistd.h>

enum { MAX_SKIPPED_IDS = 1 << 16 };

typedef struct conversion {
    const char *folder;
    size_t rows;
    nb_metadata *metadata;
    nb_tokenizer_files files;
    nb_pipeline pipeline;
    yyjson_val *model;
    nb_token_list list;
    size_t size;
    int32_t *types;
    nb_arena arena;
    nb_buffer respelled; /* int32_t: see NB_KEY_ADDED */
    nb_buffer scratch;
} conversion;

/* Adds a zeroed array for the caller to fill. NULL when memory runs out. */
static void *add_array(conversion *job, const char *key, nb_value_type type, size_t count) {
    void *items = nb_arena_array(&job->metadata->arena, count, nb_value_item_bytes(type));
    return items && nb_metadata_add(job->metadata, (nb_value){key, type, true, count, items}) == NB_OK ? items
                                                                                                       : NULL;
}

static nb_status add_buffer(conversion *job, const char *key, nb_value_type type, const nb_buffer *items) {
    void *copy = add_array(job, key, type, items->length / nb_value_item_bytes(type));
    if (copy && items->length)
        memcpy(copy, items->data, items->length);
    return copy ? NB_OK : NB_ERROR_MEMORY;
}

static nb_status copy_text(conversion *job, nb_text text, nb_text *copy) {
    *copy = (nb_text){nb_arena_string(&job->metadata->arena, text.data, text.length), text.length};
    return copy->data ? NB_OK : NB_ERROR_MEMORY;
}

static int32_t id_of(const conversion *job, yyjson_val *id) {
    return yyjson_is_uint(id) && yyjson_get_uint(id) < job->size ? (int32_t)yyjson_get_uint(id) : -1;
}

/* Some have no row, such as the image token of a model without vision. */
static bool is_kept(const conversion *job, const nb_listed_token *token) {
    return !token->is_added || !job->rows || token->id < job->rows;
}

static int32_t find_token(const conversion *job, nb_text name) {
    const nb_listed_token *token = nb_token_list_find(&job->list, name);
    return token && is_kept(job, token) ? (int32_t)token->id : -1;
}

static nb_status count_ids(conversion *job) {
    job->size = NB_MIN(job->rows, NB_MAX_TOKENS);
    for (size_t i = 0; i < job->list.count; i++)
        if (is_kept(job, &job->list.tokens[i]))
            job->size = NB_MAX(job->size, (size_t)job->list.tokens[i].id + 1);
    if (job->size > NB_MAX(job->rows, (size_t)job->list.count + MAX_SKIPPED_IDS))
        return NB_FAIL(NB_ERROR_LIMIT, "more than %d ids have no token", MAX_SKIPPED_IDS);
    return NB_OK;
}

static nb_status refuse_token(const nb_listed_token *token, const char *what) {
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "the added token '%.*s' is %s, which is not supported",
                   NB_QUOTED(token->name), what);
}

/* A normalized token is looked for as the normalizer would spell it. We look for its name. */
static nb_status check_normalized(conversion *job, const nb_listed_token *token) {
    const nb_pipeline *pipeline = &job->pipeline;
    nb_text name = token->name;
    if (pipeline->adds_space && !pipeline->space_if_missing)
        return refuse_token(token, "normalized by Prepend");
    if (pipeline->normalizer_marks_spaces && (strchr(name.data, ' ') || strstr(name.data, NB_SPACE_MARK)))
        return refuse_token(token, "normalized by Replace");
    if (!pipeline->nfc)
        return NB_OK;
    job->scratch.length = 0;
    NB_TRY(nb_append_nfc(&job->scratch, name));
    bool same = job->scratch.length == name.length && memcmp(job->scratch.data, name.data, name.length) == 0;
    return same ? NB_OK : refuse_token(token, "normalized by NFC to another spelling");
}

static nb_status read_flags(conversion *job, const nb_listed_token *token, uint8_t *flags) {
    *flags = 0;
    if (!token->is_added)
        return NB_OK;
    if (nb_json_is_set(token->settings, "single_word"))
        return refuse_token(token, "single_word");
    yyjson_val *given = nb_json_get(token->settings, "normalized");
    bool normalized = yyjson_is_bool(given) ? yyjson_is_true(given) : !token->is_special;
    *flags = (nb_json_is_set(token->settings, "lstrip") ? NB_TOKEN_STRIPS_LEFT : 0) |
             (nb_json_is_set(token->settings, "rstrip") ? NB_TOKEN_STRIPS_RIGHT : 0) |
             (normalized ? NB_TOKEN_NORMALIZED : 0) | (token->is_guarded ? NB_TOKEN_GUARDED : 0);
    return normalized ? check_normalized(job, token) : NB_OK;
}

/* GGUF's readers want a token of its own for each row of the embedding. */
static nb_status name_unused_tokens(conversion *job, nb_text *names) {
    for (size_t id = 0; id < job->size; id++) {
        if (job->types[id] != NB_TOKEN_UNUSED)
            continue;
        const char *name = nb_arena_format(&job->metadata->arena, "[PAD%zu]", id);
        if (!name)
            return NB_ERROR_MEMORY;
        names[id] = nb_text_of(name);
    }
    return NB_OK;
}

/* Other readers print a user-defined token as it is spelled, which would show Gemma's indents as marks. */
static nb_status hide_marked_tokens(conversion *job, const nb_text *names) {
    for (int32_t id = 0; id < (int32_t)job->size && !job->pipeline.byte_level; id++) {
        if (job->types[id] != NB_TOKEN_USER_DEFINED || !strstr(names[id].data, NB_SPACE_MARK))
            continue;
        job->types[id] = NB_TOKEN_NORMAL;
        NB_TRY(nb_buffer_append(&job->respelled, &id, sizeof id));
    }
    return job->respelled.length ? add_buffer(job, NB_KEY_ADDED, NB_VALUE_I32, &job->respelled) : NB_OK;
}

static nb_token_type type_of(const nb_listed_token *token, bool byte_fallback) {
    if (byte_fallback && nb_byte_token_value(token->name) >= 0)
        return NB_TOKEN_BYTE;
    if (!token->is_added)
        return NB_TOKEN_NORMAL;
    return token->is_special ? NB_TOKEN_CONTROL : NB_TOKEN_USER_DEFINED;
}

static nb_status write_tokens(conversion *job) {
    nb_text *names = add_array(job, NB_KEY_TOKENS, NB_VALUE_STRING, job->size);
    uint8_t *flags = add_array(job, NB_KEY_TOKEN_FLAGS, NB_VALUE_U8, job->size);
    job->types = add_array(job, NB_KEY_TOKEN_TYPES, NB_VALUE_I32, job->size);
    if (!names || !flags || !job->types)
        return NB_ERROR_MEMORY;
    for (size_t id = 0; id < job->size; id++)
        job->types[id] = NB_TOKEN_UNUSED;
    bool byte_fallback = nb_json_is_set(job->model, "byte_fallback") && !job->pipeline.byte_level;
    for (const nb_listed_token *token = job->list.tokens; token < job->list.tokens + job->list.count;
         token++) {
        if (!is_kept(job, token))
            continue;
        if (!token->is_added && job->types[token->id] != NB_TOKEN_UNUSED)
            return NB_FAIL(NB_ERROR_FORMAT, "two tokens have the id %u", token->id);
        job->types[token->id] = (int32_t)type_of(token, byte_fallback);
        NB_TRY(copy_text(job, token->name, &names[token->id]));
        NB_TRY(read_flags(job, token, &flags[token->id]));
    }
    NB_TRY(name_unused_tokens(job, names));
    return hide_marked_tokens(job, names);
}

/* A merge is "a b" or ["a", "b"]. GGUF has the first form. */
static nb_status spell_merge(conversion *job, yyjson_val *merge, nb_text *spelled) {
    nb_text left = nb_json_string(yyjson_is_arr(merge) ? yyjson_arr_get(merge, 0) : merge);
    nb_text right = nb_json_string(yyjson_arr_get(merge, 1));
    nb_buffer *line = &job->scratch;
    line->length = 0;
    NB_TRY(nb_buffer_append(line, left.data, left.length));
    NB_TRY(nb_buffer_append(line, " ", yyjson_is_arr(merge)));
    NB_TRY(nb_buffer_append(line, right.data, right.length));
    const char *space = memchr(line->data, ' ', line->length);
    if (!space || space == line->data || space == line->data + line->length - 1 ||
        space != memrchr(line->data, ' ', line->length))
        return NB_FAIL(NB_ERROR_FORMAT, "the merge '%.*s' is not two tokens without spaces",
                       NB_QUOTED(nb_buffer_text(line)));
    return copy_text(job, nb_buffer_text(line), spelled);
}

/* Other readers of GGUF merge a SentencePiece-style vocabulary by score. */
static nb_status write_scores(conversion *job, const nb_text *merges, size_t count) {
    float *scores = add_array(job, NB_KEY_SCORES, NB_VALUE_F32, job->size);
    if (!scores)
        return NB_ERROR_MEMORY;
    nb_buffer *name = &job->scratch;
    for (size_t rank = count; rank-- > 0;) {
        nb_text merge = merges[rank];
        size_t space = (size_t)((const char *)memchr(merge.data, ' ', merge.length) - merge.data);
        name->length = 0;
        NB_TRY(nb_buffer_append(name, merge.data, space));
        NB_TRY(nb_buffer_append(name, merge.data + space + 1, merge.length - space - 1));
        int32_t id = find_token(job, nb_buffer_text(name));
        if (id >= 0)
            scores[id] = -(float)rank;
    }
    return NB_OK;
}

static nb_status write_merges(conversion *job) {
    yyjson_val *list = nb_json_get(job->model, "merges");
    size_t count = yyjson_arr_size(list);
    if (!yyjson_is_arr(list))
        return NB_FAIL(NB_ERROR_FORMAT, "model.merges is not an array");
    if (count > NB_MAX_STRINGS)
        return NB_FAIL(NB_ERROR_LIMIT, "model.merges has more than %d items", NB_MAX_STRINGS);
    nb_text *merges = add_array(job, NB_KEY_MERGES, NB_VALUE_STRING, count);
    if (!merges)
        return NB_ERROR_MEMORY;
    yyjson_arr_iter items = yyjson_arr_iter_with(list);
    for (size_t rank = 0; rank < count; rank++)
        NB_TRY(spell_merge(job, yyjson_arr_iter_next(&items), &merges[rank]));
    return job->pipeline.byte_level ? NB_OK : write_scores(job, merges, count);
}

static const char *kind_of(const conversion *job) {
    if (job->pipeline.byte_level)
        return "gpt2";
    return find_token(job, nb_text_of("<turn|>")) >= 0 && !job->pipeline.adds_space ? "gemma4" : "llama";
}

static nb_status write_pipeline(conversion *job) {
    const nb_pipeline *pipeline = &job->pipeline;
    const struct {
        const char *key;
        bool value;
    } settings[] = {
        /* transformers reads add_bos_token and add_eos_token only where there is no tokenizer.json. */
        {NB_KEY_ADD_BOS, pipeline->bos != NULL},
        {NB_KEY_ADD_SPACE, pipeline->adds_space},
        {NB_KEY_SPACE_IF_MISSING, pipeline->space_if_missing},
        {NB_KEY_SPACE_AT_START, pipeline->space_at_start},
        {NB_KEY_NFC, pipeline->nfc},
        {NB_KEY_RANKED, true},
        {NB_KEY_WHOLE_WORDS, nb_json_is_set(job->model, "ignore_merges")},
        {NB_KEY_FUSE_UNKNOWN, nb_json_is_set(job->model, "fuse_unk")},
        {NB_KEY_DROP_UNKNOWN, !yyjson_is_str(nb_json_get(job->model, "unk_token"))},
        {NB_KEY_GUARD_TEMPLATE,
         yyjson_is_true(nb_tokenizer_setting(&job->files, "sanitize_control_tokens")) &&
             !yyjson_is_arr(nb_tokenizer_setting(&job->files, "chat_control_tokens"))},
    };
    for (size_t i = 0; i < NB_COUNT(settings); i++)
        NB_TRY(nb_metadata_add_bool(job->metadata, settings[i].key, settings[i].value));
    NB_TRY(nb_metadata_add_text(job->metadata, NB_KEY_KIND, nb_text_of(kind_of(job))));

    const nb_preset *preset =
        pipeline->byte_level ? nb_preset_with(pipeline->patterns, pipeline->pattern_count) : NULL;
    if (preset)
        return nb_metadata_add_text(job->metadata, NB_KEY_PRE_TOKENIZER, nb_preset_name(preset));
    nb_text *patterns = add_array(job, NB_KEY_PATTERNS, NB_VALUE_STRING, pipeline->pattern_count);
    if (!patterns)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < pipeline->pattern_count; i++)
        NB_TRY(copy_text(job, pipeline->patterns[i], &patterns[i]));
    return NB_OK;
}

/* The first of: `id`, the token that the settings name, and the one that the model's files give under
 * `model_key`. */
static nb_status write_named_token(conversion *job, const char *key, int32_t id, size_t named,
                                   const char *model_key) {
    if (id < 0)
        id = find_token(job, nb_named_at(&job->files, named)->name);
    for (int file = NB_GENERATION_CONFIG_JSON; file <= NB_CONFIG_JSON && id < 0 && model_key; file++) {
        yyjson_val *ids = nb_file_key(&job->files, file, model_key);
        id = id_of(job, yyjson_is_arr(ids) ? yyjson_arr_get(ids, 0) : ids);
    }
    return id < 0 ? NB_OK : nb_metadata_add_u32(job->metadata, key, (uint32_t)id);
}

static nb_status write_end_tokens(conversion *job) {
    nb_tokenizer_file file =
        job->files.documents[NB_GENERATION_CONFIG_JSON] ? NB_GENERATION_CONFIG_JSON : NB_CONFIG_JSON;
    yyjson_val *ends = nb_file_key(&job->files, file, "eos_token_id");
    if (!ends && file == NB_CONFIG_JSON)
        ends = nb_json_get(nb_file_key(&job->files, file, "text_config"), "eos_token_id");
    size_t count = yyjson_is_int(ends) ? 1 : yyjson_arr_size(ends);
    if (!count) /* the gguf package cannot write an empty array back */
        return NB_OK;
    int32_t *ids = add_array(job, NB_KEY_END_TOKENS, NB_VALUE_I32, count);
    yyjson_arr_iter items = yyjson_arr_iter_with(ends);
    for (size_t i = 0; ids && i < count; i++)
        ids[i] = id_of(job, yyjson_is_arr(ends) ? yyjson_arr_iter_next(&items) : ends);
    return ids ? NB_OK : NB_ERROR_MEMORY;
}

static nb_status write_named_tokens(conversion *job) {
    int32_t unknown = find_token(job, nb_json_string(nb_json_get(job->model, "unk_token")));
    if (unknown >= 0 && job->types[unknown] != NB_TOKEN_BYTE)
        job->types[unknown] = NB_TOKEN_CONTROL;
    NB_TRY(write_named_token(job, NB_KEY_BOS, id_of(job, job->pipeline.bos), NB_NAMED_BOS, "bos_token_id"));
    NB_TRY(write_named_token(job, NB_KEY_EOS, -1, NB_NAMED_EOS, "eos_token_id"));
    NB_TRY(write_named_token(job, NB_KEY_UNKNOWN, unknown, NB_NAMED_UNK, NULL));
    NB_TRY(write_named_token(job, NB_KEY_PADDING, -1, NB_NAMED_PAD, NULL));
    return write_end_tokens(job);
}

static nb_status write_tokenizer(conversion *job) {
    job->model = nb_file_key(&job->files, NB_TOKENIZER_JSON, "model");
    NB_TRY(nb_pipeline_read(&job->files, &job->pipeline));
    NB_TRY(nb_token_list_read(&job->files, &job->arena, &job->list));
    NB_TRY(count_ids(job));
    NB_TRY(write_tokens(job));
    NB_TRY(write_merges(job));
    NB_TRY(write_pipeline(job));
    return write_named_tokens(job);
}

static nb_status refuse_other_formats(conversion *job) {
    for (const nb_checkpoint_file *file = nb_checkpoint_files; file->name; file++) {
        if (file->role != NB_ROLE_OTHER_TOKENIZER)
            continue;
        const char *path = nb_arena_format(&job->arena, "%s/%s", job->folder, file->name);
        if (!path)
            return NB_ERROR_MEMORY;
        if (access(path, F_OK) == 0)
            return NB_FAIL(
                NB_ERROR_UNSUPPORTED,
                "%s is not supported; use a GGUF file of the model, or give the checkpoint a tokenizer.json, "
                "as transformers does with AutoTokenizer.from_pretrained(folder).save_pretrained(folder)",
                file->name);
    }
    return NB_OK;
}

static nb_status convert(conversion *job) {
    NB_TRY(nb_tokenizer_files_read(job->folder, &job->files));
    if (!job->files.documents[NB_TOKENIZER_JSON])
        return refuse_other_formats(job);
    nb_status status = write_tokenizer(job);
    if (status != NB_OK)
        nb_prefix_error(NB_TOKENIZER_FILE);
    return status == NB_OK ? nb_write_chat_template(job->folder, &job->files, job->metadata) : status;
}

nb_status nb_read_checkpoint_tokenizer(const char *folder, size_t rows, nb_metadata *metadata) {
    conversion job = {.folder = folder, .rows = rows, .metadata = metadata};
    size_t kept = metadata->values.length;
    nb_status status = convert(&job);
    nb_tokenizer_files_free(&job.files);
    nb_arena_free(&job.arena);
    nb_buffer_free(&job.respelled);
    nb_buffer_free(&job.scratch);
    /* A failure that may pass must not be remembered in a cached file. */
    if (status == NB_OK || status == NB_ERROR_MEMORY || status == NB_ERROR_IO)
        return status;
    metadata->values.length = kept;
    return nb_metadata_add_text(metadata, NB_KEY_REFUSAL, nb_text_of(nb_error_message()));
}
