#include "text/checkpoint_tokenizer.h"

#include "base/error.h"
#include "base/mapping.h"
#include "base/numbers.h"
#include "text/checkpoint_pipeline.h"
#include "text/jinja/jinja.h"
#include "text/unicode.h"
#include "text/vocabulary.h"

#include <stdlib.h>
#include <unistd.h>

enum { MAX_SKIPPED_IDS = 1 << 16 };
enum { TOKENIZER, SETTINGS, SPECIALS, TEMPLATE, GENERATION, MODEL, FILE_COUNT };
static const char *const file_names[FILE_COUNT] = {"tokenizer.json",          "tokenizer_config.json",
                                                   "special_tokens_map.json", "chat_template.json",
                                                   "generation_config.json",  "config.json"};

typedef struct conversion {
    const char *folder;
    size_t rows;
    nb_metadata *metadata;
    json_t *files[FILE_COUNT];
    nb_pipeline pipeline;
    json_t *model;
    json_t *ids;   /* each token's name to its id */
    json_t *added; /* each added token's name to its settings */
    size_t size;
    int32_t *types;
    nb_buffer merges;    /* of nb_text */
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
    char *bytes = nb_arena_string(&job->metadata->arena, text.data, text.length);
    if (!bytes)
        return NB_ERROR_MEMORY;
    *copy = (nb_text){bytes, nb_replace_by_byte(bytes, text.length, NB_JSON_NUL, '\0')};
    return NB_OK;
}

static int32_t id_of(const conversion *job, const json_t *id) {
    return json_is_integer(id) && (uint64_t)json_integer_value(id) < job->size
               ? (int32_t)json_integer_value(id)
               : -1;
}

/* Settings give a token as its name, or as an object that holds it. */
static nb_text name_of(const json_t *token) {
    return nb_json_text(json_is_object(token) ? json_object_get(token, "content") : token);
}

static int32_t find_token(const conversion *job, nb_text name) {
    return name.length ? id_of(job, json_object_getn(job->ids, name.data, name.length)) : -1;
}

static bool is_set(const json_t *object, const char *key) {
    return json_is_true(json_object_get(object, key));
}

static nb_status note_added_token(conversion *job, json_t *token, json_int_t id) {
    nb_text name = name_of(token);
    if (job->rows && id >= (json_int_t)job->rows) /* such as the image token of a model without vision */
        return NB_OK;
    if (is_set(token, "single_word"))
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "single_word, on the added token '%.*s', is not supported",
                       NB_QUOTED(name));
    if (is_set(token, "normalized") && !is_set(token, "special") && job->pipeline.adds_space &&
        !job->pipeline.space_if_missing)
        return NB_FAIL(NB_ERROR_UNSUPPORTED,
                       "the added token '%.*s' is normalized by Prepend, which is not supported",
                       NB_QUOTED(name));
    if (json_object_setn_new(job->ids, name.data, name.length, json_integer(id)) != 0 ||
        json_object_setn(job->added, name.data, name.length, token) != 0)
        return NB_FAIL_MEMORY();
    return NB_OK;
}

