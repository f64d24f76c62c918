/* Reads the keywords of one schema as a formula. Its subschemas are read when they are needed. */
#include "base/error.h"
#include "grammar/schema/compiler.h"
#include "grammar/schema/digits.h"

#include <math.h>

/* One keyword of one schema. */
typedef struct keyword {
    yyjson_val *schema, *value;
    unsigned types; /* of the values that it says something of */
} keyword;

static nb_formula *malformed(nb_compiler *c, yyjson_val *value, const char *reason) {
    return nb_formula_refusal(c, NB_ERROR_ARGUMENT, value, reason);
}

static nb_formula *new_list(nb_compiler *c, nb_formula_kind kind, yyjson_val *source) {
    return nb_formula_new(c, (nb_formula){.kind = kind, .source = source});
}

static nb_formula *new_atom(nb_compiler *c, nb_formula_kind kind, keyword at) {
    return nb_formula_new(c, (nb_formula){.kind = kind, .types = at.types, .source = at.value});
}

static yyjson_val *sibling(const nb_compiler *c, keyword at, const char *name, int since) {
    return nb_schema_draft_is(c, since, 2020) ? nb_json_get(at.schema, name) : NULL;
}

/* ---- Any type ---- */

static nb_formula *read_type(nb_compiler *c, keyword at) {
    static const struct {
        const char *name;
        unsigned types;
    } known[] = {{"null", NB_TYPE_NULL},
                 {"boolean", NB_TYPE_BOOLEAN},
                 {"number", NB_TYPE_NUMBER},
                 {"string", NB_TYPE_STRING},
                 {"array", NB_TYPE_ARRAY},
                 {"object", NB_TYPE_OBJECT},
                 {"integer", 0}};
    bool is_list = yyjson_is_arr(at.value);
    yyjson_val *names = is_list ? at.value + 1 : at.value;
    unsigned types = 0;
    bool has_integers = false;
    for (size_t i = 0; i < (is_list ? yyjson_arr_size(at.value) : 1); i++) {
        size_t row = 0;
        while (row < NB_COUNT(known) && !yyjson_equals_str(names + i, known[row].name))
            row++;
        if (row == NB_COUNT(known))
            return malformed(c, at.value, "must be null, boolean, integer, number, string, array or object");
        types |= known[row].types;
        has_integers |= !known[row].types;
    }
    if (!has_integers || types & NB_TYPE_NUMBER)
        return nb_formula_type(c, types);
    at.types = NB_TYPE_NUMBER;
    return NB_FORMULA(c, NB_ALL, nb_formula_type(c, types | NB_TYPE_NUMBER), new_atom(c, NB_INTEGER, at));
}

static nb_formula *read_const(nb_compiler *c, keyword at) {
    return nb_formula_enum(c, at.value, 1);
}

static nb_formula *read_enum(nb_compiler *c, keyword at) {
    if (!yyjson_is_arr(at.value))
        return malformed(c, at.value, "must be a list");
    return nb_formula_enum(c, at.value + 1, yyjson_arr_size(at.value));
}

static nb_formula *read_reference(nb_compiler *c, keyword at) {
    yyjson_val *target = nb_schema_resolve(c, at.value);
    if (!target)
        return malformed(c, at.value,
                         "names nothing in this schema, and no other is fetched; copy it to $defs");
    nb_formula *reference = new_atom(c, NB_REFERENCE, at);
    reference->child = nb_formula_of(c, target);
    return reference;
}

/* With one resource there is one scope, and so it is a plain reference. */
static nb_formula *read_dynamic_reference(nb_compiler *c, keyword at) {
    if (!c->has_inner_ids)
        return read_reference(c, at);
    return nb_formula_refusal(c, NB_ERROR_UNSUPPORTED, at.value,
                              "cannot be enforced where a subschema has an $id; use $ref");
}

static nb_formula *read_list(nb_compiler *c, nb_formula_kind kind, yyjson_val *schemas) {
    if (!yyjson_is_arr(schemas))
        return malformed(c, schemas, "must be a list of schemas");
    nb_formula *list = new_list(c, kind, schemas);
    yyjson_arr_iter items = yyjson_arr_iter_with(schemas);
    for (yyjson_val *item; (item = yyjson_arr_iter_next(&items));)
        nb_formula_add(c, list, nb_formula_of(c, item));
    return list;
}

static nb_formula *read_all_of(nb_compiler *c, keyword at) {
    return read_list(c, NB_ALL, at.value);
}

