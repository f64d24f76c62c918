/* The shapes of strings. */
#include "grammar/schema/compiler.h"

nb_spelling nb_string_spelling(const nb_compiler *c) {
    return c->options.syntax && c->options.syntax->quote ? NB_SPELL_UTF8 : NB_SPELL_JSON;
}

/* Checkers disagree on some texts, and neither a pattern nor its negation allows those. So for a fact that
 * holds this is what all checkers match, and for one that does not, what any does. */
static nb_rule pattern_rule(nb_compiler *c, const nb_shape *fact, nb_spelling spelling) {
    const nb_formula *atom = fact->atom;
    bool by_hint = atom->hint && !fact->holds;
    nb_text pattern = by_hint ? (nb_text){atom->hint, strlen(atom->hint)} : atom->pattern;
    nb_regex_kind kind = fact->holds ? NB_REGEX_SEARCH : NB_REGEX_SEARCH_WIDE;
    nb_rule rule = NB_RULE_NOTHING;
    nb_status status =
        nb_schema_pattern(c, pattern, atom->is_format && !by_hint ? NB_REGEX_WHOLE : kind, spelling, &rule);
    if (status != NB_OK)
        nb_schema_fail(c, status, NULL, NULL);
    if (fact->holds || !memchr(pattern.data, '$', pattern.length))
        return rule;
    /* To Python, $ also matches before a last line end. */
    nb_rule line_end = nb_rule_text(c->grammar, (nb_text){"\n", 1}, spelling);
    return NB_SEQUENCE(c->grammar, rule, nb_rule_optional(c->grammar, line_end));
}

bool nb_string_has(nb_compiler *c, const nb_shape *shape, nb_text text) {
    size_t characters = 0;
    for (size_t i = 0; i < text.length; i++)
        characters += (text.data[i] & 0xc0) != 0x80;
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older) {
        nb_formula *atom = fact->atom;
        nb_schema_spend(c, 1 + text.length / (atom->kind == NB_PATTERN ? 2 : 64));
        bool holds = true;
        if (atom->kind == NB_BOUND)
            holds = atom->is_upper ? characters <= atom->limit : characters >= atom->limit;
        else if (atom->kind == NB_TEXTS)
            holds = nb_formula_has_text(atom, text);
        else if (atom->kind == NB_PATTERN)
            holds = nb_rule_matches(c->grammar, pattern_rule(c, fact, NB_SPELL_UTF8), text);
        if (holds != fact->holds)
            return false;
    }
    return true;
}

bool nb_string_is_possible(nb_compiler *c, const nb_shape *shape) {
    const nb_formula *listed = nb_shape_find(shape, NB_TEXTS);
    if (!listed)
        return nb_string_contents(c, shape, nb_string_spelling(c)) != NB_RULE_NOTHING;
    for (size_t i = 0; i < listed->count; i++)
        if (nb_string_has(c, shape, listed->texts[i]))
            return true;
    return false;
}

nb_rule nb_any_text(nb_compiler *c, nb_spelling spelling) {
    return nb_rule_repeat(c->grammar, nb_rule_any_character(c->grammar, spelling), 0, NB_UNBOUNDED);
}

nb_rule nb_texts_rule(nb_compiler *c, const nb_text *texts, size_t count, nb_spelling spelling) {
    nb_rule *rules = nb_schema_allocate(c, count, sizeof *rules);
    for (size_t i = 0; i < count; i++) {
        nb_schema_spend(c, 1 + texts[i].length);
        rules[i] = nb_rule_text(c->grammar, texts[i], spelling);
    }
    return nb_rule_choice(c->grammar, rules, count);
}

static nb_rule listed_contents(nb_compiler *c, const nb_shape *shape, const nb_formula *listed,
                               nb_spelling spelling) {
    nb_text *kept = nb_schema_allocate(c, listed->count, sizeof *kept);
    size_t count = 0;
    for (size_t i = 0; i < listed->count; i++)
        if (nb_string_has(c, shape, listed->texts[i]))
            kept[count++] = listed->texts[i];
    return nb_texts_rule(c, kept, count, spelling);
}

nb_rule nb_string_contents(nb_compiler *c, const nb_shape *shape, nb_spelling spelling) {
    nb_grammar *grammar = c->grammar;
    const nb_formula *listed = nb_shape_find(shape, NB_TEXTS);
    if (listed)
        return listed_contents(c, shape, listed, spelling);
    uint32_t min, max;
    if (!nb_shape_counts(shape, &min, &max))
        return NB_RULE_NOTHING;
    nb_rule rule = nb_rule_repeat(grammar, nb_rule_any_character(grammar, spelling), min, max);
    bool is_free = min == 0 && max == NB_UNBOUNDED;
    nb_rule excluded = NB_RULE_NOTHING;
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older) {
        nb_formula *atom = fact->atom;
        nb_schema_spend(c, 1);
        if (atom->kind == NB_TEXTS) {
            excluded = NB_CHOICE(grammar, excluded, nb_texts_rule(c, atom->texts, atom->count, spelling));
        } else if (atom->kind == NB_PATTERN && !fact->holds) {
            excluded = NB_CHOICE(grammar, excluded, pattern_rule(c, fact, spelling));
        } else if (atom->kind == NB_PATTERN) {
            nb_rule matches = pattern_rule(c, fact, spelling);
            rule = is_free ? matches : nb_rule_both(grammar, rule, matches);
            is_free = false;
        }
    }
    return excluded == NB_RULE_NOTHING ? rule : nb_rule_except(grammar, rule, excluded);
}

nb_rule nb_string_quoted(nb_compiler *c, nb_rule contents) {
    const nb_value_syntax *syntax = c->options.syntax;
    nb_rule quote = nb_schema_literal(c, "\"");
    if (syntax && syntax->quote) {
        nb_rule unquoted = nb_rule_text_without(c->grammar, (nb_text){syntax->quote, strlen(syntax->quote)});
        bool is_free = contents == nb_any_text(c, NB_SPELL_UTF8);
        contents = is_free ? unquoted : nb_rule_both(c->grammar, contents, unquoted);
        quote = syntax->quote_rule ? syntax->quote_rule : nb_schema_literal(c, syntax->quote);
    }
    return NB_SEQUENCE(c->grammar, quote, contents, quote);
}

/* Rules are compared by their bytes, so only a string that is compared with nothing may have every escape. */
nb_rule nb_string_rule(nb_compiler *c, const nb_shape *shape) {
    bool is_compared = false;
    for (const nb_shape *fact = shape; fact->atom; fact = fact->older)
        is_compared |= fact->atom->kind == NB_TEXTS || fact->atom->kind == NB_PATTERN;
    nb_spelling spelling = c->options.syntax || is_compared ? nb_string_spelling(c) : NB_SPELL_JSON_ANY;
    return nb_string_quoted(c, nb_string_contents(c, shape, spelling));
}
