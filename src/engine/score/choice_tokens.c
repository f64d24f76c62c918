#include "engine/score/choice_tokens.h"

#include "base/error.h"
#include "base/numbers.h"
#include "engine/schedule/scoring.h"
#include "engine/score/spellings.h"
#include "engine/score/suffix.h"
#include "text/reasoning.h"
#include "text/unicode.h"

#include <stdlib.h>

enum { MAX_CHOICES = 1 << 16 };

nb_status nb_read_choices(const nb_choices *given, nb_choices *choices) {
    NB_TRY(nb_read_sized(choices, sizeof *choices, given, "choices"));
    NB_REQUIRE(choices->texts && choices->count > 0, "there are no choices");
    if (choices->count > MAX_CHOICES)
        return NB_FAIL(NB_ERROR_LIMIT, "there are %zu choices; the limit is %d", choices->count, MAX_CHOICES);
    return NB_OK;
}

/* ---- Where the answer stands ---- */

nb_status nb_would_reason(nb_session *session, nb_prompt_text *prompt, bool *reasons) {
    *reasons = false;
    nb_reply reply = nb_reply_after(prompt->tokenizer, &prompt->marked);
    if (prompt->form != NB_PROMPT_CHAT || !reply.splits || reply.part != NB_PART_ANSWER)
        return NB_OK;
    int32_t likeliest;
    NB_TRY(nb_prompt_encode(prompt));
    NB_TRY(nb_likeliest_after(session, nb_tokens_of(&prompt->ids), &likeliest));
    *reasons = likeliest == reply.open;
    return NB_OK;
}

nb_status nb_reach_answer(nb_prompt_text *prompt, bool reasons, size_t *spaces) {
    nb_marked_text *marked = &prompt->marked;
    if (prompt->form == NB_PROMPT_CHAT)
        NB_TRY((reasons ? nb_add_empty_reasoning : nb_close_reasoning)(prompt->tokenizer, marked));
    *spaces = marked->text.length - nb_marked_length_without(marked, ' ');
    nb_marked_text_cut(marked, marked->text.length - *spaces);
    return NB_OK;
}

/* A SentencePiece model starts its answer with a space. After a control token the tokenizer adds it. */
static bool lacks_answer_space(const nb_prompt_text *prompt) {
    size_t count = nb_id_count(&prompt->ids);
    return prompt->form == NB_PROMPT_CHAT && nb_tokenizer_adds_space(prompt->tokenizer) && count > 0 &&
           nb_token_bytes(prompt->tokenizer, nb_ids(&prompt->ids)[count - 1]).length > 0 &&
           nb_marked_length_without(&prompt->marked, '\n') == prompt->marked.text.length;
}

/* ---- Tokenizing a choice with the prompt ---- */

typedef struct joiner {
    nb_suffix_encoder suffixes;
    size_t spaces; /* taken from the prompt's end, to go before each choice */
    bool needs_space;
    nb_arena *arena;
    nb_marked_text choice;
    nb_buffer spelling;

    nb_paths paths;
    size_t *merged;    /* by path: the prompt's last tokens that became part of its own */
    size_t max_merged; /* of the choices as given */
} joiner;

static nb_status add_path(joiner *work, size_t spaces, nb_text text, size_t choice, unsigned differences) {
    NB_REQUIRE(text.data && text.length > 0, "it is empty");
    nb_marked_text_cut(&work->choice, 0);
    if (work->needs_space && !spaces && text.data[0] != ' ')
        spaces = 1;
    for (size_t i = 0; i < spaces; i++)
        NB_TRY(nb_marked_text_append(&work->choice, nb_text_of(" "), NB_MARK_MESSAGE));
    NB_TRY(nb_marked_text_append(&work->choice, text, NB_MARK_MESSAGE));
    size_t merged;
    nb_tokens added;
    NB_TRY(nb_suffix_encode(&work->suffixes, &work->choice, 0, &merged, &added));
    /* A spelling may not change tokens of the prompt that the choices as given leave alone. */
    if (differences && (merged > work->max_merged || !added.count))
        return NB_OK;
    NB_REQUIRE(added.count > 0, "it has no tokens");
    int32_t *tokens = nb_arena_array(work->arena, added.count, sizeof *tokens);
    if (!tokens)
        return NB_ERROR_MEMORY;
    memcpy(tokens, added.ids, added.count * sizeof *tokens);
    work->max_merged = NB_MAX(work->max_merged, merged);
    work->merged[work->paths.count] = merged;
    work->paths.items[work->paths.count++] =
        (nb_path){.choice = choice, .tokens = tokens, .length = added.count, .differences = differences};
    return NB_OK;
}

/* Whether the tokenizer has put a space before a choice, which then needs no second one. */
static bool was_given_a_space(const joiner *work, size_t choice, nb_text text) {
    nb_text first = nb_token_bytes(work->suffixes.prompt->tokenizer, work->paths.items[choice].tokens[0]);
    bool token_has_space = !work->merged[choice] && first.length && first.data[0] == ' ';
    return token_has_space && text.data[0] != ' ' && !work->spaces;
}