static nb_formula *read_any_of(nb_compiler *c, keyword at) {
    return read_list(c, NB_ANY, at.value);
}

static nb_formula *read_one_of(nb_compiler *c, keyword at) {
    return read_list(c, c->simplifies ? NB_ANY : NB_ONE, at.value);
}

static nb_formula *read_not(nb_compiler *c, keyword at) {
    return nb_formula_not(c, nb_formula_of(c, at.value));
}

static nb_formula *conditional(nb_compiler *c, yyjson_val *source, nb_formula *condition, nb_formula *then,
                               nb_formula *otherwise) {
    nb_formula *cases = NB_FORMULA(c, NB_ANY, NB_FORMULA(c, NB_ALL, condition, then),
                                   NB_FORMULA(c, NB_ALL, nb_formula_not(c, condition), otherwise));
    cases->source = source;
    return cases;
}

static nb_formula *read_if(nb_compiler *c, keyword at) {
    yyjson_val *then = nb_json_get(at.schema, "then"), *otherwise = nb_json_get(at.schema, "else");
    if (!then && !otherwise)
        return c->anything;
    return conditional(c, at.value, nb_formula_of(c, at.value), then ? nb_formula_of(c, then) : c->anything,
                       otherwise ? nb_formula_of(c, otherwise) : c->anything);
}

/* ---- Numbers, counts and strings ---- */

static nb_formula *read_bound(nb_compiler *c, keyword at, bool is_upper, bool is_exclusive) {
    bool is_rounded = yyjson_is_raw(at.value); /* perhaps outwards, so the limit itself is left out */
    if (!(yyjson_is_num(at.value) || is_rounded) || isnan(nb_number_of(at.value)))
        return malformed(c, at.value, "must be a number");
    nb_formula *bound = nb_formula_bound(c, at.types, nb_number_of(at.value), is_upper);
    bound->is_exclusive = is_exclusive || is_rounded;
    return bound;
}

static nb_formula *read_least(nb_compiler *c, keyword at) {
    return read_bound(c, at, false, false);
}

static nb_formula *read_most(nb_compiler *c, keyword at) {
    return read_bound(c, at, true, false);
}

/* In draft 4 and OpenAPI 3.0, the exclusive keywords are booleans that change these. */
static nb_formula *read_minimum(nb_compiler *c, keyword at) {
    return read_bound(c, at, false, yyjson_is_true(nb_json_get(at.schema, "exclusiveMinimum")));
}

static nb_formula *read_maximum(nb_compiler *c, keyword at) {
    return read_bound(c, at, true, yyjson_is_true(nb_json_get(at.schema, "exclusiveMaximum")));
}

static nb_formula *read_above(nb_compiler *c, keyword at) {
    return yyjson_is_bool(at.value) ? c->anything : read_bound(c, at, false, true);
}

static nb_formula *read_below(nb_compiler *c, keyword at) {
    return yyjson_is_bool(at.value) ? c->anything : read_bound(c, at, true, true);
}

static nb_formula *read_multiple(nb_compiler *c, keyword at) {
    double value = yyjson_get_num(at.value);
    if (!(value > 0) || isinf(value))
        return malformed(c, at.value, "must be a number above 0");
    nb_formula *multiple = new_atom(c, NB_MULTIPLE, at);
    if (nb_split_divisor(value, &multiple->divisor, &multiple->decimals))
        return multiple;
    return nb_formula_refusal(c, NB_ERROR_UNSUPPORTED, at.value,
                              "cannot be enforced with so many digits; use a rounder number, or an enum");
}

/* `source` is the pattern, or a value whose key is. */
static nb_formula *pattern(nb_compiler *c, nb_text text, yyjson_val *source) {
    nb_status status = nb_schema_pattern(c, text, NB_REGEX_SEARCH, nb_string_spelling(c), &(nb_rule){0});
    if (status == NB_OK)
        return nb_formula_new(
            c, (nb_formula){.kind = NB_PATTERN, .types = NB_TYPE_STRING, .source = source, .pattern = text});
    const char *reason = nb_arena_format(&c->arena, "is refused: %s", nb_error_message());
    if (!reason)
        nb_schema_fail(c, NB_ERROR_MEMORY, NULL, NULL);
    return nb_formula_refusal(c, status, source, reason);
}

