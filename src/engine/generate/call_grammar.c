#include "engine/generate/call_grammar.h"

#include "base/error.h"
#include "format/json.h"
#include "grammar/schema/schema.h"
#include "text/unicode.h"

typedef struct builder {
    nb_grammar *grammar;
    nb_call_spec *spec;
    nb_arena *arena;
    nb_rule *arguments; /* for each tool */
    nb_rule *choices;   /* room for as many */
    nb_callable *tool;  /* whose schema is being compiled */
    bool lacks_memory;
} builder;

/* ---- Calls ---- */

/* The pattern has no name in it. An id in it is that of call `index`. */
static nb_rule spell(const builder *job, nb_symbols pattern, size_t index) {
    nb_rule rule = NB_RULE_EMPTY;
    for (size_t i = pattern.count; i--;) {
        nb_symbol symbol = pattern.data[i];
        char text[NB_CALL_ID_LENGTH + 1] = {(char)symbol};
        if (symbol == NB_SYMBOL_ID)
            nb_call_id(job->spec, index, text);
        nb_rule first = symbol >= NB_SYMBOL_TOKEN ? nb_rule_token(job->grammar, symbol - NB_SYMBOL_TOKEN)
                                                  : nb_rule_literal(job->grammar, text);
        rule = NB_SEQUENCE(job->grammar, first, rule);
    }
    return rule;
}

static size_t place_of(nb_symbols pattern, nb_symbol symbol) {
    size_t place = 0;
    while (place < pattern.count && pattern.data[place] != symbol)
        place++;
    return place;
}

/* A pattern that leads to the arguments of call `index`, and those. An id before the name is the last call's.
 */
static nb_rule call(const builder *job, nb_symbols pattern, size_t index) {
    const nb_call_spec *spec = job->spec;
    pattern.count -= spec->overlap;
    size_t name = place_of(pattern, NB_SYMBOL_NAME);
    nb_rule before = spell(job, (nb_symbols){pattern.data, name}, index - 1);
    nb_rule after = spell(job, nb_symbols_from(pattern, name + 1), index);
    for (size_t i = 0; i < spec->tool_count; i++)
        job->choices[i] =
            NB_SEQUENCE(job->grammar, nb_rule_text(job->grammar, spec->tools[i].name, NB_SPELL_UTF8), after,
                        job->arguments[i]);
    return NB_SEQUENCE(job->grammar, before, nb_rule_choice(job->grammar, job->choices, spec->tool_count));
}

/* Where the model writes ids, it is held to ours, so each call has a rule of its own. Left to itself it
 * would repeat them. */
static nb_rule after_first_call(const builder *job, bool single_call) {
    const nb_call_spec *spec = job->spec;
    nb_grammar *grammar = job->grammar;
    if (single_call || !spec->next.count)
        return spell(job, spec->last, 0);
    if (place_of(spec->next, NB_SYMBOL_ID) == spec->next.count)
        return NB_SEQUENCE(grammar, nb_rule_repeat(grammar, call(job, spec->next, 1), 0, NB_MAX_CALLS - 1),
                           spell(job, spec->last, 0));
    nb_rule rest = spell(job, spec->last, NB_MAX_CALLS - 1);
    for (size_t index = NB_MAX_CALLS - 1; index > 0; index--)
        rest = NB_CHOICE(grammar, spell(job, spec->last, index - 1),
                         NB_SEQUENCE(grammar, call(job, spec->next, index), rest));
    return rest;
}

/* ---- Arguments ---- */

static void note_parameter(void *user, nb_text key, unsigned types) {
    builder *job = user;
    nb_parameter *parameter = nb_arena_array(job->arena, 1, sizeof *parameter);
    const char *copy = key.data ? nb_arena_string(job->arena, key.data, key.length) : NULL;
    if (!parameter || (key.data && !copy)) {
        job->lacks_memory = true;
        return;
    }
    *parameter = (nb_parameter){job->tool->parameters, {copy, key.length}, types};
    job->tool->parameters = parameter;
}

