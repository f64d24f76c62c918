#include "base/error.h"
#include "grammar/schema/compiler.h"

enum { MAX_SCHEMA_BYTES = 4 << 20, MAX_SCHEMA_DEPTH = 128, MAX_SCHEMA_VALUES = 250000 };

/* Each try may take half of the steps that are left, so that a hard schema leaves some for those after it. */
enum { MAX_STEPS = 40000000, BYTES_A_STEP = 64 };

static nb_status parse(nb_text text, yyjson_doc **document) {
    if (text.length > MAX_SCHEMA_BYTES)
        return NB_FAIL(NB_ERROR_LIMIT, "the schema has more than %d MiB", MAX_SCHEMA_BYTES >> 20);
    nb_json_fault fault;
    nb_json_bounds bounds = {MAX_SCHEMA_DEPTH, MAX_SCHEMA_VALUES};
    nb_status status =
        nb_json_read_text(text, NB_JSON_AS_PYTHON | YYJSON_READ_BIGNUM_AS_RAW, bounds, document, &fault);
    if (status == NB_ERROR_FORMAT)
        return NB_FAIL(NB_ERROR_ARGUMENT, "the schema is not JSON: %s, on line %zu", fault.cause, fault.line);
    if (status == NB_ERROR_LIMIT)
        return NB_FAIL(status, "the schema has more than %d values, or nests more than %d deep",
                       MAX_SCHEMA_VALUES, MAX_SCHEMA_DEPTH);
    return status == NB_OK ? NB_OK : NB_FAIL_MEMORY();
}

static void find_parents(nb_compiler *c, size_t value_count) {
    c->parents = nb_schema_allocate(c, value_count, sizeof *c->parents);
    for (uint32_t at = 0; at < value_count; at++) {
        yyjson_arr_iter items = yyjson_arr_iter_with(c->root + at);
        for (yyjson_val *item; (item = yyjson_arr_iter_next(&items));)
            c->parents[item - c->root] = at;
        yyjson_obj_iter keys = yyjson_obj_iter_with(c->root + at);
        for (yyjson_val *key; (key = yyjson_obj_iter_next(&keys));)
            c->parents[key - c->root] = c->parents[key + 1 - c->root] = at;
    }
}

static nb_status run(nb_compiler *c, size_t value_count, nb_rule *rule) {
    if (setjmp(c->exit))
        return c->status;
    for (size_t i = 0; i < NB_COUNT(c->whole_types); i++)
        c->whole_types[i] = (nb_shape){.type = 1 << i, .checked = true};
    c->anything = nb_formula_new(c, (nb_formula){.kind = NB_ALL});
    c->nothing = nb_formula_new(c, (nb_formula){.kind = NB_ANY});
    c->anything->negation = c->nothing;
    c->nothing->negation = c->anything;
    c->any_string = nb_formula_type(c, NB_TYPE_STRING);
    c->schemas = nb_schema_allocate(c, value_count, sizeof(nb_formula *));
    c->bases = nb_schema_allocate(c, value_count, sizeof(char *));
    find_parents(c, value_count);
    nb_schema_index(c);
    *rule = nb_root_rule(c);
    nb_schema_spend(c, 0);
    if (*rule == NB_RULE_NOTHING)
        nb_schema_fail(c, NB_ERROR_ARGUMENT, NULL,
                       c->options.object_only ? "allows no object that can be generated"
                                              : "allows no value that can be generated");
    return NB_OK;
}

static nb_status compile(nb_grammar *grammar, yyjson_doc *document, nb_schema_options options,
                         bool simplifies, nb_rule *rule) {
    nb_compiler compiler = {.grammar = grammar,
                            .options = options,
                            .simplifies = simplifies,
                            .max_steps = (MAX_STEPS - NB_MIN(*options.work, MAX_STEPS)) / 2,
                            .root = yyjson_doc_get_root(document)};
    nb_status status = run(&compiler, yyjson_doc_get_val_count(document), rule);
    *options.work += compiler.steps + compiler.arena.bytes / BYTES_A_STEP;
    nb_arena_free(&compiler.arena);
    nb_buffer_free(&compiler.stack);
    return status;
}

nb_status nb_schema_compile(nb_grammar *grammar, nb_text text, nb_schema_options options, nb_rule *rule) {
    *rule = NB_RULE_NOTHING;
    uint64_t own_work = 0;
    options.work = options.work ? options.work : &own_work;
    yyjson_doc *document = NULL;
    NB_TRY(parse(text, &document));
    nb_status status = compile(grammar, document, options, false, rule);
    if (status == NB_ERROR_LIMIT && options.lenient)
        status = compile(grammar, document, options, true, rule);
    yyjson_doc_free(document);
    return status;
}
