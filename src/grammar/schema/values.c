/* Writes terms as rules. */
#include "grammar/schema/compiler.h"

enum { MAX_INDENT = 40, MAX_WRITING_DEPTH = 16 };

const nb_object_syntax *nb_inner_syntax(const nb_compiler *c) {
    static const nb_object_syntax json = {.open = "{", .close = "}", .comma = ",", .colon = ":"};
    return c->options.syntax ? &c->options.syntax->object : &json;
}

nb_rule nb_schema_literal(nb_compiler *c, const char *text) {
    return text ? nb_rule_literal(c->grammar, text) : NB_RULE_EMPTY;
}

nb_rule nb_schema_regex(nb_compiler *c, const char *pattern) {
    nb_rule rule = NB_RULE_NOTHING;
    nb_text text = {pattern, strlen(pattern)};
    nb_status status = nb_schema_pattern(c, text, NB_REGEX_WHOLE, NB_SPELL_UTF8, &rule);
    if (status != NB_OK)
        nb_schema_fail(c, status, NULL, NULL);
    return rule;
}

/* A space, or a new line and its indent. Any more, and a model that wants to say something else pads. */
nb_rule nb_schema_whitespace(nb_compiler *c) {
    nb_grammar *grammar = c->grammar;
    if (c->options.syntax)
        return NB_RULE_EMPTY;
    nb_rule space = nb_rule_literal(grammar, " ");
    nb_rule blank = NB_CHOICE(grammar, space, nb_rule_literal(grammar, "\t"));
    nb_rule line =
        NB_SEQUENCE(grammar, nb_rule_literal(grammar, "\n"), nb_rule_repeat(grammar, blank, 0, MAX_INDENT));
    return NB_CHOICE(grammar, NB_RULE_EMPTY, space, line);
}

static nb_rule word_rule(nb_compiler *c, const nb_object_syntax *holder, unsigned type) {
    if (type == NB_TYPE_NULL)
        return nb_schema_literal(c, holder->null_word ? holder->null_word : "null");
    if (type == NB_TYPE_TRUE)
        return nb_schema_literal(c, holder->true_word ? holder->true_word : "true");
    return nb_schema_literal(c, holder->false_word ? holder->false_word : "false");
}

/* ---- Raw strings ---- */

static void note_types(nb_compiler *c, nb_text key, const nb_term *term) {
    nb_member_types noted = {.key = key};
    for (size_t i = 0; i < term->shape_count; i++)
        noted.types |= term->shapes[i]->type;
    NB_APPEND(c, c->member_types, c->member_type_count, noted);
}

/* A reader knows the key, but not which shape the object has. One shape may name a key that another does not.
 */
static unsigned types_of(nb_compiler *c, nb_text key) {
    unsigned types = 0;
    nb_schema_spend(c, c->member_type_count);
    for (size_t i = 0; i < c->member_type_count; i++) {
        nb_text other = c->member_types[i].key;
        bool are_named = key.data && other.data;
        if (are_named ? nb_compare_texts(&key, &other) == 0 : c->has_several_tops || key.data == other.data)
            types |= c->member_types[i].types;
    }
    return types;
}

/* The texts that a reader would take for a value of one of these types. */
static nb_rule lookalikes(nb_compiler *c, const nb_object_syntax *holder, unsigned types) {
    nb_rule rules[6];
    size_t count = 0;
    if (types & NB_TYPE_NULL)
        rules[count++] = word_rule(c, holder, NB_TYPE_NULL);
    if (types & NB_TYPE_BOOLEAN)
        rules[count++] =
            NB_CHOICE(c->grammar, word_rule(c, holder, NB_TYPE_TRUE), word_rule(c, holder, NB_TYPE_FALSE));
    if (types & NB_TYPE_NUMBER)
        rules[count++] = nb_schema_regex(c, "-?(0|[1-9][0-9]*)(\\.[0-9]+)?([eE][+-]?[0-9]+)?");
    if (types & NB_TYPE_ARRAY)
        rules[count++] = NB_SEQUENCE(c->grammar, nb_schema_literal(c, "["), nb_any_text(c, NB_SPELL_UTF8));
    if (types & NB_TYPE_OBJECT)
        rules[count++] = NB_SEQUENCE(c->grammar, nb_schema_literal(c, "{"), nb_any_text(c, NB_SPELL_UTF8));
    return nb_rule_choice(c->grammar, rules, count);
}

