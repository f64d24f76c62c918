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

nb_status nb_editor_start(nb_editor *editor, const nb_model *model, float penalty, size_t prompt_length,
                          size_t max_length, nb_arena *arena) {
    const nb_generation_config *config = &model->generation;
    *editor = (nb_editor){.config = config,
                          .prompt_length = prompt_length,
                          .penalty = penalty,
                          .penalty_window = penalty_window(config, penalty, max_length)};
    if (config->min_length || config->min_new_tokens)
        NB_TRY(find_turn_enders(editor, model, arena));
    size_t max_edits = editor->penalty_window + config->bias_count + editor->turn_enders.count;
    max_edits += config->no_repeat_ngram_size ? max_length : 0;
    if (!max_edits)
        return NB_OK;
    editor->edits = nb_arena_array(arena, NB_MIN(max_edits, model->info.vocabulary), sizeof *editor->edits);
    editor->places = nb_arena_array(arena, model->info.vocabulary, sizeof *editor->places);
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
    penalise_repeats(editor, history);
    ban_repeated_ngrams(editor, history);
    ban_an_early_end(editor, history);
}
