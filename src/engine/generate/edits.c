#include "engine/generate/edits.h"

#include "base/error.h"
#include "model/model.h"
#include "text/tokenizer.h"

enum { DEFAULT_PENALTY_WINDOW = 64 };

/* The published window goes with the published penalty. */
static size_t penalty_window(const nb_generation_config *config, float penalty, size_t max_length) {
    if (penalty == 0 || penalty == 1)
        return 0;
    bool is_published = penalty == (float)config->repeat_penalty && !isnan(config->penalty_window);
    return is_published ? NB_MIN((size_t)config->penalty_window, max_length) : DEFAULT_PENALTY_WINDOW;
}

static nb_status find_turn_enders(nb_editor *editor, const nb_model *model, nb_arena *arena) {
    int32_t *enders = nb_arena_array(arena, model->info.vocabulary, sizeof *enders);
    if (!enders)
        return NB_ERROR_MEMORY;
    editor->turn_enders.ids = enders;
    for (int32_t token = 0; token < (int32_t)model->info.vocabulary; token++)
        if (nb_token_ends_turn(model->tokenizer, token))
            enders[editor->turn_enders.count++] = token;
    return NB_OK;
}

static nb_status copy_biases(nb_editor *editor, const nb_generate_options *options, uint32_t vocabulary,
                             nb_arena *arena) {
    NB_REQUIRE(options->logit_biases, "logit_biases is NULL");
    if (options->logit_bias_count > vocabulary)
        return NB_FAIL(NB_ERROR_LIMIT, "there are %zu logit biases, but only %u tokens",
                       options->logit_bias_count, vocabulary);
    editor->bias_count = options->logit_bias_count;
    editor->biases = nb_arena_array(arena, editor->bias_count, sizeof *editor->biases);
    if (!editor->biases)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < editor->bias_count; i++) {
        nb_logit_bias given = options->logit_biases[i];
        NB_REQUIRE((uint32_t)given.token < vocabulary,
                   "the logit bias of token %d is outside the vocabulary of %u", given.token, vocabulary);
        NB_REQUIRE(given.bias <= FLT_MAX,
                   "the logit bias of token %d must be finite, or minus infinity to ban it", given.token);
        editor->biases[i] = (nb_logit_bias){given.token, fmaxf(given.bias, NB_BANNED)};
    }
    return NB_OK;
}

nb_status nb_editor_start(nb_editor *editor, const nb_model *model, const nb_generate_options *options,
                          size_t prompt_length, size_t max_length, nb_arena *arena) {
    const nb_generation_config *config = &model->generation;
    uint32_t vocabulary = model->info.vocabulary;
    *editor = (nb_editor){.config = config,
                          .prompt_length = prompt_length,
                          .penalty = options->repeat_penalty,
                          .penalty_window = penalty_window(config, options->repeat_penalty, max_length),
                          .presence_penalty = options->presence_penalty,
                          .frequency_penalty = options->frequency_penalty,
                          .counted = prompt_length};
    if (config->min_length || config->min_new_tokens)
        NB_TRY(find_turn_enders(editor, model, arena));
    if (options->logit_bias_count)
        NB_TRY(copy_biases(editor, options, vocabulary, arena));
    size_t max_edits = editor->penalty_window + config->bias_count + editor->turn_enders.count;
    max_edits += editor->bias_count + (config->no_repeat_ngram_size ? max_length : 0);
    if (editor->presence_penalty != 0 || editor->frequency_penalty != 0) {
        size_t max_seen = NB_MIN(max_length - prompt_length + 1, vocabulary);
        editor->seen = nb_arena_array(arena, max_seen, sizeof *editor->seen);
        if (!editor->seen)
            return NB_ERROR_MEMORY;
        max_edits += max_seen;
    }
    if (!max_edits)
        return NB_OK;
    editor->edits = nb_arena_array(arena, NB_MIN(max_edits, vocabulary), sizeof *editor->edits);
    editor->places = nb_arena_array(arena, vocabulary, sizeof *editor->places);
    return editor->edits && editor->places ? NB_OK : NB_ERROR_MEMORY;
}

