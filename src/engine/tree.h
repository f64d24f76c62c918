/* The token tree of some choices, and their probabilities from the logits at its nodes.
 *
 * The sorted paths are the tree. A node is the first `depth` tokens of a path, and belongs to the first
 * path that goes through it. A path is run as far as the last node of its own whose logits are needed,
 * and each of those rows is credited to every path below the node. Nothing here sees the order given. */
#ifndef NB_ENGINE_TREE_H
#define NB_ENGINE_TREE_H

#include "engine/choice_tokens.h"
#include "engine/schedule.h"

typedef struct nb_tree {
    bool exact;
    const nb_path *paths;
    size_t count;
    size_t *shared;   /* tokens that a path has in common with the one before; 0 at both ends */
    uint32_t *column; /* by token: 1 + its place among those selected */
    nb_plan plan;     /* it selects the tokens that compete at some fork */
} nb_tree;

nb_status nb_tree_create(nb_tree *tree, const nb_path *paths, size_t count, bool exact, uint32_t vocabulary,
                         nb_arena *arena);
/* Appends the tokens that start every path and need no logits. */
nb_status nb_tree_add_stem(const nb_tree *tree, nb_buffer *ids);
/* Runs the tree after each of the prompts, which end with the stem, and adds to `logprobs`: a row for each
 * prompt, by path. */
nb_status nb_tree_score(const nb_tree *tree, nb_session *session, const nb_prompts *prompts,
                        double *logprobs);
/* The log of the sum of one prompt's likelihoods. */
double nb_tree_log_mass(const nb_tree *tree, const double *logprobs);

#endif
