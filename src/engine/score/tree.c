#include "engine/score/tree.h"

#include "base/error.h"

#include <math.h>

/* ---- Planning ---- */

static void link_paths(nb_tree *tree) {
    const nb_path *paths = tree->paths;
    tree->parent[0] = NB_NO_PATH;
    for (size_t i = 1; i < tree->count; i++) {
        tree->shared[i] = nb_common_tokens(nb_path_tokens(&paths[i - 1]), nb_path_tokens(&paths[i]));
        size_t parent = i - 1;
        while (parent != NB_NO_PATH && paths[parent].length > tree->shared[i])
            parent = tree->parent[parent];
        tree->parent[i] = parent;
    }
}

/* Every path keeps a token after the shared prefix. */
static size_t shared_prefix_length(const nb_tree *tree) {
    size_t length = tree->exact ? 0 : tree->paths[0].length - 1;
    for (size_t i = 1; i < tree->count; i++)
        length = NB_MIN(length, tree->shared[i]);
    return length;
}

static nb_status select_tokens(nb_tree *tree, uint32_t vocabulary, int32_t *select) {
    for (const nb_path *path = tree->paths; path < tree->paths + tree->count; path++) {
        for (size_t depth = 0; depth < path->length; depth++) {
            int32_t token = path->tokens[depth];
            if ((uint32_t)token >= vocabulary)
                return NB_FAIL(NB_ERROR_FORMAT, "choice %zu has token %d, but the model has only %u",
                               path->choice + 1, token, vocabulary);
            if (depth >= tree->plan.shared && !tree->column[token]) {
                select[tree->plan.width++] = token;
                tree->column[token] = (uint32_t)tree->plan.width;
            }
        }
    }
    return NB_OK;
}

static void plan_branches(nb_tree *tree, nb_branch *branches) {
    nb_scoring_plan *plan = &tree->plan;
    size_t count = 0;
    for (size_t i = 0; i < tree->count; i++) {
        /* The path before has run the node where the two part, unless it ends there. */
        bool extends_previous = i > 0 && tree->parent[i] == i - 1;
        size_t first_own_node = extends_previous ? tree->shared[i] : tree->shared[i] + 1;
        nb_branch branch = {.path = i,
                            .tokens = tree->paths[i].tokens,
                            .first_depth = NB_MAX(first_own_node, plan->shared + 1),
                            .last_depth = tree->paths[i].length - 1};
        if (branch.first_depth <= branch.last_depth) {
            branches[count++] = branch;
            plan->reach = NB_MAX(plan->reach, branch.last_depth - plan->shared);
        }
    }
    plan->logprobs = tree->exact || count > 0;
    if (count > 0) {
        plan->lead_path = branches[0].path;
        plan->lead = branches[0].last_depth - plan->shared;
        plan->branches = branches + 1;
        plan->branch_count = count - 1;
    }
}

nb_status nb_tree_create(nb_tree *tree, nb_paths paths, bool exact, uint32_t vocabulary, nb_arena *arena) {
    size_t tokens = 0;
    for (size_t i = 0; i < paths.count; i++)
        tokens += paths.items[i].length;
    int32_t *select = nb_arena_array(arena, NB_MIN(tokens, vocabulary), sizeof *select);
    nb_branch *branches = nb_arena_array(arena, paths.count, sizeof *branches);
    *tree = (nb_tree){.exact = exact,
                      .paths = paths.items,
                      .count = paths.count,
                      .shared = nb_arena_array(arena, paths.count, sizeof *tree->shared),
                      .parent = nb_arena_array(arena, paths.count, sizeof *tree->parent),
                      .column = nb_arena_array(arena, vocabulary, sizeof *tree->column),
                      .plan = {.select = select}};
    if (!select || !branches || !tree->shared || !tree->parent || !tree->column)
        return NB_ERROR_MEMORY;
    link_paths(tree);
    tree->plan.shared = shared_prefix_length(tree);
    plan_branches(tree, branches);
    return select_tokens(tree, vocabulary, select);
}

nb_status nb_tree_end_prompt(const nb_tree *tree, nb_buffer *ids) {
    const nb_scoring_plan *plan = &tree->plan;
    return nb_buffer_append(ids, tree->paths[plan->lead_path].tokens,
                            (plan->shared + plan->lead) * sizeof(int32_t));
}

/* ---- Crediting a node's logits ---- */

typedef struct tally {
    const nb_tree *tree;
    nb_path_score *scores;
} tally;

/* Sums of these are exact, so they do not depend on the order in which the branches happen to run. */
static double on_grid(double logprob) {
    return rint(logprob * 0x1p36) * 0x1p-36;
}

static nb_status credit(void *user, size_t prompt, size_t owner, size_t depth, const float *row) {
    const nb_tree *tree = ((tally *)user)->tree;
    nb_path_score *scores = ((tally *)user)->scores + prompt * tree->count;
    NB_TRY(nb_check_logits(row, tree->plan.width));
    size_t i = owner;
    do {
        const nb_path *path = &tree->paths[i];
        double logprob = on_grid(row[tree->column[path->tokens[depth]] - 1]);
        if (depth < path->borrowed)
            scores[i].borrowed += logprob;
        else
            scores[i].own += logprob;
        i++;
    } while (i < tree->count && tree->shared[i] >= depth);
    return NB_OK;
}

nb_status nb_tree_score(const nb_tree *tree, nb_session *session, const nb_prompts *prompts,
                        nb_path_score *scores) {
    return nb_run_prompts(session, prompts, &tree->plan, credit, &(tally){tree, scores});
}

/* ---- From likelihoods to probabilities ---- */

static double whole(nb_path_score score) {
    return score.borrowed + score.own;
}

double nb_tree_shares(const nb_tree *tree, const nb_path_score *scores, double *shares) {
    double highest = -INFINITY;
    double borrowed = 0; /* the logprob of all that the prompt lent */
    for (size_t i = 0; i < tree->count; i++) {
        highest = fmax(highest, whole(scores[i]));
        borrowed = fmin(borrowed, scores[i].borrowed);
    }
    for (size_t i = 0; i < tree->count; i++) {
        shares[i] = exp(whole(scores[i]) - highest);
        if (tree->parent[i] != NB_NO_PATH)
            shares[tree->parent[i]] -= shares[i];
    }
    double total = 0;
    for (size_t i = 0; i < tree->count; i++) {
        shares[i] = fmax(shares[i], 0); /* rounding can give a path's extensions more than it has */
        total += shares[i];
    }
    for (size_t i = 0; i < tree->count; i++)
        shares[i] /= total;
    /* The prompt is given, so its tokens' likelihood is no part of the mass. A choice that merges with them
     * can be likelier than they are. */
    return tree->exact ? fmin(total * exp(highest - borrowed), 1) : NAN;
}