static nb_status gather_tokens(conversion *job) {
    job->ids = json_object_get(job->model, "vocab");
    if (!json_is_object(job->ids))
        return NB_FAIL(NB_ERROR_FORMAT, "model.vocab is not an object");
    job->added = json_object();
    if (!job->added)
        return NB_FAIL_MEMORY();
    job->size = NB_MIN(job->rows, NB_MAX_TOKENS);
    size_t index;
    const char *key;
    json_t *item;
    json_array_foreach (json_object_get(job->files[TOKENIZER], "added_tokens"), index, item) {
        const json_t *id = json_object_get(item, "id");
        NB_TRY(note_added_token(job, item, json_is_integer(id) ? json_integer_value(id) : -1));
    }
    json_object_foreach (json_object_get(job->files[SETTINGS], "added_tokens_decoder"), key, item)
        NB_TRY(note_added_token(job, item, strtoll(key, NULL, 10)));
    json_object_foreach (job->ids, key, item) {
        if (!json_is_integer(item) || (uint64_t)json_integer_value(item) >= NB_MAX_TOKENS)
            return NB_FAIL(NB_ERROR_FORMAT, "the id of '%s' is not a number below %d", key, NB_MAX_TOKENS);
        job->size = NB_MAX(job->size, (size_t)json_integer_value(item) + 1);
    }
    if (job->size > NB_MAX(job->rows, json_object_size(job->ids) + MAX_SKIPPED_IDS))
        return NB_FAIL(NB_ERROR_LIMIT, "more than %d ids have no token", MAX_SKIPPED_IDS);
    return NB_OK;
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

static nb_status write_tokens(conversion *job) {
    nb_text *names = add_array(job, NB_KEY_TOKENS, NB_VALUE_STRING, job->size);
    uint8_t *strips = add_array(job, NB_KEY_STRIPS, NB_VALUE_U8, job->size);
    job->types = add_array(job, NB_KEY_TOKEN_TYPES, NB_VALUE_I32, job->size);
    if (!names || !strips || !job->types)
        return NB_ERROR_MEMORY;
    for (size_t id = 0; id < job->size; id++)
        job->types[id] = NB_TOKEN_UNUSED;
    bool byte_fallback = is_set(job->model, "byte_fallback") && !job->pipeline.byte_level;
    const char *key;
    size_t length;
    json_t *number;
    json_object_keylen_foreach (job->ids, key, length, number) {
        size_t id = (size_t)json_integer_value(number);
        const json_t *added = json_object_getn(job->added, key, length);
        if (!added && job->types[id] != NB_TOKEN_UNUSED)
            return NB_FAIL(NB_ERROR_FORMAT, "two tokens have the id %zu", id);
        NB_TRY(copy_text(job, (nb_text){key, length}, &names[id]));
        if (byte_fallback && nb_byte_token_value(names[id]) >= 0)
            job->types[id] = NB_TOKEN_BYTE;
        else if (added)
            job->types[id] = is_set(added, "special") ? NB_TOKEN_CONTROL : NB_TOKEN_USER_DEFINED;
        else
            job->types[id] = NB_TOKEN_NORMAL;
        strips[id] =
            (is_set(added, "lstrip") ? NB_STRIPS_LEFT : 0) | (is_set(added, "rstrip") ? NB_STRIPS_RIGHT : 0);
    }
    NB_TRY(name_unused_tokens(job, names));
    return hide_marked_tokens(job, names);
}

/* A merge is "a b" or ["a", "b"]. GGUF has the first form. */
static nb_status note_merge(void *user, const json_t *merge) {
    conversion *job = user;
    nb_text left = nb_json_text(json_is_array(merge) ? json_array_get(merge, 0) : merge);
    nb_text right = nb_json_text(json_array_get(merge, 1));
    nb_buffer *line = &job->scratch;
    line->length = 0;
    NB_TRY(nb_buffer_append(line, left.data, left.length));
    NB_TRY(nb_buffer_append(line, " ", json_is_array(merge)));
    NB_TRY(nb_buffer_append(line, right.data, right.length));
    const char *space = memchr(line->data, ' ', line->length);
    if (!space || space == line->data || space == line->data + line->length - 1 ||
        space != memrchr(line->data, ' ', line->length))
        return NB_FAIL(NB_ERROR_FORMAT, "tokenizer.json: the merge '%.*s' is not two tokens without spaces",
                       NB_QUOTED(nb_buffer_text(line)));
    nb_text copy;
    NB_TRY(copy_text(job, nb_buffer_text(line), &copy));
    return nb_buffer_append(&job->merges, &copy, sizeof copy);
}

/* Other readers of GGUF merge a SentencePiece-style vocabulary by score. */
static nb_status write_scores(conversion *job) {
    float *scores = add_array(job, NB_KEY_SCORES, NB_VALUE_F32, job->size);
    if (!scores)
        return NB_ERROR_MEMORY;
    const nb_text *merges = (const void *)job->merges.data;
    nb_buffer *name = &job->scratch;
    for (size_t rank = job->merges.length / sizeof *merges; rank-- > 0;) {
        name->length = 0;
        for (const char *c = merges[rank].data; c < merges[rank].data + merges[rank].length; c++)
            NB_TRY(nb_buffer_append(name, *c ? c : NB_JSON_NUL, *c ? *c != ' ' : strlen(NB_JSON_NUL)));
        int32_t id = find_token(job, nb_buffer_text(name));
        if (id >= 0)
            scores[id] = -(float)rank;
    }
    return NB_OK;
}

static nb_status write_merges(conversion *job) {
    const json_t *list = json_object_get(job->model, "merges");
    if (!json_is_array(list) || json_array_size(list))
        return NB_FAIL(NB_ERROR_FORMAT, "model.merges is not an array, or not the only one of that name");
    NB_TRY(add_buffer(job, NB_KEY_MERGES, NB_VALUE_STRING, &job->merges));
    return job->pipeline.byte_level ? NB_OK : write_scores(job);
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
        {NB_KEY_ADD_BOS, pipeline->bos || is_set(job->files[SETTINGS], "add_bos_token")},
        {NB_KEY_ADD_SPACE, pipeline->adds_space},
        {NB_KEY_SPACE_IF_MISSING, pipeline->space_if_missing},
        {NB_KEY_SPACE_AT_START, pipeline->space_at_start},
        {NB_KEY_NFC, pipeline->nfc},
        {NB_KEY_RANKED, true},
        {NB_KEY_WHOLE_WORDS, is_set(job->model, "ignore_merges")},
        {NB_KEY_FUSE_UNKNOWN, is_set(job->model, "fuse_unk")},
        {NB_KEY_DROP_UNKNOWN, !json_is_string(json_object_get(job->model, "unk_token"))},
    };
    for (size_t i = 0; i < NB_COUNT(settings); i++)
        NB_TRY(nb_metadata_add_bool(job->metadata, settings[i].key, settings[i].value));
    NB_TRY(nb_metadata_add_text(job->metadata, NB_KEY_KIND, nb_text_of(kind_of(job))));

    const char *name =
        pipeline->byte_level ? nb_splitter_name(pipeline->patterns, pipeline->pattern_count) : NULL;
    if (name)
        return nb_metadata_add_text(job->metadata, NB_KEY_PRE_TOKENIZER, nb_text_of(name));
    nb_text *patterns = add_array(job, NB_KEY_PATTERNS, NB_VALUE_STRING, pipeline->pattern_count);
    if (!patterns)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < pipeline->pattern_count; i++)
        NB_TRY(copy_text(job, pipeline->patterns[i], &patterns[i]));
    return NB_OK;
}

