/* A reply goes through phases. Free text needs no mask, and a matcher makes those of the others:
 *
 *   reasoning  ->  script  ->  answer, free or held  ->  calls
 *
 * The reader, which is the decoder's too, says where each phase ends. */
#include "engine/generate/constraint.h"

#include "base/error.h"
#include "base/numbers.h"
#include "engine/generate/reply_rules.h"

#include <stdlib.h>

typedef enum phase {
    SCRIPT, /* tokens that close the reasoning, or follow its end */
    REASONING,
    FREE_ANSWER,
    HELD_ANSWER,
    CALLS, /* or a header of Harmony */
} phase;

struct nb_constraint {
    nb_arena arena;
    const nb_tokenizer *tokenizer;
    nb_reply_rules rules;
    nb_reader reader;
    bool has_ended;
    bool may_open_reasoning; /* with the next token */
    uint32_t reasoning_tokens;
    int32_t script[2 + NB_BREAKS_AFTER_THINK];
    size_t script_next, script_count;
    bool answer_is_open, calls_are_open; /* beside a held answer: which of the two the reply may still be */
    nb_buffer turn_enders;               /* of a bound reply; int32_t, as is the next */
    nb_buffer suspects;                  /* the tokens that could complete a call's marker */
    bool always_watches;                 /* one of them could do so alone */
    uint32_t *calls_mask;
};

static bool is_harmony(const nb_constraint *constraint) {
    return constraint->reader.reply.format == NB_REPLY_HARMONY;
}

/* Whether the turn may end only after a whole answer or a call. */
static bool is_bound(const nb_constraint *constraint) {
    return constraint->rules.answer || constraint->rules.must_call;
}

static phase phase_of(const nb_constraint *constraint) {
    nb_reply_part part = constraint->reader.reply.part;
    if (constraint->script_next < constraint->script_count)
        return SCRIPT;
    if (part != NB_PART_ANSWER)
        return part == NB_PART_HEADER && is_harmony(constraint) ? CALLS : REASONING;
    if (constraint->rules.must_call || nb_reader_in_calls(&constraint->reader))
        return CALLS;
    return constraint->rules.answer ? HELD_ANSWER : FREE_ANSWER;
}

/* ---- Scripts ---- */

static void add_to_script(nb_constraint *constraint, int32_t token) {
    if (constraint->script_next == constraint->script_count)
        constraint->script_next = constraint->script_count = 0;
    if (token >= 0)
        constraint->script[constraint->script_count++] = token;
}

static void script_breaks_after_reasoning(nb_constraint *constraint) {
    if (constraint->reader.reply.format != NB_REPLY_THINK)
        return;
    int32_t both = nb_find_token(constraint->tokenizer, "\n\n");
    for (int i = 0; i < (both < 0 ? NB_BREAKS_AFTER_THINK : 1); i++)
        add_to_script(constraint, both < 0 ? nb_find_token(constraint->tokenizer, "\n") : both);
}

static void script_end_of_reasoning(nb_constraint *constraint) {
    const nb_reply *reply = &constraint->reader.reply;
    if (reply->format == NB_REPLY_THINK || reply->format == NB_REPLY_GEMMA)
        add_to_script(constraint, nb_find_token(constraint->tokenizer, "\n"));
    add_to_script(constraint, reply->close);
    script_breaks_after_reasoning(constraint);
}

/* ---- Masks ---- */

static void set_bit(uint32_t *mask, size_t words, int32_t token, bool value) {
    uint32_t word = (uint32_t)token / 32, bit = 1U << (uint32_t)token % 32;
    if (word < words)
        mask[word] = value ? mask[word] | bit : mask[word] & ~bit;
}

static void allow_all(const nb_constraint *constraint, uint32_t *mask, size_t words) {
    memset(mask, 0xff, words * sizeof *mask);
    for (size_t token = nb_tokenizer_size(constraint->tokenizer); token < words * 32; token++)
        set_bit(mask, words, (int32_t)token, false);
}

static void mask_reasoning(const nb_constraint *constraint, uint32_t *mask, size_t words) {
    allow_all(constraint, mask, words);
    for (size_t i = 0; i < nb_id_count(&constraint->turn_enders); i++)
        set_bit(mask, words, nb_ids(&constraint->turn_enders)[i], false);
    if (is_harmony(constraint) && constraint->rules.must_call) /* a call's header starts with its recipient */
        set_bit(mask, words, constraint->reader.reply.open, false);
}

