#include "replies.h"

#include "base/error.h"
#include "base/numbers.h"
#include "engine/generate/constraint.h"
#include "engine/generate/decoder.h"
#include "text/pair_map.h"

typedef struct run {
    nb_arena arena;
    nb_prompt_text text;
    nb_constraint *constraint;
    nb_decoder decoder;
    uint32_t *mask;
    size_t words;
    int32_t forced[16];
    size_t next_forced, forced_count;
    uint64_t random;
    yyjson_val *closer;
    yyjson_arr_iter closing; /* what is left of it */
    yyjson_mut_doc *answer;
} run;

static nb_text text_or_none(yyjson_val *request, const char *key) {
    yyjson_val *value = nb_json_get(request, key);
    return value ? nb_json_string(value) : (nb_text){0};
}

static void add_text(const run *job, yyjson_mut_val *object, const char *key, nb_text text) {
    yyjson_mut_obj_add_strncpy(job->answer, object, key, text.data ? text.data : "", text.length);
}

static yyjson_mut_val *add_piece(const run *job, yyjson_mut_val *pieces) {
    const nb_piece *piece = &job->decoder.piece;
    yyjson_mut_val *item = yyjson_mut_arr_add_obj(job->answer, pieces);
    yyjson_mut_obj_add_int(job->answer, item, "token", piece->token);
    yyjson_mut_obj_add_int(job->answer, item, "finish", piece->finish);
    yyjson_mut_obj_add_uint(job->answer, item, "offset", piece->offset);
    add_text(job, item, "text", piece->text);
    add_text(job, item, "reasoning", piece->reasoning);
    add_text(job, item, "stop", piece->stop);
    yyjson_mut_val *calls = yyjson_mut_obj_add_arr(job->answer, item, "calls");
    for (size_t i = 0; i < piece->call_count; i++) {
        yyjson_mut_val *call = yyjson_mut_arr_add_obj(job->answer, calls);
        yyjson_mut_obj_add_uint(job->answer, call, "index", piece->calls[i].index);
        add_text(job, call, "id", piece->calls[i].call.id);
        add_text(job, call, "name", piece->calls[i].call.name);
        add_text(job, call, "arguments", piece->calls[i].call.arguments);
    }
    return item;
}

static bool allows(const run *job, int32_t token) {
    return job->mask[token / 32] >> token % 32 & 1;
}

/* Half of the draws are of tokens that tend to close things, so that replies end. */
static int32_t draw(run *job) {
    const nb_tokenizer *tokenizer = job->text.tokenizer;
    if (!yyjson_arr_iter_has_next(&job->closing) && nb_hash_mix(++job->random) >> 61 == 0)
        job->closing = yyjson_arr_iter_with(job->closer);
    yyjson_val *next = yyjson_arr_iter_next(&job->closing);
    if (next && allows(job, yyjson_get_int(next)))
        return yyjson_get_int(next);
    job->closing = (yyjson_arr_iter){0};
    bool wants_closer = nb_hash_mix(++job->random) >> 40 & 1;
    int32_t drawn = -1;
    uint64_t best = 0;
    for (int32_t token = 0, size = (int32_t)nb_tokenizer_size(tokenizer); token < size; token++) {
        if (!allows(job, token))
            continue;
        nb_text bytes = nb_token_bytes(tokenizer, token);
        bool closes = !bytes.length || strchr("\"<]}\n", bytes.data[0]);
        uint64_t rank = nb_hash_mix(nb_hash_mix(++job->random)) >> 1 | (uint64_t)(wants_closer && closes)
                                                                           << 63;
        if (rank >= best) {
            best = rank;
            drawn = token;
        }
    }
    return drawn;
}

/* As in the engine, a run of forced tokens is asked for once. -1 if there is none. */
static nb_status next_forced(run *job, int32_t *token) {
    if (job->constraint && job->next_forced >= job->forced_count) {
        job->next_forced = 0;
        NB_TRY(nb_constraint_forced(job->constraint, job->forced, NB_COUNT(job->forced), &job->forced_count));
    }
    *token = job->next_forced < job->forced_count ? job->forced[job->next_forced++] : -1;
    return NB_OK;
}