/* A token that the settings name is a control token, whatever tokenizer.json calls it. */
static int32_t claim_token(conversion *job, const json_t *token) {
    int32_t id = find_token(job, name_of(token));
    if (id >= 0 && job->types[id] != NB_TOKEN_BYTE)
        job->types[id] = NB_TOKEN_CONTROL;
    return id;
}

static nb_status write_named_token(conversion *job, const char *key, int32_t id, const char *setting,
                                   const char *model_setting) {
    for (int file = SETTINGS; file <= SPECIALS && id < 0; file++)
        id = claim_token(job, json_object_get(job->files[file], setting));
    for (int file = GENERATION; file <= MODEL && id < 0 && model_setting; file++) {
        const json_t *ids = json_object_get(job->files[file], model_setting);
        id = id_of(job, json_is_array(ids) ? json_array_get(ids, 0) : ids);
    }
    return id < 0 ? NB_OK : nb_metadata_add_u32(job->metadata, key, (uint32_t)id);
}

static nb_status write_named_tokens(conversion *job) {
    static const char *const lists[] = {"additional_special_tokens", "extra_special_tokens"};
    for (int file = SETTINGS; file <= SPECIALS; file++)
        for (size_t i = 0; i < NB_COUNT(lists); i++) {
            const json_t *list = json_object_get(job->files[file], lists[i]);
            for (size_t k = 0; k < json_array_size(list); k++)
                claim_token(job, json_array_get(list, k));
        }
    int32_t unknown = claim_token(job, json_object_get(job->model, "unk_token"));
    NB_TRY(write_named_token(job, NB_KEY_BOS, id_of(job, job->pipeline.bos), "bos_token", "bos_token_id"));
    NB_TRY(write_named_token(job, NB_KEY_EOS, -1, "eos_token", "eos_token_id"));
    NB_TRY(write_named_token(job, NB_KEY_UNKNOWN, unknown, "unk_token", NULL));
    NB_TRY(write_named_token(job, NB_KEY_PADDING, -1, "pad_token", NULL));

    const json_t *ends =
        json_object_get(job->files[job->files[GENERATION] ? GENERATION : MODEL], "eos_token_id");
    size_t count = json_is_integer(ends) ? 1 : json_array_size(ends);
    if (!count) /* the gguf package cannot write an empty array back */
        return NB_OK;
    int32_t *ids = add_array(job, NB_KEY_END_TOKENS, NB_VALUE_I32, count);
    for (size_t i = 0; ids && i < count; i++)
        ids[i] = id_of(job, json_is_array(ends) ? json_array_get(ends, i) : ends);
    return ids ? NB_OK : NB_ERROR_MEMORY;
}