/* Brings the calls' matcher to where free text has spelled part of a marker. */
static nb_status follow_partial_marker(nb_constraint *constraint, bool is_needed) {
    nb_symbols partial = nb_call_parser_partial_marker(constraint->reader.calls);
    char text[NB_MAX_HELD_SYMBOLS];
    size_t length = is_needed ? partial.count : 0;
    for (size_t i = 0; i < length; i++)
        text[i] = (char)partial.data[i];
    NB_TRY(nb_matcher_restart(constraint->rules.calls, constraint->reader.drops_next_space));
    return nb_matcher_take_bytes(constraint->rules.calls, (nb_text){text, length});
}

static bool watches_for_calls(const nb_constraint *constraint) {
    if (!constraint->suspects.length)
        return false;
    return constraint->always_watches || nb_call_parser_partial_marker(constraint->reader.calls).count > 0;
}

/* Clears the tokens that would begin a call, and adds those that the calls' matcher allows, if it is open. So
 * a token that completes a marker cannot bring anything else with it. */
static nb_status merge_calls(nb_constraint *constraint, bool calls_are_open, uint32_t *mask, size_t words) {
    const int32_t *suspects = nb_ids(&constraint->suspects);
    for (size_t i = 0, count = nb_id_count(&constraint->suspects); i < count; i++)
        if (nb_reader_would_call(&constraint->reader, suspects[i]))
            set_bit(mask, words, suspects[i], false);
    if (!calls_are_open)
        return NB_OK;
    words = NB_MIN(words, nb_ceil_div(nb_tokenizer_size(constraint->tokenizer), 32));
    NB_TRY(nb_matcher_mask(constraint->rules.calls, constraint->calls_mask, words));
    for (size_t i = 0; i < words; i++)
        mask[i] |= constraint->calls_mask[i];
    return NB_OK;
}

static nb_status mask_free_answer(nb_constraint *constraint, uint32_t *mask, size_t words) {
    allow_all(constraint, mask, words);
    if (!watches_for_calls(constraint))
        return NB_OK;
    bool may_call = constraint->rules.calls != NULL;
    if (may_call)
        NB_TRY(follow_partial_marker(constraint, true));
    return merge_calls(constraint, may_call, mask, words);
}

static nb_status mask_held_answer(nb_constraint *constraint, uint32_t *mask, size_t words) {
    if (!constraint->answer_is_open)
        return nb_matcher_mask(constraint->rules.calls, mask, words);
    NB_TRY(nb_matcher_mask(constraint->rules.answer, mask, words));
    return constraint->calls_are_open ? merge_calls(constraint, true, mask, words) : NB_OK;
}

bool nb_constraint_restricts(const nb_constraint *constraint) {
    phase now = phase_of(constraint);
    if (now == REASONING)
        return is_bound(constraint);
    return now != FREE_ANSWER || watches_for_calls(constraint);
}

nb_status nb_constraint_mask(nb_constraint *constraint, uint32_t *mask, size_t words) {
    switch (phase_of(constraint)) {
    case SCRIPT:
        memset(mask, 0, words * sizeof *mask);
        set_bit(mask, words, constraint->script[constraint->script_next], true);
        break;
    case REASONING: mask_reasoning(constraint, mask, words); break;
    case FREE_ANSWER: NB_TRY(mask_free_answer(constraint, mask, words)); break;
    case HELD_ANSWER: NB_TRY(mask_held_answer(constraint, mask, words)); break;
    case CALLS: NB_TRY(nb_matcher_mask(constraint->rules.calls, mask, words)); break;
    }
    if (constraint->may_open_reasoning)
        set_bit(mask, words, constraint->reader.reply.open, true);
    return NB_OK;
}

nb_status nb_constraint_forced(nb_constraint *constraint, int32_t *tokens, size_t capacity, size_t *count) {
    phase now = phase_of(constraint);
    *count = 0;
    if (now == SCRIPT) {
        *count = NB_MIN(capacity, constraint->script_count - constraint->script_next);
        memcpy(tokens, constraint->script + constraint->script_next, *count * sizeof *tokens);
    }
    bool has_one_way =
        now == CALLS || (now == HELD_ANSWER && constraint->answer_is_open != constraint->calls_are_open);
    if (!has_one_way || constraint->may_open_reasoning || constraint->has_ended)
        return NB_OK;
    bool is_answer = now == HELD_ANSWER && constraint->answer_is_open;
    return nb_matcher_forced(is_answer ? constraint->rules.answer : constraint->rules.calls, tokens, capacity,
                             count);
}

