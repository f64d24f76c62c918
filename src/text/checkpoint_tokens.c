/* Like `tokenizers`, this takes the ids that files give to added tokens only as their order. A name that is
 * known keeps its id, and a new one gets the next. */
#include "text/checkpoint_tokens.h"

#include "base/error.h"
#include "base/numbers.h"
#include "text/keys.h"
#include "text/pair_map.h"
#include "text/unicode.h"

#include <stdlib.h>

/* An added token, as one file has it. */
typedef struct addition {
    int64_t id;
    size_t priority; /* of two with one id, the higher counts */
    nb_text name;
    yyjson_val *settings;
} addition;

static uint32_t *index_slot(const nb_token_list *list, nb_text name) {
    uint32_t slot = nb_hash_slot(nb_hash_text(name, list), list->index, list->index_slots);
    for (; list->index[slot]; slot = slot + 1 == list->index_slots ? 0 : slot + 1) {
        nb_text held = list->tokens[list->index[slot] - 1].name;
        if (held.length == name.length && memcmp(held.data, name.data, name.length) == 0)
            break;
    }
    return &list->index[slot];
}

nb_listed_token *nb_token_list_find(const nb_token_list *list, nb_text name) {
    uint32_t place = name.length ? *index_slot(list, name) : 0;
    return place ? &list->tokens[place - 1] : NULL;
}

static nb_listed_token *find_or_insert(nb_token_list *list, nb_text name) {
    uint32_t *place = index_slot(list, name);
    if (!*place) {
        list->tokens[list->count] = (nb_listed_token){.name = name, .id = list->next_id++};
        *place = ++list->count;
    }
    return &list->tokens[*place - 1];
}

static nb_status read_vocabulary(nb_token_list *list, yyjson_val *vocabulary) {
    yyjson_obj_iter names = yyjson_obj_iter_with(vocabulary);
    for (yyjson_val *name; (name = yyjson_obj_iter_next(&names));) {
        yyjson_val *id = yyjson_obj_iter_get_val(name);
        if (!yyjson_is_uint(id) || yyjson_get_uint(id) >= NB_MAX_TOKENS)
            return NB_FAIL(NB_ERROR_FORMAT, "the id of '%.*s' is not a number below %d",
                           NB_QUOTED(nb_json_string(name)), NB_MAX_TOKENS);
        find_or_insert(list, nb_json_string(name))->id = (uint32_t)yyjson_get_uint(id);
    }
    return NB_OK;
}

static void add_token(nb_token_list *list, nb_text name, yyjson_val *settings, bool is_special) {
    if (!name.length)
        return;
    nb_listed_token *token = find_or_insert(list, name);
    token->settings = settings;
    token->is_added = true;
    token->is_special = is_special;
    list->next_id = NB_MAX(list->next_id, token->id + 1);
}

static void apply(nb_token_list *list, const addition *added) {
    add_token(list, added->name, added->settings, nb_json_is_set(added->settings, "special"));
}

static int compare_additions(const void *first, const void *second) {
    const addition *a = first, *b = second;
    if (a->id != b->id)
        return a->id < b->id ? -1 : 1;
    return (a->priority > b->priority) - (a->priority < b->priority);
}