/* The path of a file in the folder, or NULL if there is none. */
static nb_status find_file(conversion *job, const char *name, const char **found) {
    const char *path = nb_arena_format(&job->metadata->arena, "%s/%s", job->folder, name);
    *found = path && access(path, F_OK) == 0 ? path : NULL;
    return path ? NB_OK : NB_ERROR_MEMORY;
}

static nb_status write_template_file(conversion *job, const char *path) {
    nb_mapping file;
    NB_TRY(nb_mapping_open(path, &file));
    nb_text source = {(const char *)file.data, file.bytes};
    nb_status status = nb_jinja_check_length(source);
    if (status == NB_OK)
        status = nb_metadata_add_text(job->metadata, NB_KEY_CHAT_TEMPLATE, source);
    nb_mapping_close(&file);
    return status;
}

static nb_status write_chat_template(conversion *job) {
    const char *path;
    NB_TRY(find_file(job, "chat_template.jinja", &path));
    if (path)
        return write_template_file(job, path);
    const json_t *setting = json_object_get(job->files[SETTINGS], "chat_template");
    if (!setting || json_is_null(setting))
        setting = json_object_get(job->files[TEMPLATE], "chat_template");
    nb_text source = nb_json_text(setting);
    for (size_t i = 0; i < json_array_size(setting); i++)
        if (nb_text_is(nb_json_text(json_object_get(json_array_get(setting, i), "name")), "default"))
            source = nb_json_text(json_object_get(json_array_get(setting, i), "template"));
    return source.length ? nb_metadata_add_text(job->metadata, NB_KEY_CHAT_TEMPLATE, source) : NB_OK;
}

static nb_status write_tokenizer(conversion *job) {
    job->model = json_object_get(job->files[TOKENIZER], "model");
    NB_TRY(nb_pipeline_read(job->files[TOKENIZER], &job->pipeline));
    NB_TRY(gather_tokens(job));
    NB_TRY(write_tokens(job));
    NB_TRY(write_merges(job));
    NB_TRY(write_pipeline(job));
    return write_named_tokens(job);
}

static nb_status refuse_other_formats(conversion *job) {
    static const char *const others[] = {"tokenizer.model", "vocab.json", "tekken.json"};
    for (size_t i = 0; i < NB_COUNT(others); i++) {
        const char *path;
        NB_TRY(find_file(job, others[i], &path));
        if (path)
            return NB_FAIL(NB_ERROR_UNSUPPORTED, "%s is not supported; the checkpoint needs a tokenizer.json",
                           others[i]);
    }
    return NB_OK;
}

static nb_status convert(conversion *job) {
    nb_json_list merges = {"\"merges\"", note_merge, job};
    NB_TRY(nb_jansson_read_around(job->folder, file_names[TOKENIZER], &merges, &job->files[TOKENIZER]));
    if (!job->files[TOKENIZER])
        return refuse_other_formats(job);
    for (int file = SETTINGS; file < FILE_COUNT; file++)
        NB_TRY(nb_jansson_read(job->folder, file_names[file], false, &job->files[file]));
    nb_status status = write_tokenizer(job);
    if (status != NB_OK)
        nb_prefix_error("tokenizer.json");
    return status == NB_OK ? write_chat_template(job) : status;
}

nb_status nb_read_checkpoint_tokenizer(const char *folder, size_t rows, nb_metadata *metadata) {
    conversion job = {.folder = folder, .rows = rows, .metadata = metadata};
    size_t kept = metadata->values.length;
    nb_status status = convert(&job);
    for (int file = 0; file < FILE_COUNT; file++)
        json_decref(job.files[file]);
    json_decref(job.added);
    nb_buffer_free(&job.merges);
    nb_buffer_free(&job.respelled);
    nb_buffer_free(&job.scratch);
    /* A failure that may pass must not be remembered in a cached file. */
    if (status == NB_OK || status == NB_ERROR_MEMORY || status == NB_ERROR_IO)
        return status;
    metadata->values.length = kept;
    return nb_metadata_add_text(metadata, NB_KEY_REFUSAL, nb_text_of(nb_error_message()));
}
