/* A matcher's state is one rule: the derivative of the root by the text so far. What is derived on the way
 * is only a cache, and is dropped whenever it has grown large, so a long answer needs no more memory. */
#include "grammar/matcher.h"

#include "base/error.h"
#include "base/numbers.h"
#include "grammar/masks.h"
#include "text/tokenizer.h"
#include "text/unicode.h"

#include <stdlib.h>

enum { CACHED_NODES = 1 << 17, CACHED_EDGES = 1 << 18, CACHED_ROWS = 1 << 14 };

struct nb_matcher {
    nb_grammar *grammar;
    const nb_tokenizer *tokenizer;
    nb_masker masker;
    nb_rule root, state;
    uint32_t built_nodes;  /* the grammar's own, which stay */
    uint32_t needed_nodes; /* those and the state's, when the cache was last dropped */
    uint32_t built_edges;
};

static nb_status start(nb_matcher *matcher) {
    nb_grammar *grammar = matcher->grammar;
    nb_traits_settle(grammar);
    NB_TRY(nb_grammar_status(grammar));
    NB_REQUIRE(nb_rule_is(grammar, matcher->root, NB_LIVE), "no text can match the schema or pattern");
    matcher->built_nodes = matcher->needed_nodes = grammar->nodes.count;
    matcher->built_edges = grammar->edges.count;
    grammar->is_matching = true;
    return matcher->tokenizer ? nb_masker_init(&matcher->masker, grammar, matcher->tokenizer) : NB_OK;
}

nb_status nb_matcher_create(nb_grammar *grammar, nb_rule root, const nb_tokenizer *tokenizer,
                            nb_matcher **matcher) {
    *matcher = malloc(sizeof **matcher);
    if (!*matcher) {
        nb_grammar_free(grammar);
        return NB_FAIL_MEMORY();
    }
    **matcher = (nb_matcher){.grammar = grammar, .tokenizer = tokenizer, .root = root, .state = root};
    nb_status status = start(*matcher);
    if (status != NB_OK) {
        nb_matcher_free(*matcher);
        *matcher = NULL;
    }
    return status;
}

void nb_matcher_free(nb_matcher *matcher) {
    if (!matcher)
        return;
    nb_masker_free(&matcher->masker);
    nb_grammar_free(matcher->grammar);
    free(matcher);
}

/* Each call has a budget of its own. */
static nb_status begin_call(nb_matcher *matcher) {
    nb_grammar *grammar = matcher->grammar;
    NB_TRY(nb_grammar_status(grammar));
    uint32_t derived = matcher->needed_nodes - matcher->built_nodes;
    if (grammar->nodes.count > matcher->needed_nodes + derived + CACHED_NODES ||
        grammar->edges.count > matcher->built_edges + CACHED_EDGES ||
        matcher->masker.rows.count > CACHED_ROWS) {
        matcher->state = nb_nodes_collect(grammar, matcher->built_nodes, matcher->state);
        matcher->needed_nodes = grammar->nodes.count;
        matcher->built_edges = 0;
        nb_masker_forget(&matcher->masker);
    }
    grammar->steps_left = NB_MAX_STEPS_A_TOKEN;
    return nb_grammar_status(grammar);
}

/* A space and then any text of `rule`, or one of its texts that starts otherwise. */
static nb_rule after_dropped_space(nb_grammar *grammar, nb_rule rule) {
    nb_rule choice = nb_node_sequence(grammar, nb_node_byte(grammar, ' '), rule);
    if (nb_rule_is(grammar, rule, NB_NULLABLE))
        choice = nb_node_choice(grammar, choice, NB_RULE_EMPTY);
    nb_byte_set left = *nb_first_bytes(grammar, rule), space = {0};
    nb_set_add(&space, ' ');
    nb_set_remove(&left, &space);
    for (int byte; (byte = nb_set_pop(&left)) >= 0;) {
        nb_byte_set same = left;
        nb_set_add(&same, (uint8_t)byte);
        nb_rule rest = nb_derive(grammar, rule, (uint8_t)byte, &same);
        nb_set_remove(&left, &same);
        choice =
            nb_node_choice(grammar, choice, nb_node_sequence(grammar, nb_node_bytes(grammar, same), rest));
    }
    return choice;
}

nb_status nb_matcher_restart(nb_matcher *matcher, bool drops_space) {
    NB_TRY(begin_call(matcher));
    matcher->state = drops_space ? after_dropped_space(matcher->grammar, matcher->root) : matcher->root;
    return nb_grammar_status(matcher->grammar);
}

