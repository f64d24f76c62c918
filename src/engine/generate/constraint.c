#include "engine/generate/constraint.h"

nb_status nb_constraint_create(const nb_prompt *prompt, const nb_prompt_text *text,
                               const nb_generate_options *options, nb_constraint **constraint) {
    (void)prompt, (void)text, (void)options;
    *constraint = NULL;
    return NB_OK;
}

void nb_constraint_free(nb_constraint *constraint) {
    (void)constraint;
}

bool nb_constraint_restricts(const nb_constraint *constraint) {
    (void)constraint;
    return false;
}

nb_status nb_constraint_mask(nb_constraint *constraint, uint32_t *mask, size_t words) {
    (void)constraint;
    for (size_t i = 0; i < words; i++)
        mask[i] = UINT32_MAX;
    return NB_OK;
}

nb_status nb_constraint_take(nb_constraint *constraint, int32_t token) {
    (void)constraint, (void)token;
    return NB_OK;
}

nb_status nb_constraint_forced(nb_constraint *constraint, int32_t *tokens, size_t capacity, size_t *count) {
    (void)constraint, (void)tokens, (void)capacity;
    *count = 0;
    return NB_OK;
}
