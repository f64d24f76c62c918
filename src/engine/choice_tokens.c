#include "engine/choice_tokens.h"

#include "base/error.h"
#include "base/numbers.h"
#include "engine/session.h"
#include "engine/tail.h"
#include "text/reasoning.h"

#include <stdlib.h>

enum { MOST_CHOICES = 1 << 16 };

nb_status nb_read_choices(const nb_choices *given, nb_choices *choices) {
    NB_TRY(nb_read_sized(choices, sizeof *choices, given, "choices"));
    NB_REQUIRE(choices->texts && choices->count > 0, "there are no choices");
    if (choices->count > MOST_CHOICES)
        return NB_FAIL(NB_ERROR_LIMIT, "there are %zu choices; the limit is %d", choices->count,
                       MOST_CHOICES);
    return NB_OK;
}

/* ---- Where the answer stands ---- */

nb_status nb_would_reason(nb_session *session, nb_prompt_text *prompt, bool *reasons) {
    *reasons = false;
    nb_reply reply = nb_reply_after(prompt->tokenizer, &prompt->marked);
    if (prompt->form != NB_PROMPT_CHAT || !reply.splits || reply.part != NB_PART_ANSWER)
        return NB_OK;
    nb_session_clear_others(session);
    float logit;
    int32_t likeliest;
    NB_TRY(nb_prompt_encode(prompt));
    NB_TRY(nb_read_prompt(session, &prompt->ids,
                          (nb_batch){.size = sizeof(nb_batch),
                                     .logits = &logit,
                                     .logits_capacity = 1,
                                     .top = 1,
                                     .top_ids = &likeliest}));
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
    nb_tail tail;
    size_t spaces; /* taken from the prompt's end, to go before each choice */
    bool needs_space;
    nb_marked_text choice;
} joiner;

static nb_status tokenize_choice(joiner *work, nb_text choice, nb_arena *arena, nb_path *path,
                                 size_t *changed) {
    NB_REQUIRE(choice.data && choice.length > 0, "it is empty");
    nb_marked_text_cut(&work->choice, 0);
    size_t spaces = NB_MAX(work->spaces, (size_t)(work->needs_space && choice.data[0] != ' '));
    for (size_t i = 0; i < spaces; i++)
        NB_TRY(nb_marked_text_append(&work->choice, nb_text_of(" "), true));
    NB_TRY(nb_marked_text_append(&work->choice, choice, true));
    nb_tokens added;
    NB_TRY(nb_tail_join(&work->tail, &work->choice, 0, changed, &added));
    NB_REQUIRE(added.count > 0, "it has no tokens");
    path->length = added.count;
    path->tokens = nb_arena_array(arena, path->length, sizeof(int32_t));
    if (!path->tokens)
        return NB_ERROR_MEMORY;
    memcpy(path->tokens, added.ids, path->length * sizeof(int32_t));
    return NB_OK;
}

/* Puts tokens before the path, and leaves room for one after it. */
static nb_status prepend(nb_path *path, const int32_t *tokens, size_t count, nb_arena *arena) {
    int32_t *longer = nb_arena_array(arena, count + path->length + 1, sizeof *longer);
    if (!longer)
        return NB_ERROR_MEMORY;
    memcpy(longer, tokens, count * sizeof *longer);
    memcpy(longer + count, path->tokens, path->length * sizeof *longer);
    path->tokens = longer;
    path->length += count;
    return NB_OK;
}

static nb_status join_all(joiner *work, nb_buffer *ids, const nb_choices *choices, nb_arena *arena,
                          nb_path *paths) {
    size_t *changed = nb_arena_array(arena, choices->count, sizeof *changed), most = 0;
    if (!changed)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < choices->count; i++) {
        paths[i].choice = i;
        nb_status status = tokenize_choice(work, choices->texts[i], arena, &paths[i], &changed[i]);
        if (status != NB_OK) {
            nb_prefix_error("choice %zu", i + 1);
            return status;
        }
        most = NB_MAX(most, changed[i]);
    }
    NB_REQUIRE(most < nb_id_count(ids),
               "the prompt is empty, or so short that a choice merges with all of it");
    ids->length -= most * sizeof(int32_t);
    for (size_t i = 0; i < choices->count; i++)
        NB_TRY(prepend(&paths[i], nb_ids(ids) + nb_id_count(ids), most - changed[i], arena));
    return NB_OK;
}

/* ---- Ordering ---- */

static int by_tokens(const void *left, const void *right) {
    const nb_path *a = left, *b = right;
    size_t same = nb_common_tokens(nb_path_tokens(a), nb_path_tokens(b));
    if (same < NB_MIN(a->length, b->length))
        return a->tokens[same] < b->tokens[same] ? -1 : 1;
    return (a->length > b->length) - (a->length < b->length);
}

static nb_status sort_and_end(nb_path *paths, size_t count, int32_t end_of_turn) {
    for (bool ended = true; ended;) {
        ended = false;
        qsort(paths, count, sizeof *paths, by_tokens);
        for (size_t i = 0; i + 1 < count; i++) {
            nb_path *path = &paths[i], *next = path + 1;
            if (nb_common_tokens(nb_path_tokens(path), nb_path_tokens(next)) < path->length)
                continue;
            NB_REQUIRE(path->length < next->length, "choices %zu and %zu are the same",
                       NB_MIN(path->choice, next->choice) + 1, NB_MAX(path->choice, next->choice) + 1);
            if (end_of_turn < 0 || path->tokens[path->length - 1] == end_of_turn)
                return NB_FAIL(
                    NB_ERROR_UNSUPPORTED,
                    "choice %zu is the start of choice %zu, and no end-of-turn token tells them apart",
                    path->choice + 1, next->choice + 1);
            path->tokens[path->length++] = end_of_turn;
            ended = true;
        }
    }
    return NB_OK;
}

nb_status nb_tokenize_choices(nb_prompt_text *prompt, size_t spaces, const nb_choices *choices,
                              nb_arena *arena, nb_path **paths) {
    *paths = nb_arena_array(arena, choices->count, sizeof **paths);
    if (!*paths)
        return NB_ERROR_MEMORY;
    joiner work = {.tail = {.prompt = prompt}, .spaces = spaces, .needs_space = lacks_answer_space(prompt)};
    nb_status status = join_all(&work, &prompt->ids, choices, arena, *paths);
    nb_tail_free(&work.tail);
    nb_marked_text_free(&work.choice);
    NB_TRY(status);
    return sort_and_end(*paths, choices->count, nb_end_of_turn_token(prompt->tokenizer));
}