static nb_status add_spellings(joiner *work, size_t choice, nb_text text) {
    /* A space that ends the prompt counts as the label's own, so it is the one that a spelling takes away. */
    bool space_is_prompts = work->spaces && text.data[0] != ' ';
    for (unsigned differences = 1; differences < NB_SPELLINGS; differences++) {
        bool other_space = differences & NB_OTHER_SPACE;
        if (other_space && was_given_a_space(work, choice, text))
            continue;
        size_t spaces = work->spaces - (other_space && space_is_prompts);
        NB_TRY(
            nb_respell(text, space_is_prompts ? differences & NB_OTHER_CASE : differences, &work->spelling));
        if (work->spelling.length)
            NB_TRY(add_path(work, spaces, nb_buffer_text(&work->spelling), choice, differences));
    }
    return NB_OK;
}

static nb_status borrow(nb_path *path, const int32_t *tokens, size_t count, nb_arena *arena) {
    int32_t *longer = nb_arena_array(arena, count + path->length, sizeof *longer);
    if (!longer)
        return NB_ERROR_MEMORY;
    memcpy(longer, tokens, count * sizeof *longer);
    memcpy(longer + count, path->tokens, path->length * sizeof *longer);
    path->tokens = longer;
    path->length += count;
    path->borrowed = count;
    return NB_OK;
}

static nb_status in_choice(size_t choice, nb_status status) {
    if (status != NB_OK)
        nb_prefix_error("choice %zu", choice + 1);
    return status;
}

static nb_status join_all(joiner *work, nb_buffer *ids, const nb_choices *choices, bool respell) {
    size_t max_paths = choices->count * (respell ? NB_SPELLINGS : 1);
    work->paths.items = nb_arena_array(work->arena, max_paths, sizeof *work->paths.items);
    work->merged = nb_arena_array(work->arena, max_paths, sizeof *work->merged);
    if (!work->paths.items || !work->merged)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < choices->count; i++)
        NB_TRY(in_choice(i, add_path(work, work->spaces, nb_without_bom(choices->texts[i]), i, 0)));
    for (size_t i = 0; respell && i < choices->count; i++)
        NB_TRY(in_choice(i, add_spellings(work, i, nb_without_bom(choices->texts[i]))));

    NB_REQUIRE(work->max_merged < nb_id_count(ids),
               "the prompt is empty, or so short that a choice merges with all of it");
    ids->length -= work->max_merged * sizeof(int32_t);
    const int32_t *cut = nb_ids(ids) + nb_id_count(ids);
    for (size_t i = 0; i < work->paths.count; i++)
        NB_TRY(borrow(&work->paths.items[i], cut, work->max_merged - work->merged[i], work->arena));
    return NB_OK;
}

/* ---- Ordering ---- */

static int compare_tokens(const nb_path *a, const nb_path *b) {
    size_t same = nb_common_tokens(nb_path_tokens(a), nb_path_tokens(b));
    if (same < NB_MIN(a->length, b->length))
        return a->tokens[same] < b->tokens[same] ? -1 : 1;
    return (a->length > b->length) - (a->length < b->length);
}

static int distance_from_choice(const nb_path *path) {
    return __builtin_popcount(path->differences);
}

static int by_tokens_then_distance(const void *left, const void *right) {
    int order = compare_tokens(left, right);
    return order ? order : distance_from_choice(left) - distance_from_choice(right);
}

/* Of paths with the same tokens, the one nearest to its choice stays. A spelling that is as near to two
 * choices counts for neither. */
static nb_status sort_and_drop_repeats(nb_paths *paths) {
    nb_path *items = paths->items;
    qsort(items, paths->count, sizeof *items, by_tokens_then_distance);
    size_t kept = 0;
    for (size_t next = 0; next < paths->count;) {
        nb_path nearest = items[next++];
        bool contested = false;
        for (; next < paths->count && compare_tokens(&nearest, &items[next]) == 0; next++) {
            const nb_path *rival = &items[next];
            NB_REQUIRE(rival->differences, "choices %zu and %zu are the same",
                       NB_MIN(nearest.choice, rival->choice) + 1, NB_MAX(nearest.choice, rival->choice) + 1);
            if (rival->choice != nearest.choice &&
                distance_from_choice(rival) == distance_from_choice(&nearest))
                contested = true;
        }
        if (!contested)
            items[kept++] = nearest;
    }
    paths->count = kept;
    return NB_OK;
}

nb_status nb_tokenize_choices(nb_prompt_text *prompt, size_t spaces, const nb_choices *choices, bool respell,
                              nb_arena *arena, nb_paths *paths) {
    joiner work = {.suffixes = {.prompt = prompt},
                   .spaces = spaces,
                   .needs_space = lacks_answer_space(prompt),
                   .arena = arena};
    nb_status status = join_all(&work, &prompt->ids, choices, respell);
    nb_suffix_encoder_free(&work.suffixes);
    nb_marked_text_free(&work.choice);
    nb_buffer_free(&work.spelling);
    NB_TRY(status);
    *paths = work.paths;
    return sort_and_drop_repeats(paths);
}