/* Whether a schema says at most that the arguments are an object. */
static bool names_nothing(yyjson_val *schema) {
    yyjson_obj_iter members = yyjson_obj_iter_with(schema);
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&members));) {
        yyjson_val *value = yyjson_obj_iter_get_val(key);
        bool is_idle =
            nb_text_is_word_of(nb_json_string(key), " title description $schema ") ||
            (yyjson_equals_str(key, "type") && yyjson_equals_str(value, "object")) ||
            (yyjson_equals_str(key, "required") && yyjson_is_arr(value) && !yyjson_arr_size(value));
        if (!is_idle)
            return false;
    }
    return true;
}

/* Clients write {} or {"type": "object"} for a tool that takes nothing, and a model would invent arguments.
 */
static nb_status find_schema(const nb_tool *tool, nb_text *schema) {
    yyjson_doc *document = NULL;
    if (tool->parameters.length)
        NB_TRY(nb_json_parse("a tool's parameters", tool->parameters, &document));
    bool takes_nothing = names_nothing(yyjson_doc_get_root(document));
    *schema = takes_nothing ? nb_text_of("{\"properties\": {}}") : tool->parameters;
    yyjson_doc_free(document);
    return NB_OK;
}

static nb_status compile_tools(builder *job, const nb_tool *tools) {
    nb_call_spec *spec = job->spec;
    nb_value_words words = spec->words;
    nb_object_syntax xml = {.close = NB_XML_CLOSE,
                            .before_key = NB_XML_KEY_OPEN,
                            .colon = NB_XML_KEY_CLOSE,
                            .after_value = NB_XML_VALUE_CLOSE "\n",
                            .bare_keys = true,
                            .raw_string_end = NB_XML_VALUE_CLOSE,
                            .true_word = words.true_word,
                            .false_word = words.false_word,
                            .null_word = words.null_word};
    nb_value_syntax syntax = {.object = {.open = "{", .close = "}", .comma = ", ", .colon = ": "}};
    uint64_t work = 0;
    nb_schema_options options = {
        .syntax = &syntax, .work = &work, .object_only = true, .closed = true, .user = job};
    if (spec->format->syntax == NB_ARGUMENTS_XML) {
        syntax.top = &xml;
        options.on_member = note_parameter;
    } else if (spec->format->syntax == NB_ARGUMENTS_GEMMA) {
        syntax = (nb_value_syntax){.object = {.open = "{",
                                              .close = "}",
                                              .comma = ",",
                                              .colon = ":",
                                              .bare_keys = true,
                                              .null_word = words.null_word},
                                   .quote = NB_GEMMA_QUOTE,
                                   .quote_rule = spell(job, spec->string_end, 0),
                                   .sorted_keys = true};
    }
    for (size_t i = 0; i < spec->tool_count; i++) {
        nb_text schema;
        NB_TRY(find_schema(&tools[i], &schema));
        job->tool = &spec->tools[i];
        options.lenient = !tools[i].strict;
        nb_status status = nb_schema_compile(job->grammar, schema, options, &job->arguments[i]);
        if (status != NB_OK) {
            nb_prefix_error("the parameters of the tool '%.*s'", NB_QUOTED(tools[i].name));
            return status;
        }
    }
    return job->lacks_memory ? NB_FAIL_MEMORY() : NB_OK;
}

nb_status nb_rule_calls(nb_grammar *grammar, nb_call_spec *spec, const nb_tool *tools, bool single_call,
                        nb_arena *arena, nb_rule *rule) {
    builder job = {.grammar = grammar,
                   .spec = spec,
                   .arena = arena,
                   .arguments = nb_arena_array(arena, spec->tool_count, sizeof(nb_rule)),
                   .choices = nb_arena_array(arena, spec->tool_count, sizeof(nb_rule))};
    if (!job.arguments || !job.choices)
        return NB_ERROR_MEMORY;
    NB_TRY(compile_tools(&job, tools));
    nb_rule first = NB_RULE_NOTHING;
    for (size_t i = 0; i < spec->opening_count; i++)
        first = NB_CHOICE(grammar, first, call(&job, spec->openings[i].pattern, 0));
    *rule = NB_SEQUENCE(grammar, first, after_first_call(&job, single_call));
    return nb_grammar_status(grammar);
}