/* `all` has room for the tokens of the three files. */
static void read_additions(const nb_tokenizer_files *files, nb_token_list *list, addition *all) {
    size_t count = 0;
    yyjson_obj_iter names = yyjson_obj_iter_with(yyjson_doc_get_root(files->documents[NB_ADDED_TOKENS_JSON]));
    for (yyjson_val *name; (name = yyjson_obj_iter_next(&names)); count++)
        all[count] =
            (addition){yyjson_get_sint(yyjson_obj_iter_get_val(name)), count, nb_json_string(name), NULL};

    yyjson_arr_iter tokens = yyjson_arr_iter_with(nb_file_key(files, NB_TOKENIZER_JSON, "added_tokens"));
    for (yyjson_val *token; (token = yyjson_arr_iter_next(&tokens)); count++) {
        all[count] =
            (addition){yyjson_get_sint(nb_json_get(token, "id")), count, nb_name_of_token(token), token};
        /* Other classes start from the bare vocabulary, so there the settings can rename a token. */
        if (files->tokenizer_class == NB_CLASS_GENERIC)
            apply(list, &all[count]);
    }

    yyjson_obj_iter ids = yyjson_obj_iter_with(nb_tokenizer_setting(files, "added_tokens_decoder"));
    for (yyjson_val *id; (id = yyjson_obj_iter_next(&ids)); count++) {
        yyjson_val *token = yyjson_obj_iter_get_val(id);
        all[count] =
            (addition){strtoll(nb_json_string(id).data, NULL, 10), count, nb_name_of_token(token), token};
    }

    qsort(all, count, sizeof *all, compare_additions);
    for (size_t i = 0; i < count; i++)
        if (i + 1 == count || all[i].id != all[i + 1].id)
            apply(list, &all[i]);
}

static void read_named_tokens(const nb_tokenizer_files *files, nb_token_list *list) {
    for (size_t i = 0; i < nb_named_count(files); i++) {
        const nb_named_token *named = nb_named_at(files, i);
        nb_listed_token *token = nb_token_list_find(list, named->name);
        /* A variable of the model's own, such as think_token, may name a token that is meant to be seen. */
        bool is_models_own = i >= NB_STANDARD_NAMES && named->variable.length;
        if (token && token->is_added)
            token->is_special = token->is_special || !is_models_own;
        else if (token || named->given)
            add_token(list, named->name, named->given, true);
    }
}

static void read_guarded_tokens(const nb_tokenizer_files *files, nb_token_list *list) {
    if (!yyjson_is_true(nb_tokenizer_setting(files, "sanitize_control_tokens")))
        return;
    yyjson_arr_iter names = yyjson_arr_iter_with(nb_tokenizer_setting(files, "chat_control_tokens"));
    for (yyjson_val *name; (name = yyjson_arr_iter_next(&names));) {
        nb_listed_token *token = nb_token_list_find(list, nb_json_string(name));
        if (token)
            token->is_guarded = true;
    }
}

nb_status nb_token_list_read(const nb_tokenizer_files *files, nb_arena *arena, nb_token_list *list) {
    yyjson_val *vocabulary = nb_json_get(nb_file_key(files, NB_TOKENIZER_JSON, "model"), "vocab");
    if (!yyjson_is_obj(vocabulary))
        return NB_FAIL(NB_ERROR_FORMAT, "model.vocab is not an object");
    size_t addition_count = yyjson_obj_size(yyjson_doc_get_root(files->documents[NB_ADDED_TOKENS_JSON])) +
                            yyjson_arr_size(nb_file_key(files, NB_TOKENIZER_JSON, "added_tokens")) +
                            yyjson_obj_size(nb_tokenizer_setting(files, "added_tokens_decoder"));
    size_t other_count = addition_count + nb_named_count(files);
    if (NB_MAX(yyjson_obj_size(vocabulary), other_count) > NB_MAX_TOKENS)
        return NB_FAIL(NB_ERROR_LIMIT, "the vocabulary has more than %d tokens", NB_MAX_TOKENS);
    size_t capacity = yyjson_obj_size(vocabulary) + other_count;
    *list = (nb_token_list){.tokens = nb_arena_array(arena, capacity, sizeof *list->tokens),
                            .index = nb_arena_array(arena, 2 * capacity, sizeof *list->index),
                            .index_slots = (uint32_t)(2 * capacity)};
    addition *additions = nb_arena_array(arena, addition_count, sizeof *additions);
    if (!list->tokens || !list->index || !additions)
        return NB_ERROR_MEMORY;
    NB_TRY(read_vocabulary(list, vocabulary));
    read_additions(files, list, additions);
    read_named_tokens(files, list);
    read_guarded_tokens(files, list);
    return NB_OK;
}