static nb_rule raw_string_rule(nb_compiler *c, const nb_shape *shape, const nb_object_syntax *holder,
                               nb_text key) {
    nb_rule contents = nb_string_contents(c, shape, NB_SPELL_UTF8);
    nb_rule rule =
        nb_rule_text_without(c->grammar, (nb_text){holder->raw_string_end, strlen(holder->raw_string_end)});
    if (contents != nb_any_text(c, NB_SPELL_UTF8))
        rule = nb_rule_both(c->grammar, contents, rule);
    nb_rule excluded = lookalikes(c, holder, types_of(c, key));
    return excluded == NB_RULE_NOTHING ? rule : nb_rule_except(c->grammar, rule, excluded);
}

/* ---- Terms ---- */

/* `syntax` is that of the shapes which are objects. */
static nb_rule shapes_rule(nb_compiler *c, const nb_term *term, const nb_object_syntax *syntax,
                           const nb_object_syntax *holder, nb_text key) {
    nb_rule *rules = nb_schema_allocate(c, term->shape_count, sizeof *rules);
    for (size_t i = 0; i < term->shape_count; i++) {
        const nb_shape *shape = term->shapes[i];
        nb_schema_spend(c, 10);
        if (shape->type == NB_TYPE_OBJECT)
            rules[i] = nb_object_rule(c, shape, syntax);
        else if (shape->type == NB_TYPE_ARRAY)
            rules[i] = nb_array_rule(c, shape);
        else if (shape->type == NB_TYPE_STRING)
            rules[i] =
                holder->raw_string_end ? raw_string_rule(c, shape, holder, key) : nb_string_rule(c, shape);
        else if (shape->type == NB_TYPE_NUMBER)
            rules[i] = nb_number_rule(c, shape);
        else
            rules[i] = word_rule(c, holder, shape->type);
    }
    return nb_rule_choice(c->grammar, rules, term->shape_count);
}

static void write_term(nb_compiler *c, nb_term *term) {
    term->writing = NB_WRITING;
    c->writing_depth++;
    nb_rule rule = shapes_rule(c, term, nb_inner_syntax(c), nb_inner_syntax(c), (nb_text){0});
    c->writing_depth--;
    if (term->is_declared)
        nb_rule_define(c->grammar, term->rule, rule);
    else
        term->rule = rule;
    term->writing = NB_WRITTEN;
}

/* A term inside itself is declared. So is one that is nested deep, which is written once the stack is short.
 */
nb_rule nb_value_rule(nb_compiler *c, nb_term *term, const nb_object_syntax *holder, nb_text key) {
    if (!nb_term_solve(c, term)->shape_count)
        return NB_RULE_NOTHING;
    if (holder->raw_string_end)
        note_types(c, key, term);
    if (holder != nb_inner_syntax(c))
        return shapes_rule(c, term, nb_inner_syntax(c), holder, key);
    if (term->writing == NB_WRITTEN || term->is_declared)
        return term->rule;
    if (term->writing == NB_UNWRITTEN && c->writing_depth < MAX_WRITING_DEPTH) {
        write_term(c, term);
        return term->rule;
    }
    if (term->writing == NB_UNWRITTEN)
        NB_APPEND(c, c->postponed, c->postponed_count, term);
    term->is_declared = true;
    return term->rule = nb_rule_declare(c->grammar);
}

static nb_rule top_rule(nb_compiler *c, nb_term *term, const nb_object_syntax *top) {
    c->has_several_tops = nb_term_solve(c, term)->shape_count > 1;
    nb_rule rule = shapes_rule(c, term, top, nb_inner_syntax(c), (nb_text){0});
    if (!top->raw_string_end)
        return rule;
    /* Only now are each key's types all known. */
    size_t count = c->member_type_count;
    rule = shapes_rule(c, term, top, nb_inner_syntax(c), (nb_text){0});
    for (size_t i = 0; i < count && c->options.on_member; i++) {
        nb_member_types member = c->member_types[i];
        c->options.on_member(c->options.user, member.key,
                             member.key.data ? types_of(c, member.key) : member.types);
    }
    return rule;
}

nb_rule nb_root_rule(nb_compiler *c) {
    nb_term *term = &c->any_value;
    if (c->options.object_only)
        term = nb_term_and(c, term, nb_formula_type(c, NB_TYPE_OBJECT));
    term = nb_term_and(c, term, nb_formula_of(c, c->root));
    const nb_object_syntax *top = c->options.syntax ? c->options.syntax->top : NULL;
    nb_rule rule = top ? top_rule(c, term, top) : nb_value_rule(c, term, nb_inner_syntax(c), (nb_text){0});
    while (c->postponed_count)
        write_term(c, c->postponed[--c->postponed_count]);
    return rule;
}