bool nb_matcher_may_end(const nb_matcher *matcher) {
    return nb_rule_is(matcher->grammar, matcher->state, NB_NULLABLE);
}

static nb_rule after_named(nb_grammar *grammar, nb_rule rule, int32_t token) {
    uint8_t code[NB_TOKEN_CODE_BYTES];
    return nb_derive_text(grammar, rule, nb_token_code(token, code));
}

static nb_rule after_bytes(nb_grammar *grammar, nb_rule rule, nb_text bytes) {
    bool has_mark = bytes.length && memchr(bytes.data, NB_TOKEN_MARK, bytes.length);
    return has_mark ? NB_RULE_NOTHING : nb_derive_text(grammar, rule, bytes);
}

nb_status nb_matcher_mask(nb_matcher *matcher, uint32_t *mask, size_t words) {
    NB_REQUIRE(matcher->tokenizer, "a mask needs a tokenizer");
    NB_TRY(begin_call(matcher));
    nb_grammar *grammar = matcher->grammar;
    const nb_token_tries *tries = matcher->masker.tries;
    size_t shared = NB_MIN(words, tries->words);
    memcpy(mask, nb_masker_mask(&matcher->masker, matcher->state), shared * sizeof *mask);
    memset(mask + shared, 0, (words - shared) * sizeof *mask);
    for (uint32_t i = 0; i < grammar->tokens.count; i++) {
        uint32_t token = grammar->tokens.items[i];
        if (token / 32 >= words)
            continue;
        mask[token / 32] &= ~(1U << token % 32);
        if (after_named(grammar, matcher->state, (int32_t)token) != NB_RULE_NOTHING)
            nb_mask_allow(mask, token);
    }
    for (uint32_t i = 0; i < tries->ender_count && nb_matcher_may_end(matcher); i++)
        if (tries->enders[i] / 32 < words)
            nb_mask_allow(mask, tries->enders[i]);
    NB_TRY(nb_grammar_status(grammar));
    for (size_t i = 0; i < words; i++)
        if (mask[i])
            return NB_OK;
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "the model has no token for what the schema or pattern needs next");
}

static nb_status move_to(nb_matcher *matcher, nb_rule state) {
    NB_TRY(nb_grammar_status(matcher->grammar));
    NB_REQUIRE(state != NB_RULE_NOTHING, "the text does not match the schema or pattern");
    matcher->state = state;
    return NB_OK;
}

nb_status nb_matcher_take_bytes(nb_matcher *matcher, nb_text bytes) {
    enum { BYTES_A_BUDGET = 16 };
    nb_grammar *grammar = matcher->grammar;
    NB_TRY(begin_call(matcher));
    nb_rule state = matcher->state;
    for (size_t at = 0; at < bytes.length && grammar->status == NB_OK; at += BYTES_A_BUDGET) {
        grammar->steps_left = NB_MAX_STEPS_A_TOKEN;
        state =
            after_bytes(grammar, state, nb_text_part(bytes, at, NB_MIN(at + BYTES_A_BUDGET, bytes.length)));
    }
    return move_to(matcher, state);
}

nb_status nb_matcher_take(nb_matcher *matcher, int32_t token) {
    NB_REQUIRE(matcher->tokenizer, "a token needs a tokenizer");
    NB_TRY(begin_call(matcher));
    nb_grammar *grammar = matcher->grammar;
    bool ends_turn = nb_token_ends_turn(matcher->tokenizer, token);
    nb_text bytes = nb_token_bytes(matcher->tokenizer, token);
    nb_rule state = NB_RULE_NOTHING;
    if (nb_grammar_names(grammar, token))
        state = after_named(grammar, matcher->state, token);
    else if (bytes.length && !ends_turn)
        state = after_bytes(grammar, matcher->state, bytes);
    if (state == NB_RULE_NOTHING && ends_turn && nb_matcher_may_end(matcher))
        state = NB_RULE_EMPTY;
    return move_to(matcher, state);
}

nb_status nb_matcher_forced(nb_matcher *matcher, int32_t *tokens, size_t capacity, size_t *count) {
    *count = 0;
    NB_REQUIRE(matcher->tokenizer, "forced tokens need a tokenizer");
    NB_TRY(begin_call(matcher));
    return nb_masker_forced(&matcher->masker, matcher->state, tokens, capacity, count);
}
