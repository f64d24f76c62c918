#include "engine/tree.h"

#include "base/error.h"
#include "engine/sampler.h"

#include <math.h>

/* ---- Planning ---- */

static void select_token(nb_tree *tree, int32_t *select, int32_t token) {
    if (!tree->column[token]) {
        select[tree->plan.width++] = token;
        tree->column[token] = (uint32_t)tree->plan.width;
    }
}

static nb_status find_forks(nb_tree *tree, uint32_t vocabulary, int32_t *select) {
    tree->plan.stem = tree->exact || tree->count == 1 ? 0 : SIZE_MAX;
    for (size_t i = 0; i < tree->count; i++) {
        const nb_path *path = &tree->paths[i];
        for (size_t j = 0; j < path->length; j++)
            if ((uint32_t)path->tokens[j] >= vocabulary)
                return NB_FAIL(NB_ERROR_FORMAT, "choice %zu has token %d, but the model has only %u",
                               path->choice + 1, path->tokens[j], vocabulary);
        size_t depth = tree->shared[i] =
            i ? nb_common_tokens(nb_path_tokens(path - 1), nb_path_tokens(path)) : 0;
        select_token(tree, select, path->tokens[depth]);
        if (i > 0) {
            select_token(tree, select, path[-1].tokens[depth]);
            tree->plan.stem = NB_MIN(tree->plan.stem, depth);
        }
    }
    return NB_OK;
}

nb_status nb_tree_create(nb_tree *tree, const nb_path *paths, size_t count, bool exact, uint32_t vocabulary,
                         nb_arena *arena) {
    int32_t *select = nb_arena_array(arena, 2 * count, sizeof *select);
    nb_branch *branches = nb_arena_array(arena, count, sizeof *branches);
    *tree = (nb_tree){.exact = exact,
                      .paths = paths,
                      .count = count,
                      .shared = nb_arena_array(arena, count + 1, sizeof *tree->shared),
                      .column = nb_arena_array(arena, vocabulary, sizeof *tree->column),
                      .plan = {.branches = branches, .select = exact ? NULL : select}};
    if (!select || !branches || !tree->shared || !tree->column)
        return NB_ERROR_MEMORY;
    NB_TRY(find_forks(tree, vocabulary, select));
    nb_plan *plan = &tree->plan;
    plan->width = exact ? vocabulary : plan->width;
    for (size_t i = 0; i < count; i++) {
        nb_branch next = {.path = i,
                          .tokens = paths[i].tokens,
                          .first_depth = NB_MAX(tree->shared[i], plan->stem) + 1,
                          .last_depth = exact ? paths[i].length - 1 : tree->shared[i + 1]};
        if (next.first_depth <= next.last_depth) {
            branches[plan->branch_count++] = next;
            plan->reach = NB_MAX(plan->reach, next.last_depth - plan->stem);
        }
    }
    return NB_OK;
}

nb_status nb_tree_add_stem(const nb_tree *tree, nb_buffer *ids) {
    return nb_buffer_append(ids, tree->paths->tokens, tree->plan.stem * sizeof(int32_t));
}

/* ---- Crediting a node's logits ---- */

typedef struct tally {
    const nb_tree *tree;
    double *logprobs;
} tally;

static double log_add(double a, double b) {
    return fmax(a, b) + log1p(exp(-fabs(a - b)));
}

static double logit_of(const nb_tree *tree, const float *row, size_t path, size_t depth) {
    int32_t token = tree->paths[path].tokens[depth];
    return row[tree->exact ? (uint32_t)token : tree->column[token] - 1];
}

/* Sums of these are exact, so they do not depend on the order in which the branches happen to run. */
static double on_grid(double logprob) {
    return rint(logprob * 0x1p36) * 0x1p-36;
}

static nb_status credit(void *user, size_t prompt, size_t owner, size_t depth, const float *row) {
    const nb_tree *tree = ((tally *)user)->tree;
    size_t end = owner + 1, forks = 0;
    for (; end < tree->count && tree->shared[end] >= depth; end++)
        forks += tree->shared[end] == depth;
    if (!tree->exact && !forks)
        return NB_OK;
    int32_t likeliest;
    NB_TRY(nb_likeliest(row, tree->plan.width, &likeliest));
    double log_total;
    if (tree->exact) {
        log_total = nb_log_total(row, tree->plan.width, row[likeliest]);
    } else {
        log_total = logit_of(tree, row, owner, depth);
        for (size_t i = owner + 1; i < end; i++)
            if (tree->shared[i] == depth)
                log_total = log_add(log_total, logit_of(tree, row, i, depth));
    }
    double *logprobs = ((tally *)user)->logprobs + prompt * tree->count;
    for (size_t i = owner; i < end; i++)
        logprobs[i] += on_grid(logit_of(tree, row, i, depth) - log_total);
    return NB_OK;
}

nb_status nb_tree_score(const nb_tree *tree, nb_session *session, const nb_prompts *prompts,
                        double *logprobs) {
    return nb_run_prompts(session, prompts, &tree->plan, credit, &(tally){tree, logprobs});
}

double nb_tree_log_mass(const nb_tree *tree, const double *logprobs) {
    double log_mass = -INFINITY;
    for (size_t i = 0; i < tree->count; i++)
        log_mass = log_add(log_mass, logprobs[i]);
    return log_mass;
}