static nb_formula *read_pattern(nb_compiler *c, keyword at) {
    if (!yyjson_is_str(at.value))
        return malformed(c, at.value, "must be a string");
    return pattern(c, nb_json_string(at.value), at.value);
}

static nb_formula *read_format(nb_compiler *c, keyword at) {
    return nb_schema_format(c, at.value);
}

/* ---- Arrays ---- */

static nb_formula *read_prefix(nb_compiler *c, keyword at) {
    nb_formula *all = read_list(c, NB_ALL, at.value);
    for (uint32_t i = 0; i < all->count; i++)
        all->parts[i] = nb_formula_items(c, i, i + 1, all->parts[i]);
    return all;
}

static nb_formula *items_after(nb_compiler *c, yyjson_val *prefix, yyjson_val *schema) {
    return nb_formula_items(c, yyjson_arr_size(prefix), NB_UNBOUNDED, nb_formula_of(c, schema));
}

static nb_formula *read_items(nb_compiler *c, keyword at) {
    if (yyjson_is_arr(at.value))
        return read_prefix(c, at);
    return items_after(c, sibling(c, at, "prefixItems", 2020), at.value);
}

static nb_formula *read_additional_items(nb_compiler *c, keyword at) {
    yyjson_val *prefix = nb_json_get(at.schema, "items");
    return yyjson_is_arr(prefix) ? items_after(c, prefix, at.value) : c->anything;
}

static nb_formula *contains(nb_compiler *c, keyword at, double count) {
    nb_formula *atom = new_atom(c, NB_CONTAINS, at);
    atom->child = nb_formula_of(c, at.value);
    atom->first = (uint32_t)fmin(count, NB_UNBOUNDED - 1);
    return count > 0 ? atom : c->anything;
}

static nb_formula *read_contains(nb_compiler *c, keyword at) {
    yyjson_val *min = sibling(c, at, "minContains", 2019), *max = sibling(c, at, "maxContains", 2019);
    if ((min && !yyjson_is_num(min)) || (max && !yyjson_is_num(max)))
        return malformed(c, min && !yyjson_is_num(min) ? min : max, "must be a number");
    nb_formula *enough = contains(c, at, min ? ceil(yyjson_get_num(min)) : 1);
    if (!max)
        return enough;
    nb_formula *too_many = NB_FORMULA(c, NB_ALL, nb_formula_type(c, NB_TYPE_ARRAY),
                                      contains(c, at, floor(yyjson_get_num(max)) + 1));
    return NB_FORMULA(c, NB_ALL, enough, nb_formula_not(c, too_many));
}

static nb_formula *read_unique(nb_compiler *c, keyword at) {
    if (!yyjson_is_bool(at.value))
        return malformed(c, at.value, "must be true or false");
    return yyjson_get_bool(at.value) ? new_atom(c, NB_UNIQUE, at) : c->anything;
}

/* ---- Objects ---- */

static nb_formula *read_required(nb_compiler *c, keyword at) {
    static const char reason[] = "must be a list of names, beside \"properties\"";
    if (!yyjson_is_arr(at.value))
        return malformed(c, at.value, reason);
    nb_formula *all = new_list(c, NB_ALL, at.value);
    yyjson_arr_iter names = yyjson_arr_iter_with(at.value);
    for (yyjson_val *name; (name = yyjson_arr_iter_next(&names));) {
        if (!yyjson_is_str(name))
            return malformed(c, at.value, reason);
        nb_formula_add(c, all, nb_formula_required(c, nb_json_string(name)));
    }
    return all;
}

/* All that `read` makes of the keyword's members. A member's value follows its key. */
static nb_formula *read_map(nb_compiler *c, keyword at, nb_formula *(*read)(nb_compiler *, yyjson_val *key)) {
    if (!yyjson_is_obj(at.value))
        return malformed(c, at.value, "must be an object");
    nb_formula *all = new_list(c, NB_ALL, at.value);
    yyjson_obj_iter keys = yyjson_obj_iter_with(at.value);
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&keys));)
        nb_formula_add(c, all, read(c, key));
    return all;
}

static nb_formula *read_property(nb_compiler *c, yyjson_val *key) {
    return nb_formula_property(c, nb_json_string(key), nb_formula_of(c, key + 1));
}

static nb_formula *read_properties(nb_compiler *c, keyword at) {
    nb_formula *all = read_map(c, at, read_property);
    if (c->options.closed && all->kind == NB_ALL && (all->count || at.schema == c->root))
        nb_formula_add(c, all, new_atom(c, NB_LISTED, at));
    return all;
}

