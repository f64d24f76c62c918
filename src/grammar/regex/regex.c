/* Regular expressions as rules.
 *
 * Most parts of a pattern are rules as soon as they are read. Anchors and lookaheads are not, since they
 * speak of the text around them, and nor is a group that holds one. Those stay as terms. Then the pattern is
 * built from its end, so that each term is given the rule for all the text after it: a lookahead is an
 * intersection with that rule, and $ one with the empty text. For ^, that rule is built in two versions. */
#include "grammar/regex/reader.h"

#include "base/error.h"
#include "base/numbers.h"

#include <stdlib.h>

enum { MAX_PATTERN_BYTES = 1 << 16, MAX_GROUP_DEPTH = 64, MAX_UNROLLED = 64 };

typedef enum term_kind { RULE, START, END, CHOICE, REPEAT, AHEAD, NOT_AHEAD } term_kind;

/* Terms are named by their places in a list, from 1. A sequence is named by its last. */
typedef struct term {
    term_kind kind;
    nb_rule rule;
    uint32_t before; /* in its sequence */
    uint32_t inner;  /* a sequence */
    uint32_t other;  /* of a choice: the choice of its earlier alternatives */
    uint32_t min, max;
} term;

typedef struct parser {
    nb_regex_reader reader;
    NB_LIST(term) terms;
    uint32_t lookaheads; /* read so far */
    bool in_middle;      /* building turns of a repetition that more text follows */
} parser;

/* The rule for the rest of the text, if nothing has come before it and if something has. */
typedef struct rest {
    nb_rule at_start, later;
} rest;

nb_status nb_regex_malformed(const nb_regex_reader *reader, const char *fault) {
    return NB_FAIL(NB_ERROR_ARGUMENT, "the regular expression is malformed at byte %zu: %s", reader->at,
                   fault);
}

nb_status nb_regex_refuse(const nb_regex_reader *reader, const char *construct) {
    return NB_FAIL(NB_ERROR_UNSUPPORTED,
                   "the regular expression has %s at byte %zu, which cannot be enforced", construct,
                   reader->at);
}

bool nb_regex_skip(nb_regex_reader *reader, const char *text) {
    size_t length = strlen(text);
    if (length > reader->pattern.length - reader->at ||
        memcmp(reader->pattern.data + reader->at, text, length) != 0)
        return false;
    reader->at += length;
    return true;
}

static nb_rule any_text(const parser *job) {
    nb_grammar *grammar = job->reader.grammar;
    return nb_rule_repeat(grammar, nb_rule_any_character(grammar, job->reader.spelling), 0, NB_UNBOUNDED);
}

static rest either(nb_grammar *grammar, rest a, rest b) {
    return (rest){nb_node_choice(grammar, a.at_start, b.at_start), nb_node_choice(grammar, a.later, b.later)};
}

static rest rule_then(nb_grammar *grammar, nb_rule rule, rest after) {
    if (rule == NB_RULE_EMPTY)
        return after;
    nb_rule later = nb_node_sequence(grammar, rule, after.later);
    if (after.at_start == after.later || !nb_rule_is(grammar, rule, NB_NULLABLE))
        return (rest){later, later};
    nb_rule moved_on = NB_RULE_NOTHING;
    if (after.later != NB_RULE_NOTHING)
        moved_on = nb_node_sequence(grammar, nb_rule_except(grammar, rule, NB_RULE_EMPTY), after.later);
    return (rest){nb_node_choice(grammar, after.at_start, moved_on), later};
}

static rest build(parser *job, uint32_t sequence, rest after);

/* Only the first and last turns can hold an anchor, but for those that match nothing and just add to the
 * count. So the turns that must be there are written out, and the optional ones have a plain middle. */
static rest build_repeat(parser *job, term repeat, rest after) {
    nb_grammar *grammar = job->reader.grammar;
    uint32_t optional = repeat.max == NB_UNBOUNDED ? NB_UNBOUNDED : repeat.max - repeat.min;
    rest built = optional ? either(grammar, after, build(job, repeat.inner, after)) : after;
    if (optional > 1) {
        bool was_in_middle = job->in_middle;
        job->in_middle = true;
        nb_rule plain = build(job, repeat.inner, (rest){NB_RULE_EMPTY, NB_RULE_EMPTY}).later;
        job->in_middle = was_in_middle;
        uint32_t turns = optional == NB_UNBOUNDED ? NB_UNBOUNDED : optional - 2;
        rest middle = rule_then(grammar, nb_rule_repeat(grammar, plain, 0, turns), built);
        built = either(grammar, after, build(job, repeat.inner, middle));
    }
    for (uint32_t i = 0; i < repeat.min; i++)
        built = build(job, repeat.inner, built);
    return built;
}