static nb_status take_tokens(run *job, yyjson_val *request) {
    yyjson_mut_val *root = yyjson_mut_doc_get_root(job->answer);
    yyjson_mut_val *pieces = yyjson_mut_obj_add_arr(job->answer, root, "pieces");
    yyjson_arr_iter said = yyjson_arr_iter_with(nb_json_get(request, "say"));
    bool walks = yyjson_is_true(nb_json_get(request, "walk"));
    while (!job->decoder.piece.finish && (walks || yyjson_arr_iter_has_next(&said))) {
        bool is_masked = job->constraint && nb_constraint_restricts(job->constraint);
        memset(job->mask, 0xff, job->words * sizeof *job->mask);
        int32_t forced;
        NB_TRY(next_forced(job, &forced));
        if (is_masked)
            NB_TRY(nb_constraint_mask(job->constraint, job->mask, job->words));
        yyjson_val *next = yyjson_arr_iter_next(&said);
        int32_t token = next ? yyjson_get_int(next) : forced >= 0 ? forced : draw(job);
        if (token != forced)
            job->forced_count = 0;
        if (token < 0 || !allows(job, token)) {
            yyjson_mut_obj_add_int(job->answer, root, "refused", token);
            break;
        }
        if (job->constraint)
            NB_TRY(nb_constraint_take(job->constraint, token));
        nb_decoder_take(&job->decoder, token);
        yyjson_mut_val *piece = add_piece(job, pieces);
        yyjson_mut_obj_add_bool(job->answer, piece, "masked", is_masked);
        yyjson_mut_obj_add_int(job->answer, piece, "forced", forced);
    }
    return NB_OK;
}

static void add_ids(const run *job, const nb_call_spec *spec) {
    yyjson_mut_val *ids = yyjson_mut_obj_add_arr(job->answer, yyjson_mut_doc_get_root(job->answer), "ids");
    for (size_t i = 0; spec && i < 4; i++) {
        char id[NB_CALL_ID_LENGTH];
        nb_call_id(spec, i, id);
        yyjson_mut_arr_add_strncpy(job->answer, ids, id, sizeof id);
    }
}

static nb_status start_and_run(run *job, const nb_prompt *prompt, yyjson_val *request) {
    const char *stop = yyjson_get_str(nb_json_get(request, "stop"));
    nb_generate_options options = {
        .max_tokens = (uint32_t)yyjson_get_uint(nb_json_get(request, "max_tokens")),
        .ignore_eos = yyjson_is_true(nb_json_get(request, "ignore_eos")),
        .seed = yyjson_get_uint(nb_json_get(request, "seed")),
        .stop = &stop,
        .stop_count = stop != NULL,
        .reasoning_budget = (uint32_t)yyjson_get_uint(nb_json_get(request, "reasoning_budget")),
        .json_schema = text_or_none(request, "json_schema"),
        .regex = text_or_none(request, "regex"),
        .tool_choice = (nb_tool_choice)yyjson_get_int(nb_json_get(request, "tool_choice")),
        .tool_name = yyjson_get_str(nb_json_get(request, "tool_name")),
        .single_call = yyjson_is_true(nb_json_get(request, "single_call"))};
    nb_prompt raw = {.size = sizeof raw, .text = text_or_none(request, "raw")};
    prompt = raw.text.data ? &raw : prompt;
    job->random = options.seed << 32;
    job->closer = nb_json_get(request, "closer");
    job->words = (nb_tokenizer_size(job->text.tokenizer) + 31) / 32;
    job->mask = nb_arena_array(&job->arena, job->words, sizeof *job->mask);
    NB_TRY(nb_prompt_write(prompt, &job->text));
    NB_TRY(nb_prompt_encode(&job->text));
    NB_TRY(nb_constraint_create(prompt, &job->text, &options, &job->constraint));
    const nb_reply_form *form = nb_constraint_form(job->constraint);
    NB_TRY(
        nb_decoder_start(&job->decoder, &(nb_generation_config){0}, &options, &job->text, form, &job->arena));
    add_ids(job, form ? form->calls : NULL);
    return take_tokens(job, request);
}

nb_status run_reply(const nb_tokenizer *tokenizer, const nb_prompt *prompt, yyjson_val *request,
                    yyjson_mut_doc *answer) {
    run job = {.text = {.tokenizer = tokenizer, .context = UINT32_MAX}, .answer = answer};
    nb_status status = start_and_run(&job, prompt, request);
    nb_constraint_free(job.constraint);
    nb_prompt_text_free(&job.text);
    nb_arena_free(&job.arena);
    return status;
}