static nb_formula *read_pattern_property(nb_compiler *c, yyjson_val *key) {
    nb_formula *keys = pattern(c, nb_json_string(key), key + 1);
    return keys->kind == NB_REFUSED ? keys : nb_formula_members(c, keys, NULL, nb_formula_of(c, key + 1));
}

static nb_formula *read_pattern_properties(nb_compiler *c, keyword at) {
    return read_map(c, at, read_pattern_property);
}

/* The keys that some schemas have a property or a pattern for. */
typedef struct covered_keys {
    nb_text *names;
    size_t name_count;
    nb_formula *patterns;
} covered_keys;

static void cover(nb_compiler *c, yyjson_val *schema, covered_keys *covered) {
    yyjson_obj_iter keys = yyjson_obj_iter_with(nb_json_get(schema, "properties"));
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&keys));)
        NB_APPEND(c, covered->names, covered->name_count, nb_json_string(key));
    keys = yyjson_obj_iter_with(nb_json_get(schema, "patternProperties"));
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&keys));) {
        if (!covered->patterns)
            covered->patterns = new_list(c, NB_ANY, NULL);
        nb_formula_add(c, covered->patterns, pattern(c, nb_json_string(key), key + 1));
    }
}

static nb_formula *other_members(nb_compiler *c, keyword at, covered_keys covered) {
    nb_formula *keys = covered.patterns ? nb_formula_not(c, covered.patterns) : c->anything;
    nb_formula *names = nb_formula_texts(c, covered.names, covered.name_count);
    nb_formula *members = nb_formula_members(c, keys, names, nb_formula_of(c, at.value));
    members->source = at.value;
    return members;
}

static nb_formula *read_additional_properties(nb_compiler *c, keyword at) {
    covered_keys covered = {0};
    cover(c, at.schema, &covered);
    return other_members(c, at, covered);
}

static nb_formula *read_property_names(nb_compiler *c, keyword at) {
    return nb_formula_members(c, read_not(c, at), NULL, c->nothing);
}

static nb_formula *read_dependency(nb_compiler *c, yyjson_val *key) {
    nb_formula *present = NB_FORMULA(c, NB_ALL, nb_formula_type(c, NB_TYPE_OBJECT),
                                     nb_formula_required(c, nb_json_string(key)));
    yyjson_val *value = key + 1;
    nb_formula *then =
        yyjson_is_arr(value) ? read_required(c, (keyword){.value = value}) : nb_formula_of(c, value);
    return conditional(c, nb_schema_parent(c, value), present, then, c->anything);
}

static nb_formula *read_dependencies(nb_compiler *c, keyword at) {
    return read_map(c, at, read_dependency);
}

/* OpenAPI's. Its property must be there, though Pydantic does not list it as required if it has a default. */
static nb_formula *read_discriminator(nb_compiler *c, keyword at) {
    yyjson_val *name = nb_json_get(at.value, "propertyName");
    bool has_branches = nb_json_get(at.schema, "oneOf") || nb_json_get(at.schema, "anyOf");
    return yyjson_is_str(name) && has_branches ? nb_formula_required(c, nb_json_string(name)) : c->anything;
}

/* ---- What no other keyword has evaluated ---- */

enum { MAX_MERGED_SCHEMAS = 64 };

/* Lists the schema and those that allOf and $ref merge into it, and gives their count. It gives 0 if what
 * they evaluate depends on the value. */
static size_t list_merged(nb_compiler *c, keyword at, yyjson_val **schemas) {
    static const char *const branching[] = {
        "anyOf", "oneOf", "if", "contains", "dependentSchemas", "$dynamicRef", "$recursiveRef"};
    size_t count = 0;
    schemas[count++] = at.schema;
    for (size_t i = 0; i < count; i++) {
        nb_schema_spend(c, 4 * yyjson_obj_size(schemas[i]));
        for (size_t j = 0; j < NB_COUNT(branching); j++)
            if (nb_json_get(schemas[i], branching[j]))
                return 0;
        yyjson_val *all_of = nb_json_get(schemas[i], "allOf");
        if (count + yyjson_arr_size(all_of) >= MAX_MERGED_SCHEMAS)
            return 0;
        for (size_t j = 0; j < yyjson_arr_size(all_of); j++)
            schemas[count++] = yyjson_arr_get(all_of, j);
        yyjson_val *target = nb_schema_resolve(c, nb_json_get(schemas[i], "$ref"));
        if (target)
            schemas[count++] = target;
    }
    return count;
}