static rest build_term(parser *job, term each, rest after) {
    nb_grammar *grammar = job->reader.grammar;
    switch (each.kind) {
    case RULE: return rule_then(grammar, each.rule, after);
    case START: return (rest){after.at_start, NB_RULE_NOTHING};
    case END:
        if (job->in_middle)
            return (rest){NB_RULE_NOTHING, NB_RULE_NOTHING};
        return (rest){nb_rule_both(grammar, NB_RULE_EMPTY, after.at_start),
                      nb_rule_both(grammar, NB_RULE_EMPTY, after.later)};
    case REPEAT: return build_repeat(job, each, after);
    case CHOICE: {
        rest built = build(job, each.inner, after);
        while (each.other) {
            each = job->terms.items[each.other];
            built = either(grammar, build(job, each.inner, after), built);
        }
        return built;
    }
    default: {
        rest ahead = build(job, each.inner, (rest){any_text(job), any_text(job)});
        nb_rule (*combine)(nb_grammar *, nb_rule, nb_rule) =
            each.kind == AHEAD ? nb_rule_both : nb_rule_except;
        return (rest){combine(grammar, after.at_start, ahead.at_start),
                      combine(grammar, after.later, ahead.later)};
    }
    }
}

static rest build(parser *job, uint32_t sequence, rest after) {
    for (uint32_t at = sequence; nb_spend(job->reader.grammar, 4) && at; at = job->terms.items[at].before)
        after = build_term(job, job->terms.items[at], after);
    return after;
}

static nb_status add_term(parser *job, term added, uint32_t *place) {
    *place = job->terms.count;
    NB_PUSH(job->reader.grammar, job->terms, added);
    return nb_grammar_status(job->reader.grammar);
}

static bool read_count(nb_regex_reader *reader, uint32_t *count) {
    size_t start = reader->at;
    uint64_t value = 0;
    for (; nb_regex_peek(reader) >= '0' && nb_regex_peek(reader) <= '9'; reader->at++)
        value = NB_MIN(value * 10 + (uint64_t)(nb_regex_peek(reader) - '0'), NB_UNBOUNDED - 1);
    if (reader->at > start)
        *count = (uint32_t)value;
    return reader->at > start;
}

/* A brace that starts no count is a character. */
static bool read_quantifier(nb_regex_reader *reader, uint32_t *min, uint32_t *max) {
    int sign = nb_regex_peek(reader);
    *min = sign == '+';
    *max = sign == '?' ? 1 : NB_UNBOUNDED;
    if (nb_regex_skip(reader, "*") || nb_regex_skip(reader, "+") || nb_regex_skip(reader, "?"))
        return true;
    size_t start = reader->at;
    if (!nb_regex_skip(reader, "{"))
        return false;
    bool has_min = read_count(reader, min), has_comma = nb_regex_skip(reader, ",");
    if (has_comma)
        read_count(reader, max);
    else
        *max = *min;
    if ((has_min || has_comma) && nb_regex_skip(reader, "}"))
        return true;
    reader->at = start;
    return false;
}

static nb_status read_choice(parser *job, int depth, term *choice);

/* After "(?": as in (?i), (?s:...) and (?-i:...). */
static nb_status read_flags(nb_regex_reader *reader) {
    for (bool on = true; nb_regex_peek(reader) != ')' && nb_regex_peek(reader) != ':'; reader->at++) {
        int flag = nb_regex_peek(reader);
        if (flag == '-')
            on = false;
        else if (flag == 'i')
            reader->flags.ignores_case = on;
        else if (flag == 's')
            reader->flags.dot_takes_all = on;
        else if (flag == 'm' || flag == 'x' || flag == 'a')
            return nb_regex_refuse(reader, (char[]){'(', '?', (char)flag, ')', 0});
        else if (flag != 'u')
            return nb_regex_malformed(reader, "(? starts no known kind of group");
    }
    return NB_OK;
}

static nb_status refuse_group(nb_regex_reader *reader) {
    static const char *const refused[][2] = {
        {"?<=", "a lookbehind"},   {"?<!", "a lookbehind"}, {"?P=", "a backreference"},
        {"?>", "an atomic group"}, {"?(", "a condition"},   {"?R", "recursion"},
        {"?&", "recursion"},       {"?P>", "recursion"},    {"?1", "recursion"},
        {"?#", "a comment"},
    };
    for (size_t i = 0; i < NB_COUNT(refused); i++)
        if (nb_regex_skip(reader, refused[i][0]))
            return nb_regex_refuse(reader, refused[i][1]);
    return NB_OK;
}

/* After "(". */
static nb_status read_group(parser *job, int depth, term *group) {
    nb_regex_reader *reader = &job->reader;
    if (depth == MAX_GROUP_DEPTH)
        return NB_FAIL(NB_ERROR_LIMIT, "the regular expression nests groups more than %d deep",
                       MAX_GROUP_DEPTH);
    NB_TRY(refuse_group(reader));
    nb_regex_flags outer = reader->flags;
    term_kind kind = CHOICE;
    if (nb_regex_skip(reader, "?=")) {
        kind = AHEAD;
    } else if (nb_regex_skip(reader, "?!")) {
        kind = NOT_AHEAD;
        reader->flags.is_negated = !outer.is_negated;
    } else if (nb_regex_skip(reader, "?<") || nb_regex_skip(reader, "?P<")) {
        while (nb_regex_peek(reader) >= 0 && !nb_regex_skip(reader, ">"))
            reader->at++;
    } else if (nb_regex_skip(reader, "?")) {
        NB_TRY(read_flags(reader));
        *group = (term){.kind = RULE, .rule = NB_RULE_EMPTY};
        if (reader->pattern.data[reader->at++] == ')')
            return NB_OK; /* they hold to the end of the outer group */
    }
    NB_TRY(read_choice(job, depth + 1, group));
    reader->flags = outer;
    if (!nb_regex_skip(reader, ")"))
        return nb_regex_malformed(reader, "( is not closed");
    if (kind == CHOICE)
        return NB_OK;
    job->lookaheads++;
    term inner = *group;
    *group = (term){.kind = kind};
    return add_term(job, inner, &group->inner);
}

