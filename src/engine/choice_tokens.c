#include "engine/choice_tokens.h"

#include "base/error.h"
#include "base/numbers.h"
#include "text/reasoning.h"

#include <stdlib.h>

enum { TAIL_BYTES = 256, SETTLED_TOKENS = 8 };

/* ---- Where the answer stands ---- */

/* Closes reasoning that the template opens, or that the model's likeliest token would. */
static nb_status skip_reasoning(nb_session *session, nb_prompt_text *prompt) {
    nb_reply reply = nb_reply_after(prompt->tokenizer, &prompt->marked);
    if (!reply.splits || reply.part != NB_PART_ANSWER)
        return nb_close_reasoning(prompt->tokenizer, &prompt->marked);
    float logit;
    int32_t likeliest;
    NB_TRY(nb_prompt_encode(prompt));
    NB_TRY(nb_read_prompt(session, &prompt->ids,
                          (nb_batch){.size = sizeof(nb_batch),
                                     .logits = &logit,
                                     .logits_capacity = 1,
                                     .top = 1,
                                     .top_ids = &likeliest}));
    return likeliest == reply.open ? nb_add_empty_reasoning(prompt->tokenizer, &prompt->marked) : NB_OK;
}

/* A SentencePiece model starts its answer with a space. After a control token the tokenizer adds it. */
static bool lacks_answer_space(const nb_prompt_text *prompt) {
    size_t count = nb_id_count(&prompt->ids);
    return prompt->form == NB_PROMPT_CHAT && nb_tokenizer_adds_space(prompt->tokenizer) && count > 0 &&
           nb_token_bytes(prompt->tokenizer, nb_ids(&prompt->ids)[count - 1]).length > 0 &&
           nb_marked_length_without(&prompt->marked, '\n') == prompt->marked.text.length;
}

/* ---- Tokenizing a choice with the prompt ---- */

/* The prompt's text from some byte on. */
typedef struct window {
    nb_marked_text marked;
    size_t length;
    bool whole;
    nb_buffer ids;
    size_t agreed; /* its last tokens that are the whole prompt's too */
} window;

typedef struct joiner {
    const nb_prompt_text *prompt;
    size_t spaces; /* taken from the prompt's end, to go before each choice */
    bool needs_space;
    window tail, all;
    nb_buffer joint;
} joiner;

static size_t common_start(const int32_t *a, const int32_t *b, size_t count) {
    size_t same = 0;
    while (same < count && a[same] == b[same])
        same++;
    return same;
}

static nb_status open_window(const nb_prompt_text *prompt, size_t bytes, window *opened) {
    const nb_marked_text *marked = &prompt->marked;
    size_t start = marked->text.length - NB_MIN(bytes, marked->text.length);
    while (start > 0 && (marked->text.data[start] & 0xc0) == 0x80)
        start--;
    opened->length = marked->text.length - start;
    opened->whole = start == 0;
    if (prompt->form == NB_PROMPT_IDS)
        return NB_OK;
    NB_TRY(nb_buffer_append(&opened->marked.text, marked->text.data + start, opened->length));
    NB_TRY(nb_buffer_append(&opened->marked.is_literal, marked->is_literal.data + start, opened->length));
    NB_TRY(nb_encode(prompt->tokenizer, &opened->marked, opened->whole, &opened->ids));
    size_t own = nb_id_count(&opened->ids), all = nb_id_count(&prompt->ids);
    while (opened->agreed < NB_MIN(own, all) &&
           nb_ids(&opened->ids)[own - 1 - opened->agreed] == nb_ids(&prompt->ids)[all - 1 - opened->agreed])
        opened->agreed++;
    return NB_OK;
}

static void close_window(window *opened) {
    nb_marked_text_free(&opened->marked);
    nb_buffer_free(&opened->ids);
}

/* Tokenizes the window and the choice into `joint`. `changed` counts the window's last tokens that this
 * replaced. */
static nb_status join(joiner *work, window *with, nb_text choice, size_t *changed) {
    nb_marked_text_cut(&with->marked, with->length);
    size_t spaces = NB_MAX(work->spaces, (size_t)(work->needs_space && choice.data[0] != ' '));
    for (size_t i = 0; i < spaces; i++)
        NB_TRY(nb_marked_text_append(&with->marked, nb_text_of(" "), true));
    NB_TRY(nb_marked_text_append(&with->marked, choice, true));
    work->joint.length = 0;
    bool add_bos = with->whole && work->prompt->form != NB_PROMPT_IDS;
    NB_TRY(nb_encode(work->prompt->tokenizer, &with->marked, add_bos, &work->joint));
    size_t own = nb_id_count(&with->ids);
    *changed =
        own - common_start(nb_ids(&with->ids), nb_ids(&work->joint), NB_MIN(own, nb_id_count(&work->joint)));
    return NB_OK;
}

/* A choice changes only the last few tokens of the prompt, so the prompt's tail nearly always does. It is
 * trusted when a run of tokens that neither the cut nor the choice has changed lies between the two. */
static nb_status tokenize_choice(joiner *work, nb_text choice, nb_arena *arena, nb_path *path,
                                 size_t *changed) {
    NB_REQUIRE(choice.data && choice.length > 0, "it is empty");
    window *with = &work->tail;
    NB_TRY(join(work, with, choice, changed));
    if (!with->whole && *changed + SETTLED_TOKENS > with->agreed) {
        with = &work->all;
        if (!with->whole)
            NB_TRY(open_window(work->prompt, SIZE_MAX, with));
        NB_TRY(join(work, with, choice, changed));
    }
    size_t kept = nb_id_count(&with->ids) - *changed;
    path->length = nb_id_count(&work->joint) - kept;
    NB_REQUIRE(path->length > 0, "it has no tokens");
    path->tokens = nb_arena_array(arena, path->length, sizeof(int32_t));
    if (!path->tokens)
        return NB_ERROR_MEMORY;
    memcpy(path->tokens, nb_ids(&work->joint) + kept, path->length * sizeof(int32_t));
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
    NB_TRY(open_window(work->prompt, TAIL_BYTES, &work->tail));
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

size_t nb_common_tokens(const nb_path *a, const nb_path *b) {
    return common_start(a->tokens, b->tokens, NB_MIN(a->length, b->length));
}

static int by_tokens(const void *left, const void *right) {
    const nb_path *a = left, *b = right;
    size_t same = nb_common_tokens(a, b);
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
            if (nb_common_tokens(path, next) < path->length)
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

nb_status nb_tokenize_choices(nb_session *session, nb_prompt_text *prompt, const nb_choices *choices,
                              nb_arena *arena, nb_path *paths) {
    if (prompt->form == NB_PROMPT_CHAT)
        NB_TRY(skip_reasoning(session, prompt));
    joiner work = {.prompt = prompt,
                   .spaces = prompt->marked.text.length - nb_marked_length_without(&prompt->marked, ' ')};
    nb_marked_text_cut(&prompt->marked, prompt->marked.text.length - work.spaces);
    NB_TRY(nb_prompt_encode(prompt));
    work.needs_space = lacks_answer_space(prompt);
    nb_status status = join_all(&work, &prompt->ids, choices, arena, paths);
    close_window(&work.tail);
    close_window(&work.all);
    nb_buffer_free(&work.joint);
    NB_TRY(status);
    return sort_and_end(paths, choices->count, nb_end_of_turn_token(prompt->tokenizer));
}