/* ---- Tokens ---- */

static nb_status take_if_open(nb_matcher *matcher, int32_t token, bool *is_open) {
    nb_status status = *is_open ? nb_matcher_take(matcher, token) : NB_OK;
    *is_open = *is_open && status == NB_OK;
    return status == NB_ERROR_ARGUMENT ? NB_OK : status;
}

static nb_status take_in_held_answer(nb_constraint *constraint, int32_t token) {
    NB_TRY(take_if_open(constraint->rules.answer, token, &constraint->answer_is_open));
    NB_TRY(take_if_open(constraint->rules.calls, token, &constraint->calls_are_open));
    NB_REQUIRE(constraint->answer_is_open || constraint->calls_are_open, "token %d does not fit the answer",
               token);
    return NB_OK;
}

static nb_status take_in_free_answer(nb_constraint *constraint, int32_t token) {
    nb_reader *reader = &constraint->reader;
    if (!constraint->rules.calls || is_harmony(constraint) || !nb_reader_would_call(reader, token))
        return NB_OK;
    NB_TRY(follow_partial_marker(constraint, !nb_call_spec_is_marker(&constraint->rules.spec, token)));
    return nb_matcher_take(constraint->rules.calls, token);
}

/* A model that was not masked may have skipped to <|start|> or <|channel|>. */
static nb_status start_header(nb_constraint *constraint, int32_t token) {
    const nb_reply *reply = &constraint->reader.reply;
    nb_matcher *headers = constraint->rules.calls;
    NB_TRY(nb_matcher_restart(headers, false));
    NB_TRY(nb_matcher_take(headers, reply->close));
    if (token != reply->close)
        NB_TRY(nb_matcher_take(headers, reply->start));
    if (token != reply->open)
        return NB_OK;
    NB_TRY(nb_matcher_take_bytes(headers, nb_text_of(NB_HARMONY_ROLE)));
    return nb_matcher_take(headers, reply->open);
}

static void count_reasoning(nb_constraint *constraint) {
    uint32_t budget = constraint->rules.reasoning_budget;
    constraint->reasoning_tokens++;
    if (phase_of(constraint) == REASONING && budget && constraint->reasoning_tokens >= budget)
        script_end_of_reasoning(constraint);
    else if (constraint->reader.reply.part == NB_PART_ANSWER && is_bound(constraint))
        script_breaks_after_reasoning(constraint);
}

nb_status nb_constraint_take(nb_constraint *constraint, int32_t token) {
    const nb_reply *reply = &constraint->reader.reply;
    phase before = phase_of(constraint);
    constraint->has_ended = nb_token_ends_turn(constraint->tokenizer, token);
    if (constraint->has_ended && (before == HELD_ANSWER || before == CALLS))
        return NB_OK;
    if (constraint->may_open_reasoning && token == reply->open)
        before = FREE_ANSWER; /* no matcher sees it */
    constraint->may_open_reasoning = false;
    switch (before) {
    case SCRIPT: constraint->script_next++; break;
    case REASONING: break;
    case FREE_ANSWER: NB_TRY(take_in_free_answer(constraint, token)); break;
    case HELD_ANSWER: NB_TRY(take_in_held_answer(constraint, token)); break;
    case CALLS: NB_TRY(nb_matcher_take(constraint->rules.calls, token)); break;
    }
    if (!nb_reader_in_calls(&constraint->reader))
        nb_reader_take(&constraint->reader, token, false);
    if (before == REASONING)
        count_reasoning(constraint);
    bool starts_header = is_harmony(constraint) && before != CALLS && reply->part == NB_PART_HEADER;
    return starts_header ? start_header(constraint, token) : NB_OK;
}

/* ---- Starting ---- */

/* A marker of plain text is completed by a token that holds its last byte. One that is a token is no danger,
 * unless no call may come. */