static nb_formula *read_unevaluated(nb_compiler *c, keyword at) {
    if (nb_formula_of(c, at.value) == c->anything)
        return c->anything;
    yyjson_val *schemas[MAX_MERGED_SCHEMAS];
    size_t count = list_merged(c, at, schemas);
    if (!count)
        return nb_formula_refusal(c, NB_ERROR_UNSUPPORTED, at.value,
                                  "cannot be enforced beside anyOf, oneOf, if, contains or dependentSchemas; "
                                  "use additionalProperties or items in each branch");
    covered_keys covered = {0};
    yyjson_val *longest = NULL;
    for (size_t i = 0; i < count; i++) {
        if (i && nb_json_get(schemas[i], yyjson_get_str(at.value - 1)))
            return c->anything;
        if (at.types == NB_TYPE_OBJECT) {
            if (nb_json_get(schemas[i], "additionalProperties"))
                return c->anything;
            cover(c, schemas[i], &covered);
            continue;
        }
        yyjson_val *items = nb_json_get(schemas[i], "items");
        if (items && (!yyjson_is_arr(items) || nb_json_get(schemas[i], "additionalItems")))
            return c->anything;
        yyjson_val *prefix = items ? items : sibling(c, (keyword){.schema = schemas[i]}, "prefixItems", 2020);
        longest = yyjson_arr_size(prefix) > yyjson_arr_size(longest) ? prefix : longest;
    }
    return at.types == NB_TYPE_OBJECT ? other_members(c, at, covered) : items_after(c, longest, at.value);
}

/* ---- Schemas ---- */

/* The order in which a schema's keywords apply. Those that rule out most come first, so that fewer shapes
 * are multiplied. Within a stage the schema's own order holds, which becomes the order of the keys. */
typedef enum stage { TYPES, LIMITS, STRUCTURE, OTHERS, CONDITIONS, STAGE_COUNT } stage;

static const struct keyword_row {
    const char *name;
    nb_formula *(*read)(nb_compiler *, keyword);
    unsigned types;
    stage stage;
    int since, until; /* drafts */
} keywords[] = {
    {"type", read_type, NB_TYPE_ANY, TYPES, 4, 2020},
    {"enum", read_enum, NB_TYPE_ANY, TYPES, 4, 2020},
    {"const", read_const, NB_TYPE_ANY, TYPES, 6, 2020},
    {"minimum", read_minimum, NB_TYPE_NUMBER, LIMITS, 4, 2020},
    {"maximum", read_maximum, NB_TYPE_NUMBER, LIMITS, 4, 2020},
    {"exclusiveMinimum", read_above, NB_TYPE_NUMBER, LIMITS, 4, 2020},
    {"exclusiveMaximum", read_below, NB_TYPE_NUMBER, LIMITS, 4, 2020},
    {"multipleOf", read_multiple, NB_TYPE_NUMBER, LIMITS, 4, 2020},
    {"minLength", read_least, NB_TYPE_STRING, LIMITS, 4, 2020},
    {"maxLength", read_most, NB_TYPE_STRING, LIMITS, 4, 2020},
    {"pattern", read_pattern, NB_TYPE_STRING, LIMITS, 4, 2020},
    {"format", read_format, NB_TYPE_STRING, LIMITS, 4, 2020},
    {"minItems", read_least, NB_TYPE_ARRAY, LIMITS, 4, 2020},
    {"maxItems", read_most, NB_TYPE_ARRAY, LIMITS, 4, 2020},
    {"minProperties", read_least, NB_TYPE_OBJECT, LIMITS, 4, 2020},
    {"maxProperties", read_most, NB_TYPE_OBJECT, LIMITS, 4, 2020},
    {"required", read_required, NB_TYPE_OBJECT, LIMITS, 4, 2020},
    {"discriminator", read_discriminator, NB_TYPE_OBJECT, LIMITS, 0, 0},
    {"properties", read_properties, NB_TYPE_OBJECT, STRUCTURE, 4, 2020},
    {"prefixItems", read_prefix, NB_TYPE_ARRAY, STRUCTURE, 2020, 2020},
    {"items", read_items, NB_TYPE_ARRAY, STRUCTURE, 4, 2020},
    {"$ref", read_reference, NB_TYPE_ANY, STRUCTURE, 4, 2020},
    {"$recursiveRef", read_dynamic_reference, NB_TYPE_ANY, STRUCTURE, 2019, 2019},
    {"$dynamicRef", read_dynamic_reference, NB_TYPE_ANY, STRUCTURE, 2020, 2020},
    {"allOf", read_all_of, NB_TYPE_ANY, STRUCTURE, 4, 2020},
    {"anyOf", read_any_of, NB_TYPE_ANY, STRUCTURE, 4, 2020},
    {"oneOf", read_one_of, NB_TYPE_ANY, STRUCTURE, 4, 2020},
    {"patternProperties", read_pattern_properties, NB_TYPE_OBJECT, OTHERS, 4, 2020},
    {"additionalProperties", read_additional_properties, NB_TYPE_OBJECT, OTHERS, 4, 2020},
    {"unevaluatedProperties", read_unevaluated, NB_TYPE_OBJECT, OTHERS, 2019, 2020},
    {"propertyNames", read_property_names, NB_TYPE_OBJECT, OTHERS, 6, 2020},
    {"additionalItems", read_additional_items, NB_TYPE_ARRAY, OTHERS, 4, 2019},
    {"unevaluatedItems", read_unevaluated, NB_TYPE_ARRAY, OTHERS, 2019, 2020},
    {"uniqueItems", read_unique, NB_TYPE_ARRAY, OTHERS, 4, 2020},
    {"contains", read_contains, NB_TYPE_ARRAY, CONDITIONS, 6, 2020},
    {"dependencies", read_dependencies, NB_TYPE_OBJECT, CONDITIONS, 4, 7},
    {"dependentRequired", read_dependencies, NB_TYPE_OBJECT, CONDITIONS, 2019, 2020},
    {"dependentSchemas", read_dependencies, NB_TYPE_OBJECT, CONDITIONS, 2019, 2020},
    {"if", read_if, NB_TYPE_ANY, CONDITIONS, 7, 2020},
    {"not", read_not, NB_TYPE_ANY, CONDITIONS, 4, 2020},
};

