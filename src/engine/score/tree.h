/* The token tree of some choices, and their probabilities from the logits at its nodes.
 *
 * The sorted paths are the tree. A node is the first `depth` tokens of a path, and belongs to the first
 * path that goes on from it. A path runs its own nodes, and each of those rows of logits is credited to
 * every path below the node. Nothing here sees the order given.
 *
 * What all paths share cancels from the probabilities: the likelihood of their shared prefix, and the sum
 * over the vocabulary at the node after it. So where that is the only node, its selected logits are enough.
 */
#ifndef NB_ENGINE_SCORE_TREE_H
#define NB_ENGINE_SCORE_TREE_H

#include "engine/schedule/scoring.h"
#include "engine/score/choice_tokens.h"

typedef struct nb_tree {
    bool exact; /* nothing cancels, so that logprobs and the mass are known */
    const nb_path *paths;
    size_t count;
    size_t *shared;   /* tokens that a path has in common with the one before; 0 for the first */
    size_t *parent;   /* the longest path that a path extends, or NB_NO_PATH */
    uint32_t *column; /* by token: 1 + its place among those selected */
    nb_scoring_plan plan;
} nb_tree;

#define NB_NO_PATH SIZE_MAX

/* Sums of the logprobs of a path's tokens. */
typedef struct nb_path_score {
    double borrowed; /* those that are the prompt's */
    double own;
} nb_path_score;

nb_status nb_tree_create(nb_tree *tree, nb_paths paths, bool exact, uint32_t vocabulary, nb_arena *arena);
/* Appends the tokens that run together with a prompt: the shared prefix, and the plan's lead. */
nb_status nb_tree_end_prompt(const nb_tree *tree, nb_buffer *ids);
/* Runs the tree after each of the prompts, and adds to `scores`: a row for each prompt, by path. */
nb_status nb_tree_score(const nb_tree *tree, nb_session *session, const nb_prompts *prompts,
                        nb_path_score *scores);
/* Gives each path's share of the mass from one prompt's scores. Returns that mass if the tree is exact, and
 * otherwise NaN. */
double nb_tree_shares(const nb_tree *tree, const nb_path_score *scores, double *shares);

#endif