static nb_status list_suspects(nb_constraint *constraint) {
    const nb_call_spec *spec = &constraint->rules.spec;
    bool is_last_byte[256] = {0}, has_plain_marker = false;
    for (size_t i = 0; i < spec->opening_count; i++) {
        const nb_symbol *symbols = spec->openings[i].pattern.data;
        int32_t token = symbols[0] - NB_SYMBOL_TOKEN;
        if (token < 0) {
            has_plain_marker = is_last_byte[symbols[spec->openings[i].marker - 1]] = true;
            is_last_byte[symbols[0]] |= spec->is_barred;
        } else if (spec->is_barred) {
            NB_TRY(nb_buffer_append(&constraint->suspects, &token, sizeof token));
        }
    }
    int32_t size = has_plain_marker ? (int32_t)nb_tokenizer_size(constraint->tokenizer) : 0;
    for (int32_t token = 0; token < size; token++) {
        nb_text bytes = nb_token_bytes(constraint->tokenizer, token);
        size_t at = 0;
        while (at < bytes.length && !is_last_byte[(uint8_t)bytes.data[at]])
            at++;
        if (at < bytes.length && !nb_call_spec_is_marker(spec, token))
            NB_TRY(nb_buffer_append(&constraint->suspects, &token, sizeof token));
    }
    for (size_t i = 0; i < nb_id_count(&constraint->suspects); i++) {
        int32_t token = nb_ids(&constraint->suspects)[i];
        constraint->always_watches |= nb_call_parser_would_begin(
            constraint->reader.calls, token, nb_token_bytes(constraint->tokenizer, token));
    }
    return NB_OK;
}

static nb_status list_turn_enders(nb_constraint *constraint) {
    for (int32_t token = 0, size = (int32_t)nb_tokenizer_size(constraint->tokenizer); token < size; token++)
        if (nb_token_ends_turn(constraint->tokenizer, token))
            NB_TRY(nb_buffer_append(&constraint->turn_enders, &token, sizeof token));
    return NB_OK;
}

static nb_status start_calls(nb_constraint *constraint) {
    const nb_reply_rules *rules = &constraint->rules;
    const nb_reply *reply = &constraint->reader.reply;
    if (is_harmony(constraint)) {
        if (rules->must_call && reply->part == NB_PART_ANSWER)
            add_to_script(constraint, reply->close);
        return nb_matcher_take_bytes(rules->calls, nb_text_of(NB_HARMONY_ROLE));
    }
    if (!rules->form.calls)
        return NB_OK;
    constraint->calls_are_open = !reply->has_answer;
    size_t words = nb_ceil_div(nb_tokenizer_size(constraint->tokenizer), 32);
    constraint->calls_mask = nb_arena_array(&constraint->arena, words, sizeof *constraint->calls_mask);
    if (!constraint->calls_mask)
        return NB_ERROR_MEMORY;
    bool starts_with_text = rules->spec.openings[0].pattern.data[0] < NB_SYMBOL_TOKEN;
    if (rules->calls)
        NB_TRY(nb_matcher_restart(rules->calls,
                                  rules->form.drops_space && (starts_with_text || !rules->must_call)));
    return rules->must_call ? NB_OK : list_suspects(constraint);
}

static nb_status start(nb_constraint *constraint, const nb_prompt *prompt, const nb_prompt_text *text,
                       const nb_generate_options *options) {
    nb_reply_rules *rules = &constraint->rules;
    constraint->tokenizer = text->tokenizer;
    NB_TRY(nb_reply_rules_compile(rules, prompt, text, options, &constraint->arena));
    NB_TRY(nb_reader_start(&constraint->reader, text->tokenizer, &rules->form, &constraint->arena));
    constraint->may_open_reasoning = rules->may_open_reasoning;
    constraint->answer_is_open = true;
    if (is_bound(constraint))
        NB_TRY(list_turn_enders(constraint));
    return start_calls(constraint);
}

nb_status nb_constraint_create(const nb_prompt *prompt, const nb_prompt_text *text,
                               const nb_generate_options *options, nb_constraint **constraint) {
    bool is_needed;
    *constraint = NULL;
    NB_TRY(nb_reply_rules_check(prompt, options, &is_needed));
    if (!is_needed)
        return NB_OK;
    nb_constraint *made = calloc(1, sizeof *made);
    if (!made)
        return NB_FAIL_MEMORY();
    nb_status status = start(made, prompt, text, options);
    if (status == NB_OK)
        *constraint = made;
    else
        nb_constraint_free(made);
    return status;
}

void nb_constraint_free(nb_constraint *constraint) {
    if (!constraint)
        return;
    nb_reply_rules_free(&constraint->rules);
    nb_buffer_free(&constraint->turn_enders);
    nb_buffer_free(&constraint->suspects);
    nb_arena_free(&constraint->arena);
    free(constraint);
}

const nb_reply_form *nb_constraint_form(const nb_constraint *constraint) {
    return constraint ? &constraint->rules.form : NULL;
}
