#include "base/error.h"
#include "engine/score/tree.h"
#include "engine/session/session.h"

#include <math.h>
#include <stdlib.h>

/* One allocation: the scores, then their tokens. */
static nb_status report(const nb_tree *tree, const nb_path_score *sums, double *shares, nb_score **scores) {
    size_t token_count = 0;
    for (size_t i = 0; i < tree->count; i++)
        token_count += tree->paths[i].length;
    *scores = malloc(NB_MAX(tree->count, 1) * sizeof **scores + token_count * sizeof(int32_t));
    if (!*scores)
        return NB_FAIL_MEMORY();
    int32_t *tokens = (int32_t *)(*scores + tree->count);
    double mass = nb_tree_shares(tree, sums, shares);
    for (size_t i = 0; i < tree->count; i++) {
        const nb_path *path = &tree->paths[i];
        size_t own_tokens = path->length - path->borrowed;
        memcpy(tokens, path->tokens + path->borrowed, own_tokens * sizeof *tokens);
        (*scores)[path->choice] = (nb_score){.probability = shares[i],
                                             .logprob = tree->exact ? sums[i].own : NAN,
                                             .tokens = tokens,
                                             .token_count = own_tokens,
                                             .mass = shares[i] * mass};
        tokens += own_tokens;
    }
    return NB_OK;
}

static nb_status score(nb_session *session, nb_prompt_text *prompt, const nb_choices *choices,
                       nb_arena *arena, nb_score **scores) {
    bool reasons;
    size_t spaces;
    nb_paths paths;
    nb_tree tree;
    NB_TRY(nb_would_reason(session, prompt, &reasons));
    NB_TRY(nb_reach_answer(prompt, reasons, &spaces));
    NB_TRY(nb_prompt_encode(prompt));
    NB_TRY(nb_tokenize_choices(prompt, spaces, choices, false, arena, &paths));
    NB_TRY(nb_tree_create(&tree, paths, choices->exact, nb_session_vocabulary(session), arena));
    NB_TRY(nb_check_fit(session, nb_id_count(&prompt->ids), tree.plan.shared + tree.plan.reach));
    NB_TRY(nb_tree_end_prompt(&tree, &prompt->ids));
    nb_path_score *sums = nb_arena_array(arena, tree.count, sizeof *sums);
    double *shares = nb_arena_array(arena, tree.count, sizeof *shares);
    if (!sums || !shares)
        return NB_ERROR_MEMORY;
    nb_tokens trunk = nb_tokens_of(&prompt->ids);
    NB_TRY(nb_tree_score(&tree, session, &(nb_prompts){.items = &trunk, .count = 1}, sums));
    return report(&tree, sums, shares, scores);
}

nb_status nb_choose(nb_session *session, const nb_prompt *prompt, const nb_choices *given,
                    nb_score **scores) {
    NB_REQUIRE(session && scores, "session or scores is NULL");
    *scores = NULL;
    nb_session_begin_call(session);
    nb_choices choices;
    NB_TRY(nb_read_choices(given, &choices));
    nb_prompt_text text = {0};
    nb_arena arena = {0};
    nb_status status = nb_prompt_render(session, prompt, &text);
    if (status == NB_OK)
        status = score(session, &text, &choices, &arena, scores);
    nb_prompt_text_free(&text);
    nb_arena_free(&arena);
    return status;
}