static nb_status read_atom(parser *job, int depth, term *atom) {
    nb_regex_reader *reader = &job->reader;
    *atom = (term){.kind = RULE};
    if (read_quantifier(reader, &(uint32_t){0}, &(uint32_t){0}))
        return nb_regex_malformed(reader, "there is nothing to repeat");
    if (nb_regex_skip(reader, "("))
        return read_group(job, depth, atom);
    if (nb_regex_skip(reader, "^") || nb_regex_skip(reader, "\\A"))
        atom->kind = START;
    else if (nb_regex_skip(reader, "$") || nb_regex_skip(reader, "\\Z") || nb_regex_skip(reader, "\\z"))
        atom->kind = END;
    else
        return nb_regex_read_class(reader, &atom->rule);
    return NB_OK;
}

static nb_status read_term(parser *job, int depth, term *result) {
    nb_regex_reader *reader = &job->reader;
    uint32_t lookaheads = job->lookaheads, min, max;
    NB_TRY(read_atom(job, depth, result));
    if (!read_quantifier(reader, &min, &max))
        return NB_OK;
    if (min > max)
        return nb_regex_malformed(reader, "a count runs backwards");
    if (nb_regex_skip(reader, "+"))
        return nb_regex_refuse(reader, "a possessive quantifier");
    nb_regex_skip(reader, "?"); /* a lazy one matches the same texts */
    if (result->kind == RULE) {
        result->rule = nb_rule_repeat(reader->grammar, result->rule, min, max);
        return NB_OK;
    }
    if (job->lookaheads > lookaheads && max - min > 1)
        return nb_regex_refuse(reader, "a lookahead within a repetition");
    if (min > MAX_UNROLLED)
        return nb_regex_refuse(reader, "an anchor or a lookahead that is repeated more than 64 times");
    term inner = *result;
    *result = (term){.kind = REPEAT, .min = min, .max = max};
    return add_term(job, inner, &result->inner);
}

static nb_status read_choice(parser *job, int depth, term *choice) {
    nb_regex_reader *reader = &job->reader;
    bool is_rule = true;
    *choice = (term){.kind = CHOICE};
    for (;;) {
        while (nb_regex_peek(reader) >= 0 && nb_regex_peek(reader) != '|' && nb_regex_peek(reader) != ')') {
            term next;
            NB_TRY(read_term(job, depth, &next));
            is_rule &= next.kind == RULE;
            next.before = choice->inner;
            NB_TRY(add_term(job, next, &choice->inner));
        }
        if (!nb_regex_skip(reader, "|"))
            break;
        NB_TRY(add_term(job, *choice, &choice->other));
        choice->inner = 0;
    }
    if (is_rule)
        *choice = (term){.kind = RULE,
                         .rule = build_term(job, *choice, (rest){NB_RULE_EMPTY, NB_RULE_EMPTY}).later};
    return NB_OK;
}

static nb_status read_pattern(parser *job, nb_rule *rule) {
    nb_grammar *grammar = job->reader.grammar;
    term whole = {0};
    NB_TRY(add_term(job, whole, &(uint32_t){0}));
    NB_TRY(read_choice(job, 0, &whole));
    if (nb_regex_peek(&job->reader) >= 0)
        return nb_regex_malformed(&job->reader, ") closes no group");
    nb_rule around = job->reader.kind != NB_REGEX_WHOLE ? any_text(job) : NB_RULE_EMPTY;
    *rule = rule_then(grammar, around, build_term(job, whole, (rest){around, around})).at_start;
    return nb_grammar_status(grammar);
}

nb_status nb_rule_regex(nb_grammar *grammar, nb_text pattern, nb_regex_kind kind, nb_spelling spelling,
                        nb_rule *rule) {
    *rule = NB_RULE_NOTHING;
    if (pattern.length > MAX_PATTERN_BYTES)
        return NB_FAIL(NB_ERROR_LIMIT, "the regular expression is longer than %d bytes", MAX_PATTERN_BYTES);
    parser job = {.reader = {.grammar = grammar, .pattern = pattern, .kind = kind, .spelling = spelling}};
    job.reader.flags.is_negated = kind == NB_REGEX_SEARCH_WIDE;
    nb_status status = read_pattern(&job, rule);
    NB_FREE_LIST(job.terms);
    NB_FREE_LIST(job.reader.scratch);
    for (nb_reading reading = 0; reading < NB_READINGS; reading++)
        NB_FREE_LIST(job.reader.codes[reading]);
    return status;
}