/* NULL for an annotation, or a keyword that this draft does not have. */
static const struct keyword_row *find_keyword(const nb_compiler *c, yyjson_val *key) {
    const char *name = yyjson_get_str(key);
    for (const struct keyword_row *row = keywords; row < keywords + NB_COUNT(keywords); row++)
        if (name[0] == row->name[0] && yyjson_equals_str(key, row->name))
            return nb_schema_draft_is(c, row->since, row->until) ? row : NULL;
    return NULL;
}

static void add_keywords(nb_compiler *c, yyjson_val *schema, nb_formula *all) {
    /* Up to draft 7 a reference hides the keywords beside it. */
    bool only_reference = !nb_schema_draft_is(c, 2019, 2020) && nb_json_get(schema, "$ref");
    struct {
        const struct keyword_row *row;
        yyjson_val *value;
    } found[NB_COUNT(keywords)];
    size_t count = 0;
    yyjson_obj_iter keys = yyjson_obj_iter_with(schema);
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&keys));) {
        const struct keyword_row *row = find_keyword(c, key);
        if (!row || (only_reference && row->read != read_reference) ||
            (c->simplifies && row->stage == CONDITIONS))
            continue;
        size_t i = 0;
        while (i < count && found[i].row != row)
            i++;
        count += i == count;
        found[i].row = row;
        found[i].value = key + 1;
    }
    for (stage now = 0; now < STAGE_COUNT; now++)
        for (size_t i = 0; i < count; i++) {
            if (found[i].row->stage != now)
                continue;
            nb_formula *part = found[i].row->read(c, (keyword){schema, found[i].value, found[i].row->types});
            if (part->kind == NB_REFUSED)
                part->types = found[i].row->types;
            if (part == c->anything)
                continue;
            if (!part->source && part != c->nothing)
                part->source = found[i].value;
            nb_formula_add(c, all, part);
        }
}

void nb_schema_read(nb_compiler *c, nb_formula *unread) {
    unread->kind = NB_ALL;
    nb_formula *all = unread;
    if (!c->draft && yyjson_is_true(nb_json_get(unread->source, "nullable"))) { /* OpenAPI 3.0 */
        all = new_list(c, NB_ALL, unread->source);
        nb_formula_add(c, unread, NB_FORMULA(c, NB_ANY, all, nb_formula_type(c, NB_TYPE_NULL)));
    }
    add_keywords(c, unread->source, all);
}