/* The token's edit, which is added if it has none. */
static nb_logit_edit *edit_of(nb_editor *editor, int32_t token) {
    uint32_t *place = &editor->places[token];
    if (*place >= editor->count || editor->edits[*place].token != token) {
        *place = editor->count++;
        editor->edits[*place] = (nb_logit_edit){.token = token, .penalty = 1};
    }
    return &editor->edits[*place];
}

static void add_bias(nb_editor *editor, int32_t token, float bias) {
    nb_logit_edit *edit = edit_of(editor, token);
    bool banned = edit->bias == NB_BANNED || bias == NB_BANNED;
    edit->bias = banned ? NB_BANNED : fminf(fmaxf(edit->bias + bias, NB_BANNED), FLT_MAX);
}

static bool ends_with(nb_tokens history, const int32_t *tokens, size_t count) {
    return count <= history.count &&
           memcmp(history.ids + history.count - count, tokens, count * sizeof *tokens) == 0;
}

static void add_published_biases(nb_editor *editor, nb_tokens history) {
    bool is_first = history.count == editor->prompt_length;
    for (size_t i = 0; i < editor->config->bias_count; i++) {
        const nb_sequence_bias *rule = &editor->config->biases[i];
        size_t last = rule->length - 1;
        if ((is_first || !rule->first_only) && ends_with(history, rule->tokens, last))
            add_bias(editor, rule->tokens[last], rule->bias);
    }
}

static void penalise_repeats(nb_editor *editor, nb_tokens history) {
    size_t first = history.count - NB_MIN(editor->penalty_window, history.count);
    for (size_t i = first; i < history.count; i++)
        edit_of(editor, history.ids[i])->penalty = editor->penalty;
}

static void count_token(nb_editor *editor, int32_t token) {
    size_t place = 0;
    while (place < editor->seen_count && editor->seen[place].token != token)
        place++;
    editor->seen_count += place == editor->seen_count;
    editor->seen[place].token = token;
    editor->seen[place].count++;
}

/* As OpenAI defines them, these leave the prompt's tokens alone. */
static void penalise_presence_and_frequency(nb_editor *editor, nb_tokens history) {
    if (!editor->seen)
        return;
    for (; editor->counted < history.count; editor->counted++)
        count_token(editor, history.ids[editor->counted]);
    for (size_t i = 0; i < editor->seen_count; i++) {
        nb_token_count seen = editor->seen[i];
        edit_of(editor, seen.token)->deduction =
            editor->presence_penalty + editor->frequency_penalty * (float)seen.count;
    }
}

static void ban_repeated_ngrams(nb_editor *editor, nb_tokens history) {
    size_t size = editor->config->no_repeat_ngram_size;
    for (size_t start = 0; size && start + size <= history.count; start++)
        if (ends_with(history, history.ids + start, size - 1))
            add_bias(editor, history.ids[start + size - 1], NB_BANNED);
}

static void ban_an_early_end(nb_editor *editor, nb_tokens history) {
    size_t generated = history.count - editor->prompt_length;
    if (history.count >= editor->config->min_length && generated >= editor->config->min_new_tokens)
        return;
    for (size_t i = 0; i < editor->turn_enders.count; i++)
        add_bias(editor, editor->turn_enders.ids[i], NB_BANNED);
}

void nb_editor_list(nb_editor *editor, nb_tokens history) {
    editor->count = 0;
    add_published_biases(editor, history);
    for (size_t i = 0; i < editor->bias_count; i++)
        add_bias(editor, editor->biases[i].token, editor->biases[i].bias);
    penalise_repeats(editor, history);
    penalise_presence_and_frequency(editor, history);
    ban_repeated_ngrams(editor, history);
    ban_an_early_end(editor, history);
}
